"""The suite `batches`: one frozen layer on a server's token counts, beside Humming."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor, nn

from lineal.core.recipe import Recipe
from lineal.tools.bench import peers
from lineal.tools.bench.changes import converted, unchanged
from lineal.tools.bench.checks import segment_check
from lineal.tools.bench.contest import CONTROL, Bench, Case, Contender
from lineal.tools.bench.decode import HOST, PLAIN, calls_of, host_table
from lineal.tools.bench.memory import held_bytes
from lineal.tools.bench.tables import Table, ratio_cell, row_name, speedup
from lineal.tools.bench.timing import Call, host_timer

LAYERS: Sequence[tuple[int, int]] = (
    *((4096, 4096), (4096, 14336), (14336, 4096)),
    *((3584, 4608), (5120, 13824), (13824, 5120)),
)
"""Inputs and outputs, from Llama 3 8B and Qwen2.5 7B and 14B. The host is timed on the first."""
FEW_TOKENS, TOKENS = (1, 16), (24, 48, 96, 160, 256, 400, 900)
_RECIPES = (
    *map(Recipe, ("fp8", "int8", "fp8-block", "mxfp8", "mxfp4", "nvfp4")),
    *(Recipe(format, weight_only=True) for format in ("fp8", "mxfp4")),
)
_OURS: dict[str, Callable[[nn.Linear], nn.Module]] = {
    f"lineal {recipe}": partial(converted, recipe=recipe, frozen=True) for recipe in _RECIPES
}
_HUMMING = {
    f"Humming {recipe}": partial(peers.humming_linear, recipe=recipe)
    for recipe in _RECIPES
    if recipe.format in peers.HUMMING_WEIGHTS
}


@torch.no_grad()
def measure(
    bench: Bench,
    layers: Sequence[tuple[int, int]] = LAYERS,
    tokens: Sequence[int] = (*FEW_TOKENS, *TOKENS),
) -> list[Case]:
    host, cases = replace(bench, timer=host_timer) if bench.timed else bench, []
    for index, (inputs, outputs) in enumerate(layers):
        plain = nn.Linear(inputs, outputs, bias=False, device=bench.device, dtype=torch.bfloat16)
        changes: dict[str, Callable[[nn.Linear], nn.Module]] = {
            PLAIN: unchanged,
            **_OURS,
            **_HUMMING,
        }
        sides = {name: cache(partial(_copies, bench, plain, changes[name])) for name in changes}
        for count in tokens:
            x, shape = bench.normal(count, inputs), f"{count}, {outputs}, {inputs}"
            cases.append(bench.contest(shape, _contenders(sides, x, plain(x), graph=True), 5))
            if index == 0:
                contenders = _contenders(sides, x, plain(x), graph=False)
                cases.append(host.contest(shape + HOST, contenders, 5))
    return cases


def tables(cases: Sequence[Case]) -> list[Table]:
    graphs = [case for case in cases if not case["name"].endswith(HOST)]
    counts = sorted({_tokens(case) for case in graphs})

    def summary(name: str, wanted: Sequence[int], reduce: Callable[[list[float]], float]) -> str:
        ratios = [speedup(case, name, [PLAIN]) for case in graphs if _tokens(case) in wanted]
        known = [ratio for ratio in ratios if ratio is not None]
        return ratio_cell(reduce(known) if known and known == ratios else None)

    mean, span = statistics.geometric_mean, f"{TOKENS[0]} to {TOKENS[-1]}"
    rows = [
        [
            row_name(graphs[0], name),
            *(summary(name, [count], mean) for count in counts),
            *(summary(name, TOKENS, reduce) for reduce in (mean, min)),
        ]
        for name in (*_OURS, *_HUMMING, CONTROL)
    ]
    title = "One frozen layer in a CUDA graph: speed against bf16, geometric mean over the layers"
    return [
        Table(title, ["tokens", *map(str, counts), span, f"worst from {span}"], rows),
        host_table(cases),
    ]


def _tokens(case: Case) -> int:
    return int(case["name"].partition(",")[0])


def _copies(
    bench: Bench, plain: nn.Linear, change: Callable[[nn.Linear], nn.Module]
) -> list[nn.Module]:
    first = change(deepcopy(plain))
    count = bench.copies_past_cache(held_bytes(first))
    return [first, *(change(deepcopy(plain)) for _ in range(count - 1))]


def _contenders(
    sides: Mapping[str, Callable[[], list[nn.Module]]], x: Tensor, expected: Tensor, *, graph: bool
) -> list[Contender]:
    def calls(layers: Callable[[], list[nn.Module]]) -> list[Call]:
        return calls_of(layers(), x, graph=graph)

    check = segment_check({"the output": expected})
    return [
        Contender(name, partial(calls, layers), check, name in _OURS, graph)
        for name, layers in sides.items()
    ]
