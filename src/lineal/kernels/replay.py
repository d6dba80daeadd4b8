"""Prepare once, replay after: a call that was seen before skips its checks and its planning.

Only the work is remembered, never a value. The key holds all that the work can depend on.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from lineal.kernels import gpu
from lineal.kernels.tape import Recorder, Tape, Tensors, thread

Static = TypeVar("Static", bound=Hashable)

MOST_TAPES = 4096
"""A tape takes a few KiB, and a model has about twenty for each token count."""
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_tapes: dict[tuple[Any, ...], Tape | bool] = {}
"""True for a call that was seen once, and False for one that leaves no tape."""


def is_watched() -> bool:
    """Whether a compiler, a tracer or a mode must be told of each operator."""
    return bool(
        torch.compiler.is_compiling()
        or (torch._C._len_torch_dispatch_stack() and thread.recorder is None)
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def is_direct(*tensors: Tensor | None) -> bool:
    """Whether these are real tensors, with no watcher or subclass to be told of a call."""
    if is_watched():
        return False
    # A lazy negation is not in memory, and torch carries it out before an operator.
    return all(
        x is None or (type(x) in _PLAIN_TYPES and not x.is_meta and not x.is_neg()) for x in tensors
    )


def is_recording() -> bool:
    """Whether the work at hand will be replayed, in eager mode, where each launch costs time."""
    return thread.recorder is not None


def run(function: Callable[[Static, Any], Tensors], static: Static, tensors: list[Any]) -> Tensors:
    """`function(static, tensors)`, whose work must depend on no value of a tensor.

    The second call of a kind records it. So a kind that never comes again costs nothing, and the
    first call loads the kernels that a CUDA graph will use.
    """
    device = None if is_watched() else _eager_device(tensors[0])
    if device is None:
        return function(static, tensors)
    if device != _current_device():
        with torch.cuda.device(device):
            return run(function, static, tensors)
    traits: list[Any] = [function, static, gpu.forced_family]
    addresses = []
    for x in tensors:
        if x is None:
            addresses.append(0)
            traits.append(None)
        elif type(x) in _PLAIN_TYPES and not x.is_neg():
            address = x.data_ptr()
            addresses.append(address)
            traits += (x.shape, x.stride(), x.dtype, x.get_device(), address & 15)
        else:
            return function(static, tensors)
    key = tuple(traits)
    tape = _tapes.get(key)
    if type(tape) is not Tape:
        return _prepare(key, function, static, tensors)
    steps, spare, results = tape
    buffers, stream = tensors + spare, gpu.stream_of(device)
    addresses += spare
    for step in steps:
        step(buffers, addresses, stream)
    return [buffers[slot] for slot in results]


def forget() -> None:
    _tapes.clear()


def _prepare(
    key: tuple[Any, ...], function: Callable[[Any, Any], Tensors], static: Any, tensors: list[Any]
) -> Tensors:
    seen = _tapes.get(key)
    if seen and not is_recording() and (recorder := Recorder(tensors)).can_tell_inputs_apart():
        results, tape = recorder.record(lambda: function(static, tensors))
        _tapes[key] = tape or False
        return results
    results = function(static, tensors)
    if len(_tapes) >= MOST_TAPES:
        forget()
    _tapes.setdefault(key, True)
    return results


def _eager_device(x: Tensor) -> int | None:
    """A CUDA graph spends no host time, so a capture takes the work that is best for the GPU."""
    if not x.is_cuda or torch._C._cuda_isCurrentStreamCapturing():
        return None
    device = x.get_device()
    return device


def _current_device() -> int:
    return torch._C._cuda_getDevice()
