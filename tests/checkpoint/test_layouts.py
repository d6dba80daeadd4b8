"""The layouts beside compressed-tensors, and the layers that keep a checkpoint's input rule."""

import copy
import json
import pickle
from types import SimpleNamespace

import pytest
import torch
import transformers
from checkpoint_support import (
    LAYER,
    SCALE,
    WEIGHT,
    editing_tensors,
    frozen_names,
    logits,
    tiny,
    write_foreign,
)
from support import (
    BF16,
    DOMINATED_TOLERANCE,
    E8M0,
    assert_layer_product,
    assert_product,
    assert_same_bits,
    round_to_e4m3,
    scale_values,
    specified,
    spread,
    training_step,
    varied,
)

import lineal
from lineal import Recipe

BLOCKWISE = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
STATIC = {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"}
FBGEMM = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 2.0}
INPUT_SCALE = 2.0**-7


def scales(*shape):
    return (torch.rand(shape) + 0.5) / 2048


def block_parts(n, k, dtype=torch.float32):
    return {"weight_scale_inv": scales(-(-n // 128), -(-k // 128)).to(dtype)}


def static_parts(n, k):
    return {"weight_scale_inv": scales(), "activation_scale": torch.tensor(INPUT_SCALE)}


def row_parts(n, k):
    return {"weight_scale": scales(n, 1)}


@pytest.fixture(params=[(STATIC, static_parts), (FBGEMM, row_parts)], ids=["static", "bounded"])
def calibrated(request, tmp_path, device):
    write_foreign(tmp_path / "foreign", tiny(), *request.param)
    return lineal.load(tmp_path / "foreign", device)


@pytest.mark.parametrize("dtype", [torch.float32, BF16, E8M0], ids=str)
def test_block_scales_multiply_also_where_the_edge_cuts_a_block(dtype, tmp_path):
    model = tiny(intermediate_size=200)
    stored = write_foreign(tmp_path, model, BLOCKWISE, lambda n, k: block_parts(n, k, dtype))
    model = lineal.load(tmp_path, dtype=torch.float32)

    assert len(frozen_names(model)) == 7
    for name in frozen_names(model):
        layer, data = model.get_submodule(name), stored[f"{name}.weight"]
        scale = spread(scale_values(stored[f"{name}.weight_scale_inv"]), (128, 128), data.shape)
        assert layer.recipe == Recipe("fp8-block")
        assert_same_bits(layer.weight.operand.data, data)
        assert_same_bits(layer.weight.clone(), (data.double() * scale).float())


@pytest.mark.parametrize("scale_format", ["float", "ue8m0"])
def test_what_transformers_quantizes_blockwise_has_the_values_it_dequantizes(
    scale_format, tmp_path
):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(scale_fmt=scale_format)
    quantizer, model = SimpleNamespace(quantization_config=config), tiny()
    theirs = Fp8Quantize(quantizer).convert({WEIGHT: [model.get_parameter(WEIGHT).detach()]})
    model.config.quantization_config = config
    model.save_pretrained(tmp_path, state_dict=model.state_dict() | theirs)
    expected = Fp8Dequantize(quantizer)._dequantize_one(*theirs.values(), torch.float32)

    loaded = lineal.load(tmp_path, dtype=torch.float32)
    assert frozen_names(loaded) == [LAYER]
    assert_same_bits(loaded.get_submodule(LAYER).weight.clone(), expected)


def autofp8_parts(n, k):
    return {"weight_scale": scales(), "input_scale": torch.tensor(INPUT_SCALE)}


def mx_parts(name):
    return lambda n, k: {name: torch.randint(112, 118, (n, k // 32), dtype=torch.uint8)}


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], **more}


@pytest.mark.parametrize(
    ("settings", "parts", "format", "is_static"),
    [
        (modelopt("FP8"), autofp8_parts, "fp8-tensor", True),
        ({"quantization": {"quant_algo": "FP8"}}, autofp8_parts, "fp8-tensor", True),
        (
            modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
            lambda n, k: {"weight_scale": scales(n)},
            "fp8",
            False,
        ),
        ({"quant_algo": "FP8"}, autofp8_parts, "fp8-tensor", True),
        (modelopt("MXFP8"), mx_parts("weight_scale"), "mxfp8", False),
        ({"quant_method": "fp8", "activation_scheme": "static"}, autofp8_parts, "fp8-tensor", True),
        ({"quant_method": "fp8"}, lambda n, k: {"weight_scale": scales()}, "fp8-tensor", False),
        ({"quant_method": "fp8"}, block_parts, "fp8-block", False),
        ({"quant_method": "mxfp8"}, mx_parts("weight_scale_inv"), "mxfp8", False),
        (BLOCKWISE | {"weight_block_size": [1, 32]}, mx_parts("weight_scale_inv"), "mxfp8", False),
    ],
)
def test_a_published_layout_gives_its_values(settings, parts, format, is_static, tmp_path):
    has_own_file = "quantization" in settings
    stored = write_foreign(tmp_path, tiny(), None if has_own_file else settings, parts)
    if has_own_file:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    model = lineal.load(tmp_path, dtype=torch.float32)

    layer, scale = model.get_submodule(LAYER), stored.get(SCALE, stored.get(f"{SCALE}_inv"))
    scale = 2.0 ** (scale.double() - 127) if format == "mxfp8" else scale.double()
    scale = scale.reshape(len(scale) if scale.dim() else 1, -1)
    scale = spread(scale, (256 // scale.shape[0], 128 // scale.shape[1]), (256, 128))
    assert len(frozen_names(model)) == 7 and layer.recipe == Recipe(format)
    assert_same_bits(layer.weight.clone(), (stored[WEIGHT].double() * scale).float())
    assert getattr(layer, "input_scale", None) == (INPUT_SCALE if is_static else None)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (modelopt("NVFP4_AWQ"), "unknown quant_algo 'NVFP4_AWQ'"),
        (modelopt("FP8"), "input_scale is missing"),
        (BLOCKWISE | {"weight_block_size": [64, 64]}, r"weight_block_size is \[64, 64\]"),
        (BLOCKWISE, r"F32 of shape \(\)"),
    ],
)
def test_a_layout_that_does_not_fit_is_named(settings, message, tmp_path):
    write_foreign(tmp_path, tiny(), settings, lambda n, k: {"weight_scale": scales()})
    with pytest.raises(ValueError, match=message):
        lineal.load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (modelopt("FP8", kv_cache_scheme={"num_bits": 8, "type": "float"}), "{0}_proj.{0}_scale"),
        ({"quant_method": "fp8", "kv_cache_scheme": "static"}, "{0}_proj.output_scale"),
    ],
)
def test_cache_scales_are_saved_where_compressed_tensors_finds_them(settings, name, tmp_path):
    pytest.importorskip("compressed_tensors")
    write_foreign(tmp_path / "theirs", tiny(), settings, autofp8_parts)
    with editing_tensors(tmp_path / "theirs") as tensors:
        for part, scale in (("k", 0.25), ("v", 0.5)):
            tensors[f"model.layers.0.self_attn.{name.format(part)}"] = torch.tensor(scale)
    lineal.save(lineal.load(tmp_path / "theirs"), tmp_path / "ours")

    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "ours")
    attention = model.model.layers[0].self_attn
    assert (attention.k_scale.tolist(), attention.v_scale.tolist()) == ([0.25], [0.5])


def test_fbgemms_bound_caps_the_amax_of_each_input_row(tmp_path, device):
    stored = write_foreign(tmp_path, tiny(), FBGEMM, row_parts)
    layer, x = lineal.load(tmp_path, device).get_submodule(LAYER), varied(16, 128, device=device)
    data, scale = specified(x, "fp8", amax_limit=2.0)

    assert x.abs().max() > 4
    weight = (stored[WEIGHT].double() * stored[SCALE]).to(device)
    assert_product(layer(x), data * scale, weight, tolerance=DOMINATED_TOLERANCE / 4)


def test_a_static_input_scale_is_used_and_saturates(tmp_path, device):
    stored = write_foreign(tmp_path, tiny(), STATIC, static_parts)
    layer, x = lineal.load(tmp_path, device).get_submodule(LAYER), varied(16, 128, device=device)
    inputs = round_to_e4m3(x.double() / INPUT_SCALE) * INPUT_SCALE
    weight = (stored[WEIGHT].double() * stored[f"{SCALE}_inv"]).to(device)

    assert x.abs().max() > 2 * 448 * INPUT_SCALE
    assert_product(layer(x), inputs, weight, tolerance=DOMINATED_TOLERANCE / 4)
    x[3, 5] = torch.inf
    assert layer(x).isnan().all(1).tolist() == [row == 3 for row in range(16)]


def test_an_input_rule_does_not_clip_gradients(calibrated, device):
    layer = calibrated.get_submodule(LAYER)
    x, dy = varied(16, 128, device=device), varied(16, 256, device=device) * 1000
    y, dx = training_step(layer, x.view(2, 8, 128), [], dy.view(2, 8, 256))

    assert_same_bits(y.view(16, 256), layer(x))
    assert_layer_product(dx, dy, layer.weight.T.clone(), layer.recipe)


def test_an_input_rule_outlives_saving_copying_and_casting(calibrated, tmp_path, device):
    expected = logits(calibrated)
    lineal.save(calibrated, tmp_path / "ours")
    assert_same_bits(logits(lineal.load(tmp_path / "ours", device)), expected)

    layer, x = calibrated.get_submodule(LAYER), varied(16, 128, device=device)
    lineal.save(layer, tmp_path / "layer")
    reopened = lineal.load(
        tmp_path / "layer", device, into=torch.nn.Linear(128, 256, False, "meta")
    )
    emptied = copy.deepcopy(layer).to_empty(device=device)
    emptied.load_state_dict(layer.state_dict())
    copies = pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer).type(BF16)
    for other in (reopened, emptied, *copies):
        assert_same_bits(other(x), layer(x))


def test_explain_names_the_input_rule(calibrated):
    notes = {row.note for row in lineal.explain(calibrated) if row.frozen}
    assert notes in ({"inputs by a stored scale"}, {"inputs scaled by row, amax at most 2"})


@pytest.mark.usefixtures("fresh_compiler")
def test_a_layer_with_an_input_rule_compiles(calibrated, device):
    layer, x = calibrated.get_submodule(LAYER), varied(16, 128, device=device)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    for got, expected in zip(*(training_step(f, x, []) for f in (compiled, layer)), strict=True):
        assert_same_bits(got, expected)
