"""A model of several cards, from one card's measured work and the data sheet's rate of NVLink.

An exchange has a matmul in n chunks, a transfer of n - 1 of them, and some serial work before or
after. The transfer hides behind the matmul, but for one chunk's matmul that has to follow it (a
gather) or to precede it (a scatter). Barriers, launch delays and contention are left out.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lineal import ops
from lineal.core.formats import FORMATS, UNSCALED, Scaling
from lineal.core.operand import Operand, plain
from lineal.parallel import signalled
from lineal.parallel.message import Layout
from lineal.parallel.schedule import multiply_into
from lineal.tools.bench.checks import (
    Check,
    bits_check,
    product_check,
    reference_copy,
    unquantized_check,
)
from lineal.tools.bench.contest import Bench, Case, Contender
from lineal.tools.bench.tables import Table, ratio_cell, time_cell
from lineal.tools.bench.timing import Call

CARDS = (2, 4, 8)
LINK_BYTES_PER_MICROSECOND = 450_000
"""An H100 SXM's NVLink carries 450 GB/s in each direction."""

_SCALINGS = {"bf16": UNSCALED, "fp8": FORMATS["fp8"].activation}
_PIECES = ("cuBLAS", "bf16 matmul", "bf16 serial", "fp8 matmul", "fp8 serial")
_WAIT_SECONDS = 1.0


def measure(bench: Bench, tokens: int, width: int, hidden: int) -> list[Case]:
    """The two exchanges of a gated MLP, with its gate and up projections as one matrix."""
    return [
        *(_gather(bench, n, tokens, 2 * hidden // n, width) for n in CARDS),
        *(_scatter(bench, n, tokens, width, hidden // n) for n in CARDS),
    ]


def tables(cases: Sequence[Case]) -> list[Table]:
    measured, modelled = [], []
    for case, cards in zip(cases, CARDS * 2, strict=True):
        entries = case["entries"]
        measured.append([case["name"], *(time_cell(entries[piece]) for piece in _PIECES)])
        baseline = entries["cuBLAS"]["microseconds"] + _transfer(entries["cuBLAS"]["bytes"])
        row = [case["name"], f"{baseline:.0f}"]
        for format in _SCALINGS:
            matmul, serial = entries[f"{format} matmul"], entries[f"{format} serial"]
            time = serial["microseconds"] + max(
                matmul["microseconds"], _transfer(matmul["bytes"]) + matmul["microseconds"] / cards
            )
            row += [f"{time:.0f}", ratio_cell(baseline / time)]
        modelled.append(row)
    rate = LINK_BYTES_PER_MICROSECOND // 1000
    return [
        Table(
            "One card's work in an exchange, with weights quantized ahead (µs, measured); "
            "a reduce-scatter's bf16 matmul is cuBLAS, chunk by chunk",
            ["exchange: M, N, K", *_PIECES],
            measured,
        ),
        Table(
            f"A MODEL of several cards, not a measurement: the times above and {rate} GB/s (µs)",
            ["exchange: M, N, K", "bf16 in sequence", "bf16", "speed-up", "fp8", "speed-up"],
            modelled,
        ),
    ]


def _gather(bench: Bench, cards: int, m: int, n: int, k: int) -> Case:
    x, weight = bench.normal(m, k), bench.normal(n, k)
    signals, rows = torch.ones(cards, dtype=torch.int32, device=x.device), m // cards

    def pieces(format: str) -> list[Contender]:
        layout = Layout(k, _SCALINGS[format], x.dtype)
        a, b, check = _operands(x, weight, layout.scaling)
        message, own = layout.empty(m, x.device), layout.empty(rows, x.device)
        layout.write(message, x)

        def matmul() -> list[Tensor]:
            out = x.new_empty((m, n))
            signalled.multiply(
                layout.operand(message), b, out, signals, 0, _WAIT_SECONDS, "precise"
            )
            return [out]

        def write_own_chunk() -> list[Tensor]:
            layout.write(own, x[:rows])
            return [layout.operand(own).data]

        written = bits_check({"the message": a.data[:rows]})
        return [
            _piece(f"{format} matmul", matmul, check, (cards - 1) * own.nbytes),
            _piece(f"{format} serial", write_own_chunk, written),
        ]

    name = f"all-gather, {cards} cards: {m}, {n}, {k}"
    return _contest(bench, name, x, weight, pieces("bf16") + pieces("fp8"))


def _scatter(bench: Bench, cards: int, m: int, n: int, k: int) -> Case:
    x, weight, rows = bench.normal(m, k), bench.normal(n, k), m // cards
    # Small integers, whose sum is exact in any order.
    partials = torch.randint(-8, 8, (cards, rows, n), device=x.device).to(x.dtype)

    def pieces(format: str) -> list[Contender]:
        scaling = _SCALINGS[format]
        a, b, check = _operands(x, weight, scaling)

        def matmul() -> list[Tensor]:
            out = x.new_empty((m, n))
            for start in range(0, m, rows):
                span = slice(start, start + rows)
                multiply_into(signalled.rows_of(a, span), b, None, out[span], "precise")
            return [out]

        def quantize_and_sum() -> list[Tensor]:
            quantized = [] if scaling == UNSCALED else [ops.quantize_one(x, scaling).data]
            return [*quantized, ops.sum_in_order(partials.unbind(), x.dtype)]

        expected = {} if scaling == UNSCALED else {"the quantized x": a.data}
        expected["the sum"] = partials.sum(0)
        return [
            _piece(f"{format} matmul", matmul, check, partials[1:].nbytes),
            _piece(f"{format} serial", quantize_and_sum, bits_check(expected)),
        ]

    name = f"reduce-scatter, {cards} cards: {m}, {n}, {k}"
    return _contest(bench, name, x, weight, pieces("bf16") + pieces("fp8"))


def _contest(bench: Bench, name: str, x: Tensor, weight: Tensor, pieces: list[Contender]) -> Case:
    """cuBLAS joins the pieces, with the check and the traffic of the first, which is in bf16."""
    cublas = _piece("cuBLAS", lambda: [F.linear(x, weight)], pieces[0].check, pieces[0].bytes)
    return bench.contest(name, [cublas, *pieces])


def _operands(x: Tensor, weight: Tensor, scaling: Scaling) -> tuple[Operand, Operand, Check]:
    if scaling == UNSCALED:
        return plain(x), plain(weight), unquantized_check(x, weight)
    a, b = reference_copy(x, scaling), reference_copy(weight, scaling)
    return a, b, product_check(a, b)


def _piece(name: str, call: Call, check: Check, sent: int | None = None) -> Contender:
    return Contender(name, lambda: [call], check, ours=True, bytes=sent)


def _transfer(size: int) -> float:
    return size / LINK_BYTES_PER_MICROSECOND
