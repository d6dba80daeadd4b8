"""The suite `async`: the matmul behind signals, on one GPU."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lineal.core.formats import FORMATS
from lineal.ops.tensors import QuantizedTensor, matmul_nt
from lineal.parallel import async_matmul_nt
from lineal.parallel.message import Layout
from lineal.tools.bench import async_model, peers
from lineal.tools.bench.checks import (
    Check,
    bits_check,
    product_check,
    reference_copy,
    unquantized_check,
)
from lineal.tools.bench.contest import Bench, Case, Contender, Entry
from lineal.tools.bench.mlp import MEASURED_FORMATS
from lineal.tools.bench.tables import Table, ratio_cell, speedup, time_cell
from lineal.tools.bench.timing import Call

Multiply = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes a, b and the signals."""

CHUNKS = 8
TORCH, OURS, PLAIN = "_async_input_mm", "lineal async", "lineal plain"
COPY, SERIAL = "copy alone", "copy, then cuBLAS"
_TILE = 256


class Sizes(NamedTuple):
    """The MLP of an 8B Llama. With 8 cards, the gather's matmul is 8192 x 3584 x 4096."""

    tokens: int = 8192
    width: int = 4096
    hidden: int = 14336


SIZES = Sizes()


def measure(bench: Bench, sizes: Sizes = SIZES) -> list[Case]:
    a = bench.normal(sizes.tokens, sizes.width)
    b = bench.normal(2 * sizes.hidden // CHUNKS, sizes.width)
    ready = _ready_bf16(bench, a, b)
    return [
        ready,
        _ready_fp8(bench, a, b),
        _fed(bench, a, len(b) / ready["entries"][OURS]["microseconds"]),
        _bytes(a),
        *async_model.measure(bench, *sizes),
    ]


def tables(cases: Sequence[Case]) -> list[Table]:
    bf16, fp8, fed, sent, *pieces = cases
    sizes = {name: entry["bytes"] for name, entry in sent["entries"].items()}
    return [
        _ready_table(bf16),
        _ready_table(fp8),
        _fed_table(fed),
        Table(
            sent["name"],
            ["format", "MiB", "share of bf16"],
            [[key, f"{n / 2**20:.1f}", f"{n / sizes['bf16']:.3f}"] for key, n in sizes.items()],
        ),
        *async_model.tables(pieces),
    ]


def _ready_bf16(bench: Bench, a: Tensor, b: Tensor) -> Case:
    signals, check = _all_set(bench), unquantized_check(a, b)
    return bench.contest(
        f"bf16 matmul with every chunk ready, {_shape(a, b)}",
        [
            _contender("cuBLAS", lambda: F.linear(a, b), check),
            _contender(TORCH, lambda: _torch_async(a, b, signals), check),
            _contender(OURS, lambda: async_matmul_nt(a, b, signals), check),
        ],
    )


def _ready_fp8(bench: Bench, a: Tensor, b: Tensor) -> Case:
    format, signals = FORMATS["fp8"], _all_set(bench)
    left, right = reference_copy(a, format.activation), reference_copy(b, format.weight)
    x = QuantizedTensor(a.shape, a.dtype, "fp8", "activation", left, None)
    weight = QuantizedTensor(b.shape, b.dtype, "fp8", "weight", right, None)
    check = product_check(left, right)
    return bench.contest(
        f"FP8 matmul with every chunk ready, {_shape(a, b)}",
        [
            _contender(PLAIN, lambda: matmul_nt(x, weight), check),
            Contender("_scaled_mm", lambda: [peers.scaled_mm(left, right)], check),
            _contender(OURS, lambda: async_matmul_nt(x, weight, signals), check),
        ],
    )


def _fed(bench: Bench, source: Tensor, columns_per_microsecond: float) -> Case:
    """The rows come from the host, and N is such that the matmul takes as long as they do."""
    host = source.cpu().pin_memory() if source.is_cuda else source
    a, signals = torch.empty_like(source), _all_set(bench)
    streams: Any = torch.get_device_module(bench.device)
    side = streams.Stream()

    def copy() -> Tensor:
        return a.copy_(host, non_blocking=True)

    def overlapped(multiply: Multiply) -> Tensor:
        signals.view(torch.int32).zero_()
        side.wait_stream(streams.current_stream())
        # The senders go first: nothing may hold up the host once a kernel waits for them.
        with streams.stream(side):
            for index, rows in enumerate(zip(a.chunk(CHUNKS), host.chunk(CHUNKS), strict=True)):
                rows[0].copy_(rows[1], non_blocking=True)
                _announce(signals, index)
        product = multiply(a, b, signals)
        streams.current_stream().wait_stream(side)
        return product

    def contender(name: str, work: Callable[[], Tensor], check: Check) -> Contender:
        def prepare() -> list[Call]:
            a.fill_(torch.nan)  # Whoever reads a chunk too early must not find the right values.
            return [lambda: [work()]]

        return Contender(name, prepare, check, name != TORCH, graph=False)

    copied = bits_check({"the copy": source})
    copy_time = min(bench.timer([lambda: [copy()]], copied, False)() for _ in range(2))
    tiles = max(round(columns_per_microsecond * copy_time / _TILE), 1)
    b = bench.normal(tiles * _TILE, source.shape[1])
    check = unquantized_check(source, b)
    return bench.contest(
        f"bf16 matmul fed by pinned host copies, {_shape(a, b)}",
        [
            contender(COPY, copy, copied),
            contender("cuBLAS", lambda: F.linear(source, b), check),
            contender(SERIAL, lambda: F.linear(copy(), b), check),
            contender(TORCH, lambda: overlapped(_torch_async), check),
            contender(OURS, lambda: overlapped(async_matmul_nt), check),
        ],
    )


def _bytes(a: Tensor) -> Case:
    entries = {}
    for format in ("none", *MEASURED_FORMATS):
        message = Layout(a.shape[1], FORMATS[format].activation, a.dtype).empty(len(a), a.device)
        entries["bf16" if format == "none" else format] = Entry(status="ok", bytes=message.nbytes)
    return {"name": f"Bytes gathered for {len(a)} x {a.shape[1]}", "entries": entries}


def _contender(name: str, work: Callable[[], Tensor], check: Check) -> Contender:
    """Only torch's private op may fail without stopping the run."""
    return Contender(name, lambda: [lambda: [work()]], check, ours=name != TORCH)


def _torch_async(a: Tensor, b: Tensor, signals: Tensor) -> Tensor:
    return torch.ops.symm_mem._async_input_mm(a, b.T, signals, 0)


def _all_set(bench: Bench) -> Tensor:
    return torch.ones(CHUNKS, dtype=torch.int32, device=bench.device).view(torch.uint32)


def _announce(signals: Tensor, index: int) -> None:
    if signals.is_cuda:
        # No kernel could do this for torch's matmul, which holds every multiprocessor.
        torch._C._distributed_c10d._SymmetricMemory.stream_write_value32(signals, index, 1)
    else:
        signals.view(torch.int32)[index] = 1


def _shape(a: Tensor, b: Tensor) -> str:
    return f"M, N, K = {len(a)}, {len(b)}, {a.shape[1]} in {CHUNKS} chunks"


def _ready_table(case: Case) -> Table:
    base = next(iter(case["entries"]))
    rows = [
        [name, time_cell(entry), ratio_cell(speedup(case, name, [base]))]
        for name, entry in case["entries"].items()
    ]
    return Table(case["name"], ["contender", "µs", f"speed vs {base}"], rows)


def _fed_table(case: Case) -> Table:
    entries = case["entries"]
    longer = max(entries[name]["microseconds"] for name in (COPY, "cuBLAS"))
    rows = [
        [
            name,
            time_cell(entry),
            ratio_cell(entry["microseconds"] / longer if entry["status"] == "ok" else None),
        ]
        for name, entry in entries.items()
    ]
    return Table(case["name"], ["contender", "µs", "time over the longer of the first two"], rows)
