"""Runs suites in a worker process, and replaces the worker once one has failed in it.

A bad address in a kernel, ours or a peer's, ruins a CUDA context for good.
"""

import gc
import sys
from collections.abc import Collection
from types import TracebackType
from typing import Any

import torch

from lineal.tools.bench import processes, report
from lineal.tools.bench.contest import Bench, Case
from lineal.tools.bench.suites import SUITES
from lineal.tools.bench.timing import cuda_timer, no_timer


class Runner:
    def __init__(self, *, timed: bool) -> None:
        self._timed, self._worker = timed, processes.fresh_process()

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, kind: type | None, error: object, trace: TracebackType | None) -> None:
        self._worker.shutdown(cancel_futures=True)

    def hardware(self) -> dict[str, Any]:
        return self._worker.submit(_hardware).result()

    def measure(self, suite: str) -> list[Case]:
        try:
            self._worker.submit(_tidy).result()
        except Exception as error:
            progress(f"starting a new process, since the last one is unusable: {error}")
            self._replace_worker()
        try:
            cases = self._worker.submit(_measure, suite, self._timed).result()
        except Exception:
            self._replace_worker()
            raise
        if SUITES[suite].profiles:
            self._replace_worker()
        return cases

    def _replace_worker(self) -> None:
        self._worker.shutdown()
        self._worker = processes.fresh_process()


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _hardware() -> dict[str, Any]:
    return report.describe_gpu(torch.device("cuda"))


def on_gpu(timed: bool = True, only: Collection[str] = ()) -> Bench:
    """For a suite or one of its cases in this process, with all contenders or `only` some."""
    timer = cuda_timer if timed else no_timer
    return Bench(torch.device("cuda"), _hardware()["cache_bytes"], timer, progress, only)


def _tidy() -> None:
    """Frees what the last suite held, and raises if it left the device unusable."""
    on_gpu(False).normal(1).item()
    gc.collect()
    gc.freeze()  # What is left is mostly modules, which would slow every later collection.
    torch.cuda.empty_cache()


def _measure(suite: str, timed: bool) -> list[Case]:
    torch.manual_seed(0)
    return SUITES[suite].measure(on_gpu(timed))
