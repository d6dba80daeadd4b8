"""The MLPs and norms that a trace might be, each with the formula whose steps it must then have."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lineal.core import reference
from lineal.core.gate import Activation
from lineal.core.norm_reference import CENTRED
from lineal.model.fusion.kinds import holds_linear
from lineal.model.fusion.outside import follow, is_constant
from lineal.model.fusion.tracing import Trace
from lineal.nn.mlp import INPUT, Mlp
from lineal.nn.norm import Norm

Unit = Mlp | Norm
Candidates = Iterator[tuple[Unit, Callable[[], object]]]


def _written_out_gelu(x: Tensor) -> Tensor:
    """GPT-2's. It rounds after each step, and the kernels only once."""
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))
    return 0.5 * x * (1.0 + torch.tanh(inner))


_ACTIVATIONS: tuple[tuple[str, Callable[[Tensor], Tensor]], ...] = (
    *((name, partial(reference.activate, activation=name)) for name in reference.ACTIVATIONS),
    ("gelu_tanh", _written_out_gelu),
)


def mlps(module: nn.Module, trace: Trace) -> Candidates:
    def formula(unit: Mlp, activate: Callable[[Tensor], Tensor]) -> Tensor:
        (x,) = (given,) = trace.inputs.values()
        for path in unit.before:
            x = trace.record("call", (path, x))
        wide: Any = [trace.record("call", (path, x)) for path in unit.layers[:-1]]
        gate, *up = wide[0].chunk(2, -1) if unit.activation.merged else wide
        y: Tensor = activate(gate) * up[0] if up else activate(gate)
        for path in (unit.layers[-1], *unit.after):
            y = y + given if path == INPUT else trace.record("call", (path, y))
        return y

    called = [arguments[0] for arguments in trace.arguments_of("call")]
    places = [at for at, path in enumerate(called) if holds_linear(follow(module, path))]
    if len({*called}) < len(called) or len(places) not in (2, 3):
        return
    *firsts, last = (called[at] for at in places)
    before, rest = called[: places[0]], called[places[-1] + 1 :]
    tails = [rest, *([*rest[:at], INPUT, *rest[at:]] for at in range(len(rest) + 1))]
    for layers, merged, (name, activate), after in itertools.product(
        itertools.permutations(firsts), {False, len(firsts) == 1}, _ACTIVATIONS, tails
    ):
        unit = Mlp((*layers, last), Activation(name, merged), tuple(before), tuple(after))
        yield unit, partial(formula, unit, activate)


def norms(_: nn.Module, trace: Trace) -> Candidates:
    def formula(function: Callable[..., Tensor], names: tuple[Any, ...], *rest: Any) -> Tensor:
        held = (name and trace.record("parameter", ((name,),)) for name in names)
        return function(*trace.inputs.values(), *held, *rest)

    for order in itertools.permutations(path[0] for (path,) in trace.arguments_of("parameter")):
        weight, bias = (*order, None, None)[:2]
        for operation, form in (("rms_norm", "round-last"), ("layer_norm", CENTRED)):
            for _x, shape, *_others, eps in trace.arguments_of(operation):
                width = shape[0] if isinstance(shape, tuple) and is_constant(shape) else None
                if is_constant(eps) and (width or weight):
                    used = torch.finfo(torch.float32).eps if eps is None else float(eps)
                    unit = Norm(weight, used, form, bias, width)
                    yield unit, partial(formula, _native, (weight, bias), form, width, eps)
        added = {value for operands in trace.arguments_of("add") for value in operands}
        for eps in (value for value in added if weight and isinstance(value, int | float)):
            for form, function in _NORMS:
                yield Norm(weight, float(eps), form), partial(formula, function, (weight,), eps)


def _native(x: Tensor, weight: Any, bias: Any, form: str, width: int | None, eps: Any) -> Tensor:
    shape = weight.shape if width is None else (width,)
    if form == CENTRED:
        return F.layer_norm(x, shape, weight, bias, eps)
    return F.rms_norm(x, shape, weight, eps)


def _normalised(x: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)


_NORMS: tuple[tuple[str, Callable[[Tensor, Tensor, float], Tensor]], ...] = (
    ("round-first", lambda x, weight, eps: _normalised(x, eps).to(x.dtype) * weight),
    ("round-last", lambda x, weight, eps: (_normalised(x, eps) * weight).to(x.dtype)),
    ("round-last", lambda x, weight, eps: (_normalised(x, eps) * weight.float()).to(x.dtype)),
    ("one-plus", lambda x, weight, eps: (_normalised(x, eps) * (1 + weight.float())).to(x.dtype)),
)
