"""Write down what a function allocates, launches and asks of torch, and do the same again.

Tensors are known by where they lie: each is a place in one of the function's inputs, or in memory
that it was seen to allocate. A function that touches anything else leaves no tape.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

Tensors = Sequence[Tensor | None]
Step = Callable[[list[Any], list[int], int], None]
"""It takes each buffer's tensor, each buffer's address, and the stream."""

_POOLED_BYTES = 2 << 20
"""Temporaries up to this size share one allocation. Larger ones are freed after their last use."""
_POOL_ALIGNMENT = 512
_ALLOCATIONS = {
    torch.ops.aten.empty.memory_format: False,
    torch.ops.aten.empty_strided.default: False,
    torch.ops.aten.new_empty.default: False,
    torch.ops.aten.zeros.default: True,
}
"""With whether the memory is zeroed."""


class _Thread(threading.local):
    recorder: "Recorder | None" = None


thread = _Thread()


class Tiled:
    """A matrix that the copy engine (TMA) moves in tiles. Its rows must be aligned.

    The launcher reads the same attributes from Triton's descriptor, whose checks cost more
    than the launch.
    """

    __slots__ = ("base", "block", "shape", "strides")
    padding = "zero"
    round_f32_to_tf32 = False

    def __init__(self, matrix: Tensor, rows: int, columns: int) -> None:
        self.base, self.block = matrix, (rows, columns)
        self.shape, self.strides = matrix.shape, matrix.stride()


class _Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype

    @property
    def span(self) -> int:
        """The bytes from the first element to the end of the last."""
        last = sum(
            (length - 1) * step for length, step in zip(self.shape, self.stride, strict=True)
        )
        return 0 if 0 in self.shape else (last + 1) * self.dtype.itemsize


def _layout_of(tensor: Tensor) -> _Layout:
    return _Layout(tensor.shape, tensor.stride(), tensor.dtype)


@dataclass(eq=False)
class _Buffer:
    slot: int
    start: int
    layout: _Layout
    zeroed: bool | None = None
    """None unless the tape itself allocates it."""
    offset: int = 0
    """From its slot's address, once it lies in a pool."""
    is_tensor: bool = False
    """torch or the caller needs it as a tensor, and not only as an address."""
    last_use: int = -1


@dataclass
class _Place:
    buffer: _Buffer
    offset: int
    layout: _Layout

    def reader(self) -> Callable[[list[Any]], Tensor]:
        """The function that finds this tensor among a replay's buffers."""
        slot, offset, (shape, stride, dtype) = self.buffer.slot, self.offset, self.layout
        if offset == 0 and self.layout == self.buffer.layout:
            return lambda tensors: tensors[slot]

        def view(tensors: list[Any]) -> Tensor:
            base = tensors[slot]
            first = (base.storage_offset() * base.itemsize + offset) // dtype.itemsize
            if base.dtype == dtype:
                return base.as_strided(shape, stride, first)
            return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), first, shape, stride)

        return view


class Tape(NamedTuple):
    steps: list[Step]
    spare: list[Any]
    """A 0 for each buffer that is no input."""
    results: list[int]
    """The slot of each result. The last slot holds None."""


class Recorder(TorchDispatchMode):
    """Sees torch's operators as a dispatch mode, and hears of launches from `Kernel`."""

    def __init__(self, inputs: Tensors) -> None:
        super().__init__()
        self._slots = self._inputs = len(inputs)
        self._device = next(x for x in inputs if x is not None).device
        self._buffers = [
            _Buffer(slot, x.data_ptr(), _layout_of(x))
            for slot, x in enumerate(inputs)
            if x is not None
        ]
        self._events: list[Callable[[], Step | None]] = []
        self._is_whole = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first recording imports the compiler, which takes seconds."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def can_tell_inputs_apart(self) -> bool:
        spans = sorted((b.start, b.start + b.layout.span) for b in self._buffers)
        ends = [0, *(end for _, end in spans)]
        return all(before <= start < end for before, (start, end) in zip(ends, spans, strict=False))

    def record(self, function: Callable[[], Tensors]) -> tuple[Tensors, Tape | None]:
        thread.recorder = self
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            results = function()
        finally:
            torch._C._pop_torch_dispatch_stack(None)
            thread.recorder = None
        places = [None if x is None else self._place(x, is_tensor=True) for x in results]
        return results, self._tape(places) if self._is_whole else None

    def note_launch(self, binary: Any, programs: int, arguments: tuple[Any, ...]) -> None:
        pointers, tiles, constants = {}, {}, list(arguments)
        for position, argument in enumerate(arguments):
            if isinstance(argument, Tensor):
                pointers[position], constants[position] = self._place(argument), None
            elif isinstance(argument, Tiled):
                tiles[position], constants[position] = self._place(argument.base), None
        self._events.append(lambda: _launch(binary, programs, constants, pointers, tiles))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _ALLOCATIONS:
            buffer = self._new_buffer(result, _ALLOCATIONS[func])
            self._events.append(lambda: _allocation(buffer, self._device))
            return result
        made = tree_leaves(result)
        self._is_whole &= all(x is None or isinstance(x, Tensor) for x in made)
        given = {x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if _is_real(x)}
        fresh = [_is_real(x) and x.untyped_storage().data_ptr() not in given for x in made]
        if any(fresh) or func._schema.is_mutable:
            call = tree_map_only(Tensor, lambda x: self._place(x, is_tensor=True), (args, kwargs))
            slots = [
                self._new_buffer(x, None).slot if is_new else None
                for x, is_new in zip(made, fresh, strict=True)
            ]
            self._events.append(lambda: _operation(func, call[0], call[1] or {}, slots))
        return result

    def _new_slot(self) -> int:
        self._slots += 1
        return self._slots - 1

    def _new_buffer(self, tensor: Tensor, zeroed: bool | None) -> _Buffer:
        self._is_whole &= tensor.device == self._device
        buffer = _Buffer(self._new_slot(), tensor.data_ptr(), _layout_of(tensor), zeroed)
        buffer.last_use = len(self._events)
        self._buffers.append(buffer)
        return buffer

    def _place(self, tensor: Tensor, is_tensor: bool = False) -> _Place:
        address = tensor.data_ptr()
        # The newest first, since it may have the memory of one that was freed.
        for buffer in reversed(self._buffers):
            if 0 <= address - buffer.start < buffer.layout.span:
                buffer.last_use = len(self._events)
                buffer.is_tensor |= is_tensor
                return _Place(buffer, address - buffer.start, _layout_of(tensor))
        self._is_whole = False
        return _Place(self._buffers[0], 0, _layout_of(tensor))

    def _tape(self, results: list[_Place | None]) -> Tape:
        for place in filter(None, results):
            # Allocated in the result's own shape, it needs no view.
            buffer, layout = place.buffer, place.layout
            if buffer.zeroed is False and (place.offset, layout.span) == (0, buffer.layout.span):
                buffer.layout = layout
        own = [b for b in self._buffers if b.slot >= self._inputs]
        steps = [self._pool(own, zeroed) for zeroed in (False, True)]
        for index, event in enumerate(self._events):
            dead = [b.slot for b in own if b.last_use == index and b.layout.span > _POOLED_BYTES]
            steps += [event(), _release(dead) if dead else None]
        slots = []
        for place in results:
            if place is None or (place.offset == 0 and place.layout == place.buffer.layout):
                slots.append(-1 if place is None else place.buffer.slot)
            else:
                slots.append(self._new_slot())
                steps.append(_view(place, slots[-1]))
        spare = [0] * (self._slots - self._inputs)
        return Tape([step for step in steps if step is not None], [*spare, None], slots)

    def _pool(self, own: list[_Buffer], zeroed: bool) -> Step | None:
        slot, size = self._new_slot(), 0
        for buffer in own:
            span = buffer.layout.span
            if buffer.zeroed is zeroed and not buffer.is_tensor and span <= _POOLED_BYTES:
                buffer.slot, buffer.offset, buffer.zeroed = slot, size, None
                size += -(-span // _POOL_ALIGNMENT) * _POOL_ALIGNMENT
        layout = _Layout(torch.Size([size // 4]), (1,), torch.int32)
        return _allocation(_Buffer(slot, 0, layout, zeroed), self._device) if size else None


def _is_real(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() > 0


def _allocation(buffer: _Buffer, device: torch.device) -> Step | None:
    slot, (shape, stride, dtype), zeroed = buffer.slot, buffer.layout, buffer.zeroed
    if zeroed is None:
        return None
    like = torch.empty(0, dtype=dtype, device=device)

    def allocate(tensors: list[Any], addresses: list[int], stream: int) -> None:
        tensor = tensors[slot] = like.new_empty_strided(shape, stride)
        addresses[slot] = tensor.data_ptr()
        if zeroed:
            tensor.zero_()

    return allocate


def _release(slots: list[int]) -> Step:
    def release(tensors: list[Any], addresses: list[int], stream: int) -> None:
        for slot in slots:
            tensors[slot] = None

    return release


def _view(place: _Place, slot: int) -> Step:
    read = place.reader()

    def view(tensors: list[Any], addresses: list[int], stream: int) -> None:
        tensors[slot] = read(tensors).detach()

    return view


def _operation(func: Any, args: Any, kwargs: dict[str, Any], slots: list[int | None]) -> Step:
    def reader(value: Any) -> Callable[[list[Any]], Any]:
        if isinstance(value, list):
            parts = [reader(part) for part in value]
            return lambda tensors: [read(tensors) for read in parts]
        return value.reader() if isinstance(value, _Place) else lambda _: value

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


class _Moved:
    """A `Tiled` at another address."""

    __slots__ = ("address", "shape", "strides")
    padding, round_f32_to_tf32 = Tiled.padding, Tiled.round_f32_to_tf32

    def __init__(self, address: int, layout: _Layout) -> None:
        self.address, self.shape, self.strides = address, layout.shape, layout.stride

    @property
    def base(self) -> "_Moved":
        return self

    def data_ptr(self) -> int:
        return self.address


def _launch(
    binary: Any,
    programs: int,
    constants: list[Any],
    pointers: dict[int, _Place],
    tiles: dict[int, _Place],
) -> Step:
    run = binary.run
    head = [programs, 1, 1, 0, binary.function, binary.packed_metadata, None, None, None]
    template = head + constants
    patches, moves = (
        [(len(head) + i, p.buffer.slot, p.buffer.offset + p.offset, p.layout) for i, p in found]
        for found in (pointers.items(), tiles.items())
    )

    def launch(tensors: list[Any], addresses: list[int], stream: int) -> None:
        values = template.copy()
        values[3] = stream
        for position, slot, offset, _ in patches:
            values[position] = addresses[slot] + offset
        for position, slot, offset, layout in moves:
            values[position] = _Moved(addresses[slot] + offset, layout)
        run(*values)

    return launch
