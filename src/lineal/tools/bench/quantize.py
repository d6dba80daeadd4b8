"""The suite `quantize`: bf16 to FP8, as a share of the bandwidth of a device copy."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from lineal.core.formats import FORMATS
from lineal.core.operand import scale_of
from lineal.ops.tensors import quantize
from lineal.tools.bench import peers
from lineal.tools.bench.checks import bits_check, reference_copy, require_all
from lineal.tools.bench.contest import CONTROL, Bench, Case, Contender, Entry
from lineal.tools.bench.tables import Table, time_cell
from lineal.tools.bench.timing import Call

SHAPES: Sequence[tuple[int, int]] = ((8192, 4096), (8192, 14336))
COPY = "device copy"
COPY_CACHES = 20
"""The copy is this many times the cache, so that it shows the memory's limit and not a launch."""


def measure(bench: Bench, shapes: Sequence[tuple[int, int]] = SHAPES) -> list[Case]:
    copy = device_copy(bench)
    return [_measure(bench, shape, copy) for shape in shapes]


def tables(cases: Sequence[Case]) -> list[Table]:
    return [
        Table(
            f"Quantizing {case['name']} of bf16, counting each byte once",
            ["kernel", "µs", "TB/s", "of a copy"],
            [_row(name, entry, case["entries"][COPY]) for name, entry in case["entries"].items()],
        )
        for case in cases
    ]


def _measure(bench: Bench, shape: tuple[int, int], copy: Contender) -> Case:
    x = bench.normal(*shape)
    inputs = [x.clone() for _ in range(bench.copies_past_cache(x.nbytes))]
    rowwise = _ours(inputs, "fp8", both=False)
    fbgemm = Contender(
        "FBGEMM rowwise",
        lambda: [peers.fbgemm_quantize(matrix) for matrix in inputs],
        partial(_check_within_a_step, x),
        bytes=rowwise.bytes,
    )
    both = [_ours(inputs, format, both=True) for format in ("fp8", "fp8-block", "mxfp8")]
    return bench.contest(f"{shape[0]} x {shape[1]}", [copy, fbgemm, rowwise, *both])


def device_copy(bench: Bench) -> Contender:
    source = bench.normal(COPY_CACHES * bench.cache_bytes // torch.bfloat16.itemsize)
    destination = torch.empty_like(source)
    return Contender(
        COPY,
        lambda: [lambda: [destination.copy_(source)]],
        bits_check({"the copy": source}),
        graph=False,
        bytes=2 * source.nbytes,
    )


def _ours(inputs: Sequence[Tensor], format: str, *, both: bool) -> Contender:
    x = inputs[0]
    expected: dict[str, Tensor] = {}
    for side, matrix in (("rowwise", x), ("columnwise", x.T))[: 1 + both]:
        copy = reference_copy(matrix, FORMATS[format].activation)
        expected |= {f"the {side} data": copy.data, f"the {side} scale": scale_of(copy)}

    def call(matrix: Tensor) -> list[Tensor]:
        q = quantize(matrix, format, columnwise=both)
        copies = [copy for copy in (q.rowwise, q.columnwise) if copy is not None]
        return [part for copy in copies for part in (copy.data, scale_of(copy))]

    calls: list[Call] = [partial(call, matrix) for matrix in inputs]
    return Contender(
        f"lineal {format}, {'both copies' if both else 'rowwise'}",
        lambda: calls,
        bits_check(expected),
        ours=True,
        bytes=x.nbytes + sum(part.nbytes for part in expected.values()),
    )


def _check_within_a_step(x: Tensor, results: Sequence[Tensor]) -> None:
    """A peer may round its scales another way, so it is held to one step of E4M3, not to bits."""
    data, scale = results
    values = x.float()
    error = (data.float() * scale.view(-1, 1) - values).abs_()
    step = values.abs() * 2.0**-3 + values.abs().amax(1, keepdim=True) * 2.0**-17
    require_all(error <= step, "elements are more than one step of E4M3 from the input")


def _row(name: str, entry: Entry, copy: Entry) -> list[str]:
    if entry["status"] != "ok":
        return [name, time_cell(entry), "-", "-"]
    share = f"{bandwidth(entry) / bandwidth(copy):.1%}" if copy["status"] == "ok" else "-"
    label = f"{COPY} ({CONTROL})" if name == CONTROL else name
    return [label, time_cell(entry), f"{bandwidth(entry):.2f}", share]


def bandwidth(entry: Entry) -> float:
    """Terabytes a second."""
    return entry["bytes"] / entry["microseconds"] / 1e6
