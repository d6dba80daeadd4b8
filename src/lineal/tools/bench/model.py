"""The suite `model`: a Llama in bf16, converted, and converted and fused, with no compiler."""

import gc
from collections.abc import Sequence
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor, nn

from lineal.tools.bench import llama
from lineal.tools.bench.changes import Change, converted, unchanged
from lineal.tools.bench.contest import Bench, Case, Contender
from lineal.tools.bench.llama import SIZES, Sizes
from lineal.tools.bench.tables import Table, side_by_side
from lineal.tools.bench.timing import Call

PLAIN, CONVERTED, FUSED = "bf16", "lineal fp8", "lineal fp8, fused"


def measure(bench: Bench, sizes: Sizes = SIZES) -> list[Case]:
    model = llama.build(sizes, bench.device)
    x, dy = (bench.normal(sizes.sequences, sizes.length, sizes.width) for _ in range(2))
    cases = [_training(bench, f"training step, {sizes}", model, x, dy)]
    models = {name: change(deepcopy(model)).eval() for name, change in _changes(True).items()}
    prefills = {name: partial(llama.prefill, m, x, cache=True) for name, m in models.items()}
    cases.append(bench.contest(f"prefill, {sizes}", _contenders(prefills, False), llama.ROUNDS))
    for batch in sizes.batches:
        token = bench.normal(batch, 1, sizes.width)
        cache = llama.filled_cache(bench, model, sizes, batch)
        steps = {name: partial(llama.decode_step, m, token, cache) for name, m in models.items()}
        cases.append(bench.contest(f"decoding, batch {batch}", _contenders(steps, True)))
    return cases


def tables(cases: Sequence[Case]) -> list[Table]:
    peaks = {name: e["bytes"] for name, e in cases[0]["entries"].items() if "bytes" in e}
    memory = Table(
        "Llama: peak memory of a training step, with weights and gradients",
        ["layers", "GiB", "share of bf16"],
        [[name, f"{n / 2**30:.2f}", f"{n / peaks[PLAIN]:.3f}"] for name, n in peaks.items()],
    )
    return [side_by_side("Llama: ms (speed against bf16)", cases, PLAIN, 1000), memory]


def _changes(frozen: bool) -> dict[str, Change]:
    return {
        PLAIN: unchanged,
        CONVERTED: partial(converted, frozen=frozen),
        FUSED: partial(converted, fused=True, frozen=frozen),
    }


def _training(bench: Bench, title: str, model: nn.Module, x: Tensor, dy: Tensor) -> Case:
    check, peaks = llama.training_check(model, x, dy), {}

    def prepare(name: str, change: Change) -> list[Call]:
        # Garbage that is freed during the step would lower its peak, and finalizers make more.
        while gc.collect():
            pass
        before = torch.cuda.memory_allocated() if x.is_cuda else 0
        step = partial(llama.training_step, change(deepcopy(model)), x, dy)
        if x.is_cuda:
            torch.cuda.reset_peak_memory_stats()
            step()
            peaks[name] = torch.cuda.max_memory_allocated() - before
        return [step]

    contenders = [
        Contender(name, partial(prepare, name, change), check, ours=True, graph=False)
        for name, change in _changes(False).items()
    ]
    case = bench.contest(title, contenders, llama.ROUNDS)
    for name, peak in peaks.items():
        case["entries"][name]["bytes"] = peak
    return case


def _contenders(calls: dict[str, partial[list[Tensor]]], graph: bool) -> list[Contender]:
    """Without bf16 there is nothing to show, so its failure stops the suite as ours does."""
    check = llama.close_to({"the output": calls[PLAIN]()[0]})
    return [
        Contender(name, partial(list, [call]), check, ours=True, graph=graph)
        for name, call in calls.items()
    ]
