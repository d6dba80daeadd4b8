"""Find attention's rotary embedding, and run it in one kernel with the norms before it."""

import inspect
import re
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lineal.core.norm_reference import RMS_FORMS
from lineal.model.fusion.kinds import holds_linear, looks_like_norm
from lineal.model.fusion.outside import Read, follow
from lineal.model.fusion.rewriting import Rewritten, rewrite
from lineal.model.fusion.rotations import verify_rotation
from lineal.model.fusion.tracing import plain_forward
from lineal.model.fusion.units import unit_for_call
from lineal.nn import rotary
from lineal.nn.chain import autocast_dtype
from lineal.nn.hooks import has_global_hooks
from lineal.nn.norm import Norm
from lineal.nn.rotary import Formula, Norms

_ROTARY_NAME = re.compile(r"rotary|(?<![a-z])rope")
"""A name proves nothing. It shows where `explain` owes a reason."""
_NO_NORMS = Norms()


class _Deferred(NamedTuple):
    """A call of a norm that has yet to be made, and whether its result is then transposed."""

    norm: Any
    x: Tensor
    is_transposed: bool = False

    def transpose(self, *_: int) -> "_Deferred":
        return _Deferred(self.norm, self.x, not self.is_transposed)

    def laid_out(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2) if self.is_transposed else x


class Rotary(NamedTuple):
    """A verified rotary function, and the copy of attention's forward that calls this instead."""

    copy: Rewritten
    name: str
    function: Any
    formula: Formula
    outside: tuple[Read, ...]
    norms: tuple[str, ...]

    def in_place_of(self, forward: Any) -> Any:
        return self.copy.forward if self.copy.original.__code__ is self.copy.code else forward

    def defer(self, norm: Any, x: Any) -> Any:
        """In the place of `norm(x)`."""
        if not self.norms or torch.compiler.is_compiling() or _norm_obstacle(norm):
            return norm(x)
        return _Deferred(norm, x) if type(x) is Tensor and x.dim() == 4 else norm(x)

    def rotate(self, module: nn.Module, function: Any, q: Any, k: Any, cos: Any, sin: Any) -> Any:
        """In the place of `function(q, k, cos, sin)`."""
        is_eager = not (torch.compiler.is_compiling() or torch._C._is_tracing())
        is_proven = is_eager and self.change(module, function) is None
        if is_proven and type(q) is type(k) is _Deferred and (norms := _joined(q, k)):
            made = rotary.rotate(q.laid_out(q.x), k.laid_out(k.x), cos, sin, self.formula, norms)
            if made is not None:
                return made
        q, k = (x.laid_out(x.norm(x.x)) if type(x) is _Deferred else x for x in (q, k))
        made = rotary.rotate(q, k, cos, sin, self.formula, _NO_NORMS) if is_proven else None
        return function(q, k, cos, sin) if made is None else made

    def change(self, module: nn.Module, function: Any) -> str | None:
        """What has happened since the proof, if anything."""
        if function is not self.function:
            return f"{self.name} has changed; call lineal.fuse again"
        for name, root, path, value in self.outside:
            if follow(root(), path) is not value:
                return f"{name} has changed; call lineal.fuse again"
        if type(function) is not FunctionType:
            # `kernels` gives each module a wrapper of its own, whose forward it may replace.
            for wrapper in (function, *module.__dict__.get("_kernel_funcs", {}).values()):
                if type(wrapper) is type(function) and not _only_hands_on(wrapper):
                    return f"{self.name} has a hook, or a kernel from the hub"
        return None

    def obstacles(self, module: nn.Module) -> tuple[str | None, str | None]:
        """Why the embedding is not fused as the module is now, and why its norms run apart."""
        if self.in_place_of(None) is None:
            return "its forward has other code now; call lineal.fuse again", None
        function = self.copy.original.__globals__.get(self.name)
        return self.change(module, function), self._why_apart(module)

    def _why_apart(self, module: nn.Module) -> str | None:
        if not self.norms:
            has_norms = sum(map(looks_like_norm, module.children())) > 1
            return "their results do not go straight to the embedding" if has_norms else None
        norms = [getattr(module, name, None) for name in self.norms]
        for name, norm in zip(self.norms, norms, strict=True):
            if reason := _norm_obstacle(norm):
                return f"{name} {reason}"
        first, second = map(_unit, norms)
        return None if _are_alike(first, second) else "they differ in form or eps"


def _only_hands_on(wrapper: nn.Module) -> bool:
    forward = getattr(wrapper.forward, "__func__", None)
    is_watched = wrapper._forward_hooks or wrapper._forward_pre_hooks or has_global_hooks()
    return forward is type(wrapper).forward and not is_watched


def _unit(norm: Any) -> Any:
    return norm._fusion.verified.unit


def _norm_obstacle(norm: Any) -> str | None:
    """Why a kernel cannot stand in for a call of this module."""
    unit = unit_for_call(norm) if isinstance(norm, nn.Module) else "is gone"
    if has_global_hooks() or isinstance(unit, str):
        return unit if isinstance(unit, str) else "has a hook"
    if not (isinstance(unit, Norm) and unit.form in RMS_FORMS and unit.weight):
        return "is not an RMSNorm with a weight"
    return unit.obstacle(norm) and "runs its own forward"


def _are_alike(first: Norm, second: Norm) -> bool:
    return (first.form, first.eps, first.width) == (second.form, second.eps, second.width)


def _joined(q: _Deferred, k: _Deferred) -> Norms | None:
    first, second = _unit(q.norm), _unit(k.norm)
    weights = getattr(q.norm, first.weight), getattr(k.norm, second.weight)
    # The dtype that torch's own norm returns for mixed ones, or under autocast, varies by version.
    is_open = first.form == "round-last" and (autocast_dtype(q.x) or weights[0].dtype != q.x.dtype)
    if is_open or not _are_alike(first, second) or first.width not in (None, q.x.shape[-1]):
        return None
    return Norms(*weights, first.form, first.eps)


def find_rotary(module: nn.Module) -> Rotary | str | None:
    """Or why none is fused, or None if the module does not seem to have a rotary embedding."""
    own = inspect.unwrap(plain_forward(module))
    if not module._modules or not isinstance(own, FunctionType):
        return None
    named = [name for name in own.__code__.co_names if _ROTARY_NAME.search(name)]
    has_layers = sum(map(holds_linear, module.children())) > 1
    found = {
        name: _verified(module, name, function)
        for name in (own.__code__.co_names if has_layers else named)
        if _takes_four(_written(function := own.__globals__.get(name)))
    }
    # Beside one that is not fused, nobody could say which of the two a call takes.
    reasons = [found[name] for name in named if isinstance(found.get(name), str)]
    rotaries = [each for each in found.values() if isinstance(each, Rotary)]
    if named and has_layers and not rotaries:
        reasons.append("its forward calls no global function of q, k, cos and sin")
    return next(iter(reasons or rotaries), None)


def _verified(module: nn.Module, name: str, function: Any) -> Rotary | str:
    proof = verify_rotation(_written(function))
    if isinstance(proof, str):
        return f"{name} {proof}"
    rewritten = rewrite(plain_forward(module), name)
    if isinstance(rewritten, str):
        return rewritten
    # Another kind of child might write to a norm's input while the norm waits.
    between = [module._modules.get(child) for child in (*rewritten.between, *rewritten.norms)]
    can_wait = all(x is not None and (holds_linear(x) or looks_like_norm(x)) for x in between)
    return Rotary(rewritten, name, function, *proof, rewritten.norms if can_wait else ())


def _written(function: Any) -> Any:
    """transformers' decorator from `kernels` turns a function into a module around it."""
    forward = getattr(type(function), "forward", None)
    if isinstance(forward, FunctionType) and forward.__module__.startswith("kernels."):
        return inspect.getclosurevars(forward).nonlocals.get("func")
    return function


def _takes_four(function: Any) -> bool:
    if not isinstance(function, FunctionType):
        return False
    count = function.__code__.co_argcount
    return count - len(function.__defaults__ or ()) <= 4 <= count
