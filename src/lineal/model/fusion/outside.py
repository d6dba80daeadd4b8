"""What a function reads besides its arguments: globals, closures, and the functions that they name.

A trace cannot see these reads, so they are found in the bytecode, in every branch.
"""

import builtins
import dis
import enum
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Collection, Container, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_LIBRARIES = ("builtins", "math", "torch")
_PURE = (isinstance, getattr, hasattr, len, min, max, abs, all, any, sum, callable)
"""Not `id` or the class `type`, which would see a trace's stand-ins."""
_ONLY_WARNS = ("diffusers", "deprecate")
_PLAIN_OPERATIONS = (
    *("RESUME", "NOP", "LOAD_FAST", "STORE_FAST", "DELETE_FAST", "LOAD_CONST", "LOAD_SMALL_INT"),
    *("PUSH_NULL", "PRECALL", "KW_NAMES", "CALL", "POP_TOP", "RETURN_VALUE", "BINARY_"),
    *("BUILD_", "LIST_", "DICT_", "MAP_ADD", "UNPACK_SEQUENCE"),
)
"""How the names begin of the instructions that neither branch nor compare nor look outside."""


class Unwatchable(Exception):
    """Its message names what may change without a sign."""


class Read(NamedTuple):
    """A trace holds only while `root()`, followed along `attributes`, gives `value`."""

    name: str
    root: Callable[[], object]
    attributes: tuple[str, ...]
    value: object


def is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(is_constant(item) for item in value)
    return type(value) in _CONSTANTS


def follow(found: Any, attributes: tuple[str, ...]) -> Any:
    for name in attributes:
        found = getattr(found, name, None)
    return found


def origin_of(function: object) -> tuple[str, str] | None:
    """Where a function was written, which `functools.wraps` does not disguise."""
    if not isinstance(function, types.FunctionType):
        return None
    return _package(function.__globals__.get("__name__", "")), function.__code__.co_name


def note_reads(value: Any, name: str, owner: type, reads: dict[Any, Read]) -> None:
    """Add to `reads` all that the use of `value` rests on, in a method of the class `owner`."""
    if is_constant(value) or isinstance(value, enum.Enum) or _is_pure(value):
        return
    if origin_of(value) == _ONLY_WARNS:
        return
    if isinstance(value, partial):
        parts = value.func, *value.args, *value.keywords.values()
    elif isinstance(value, types.FunctionType):
        parts = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        for read in _reads_in(value, owner):
            if (key := (value, read.name)) not in reads:
                reads[key] = read
                note_reads(read.value, read.name, owner, reads)
    else:
        raise Unwatchable(name)
    for part in parts:
        note_reads(part, f"an argument of {name}", owner, reads)


def _reads_in(function: types.FunctionType, owner: type) -> Iterator[Read]:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    steps = _instructions(function.__code__)
    asks_classes = any(name in ("isinstance", "super") for _, name in steps)
    for at, (operation, name) in enumerate(steps):
        is_outer = "GLOBAL" in operation or ("DEREF" in operation and name in cells)
        if operation == "IMPORT_NAME" or (is_outer and not operation.startswith("LOAD")):
            raise Unwatchable(name)
        if operation in _ATTRIBUTES and name == "__class__":
            raise Unwatchable(name)
        if not is_outer or name == "__class__":
            continue
        root: Callable[[], Any]
        rest = steps[at + 1 :]
        if name == "super" and "__class__" in cells:
            root = partial(super, cells["__class__"].cell_contents, owner)
            rest = tuple(step for step in rest if step[0] in _ATTRIBUTES)[:1]
        elif "DEREF" in operation:
            root = partial(getattr, cells[name], "cell_contents")
        else:
            root = partial(function.__globals__.get, name, getattr(builtins, name, None))
        path = tuple(key for _, key in itertools.takewhile(lambda s: s[0] in _ATTRIBUTES, rest))
        value = follow(root(), path)
        # Nobody rebinds `torch.rsqrt` or `len`, so most modules have nothing to check on a call.
        is_fixed = root() is getattr(builtins, name, 0) or _is_library(root())
        if not ((is_fixed and _is_pure(value)) or (asks_classes and _is_own_class(value))):
            yield Read(".".join((name, *path)), root, path, value)


def only_calls(function: object, attributes: Container[str]) -> bool:
    """Whether its code runs straight through, on its arguments and these attributes alone. Then
    one trace speaks for all arguments, though it could not have seen an `is None`."""
    return isinstance(function, types.FunctionType) and all(
        name in attributes if operation in _ATTRIBUTES else operation.startswith(_PLAIN_OPERATIONS)
        for operation, name in _instructions(function.__code__)
    )


def plain_start(function: object, names: Collection[str]) -> set[str] | None:
    """The attributes that its code reads up to the call of the last of these. None unless it runs
    straight to there, on its arguments and their attributes alone."""
    seen: set[str] = set()
    is_function = isinstance(function, types.FunctionType)
    for operation, name in _instructions(function.__code__) if is_function else ():  # type: ignore[attr-defined]
        if operation in _ATTRIBUTES:
            seen.add(name)
        elif not operation.startswith(_PLAIN_OPERATIONS):
            return None
        elif operation.startswith("CALL") and seen.issuperset(names):
            return seen
    return None


def raw_accesses(function: object) -> int:
    """How often its code reads `.data`, through which a write leaves no mark."""
    code = getattr(inspect.unwrap(function), "__code__", None)  # type: ignore[arg-type]
    return sum(step == ("LOAD_ATTR", "data") for step in _instructions(code)) if code else 0


@functools.cache
def _instructions(code: types.CodeType) -> tuple[tuple[str, Any], ...]:
    """Those of nested functions follow. Each has the name that it uses, if any."""
    own = [
        (step.opname, step.argval if isinstance(step.argval, str) else None)
        for step in dis.get_instructions(code)
        if step.opname != "EXTENDED_ARG"
    ]
    nested = (_instructions(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return (*own, *itertools.chain.from_iterable(nested))


def _is_library(value: object) -> bool:
    return isinstance(value, types.ModuleType) and _package(value.__name__) in _LIBRARIES


def _is_own_class(value: object) -> bool:
    return isinstance(value, type) and _package(value.__module__) not in _LIBRARIES


def _is_pure(value: object) -> bool:
    """Whether it holds no state, or else is an operator, which a trace notes when it is called."""
    if isinstance(value, type):
        return not _is_own_class(value) and value not in (type, super)
    is_math = getattr(value, "__module__", None) == "math"
    return is_math or isinstance(value, torch.dtype) or id(value) in _pure_functions()


def _package(module: str) -> str:
    return module.partition(".")[0]


@functools.cache
def _pure_functions() -> dict[int, object]:
    return {
        id(function): function for function in (*_PURE, *torch.overrides.get_testing_overrides())
    }
