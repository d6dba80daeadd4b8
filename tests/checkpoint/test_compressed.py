"""Against the compressed-tensors package: its folders in lineal, and lineal's in it."""

import pytest
import torch
import transformers
from checkpoint_support import (
    FAMILIES,
    LAYER,
    frozen,
    frozen_names,
    logits,
    relative_error,
    tensors_in,
    tiny,
)
from support import BF16, FORMATS, assert_same_bits

import lineal
from lineal import Recipe
from lineal.tools.cli.main import main

compressed_tensors = pytest.importorskip("compressed_tensors")
quantization = pytest.importorskip("compressed_tensors.quantization")

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

PRESETS = {
    "FP8": Recipe("fp8-tensor"),
    "FP8_DYNAMIC": Recipe("fp8"),
    "FP8_BLOCK": Recipe("fp8-block"),
    "MXFP8": Recipe("mxfp8"),
    "MXFP8A16": Recipe("mxfp8", weight_only=True),
}


def write_theirs(folder, groups, ignore=("lm_head",), dtype=BF16):
    """Calibrate by the smallest and largest value, and let the package do all the rest."""
    model = tiny().to(dtype)
    config = quantization.QuantizationConfig(config_groups=groups, ignore=list(ignore))
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            down, across = (1, 1, *layer.weight_scale.shape)[-2:]
            blocks = layer.weight.data.unflatten(1, (across, -1)).unflatten(0, (down, -1))
            scale, _ = quantization.utils.calculate_qparams(
                blocks.amin((1, 3)), blocks.amax((1, 3)), layer.quantization_scheme.weights
            )
            layer.weight_scale.data.copy_(scale.view(layer.weight_scale.shape))
        for name, value in layer.named_parameters(recurse=False):
            if name == "input_scale" or name.endswith("zero_point"):
                value.data.fill_(2.0**-6 * (name == "input_scale"))
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def preset(name, *targets):
    return quantization.preset_name_to_scheme(name, list(targets or ["Linear"]))


def open_theirs(folder, kind=transformers.LlamaForCausalLM, dtype=BF16):
    model, outcome = kind.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(outcome.values()), outcome
    logits(model)  # The first call decompresses the weights.
    return model


def assert_same_model(ours, theirs):
    for name in frozen_names(ours):
        key = name if ".experts." in name else f"{name}.weight"
        weight, read = ours.get_parameter(key).clone(), theirs.get_parameter(key)
        # transformers 5.17 rounds experts to bf16 in any model, and 5.27 does not.
        if ".experts." in name and (read == read.to(BF16)).all():
            weight = weight.to(BF16)
        assert_same_bits(weight, read.to(weight.dtype))
    assert relative_error(logits(ours), logits(theirs)) < 0.05


@pytest.mark.parametrize("name", PRESETS)
def test_their_folder_gives_their_bytes_and_dequantized_weights(name, tmp_path):
    write_theirs(tmp_path, {"group_0": preset(name)})
    ours, stored = lineal.load(tmp_path), tensors_in(tmp_path)

    assert [row.recipe for row in lineal.explain(ours)] == [PRESETS[name]] * 7 + [None]
    for layer in frozen_names(ours):
        assert_same_bits(ours.get_submodule(layer).weight.operand.data, stored[f"{layer}.weight"])
    assert_same_model(ours, open_theirs(tmp_path))


def test_their_static_input_scale_rounds_inputs_as_they_do(tmp_path):
    write_theirs(tmp_path, {"group_0": preset("FP8")}, dtype=torch.float32)
    ours, theirs = lineal.load(tmp_path), open_theirs(tmp_path, dtype=torch.float32)
    x = torch.randn(16, 128) * 4
    torch.testing.assert_close(*(model.get_submodule(LAYER)(x) for model in (ours, theirs)))

    lineal.save(ours, tmp_path / "again")
    assert_same_bits(logits(open_theirs(tmp_path / "again", dtype=torch.float32)), logits(theirs))


def test_their_groups_and_regular_expressions_pick_the_same_layers(tmp_path):
    weight_only = preset("FP8_DYNAMIC", "re:.*mlp.*").model_copy(update={"input_activations": None})
    groups = {"group_0": weight_only, "group_1": preset("FP8_BLOCK", "re:.*self_attn.*")}
    write_theirs(tmp_path, groups, ["lm_head", "re:.*[kv]_proj$"])
    ours = lineal.load(tmp_path)

    block, row = Recipe("fp8-block"), Recipe(weight_only=True)
    assert [r.recipe for r in lineal.explain(ours)] == [block, None, None, block, *[row] * 3, None]
    assert_same_model(ours, open_theirs(tmp_path))


def test_their_int4_is_refused_by_name(tmp_path):
    write_theirs(tmp_path, {"group_0": preset("W4A16")})
    with pytest.raises(ValueError, match=r"config.json: config_groups.group_0.weights is int4"):
        lineal.load(tmp_path)


@pytest.mark.parametrize("recipe", [*FORMATS, Recipe(weight_only=True)], ids=str)
def test_they_open_our_folder_with_our_weights(recipe, tmp_path):
    # They round scales to the model's dtype, so only in fp32 are the products the same.
    dtype = BF16 if str(recipe).startswith("mx") else torch.float32
    ours = frozen(tiny().to(dtype), recipe, skip="*.o_proj")
    lineal.save(ours, tmp_path)
    assert_same_model(ours, open_theirs(tmp_path, dtype=dtype))


def test_they_open_our_folder_of_two_recipes(tmp_path):
    ours = lineal.convert(tiny().float(), "fp8-block", skip="*.mlp")
    lineal.save(frozen(ours, "fp8", skip="*.self_attn"), tmp_path)
    assert_same_model(ours, open_theirs(tmp_path, dtype=torch.float32))


@pytest.mark.parametrize("kind", [kind for kind in FAMILIES if kind != "gpt2"])
def test_they_open_what_the_command_and_save_write_for_each_family(kind, tmp_path):
    model = tiny(kind).float()
    model.save_pretrained(tmp_path / "plain")
    assert main(["quantize", str(tmp_path / "plain"), str(tmp_path / "streamed")]) == 0
    lineal.save(frozen(model), tmp_path / "saved")
    for folder in ("streamed", "saved"):
        assert_same_model(model, open_theirs(tmp_path / folder, type(model), torch.float32))


@pytest.mark.parametrize("format", ["fp8-block", "mxfp8"])
def test_saving_says_that_they_refuse_columns_that_end_within_a_block(format, tmp_path):
    with pytest.warns(UserWarning) as caught:
        lineal.save(frozen(tiny(intermediate_size=200), format), tmp_path)
    assert any(str(warning.message).startswith("transformers") for warning in caught)
    with pytest.raises((ValueError, RuntimeError), match="200"):
        open_theirs(tmp_path)


@pytest.mark.filterwarnings("ignore:only lineal.load")
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_they_refuse_the_conv1d_and_sparse_layers_that_they_would_misread(kind, tmp_path):
    model = tiny(kind)
    if kind == "llama":
        model.get_submodule(LAYER).weight.data[:64] = 0
        lineal.sparse.sparsify(model)
    lineal.save(frozen(model), tmp_path)
    with pytest.raises(ValueError, match="needs-lineal-load"):
        type(model).from_pretrained(tmp_path)
