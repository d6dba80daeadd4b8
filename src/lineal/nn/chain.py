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
from lineal.nn.weight import TENSORS, TRAINED, Form, Weight

_NO_COPIES = [None] * 4
_FIRST_WEIGHT = 1 + len(_NO_COPIES)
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
        dh = dtype if self.needs_dh() else None
        return [first, Stage(weights[2:], wanted[2:], dh, dtype, routes[1], flat)]

    def needs_dh(self) -> bool:
        return any(dtype is not None for dtype in self.wanted[: 1 + 2 * TRAINED])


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
    forms, tensors = [], [x, *_NO_COPIES]
    for weight in weights:
        forms.append(weight[0])
        tensors += weight[1:]
    wanted = _wanted(x, weights) if torch.is_grad_enabled() else ()
    if shared is not None:
        readers = weights[:2]
        trains = bool(wanted) and any(wanted[1 : 1 + TRAINED * len(readers) : TRAINED])
        columnwise = trains and forms[0].recipe.quantize_weight_grad
        copies = shared.take(x, input_scaling(list(readers)), columnwise, len(readers))
        tensors[1:_FIRST_WEIGHT] = copies or _NO_COPIES
    chain = Chain(tuple(forms), activation, autocast_dtype(x), wanted, routes)
    # Under forward-mode autograd the Function raises, where skipping it would drop the tangent.
    if wanted or forward_ad._current_level >= 0:
        return _Function.apply(chain, *tensors)
    return _do(_forward, chain, tensors)[0]


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = "cuda" if x.is_cuda else x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def _wanted(x: Tensor, weights: Sequence[Weight]) -> tuple[torch.dtype | None, ...]:
    found = [x.dtype if x.requires_grad else None]
    for weight in weights:
        for tensor in (weight.master, weight.bias, weight.lora_a, weight.lora_b):
            found.append(tensor.dtype if tensor is not None and tensor.requires_grad else None)
    return tuple(found) if found.count(None) < len(found) else ()


def _do(function: Callable[[Chain, Any], Tensors], chain: Chain, tensors: list[Any]) -> Any:
    """An exchange waits for other ranks, which no tape can hold."""
    return function(chain, tensors) if chain.routes else replay.run(function, chain, tensors)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Chain, *tensors: Any) -> Tensor:
        y, *saved = _do(_forward, chain, list(tensors))
        ctx.cached = []
        for index in range(len(chain.forms)):
            start = _FIRST_WEIGHT + TENSORS * index
            master, _, a, b, data, scale, turned, turned_scale, kept, _ = tensors[
                start : start + TENSORS
            ]
            if not (chain.needs_dh() if index == 2 else any(chain.wanted[:1])):
                master = data = scale = turned = turned_scale = None
            elif master is not None and turned is not None:
                # Checkpointing may recompute after the cache has gone, and must find the same
                # saved tensors. So the cached copy stays outside them, and an untracked alias of
                # the weight stands in.
                ctx.cached.append((len(saved) + 6, turned, turned_scale))
                master, data, scale, turned, turned_scale = master.data, None, None, None, None
            elif master is not None or turned is not None:
                data = scale = None
            saved += [master, None, a, b, data, scale, turned, turned_scale, kept, None]
        ctx.save_for_backward(*saved)
        if chain.routes:
            chain = chain._replace(routes=tuple(route.for_backward() for route in chain.routes))
        ctx.chain = chain
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError(
                "a sparse, sharded or quantized linear has no second derivative; drop "
                "create_graph=True, or leave this layer unconverted"
            )
        tensors = [dy, *ctx.saved_tensors]
        for position, data, scale in ctx.cached:
            tensors[1 + position : 3 + position] = data, scale
        return None, *_do(_backward, ctx.chain, tensors)


def _forward(chain: Chain, tensors: list[Any]) -> Tensors:
    """The result. Then, under autograd, x, gate and up if they are needed, and the stages' own."""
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
    return [y, x.to(dtype) if first.needs_values else None, *wide, *saved] if chain.wanted else [y]


def _backward(chain: Chain, tensors: list[Any]) -> Tensors:
    """A gradient, or None, for each of forward's tensors."""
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
    if chain.activation is None or chain.needs_dh():
        dx, gradients = stages[0].backward(outer, source, saved, tokens)
    results = [None if dx is None else _shaped(dx, dy), *_NO_COPIES]
    gradients = gradients + later
    for index in range(count):
        results += gradients[TRAINED * index : TRAINED * (index + 1)] + [None] * (TENSORS - TRAINED)
    return results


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
