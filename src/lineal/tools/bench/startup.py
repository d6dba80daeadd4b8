"""The suite `startup`: the first training step of a process, which compiles the kernels."""

import functools
import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from copy import deepcopy

import torch
from torch import nn

from lineal.tools.bench import llama, processes
from lineal.tools.bench.changes import converted
from lineal.tools.bench.contest import Bench, Case, Entry
from lineal.tools.bench.llama import SIZES, Sizes
from lineal.tools.bench.tables import Table

PLAIN, COLD, WARM = "bf16", "lineal fp8, fused, empty cache", "lineal fp8, fused, warm cache"


def measure(bench: Bench, sizes: Sizes = SIZES) -> list[Case]:
    title = f"first training step, {sizes}"
    if not bench.timed:
        return [{"name": title, "entries": {WARM: _first_step(sizes, bench.device, True)}}]
    entries = {}
    with tempfile.TemporaryDirectory() as cache, ExitStack() as stack:
        workers = {
            name: stack.enter_context(processes.fresh_process()) for name in (PLAIN, COLD, WARM)
        }
        # The processes do their imports side by side, and then take turns on an idle machine.
        for job in [w.submit(_set_up, sizes, bench.device, cache) for w in workers.values()]:
            job.result()
        for name, worker in workers.items():
            bench.progress(name)
            entries[name] = worker.submit(_first_step, sizes, bench.device, name != PLAIN).result()
            if name == COLD and bench.device.type == "cuda" and not os.listdir(cache):
                raise RuntimeError(
                    "Triton wrote nothing to its empty cache, so it may have used another; "
                    "unset TRITON_CACHE_MANAGER and TRITON_INTERPRET"
                )
    return [{"name": title, "entries": entries}]


def tables(cases: Sequence[Case]) -> list[Table]:
    return [
        Table(
            f"Llama in a new process: {case['name']}, with convert and fuse",
            ["layers", "seconds"],
            [[name, f"{e['microseconds'] / 1e6:.2f}"] for name, e in case["entries"].items()],
        )
        for case in cases
    ]


def _set_up(sizes: Sizes, device: torch.device, cache: str) -> None:
    os.environ["TRITON_CACHE_DIR"] = cache
    _original(sizes, device)


@functools.cache
def _original(sizes: Sizes, device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    return llama.build(sizes, device)


def _first_step(sizes: Sizes, device: torch.device, fused: bool) -> Entry:
    """The check comes last, since bf16's step would warm up attention and cuBLAS."""
    original = _original(sizes, device)
    model = deepcopy(original)
    shape = (2, sizes.sequences, sizes.length, sizes.width)
    x, dy = torch.randn(shape, dtype=torch.bfloat16, device=device)
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    results = llama.training_step(converted(model, fused=True) if fused else model, x, dy)
    synchronize()
    elapsed = time.perf_counter() - started
    llama.training_check(original, x, dy)(results)
    del model, original, results
    _original.cache_clear()
    torch.cuda.empty_cache()  # The next process needs the room.
    return Entry(status="ok", microseconds=elapsed * 1e6)
