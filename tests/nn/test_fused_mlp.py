"""The fused gated MLP gives what its three layers give."""

import pytest
import torch
from fusion_support import (
    ACTIVATIONS,
    HIDDEN,
    ROWS,
    WIDTH,
    Mlp,
    assert_alike,
    assert_near,
    assert_trains_alike,
    count_calls,
    counted_inputs,
    exact_activation,
    inputs,
    notes,
    step,
    twins,
)
from support import (
    BF16,
    FORMATS,
    assert_same_results,
    held_bytes,
    rounded,
    saved_by,
    training_step,
    varied,
)
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

import lineal
from lineal import Recipe
from lineal.nn import freezing
from lineal.nn.weight import InputRule

frozen_or_not = pytest.mark.parametrize("frozen", [False, True], ids=["trainable", "frozen"])


@frozen_or_not
@pytest.mark.parametrize("recipe", [*FORMATS, Recipe("mxfp8", "exact")], ids=str)
def test_it_trains_and_infers_as_its_layers_do(recipe, frozen, device):
    (fused, plain), x = twins(Mlp(), device, recipe, frozen=frozen), inputs(device)
    assert_trains_alike(fused, plain, x.view(2, -1, WIDTH))
    with torch.inference_mode():
        assert_alike(fused(x), plain(x))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_it_follows_the_documented_numerics_in_float64(activation, device):
    (fused, _), x = twins(Mlp(activation), device), inputs(device)
    weights = [layer.weight for layer in (fused.gate, fused.up, fused.down)]

    def product(a, b):
        return (rounded(a, "fp8") @ rounded(b, "fp8").T).to(BF16)

    gate, up = (product(x, weight).double().requires_grad_() for weight in weights[:2])
    hidden = exact_activation(gate, activation) * up
    y = product(hidden.to(BF16), weights[2])
    dh = product(y, weights[2].T).double()
    d_gate, d_up = (d.to(BF16) for d in torch.autograd.grad(hidden, (gate, up), dh))
    dx = product(d_gate, weights[0].T) + product(d_up, weights[1].T)
    dw = product(d_gate.T, x.T), product(d_up.T, x.T), product(y.T, hidden.to(BF16).T)
    got = training_step(fused, x, weights, y)
    for ours, expected in zip(got, (y, dx, *dw), strict=True):
        assert_near(ours, expected, 0.03)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_is_told_from_the_others(activation, device):
    fused, plain = twins(Mlp(activation), device)
    assert notes(fused)["gate"] == f"gate of a fused {activation} MLP"
    assert_trains_alike(fused, plain, inputs(device))


@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
def test_ragged_sizes_biases_and_strided_input_are_right(format, device):
    fused, plain = twins(Mlp(bias=True, width=70, hidden=131), device, format)
    assert_trains_alike(fused, plain, varied(70, 37, device=device).T)


@pytest.mark.parametrize(
    "trained", ["x", "gate.weight", "up.weight", "down.weight", "up.bias", "down.bias"]
)
def test_any_one_gradient_can_be_asked_for_alone(trained, device):
    results, x = [], inputs(device).requires_grad_(trained == "x")
    for model in twins(Mlp(bias=True), device):
        model.requires_grad_(False)
        leaf = x if trained == "x" else model.get_parameter(trained).requires_grad_()
        y = model(x)
        results.append(torch.autograd.grad(y, leaf, y.detach()))
    assert_alike(*results)


def test_only_the_input_and_its_gradient_meet_the_ordinary_quantizer(device, monkeypatch):
    (fused, _), counts = twins(Mlp(), device), count_calls(monkeypatch)
    step(fused, counted_inputs(device))
    assert counts == {"rows": 2, "columns": 2, "gated": 1, "gradients": 1}


def test_it_saves_gate_up_and_one_fp8_copy(device):
    (fused, _), x = twins(Mlp(), device), inputs(device).requires_grad_()
    saved = [tensor for tensor in saved_by(fused, x) if not isinstance(tensor, nn.Parameter)]
    assert held_bytes(saved) == ROWS * (2 * 2 * HIDDEN + WIDTH) + 4 * WIDTH


@frozen_or_not
@pytest.mark.parametrize("rows", [16, 64])
@torch.no_grad()
def test_it_decodes_as_its_layers_do(rows, frozen, device):
    (fused, plain), x = twins(Mlp(), device, frozen=frozen), inputs(device, rows)
    for _ in range(3):
        assert_alike(fused(x), plain(x))


@frozen_or_not
def test_autocast_gives_the_dtypes_and_values_of_the_layers(frozen, device):
    fused, plain = twins(Mlp(), device, frozen=frozen, dtype=torch.float32)
    x, casting = inputs(device, dtype=torch.float32), torch.autocast(device.type, BF16)
    assert_alike(step(fused, x, casting(fused)), step(plain, x, casting(plain)))


def test_reuse_weights_quantizes_each_weight_once_and_sees_a_step(device):
    (fused, plain), x = twins(Mlp(), device), inputs(device)
    with lineal.reuse_weights(fused):
        step(fused, x)
        cached = fused.down._weight_cache.columnwise
        assert_trains_alike(fused, plain, x)
        assert cached is not None and fused.down._weight_cache.columnwise is cached
        with torch.no_grad():
            fused.gate.weight.neg_()
            plain.gate.weight.neg_()
        assert_trains_alike(fused, plain, x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_bits(reentrant, device):
    (fused, _), x = twins(Mlp(), device), inputs(device)
    again = step(fused, x, lambda x: checkpoint(fused, x, use_reentrant=reentrant))
    assert_same_results(again, step(fused, x))


def test_the_result_may_be_changed_in_place_and_backward_may_run_twice(device):
    (fused, _), x = twins(Mlp(), device), inputs(device).view(2, -1, WIDTH).requires_grad_()
    loss = fused(x).mul_(2).sum()
    assert_same_results(*(torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)))


def test_a_nan_reaches_its_own_row_alone(device):
    (fused, _), x = twins(Mlp(), device, frozen=True), inputs(device)
    x[3, 5] = torch.nan
    assert fused(x).isnan().sum(1).tolist() == [WIDTH * (row == 3) for row in range(ROWS)]


def test_a_second_derivative_is_refused(device):
    (fused, _), x = twins(Mlp(), device), inputs(device).requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(fused(x).sum(), x, create_graph=True)


def test_bad_input_gets_the_errors_of_the_layers(device):
    (fused, _), x = twins(Mlp(), device), inputs(device)
    with pytest.raises(ValueError, match="weight has 128 columns but x has 64"):
        fused(x[:, :64])
    with pytest.raises(TypeError, match="cast one of them"):
        fused(x.float())
    with pytest.raises(TypeError, match="x is a list"):
        fused([1.0])


def test_empty_nested_and_keyword_inputs_are_right(device):
    (fused, plain), x = twins(Mlp(), device), inputs(device)
    assert fused(x[:0]).shape == (0, WIDTH)
    nested = torch.nested.nested_tensor([x[:100], x[100:]], layout=torch.jagged)
    assert_alike(fused(nested).values(), plain(x))
    assert_alike(fused(x=x), plain(x))


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


def set_recipe(*names, **options):
    def change(mlp):
        for name in names:
            mlp.get_submodule(name).recipe = Recipe(**options)

    return change


def make_sparse(mlp, name="down"):
    with torch.no_grad():
        mlp.get_submodule(name).weight[:64, :128] = 0
    lineal.sparse.sparsify(mlp.get_submodule(name))


def calibrate(mlp, name="up"):
    freezing.calibrate(
        lineal.freeze(mlp).get_submodule(name), InputRule("row", amax_limit=1.0), None
    )


def replace_forward(mlp):
    mlp.up.forward = lambda x, forward=mlp.up.forward: -forward(x)


CHANGES = {
    "gate has a hook": lambda m: m.gate.register_forward_hook(lambda _, __, y: -y),
    "down has a hook": lambda m: m.down.register_forward_pre_hook(lambda _, x: -x[0]),
    "up has a hook": replace_forward,
    "act has a hook": lambda m: m.act.register_full_backward_hook(lambda _, dx, dy: (-dx[0],)),
    "act.forward has changed": lambda m: setattr(m, "act", nn.ReLU()),
    "act.approximate has changed": lambda m: setattr(m.act, "approximate", "tanh"),
    "down has a hook;": lambda m: prune.l1_unstructured(m.down, "weight", 0.5),
    "not a converted layer": lambda m: setattr(m, "up", nn.Sequential(m.up, Doubled())),
    "different recipes": set_recipe("up", format="mxfp8"),
}
PARTS = {
    "parametrized": lambda m: parametrize.register_parametrization(m.up, "weight", Doubled()),
    "another format in down": set_recipe("down", format="mxfp8"),
    "weight only": set_recipe("gate", "up", "down", weight_only=True),
    "unquantized weight gradient": set_recipe("gate", "up", "down", quantize_weight_grad=False),
    "sparse down": make_sparse,
    "sparse gate": lambda m: make_sparse(m, "gate"),
    "calibrated up": calibrate,
    "calibrated down": lambda m: calibrate(m, "down"),
    "frozen gate": lambda m: lineal.freeze(m.gate),
}


@pytest.mark.parametrize("part", PARTS)
def test_it_stays_fused_whatever_parts_its_layers_get(part, device, monkeypatch):
    fused, plain = twins(Mlp(), device)
    PARTS[part](fused)
    PARTS[part](plain)
    x = inputs(device)
    expected, counts = step(plain, x), count_calls(monkeypatch)
    assert_alike(step(fused, x), expected)
    assert counts["gated"] + counts["written"] > 0
    assert notes(fused)["down"] == "down of a fused silu MLP"


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_after_fuse_takes_effect_and_is_explained(reason, device):
    fused, plain = twins(Mlp("gelu"), device)
    CHANGES[reason](fused)
    CHANGES[reason](plain)
    x = inputs(device)
    assert_same_results(step(fused, x), step(plain, x))
    assert reason.rstrip(";") in notes(fused)["down"]


def test_it_is_fused_again_once_a_hook_has_gone(device, monkeypatch):
    (fused, _), counts, seen = twins(Mlp(), device), count_calls(monkeypatch), []
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(layer)):
        fused(inputs(device))
    assert seen == [fused.gate, fused.act, fused.up, fused.down, fused] and not counts
    fused(inputs(device))
    assert counts == {"gated": 1}


@pytest.mark.gpu
@pytest.mark.parametrize("bias", [False, True])
def test_a_large_call_without_autograd_keeps_the_bits_of_one_with(bias, device):
    """On Hopper it has the gate in the matmul's epilogue."""
    (fused, _), x = twins(Mlp(bias=bias, hidden=1224), device), inputs(device, 2600)
    expected = fused(x).detach()
    with torch.no_grad():
        assert_same_results([fused(x) for _ in range(3)], [expected] * 3)
