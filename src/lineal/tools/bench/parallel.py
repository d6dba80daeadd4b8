"""The suite `parallel`: both exchanges on all the GPUs of this host, beside torch's fused ops."""

import functools
import importlib
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from lineal.collectives.groups import resolve_group
from lineal.ops.tensors import quantize
from lineal.parallel import all_gather_linear, linear_reduce_scatter
from lineal.tools.bench.async_matmul import SIZES, Sizes
from lineal.tools.bench.checks import SEGMENT, Check, segment_check
from lineal.tools.bench.contest import Bench, Case, Contender
from lineal.tools.bench.processes import on_all_ranks, on_ranks
from lineal.tools.bench.tables import Table, ratio_cell, speedup, time_cell
from lineal.tools.bench.timing import Call, Sampler

SERIAL, FUSED, FUSED_FP8 = "torch, in sequence", "torch, fused", "torch, fused fp8"
REPEATS = 10
"""Calls in a sample. It is fixed, because every rank has to make equally many."""
_TIME_LIMIT = 1200
"""Seconds."""
_NATIVE = torch.ops._c10d_functional


def measure(bench: Bench, sizes: Sizes = SIZES, ranks: int | None = None) -> list[Case]:
    """Starts one process for each visible GPU."""
    ranks = torch.cuda.device_count() if ranks is None else ranks
    if ranks < 2 or dist.is_torchelastic_launched():
        raise ValueError(
            f"the suite parallel needs several GPUs to itself, and sees {ranks}; on a host with "
            "two or more, run `lineal bench parallel` without torchrun, since it starts its own "
            "processes. With one GPU, `lineal bench async` gives a model"
        )
    bench.progress(f"starting {ranks} processes")
    work = functools.partial(measure_on_rank, sizes=sizes)
    return on_ranks(work, ranks, bench.device.type, _TIME_LIMIT)


def tables(cases: Sequence[Case]) -> list[Table]:
    return [
        Table(
            case["name"],
            ["contender", "µs", "vs in sequence", "vs torch's best"],
            [
                [
                    name,
                    time_cell(entry),
                    ratio_cell(speedup(case, name, [SERIAL])),
                    ratio_cell(speedup(case, name, [SERIAL, FUSED, FUSED_FP8])),
                ]
                for name, entry in case["entries"].items()
            ],
        )
        for case in cases
    ]


def measure_on_rank(device: torch.device, sizes: Sizes) -> list[Case]:
    """Every rank of the default group calls this, and gets the same figures."""

    def timer(calls: Sequence[Call], check: Check, graph: bool) -> Sampler:
        return lambda: _slowest_rank(calls[0], device)

    bench, ranks = Bench(device, 0, timer), dist.get_world_size()
    torch.manual_seed(dist.get_rank())
    rows, hidden = sizes.tokens // ranks, max(sizes.hidden // ranks // SEGMENT, 1) * SEGMENT
    return [
        _gather(bench, bench.normal(rows, sizes.width), bench.normal(2 * hidden, sizes.width)),
        _scatter(bench, bench.normal(rows * ranks, hidden), bench.normal(sizes.width, hidden)),
    ]


def _gather(bench: Bench, x: Tensor, weight: Tensor) -> Case:
    group, frozen = _fused_group(), quantize(weight, "fp8", role="weight")

    def serial() -> list[Tensor]:
        whole = _NATIVE.all_gather_into_tensor(x, dist.get_world_size(), group)
        return [F.linear(_NATIVE.wait_tensor(whole), weight)]

    def fused_fp8() -> list[Tensor]:
        a, b = quantize(x, "fp8").rowwise, frozen.rowwise
        return torch.ops.symm_mem.fused_all_gather_scaled_matmul(
            *(a.data, [b.data.T], a.scale, [b.scale.T], 0, group),  # type: ignore[union-attr]
            *([None], [None], [x.dtype], [False]),
        )[1]

    calls: dict[str, Call] = {
        SERIAL: serial,
        FUSED: lambda: torch.ops.symm_mem.fused_all_gather_matmul(x, [weight.T], 0, group)[1],
        FUSED_FP8: fused_fp8,
        "lineal bf16": lambda: all_gather_linear(x, [weight]),
        "lineal fp8": lambda: all_gather_linear(x, [frozen], recipe="fp8"),
    }
    shape = len(x) * dist.get_world_size(), *weight.shape
    return _contest(bench, "All-gather and matmul", shape, calls)


def _scatter(bench: Bench, x: Tensor, weight: Tensor) -> Case:
    group, frozen = _fused_group(), quantize(weight, "fp8", role="weight")

    def serial() -> list[Tensor]:
        y = _NATIVE.reduce_scatter_tensor(F.linear(x, weight), "sum", dist.get_world_size(), group)
        return [_NATIVE.wait_tensor(y)]

    def fused() -> list[Tensor]:
        return [torch.ops.symm_mem.fused_matmul_reduce_scatter(x, weight.T, "sum", 0, group)]

    def fused_fp8() -> list[Tensor]:
        a, b = quantize(x, "fp8").rowwise, frozen.rowwise
        return [
            torch.ops.symm_mem.fused_scaled_matmul_reduce_scatter(
                *(a.data, b.data.T, a.scale, b.scale.T, "sum", 0, 0, group),  # type: ignore[union-attr]
                [len(x), len(weight)],
                out_dtype=x.dtype,
            )
        ]

    calls: dict[str, Call] = {
        SERIAL: serial,
        FUSED: fused,
        FUSED_FP8: fused_fp8,
        "lineal bf16": lambda: [linear_reduce_scatter(x, weight)],
        "lineal fp8": lambda: [linear_reduce_scatter(x, frozen, recipe="fp8")],
    }
    return _contest(bench, "Matmul and reduce-scatter", (len(x), *weight.shape), calls)


def _fused_group() -> str:
    """The default group's name. The import registers the ops that take it."""
    importlib.import_module("torch.distributed._symmetric_memory")
    return resolve_group().group_name


def _contest(bench: Bench, title: str, shape: tuple[int, ...], calls: dict[str, Call]) -> Case:
    check = on_all_ranks(segment_check({"the output": calls[SERIAL]()[0]}))
    contenders = [
        Contender(name, lambda call=call: [call], check, name.startswith("lineal"))  # type: ignore[misc]
        for name, call in calls.items()
    ]
    sizes = ", ".join(map(str, shape))
    return bench.contest(f"{title} on {dist.get_world_size()} ranks, M, N, K = {sizes}", contenders)


def _slowest_rank(call: Call, device: torch.device) -> float:
    """Microseconds a call, by the host's clock, so that launches count."""
    synchronize = torch.get_device_module(device).synchronize
    elapsed = torch.zeros(1, device=device)
    dist.all_reduce(elapsed)
    synchronize()
    start = time.perf_counter()
    for _ in range(REPEATS):
        call()
    synchronize()
    dist.all_reduce(elapsed.fill_(time.perf_counter() - start), dist.ReduceOp.MAX)
    return elapsed.item() * 1e6 / REPEATS
