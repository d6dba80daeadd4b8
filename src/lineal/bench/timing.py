"""Timing on a CUDA device, eagerly or by replaying a graph."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lineal.bench.checks import Check, as_bits

Call = Callable[[], Sequence[Tensor]]
Sampler = Callable[[], float]
"""Takes one sample: microseconds a call."""
Timer = Callable[[Sequence[Call], Check, bool], Sampler]
"""Makes the sampler for warmed-up calls, one for each copy of the inputs; True asks for a graph."""

GRAPH_SAMPLE_US = 2_500
EAGER_SAMPLE_US = 15_000
"""Longer than a graph's sample, because the host's pace varies more than the device's."""


def cuda_timer(calls: Sequence[Call], check: Check, graph: bool) -> Sampler:
    def one_pass() -> list[Sequence[Tensor]]:
        # Holding every result until the pass ends rotates the outputs through memory too.
        return [call() for call in calls]

    target = GRAPH_SAMPLE_US if graph else EAGER_SAMPLE_US
    passes = math.ceil(target / _elapsed_us(one_pass, 1))
    if not graph:
        return lambda: _elapsed_us(one_pass, passes) / (passes * len(calls))

    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        for _ in range(passes):
            results = one_pass()
    # A launch that escaped the capture would take no time, so the replay must prove its work.
    for tensor in results[-1]:
        as_bits(tensor).zero_()
    captured.replay()
    check(results[-1])
    # The graph does not own its inputs: naming `calls` here keeps them alive.
    return lambda: _elapsed_us(captured.replay, 1) / (passes * len(calls))


def _elapsed_us(work: Callable[[], object], repeats: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work()  # The clock starts behind queued work, so it does not count the first launch's delay.
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3
