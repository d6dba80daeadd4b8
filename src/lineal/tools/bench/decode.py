"""The suite `decode`: one frozen layer on few tokens, against the memory's limit and the host's."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from lineal.core.recipe import Recipe
from lineal.tools.bench.changes import converted
from lineal.tools.bench.checks import segment_check
from lineal.tools.bench.contest import Bench, Case, Contender
from lineal.tools.bench.memory import held_bytes
from lineal.tools.bench.mlp import MEASURED_FORMATS
from lineal.tools.bench.quantize import COPY, bandwidth, device_copy
from lineal.tools.bench.tables import Table, row_name, side_by_side, time_cell
from lineal.tools.bench.timing import Call, host_timer

LAYERS: Sequence[tuple[int, int]] = ((4096, 4096), (4096, 14336), (14336, 4096))
"""Inputs and outputs. The host's time is taken on the first."""
TOKENS = (1, 16, 64)
PLAIN = "bf16"
RECIPES = tuple(
    Recipe(format, weight_only=weight_only)
    for weight_only in (False, True)
    for format in MEASURED_FORMATS
)
_GRAPH, HOST = ", CUDA graph", ", host"


@torch.no_grad()
def measure(bench: Bench, layers: Sequence[tuple[int, int]] = LAYERS) -> list[Case]:
    host = replace(bench, timer=host_timer) if bench.timed else bench
    cases = [bench.contest(COPY, [device_copy(bench)])]
    for index, (inputs, outputs) in enumerate(layers):
        plain = nn.Linear(inputs, outputs, bias=False, device=bench.device, dtype=torch.bfloat16)
        frozen = {f"lineal {r}": converted(deepcopy(plain), r, frozen=True) for r in RECIPES}
        copies = {
            name: [deepcopy(layer) for _ in range(bench.copies_past_cache(held_bytes(layer)))]
            for name, layer in {PLAIN: plain, **frozen}.items()
        }
        for tokens in TOKENS:
            x, shape = bench.normal(tokens, inputs), f"{tokens}, {outputs}, {inputs}"
            cases.append(bench.contest(shape + _GRAPH, _contenders(copies, x, graph=True)))
            if index == 0:
                cases.append(host.contest(shape + HOST, _contenders(copies, x, graph=False)))
    return cases


def tables(cases: Sequence[Case]) -> list[Table]:
    limit = bandwidth(cases[0]["entries"][COPY])
    graphs = graph_cases(cases)
    names = list(graphs[0]["entries"])

    def streamed(case: Case, name: str) -> str:
        entry = case["entries"][name]
        share = f" ({bandwidth(entry) / limit:.0%})" if entry["status"] == "ok" else ""
        return time_cell(entry) + share

    return [
        Table(
            f"One frozen layer in a CUDA graph: µs (share of a device copy's {limit:.2f} TB/s)",
            ["M, N, K", *(case["name"].removesuffix(_GRAPH) for case in graphs)],
            [[row_name(graphs[0], n), *(streamed(case, n) for case in graphs)] for n in names],
        ),
        host_table(cases),
    ]


def host_table(cases: Sequence[Case]) -> Table:
    hosts = host_cases(cases)
    table = side_by_side("Host time of one eager call: µs (speed against nn.Linear)", hosts, PLAIN)
    return table._replace(header=["M, N, K", *(case["name"].removesuffix(HOST) for case in hosts)])


def graph_cases(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if case["name"].endswith(_GRAPH)]


def host_cases(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if case["name"].endswith(HOST)]


def calls_of(layers: Sequence[nn.Module], x: Tensor, *, graph: bool) -> list[Call]:
    """A graph takes the copies in turn, so that each weight is cold. The host needs only one."""
    return [partial(_forward, layer, x) for layer in (layers if graph else layers[:1])]


def _contenders(copies: dict[str, list[nn.Module]], x: Tensor, *, graph: bool) -> list[Contender]:
    expected = copies[PLAIN][0](x)
    check = segment_check({"the output": expected})
    return [
        Contender(
            name,
            partial(calls_of, layers, x, graph=graph),
            check,
            ours=name != PLAIN,
            graph=graph,
            bytes=held_bytes(layers[0]) + x.nbytes + expected.nbytes,
        )
        for name, layers in copies.items()
    ]


def _forward(layer: nn.Module, x: Tensor) -> list[Tensor]:
    return [layer(x)]
