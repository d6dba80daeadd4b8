"""The forward that transformers' expert or tensor parallelism puts on a module.

It holds the method that the module had then, so another class alone would never run.
"""

from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

from torch import nn

_PACKAGE = "transformers.distributed"


def wraps(module: nn.Module) -> bool:
    return "forward" in module.__dict__ and any(_references(module.forward, module))


def follow_class(module: nn.Module) -> None:
    for holder, name in _references(vars(module).get("forward"), module):
        setattr(holder, name, MethodType(type(module).forward, module))


def _references(wrapper: Any, module: nn.Module) -> Iterator[tuple[Any, str]]:
    """Where the module's forward is kept: in a closure, or by an object that sends tokens."""
    places: list[tuple[Any, str]] = []
    if isinstance(wrapper, FunctionType) and str(wrapper.__module__).startswith(_PACKAGE):
        places = [(cell, "cell_contents") for cell in wrapper.__closure__ or ()]
    elif any(base.__module__.startswith(_PACKAGE) for base in type(wrapper).__mro__):
        places = [(wrapper, name) for name in vars(wrapper)]
    for place in places:
        value = getattr(*place)
        if isinstance(value, MethodType) and value.__self__ is module:
            yield place
        elif not isinstance(value, nn.Module):
            yield from _references(value, module)
