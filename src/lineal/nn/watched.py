"""A tensor that stands for a layer's pattern, which must follow what is written to it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lineal.nn.callers import is_called_by
from lineal.nn.computed import Computed

aten = torch.ops.aten


class Watched(Computed):
    """Its copies, pickles and results are plain tensors."""

    _held: Tensor
    _on_write: Callable[[Tensor], None]

    @staticmethod
    def __new__(cls, values: Tensor, on_write: Callable[[Tensor], None]) -> Any:
        """`on_write` gets the new values before they are stored, and may refuse them."""
        tensor = cls._shell(values.dtype, values.device, values.shape)
        tensor._held, tensor._on_write = values, on_write
        return tensor

    def _read(self) -> Tensor:
        return self._held.clone()

    def _write(self, values: Tensor, func: Any) -> None:
        # DDP sends buffers before each call, but its replicas have had one pattern from the start.
        if not self.is_meta and not is_called_by("torch.nn.parallel.distributed", depth=8):
            self._on_write(values)
            self._held.copy_(values)

    def _alias(self) -> Tensor:
        return Watched(self._held, self._on_write)

    @staticmethod
    def _shortcut(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """An average of models takes in their buffers, but must not round an index."""
        if func is aten.copy_.default and type(args[0]) is Watched:
            is_average = args[0].dtype == torch.int32 and args[1].is_floating_point()
            return args[0] if is_average else NotImplemented
        if func.overloadpacket is aten._foreach_addcdiv_:
            return None if all(type(x) is Watched for x in args[0]) else NotImplemented
        return NotImplemented

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        """It stays on its device, since a call moves the pattern by itself."""
        if not other.is_meta:
            self.copy_(other)

    def data_ptr(self) -> int:
        return self._held.data_ptr()

    def untyped_storage(self) -> Any:
        return self._held.untyped_storage()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._read()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().__reduce_ex__(protocol)
