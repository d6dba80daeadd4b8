"""Watch a function run, and make its tape.

Tensors are known by where they lie: in one of the function's inputs, or in memory that it was
seen to allocate. A function that touches anything else, or reads a value, leaves no tape.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lineal.kernels.driver import Launch, Tile
from lineal.kernels.tape import Buffer, Event, Layout, Place, Tape, Tensors, operation, tape_of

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


class Recorder(TorchDispatchMode):
    """Sees torch's operators as a dispatch mode, and hears of launches from `Kernel`."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._inputs, self._device, self._is_whole = len(inputs), inputs[0].device, True
        self._buffers: list[Buffer] = []
        self._events: list[Event] = []
        for tensor in inputs:
            self._new_buffer(tensor, None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first recording imports the compiler, which takes seconds."""
        return False

    def can_tell_inputs_apart(self) -> bool:
        spans = sorted((b.start, b.start + b.layout.span) for b in self._buffers)
        ends = [0, *(end for _, end in spans)]
        return all(before <= start < end for before, (start, end) in zip(ends, spans, strict=False))

    def record(self, function: Callable[[], Tensors]) -> tuple[Tensors, Tape | None]:
        thread.recorder = self
        # `with` would also set flags that all threads share.
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            results = function()
        finally:
            torch._C._pop_torch_dispatch_stack(None)
            thread.recorder = None
        places = [None if x is None else self._place(x, is_tensor=True) for x in results]
        own = self._buffers[self._inputs :]
        return results, tape_of(self._inputs, own, self._events, places) if self._is_whole else None

    def note_launch(
        self, binary: Any, programs: int, arguments: Sequence[Any], tiled: Sequence[bool]
    ) -> None:
        """`tiled` says which of the tensors go to the copy engine."""
        noted = [self._place(x) if isinstance(x, Tensor) else x for x in arguments]

        def placed(x: Any, is_tiled: bool) -> Any:
            if is_tiled:
                return Tile(x.address, x.buffer.start + x.offset, *x.layout)
            return x.address if isinstance(x, Place) else x

        self._events.append(lambda: Launch(binary, programs, list(map(placed, noted, tiled))))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _ALLOCATIONS:
            self._events.append(self._new_buffer(result, _ALLOCATIONS[func]))
            return result
        made = tree_leaves(result)
        given = {x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if _is_real(x)}
        # A number that comes from a tensor may steer what follows.
        self._is_whole &= not given or all(x is None or isinstance(x, Tensor) for x in made)
        fresh = [_is_real(x) and x.untyped_storage().data_ptr() not in given for x in made]
        if any(fresh) or func._schema.is_mutable:
            call = tree_map_only(Tensor, lambda x: self._place(x, is_tensor=True), (args, kwargs))
            slots = [
                self._new_buffer(x, None).slot if is_new else None
                for x, is_new in zip(made, fresh, strict=True)
            ]
            self._events.append(lambda: operation(func, call[0], call[1] or {}, slots))
        return result

    def _new_buffer(self, tensor: Tensor, zeroed: bool | None) -> Buffer:
        self._is_whole &= tensor.device == self._device
        slot, now = len(self._buffers), len(self._events)
        self._buffers.append(Buffer(slot, tensor.data_ptr(), _layout_of(tensor), now, now, zeroed))
        return self._buffers[-1]

    def _place(self, tensor: Tensor, is_tensor: bool = False) -> Place:
        address = tensor.data_ptr()
        # The newest first, since it may have the memory of one that was freed.
        for buffer in reversed(self._buffers):
            if buffer.start <= address < buffer.start + buffer.layout.span:
                buffer.last_use = len(self._events)
                buffer.is_tensor |= is_tensor
                return Place(buffer, address - buffer.start, _layout_of(tensor))
        self._is_whole = False
        return Place(self._buffers[0], 0, _layout_of(tensor))


def _layout_of(tensor: Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _is_real(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() > 0
