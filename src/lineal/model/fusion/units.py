"""Prove that a module is an MLP or a norm: its trace must be that of a formula."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from lineal.core.formats import FLOAT_DTYPES
from lineal.model.fusion.formulas import Candidates, Unit, mlps, norms
from lineal.model.fusion.kinds import (
    has_state,
    holds_linear,
    linears_in,
    looks_like_norm,
    widths_of,
)
from lineal.model.fusion.outside import Read, follow, is_constant
from lineal.model.fusion.tracing import Trace, plain_forward
from lineal.nn.hooks import is_hooked, is_ordinary
from lineal.nn.mlp import Path

CHUNK_METHODS = ("feed_forward_chunk", "ff_chunk")
"""BERT and its kin have their MLP in such a method, which their forward calls for each chunk."""


class Verified(NamedTuple):
    """A unit, with all that its proof rests on."""

    unit: Unit
    method: str
    argument: str
    """The name of the method's input."""
    facts: tuple[tuple[Path, object], ...]
    entered: tuple[Path, ...]
    """The children, such as the activation, that the unit computes without calling them."""
    outside: tuple[Read, ...]

    def run(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """The method's result, or None if this call needs the module's own code."""
        if len(args) + len(kwargs) != 1:
            return None
        x: Any = args[0] if args else kwargs.get(self.argument)
        return self.unit.run(module, x) if is_ordinary(x) and self.change(module) is None else None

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
    if fusion is None or fusion.verified is None or fusion.verified.method != "forward":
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


def verify(module: nn.Module) -> Verified | str | None:
    """The unit that `module` is, or why it is none, or None if it does not look like one."""
    if looks_like_norm(module):
        return _verify(module, "forward", "norm", norms)
    widths = [widths_of(layer) for layer in mlp_layers(module)]
    if not widths:
        return None
    found = _verify(module, _method_of(module), "MLP", mlps)
    # Layers whose inputs have one width are more likely attention's, which is owed no reason.
    return None if isinstance(found, str) and len({k for k, _ in widths}) == 1 else found


def mlp_layers(module: nn.Module) -> list[nn.Module]:
    """The two or three layers that may make this module an MLP."""
    method = _method_of(module)
    code = getattr(plain_forward(module, method), "__code__", None)
    named = module._modules if method == "forward" or code is None else code.co_names
    children = {child: [*linears_in(child)] for n, child in module.named_children() if n in named}
    layers = [layer for inside in children.values() for layer in inside]
    if len(layers) not in (2, 3) or holds_linear(module) or not _is_callable(module):
        return []
    if any(inside == layers and _is_callable(child) for child, inside in children.items()):
        return []  # That child is the MLP, if anything is.
    for *firsts, (inner, _) in itertools.permutations(map(widths_of, layers)):
        if firsts[0][1] in (inner, 2 * inner) and firsts[0][0] == firsts[-1][0]:
            return layers
    return []


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _method_of(module: nn.Module) -> str:
    return next((name for name in CHUNK_METHODS if hasattr(type(module), name)), "forward")


def _is_leaf(module: nn.Module) -> bool:
    """Whether a unit calls this module or stands in for a layer, and so need not know its code."""
    if type(module) is nn.Dropout:
        return module.p != 0
    return holds_linear(module) or (has_state(module) and not [*linears_in(module)])


def _verify(
    module: nn.Module, method: str, kind: str, candidates: Callable[[nn.Module, Trace], Candidates]
) -> Verified | str:
    # The method may ask for the dtype and the mode, so each is traced, and all must agree.
    unit: Any = None
    facts: dict[Path, object] = {}
    reads: dict[Any, Read] = {}
    entered: set[Path] = set()
    for dtype, training in itertools.product(FLOAT_DTYPES, (True, False)):
        trace = Trace(module, _is_leaf, dtype, training, method=method)
        if trace.failure is not None:
            return f"its {method} {trace.failure}"
        if len(trace.inputs) != 1:
            return f"its {method} does not take one tensor"
        matches = (
            candidate
            for candidate, formula in candidates(module, trace)
            if (unit is None or candidate == unit) and trace.equals(formula)
        )
        unit = next(matches, None)
        if unit is None:
            return f"its {method} is not exactly that of a known {kind}"
        facts |= trace.facts
        reads |= trace.reads
        entered |= trace.entered
    if method != "forward":
        facts["_plain_class", method] = plain_forward(module, method)
    (argument,) = trace.inputs
    proof = tuple(facts.items()), tuple(sorted(entered)), tuple(reads.values())
    return Verified(unit, method, argument, *proof)
