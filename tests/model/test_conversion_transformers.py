"""`convert` and `freeze` on tiny transformers models with random weights."""

import copy
import pickle

import pytest
import torch
from support import (
    BF16,
    assert_same_bits,
    assert_same_results,
    assert_training_step,
    every_format,
    rounded,
    training_step,
    varied,
)

import lineal
from lineal import Recipe
from lineal.sparse import Pruner

SIZES = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "bos_token_id": 0,
    "eos_token_id": None,
    "pad_token_id": 0,
}
ROUTERS = ("gate", "router")
EXTRAS = {
    "gpt2": {"n_inner": 256, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 2},
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
    "jamba": {"num_experts": 2, "expert_layer_offset": 0, "attn_layer_offset": 0},
}


@pytest.fixture
def transformers():
    # Imported here, so that collecting the tests does not pay for it.
    return pytest.importorskip("transformers")


@pytest.fixture
def tiny(transformers):
    def build(kind, device="cpu"):
        config = transformers.AutoConfig.for_model(kind, **SIZES, **EXTRAS[kind])
        return transformers.AutoModelForCausalLM.from_config(config).to(device, BF16)

    return build


@pytest.fixture
def conv1d(transformers, device):
    layer = transformers.Conv1D(256, 128).to(device, BF16)
    layer.weight.data = varied(128, 256, device=device)
    layer.bias.data.normal_()
    return layer


def cosine(a, b):
    return torch.cosine_similarity(a.double().flatten(), b.double().flatten(), dim=0).item()


@every_format
def test_conv1d_trains_as_the_linear_of_its_transposed_weight(format, conv1d, device):
    x, dy = varied(256, 128, device=device), varied(256, 256, device=device)
    lineal.convert(conv1d, format)
    y, dx, dw, db = training_step(conv1d, x, conv1d.parameters(), dy)
    assert_training_step([y, dx, dw.T, db], x, conv1d.weight.T, conv1d.bias, dy, Recipe(format))
    with lineal.reuse_weights(conv1d):
        assert_same_results(training_step(conv1d, x, conv1d.parameters(), dy), [y, dx, dw, db])


@every_format
def test_conv1d_freezes_pickles_and_loads_in_its_own_orientation(
    format, conv1d, transformers, device
):
    x, plain_state = varied(256, 128, device=device), copy.deepcopy(conv1d.state_dict())
    expected = lineal.convert(conv1d, format)(x)
    values = rounded(conv1d.weight.T, format, "weight").float().to(BF16).T
    frozen = pickle.loads(pickle.dumps(lineal.freeze(copy.deepcopy(conv1d))))
    assert isinstance(frozen, transformers.Conv1D)
    assert lineal.explain(frozen)[0].shape == (256, 128)
    assert_same_bits(frozen.weight.clone(), values)
    for state in (frozen.state_dict(), plain_state):
        frozen.load_state_dict(state)
        assert_same_bits(frozen(x), expected)
    conv1d.load_state_dict(frozen.state_dict())
    assert_same_bits(conv1d.weight, values)


@pytest.mark.parametrize(("kind", "layers"), [("gpt2", 4), ("llama", 7)])
def test_a_model_trains_and_freezes_with_its_head_left_alone(kind, layers, tiny, device):
    original, tokens = tiny(kind, device), torch.randint(64, (2, 128)).to(device)
    model = lineal.convert(copy.deepcopy(original))
    *body, head = lineal.explain(model)
    assert [row.recipe for row in body] == [Recipe()] * layers
    assert (head.name, head.recipe) == ("lm_head", None) and "head" in head.note

    ours, theirs = (m(tokens, labels=tokens) for m in (model, original))
    (ours.loss + theirs.loss).backward()
    assert 0.99 < cosine(ours.logits, theirs.logits) < 1
    for (name, p), q in zip(model.named_parameters(), original.parameters(), strict=True):
        assert cosine(p.grad, q.grad) > 0.97, name

    lineal.freeze(model)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert_same_bits(model(tokens, labels=tokens).logits, ours.logits)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_frozen_model_generates_what_the_converted_one_does(kind, tiny):
    model, prompt = lineal.convert(tiny(kind).eval(), "mxfp8"), torch.randint(1, 64, (1, 5))
    expected = model.generate(prompt, max_new_tokens=4)
    assert torch.equal(lineal.freeze(model).generate(prompt, max_new_tokens=4), expected)


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe", "jamba"])
def test_routers_are_left_alone_and_explain_says_so(kind, tiny):
    rows = lineal.explain(lineal.convert(tiny(kind)))
    left = {row.name: row.note for row in rows if row.recipe is None}
    routers = [row.name for row in rows if row.name.removesuffix(".weight").endswith(ROUTERS)]
    assert routers and all("router" in left[name] for name in routers)
    assert set(left) == {*routers, "lm_head"}


def test_skip_takes_every_name_that_explain_lists(tiny):
    model = tiny("mixtral")
    names = [row.name for row in lineal.explain(model) if "q_proj" not in row.name]
    names += ["*.mlp.gate", "*.experts"]
    Pruner(model, torch.optim.SGD(model.parameters()), 0.5, end=1, skip=names)
    lineal.convert(lineal.sparse.sparsify(model, skip=names), skip=names)
    assert sum(row.recipe is not None for row in lineal.explain(model)) == 1
    with pytest.raises(ValueError, match="matches no linear layer"):
        lineal.convert(model, skip="*.mlp.gates")


@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("BertForPreTraining", {"dense", "decoder", "seq_relationship"}),
        ("DistilBertForSequenceClassification", {"pre_classifier", "classifier"}),
        ("T5ForQuestionAnswering", {"wo", "qa_outputs"}),
        ("T5ForSequenceClassification", {"wo", "dense", "out_proj"}),
        ("BertModel", set()),
    ],
)
def test_heads_and_what_a_model_keeps_in_fp32_are_left_alone(name, left, transformers):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**SIZES, d_ff=64, hidden_dim=64, num_decoder_layers=1))
    pruner = Pruner(model, torch.optim.SGD(model.parameters()), 0.5, end=1)
    pruned = pruner.state_dict()["masks"].keys()
    for weight in model.parameters():
        weight.data[:64] = 0
    rows = lineal.explain(lineal.freeze(lineal.convert(lineal.sparse.sparsify(model))))
    assert {row.name.rpartition(".")[2] for row in rows if row.recipe is None} == left
    assert {row.name for row in rows if row.frozen and row.blocks} == pruned


def test_a_head_of_the_users_own_is_left_alone_and_one_that_was_included_loads(tiny, tmp_path):
    def build():
        return torch.nn.ModuleDict({"body": tiny("llama").model, "v_head": torch.nn.Linear(128, 1)})

    assert lineal.explain(lineal.convert(build()))[-1].recipe is None
    lineal.save(lineal.convert(build(), include="v_head"), tmp_path)
    assert lineal.explain(lineal.load(tmp_path, into=build()))[-1].frozen


def test_a_converted_model_saves_a_checkpoint_that_plain_transformers_loads(tiny, tmp_path):
    model, tokens = tiny("gpt2").eval(), torch.randint(64, (1, 8))
    expected = model(tokens).logits
    lineal.convert(model).save_pretrained(tmp_path)
    assert_same_bits(type(model).from_pretrained(tmp_path, dtype=BF16)(tokens).logits, expected)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_whole_frozen_model_compiles_to_one_graph(tiny):
    model, tokens = lineal.freeze(lineal.convert(tiny("gpt2").eval())), torch.randint(64, (1, 8))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with torch.no_grad():
        assert_same_bits(compiled(tokens, use_cache=False).logits, model(tokens).logits)
