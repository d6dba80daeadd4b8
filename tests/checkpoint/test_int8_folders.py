"""Folders in "int8", which only lineal opens."""

import json

import pytest
import torch
import transformers
from checkpoint_support import LAYER, WEIGHT, editing_tensors, frozen, logits, tensors_in, tiny
from int8_support import assert_codes, build, unconverted
from support import assert_same_bits
from weights_support import KINDS, inputs

import lineal
from lineal.tools.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:only lineal.load")
RAGGED = {"hidden_size": 96, "intermediate_size": 200}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_frozen", [False, True], ids=["trainable", "frozen"])
def test_a_module_comes_back_with_its_bits(kind, is_frozen, tmp_path):
    model = build(kind, frozen=is_frozen)
    lineal.save(model, tmp_path)
    assert_same_bits(lineal.load(tmp_path, into=unconverted(kind, 1))(inputs()), model(inputs()))
    assert json.loads((tmp_path / "lineal.json").read_text())["version"] == 3
    with pytest.raises(RuntimeError, match="size mismatch"):
        unconverted(kind).load_state_dict(tensors_in(tmp_path), strict=False)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("sizes", [{}, RAGGED], ids=["whole blocks", "ragged"])
def test_every_writer_gives_the_same_model(kind, sizes, tmp_path):
    tiny(kind, **sizes).save_pretrained(tmp_path / "plain")
    model = frozen(tiny(kind, **sizes), "int8")
    with pytest.warns(UserWarning, match="only lineal.load"):
        lineal.save(model, tmp_path / "saved")
    model.save_pretrained(tmp_path / "own")
    arguments = [str(tmp_path / "plain"), str(tmp_path / "streamed"), "--recipe", "int8"]
    assert main(["quantize", "--traceback", *arguments]) == 0
    for name in ("saved", "own", "streamed"):
        assert_same_bits(logits(lineal.load(tmp_path / name)), logits(model))


def test_the_files_hold_the_documented_codes_and_fill_a_state(tmp_path):
    model = frozen(tiny(**RAGGED), lineal.Recipe("int8", weight_only=True))
    lineal.save(model, tmp_path)
    tensors = tensors_in(tmp_path)
    data = torch.cat([tensors[WEIGHT], tensors[f"{WEIGHT}_tail"]], 1)
    assert_codes(data, tensors[f"{WEIGHT}_rotated_scale"], tiny(**RAGGED).get_parameter(WEIGHT))
    loaded = lineal.load(tmp_path)
    loaded.get_parameter(WEIGHT).zero_()
    assert loaded.load_state_dict(tensors, strict=False).unexpected_keys == []
    assert loaded.get_submodule(LAYER).recipe.weight_only
    assert_same_bits(logits(loaded), logits(model))


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("_tail", None, "weight_tail is missing"),
        ("_tail", lambda x: x[:, 1:].contiguous(), r"needs torch.int8 of shape \(200, 32\)"),
        ("_rotated_scale", None, "weight_rotated_scale is missing"),
        ("", lambda x: x.view(torch.float8_e4m3fn), "an I8 matrix"),
    ],
)
def test_a_damaged_layer_is_named(part, change, message, tmp_path):
    lineal.save(frozen(tiny(**RAGGED), "int8"), tmp_path)
    with editing_tensors(tmp_path) as tensors:
        old = tensors.pop(WEIGHT + part)
        tensors |= {} if change is None else {WEIGHT + part: change(old)}
    with pytest.raises(ValueError, match=message):
        lineal.load(tmp_path)


def test_transformers_and_compressed_tensors_refuse_the_folder(tmp_path):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    lineal.save(frozen(tiny(), "int8"), tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    with pytest.raises(ValueError, match="lineal-rotated-int"):
        quantization.QuantizationConfig.model_validate(settings)
    with pytest.raises(ValueError, match="lineal-rotated-int"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_quantizing_while_loading_gives_the_frozen_model(tmp_path):
    from lineal.integrations.transformers import LinealConfig

    tiny("mixtral", **RAGGED).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=LinealConfig("int8")
    )
    assert_same_bits(logits(model), logits(frozen(tiny("mixtral", **RAGGED), "int8")))
