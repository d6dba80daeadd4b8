"""A frozen layer serves few rows by replay, once it has seen the kind of call."""

import math

import pytest
import torch
from support import (
    assert_layer_product,
    assert_same_bits,
    assert_same_values,
    every_format,
    laid_out,
    varied,
    varied_layer,
)

import lineal


def frozen(recipe, device, features=(1296, 250)):
    return lineal.freeze(varied_layer(recipe, device, features=features)).requires_grad_(False)


@every_format
@pytest.mark.parametrize("weight_only", [False, True])
def test_later_calls_give_the_bits_of_the_first(format, weight_only, device, family):
    recipe = lineal.Recipe(format, weight_only=weight_only)
    layer = varied_layer(recipe, device, features=(1296, 250)).requires_grad_(False)
    weight = layer.weight.clone()
    lineal.freeze(layer)
    for shape in [(1296,), (2, 5, 1296), (16, 1296), (17, 1296), (4, 16, 1296)]:
        x = varied(math.prod(shape[:-1]), 1296, device=device).view(shape)
        first = layer(x)
        assert_layer_product(first, x, weight, recipe, layer.bias)
        layer(x + 1), layer(x + 2)
        assert_same_bits(layer(x.clone()), first)


@every_format
@pytest.mark.parametrize("features", [(1, 1), (250, 33)])
def test_later_calls_on_ragged_rows_give_the_bits_of_the_first(format, features, device):
    layer = frozen(format, device, features)
    for rows in (1, 33):
        x = varied(rows, features[0], device=device)
        first = layer(x)
        layer(x + 1), layer(x + 2)
        assert_same_bits(layer(x.clone()), first)


@every_format
@pytest.mark.parametrize("rows", [3, 33])
@pytest.mark.parametrize("value", [0.0, 1e-30, 1e30, math.inf, math.nan])
def test_extreme_rows_come_out_as_on_the_general_path(format, rows, value, device):
    layer, x = frozen(format, device), varied(rows, 1296, device=device)
    x[1] *= value
    layer(x), layer(x), layer(x)
    assert_same_values(layer(x), layer(laid_out(x, "stepped")))


@pytest.mark.parametrize("accumulate", ["precise", "exact"])
def test_mxfp8_keeps_values_down_to_the_smallest_step_of_bf16(accumulate, device):
    x = torch.arange(64.0, device=device).remainder(16).view(2, 32) * 2.0**-133
    a = lineal.quantize(x, "mxfp8")
    b = lineal.quantize(torch.full((3, 32), 2.0**100, device=device), "mxfp8", role="weight")
    assert lineal.matmul_nt(a, b, accumulate=accumulate).tolist() == [[240 * 2.0**-33] * 3] * 2


@pytest.mark.parametrize("rows", [4, 33])
def test_layers_of_one_shape_keep_their_own_weights_and_see_new_ones(rows, device):
    one, other = frozen("fp8", device), frozen("fp8", device)
    x = varied(rows, 1296, device=device)
    expected = [layer(laid_out(x, "stepped")) for layer in (one, other)]
    for _ in range(3):
        assert_same_bits(one(x), expected[0])
        assert_same_bits(other(x), expected[1])
    one.load_state_dict(other.state_dict())
    assert_same_bits(one(x), expected[1])
    assert_same_bits(one(laid_out(x, "offset")), expected[1])


def test_a_known_call_still_gets_gradients_autocast_and_errors(device):
    layer, x = frozen("fp8", device), varied(4, 1296, device=device)
    layer(x), layer(x), layer(x)
    assert layer(x.clone().requires_grad_()).requires_grad
    with torch.autocast(device.type, torch.float16):
        assert layer(x).dtype == torch.float16
    with pytest.raises(ValueError, match="columns"):
        layer(x.view(8, 648))
    with pytest.raises(TypeError, match="NoneType"):
        layer(None)
