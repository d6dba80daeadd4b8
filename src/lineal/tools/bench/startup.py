"""The suite `startup`: the first training step of a process, which compiles the kernels."""

import functools
import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from copy import deepcopy

import torch
from torch import Tensor, nn

from lineal.tools.bench import llama, processes
from lineal.tools.bench.changes import converted
from lineal.tools.bench.contest import Bench, Case, Entry
from lineal.tools.bench.llama import LLAMA, Shape
from lineal.tools.bench.tables import Table

PLAIN, COLD, WARM = "bf16", "lineal fp8, fused, empty cache", "lineal fp8, fused, warm cache"


def measure(bench: Bench, shape: Shape = LLAMA) -> list[Case]:
    title = f"first training step, {shape.sequences} x {shape.length} tokens"
    if not bench.timed:
        return [{"name": title, "entries": {WARM: _first_step(shape, bench.device, True)}}]
    entries = {}
    with tempfile.TemporaryDirectory() as cache, ExitStack() as stack:
        workers = {
            name: stack.enter_context(processes.fresh_process()) for name in (PLAIN, COLD, WARM)
        }
        # The processes do their imports side by side, and then take turns on an idle machine.
        for job in [w.submit(_set_up, shape, bench.device, cache) for w in workers.values()]:
            job.result()
        for name, worker in workers.items():
            bench.progress(name)
            entries[name] = worker.submit(_first_step, shape, bench.device, name != PLAIN).result()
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


def _set_up(shape: Shape, device: torch.device, cache: str) -> None:
    os.environ["TRITON_CACHE_DIR"] = cache
    _original(shape, device)


@functools.cache
def _original(shape: Shape, device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    decoder = llama.build(shape._replace(vocabulary=4), device).model
    decoder.embed_tokens.requires_grad_(False)
    return decoder


def _first_step(shape: Shape, device: torch.device, fused: bool) -> Entry:
    """The check comes last, since bf16's step would warm up attention and cuBLAS."""
    original = _original(shape, device)
    model = deepcopy(original)
    size = (2, shape.sequences, shape.length, shape.width)
    x, dy = torch.randn(size, dtype=torch.bfloat16, device=device)
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    results = _forward_and_backward(converted(model, fused=True) if fused else model, x, dy)
    synchronize()
    elapsed = time.perf_counter() - started
    llama.close_to(_forward_and_backward(original, x, dy))(list(results.values()))
    del model, original, results
    _original.cache_clear()
    torch.cuda.empty_cache()  # The next process needs the room.
    return Entry(status="ok", microseconds=elapsed * 1e6)


def _forward_and_backward(decoder: nn.Module, x: Tensor, dy: Tensor) -> dict[str, Tensor]:
    inputs = {"x": x.detach().requires_grad_(), **llama.trained(decoder)}
    y = decoder(inputs_embeds=inputs["x"]).last_hidden_state
    gradients = zip(inputs, torch.autograd.grad(y, list(inputs.values()), dy), strict=True)
    return {"the output": y.detach(), **{f"the gradient of {name}": g for name, g in gradients}}
