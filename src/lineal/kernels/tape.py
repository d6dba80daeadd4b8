"""A tape is what a function allocated, launched and asked of torch, as steps that do it again.

Each tensor is a place in a buffer, and a replay holds each buffer's tensor and address in a slot.
"""

import itertools
import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lineal.kernels.driver import Address, Clear, Launch, Launches

Tensors = Sequence[Tensor | None]
Step = Callable[[list[Any], list[int], int], object]
"""It takes the slots' tensors, their addresses, and the stream."""

_POOLED_BYTES = 96 << 20
"""Temporaries share one allocation, which lasts to the end. But one over this size keeps the GPU
busy for longer than the host takes to allocate and free each."""
_FREED_BYTES = 16 << 20
"""Smaller tensors stay to the end, since freeing one divides the launches around it."""
_POOL_ALIGNMENT = 512
_SCRATCH_BYTES = 1 << 20
"""A pool up to this size is a decoding call's, to which an allocation adds an eighth."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @property
    def span(self) -> int:
        """The bytes from the first element to the end of the last."""
        last = sum((n - 1) * step for n, step in zip(self.shape, self.stride, strict=True))
        return 0 if 0 in self.shape else (last + 1) * self.dtype.itemsize


@dataclass(eq=False)
class Buffer:
    slot: int
    start: int
    """Its address while it was recorded."""
    layout: Layout
    first_use: int
    last_use: int
    zeroed: bool | None = None
    """None unless the tape allocates it."""
    is_tensor: bool = False
    """torch or the caller needs it as a tensor, and not only as an address."""
    pool_offset: int | None = None

    @property
    def pool_end(self) -> int:
        return (self.pool_offset or 0) + -(-self.layout.span // _POOL_ALIGNMENT) * _POOL_ALIGNMENT


@dataclass
class Place:
    buffer: Buffer
    offset: int
    layout: Layout

    @property
    def address(self) -> Address:
        return Address(self.buffer.slot, (self.buffer.pool_offset or 0) + self.offset)

    @property
    def is_whole(self) -> bool:
        return self.offset == 0 and self.layout == self.buffer.layout

    def reader(self) -> Callable[[list[Any]], Tensor]:
        """The function that finds this tensor in a replay."""
        slot, offset, (shape, stride, dtype) = self.buffer.slot, self.offset, self.layout
        if self.is_whole:
            return operator.itemgetter(slot)

        def view(tensors: list[Any]) -> Tensor:
            base = tensors[slot]
            first = (base.storage_offset() * base.itemsize + offset) // dtype.itemsize
            if base.dtype == dtype:
                return base.as_strided(shape, stride, first)
            return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), first, shape, stride)

        return view


Event = Buffer | Callable[[], Step | Launch]
"""An allocation, or the maker of a step, which must wait until every buffer has its place."""


class Tape(NamedTuple):
    steps: list[Step]
    spare: list[Any]
    """The slots after the inputs. The last one stays None."""
    results: Callable[[list[Any]], Tensors]


def tape_of(
    inputs: int, own: list[Buffer], events: list[Event], results: list[Place | None]
) -> Tape:
    """`own` are the buffers whose slots follow those of the inputs."""
    for place in filter(None, results):
        # Allocated in the result's own shape, it needs no view.
        buffer = place.buffer
        if buffer.zeroed is False and (place.offset, place.layout.span) == (0, buffer.layout.span):
            buffer.layout = place.layout
    slots = itertools.count(inputs + len(own))
    work = _pool([b for b in own if b.zeroed is not None and not b.is_tensor], next(slots))
    for index, event in enumerate(events):
        if not isinstance(event, Buffer):
            work.append(event())
        elif event.pool_offset is None:
            work += [event, *_zeroing(event)]
        ending = [b for b in own if b.last_use == index and b.pool_offset is None]
        work += [_release(b.slot) for b in ending if b.layout.span > _FREED_BYTES]
    picked = []
    for place in results:
        if place is None or place.is_whole:
            picked.append(-1 if place is None else place.buffer.slot)
        else:
            picked.append(next(slots))
            work.append(_view(place, picked[-1]))
    pick = operator.itemgetter(*picked) if len(picked) > 1 else lambda found: [found[picked[0]]]
    return Tape(_steps(work), [None] * (next(slots) - inputs + 1), pick)


def operation(func: Any, args: Any, kwargs: dict[str, Any], slots: list[int | None]) -> Step:
    """An operator of torch's, with places for its tensors and a slot for each new result."""

    def reader(value: Any) -> Callable[[list[Any]], Any]:
        if isinstance(value, list):
            parts = [reader(part) for part in value]
            return lambda tensors: [read(tensors) for read in parts]
        return value.reader() if isinstance(value, Place) else lambda _: value

    positional, named = [reader(x) for x in args], {k: reader(x) for k, x in kwargs.items()}

    def operate(tensors: list[Any], addresses: list[int], stream: int) -> None:
        # It was recorded below autograd and autocast.
        with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowAutograd():
            made = func(
                *[read(tensors) for read in positional],
                **{name: read(tensors) for name, read in named.items()},
            )
        for slot, tensor in zip(slots, [made] if len(slots) == 1 else made, strict=True):
            if slot is not None:
                tensors[slot], addresses[slot] = tensor, tensor.data_ptr()

    return operate


def allocator() -> Callable[..., Tensor]:
    """The one that compiled code calls takes half the time, but never fills memory with NaN."""
    if not torch.are_deterministic_algorithms_enabled():
        return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return lambda shape, stride, dtype: torch.empty_strided(
        shape, stride, dtype=dtype, device="cuda"
    )


def _pool(temporaries: list[Buffer], slot: int) -> list[Any]:
    """Give each small temporary the first room that is free for as long as it lives. Those that
    start as zeros come first, and are cleared together."""
    placed: list[Buffer] = []
    is_slow = any(buffer.layout.span > _POOLED_BYTES for buffer in temporaries)
    small = [b for b in temporaries if not is_slow or b.layout.span <= _FREED_BYTES]
    for buffer in sorted(small, key=lambda buffer: not buffer.zeroed):
        buffer.slot, buffer.pool_offset = slot, 0
        buffer.first_use = 0 if buffer.zeroed else buffer.first_use
        for other in sorted(placed, key=lambda other: other.pool_offset or 0):
            is_alive = other.first_use <= buffer.last_use and buffer.first_use <= other.last_use
            if is_alive and (other.pool_offset or 0) < buffer.pool_end:
                buffer.pool_offset = max(buffer.pool_offset, other.pool_end)
        placed.append(buffer)
    if not placed:
        return []
    size = max(buffer.pool_end for buffer in placed)
    cleared = max((buffer.pool_end for buffer in placed if buffer.zeroed), default=0)
    layout = Layout((size,), (1,), torch.uint8)
    pool = _borrow(slot) if size <= _SCRATCH_BYTES else Buffer(slot, 0, layout, 0, 0)
    return [pool, Clear(slot, cleared // 4)] if cleared else [pool]


def _steps(work: list[Any]) -> list[Step]:
    """Between two steps of the host's, allocations and zeros go first, and then the launches."""
    steps: list[Step] = []
    for is_step, run in itertools.groupby(work, callable):
        items = list(run)
        buffers = [item for item in items if isinstance(item, Buffer)]
        launches = [item for kind in (Clear, Launch) for item in items if isinstance(item, kind)]
        steps += items if is_step else []
        steps += [_allocate(buffers)] if buffers else []
        steps += [Launches(launches).send] if launches else []
    return steps


def _allocate(buffers: list[Buffer]) -> Step:
    layouts, empty = [(buffer.slot, tuple(buffer.layout)) for buffer in buffers], allocator()

    def allocate(tensors: list[Any], addresses: list[int], stream: int) -> None:
        for slot, layout in layouts:
            tensor = tensors[slot] = empty(*layout)
            addresses[slot] = tensor.data_ptr()

    return allocate


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.held: dict[tuple[int, int], Tensor] = {}
        """By device and stream. A thread's tapes run one after another on each."""


_scratch = _Scratch()


def _borrow(slot: int) -> Step:
    device, empty = torch._C._cuda_getDevice(), allocator()

    def borrow(tensors: list[Any], addresses: list[int], stream: int) -> None:
        held, key = _scratch.held, (device, stream)
        if key not in held:
            held[key] = empty((_SCRATCH_BYTES,), (1,), torch.uint8)
        addresses[slot] = held[key].data_ptr()

    return borrow


def _zeroing(buffer: Buffer) -> list[Clear]:
    """torch rounds an allocation up to many words."""
    return [Clear(buffer.slot, -(-buffer.layout.span // 4))] if buffer.zeroed else []


def _release(slot: int) -> Step:
    return lambda tensors, *_: tensors.__setitem__(slot, None)


def _view(place: Place, slot: int) -> Step:
    read = place.reader()
    return lambda tensors, *_: tensors.__setitem__(slot, read(tensors).detach())
