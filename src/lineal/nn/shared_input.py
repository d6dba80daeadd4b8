"""The quantized copies of a tensor that several layers read during one call of their parent."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lineal import ops
from lineal.core.formats import UNSCALED, Scaling
from lineal.core.operand import Copies, Operand


class SharedInput:
    """Holds one tensor's copies until its last reader has them, or the parent's call ends.

    A reader gets them only for the very tensor that they were made from, unchanged since.
    """

    def __init__(self, readers: int, scaling: Scaling) -> None:
        self.scaling = scaling
        """What the first reader will ask for."""
        self._readers_left = readers
        self._forget()

    def _forget(self) -> None:
        self._source: Tensor | None = None
        self._stamp: tuple[Any, ...] = ()
        self._copies: Copies = (None, None)

    def offer(self, x: Tensor, rowwise: Operand) -> None:
        """Keep the copy that the maker of `x` wrote along with it."""
        self._source, self._stamp = x, _stamp(x, rowwise.scaling)
        self._copies = rowwise, None

    def take(
        self, x: Tensor, rows: Tensor, scaling: Scaling, columnwise: bool, readers: int = 1
    ) -> Copies | None:
        """The copies of `x`, whose matrix is `rows`. None if the reader must make its own."""
        # An inference tensor does not count its writes. A mode must see the same operators when
        # a checkpoint runs one reader again.
        if scaling == UNSCALED or not ops.is_direct(x) or x.is_inference():
            return None
        stamp = _stamp(x, scaling)
        by_row, by_column = (
            self._copies if x is self._source and stamp == self._stamp else (None,) * 2
        )
        lacks_columnwise = columnwise and by_column is None
        if by_row is None or lacks_columnwise:
            made = ops.quantize_now(rows, scaling, by_row is None, lacks_columnwise)
            by_row, by_column = by_row or made[0], by_column or made[1]
        self._readers_left -= readers
        if self._readers_left > 0:
            self._source, self._stamp, self._copies = x, stamp, (by_row, by_column)
        else:
            self._forget()
        return by_row, by_column if columnwise else None


def _stamp(x: Tensor, scaling: Scaling) -> tuple[Any, ...]:
    """All that shows a change of `x`, and where its copies are ready. A CUDA graph must hold the
    quantizer itself, so a capture takes nothing from before it."""
    # Holding the storage keeps new memory from getting its address.
    stamp = (scaling, x._version, x.untyped_storage(), x.data_ptr(), x.dtype, x.shape, x.stride())
    if not x.is_cuda:
        return stamp
    stream = torch._C._cuda_getCurrentRawStream(x.get_device())
    return *stamp, stream, torch.cuda.is_current_stream_capturing()


class Scope:
    """One call of a parent. `members()` says who shares what; a call that no layer asks about,
    as in decoding, does not pay for that."""

    def __init__(self, members: Callable[[], dict[nn.Module, SharedInput]]) -> None:
        self._find_members = members
        self._members: dict[nn.Module, SharedInput] | None = None

    def __enter__(self) -> None:
        self._outer = _open.scopes
        _open.scopes = (*self._outer, self)

    def __exit__(self, *_: object) -> None:
        _open.scopes = self._outer

    def find(self, module: nn.Module) -> SharedInput | None:
        if self._members is None:
            self._members = self._find_members()
        return self._members.get(module)


class _Open(threading.local):
    scopes: tuple[Scope, ...] = ()


_open = _Open()


def shared_by(module: nn.Module) -> SharedInput | None:
    """What this layer or norm shares in the calls that are running, the outermost first."""
    if torch.compiler.is_compiling():
        return None
    for scope in _open.scopes:
        shared = scope.find(module)
        if shared is not None:
            return shared
    return None
