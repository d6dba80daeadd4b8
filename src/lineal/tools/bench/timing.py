"""Timing on a CUDA device, eagerly or by replaying a graph."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._C._autograd import DeviceType

from lineal.tools.bench.checks import Check, as_bits

Call = Callable[[], Sequence[Tensor]]
Sampler = Callable[[], float]
"""Takes one sample: microseconds a call."""
Timer = Callable[[Sequence[Call], Check, bool], Sampler]
"""Makes the sampler for warmed-up calls, one for each copy of the inputs; True asks for a graph."""

GRAPH_SAMPLE_US = 2_500
EAGER_SAMPLE_US = 15_000
"""Longer than a graph's sample, because the host's pace varies more than the device's."""
LONG_CALL_US = 25_000
"""Beside a call this long, the delay of its first launch is under the noise."""
HOST_CALLS = 100
"""Few enough that the queue of launches never fills, which would make the host wait."""

_failed_graphs: list[torch.cuda.CUDAGraph] = []
"""The allocator of pinned memory keeps a pointer to a graph whose capture broke."""


def cuda_timer(calls: Sequence[Call], check: Check, graph: bool) -> Sampler:
    one_pass = functools.partial(_one_pass, calls)
    estimate = _elapsed_us(one_pass, 1)
    passes = math.ceil((GRAPH_SAMPLE_US if graph else EAGER_SAMPLE_US) / estimate)
    if not graph:
        lead_in = estimate < LONG_CALL_US
        return lambda: _elapsed_us(one_pass, passes, lead_in) / (passes * len(calls))
    captured = _checked_graph(calls, check, passes)
    # The graph does not own its inputs: naming `calls` here keeps them alive.
    return lambda: _elapsed_us(captured.replay, 1) / (passes * len(calls))


def host_timer(calls: Sequence[Call], check: Check, graph: bool) -> Sampler:
    """The time until an eager call returns, without waiting for the device."""
    call, device = calls[0], calls[0]()[0].device

    def sample() -> float:
        torch.get_device_module(device).synchronize()
        call()
        start = time.perf_counter()
        for _ in range(HOST_CALLS):
            call()
        return (time.perf_counter() - start) * 1e6 / HOST_CALLS

    return sample


def working_timer(calls: Sequence[Call], check: Check, graph: bool) -> Sampler:
    """The time of an eager call's kernels and copies, without the gaps between them."""

    def sample() -> float:
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            _one_pass(calls)
            torch.cuda.synchronize()
        # The raw events, because `profile.events()` takes longer to build than a step to run.
        nanoseconds: int = sum(
            event.duration_ns()
            for event in profile.profiler.kineto_results.events()
            if event.device_type() == DeviceType.CUDA and not event.is_user_annotation()
        )
        if not nanoseconds:
            raise RuntimeError("the profiler saw no kernel on the GPU")
        return nanoseconds / 1e3 / len(calls)

    sample()  # A profiler that does not work fails here, where a contest records it.
    return sample


def no_timer(calls: Sequence[Call], check: Check, graph: bool) -> Sampler:
    """Makes the checks of `cuda_timer`. Its samples are placeholders, never to be shown."""
    if graph:
        _checked_graph(calls[:1], check, 1)
    return lambda: 1.0


def _one_pass(calls: Sequence[Call]) -> list[Sequence[Tensor]]:
    # Holding every result until the pass ends rotates the outputs through memory too.
    return [call() for call in calls]


def _elapsed_us(work: Callable[[], object], repeats: int, lead_in: bool = True) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    if lead_in:
        work()  # The clock starts behind queued work, so it misses the first launch's delay.
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def _checked_graph(calls: Sequence[Call], check: Check, passes: int) -> torch.cuda.CUDAGraph:
    def work() -> Sequence[Tensor]:
        for _ in range(passes - 1):
            _one_pass(calls)
        return _one_pass(calls)[-1]

    # Dead graphs keep their memory until the cache is emptied, which a capture cannot do.
    free, total = torch.cuda.mem_get_info()
    if free < total / 2:
        torch.cuda.empty_cache()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
        calls[0]()  # What a library sets up for each stream stays out of the graph.
        torch.cuda.synchronize()
        graph, results = _capture(work)
    # A launch that escaped the capture would take no time, so the replay must prove its work.
    for tensor in results:
        as_bits(tensor).zero_()
    graph.replay()
    check(results)
    return graph


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _capture(work: Call) -> tuple[torch.cuda.CUDAGraph, Sequence[Tensor]]:
    """`torch.cuda.graph` empties the cache each time, and does not clean up after a failure."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    graph.capture_begin(pool=pool)
    try:
        results = work()
        graph.capture_end()
    except Exception:
        _failed_graphs.append(graph)
        # Either may be done already, and ending a broken capture raises though it does end it.
        with contextlib.suppress(RuntimeError):
            graph.capture_end()
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        _release_generator()
        raise
    return graph, results


def _release_generator() -> None:
    """Random numbers fail after a broken capture, until another one ends well."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    torch.zeros(1, device="cuda")
    graph.capture_end()
