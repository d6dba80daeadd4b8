"""No kernel reads or writes "int8", and one that got its bytes would take them for FP8."""

import functools
from types import ModuleType
from typing import Any

from lineal.core.formats import Scaling


class _Guarded:
    """A module of kernels, whose functions refuse any argument that holds a rotated scaling."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._module, name)
        if isinstance(member, ModuleType):
            return without_int8(member)

        def call(*arguments: Any, **options: Any) -> Any:
            if _is_rotated([arguments, *options.values()]):
                raise NotImplementedError(
                    'the format "int8" has no GPU kernels yet; run it on the CPU, or use "fp8"'
                )
            return member(*arguments, **options)

        return call


@functools.cache
def without_int8(module: ModuleType) -> Any:
    return _Guarded(module)


def _is_rotated(value: object) -> bool:
    if isinstance(value, Scaling):
        return value.rotation > 0
    return isinstance(value, tuple | list) and any(map(_is_rotated, value))
