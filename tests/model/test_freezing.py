"""`unfreeze`, and `convert` of only some layers."""

import copy

import pytest
import torch
from released_support import V1
from support import (
    BF16,
    assert_same_bits,
    assert_same_results,
    every_format,
    rounded,
    training_step,
)
from torch import nn
from weights_support import build, inputs, plain

import lineal


def rows(model):
    return [(row.recipe and row.recipe.format, row.frozen) for row in lineal.explain(model)]


@every_format
@pytest.mark.parametrize("kind", ["dense", "conv1d", "sparse"])
def test_an_unfrozen_model_trains_from_the_dequantized_values(kind, format):
    model, expected = build(kind, format), build(kind, format, frozen=False)
    with torch.no_grad():
        for layer, source in zip(expected[::2], plain(kind)[::2], strict=True):
            turn = torch.t if kind == "conv1d" else torch.clone
            values = turn(rounded(turn(source.weight), format, "weight").float().to(BF16))
            layer.load_state_dict({"weight": values}, strict=False)
    assert lineal.unfreeze(model) is model
    assert [type(p) for p in model.parameters()] == [nn.Parameter] * 4
    assert_same_results(*(training_step(m, inputs(), m.parameters()) for m in (model, expected)))
    assert_same_bits(lineal.freeze(model)(inputs()), build(kind, format)(inputs()))


def test_a_part_can_be_unfrozen_and_what_was_never_frozen_stays():
    model = lineal.convert(plain())
    lineal.freeze(model[0])
    trainable = model[2].weight.requires_grad_(False)
    assert rows(lineal.unfreeze(model)) == [("fp8", False)] * 2
    assert model[2].weight is trainable and not trainable.requires_grad
    lineal.unfreeze(lineal.freeze(model)[2])
    assert rows(model) == [("fp8", True), ("fp8", False)]


def test_tied_weights_are_tied_again():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[1].weight = model[0].weight
    lineal.unfreeze(lineal.freeze(lineal.convert(model)))
    assert model[0].weight is model[1].weight and model[0].weight.requires_grad


def test_a_calibrated_layer_forgets_its_input_scale():
    layer = lineal.load(V1 / "folders/static", "cpu").model.layers[0].mlp.down_proj
    x, values = torch.randn(8, 64, dtype=BF16) * 1000, layer.weight.clone()
    assert_same_bits(lineal.unfreeze(layer)(x), lineal.linear(x, values, recipe=layer.recipe))
    assert list(layer.state_dict()) == ["weight"]


def test_an_optimizer_from_before_freeze_trains_the_biases_alone():
    model = build(frozen=False)
    optimizer, bias = torch.optim.SGD(model.parameters(), 0.1), model[2].bias.clone()
    lineal.freeze(model)(inputs()).sum().backward()
    optimizer.step()
    assert torch.equal(model[2].weight, build()[2].weight) and not torch.equal(model[2].bias, bias)


@pytest.mark.parametrize("frozen", [False, True], ids=["before freeze", "after freeze"])
def test_an_optimizer_from_before_unfreeze_raises_rather_than_training_nothing(frozen):
    model = build(frozen=frozen)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    lineal.unfreeze(lineal.freeze(model))(inputs()).sum().backward()
    with pytest.raises(RuntimeError, match="new optimizer after unfreeze"):
        optimizer.step()
    torch.optim.SGD(model.parameters(), 0.1).step()


def test_only_changes_the_layers_that_it_names():
    model = lineal.convert(nn.Sequential(*plain(), nn.Linear(40, 40)), only="0")
    assert rows(model) == [("fp8", False), (None, False), (None, False)]
    assert "only=" in lineal.explain(model)[1].note
    lineal.convert(lineal.freeze(model), "mxfp8", only=["2", "3"], skip="3")
    assert rows(model) == [("fp8", True), ("mxfp8", False), (None, False)]
    with pytest.raises(ValueError, match="only pattern '4' matches no linear layer"):
        lineal.convert(model, only="4")


def test_only_takes_a_router_by_its_own_name_and_not_by_its_parents():
    model = nn.ModuleDict(
        {"moe": nn.ModuleDict({"router": nn.Linear(8, 8), "up": nn.Linear(8, 8)})}
    )
    assert rows(lineal.convert(model, only="moe")) == [(None, False), ("fp8", False)]
    lineal.convert(model, "mxfp8", only="moe.router")
    assert rows(model) == [("mxfp8", False), ("fp8", False)]


def test_a_diffusion_model_converts_in_part_freezes_and_trains_again():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "sample_size": 8}
    original = diffusers.DiTTransformer2DModel(**sizes, num_embeds_ada_norm=4).eval()
    model = lineal.convert(copy.deepcopy(original), only=["*.attn1", "*.ff"])
    arguments = torch.randn(2, 4, 8, 8), torch.tensor([1, 2]), torch.tensor([0, 1])
    expected, converted = original(*arguments).sample, model(*arguments).sample
    assert 0 < (converted - expected).norm() < 0.05 * expected.norm()
    assert_same_bits(lineal.freeze(model)(*arguments).sample, converted)
    assert sum(row.frozen for row in lineal.explain(model)) == 6
    assert (model.dtype, model.num_parameters()) == (original.dtype, original.num_parameters())
    lineal.unfreeze(model)(*arguments).sample.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("origin", ["frozen", "copied", "loaded"])
def test_unfreezing_one_of_two_tied_layers_keeps_the_tie(origin, tmp_path):
    def tied():
        model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
        model[1].weight = model[0].weight
        return model

    first = model = lineal.freeze(lineal.convert(tied()))
    if origin == "copied":
        model = copy.deepcopy(first)
    elif origin == "loaded":
        lineal.save(first, tmp_path)
        lineal.load(tmp_path, into=(model := tied()))
    lineal.unfreeze(model[0])
    assert model[1].weight is model[0].weight
    assert [layer.weight.requires_grad for layer in model] == [True, True, False]
    model(torch.ones(4, 64)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert model is first or not first[1].weight.requires_grad
