"""From one function to a direct call, a registered operator and its fake.

The direct call costs a few microseconds less, but tracers cannot see it. So it is taken only
for plain tensors while nothing is watching.
"""

import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from lineal import kernels
from lineal.core import grouped_reference, reference
from lineal.core.formats import SCALINGS, UNSCALED, Scaling
from lineal.core.gate import Gate
from lineal.core.groups import Groups, Rows
from lineal.core.loss_reference import Objective
from lineal.core.normed import Normed
from lineal.core.operand import Operand
from lineal.core.pattern import Pattern
from lineal.kernels.replay import is_direct

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("lineal", "DEF")
_FLOPS: dict[Any, Callable[..., int]] = {}


class _Idle:
    """The backend of a fake, which only allocates."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_: None


def backend_for(*tensors: Tensor, plain: ModuleType = reference) -> Any:
    """The kernels for these tensors' GPU, or the `plain` reference, which takes empty ones too."""
    first = tensors[0]
    if first.is_meta or isinstance(first, torch._subclasses.FakeTensor):
        return _Idle()
    if first.is_cuda and all(x.numel() > 0 for x in tensors):
        return kernels.backend(first.device) or plain
    return plain


def grouped_backend_for(*tensors: Tensor) -> Any:
    backend = backend_for(*tensors)
    if isinstance(backend, _Idle):
        return backend
    return grouped_reference if backend is reference else backend.grouped


class _Kind(NamedTuple):
    """How an argument passes through an operator's schema."""

    types: tuple[str, ...]
    flatten: Callable[[Any], list[Any]] = lambda value: [value]
    unflatten: Callable[[Iterator[Any]], Any] = next


def _flatten_tensor(tensor: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.detach()]


def _flatten_pattern(pattern: Pattern | None) -> list[Any]:
    if pattern is None:
        return [None, None]
    return [pattern.index, [*pattern.shape, *pattern.block, int(pattern.transposed)]]


def _unflatten_pattern(values: Iterator[Any]) -> Pattern | None:
    index, sizes = next(values), next(values)
    if index is None:
        return None
    return Pattern(index, (sizes[0], sizes[1]), (sizes[2], sizes[3]), bool(sizes[4]))


def _flatten_operand(operand: Operand | None) -> list[Any]:
    if operand is None:
        return [None, None, UNSCALED.name, None, None]
    data, scale, scaling, pattern = operand
    return [data.detach(), scale, scaling.name, *_flatten_pattern(pattern)]


def _unflatten_operand(values: Iterator[Any]) -> Operand | None:
    fields = next(values), next(values), SCALINGS[next(values)], _unflatten_pattern(values)
    return None if fields[0] is None else Operand(*fields)


def _fields(kind: Any, *types: str) -> _Kind:
    """A named tuple of tensors and plain values."""
    return _Kind(
        types,
        lambda value: [x.detach() if isinstance(x, Tensor) else x for x in value],
        lambda values: kind(*[next(values) for _ in types]),
    )


_PATTERN = ("Tensor?", "SymInt[]?")
_SCALES = ("Tensor?", "str", *_PATTERN)
_KINDS: dict[Any, _Kind] = {
    Tensor: _Kind(("Tensor",), _flatten_tensor),
    Tensor | None: _Kind(("Tensor?",), _flatten_tensor),
    Operand: _Kind(("Tensor", *_SCALES), _flatten_operand, _unflatten_operand),
    Operand | None: _Kind(("Tensor?", *_SCALES), _flatten_operand, _unflatten_operand),
    Pattern | None: _Kind(_PATTERN, _flatten_pattern, _unflatten_pattern),
    Scaling: _Kind(("str",), lambda kind: [kind.name], lambda values: SCALINGS[next(values)]),
    Gate: _fields(Gate, "Tensor", "Tensor?", "Tensor?", "str", "bool"),
    Normed: _fields(Normed, "Tensor", "Tensor", "Tensor?", "Tensor?", "float", "str"),
    Groups: _fields(Groups, "Tensor", "Tensor"),
    Rows: _fields(Rows, "Tensor", *["Tensor?"] * 2, "str", *["Tensor?"] * 3, "bool"),
    Objective: _fields(Objective, "int", "float", "float?"),
    int: _Kind(("SymInt",)),
    torch.dtype: _Kind(("ScalarType",)),
    torch.dtype | None: _Kind(("ScalarType?",)),
    list[int]: _Kind(("SymInt[]",)),
    float | None: _Kind(("float?",)),
    **{plain: _Kind((plain.__name__,)) for plain in (bool, float, str)},
}


def operator(flops: Callable[..., int] | None = None) -> Callable[[Function], Function]:
    """Register a function that allocates its results, and has `backend_for` fill them."""

    def register(function: Function) -> Function:
        name, signature = function.__name__.lstrip("_"), inspect.signature(function)
        kinds = [_KINDS[parameter.annotation] for parameter in signature.parameters.values()]
        types = enumerate(each for kind in kinds for each in kind.types)
        result = "Tensor" if signature.return_annotation is Tensor else "Tensor[]"
        _LIBRARY.define(f"{name}({', '.join(f'{kind} a{i}' for i, kind in types)}) -> {result}")

        def unflattened(target: Callable[..., Any]) -> Callable[..., Any]:
            def call(*flat: Any, **_: Any) -> Any:
                values = iter(flat)
                return target(*[kind.unflatten(values) for kind in kinds])

            return call

        _LIBRARY.impl(name, unflattened(function), "CompositeExplicitAutograd")
        torch.library.register_fake(f"lineal::{name}", unflattened(function), lib=_LIBRARY)
        registered = getattr(torch.ops.lineal, name)
        if flops is not None:
            _FLOPS[registered] = unflattened(flops)
            _FLOPS[registered].__dict__["_get_raw"] = True

        def dispatch(*arguments: Any) -> Any:
            if not torch.compiler.is_compiling():
                data = [x[0] if type(x) in (Operand, Gate, Normed, Rows) else x for x in arguments]
                if is_direct(*[x for x in data if isinstance(x, Tensor)]):
                    return function(*arguments)
                _teach_flop_counters()
            flat = []
            for kind, argument in zip(kinds, arguments, strict=True):
                flat += kind.flatten(argument)
            return registered(*flat)

        return cast(Function, dispatch)

    return register


def _teach_flop_counters() -> None:
    """torch's registry of formulas imports Triton, which `import lineal` must not."""
    for mode in _get_current_dispatch_mode_stack():
        registry = getattr(getattr(mode, "counter", None), "flop_registry", None)
        if registry is not None:
            registry |= _FLOPS | registry
