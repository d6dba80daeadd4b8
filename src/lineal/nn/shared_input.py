"""The quantized copies of a tensor that several layers read during one call of their parent."""

import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from lineal import ops
from lineal.core.formats import Scaling, require_float_tensor
from lineal.core.normed import Normed
from lineal.kernels import replay
from lineal.kernels.plan import SHORT_TILE
from lineal.kernels.tape import Tensors

_NONE = (None, None, None, None)


class SharedInput:
    """Holds one tensor's copies until its last reader has them, or the parent's call ends.

    A reader gets them only for the very tensor that they were made from, unchanged since.
    """

    def __init__(self, readers: int, scaling: Scaling) -> None:
        """The first reader will ask for `scaling`."""
        self.scaling, self._readers, self._readers_left = scaling, readers, readers
        self._forget()

    def _forget(self) -> None:
        self._source: Tensor | None = None
        self._stamp: tuple[Any, ...] = ()
        self._copies: Tensors = _NONE
        self._origin: Normed | None = None

    def offer(self, x: Tensor, rowwise: Tensors, origin: Normed | None) -> None:
        """Keep the copy that a norm wrote along with `x`, and what it has saved for backward."""
        self._source, self._stamp, self._origin = x, _stamp(x), origin
        self._copies = [*rowwise, None, None]

    def origin_of(self, x: Tensor, readers: int) -> Normed | None:
        """For all the readers at once. Apart, each would make the columnwise copy again."""
        is_fresh = readers == self._readers and x is self._source and _stamp(x) == self._stamp
        return self._origin if is_fresh else None

    def take(self, x: Tensor, scaling: Scaling, columnwise: bool, readers: int) -> Tensors | None:
        """The data and scale of each copy of `x`. None if the reader must make its own."""
        self._readers_left -= readers
        # An inference tensor does not count its writes. A mode must see the same operators when
        # a checkpoint runs one reader again.
        if scaling is not self.scaling or not ops.is_direct(x) or x.is_inference():
            return None
        stamp = _stamp(x)
        copies = self._copies if x is self._source and stamp == self._stamp else _NONE
        lacks = copies[0] is None, columnwise and copies[2] is None
        if lacks[0] or lacks[1]:
            made = replay.run(_copies_of, (scaling, *lacks), [x])
            copies = [old if new is None else new for old, new in zip(copies, made, strict=True)]
        if self._readers_left > 0:
            self._source, self._stamp, self._copies = x, stamp, copies
        else:
            self._forget()
        return copies if columnwise else [*copies[:2], None, None]


def _copies_of(wanted: tuple[Scaling, bool, bool], tensors: list[Tensor]) -> Tensors:
    (scaling, rowwise, columnwise), (x,) = wanted, tensors
    require_float_tensor("x", x)
    matrix = x.detach().reshape(math.prod(x.shape[:-1]), x.shape[-1])
    copies = ops.quantize(matrix, scaling, rowwise=rowwise, columnwise=columnwise)
    return [part for copy in copies for part in (copy or (None, None))[:2]]


def _stamp(x: Tensor) -> tuple[Any, ...]:
    """All that shows a change of `x`, and where its copies are ready. A CUDA graph must hold the
    quantizer itself, so a capture takes nothing from before it."""
    # Holding the storage keeps new memory from getting its address.
    stamp = (x._version, x.untyped_storage(), x.data_ptr(), x.dtype, x.shape, x.stride())
    if not x.is_cuda:
        return stamp
    stream = torch._C._cuda_getCurrentRawStream(x.get_device())
    return *stamp, stream, torch._C._cuda_isCurrentStreamCapturing()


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


def shared_by(module: nn.Module, x: Tensor) -> SharedInput | None:
    """What this layer or norm shares in the calls that are running, the outermost first."""
    if is_dynamo_compiling() or not _open.scopes or _is_eager_decoding(x):
        return None
    for scope in _open.scopes:
        shared = scope.find(module)
        if shared is not None:
            return shared
    return None


def _is_eager_decoding(x: object) -> bool:
    """Whether the host's time is all that counts. Sharing costs it more than a quantizer does."""
    if not isinstance(x, Tensor) or x.is_nested or x.dim() == 0:
        return True
    return (
        x.numel() <= SHORT_TILE * x.shape[-1]
        and not (x.requires_grad and torch.is_grad_enabled())
        and not (x.is_cuda and torch._C._cuda_isCurrentStreamCapturing())
    )
