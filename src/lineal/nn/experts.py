"""`grouped_linear` and `experts`: a weight for each group of rows, and a layer of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lineal import kernels
from lineal.core import reference
from lineal.core.formats import UNSCALED, require_choice, require_float_tensor
from lineal.core.groups import BLOCK
from lineal.core.recipe import Recipe, activation_scaling, as_recipe
from lineal.kernels import replay
from lineal.kernels.tape import Tensors
from lineal.nn import chain, grouped
from lineal.nn.functional import is_sharded
from lineal.nn.grouped import Layout
from lineal.nn.stage import check_weight
from lineal.nn.weight import Weight, weight_of
from lineal.ops import grouped as ops

Gate = str | Callable[[Tensor], Tensor]
"""The activation of a gate that comes before its up, or any function of the first product."""


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    ends: Tensor,
    bias: Tensor | None = None,
    *,
    recipe: Recipe | str = "fp8",
) -> Tensor:
    """`linear` of each group of rows with its own weight, without waiting for the device.

    Args:
        x: [T, K], sorted by group. Rows past `ends[-1]` give zeros, and get zero gradients.
        weight: [E, N, K].
        ends: [E], the running sum of the groups' sizes, on x's device. Ends that fall or pass T
            are an error on the CPU, and make every result NaN on a GPU.
        bias: [E, N].
    """
    stack = _stack("weight", weight, bias, as_recipe(recipe))
    _require_matrix(x)
    _check_stack("weight", stack, x)
    _require_integers("ends", ends, x)
    if ends.shape != weight.shape[:1]:
        raise ValueError(
            f"ends has shape {tuple(ends.shape)} but weight has {len(weight)} groups; pass one "
            "end for each"
        )
    tables: Any = replay.run(_tabulate, x.shape[0], [ends])
    return _product(x, stack, Layout(*tables))


def experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    index: Tensor,
    weights: Tensor,
    *,
    activation: str = "silu",
    recipe: Recipe | str = "fp8",
) -> Tensor:
    """A layer of experts: for each token, the weighted sum of its experts' gated MLPs.

    Args:
        x: [T, H].
        gate_up: [E, 2I, H], the gate first.
        down: [E, H, I].
        index: [T, k], each token's experts. E means none. Any other value out of range is an error
            on the CPU, and makes that token NaN on a GPU.
        weights: [T, k].
        activation: "silu", "gelu" or "gelu_tanh".
    """
    require_choice("activation", activation, reference.ACTIVATIONS)
    recipe = as_recipe(recipe)
    stacks = _stack("gate_up", gate_up, None, recipe), _stack("down", down, None, recipe)
    return run(x, index, weights, *stacks, activation)


def run(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    up: Weight,
    down: Weight,
    gate: Gate,
    after: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """`after` takes the second product's rows and the expert of each, before they are weighted."""
    _check_layer(x, index, weights, up, down, gate)
    count = up.form.shape[0]
    tables: Any = replay.run(_route, count, [index])
    layout: Any = Layout(*tables)
    if isinstance(gate, str) and after is None and _fuses(up, down):
        fused: Any = {"activation": gate, "weights": weights.contiguous().view(-1)}
        return grouped.run(x, (up, down), layout, gathers=True, combines=True, **fused)
    wide = _product(x, up, layout, gathers=True)
    h = gate(wide) if callable(gate) else _gated(wide, gate)
    _check_stack("down", down, h)
    weights = weights.masked_fill(index == count, 0) * torch.where(layout.places < 0, torch.nan, 1)
    if after is not None:
        expert = index.flatten()[layout.slots].clamp(0, count - 1)
        rows = after(_product(h, down, layout), expert)[layout.places]
        return (rows * weights[..., None]).sum(1).to(wide.dtype)
    # Weighted here, the rows are narrower, and backward need not keep the products.
    h = (h * weights.flatten()[layout.slots, None]).to(h.dtype)
    y = _product(h, down._replace(bias=None), layout, combines=True)
    if down.bias is None:
        return y
    is_chosen = index[..., None] == torch.arange(count, device=x.device)
    shares = (is_chosen * weights[..., None]).sum(1)
    return torch.addmm(y, shares.to(y.dtype), down.bias.to(y.dtype))


def describe(
    up: Weight, down: Weight, gate: Gate, rows: int, dtype: torch.dtype, device: torch.device
) -> str:
    """The first product's kernel, for `rows` pairs of a token and an expert."""
    recipe = up.form.recipe
    scalings = activation_scaling(recipe, rebases=False), up.form.scaling
    shape = (rows, *up.form.shape)
    kernel = kernels.describe_grouped_matmul(shape, scalings, recipe.accumulate, dtype, device)
    return kernel + ", fused gate" * (isinstance(gate, str) and _fuses(up, down))


def _fuses(*stacks: Weight) -> bool:
    """Whether nothing needs the values of the gated product or of its gradient, and no tile
    of a quantizer would span gate and up."""
    return stacks[1].form.shape[2] % BLOCK == 0 and all(
        stack.bias is None
        and stack.form.adapter is None
        and stack.form.recipe.quantize_weight_grad
        and activation_scaling(stack.form.recipe) != UNSCALED
        for stack in stacks
    )


def _product(x: Tensor, stack: Weight, layout: Layout, **ends: Any) -> Tensor:
    """One stack with its adapter. `ends` say whether it gathers or combines."""
    y = grouped.run(x, [stack._replace(lora_a=None, lora_b=None)], layout, **ends)
    if stack.form.adapter is None:
        return y
    scaling, dropout, dtype = stack.form.adapter
    halves: Any = stack.lora_a, stack.lora_b
    a, b = (weight_of(half.to(dtype), None, as_recipe("none")) for half in halves)
    x = torch.nn.functional.dropout(x.to(dtype), dropout, dropout > 0)
    low = grouped.run(x, [a], layout, gathers="gathers" in ends) * scaling
    return (y + grouped.run(low, [b], layout, combines="combines" in ends)).to(y.dtype)


def _gated(wide: Tensor, activation: str) -> Tensor:
    gate, up = wide.chunk(2, 1)
    return reference.gated(gate, up, None, activation)[0]


def _tabulate(rows: int, tensors: list[Any]) -> Tensors:
    return ops.tabulate(tensors[0], rows)


def _route(count: int, tensors: list[Any]) -> Tensors:
    return ops.route(tensors[0], count)


def _stack(name: str, tensor: Tensor, bias: Tensor | None, recipe: Recipe) -> Weight:
    require_float_tensor(name, tensor)
    if tensor.dim() != 3 or tensor.shape[0] == 0:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; pass a stack [E, N, K], E > 0")
    return weight_of(tensor, bias, recipe)


def _check_layer(
    x: Tensor, index: Tensor, weights: Tensor, up: Weight, down: Weight, gate: Gate
) -> None:
    _require_matrix(x)
    _check_stack("gate_up", up, x)
    _require_integers("index", index, x)
    require_float_tensor("weights", weights)
    if index.dim() != 2 or index.shape[0] != x.shape[0] or weights.shape != index.shape:
        raise ValueError(
            f"index has shape {tuple(index.shape)} and weights {tuple(weights.shape)}, but x has "
            f"{x.shape[0]} tokens; both must be [tokens, k]"
        )
    if weights.device != x.device:
        raise ValueError(f"weights is on {weights.device} but x is on {x.device}; move one of them")
    (count, wide, _), (other, _, inner) = up.form.shape, down.form.shape
    if count != other or (isinstance(gate, str) and wide != 2 * inner):
        raise ValueError(
            f"gate_up has shape {tuple(up.form.shape)} but down has {tuple(down.form.shape)}; "
            "pass [E, 2I, H] and [E, H, I]"
        )
    _check_stack("down", down, x.new_empty((0, inner)))


def _check_stack(name: str, stack: Weight, x: Tensor) -> None:
    form, bias = stack.form, stack.bias
    if form.recipe.format == "fp8-tensor":
        raise ValueError(
            "one scale for a whole tensor would span the experts; use the recipe 'fp8'"
        )
    if is_sharded(stack.master) or is_sharded(x):
        raise TypeError(f"x or {name} is a DTensor; pass this rank's part, from .to_local()")
    one = stack._replace(form=form._replace(shape=form.shape[1:]), bias=None)
    check_weight(x, one, chain.autocast_dtype(x) is not None, name)
    if bias is not None:
        require_float_tensor("bias", bias)
        if bias.shape != form.shape[:2] or bias.device != x.device:
            raise ValueError(
                f"bias is {tuple(bias.shape)} on {bias.device}; {name} needs one that is "
                f"{tuple(form.shape[:2])} on {x.device}"
            )


def _require_matrix(x: Tensor) -> None:
    require_float_tensor("x", x)
    if x.dim() != 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; flatten it to [tokens, features]")


def _require_integers(name: str, value: Any, x: Tensor) -> None:
    if not isinstance(value, Tensor) or value.dtype not in (torch.int32, torch.int64):
        kind = value.dtype if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise TypeError(f"{name} is {kind}; pass a tensor of torch.int32 or torch.int64")
    if value.device != x.device:
        raise ValueError(f"{name} is on {value.device} but x is on {x.device}; move one of them")
