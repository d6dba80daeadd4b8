"""Folders with 4-bit weights: lineal's, compressed-tensors', gpt-oss's and ModelOpt's."""

import json

import pytest
import torch
import transformers
from checkpoint_support import (
    SCALE,
    WEIGHT,
    editing_json,
    editing_tensors,
    frozen,
    frozen_names,
    logits,
    plain_tensors,
    relative_error,
    tensors_in,
    tiny,
)
from experts_support import experts_of, mixture
from fp4_support import BLOCKS, both_formats, rounded, stored_values
from support import BF16, E4M3, assert_same_bits, assert_same_values, held_bytes
from weights_support import build, inputs, plain

import lineal
from lineal import Recipe
from lineal.tools.cli.main import main

compressed_tensors = pytest.importorskip("compressed_tensors")
quantization = pytest.importorskip("compressed_tensors.quantization")

pytestmark = pytest.mark.filterwarnings(
    "ignore:You passed `quantization_config`", "ignore:only lineal.load"
)
PACKED, DIVISOR = f"{WEIGHT}_packed", f"{WEIGHT}_global_scale"


def write_theirs(folder, preset):
    """Calibrate by the smallest and largest value, and let the package do all the rest."""
    model, scheme = tiny(), quantization.preset_name_to_scheme(preset, ["Linear"])
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in (m for m in model.modules() if hasattr(m, "weight_scale")):
        blocks, divisor = layer.weight.data.unflatten(1, (-1, scheme.weights.group_size)), None
        for name, value in layer.named_parameters():
            if name.endswith(("zero_point", "global_scale")):
                value.data.fill_(name.endswith("scale"))
        if hasattr(layer, "weight_global_scale"):
            divisor = quantization.utils.generate_gparam(blocks.min(), blocks.max())
            layer.weight_global_scale.data.copy_(divisor)
        extremes = blocks.amin(2), blocks.amax(2)
        scale, _ = quantization.utils.calculate_qparams(*extremes, scheme.weights, divisor)
        layer.weight_scale.data.copy_(scale)
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def open_theirs(folder, **options):
    auto = transformers.AutoModelForCausalLM
    model, outcome = auto.from_pretrained(folder, dtype=BF16, output_loading_info=True, **options)
    assert not any(outcome.values()), outcome
    logits(model)  # The first call decompresses the weights.
    return model


def assert_same_weights(ours, theirs, count):
    assert len(frozen_names(ours)) == count
    for name in frozen_names(ours):
        key = name if ".experts." in name else f"{name}.weight"
        assert_same_values(ours.get_parameter(key).clone(), theirs.get_parameter(key).data)


def assert_same_tensors(got, expected):
    assert got.keys() == expected.keys()
    for key, tensor in got.items():
        assert_same_bits(tensor, expected[key])


@pytest.mark.parametrize("preset", ["MXFP4", "MXFP4A16", "NVFP4", "NVFP4A16"])
@pytest.mark.filterwarnings("ignore:.*scales for the tensor differ")
def test_their_folder_gives_their_values_and_is_saved_with_their_bytes(preset, tmp_path):
    write_theirs(tmp_path / "theirs", preset)
    ours, theirs = lineal.load(tmp_path / "theirs"), open_theirs(tmp_path / "theirs")
    recipe = Recipe(preset[:5].lower(), weight_only=preset.endswith("A16"))
    assert [row.recipe for row in lineal.explain(ours)] == [recipe] * 7 + [None]
    assert_same_weights(ours, theirs, 7)
    if recipe.weight_only:
        assert relative_error(logits(ours), logits(theirs)) < 0.02
    if recipe.format == "mxfp4":
        assert_same_weights(frozen(tiny(), recipe), theirs, 7)

    lineal.save(ours, tmp_path / "ours")
    stored = {k: x for k, x in tensors_in(tmp_path / "theirs").items() if ".input_g" not in k}
    assert_same_tensors(tensors_in(tmp_path / "ours"), stored)


@pytest.mark.parametrize(
    ("kind", "format", "count"),
    [("llama", "mxfp4", 7), ("llama", "nvfp4", 7), ("mixtral", "mxfp4", 6)],
)
def test_transformers_opens_our_folder_with_our_weights(kind, format, count, tmp_path):
    ours = frozen(tiny(kind), format)
    lineal.save(ours, tmp_path)
    theirs = open_theirs(tmp_path)
    assert_same_weights(ours, theirs, count)
    assert relative_error(logits(ours), logits(theirs)) < 0.08


def test_transformers_refuses_experts_whose_divisor_it_would_drop(tmp_path):
    with pytest.warns(UserWarning, match="transformers cannot use this folder"):
        lineal.save(frozen(tiny("mixtral"), "nvfp4"), tmp_path)
    with pytest.raises(ValueError, match="experts_need_lineal_load"):
        open_theirs(tmp_path)


def test_layers_that_a_server_joins_share_a_divisor_or_a_warning_says_so(tmp_path):
    model = tiny()
    model.get_parameter(WEIGHT).data *= 4
    expected = rounded(model.get_parameter(WEIGHT), "nvfp4")
    lineal.save(lineal.convert(model, "nvfp4"), tmp_path / "near")
    tensors = tensors_in(tmp_path / "near")
    assert tensors[DIVISOR] == tensors[DIVISOR.replace("up", "gate")]
    assert_same_values(
        stored_values(tensors[PACKED], tensors[SCALE], 1 / tensors[DIVISOR]), expected
    )
    assert_same_bits(logits(lineal.load(tmp_path / "near")), logits(model))

    model.get_parameter(WEIGHT).data *= 2**16
    with pytest.warns(UserWarning, match="vLLM and SGLang .* scales for the tensor differ"):
        lineal.save(model, tmp_path / "far")


@both_formats
@pytest.mark.filterwarnings("ignore:.*cannot use this folder")
def test_every_writer_gives_the_same_model(format, tmp_path, monkeypatch):
    from lineal.integrations.transformers import LinealConfig

    monkeypatch.setattr("lineal.tools.streaming._STRIP_ELEMENTS", 2**12)
    model = tiny("mixtral", hidden_size=72, intermediate_size=40)
    model.model.layers[0].self_attn.q_proj.weight.data[0] *= 8
    model.save_pretrained(tmp_path / "plain")
    lineal.save(frozen(model, format), tmp_path / "saved")
    model.save_pretrained(tmp_path / "own")
    arguments = [str(tmp_path / "plain"), str(tmp_path / "streamed"), "--recipe", format]
    assert main(["quantize", "--traceback", *arguments]) == 0
    for name in ("saved", "own", "streamed"):
        assert_same_bits(logits(lineal.load(tmp_path / name)), logits(model))
    assert_same_tensors(tensors_in(tmp_path / "streamed"), tensors_in(tmp_path / "saved"))
    direct = type(model).from_pretrained(
        tmp_path / "plain", quantization_config=LinealConfig(format)
    )
    assert_same_bits(logits(direct), logits(model))


@both_formats
@pytest.mark.parametrize("kind", ["dense", "conv1d", "experts"])
def test_a_module_comes_back_with_its_bits(format, kind, tmp_path):
    model = build(kind, format)
    lineal.save(model, tmp_path, max_shard_size=4000)
    assert_same_bits(lineal.load(tmp_path, into=plain(kind, 1))(inputs()), model(inputs()))
    assert json.loads((tmp_path / "lineal.json").read_text())["version"] == 3
    if kind != "experts":
        other = build(kind, format, seed=1)
        other.load_state_dict(tensors_in(tmp_path))
        assert_same_bits(other(inputs()), model(inputs()))


def random_codes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def test_the_experts_of_gpt_oss_stay_their_bytes(tmp_path):
    folder = tmp_path / "theirs"
    mixture("gpt_oss", width=64, inner=64).save_pretrained(folder)
    with editing_json(folder) as config:
        config["quantization_config"] = transformers.Mxfp4Config(["lm_head"]).to_dict()
    with editing_tensors(folder) as tensors:
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, columns, rows = tensors.pop(key).shape
            tensors[f"{key}_blocks"] = random_codes(experts, rows, columns // 32, 16)
            tensors[f"{key}_scales"] = random_codes(experts, rows, columns // 32) % 4 + 120
    ours = lineal.load(folder)
    theirs = open_theirs(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))

    assert experts_of(ours).recipe == Recipe("mxfp4", weight_only=True)
    assert_same_weights(ours, theirs, 2)
    assert relative_error(logits(ours), logits(theirs)) < 0.02
    lineal.convert(ours, "mxfp4", only="*.experts")
    assert experts_of(ours).recipe == Recipe("mxfp4")
    blocks = tensors["model.layers.0.mlp.experts.down_proj_blocks"]
    assert_same_bits(experts_of(ours).down_proj.operand.data, blocks.flatten(2).flatten(0, 1))
    assert held_bytes(plain_tensors(ours)) < 1.02 * held_bytes(tensors.values())
    lineal.save(ours, tmp_path / "ours")
    assert_same_bits(logits(lineal.load(tmp_path / "ours")), logits(ours))


@pytest.mark.parametrize(
    ("algorithm", "recipe"),
    [
        ("NVFP4", Recipe("nvfp4")),
        ("W4A16_NVFP4", Recipe("nvfp4", weight_only=True)),
        ("W4A8_MXFP4_FP8", Recipe("mxfp4")),
    ],
)
@pytest.mark.filterwarnings("ignore:.*cannot use this folder")
def test_modelopt_gives_each_matrix_its_own_scale(algorithm, recipe, tmp_path):
    folder, values = tmp_path / "theirs", {}
    mixture("qwen3_moe", width=64, inner=32, dtype=torch.float32).save_pretrained(folder)
    settings = {"quantization": {"quant_algo": algorithm, "exclude_modules": ["lm_head"]}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    with editing_tensors(folder) as tensors:
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            (rows, columns), factor = tensors[key].shape, 1.0
            tensors[key] = random_codes(rows, columns // 2)
            scale = random_codes(rows, columns // BLOCKS[recipe.format]) % 4 + 120
            if recipe.format == "nvfp4":
                scale, factor = scale.view(E4M3), (torch.rand(()) + 1) / 20000
                tensors[f"{key}_scale_2"] = factor
            tensors[f"{key}_scale"] = scale
            tensors[key.replace("weight", "input_scale")] = torch.tensor(0.01)
            values[key] = stored_values(tensors[key], scale, factor).float()
    ours, block = lineal.load(folder), "model.layers.0.mlp.experts"

    assert {row.recipe for row in lineal.explain(ours) if row.frozen} == {recipe}
    halves = [values[f"{block}.3.{part}_proj.weight"] for part in ("gate", "up")]
    query = "model.layers.0.self_attn.q_proj.weight"
    for got, exact in (
        (experts_of(ours).gate_up_proj[3], torch.cat(halves)),
        (ours.get_parameter(query), values[query]),
    ):
        torch.testing.assert_close(got.clone(), exact, rtol=2.0**-21, atol=0)
    lineal.save(ours, tmp_path / "ours")
    assert_same_bits(logits(lineal.load(tmp_path / "ours")), logits(ours))
    again = tensors_in(tmp_path / "ours")
    for key in values:
        assert_same_bits(again[f"{key}_packed"], tensors[key])


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        (DIVISOR, None, "weight_global_scale or .* is missing"),
        (DIVISOR, torch.zeros_like, "weight_global_scale .* is 0.0"),
        (SCALE, None, "weight_scale is missing"),
        (SCALE, lambda x: x.view(torch.uint8), "needs F8_E4M3"),
        (SCALE, lambda x: torch.full_like(x, torch.nan), "holds NaN"),
        (PACKED, lambda x: x[:, :-8].contiguous(), r"of \(256, 112\) needs"),
    ],
)
def test_a_damaged_layer_is_named(key, change, message, tmp_path):
    lineal.save(frozen(tiny(), "nvfp4"), tmp_path)
    with editing_tensors(tmp_path) as tensors:
        old = tensors.pop(key)
        tensors |= {} if change is None else {key: change(old)}
    with pytest.raises(ValueError, match=message):
        lineal.load(tmp_path)
