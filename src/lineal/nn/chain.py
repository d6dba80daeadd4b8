"""The one autograd Function: a linear layer is one stage, and a gated MLP is two.

It is a chain, and not a Function for each stage, because the gate and its gradient cross from one
stage to the next without being written.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lineal.core.formats import require_float_tensor
from lineal.core.operand import Operand
from lineal.kernels import replay
from lineal.kernels.tape import Tensors
from lineal.nn.shared_input import SharedInput
from lineal.nn.source import Gated, Source
from lineal.nn.stage import LOCAL, Route, Stage, Wanted, check_weight, input_scaling
from lineal.nn.weight import TENSORS, TRAINED, TURNED, Form, Weight

_FIRST_WEIGHT = 5
"""Forward's tensors are x, the copies that x may have already, and then each weight's."""


class Chain(NamedTuple):
    """All of a call that is no tensor."""

    forms: tuple[Form, ...]
    activation: str | None
    """With one, the weights are gate, up and down."""
    autocast: torch.dtype | None
    wanted: tuple[torch.dtype | None, ...]
    """The dtype of x's gradient and of each weight's four, or None. Empty without autograd."""
    routes: tuple[Route, ...] | None

    def stages(self, tensors: Sequence[Any], dtype: torch.dtype, flat: bool) -> list[Stage]:
        count = len(self.forms)
        dx, *dtypes = self.wanted or [None] * (1 + TRAINED * count)
        weights = [
            Weight(form, *tensors[TENSORS * i : TENSORS * (i + 1)])
            for i, form in enumerate(self.forms)
        ]
        wanted = [Wanted(*dtypes[TRAINED * i : TRAINED * (i + 1)]) for i in range(count)]
        routes = self.routes or (LOCAL, LOCAL)
        first = Stage(weights[:2], wanted[:2], dx, dtype, routes[0], flat)
        if self.activation is None:
            return [first]
        dh = dtype if any(self.wanted[: 1 + 2 * TRAINED]) else None
        return [first, Stage(weights[2:], wanted[2:], dh, dtype, routes[1], flat)]


def run(
    x: Tensor,
    weights: Sequence[Weight],
    activation: str | None = None,
    shared: SharedInput | None = None,
    routes: tuple[Route, ...] | None = None,
) -> Tensor:
    """The result of one weight, or of three around `activation`. `shared` may have x's copies.

    With `routes`, one for each stage, x and the result are matrices.
    """
    if type(x) is not Tensor or x.is_nested or x.layout != torch.strided:
        if isinstance(x, Tensor) and x.is_nested:
            return _map_nested(x, lambda rows: run(rows, weights, activation))
        require_float_tensor("x", x)
    forms: tuple[Form, ...] = ()
    tensors: list[Any] = [x, None, None, None, None]
    for weight in weights:
        forms += weight[:1]
        tensors += weight[1:]
    if forward_ad._current_level >= 0:
        refuse_tangents(tensors)
    wanted, trained = _wanted(tensors) if torch.is_grad_enabled() else ((), ())
    if shared is not None and forms[0].rule is None:
        readers = weights[:2]
        trains = any(wanted[1 : 1 + TRAINED * len(readers) : TRAINED])
        columnwise = trains and forms[0].recipe.quantize_weight_grad
        copies = shared.take(x, input_scaling(readers), columnwise, len(readers))
        tensors[1:_FIRST_WEIGHT] = copies or [None] * 4
    # A replay only looks this up, and a `Chain` takes half a microsecond to make.
    chain = forms, activation, autocast_dtype(x), wanted, routes
    if trained:
        apply = _Function.apply if replay.is_watched() else _apply
        return apply(Chain(*chain), tensors, *trained)
    # An exchange waits for other ranks, which no tape can hold.
    return (_forward(chain, tensors) if routes else replay.run(_forward, chain, tensors))[0]  # type: ignore[return-value]


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    if not torch._C._is_any_autocast_enabled():
        return None
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def _wanted(tensors: list[Any]) -> tuple[tuple[torch.dtype | None, ...], Sequence[Tensor]]:
    """`Chain.wanted`, and the tensors that it stands for."""
    candidates = tensors[:1]
    for start in range(_FIRST_WEIGHT, len(tensors), TENSORS):
        candidates += tensors[start : start + TRAINED]
    trained = [x for x in candidates if x is not None and x.requires_grad]
    if not trained:
        return (), ()
    return tuple(
        [x.dtype if x is not None and x.requires_grad else None for x in candidates]
    ), trained


def refuse_tangents(tensors: list[Any]) -> None:
    if any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError(
            "a sparse, sharded or quantized linear has no jvp; use backward-mode autograd, or "
            "leave this layer unconverted"
        )


def refuse_second_derivative() -> None:
    if not torch.compiler.is_compiling():
        raise RuntimeError(
            "a sparse, sharded or quantized linear has no second derivative; drop "
            "create_graph=True, or leave this layer unconverted"
        )


class _Function(torch.autograd.Function):
    """Only the tensors that want a gradient are its arguments, since each one costs time."""

    @staticmethod
    def forward(ctx: Any, chain: Chain, tensors: list[Any], *trained: Tensor) -> Any:
        routes, ctx.cached = chain.routes, []
        y, *saved = _forward(chain, tensors) if routes else replay.run(_forward, chain, tensors)
        for start in range(len(saved) - TENSORS * len(chain.forms), len(saved), TENSORS):
            master, turned = saved[start], start + TURNED
            if master is not None and saved[turned] is not None:
                # Checkpointing may recompute after the weight cache has gone, and must find the
                # same saved tensors. So the cached copy stays outside them, and an untracked
                # alias of the weight stands in.
                ctx.cached.append((turned, saved[turned : turned + 2]))
                saved[start], saved[turned : turned + 2] = master.data, (None, None)
        ctx.save_for_backward(*saved)
        ctx.chain = (
            chain._replace(routes=tuple(r.for_backward() for r in routes)) if routes else chain
        )
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            refuse_second_derivative()
        chain, tensors = ctx.chain, [dy, *ctx.saved_tensors]
        for position, copy in ctx.cached:
            tensors[1 + position : 3 + position] = copy
        found = _backward(chain, tensors) if chain.routes else replay.run(_backward, chain, tensors)
        return None, None, *found


def unchecked_apply(function: type) -> Callable[..., Tensor]:
    """A Function's `apply` without its checks for functorch, for calls that nothing watches."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


_apply = unchecked_apply(_Function)


def _forward(fields: tuple[Any, ...], tensors: list[Any]) -> Tensors:
    """The result. Then what backward needs: x, gate, up, the stages' tensors, and the weights'."""
    chain = Chain(*fields)
    x, rows, row_scale, columns, column_scale = tensors[:_FIRST_WEIGHT]
    require_float_tensor("x", x)
    if x.dim() == 0:
        raise ValueError("x has no feature dimension; pass x.reshape(1)")
    dtype, flat = chain.autocast or x.dtype, torch.compiler.is_compiling()
    stages = chain.stages(tensors[_FIRST_WEIGHT:], dtype, flat)
    first, last, known = stages[0], stages[-1], None
    for weight in first.weights:
        check_weight(x, weight, chain.autocast is not None)
    if rows is not None:
        turned = None if columns is None else Operand(columns, column_scale, first.scaling)
        known = Operand(rows, row_scale, first.scaling), turned
    outputs, saved = first.forward(Source([_matrix(x)], known))
    wide: list[Tensor | None] = [None, None]
    if chain.activation is not None:
        check_weight(outputs[0], last.weights[0], chain.autocast is not None)
        if last.dx is not None or last.needs_values:
            wide = [*outputs]
        source = Gated(outputs.pop(0), outputs.pop(0), None, chain.activation)
        outputs, more = last.forward(source)
        saved += more
    y = _shaped(outputs[0], x)
    if not chain.wanted:
        return [y]
    for stage in stages:
        for weight in stage.weights:
            saved += weight.for_backward(stage.dx is not None)[1:]
    return [y, x.to(dtype) if first.needs_values else None, *wide, *saved]


def _backward(chain: Chain, tensors: list[Any]) -> Tensors:
    """The gradients that are wanted."""
    dy, x, gate, up, *rest = tensors
    count = len(chain.forms)
    saved, held = rest[: -TENSORS * count], rest[-TENSORS * count :]
    flat = any(each is not None and each.dim() == 1 for each in (saved[0], saved[-4]))
    stages = chain.stages(held, dy.dtype, flat)
    source, outer = Source([] if x is None else [_matrix(x)]), Source([_matrix(dy)])
    tokens = outer.values()[0].shape[0]
    dx = None
    gradients: list[Any] = [None] * (2 * TRAINED)
    later: list[Any] = []
    if chain.activation is not None:
        inner = Gated(gate, up, None, chain.activation)
        dh, later = stages[1].backward(outer, inner, saved[6:], tokens)
        outer = Gated(gate, up, dh, chain.activation)
        del inner, dh
    if chain.activation is None or stages[1].dx is not None:
        dx, gradients = stages[0].backward(outer, source, saved, tokens)
    found = [None if dx is None else _shaped(dx, dy), *gradients, *later]
    return [each for each, dtype in zip(found, chain.wanted, strict=True) if dtype is not None]


def _matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _shaped(matrix: Tensor, like: Tensor) -> Tensor:
    """It must not count as a view, or users could not change the result in place."""
    if like.dim() == 2:
        return matrix
    return torch.ops.aten._unsafe_view(matrix, [*like.shape[:-1], matrix.shape[1]])


def _map_nested(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    if x.layout == torch.jagged:
        jagged: Any = x
        return torch.nested.nested_tensor_from_jagged(
            function(x.values()), jagged.offsets(), jagged.lengths(), jagged._ragged_idx
        )
    parts = x.unbind()
    rows = [part.reshape(-1, part.shape[-1]) for part in parts]
    results = function(torch.cat(rows)).split([len(part) for part in rows])
    return torch.nested.as_nested_tensor(
        [y.view(*part.shape[:-1], y.shape[1]) for y, part in zip(results, parts, strict=True)]
    )
