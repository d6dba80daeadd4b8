"""`lineal.Linear` as a module."""

import copy
import pickle

import pytest
import torch
from support import (
    BF16,
    assert_all,
    assert_same_bits,
    assert_same_results,
    every_format,
    every_kernel,
    mlp,
    ones,
    ones_layer,
    training_step,
    varied,
    varied_layer,
)
from torch import nn

import lineal
from lineal import Recipe


def test_it_is_an_nn_linear_with_the_same_initial_state():
    ours = lineal.Linear(8, 4, recipe="mxfp8")
    torch.manual_seed(0)
    assert isinstance(ours, nn.Linear)
    torch.testing.assert_close(ours.state_dict(), nn.Linear(8, 4).state_dict(), rtol=0, atol=0)
    assert repr(ours) == "Linear(in_features=8, out_features=4, bias=True, recipe=mxfp8)"


@every_format
def test_it_computes_as_the_function_does(format, device):
    layer, x = varied_layer(format, device), varied(256, 128, device=device)
    assert_same_bits(layer(input=x), lineal.linear(x, layer.weight, layer.bias, recipe=format))


def test_the_recipe_can_be_changed(device):
    layer, x = varied_layer("fp8", device), varied(256, 128, device=device)
    layer.recipe = "mxfp8"
    assert layer.recipe == Recipe("mxfp8")
    assert_same_bits(layer(x), lineal.linear(x, layer.weight, layer.bias, recipe="mxfp8"))


@every_format
@every_kernel
def test_two_microbatches_add_their_gradients(format, rows, device):
    layer = ones_layer(format, device)
    for _ in range(2):
        layer(ones(rows, 128, device=device)).sum().backward()
    assert_all(layer.weight.grad, 2 * rows)


@every_format
def test_nothing_is_cached_unasked_even_in_eval_mode(format, device):
    layer = ones_layer(format, device).eval().requires_grad_(False)
    x = ones(16, 128, device=device)
    with torch.no_grad():
        assert_all(layer(x), 128)
        layer.weight.data.fill_(2)
        assert_all(layer(x), 256)


@every_format
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_converted_model_trains_alike(format, clone, device):
    model, x = lineal.convert(mlp(device), format), varied(256, 128, device=device)
    model[0].bias.requires_grad_(False)
    other = clone(model)
    assert [p.requires_grad for p in other.parameters()] == [True, False, True, True]
    assert other[0].weight.data_ptr() != model[0].weight.data_ptr()
    assert_same_results(*(training_step(m, x, [m[0].weight]) for m in (other, model)))


@every_format
def test_casts_keep_the_values_the_recipe_and_requires_grad(format, device):
    layer = ones_layer(format, device, bias=True, dtype=torch.float32)
    nn.init.zeros_(layer.bias).requires_grad_(False)
    assert layer.half().weight.dtype == torch.float16
    assert_all(layer.to(BF16)(ones(16, 128, device=device)), 128)
    assert (layer.weight.requires_grad, layer.bias.requires_grad) == (True, False)
    assert layer.recipe == Recipe(format)


@every_format
def test_a_layer_built_on_meta_works_once_it_is_initialised(format, device):
    layer = lineal.convert(nn.Linear(128, 128, bias=False, device="meta", dtype=BF16), format)
    shapes = training_step(layer, ones(16, 128, device="meta"), [layer.weight])
    assert [result.shape for result in shapes] == [(16, 128), (16, 128), (128, 128)]
    layer.zero_grad()
    layer.to_empty(device=device).reset_parameters()
    assert layer.weight.abs().max() <= 0.09
    nn.init.ones_(layer.weight)
    assert_all(layer(ones(16, 128, device=device)), 128)


@every_format
def test_training_learns_a_linear_map(format, device):
    layer = lineal.Linear(128, 256, device=device, dtype=BF16, recipe=format)
    x = torch.randn(256, 128).to(device, BF16)
    target = x @ (torch.randn(128, 256) / 11).to(device, BF16)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.02)
    for _ in range(50):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(layer(x), target)
        loss.backward()
        optimizer.step()
    assert loss < 0.02 * target.square().mean()


def test_a_pickle_from_a_later_version_is_refused():
    rebuild, (*classes, version), _ = lineal.freeze(ones_layer("fp8", "cpu")).__reduce_ex__(4)
    with pytest.raises(ValueError, match="upgrade lineal"):
        rebuild(*classes, version + 1)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"'fp4'.*'fp8'"):
        lineal.Linear(4, 4, recipe="fp4")
    layer = lineal.Linear(4, 4)
    with pytest.raises(ValueError, match="'fp4'"):
        layer.recipe = "fp4"
    with pytest.raises(TypeError, match="is_first_microbatch is a Tensor"):
        layer(torch.ones(4), torch.ones(4))
