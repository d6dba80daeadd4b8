"""Prepare once, replay after: a call that was seen before skips its checks and its planning.

Only the work is remembered, never a value. The key holds all that the work can depend on.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from lineal.kernels import driver, gpu
from lineal.kernels.recorder import Recorder, thread
from lineal.kernels.tape import Tape, Tensors

Static = TypeVar("Static", bound=Hashable)

MOST_TAPES = 4096
"""A tape takes a few KiB, and a model has about twenty for each token count."""
_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None)))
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
    kinds = () if device is None else tuple(map(type, tensors))
    if device is None or not _PLAIN_TYPES.issuperset(kinds):
        return function(static, tensors)
    if device != _current_device():
        with torch.cuda.device(device):
            return run(function, static, tensors)
    traits: list[Any] = [function, static, kinds, gpu.forced_family]
    buffers, addresses = [], []
    for x in tensors:
        if x is not None:
            address = x.data_ptr()
            buffers.append(x)
            addresses.append(address)
            traits += (x.shape, x.stride(), x.dtype, x.get_device(), x.is_neg(), address & 15)
    key = tuple(traits)
    tape = _tapes.get(key)
    if type(tape) is not Tape:
        return _prepare(key, lambda: function(static, tensors), buffers)
    steps, spare, results = tape
    stream = gpu.stream_of(device)
    buffers += spare
    addresses += spare
    for step in steps:
        step(buffers, addresses, stream)
    return results(buffers)


def forget() -> None:
    _tapes.clear()
    driver.forget()


def _prepare(key: tuple[Any, ...], work: Callable[[], Tensors], inputs: list[Tensor]) -> Tensors:
    if _tapes.get(key) and not is_recording() and is_direct(*inputs):
        recorder = Recorder(inputs)
        if recorder.can_tell_inputs_apart():
            results, tape = recorder.record(work)
            _tapes[key] = tape or False
            return results
    results = work()
    if len(_tapes) >= MOST_TAPES:
        forget()
    _tapes.setdefault(key, True)
    return results


def _eager_device(x: Tensor) -> int | None:
    """A CUDA graph spends no host time, so a capture takes the work that is best for the GPU."""
    if not x.is_cuda or torch._C._cuda_isCurrentStreamCapturing():
        return None
    return x.get_device()


_current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", int)
