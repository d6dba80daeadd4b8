import copy
from contextlib import nullcontext

import huggingface_hub
import pytest
import torch
import transformers
from checkpoint_support import (
    FAMILIES,
    LAYER,
    WEIGHT,
    editing_tensors,
    frozen,
    frozen_names,
    logits,
    pruned,
    recipes,
    tensors_in,
    tiny,
)
from safetensors.torch import load_file, save_file
from support import E4M3, FORMATS, assert_same_bits, every_format, mlp, specified, varied
from tiny_model import byte_tokenizer

import lineal
from lineal import Recipe

pytestmark = pytest.mark.filterwarnings("ignore:only lineal.load")


@pytest.mark.parametrize("recipe", [*FORMATS, Recipe(weight_only=True)], ids=str)
def test_a_served_model_gives_the_bits_of_the_converted_one(recipe, tmp_path, device):
    model = lineal.convert(tiny().to(device), recipe, skip="*.o_proj")
    lineal.save(model, tmp_path)
    loaded = lineal.load(tmp_path, device)

    assert_same_bits(logits(loaded), logits(model))
    assert recipes(loaded) == recipes(lineal.freeze(model))


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_comes_back_as_it_was(kind, tmp_path):
    model = frozen(tiny(kind), Recipe("fp8-block", accumulate="exact"))
    lineal.save(model, tmp_path)
    loaded = lineal.load(tmp_path)

    assert type(loaded) is type(model) and recipes(loaded) == recipes(model)
    assert_same_bits(logits(loaded), logits(model))


def test_fp32_master_weights_are_stored_as_the_bytes_that_training_used(tmp_path):
    model = lineal.convert(tiny().float())
    model.get_parameter(WEIGHT).data.normal_()
    before = copy.deepcopy((model.state_dict(), model.config.to_dict()))
    lineal.save(model, tmp_path)

    data, _ = specified(model.get_parameter(WEIGHT), "fp8", "weight")
    assert torch.equal(tensors_in(tmp_path)[WEIGHT].double(), data)
    torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
    assert model.config.to_dict() == before[1]


@every_format
def test_a_frozen_models_own_save_pretrained_says_what_it_holds(format, tmp_path):
    model = frozen(tiny(), format)
    model.save_pretrained(tmp_path)
    assert_same_bits(logits(lineal.load(tmp_path)), logits(model))

    resumed = frozen(tiny(initializer_range=1.0), format)
    assert resumed.load_state_dict(tensors_in(tmp_path), strict=False) == (["lm_head.weight"], [])
    assert_same_bits(logits(resumed), logits(model))


@every_format
def test_any_frozen_module_round_trips_through_safetensors(format, tmp_path, device):
    saved, other = (frozen(mlp(device), format) for _ in range(2))
    save_file(saved.state_dict(), tmp_path / "mlp.safetensors")
    other.load_state_dict(load_file(tmp_path / "mlp.safetensors"))
    x = varied(16, 128, device=device)
    assert_same_bits(other(x), saved(x))


def test_the_tokenizer_and_generation_settings_come_along(tmp_path):
    model = frozen(tiny())
    model.generation_config.max_new_tokens = 3
    lineal.save(model, tmp_path / "first", tokenizer=byte_tokenizer())
    lineal.save(lineal.load(tmp_path / "first"), tmp_path / "second")

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "second")
    assert tokenizer.encode("abc") == byte_tokenizer().encode("abc")
    assert lineal.load(tmp_path / "second").generate(torch.tensor([[1, 2]])).shape == (1, 5)


def test_saving_codes_does_not_change_the_form_in_which_values_are_saved(tmp_path):
    """This model stores q, k and v as one tensor, which scales could not follow."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.NomicBertConfig(vocab_size=8, num_hidden_layers=1, **sizes)
    model = transformers.NomicBertModel(config)
    model.save_pretrained(tmp_path / "before")
    frozen(model).save_pretrained(tmp_path / "codes")
    lineal.unfreeze(model).save_pretrained(tmp_path / "after")

    assert len(frozen_names(lineal.load(tmp_path / "codes"))) == 7
    assert tensors_in(tmp_path / "after").keys() == tensors_in(tmp_path / "before").keys()


def test_a_hub_model_gets_a_tokenizer_only_from_a_revision_that_is_certain(tmp_path, monkeypatch):
    snapshots, model = tmp_path / "models--someone--model" / "snapshots", frozen(tiny())
    model.name_or_path = "someone/model"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, revision, **_: snapshots / revision
    )
    for commit, is_certain in ((None, False), ("abc", True), ("def", False)):
        if commit is not None:
            model.config.save_pretrained(snapshots / commit)
            byte_tokenizer().save_pretrained(snapshots / commit)
        with nullcontext() if is_certain else pytest.warns(match="pass tokenizer="):
            lineal.save(model, tmp_path / str(commit))
        assert (tmp_path / str(commit) / "tokenizer.json").is_file() == is_certain


@pytest.mark.parametrize("freezes", [False, True])
@pytest.mark.parametrize("format", ["none", "fp8", "fp8-tensor", "fp8-block", "mxfp8"])
def test_sparse_layers_are_stored_packed(format, freezes, tmp_path):
    model = lineal.convert(pruned(), format)
    with pytest.warns(UserWarning, match="only lineal.load opens .* block-sparse"):
        lineal.save(lineal.freeze(model) if freezes else model, tmp_path)
    loaded, stored = lineal.load(tmp_path), tensors_in(tmp_path)

    assert WEIGHT not in stored and stored[f"{WEIGHT}_blocks"].shape == (1, 128, 128)
    assert stored[f"{WEIGHT}_blocks"].itemsize == (2 if format == "none" else 1)
    assert loaded.get_submodule(LAYER).recipe == Recipe(format)
    assert_same_bits(logits(loaded), logits(model))


@pytest.mark.parametrize("kind", ["gpt2", "vit"])
def test_sparse_layers_that_are_transposed_or_renamed_come_back(kind, tmp_path):
    model = frozen(pruned(kind))
    lineal.save(model, tmp_path)
    loaded = lineal.load(tmp_path)
    assert recipes(loaded) == recipes(model) and any(row.blocks for row in lineal.explain(loaded))
    assert_same_bits(logits(loaded), logits(model))


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("header", torch.tensor([2, 256, 128]), "format version 2"),
        ("mask", torch.ones(2, 1, dtype=torch.bool), "keeps 2 blocks"),
        ("scale", None, "missing"),
        ("blocks", None, "missing"),
    ],
)
def test_a_damaged_or_newer_sparse_layer_is_named(part, value, message, tmp_path):
    lineal.save(frozen(pruned()), tmp_path)
    with editing_tensors(tmp_path) as tensors:
        del tensors[f"{WEIGHT}_{part}"]
        tensors.update({} if value is None else {f"{WEIGHT}_{part}": value})
    with pytest.raises(ValueError, match=f"model.safetensors: {WEIGHT}_{part}.* {message}"):
        lineal.load(tmp_path)


def test_a_head_that_is_tied_comes_back_tied_and_converted(tmp_path):
    model = lineal.convert(tiny(), include="lm_head")
    lineal.save(model, tmp_path / "saved")
    lineal.freeze(model).save_pretrained(tmp_path / "own")
    for loaded in (lineal.load(tmp_path / name) for name in ("saved", "own")):
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
        assert_same_bits(logits(loaded), logits(model))


def test_save_pretrained_keeps_layers_apart_that_it_would_stack_without_their_scales(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.NomicBertConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    model = frozen(transformers.NomicBertForMaskedLM(config).eval())
    model.save_pretrained(tmp_path)
    loaded = lineal.load(tmp_path)
    assert recipes(loaded) == recipes(model)
    assert_same_bits(logits(loaded), logits(model))


def test_what_cannot_be_saved_is_named_and_writes_nothing(tmp_path):
    broken, packed = lineal.convert(tiny()), tiny()
    broken.get_parameter(WEIGHT).data[0, 0] = torch.inf
    layer = packed.get_submodule(LAYER)
    layer.weight = torch.nn.Parameter(lineal.sparse.pack(layer.weight.data))
    for model, message in (
        (tiny(), "lineal.convert"),
        (mlp("cpu"), "lineal.convert"),
        (broken, f"{WEIGHT} holds NaN or infinity"),
        (frozen(tiny()).to("meta"), "meta device"),
        (packed, "sparsify"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            lineal.save(model, tmp_path / "model")
    assert not list(tmp_path.iterdir())


def assert_same_weights(theirs, ours):
    """`theirs` is a plain model with the values of ours."""
    for name, weight in theirs.named_parameters():
        module, _, part = name.rpartition(".")
        assert torch.equal(weight, getattr(ours.get_submodule(module), part)), name


def test_a_model_of_which_a_part_is_frozen_or_sparse_saves_the_values(tmp_path):
    model = tiny()
    model.get_parameter(WEIGHT).data[:128] = 0
    frozen(lineal.sparse.sparsify(model.model))
    model.model.save_pretrained(tmp_path / "part")
    model.save_pretrained(tmp_path / "whole")

    assert_same_weights(type(model).from_pretrained(tmp_path / "whole"), model)
    assert recipes(lineal.load(tmp_path / "part")) == recipes(model.model)


def test_an_unfrozen_model_saves_its_trainable_weights(tmp_path):
    model = frozen(tiny())
    model.save_pretrained(tmp_path / "frozen")
    lineal.unfreeze(model.model.layers[0].mlp)
    model.save_pretrained(tmp_path / "partly")
    lineal.unfreeze(model).save_pretrained(tmp_path / "thawed")

    partly = lineal.load(tmp_path / "partly")
    assert sum(row.frozen for row in lineal.explain(partly)) == 4
    assert_same_bits(partly.get_parameter(WEIGHT), model.get_parameter(WEIGHT))
    assert "quantization_config" not in (tmp_path / "thawed" / "config.json").read_text()
    assert_same_weights(type(model).from_pretrained(tmp_path / "thawed"), model)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("stage", ["sparse", "converted", "frozen"])
def test_a_sparse_models_own_save_pretrained_opens_in_lineal_alone(stage, kind, tmp_path):
    model = pruned(kind) if stage == "sparse" else lineal.convert(pruned(kind), "mxfp8")
    (lineal.freeze(model) if stage == "frozen" else model).save_pretrained(tmp_path)
    loaded = lineal.load(tmp_path)

    assert any(x.dtype == E4M3 for x in tensors_in(tmp_path).values()) == (stage == "frozen")
    assert_same_bits(logits(loaded), logits(model))
    assert recipes(loaded) == recipes(lineal.freeze(model))
    with pytest.raises((ValueError, ImportError), match=r"needs-lineal-load|compressed.tensors"):
        type(model).from_pretrained(tmp_path)


def test_save_pretrained_writes_the_state_dict_that_it_is_given(tmp_path):
    other = lineal.convert(tiny(initializer_range=1.0))
    frozen(tiny()).save_pretrained(tmp_path, state_dict=other.state_dict())
    assert_same_bits(logits(lineal.load(tmp_path)), logits(other))


def test_a_model_that_a_pruner_finished_saves_its_blocks(tmp_path):
    model = tiny()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    pruner = lineal.sparse.Pruner(model, optimizer, sparsity=0.5, block=64, end=1, every=1)
    pruner.step()
    pruner.finish()
    model.save_pretrained(tmp_path)
    assert f"{WEIGHT}_blocks" in tensors_in(tmp_path)
    assert_same_bits(logits(lineal.load(tmp_path)), logits(model))
