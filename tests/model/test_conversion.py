"""`convert` and `freeze` on whole models."""

import copy

import pytest
import torch
from support import (
    BF16,
    assert_all,
    assert_same_bits,
    every_format,
    held_bytes,
    mlp,
    ones,
    varied,
)
from torch import nn
from torch.nn.utils import prune

import lineal
from lineal import Recipe


def recipes(model):
    return [row.recipe and row.recipe.format for row in lineal.explain(model)]


@every_format
def test_convert_works_in_place_and_keeps_parameters_and_state(format, device):
    model, x = mlp(device), varied(256, 128, device=device)
    modules, parameters, keys = list(model), list(model.parameters()), list(model.state_dict())
    assert lineal.convert(model, format) is model
    assert list(model) == modules and list(model.state_dict()) == keys
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert type(model[0]) is type(model[2]) is lineal.Linear
    hidden = lineal.linear(x, *parameters[:2], recipe=format).relu()
    assert_same_bits(model(x), lineal.linear(hidden, *parameters[2:], recipe=format))


def test_a_root_that_is_a_linear_of_any_size_is_converted():
    layer = nn.Linear(1, 1)
    assert lineal.convert(layer, Recipe("mxfp8", "fast")) is layer
    assert layer.recipe == Recipe("mxfp8", "fast")


def test_converting_again_changes_the_recipe_of_what_is_not_skipped():
    model = lineal.convert(lineal.convert(mlp("cpu")), "mxfp8", skip="0")
    assert recipes(model) == ["fp8", "mxfp8"]


@every_format
def test_hooks_aliases_ties_and_an_earlier_optimizer_are_kept(format, device):
    shared, tied = (nn.Linear(128, 128, bias=False, device=device, dtype=BF16) for _ in range(2))
    tied.weight = nn.init.ones_(shared.weight)
    model = nn.ModuleDict({"first": shared, "alias": shared, "tied": tied})
    optimizer = torch.optim.SGD(model.parameters(), lr=1 / 32)
    shared.register_forward_pre_hook(lambda module, arguments: 2 * arguments[0])
    shared.register_forward_hook(lambda module, arguments, output: -output)
    lineal.convert(model, format)
    assert model["alias"] is model["first"] and tied.weight is shared.weight

    x = ones(16, 128, device=device)
    shared(x).sum().backward()
    optimizer.step()
    assert_all(tied(x), 256)
    lineal.freeze(model)
    assert_all(model["alias"](x), -512)
    assert held_bytes(model.buffers()) == held_bytes(tied.buffers())


def test_a_weight_tied_to_an_embedding_stays_tied_and_explain_says_so():
    model = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 32), nn.Linear(32, 8))
    model[2].weight = model[0].weight
    middle, head = lineal.explain(lineal.freeze(lineal.convert(model)))
    assert model[2].weight is model[0].weight
    assert (middle.frozen, head.frozen) == (True, False)
    assert "tied to 0.weight" in head.note


def test_a_weight_tied_to_a_skipped_layer_stays_tied():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    lineal.freeze(lineal.convert(model, skip="1"))
    assert model[1].weight is model[0].weight


class Tagged(nn.Linear):
    def tag(self):
        return "kept"


def test_a_subclass_without_its_own_forward_is_converted_and_keeps_its_methods():
    layer, x = Tagged(128, 8), torch.randn(4, 128)
    expected = lineal.linear(x, layer.weight, layer.bias)
    for change in (lineal.convert, copy.deepcopy, lineal.freeze, copy.deepcopy):
        layer = change(layer)
        assert isinstance(layer, Tagged) and layer.tag() == "kept"
        assert_same_bits(layer(x), expected)


def test_a_pruned_layer_trains_with_its_mask_and_is_not_frozen():
    layer, x = prune.random_unstructured(nn.Linear(128, 8), "weight", 0.5), torch.randn(4, 128)
    lineal.convert(layer)(x).sum().backward()
    assert torch.equal(layer.weight_orig.grad != 0, layer.weight_mask.bool())
    with pytest.raises(ValueError, match="pruning"):
        lineal.freeze(layer)


def encoder_layer():
    return nn.TransformerEncoderLayer(128, 4, 256, dropout=0, batch_first=True)


@every_format
@pytest.mark.parametrize("frozen", [False, True])
def test_an_encoder_layer_in_eval_mode_is_really_quantized(format, frozen):
    layer, x = encoder_layer(), torch.randn(2, 8, 128)
    with torch.no_grad():
        original, training = layer(x), lineal.convert(layer, format)(x)
        evaluated = (lineal.freeze(layer) if frozen else layer).eval()(x)
    torch.testing.assert_close(evaluated, training, rtol=0, atol=1e-4)
    assert 1e-3 < (evaluated - original).abs().max() < 0.1


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_with_a_padding_mask_is_right_in_eval_mode(frozen):
    model, x = lineal.convert(nn.TransformerEncoder(encoder_layer(), 1)), torch.randn(2, 8, 128)
    padding = torch.arange(8) >= torch.tensor([[8], [5]])
    with torch.no_grad():
        training = model(x, src_key_padding_mask=padding)
        model = lineal.freeze(model) if frozen else model
        evaluated = model.eval()(x, src_key_padding_mask=padding)
    torch.testing.assert_close(evaluated[~padding], training[~padding], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"recipe": "int4"}, ValueError, "'int4'.*'fp8'"),
        ({"recipe": 8}, TypeError, "recipe"),
        ({"skip": ["0", "head"]}, ValueError, "skip pattern 'head' matches no"),
        ({"skip": "1"}, ValueError, "skip pattern '1' matches no"),
        ({"include": "head"}, ValueError, "include pattern 'head' matches no"),
        ({"skip": [0]}, TypeError, "skip.*int"),
        ({}, TypeError, "weight of 2 is torch.float64"),
    ],
)
def test_a_failed_convert_names_the_cause_and_changes_nothing(arguments, error, message):
    model = mlp("cpu")
    model[2].double()
    before = [(type(module), set(vars(module))) for module in model]
    with pytest.raises(error, match=message):
        lineal.convert(model, **arguments)
    assert [(type(module), set(vars(module))) for module in model] == before


def test_a_frozen_layer_cannot_be_converted_to_another_format():
    model = lineal.convert(mlp("cpu"))
    lineal.freeze(model[2])
    with pytest.raises(ValueError, match="frozen as 'fp8'"):
        lineal.convert(model, "mxfp8")
    assert recipes(model) == ["fp8", "fp8"]


def test_a_failed_freeze_names_the_layer_and_changes_nothing():
    model = lineal.convert(mlp("cpu"))
    nn.utils.parametrizations.weight_norm(model[2])
    with pytest.raises(ValueError, match=r"weight of 2.*parametrization"):
        lineal.freeze(model)
    assert isinstance(model[0].weight, nn.Parameter)


def test_the_format_none_stays_trainable_through_freeze():
    model = lineal.convert(lineal.convert(mlp("cpu")), "none", skip="0")
    assert [row.frozen for row in lineal.explain(lineal.freeze(model))] == [True, False]


def test_converting_nothing_warns_and_freezing_nothing_is_an_error():
    with pytest.warns(UserWarning, match="changed no layer"):
        model = lineal.convert(mlp("cpu"), skip="*")
    with pytest.raises(ValueError, match=r"lineal\.convert"):
        lineal.freeze(model)


@pytest.mark.parametrize("function", [lineal.convert, lineal.freeze, lineal.explain])
def test_what_is_not_a_module_is_named(function):
    with pytest.raises(TypeError, match="model is a str"):
        function("gpt2")
