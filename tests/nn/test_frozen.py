"""Layers whose quantized weight is the only copy."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from support import (
    BF16,
    assert_all,
    assert_layer_product,
    assert_same_bits,
    assert_same_results,
    every_format,
    every_kernel,
    held_bytes,
    mlp,
    ones,
    ones_layer,
    rounded,
    saved_by,
    training_step,
    varied,
    varied_layer,
)
from torch import nn

import lineal
from lineal import Recipe


def tensors_of(layer):
    attributes = [value for value in vars(layer).values() if isinstance(value, torch.Tensor)]
    return [layer.weight.operand.data, layer.weight.operand.scale, *layer.buffers(), *attributes]


@every_format
@pytest.mark.parametrize("shape", [(16, 256, 128), (256, 256, 128), (273, 250, 250)], ids=str)
def test_freezing_keeps_the_bits_of_the_output(format, shape, device):
    m, n, k = shape
    layer, x = varied_layer(format, device, features=(k, n)), varied(m, k, device=device)
    expected = layer(x)
    assert lineal.freeze(layer) is layer
    assert isinstance(layer, lineal.Linear)
    assert_same_bits(layer(x), expected)


@every_format
@pytest.mark.parametrize("weight_only", [False, True])
def test_gradients_pass_through_a_requantized_transpose(format, weight_only, device):
    recipe = Recipe(format, weight_only=weight_only)
    layer = varied_layer(recipe, device)
    x, dy = varied(256, 128, device=device), varied(256, 256, device=device)
    stored = rounded(layer.weight, format, "weight").float().to(BF16)
    y, _, db = training_step(layer, x, [layer.bias], dy)
    frozen_y, dx, frozen_db = training_step(lineal.freeze(layer), x, [layer.bias], dy)
    assert_same_results([frozen_y, frozen_db], [y, db])
    assert_layer_product(dx, dy, stored.T, recipe)


@every_format
@every_kernel
def test_a_residual_connection_gets_both_gradients(format, rows, device):
    layer, x = lineal.freeze(ones_layer(format, device)), ones(rows, 128, device=device)
    assert (training_step(lambda x: x + layer(x), x, [], x)[1] == 129).all()


@every_format
def test_the_weight_takes_at_most_52_percent_of_bf16_even_after_use(format, device):
    layer, x = ones_layer(format, device), ones(256, 128, device=device)
    training_step(lambda x: layer(x, is_first_microbatch=True), x, [])
    original, size = weakref.ref(layer.weight), layer.weight.nbytes
    lineal.freeze(layer)
    training_step(lambda x: layer(x, is_first_microbatch=True), x, [])
    saved = saved_by(layer, x.requires_grad_())
    gc.collect()
    assert original() is None
    assert 0.5 * size <= held_bytes([*tensors_of(layer), *saved]) <= 0.52 * size


@every_format
def test_fp32_master_weights_freeze_to_the_bytes_that_training_used(format, device):
    layer = varied_layer(format, device, dtype=torch.float32)
    used = lineal.quantize(layer.weight, format, role="weight").rowwise
    held = lineal.freeze(layer).to(BF16).weight.operand
    assert_same_results([held.data, held.scale], [used.data, used.scale])


@every_format
@pytest.mark.parametrize(
    ("change", "dtype"),
    [
        pytest.param(nn.Module.half, torch.float16, id="half"),
        pytest.param(lambda layer: layer.float().to(BF16), BF16, id="to"),
        pytest.param(lambda layer: layer.type(torch.float32), torch.float32, id="type"),
        pytest.param(nn.Module.cpu, BF16, id="cpu"),
        pytest.param(nn.Module.share_memory, BF16, id="share_memory"),
        pytest.param(copy.deepcopy, BF16, id="deepcopy"),
        pytest.param(lambda layer: pickle.loads(pickle.dumps(layer)), BF16, id="pickle"),
    ],
)
def test_data_and_scales_survive_casts_and_copies(format, change, dtype, device):
    layer = lineal.freeze(varied_layer(format, device, features=(250, 250)))
    layer.bias.data.round_()
    x = varied(273, 250, device=device)
    expected = layer(x)
    layer = change(layer)
    assert (layer.weight.dtype, layer.bias.dtype) == (dtype, dtype)
    assert (layer.weight.requires_grad, layer.bias.requires_grad) == (False, True)
    assert_same_bits(layer.to(device, BF16)(x), expected)


def test_a_layer_frozen_in_inference_mode_passes_gradients_later(device):
    layer, x = ones_layer("fp8", device), ones(16, 128, device=device)
    with torch.inference_mode():
        lineal.freeze(layer)
    assert_all(training_step(layer, x, [], x)[1], 128)


def test_a_weight_loaded_before_backward_is_an_error_as_in_torch(device):
    layer = lineal.freeze(ones_layer("fp8", device))
    y = layer(ones(16, 128, device=device).requires_grad_())
    layer.load_state_dict({"weight": torch.zeros(128, 128)})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_autocast_sets_the_dtype_of_the_output(device):
    layer = lineal.freeze(ones_layer("fp8", device, dtype=torch.float32))
    with torch.autocast(device.type, BF16):
        y = layer(ones(16, 128, device=device, dtype=torch.float32))
    assert y.dtype == BF16
    assert_all(y, 128)


class Doubled(lineal.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def test_a_subclass_of_linear_keeps_its_own_forward(device):
    layer = Doubled(128, 128, bias=False, device=device, dtype=BF16)
    nn.init.ones_(layer.weight)
    layer = pickle.loads(pickle.dumps(lineal.freeze(layer)))
    assert isinstance(layer, Doubled) and lineal.explain(layer)[0].frozen
    assert_all(layer(ones(16, 128, device=device)), 256)


def test_freezing_twice_changes_nothing():
    model, x = lineal.freeze(lineal.convert(mlp("cpu"))), varied(16, 128, device="cpu")
    expected = model(x)
    assert_same_bits(lineal.freeze(model)(x), expected)


def test_the_recipe_can_change_but_not_its_format():
    layer, x = varied_layer("fp8", "cpu"), varied(16, 128, device="cpu")
    recipe = Recipe(weight_only=True)
    expected = lineal.linear(x, layer.weight, layer.bias, recipe=recipe)
    lineal.freeze(layer).recipe = recipe
    with pytest.raises(ValueError, match=r"frozen as 'fp8'.*'mxfp8'"):
        layer.recipe = "mxfp8"
    assert_same_bits(layer(x), expected)


def test_a_new_parameter_makes_the_layer_trainable_again():
    layer, x = lineal.freeze(ones_layer("fp8", "cpu")), ones(16, 128, device="cpu")
    layer.weight = nn.Parameter(2 * ones(128, 128, device="cpu"))
    y, _, dw = training_step(layer, x, [layer.weight], x)
    assert_all(y, 256)
    assert_all(dw, 16)


def test_misuse_is_named():
    layer = lineal.freeze(ones_layer("fp8", "cpu"))
    with pytest.raises(TypeError, match="float64"):
        layer.double()
    with pytest.raises(ValueError, match="128 columns but x has 120"):
        layer(torch.ones(4, 120))
