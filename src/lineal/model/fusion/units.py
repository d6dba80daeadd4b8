"""Prove that a module is a gated MLP or a norm: its trace must be that of the formula."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lineal.core import reference
from lineal.core.formats import FLOAT_DTYPES
from lineal.core.gate import Activation
from lineal.core.norm_reference import CENTRED
from lineal.model.fusion.outside import Read, follow, is_constant
from lineal.model.fusion.tracing import Path, Trace
from lineal.nn.hooks import is_hooked
from lineal.nn.linear import conv1d_base
from lineal.nn.mlp import Mlp
from lineal.nn.norm import Norm

Unit = Mlp | Norm
_Candidates = Iterator[tuple[Unit, Callable[[], object]]]


class Verified(NamedTuple):
    """A unit, with all that its proof rests on."""

    unit: Unit
    argument: str
    """The name of the forward's input."""
    facts: tuple[tuple[Path, object], ...]
    entered: tuple[Path, ...]
    """The children, such as the activation, that the unit computes without calling them."""
    outside: tuple[Read, ...]

    def change(self, module: nn.Module) -> str | None:
        """What has happened to the module since the proof, if anything."""
        for path, value in self.facts:
            found = follow(module, path)
            if found is not value and not _is_same(found, value):
                return f"{'.'.join(path)} has changed; call lineal.fuse again"
        if self.outside and torch.compiler.is_compiling():
            return "the compiler watches the globals of its own forward"
        for name, root, path, value in self.outside:
            found = follow(root(), path)
            if found is not value and not _is_same(found, value):
                return f"{name} has changed; call lineal.fuse again"
        for path in self.entered:
            if is_hooked(follow(module, path)):
                return f"{'.'.join(path)} has a hook"
        return None


def unit_for_call(module: Any) -> Unit | str:
    """The unit that a parent may run in place of calling this module, or why there is none."""
    fusion, kind = module.__dict__.get("_fusion"), type(module)
    if fusion is None or fusion.verified is None:
        return "is not fused"
    if is_hooked(module) or kind.__call__ is not nn.Module.__call__:
        return "has a hook"
    if (
        kind.forward is not getattr(kind, "_fused_forward", None)
        or module._compiled_call_impl is not None
        or not module._is_as_traced()
        or fusion.verified.change(module) is not None
    ):
        return "runs its own forward"
    return fusion.verified.unit


def _is_same(found: Any, value: object) -> bool:
    if isinstance(found, dict):  # The children of a list of modules.
        return tuple(found) == value
    if is_constant(value):
        return type(found) is type(value) and bool(found == value)
    return getattr(found, "__func__", None) is value


def looks_like_norm(module: nn.Module) -> bool:
    """Whether it holds nothing but a weight and perhaps a bias, or is one of torch's norms."""
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return True
    if module._modules or module._buffers or is_linear(module):
        return False
    return [parameter.dim() for parameter in module.parameters()] in ([1], [1, 1])


def verify(module: nn.Module) -> Verified | str | None:
    """The unit that `module` is, or why it is none, or None if it does not look like one."""
    layers = [child for child in module.children() if has_state(child)]
    if len(layers) == 3 and all(map(holds_linear, layers)):
        kind, candidates = "gated MLP", _mlps
    elif looks_like_norm(module):
        kind, candidates = "norm", _norms
    else:
        return None
    # The forward may ask for the dtype and the mode, so each is traced, and all must agree.
    unit: Any = None
    facts: dict[Path, object] = {}
    reads: dict[Any, Read] = {}
    entered: set[Path] = set()
    for dtype, training in itertools.product(FLOAT_DTYPES, (True, False)):
        trace = Trace(module, has_state, dtype, training)
        if trace.failure is not None:
            return f"its forward {trace.failure}"
        if len(trace.inputs) != 1:
            return "its forward does not take one tensor"
        matches = (
            candidate
            for candidate, formula in candidates(trace)
            if (unit is None or candidate == unit) and trace.equals(formula)
        )
        unit = next(matches, None)
        if unit is None:
            return f"its forward is not exactly that of a known {kind}"
        facts |= trace.facts
        reads |= trace.reads
        entered |= trace.entered
    (argument,) = trace.inputs
    return Verified(
        unit, argument, tuple(facts.items()), tuple(sorted(entered)), (*reads.values(),)
    )


def has_state(module: nn.Module) -> bool:
    return next(itertools.chain(module.parameters(), module.buffers()), None) is not None


def holds_linear(module: nn.Module | None) -> bool:
    """Whether this is a linear layer or the wrapper of one, which may yet be taken off."""
    return is_linear(module) or is_linear(getattr(module, "base_layer", None))


def _mlps(trace: Trace) -> _Candidates:
    def formula(unit: Mlp) -> Tensor:
        (x,) = trace.inputs.values()
        gate, up = (trace.record("call", ((name,), x)) for name in unit.layers[:2])
        (hidden,) = reference.gated(gate, up, None, unit.activation.name)
        return trace.record("call", (unit.layers[2:], hidden))

    called = [arguments[0][0] for arguments in trace.arguments_of("call")]
    if len(set(called)) == len(called) == 3:
        for gate, up in itertools.permutations(called[:2]):
            for activation in reference.ACTIVATIONS:
                unit = Mlp((gate, up, called[2]), Activation(activation))
                yield unit, partial(formula, unit)


def _norms(trace: Trace) -> _Candidates:
    def formula(function: Callable[..., Tensor], names: tuple[Any, ...], *rest: Any) -> Tensor:
        held = (name and trace.record("parameter", ((name,),)) for name in names)
        return function(*trace.inputs.values(), *held, *rest)

    for order in itertools.permutations(path[0] for (path,) in trace.arguments_of("parameter")):
        weight, bias, *_ = *order, None, None
        for operation, form in (("rms_norm", "round-last"), ("layer_norm", CENTRED)):
            for _, shape, *_, eps in trace.arguments_of(operation):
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


def is_linear(module: nn.Module | None) -> bool:
    return isinstance(module, nn.Linear) or conv1d_base(type(module)) is not None
