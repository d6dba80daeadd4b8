"""`fuse` on tiny transformers models with random weights."""

import copy
import pickle

import pytest
import torch
from fusion_support import HIDDEN, WIDTH, assert_alike, count_calls, notes, twins
from support import assert_same_bits

import lineal

JOINED = "input quantized by input_layernorm; one stage with q_proj, k_proj, v_proj"


def tiny(kind):
    pytest.importorskip("transformers")
    from tiny_model import tiny_model

    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "head_dim": WIDTH // 2}
    return tiny_model(kind, num_hidden_layers=1, pad_token_id=0, initializer_range=0.03, **sizes)


@pytest.fixture
def tokens(device):
    return torch.randint(1, 256, (2, 128)).to(device)


def training_step(model, tokens):
    model.zero_grad()
    output = model(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    return [output.logits, *(p.grad for p in model.parameters() if p.requires_grad)]


@pytest.mark.parametrize(
    ("kind", "activation", "norms"),
    [
        ("llama", "silu", 3),
        ("mistral", "silu", 3),
        ("qwen2", "silu", 3),
        ("qwen3", "silu", 5),
        ("gemma", "gelu_tanh", 3),
        ("gemma2", "gelu_tanh", 5),
    ],
)
def test_all_of_a_decoder_is_fused_and_trains_alike(
    kind, activation, norms, tokens, device, monkeypatch
):
    (fused, plain), counts = twins(tiny(kind), device), count_calls(monkeypatch)
    got, expected = training_step(fused, tokens), training_step(plain, tokens)
    assert_alike(got[0], expected[0])
    assert_alike(got, expected, exact=False)
    apart = norms - 2 - 2 * (kind == "qwen3")  # Its rotary embedding takes two.
    assert counts == {"gated": 1, "gradients": 1, "norm with copy": 2, "norm": apart}
    found = {name.rpartition(".")[2]: note for name, note in notes(fused).items()}
    assert {found[f"{x}_proj"] for x in "qkv"} == {JOINED}
    assert found["o_proj"].startswith("residual added by p")
    assert found["up_proj"].startswith(f"up of a fused {activation} MLP; input quantized by")
    assert f"\n{norms} of {norms} norms fused\n" in repr(lineal.explain(fused))


def test_decoding_and_hidden_states_are_those_of_the_unfused_model(tokens, device):
    results = []
    for model in twins(tiny("llama"), device, frozen=True):
        with torch.inference_mode():
            prefill = model(tokens, output_hidden_states=True)
            decoded = model(tokens[:, :1], past_key_values=prefill.past_key_values)
        results.append([prefill.logits, *prefill.hidden_states, decoded.logits])
        if len(results) == 1:
            assert "input_layernorm" in notes(model)["model.layers.0.self_attn.q_proj"]
    assert_alike(*results, exact=not tokens.is_cuda)


def test_gradient_checkpointing_keeps_the_results(tokens, device):
    fused, _ = twins(tiny("llama").train(), device)
    expected = training_step(fused, tokens)
    fused.gradient_checkpointing_enable()
    assert_alike(training_step(fused, tokens), expected)


def test_pickles_and_checkpoints_of_a_fused_model_load(tokens, device, tmp_path):
    fused, plain = twins(tiny("gemma"), device, frozen=True)
    unpickled = pickle.loads(pickle.dumps(fused))
    assert notes(unpickled) == notes(fused)
    assert_same_bits(unpickled(tokens).logits, fused(tokens).logits)
    lineal.save(fused, tmp_path / "model")
    loaded = lineal.load(tmp_path / "model", device=device)
    assert_alike(loaded(tokens).logits, plain(tokens).logits, exact=False)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_fused_model_compiles_as_one_graph(tokens, device):
    fused, _ = twins(tiny("gemma"), device, frozen=True)
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert_alike(*(model(tokens, use_cache=False).logits for model in (compiled, fused)))


@pytest.mark.parametrize("fuses_first", [False, True])
def test_lora_adapters_take_effect(fuses_first, tokens, device):
    peft = pytest.importorskip("peft")
    fused, plain = twins(tiny("llama"), device, frozen=True)
    models = []
    for model in (fused if fuses_first else copy.deepcopy(plain), plain):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["k_proj", "up_proj"], init_lora_weights=False)
        models.append(peft.get_peft_model(model, config))
    if not fuses_first:
        lineal.fuse(models[0])
    assert_alike(*(training_step(model, tokens) for model in models), exact=False)
    (note,) = (note for name, note in notes(models[0]).items() if name.endswith("down_proj"))
    assert note.startswith("not fused as an MLP: up_proj has adapters; call lineal.integrations")


def test_adapted_lora_layers_are_fused_and_train_alike(tokens, device):
    peft = pytest.importorskip("peft")
    adapt = pytest.importorskip("lineal.integrations.peft").adapt
    models = []
    for model in twins(tiny("llama"), device, frozen=True):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        models.append(adapt(peft.get_peft_model(model, config, autocast_adapter_dtype=False)))
    assert set(lineal.explain(models[0]).norms.values()) == {None}
    found = {name.split(".")[-2]: note for name, note in notes(models[0]).items() if note}
    assert found["k_proj"] == JOINED
    assert found["down_proj"] == "down of a fused silu MLP"
    assert_alike(*(training_step(model, tokens) for model in models), exact=False)
