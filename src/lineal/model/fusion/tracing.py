"""Run a module's forward on symbols, and write down all that it does and reads.

The forward gets a stand-in for `self`, so the module is never changed and no hook runs. A branch
on a value or a shape ends the trace, since one run could not speak for the other branch.
"""

import enum
import inspect
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lineal.model.fusion.outside import (
    Read,
    Unwatchable,
    is_constant,
    note_reads,
    origin_of,
    raw_accesses,
)
from lineal.model.fusion.spelling import canonical
from lineal.nn.mlp import Path

PLAIN_FORWARD = "_lineal_plain_forward"
"""The attribute in which a fused class keeps the forward that it replaced."""

_RENAMES = ("transformers", "wrapped_func")
_PASS_ON = {("transformers", "forward_with_checkpointing"), ("kernels", "new_forward"), _RENAMES}
"""Wrappers, by package and name, that hand a call on, at most with a keyword renamed."""
_LISTS = (nn.Sequential, nn.ModuleList)


class Untraceable(Exception):
    """Its message completes "its forward ..."."""


@dataclass(frozen=True)
class Ref:
    """The result of the step with this number. Equal steps have one number."""

    number: int


class Step(NamedTuple):
    operation: Hashable
    """A name from `spelling`; "input", "parameter", "call", "attribute" or "unknown"; or else the
    function itself."""
    arguments: tuple[Any, ...]
    """Those of a call are the module's path, and then the values."""
    keywords: tuple[tuple[str, Any], ...] = ()


class Trace:
    """One run of `module`. Modules for which `is_leaf` holds are called; the rest are entered.

    The arguments named in `inputs` get symbols. By default the optional ones are left out.
    """

    def __init__(
        self,
        module: nn.Module,
        is_leaf: Callable[[nn.Module], bool],
        dtype: torch.dtype = torch.bfloat16,
        training: bool = True,
        inputs: list[str] | None = None,
        method: str = "forward",
    ) -> None:
        self.is_leaf, self.training = is_leaf, training
        self.order: list[Ref] = []
        self.steps: list[Step] = []
        self.facts: dict[Path, object] = {}
        """The trace holds only while the attribute at each path has this value."""
        self.reads: dict[Any, Read] = {}
        """The same for globals and closures."""
        self.keywords: dict[Path, tuple[str, ...]] = {}
        """The names of the last values in the call of each leaf."""
        self.asked_mode: set[Path] = set()
        self.raw_accesses = 0
        self.entered: set[Path] = set()
        self.failure: str | None = None
        self.result: object = None
        self.unused: set[Path] = set()
        """Objects that were fetched but not read or called, and so perhaps compared by `is`."""
        self._refs: dict[Step, Ref] = {}
        with torch.inference_mode(False), torch.set_grad_enabled(training):
            self._mode = _mode()
            self._run(module, method, dtype, inputs)

    def _run(
        self, module: nn.Module, method: str, dtype: torch.dtype, inputs: list[str] | None
    ) -> None:
        try:
            forward = self.entering(plain_forward(module, method), module)
            names = inputs or _inputs_of(forward)
            self.inputs = {name: self.record("input", (name,), dtype=dtype) for name in names}
            self.result = forward(_StandIn(self, module, ()), **self.inputs)
        except Exception as error:
            self.fail(error)
        if self.unused:
            self.doubt(f"may depend on which object {'.'.join(min(self.unused))} is")
        if len(self.asked_mode) > 1:
            self.doubt("reads the training flags of several objects, which may differ")

    def entering(self, function: Any, target: object) -> Any:
        """Return this method of `target`, having noted what it reads from outside."""
        function, _ = unwrapped(function)
        self.using(function, "its own code", target)
        self.raw_accesses += raw_accesses(function)
        return function

    def using(self, function: object, name: str, target: object) -> None:
        try:
            note_reads(function, name, type(target), self.reads)
        except Unwatchable as error:
            self.doubt(f"depends on {error}, which cannot be watched")

    def doubt(self, reason: str) -> None:
        """Note that a real call may take other steps than this run."""
        self.failure = self.failure or reason

    def fail(self, error: Exception) -> "Symbol":
        """Note that code was left unseen, and return what it might have made."""
        is_ours = isinstance(error, Untraceable)
        self.doubt(str(error) if is_ours else f"cannot be traced ({type(error).__name__})")
        return self.record("unknown", (len(self.order),))

    def refuse(self, reason: str) -> Untraceable:
        """The error to raise. It is noted first, as the traced code may catch it."""
        error = Untraceable(reason)
        self.fail(error)
        return error

    def record(
        self,
        operation: Hashable,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any] | None = None,
        dtype: torch.dtype | None = None,
    ) -> "Symbol":
        step = Step(operation, _frozen(arguments), _frozen(sorted((keywords or {}).items())))
        if step not in self._refs:
            self._refs[step] = Ref(len(self.steps))
            self.steps.append(step)
        self.order.append(self._refs[step])
        symbol = Tensor._make_wrapper_subclass(Symbol, (), device=torch.device("meta"))
        vars(symbol).update(_trace=self, _ref=self._refs[step], _dtype=dtype)
        return symbol

    def apply(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        if _mode() != self._mode:
            raise self.refuse("changes the autograd or autocast mode")
        spelled = canonical(function, arguments, keywords)
        if spelled is None:
            return self.record(function, tuple(arguments), keywords)
        name, operands = spelled
        if name == "same":
            return operands[0]
        if name in ("add", "mul"):
            operands = tuple(sorted(operands, key=lambda operand: repr(_frozen(operand))))
        return self.record(name, operands)

    def equals(self, formula: Callable[[], object]) -> bool:
        """Whether the forward took just the steps that `formula` takes, to the same result."""
        length = len(self.order)
        with torch.inference_mode(False), torch.set_grad_enabled(self.training):
            result = formula()
        theirs, self.order = self.order[length:], self.order[:length]
        ours = {ref for ref in self.order if self.steps[ref.number].operation != "input"}
        return _frozen(result) == _frozen(self.result) and ours == set(theirs)

    def arguments_of(self, operation: Hashable) -> list[tuple[Any, ...]]:
        steps = [self.steps[ref.number] for ref in dict.fromkeys(self.order)]
        return [step.arguments for step in steps if step.operation == operation]


def plain_forward(module: nn.Module, method: str = "forward") -> Any:
    if method != "forward":
        return getattr(getattr(module, "_plain_class", type(module)), method)
    forward = type(module).forward
    return getattr(forward, PLAIN_FORWARD, forward)


def unwrapped(function: Any) -> tuple[Any, list[str]]:
    """What is inside the wrappers that hand a call on, and the keywords that they rename."""
    renamed = []
    while origin_of(function) in _PASS_ON and hasattr(function, "__wrapped__"):
        if origin_of(function) == _RENAMES:
            renamed.append(inspect.getclosurevars(function).nonlocals["old_name"])
        function = function.__wrapped__
    return function, renamed


def _inputs_of(forward: Callable[..., Any]) -> list[str]:
    """The first argument of a forward, and each other that it requires."""
    named = [
        parameter
        for parameter in list(inspect.signature(forward).parameters.values())[1:]
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    return [p.name for p in named if p is named[0] or p.default is p.empty]


def _mode() -> tuple[bool, int]:
    depth = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return torch.is_grad_enabled(), depth


def _frozen(value: Any) -> Any:
    """`value` in a form that can be hashed and compared."""
    if type(value) is Symbol:
        return value._ref
    if isinstance(value, dict):
        return _frozen(list(value.items()))
    if isinstance(value, tuple | list):
        return tuple(_frozen(item) for item in value)
    return value if is_constant(value) else object()


class Symbol(Tensor):
    """Any value that is not known while tracing. As a Tensor, it passes `isinstance` checks."""

    _trace: Trace
    _ref: Ref
    _dtype: torch.dtype | None

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_trace", "_ref", "_dtype"):
            return object.__getattribute__(self, name)
        if name == "dtype" and self._dtype is not None:
            return self._dtype
        method = getattr(Tensor, name, None)
        if callable(method):
            return lambda *args, **kwargs: self._trace.apply(method, (self, *args), kwargs)
        return self._trace.record("attribute", (self, name))

    def __setattr__(self, name: str, value: object) -> None:
        raise self._trace.refuse(f"sets a tensor's {name}")

    def __call__(self, *args: object, **kwargs: object) -> None:
        raise self._trace.refuse("calls something that cannot be traced")

    def __iter__(self) -> Any:
        """Most tuples that a block unpacks are pairs. Any other length ends the trace."""
        return iter((self[0], self[1]))

    def __bool__(self) -> Any:
        raise self._trace.refuse("depends on a tensor's values or shape, or on a mutable attribute")

    __int__ = __index__ = __float__ = __bool__

    def __len__(self) -> int:
        raise TypeError("a symbol has no length")  # Unpacking asks, and accepts this answer.

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Symbol({self._ref.number})"

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        trace = next(leaf for leaf in leaves if type(leaf) is cls)._trace
        return trace.apply(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise Untraceable("runs an operator that cannot be traced")


class _StandIn:
    """Reads like `target`, a module or its configuration, and notes each read."""

    def __init__(self, trace: Trace, target: object, path: Path) -> None:
        object.__setattr__(self, "state", (trace, target, path))

    def __getattribute__(self, name: str) -> Any:
        trace, target, path = _state(self)
        trace.unused.discard(path)
        if name == "__class__":
            trace.facts |= {(*path, name): type(target)} if path else {}
            return type(target)  # For `super()` and `isinstance`.
        if name == "training":
            if type(target) is not nn.Dropout:  # It is fused only if it drops nothing.
                trace.asked_mode.add(path)
            return trace.training
        path = (*path, name)
        declared = inspect.getattr_static(type(target), name, None)
        if isinstance(declared, property):
            return trace.entering(declared.fget, target)(self)
        if not hasattr(target, name):
            trace.facts[path] = None
        value = getattr(target, name)
        if isinstance(value, Tensor):
            return trace.record("parameter", (path,))
        if isinstance(value, types.MethodType):
            if value.__self__ is not target:
                return trace.record("unknown", (path,))
            trace.facts[path] = value.__func__
            return types.MethodType(trace.entering(value.__func__, target), self)
        is_function = callable(value) and not isinstance(value, nn.Module)
        if is_constant(value) or is_function or isinstance(value, enum.Enum):
            trace.facts[path] = value
            trace.using(value, ".".join(path), target)
            return value
        if isinstance(value, _LISTS) or (
            hasattr(value, "__dict__") and not hasattr(value, "__len__")
        ):
            trace.unused.add(path)
            return _StandIn(trace, value, path)
        return trace.record("unknown", (path,))

    def __setattr__(self, name: str, value: object) -> None:
        raise _state(self)[0].refuse(f"sets the attribute {name}")

    def __bool__(self) -> bool:
        trace, target, path = _state(self)
        if hasattr(type(target), "__bool__") or isinstance(target, _LISTS):
            raise trace.refuse(f"depends on the truth of {'.'.join(path)}")
        return True

    def __iter__(self) -> Any:
        trace, target, path = _state(self)
        if getattr(type(target), "__iter__", None) not in [kind.__iter__ for kind in _LISTS]:
            raise trace.refuse(f"goes through {'.'.join(path) or 'the module'}")
        names = trace.facts[(*path, "_modules")] = tuple(target._modules)
        return (getattr(self, name) for name in names)

    def __eq__(self, other: object) -> bool:
        trace, _, path = _state(self)
        raise trace.refuse(f"compares {'.'.join(path) or 'the module'} with another object")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trace, module, path = _state(self)
        trace.unused.discard(path)
        if type(module).__call__ is not nn.Module.__call__:
            trace.doubt(f"calls {'.'.join(path)}, which has its own __call__")
        if trace.is_leaf(module):
            trace.keywords[path] = tuple(kwargs)
            return trace.apply("call", (path, *args, *kwargs.values()), {})
        trace.entered.add(path)
        trace.facts[(*path, "forward")] = type(module).forward
        if hasattr(type(module).forward, PLAIN_FORWARD):
            trace.facts[(*path, "_plain_class", "forward")] = plain_forward(module)
        try:
            return trace.entering(plain_forward(module), module)(self, *args, **kwargs)
        except Exception as error:
            return trace.fail(error)


def _state(stand_in: _StandIn) -> tuple[Trace, Any, Path]:
    return object.__getattribute__(stand_in, "state")
