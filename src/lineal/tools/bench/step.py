"""The suite `step`: eager training at everyday sizes, where the host's time counts too."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

import lineal
from lineal.tools.bench import llama, sparse, training
from lineal.tools.bench.changes import unchanged
from lineal.tools.bench.checks import Check
from lineal.tools.bench.contest import Bench, Case, Contender
from lineal.tools.bench.llama import FUSED, PLAIN, Shape
from lineal.tools.bench.tables import (
    Table,
    control_ratio,
    peak_memory,
    ratio_cell,
    side_by_side,
    time_cell,
)
from lineal.tools.bench.timing import Call, Sampler, working_timer

LAYER, WALL, WORKING = "layer", "wall time", "working time"
TORCH_LAYER, OUR_LAYER = "nn.Linear", "lineal.Linear"
SPARSE = sparse.ours("bf16", sparse.LARGE_BLOCK)
STEPS_A_SAMPLE = 3
"""More than for large steps, since here the host may set the pace."""
PROFILED_ROUNDS = 3


class Sizes(NamedTuple):
    stacked_layers: int = 16
    features: int = 1024
    tokens: int = 256
    models: Sequence[Shape] = (llama.QWEN2, llama.LLAMA._replace(sequences=1), llama.QWEN3)
    sparse_layer: sparse.Sizes = sparse.Sizes(sparsities=(0.75, 0.9))


SIZES = Sizes()


class StepCase(Case):
    work: str


def measure(bench: Bench, sizes: Sizes = SIZES) -> list[Case]:
    # The models come last: once the profiler has run, every launch may cost the host more.
    return [
        _small_layer(bench, sizes),
        *sparse.measure_eager_training(bench, sizes.sparse_layer),
        *whole_steps(bench, sizes.models),
    ]


def cases_of(cases: Sequence[Case], work: str) -> list[StepCase]:
    return [case for case in cast(Sequence[StepCase], cases) if case["work"] == work]


def tables(cases: Sequence[Case]) -> list[Table]:
    layer = f"A small layer's forward and backward: µs a layer (speed against {TORCH_LAYER})"
    small, pruned = cases_of(cases, LAYER), sparse.cases_of(cases, sparse.TRAINING)
    return [
        *([side_by_side(layer, small, TORCH_LAYER)] if small else []),
        *step_tables(cases),
        *([_sparse_table(pruned)] if pruned else []),
    ]


def step_tables(cases: Sequence[Case]) -> list[Table]:
    times = [
        side_by_side(f"A whole training step, {label}: ms (speed against bf16)", timed, PLAIN, 1000)
        for work, label in ((WALL, "wall time"), (WORKING, "the GPU's working time"))
        if (timed := cases_of(cases, work))
    ]
    return [*times, *peak_memory(cases)]


def _small_layer(bench: Bench, sizes: Sizes) -> StepCase:
    count, width = sizes.stacked_layers, sizes.features
    x, dy = bench.normal(sizes.tokens, width).requires_grad_(), bench.normal(sizes.tokens, width)
    plain, ours = (
        nn.Sequential(*(kind(width, width, False, x.device, x.dtype) for _ in range(count)))
        for kind in (nn.Linear, lineal.Linear)
    )
    ours.load_state_dict(plain.state_dict())

    def step(stack: nn.Module, inputs: Sequence[Tensor]) -> list[Tensor]:
        y = stack(x)
        return [y.detach(), *torch.autograd.grad(y, inputs, dy)]

    def timer_of_one_layer(calls: Sequence[Call], check: Check, graph: bool) -> Sampler:
        sample = bench.timer(calls, check, graph)
        return lambda: sample() / count

    steps = {
        name: partial(step, stack, [x, *stack.parameters()])
        for name, stack in ((TORCH_LAYER, plain), (OUR_LAYER, ours))
    }
    gradients = [f"the gradient of {name}" for name in ("x", *plain.state_dict())]
    check = llama.close_to(dict(zip(["the output", *gradients], steps[TORCH_LAYER](), strict=True)))
    contenders = [
        Contender(name, partial(list, [call]), check, ours=True, graph=False)
        for name, call in steps.items()
    ]
    title = f"{width} x {width}, {sizes.tokens} tokens"
    return _case(LAYER, replace(bench, timer=timer_of_one_layer).contest(title, contenders))


def whole_steps(bench: Bench, shapes: Sequence[Shape]) -> list[StepCase]:
    try:
        llama.import_transformers()
    except ModuleNotFoundError as error:
        missing: Case = {
            "name": "",
            "entries": {PLAIN: {"status": "missing", "reason": str(error)}},
        }
        return [_case("", missing)]
    cases, profiled = [], {}
    for shape in shapes:
        case, steps = training.contest(
            bench,
            str(shape),
            llama.build(shape, bench.device),
            llama.random_tokens(shape, bench.device),
            {PLAIN: unchanged, FUSED: training.fused},
            in_a_row=STEPS_A_SAMPLE,
        )
        cases.append(_case(WALL, case))
        # These are not `ours`, so that a GPU that cannot be profiled still gives its wall times.
        profiled[str(shape)] = [
            Contender(name, partial(list, [step]), _checked_already, graph=False)
            for name, step in steps.items()
        ]
    if bench.timed and bench.device.type == "cuda":
        bench = replace(bench, timer=working_timer)
    for title, contenders in profiled.items():
        cases.append(_case(WORKING, bench.contest(title, contenders, PROFILED_ROUNDS)))
    return cases


def _checked_already(results: Sequence[Tensor]) -> None:
    """The same steps passed their checks when their wall time was taken."""


def _case(work: str, case: Case) -> StepCase:
    return StepCase(name=case["name"], entries=case["entries"], work=work)


def _sparse_table(cases: Sequence[sparse.SparseCase]) -> Table:
    return Table(
        sparse.title_with_shape("A sparse layer's forward and backward (µs)", cases),
        ["zero blocks", sparse.DENSE, SPARSE, "vs dense", "control"],
        [
            [
                f"{case['sparsity']:.0%}",
                *(time_cell(case["entries"][name]) for name in (sparse.DENSE, SPARSE)),
                sparse.speed_cell(case, SPARSE, sparse.DENSE),
                ratio_cell(control_ratio(case)),
            ]
            for case in cases
        ],
    )
