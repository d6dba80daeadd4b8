"""The suites `matmul` and `block`: products of quantized operands, with bf16 output."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
import torch.nn.functional as F

from lineal.core.formats import FORMATS
from lineal.core.operand import Operand, scale_of
from lineal.ops.tensors import QuantizedTensor, matmul_nt
from lineal.tools.bench import peers
from lineal.tools.bench.checks import product_check, reference_copy, reference_values
from lineal.tools.bench.contest import CONTROL, Bench, Case, Contender
from lineal.tools.bench.tables import Table, control_ratio, ratio_cell, speedup, time_cell
from lineal.tools.bench.timing import Call

Shape = tuple[int, int, int]
Product = Callable[[Operand, Operand], Call]

# M, N, K: squares, then the layers of an 8B Llama from training down to decoding.
SHAPES: Sequence[Shape] = (
    (8192, 8192, 8192),
    (4096, 4096, 4096),
    (8192, 6144, 4096),
    (8192, 28672, 4096),
    (8192, 4096, 14336),
    (4096, 2048, 1024),
    (512, 4096, 4096),
    (128, 14336, 4096),
    (16, 4096, 4096),
    (16, 14336, 4096),
    (16, 4096, 14336),
    (1, 4096, 4096),
    (1, 28672, 4096),
)
BLOCK_SHAPES = tuple(shape for shape in SHAPES if shape[0] >= 128)
PRECISE_PEERS, FAST_PEERS = ("_scaled_mm", "FBGEMM"), ("_scaled_mm fast", "FBGEMM fast")


def measure_rowwise(bench: Bench, shapes: Sequence[Shape] = SHAPES) -> list[Case]:
    return [measure_shape(bench, shape, "fp8", ROWWISE) for shape in shapes]


def measure_block(bench: Bench, shapes: Sequence[Shape] = BLOCK_SHAPES) -> list[Case]:
    products: dict[str, Product] = {
        "_scaled_mm": peers.scaled_mm,
        "lineal": partial(ours, "fp8-block", "precise"),
        "bf16": _bf16,
    }
    return [measure_shape(bench, shape, "fp8-block", products) for shape in shapes]


def rowwise_tables(cases: Sequence[Case]) -> list[Table]:
    every_peer = [*PRECISE_PEERS, *FAST_PEERS]
    return [
        table(
            "Rowwise FP8 matmul, precise accumulation",
            cases,
            ["bf16", *PRECISE_PEERS, "lineal"],
            {"vs best peer": PRECISE_PEERS, "vs best in any mode": every_peer, "vs bf16": ["bf16"]},
        ),
        table(
            "Rowwise FP8 matmul, fast accumulation",
            cases,
            ["bf16", *FAST_PEERS, "lineal fast"],
            {"vs best in any mode": every_peer, "vs bf16": ["bf16"]},
        ),
    ]


def block_tables(cases: Sequence[Case]) -> list[Table]:
    title, rivals = "FP8 matmul, 1x128 by 128x128 blocks", ["_scaled_mm"]
    columns = {"vs best peer": rivals, "vs bf16": ["bf16"]}
    return [table(title, cases, ["bf16", *rivals, "lineal"], columns)]


def measure_shape(bench: Bench, shape: Shape, format: str, products: dict[str, Product]) -> Case:
    m, n, k = shape
    a = reference_copy(bench.normal(m, k), FORMATS[format].activation)
    b = reference_copy(bench.normal(n, k), FORMATS[format].weight)
    inputs = [(_clone(a), _clone(b)) for _ in range(bench.copies_past_cache((m + n) * k))]
    check = product_check(a, b)

    def calls(product: Product) -> list[Call]:
        return [product(*pair) for pair in inputs]

    contenders = [
        Contender(name, partial(calls, product), check, ours=name.startswith("lineal"))
        for name, product in products.items()
    ]
    return bench.contest(f"{m}, {n}, {k}", contenders)


def _clone(operand: Operand) -> Operand:
    return Operand(operand.data.clone(), scale_of(operand).clone(), operand.scaling)


def ours(format: str, accumulate: str, a: Operand, b: Operand) -> Call:
    left = QuantizedTensor(a.data.shape, torch.bfloat16, format, "activation", a, None)
    right = QuantizedTensor(b.data.shape, torch.bfloat16, format, "weight", b, None)
    return lambda: [matmul_nt(left, right, accumulate=accumulate)]


def _bf16(a: Operand, b: Operand) -> Call:
    left, right = reference_values(a, torch.bfloat16), reference_values(b, torch.bfloat16)
    return lambda: [F.linear(left, right)]


ROWWISE: dict[str, Product] = {
    "_scaled_mm": peers.scaled_mm,
    "FBGEMM": peers.fbgemm_matmul,
    "lineal": partial(ours, "fp8", "precise"),
    "_scaled_mm fast": partial(peers.scaled_mm, fast=True),
    "FBGEMM fast": partial(peers.fbgemm_matmul, fast=True),
    "lineal fast": partial(ours, "fp8", "fast"),
    "bf16": _bf16,
}


def table(
    title: str, cases: Sequence[Case], timed: Sequence[str], rivals: Mapping[str, Sequence[str]]
) -> Table:
    """The last of `timed` is ours, and has a column of ratios for each group of `rivals`."""
    ratios = {
        **{key: [speedup(case, timed[-1], rivals[key]) for case in cases] for key in rivals},
        CONTROL: [control_ratio(case) for case in cases],
    }
    rows = [
        [
            case["name"],
            *(time_cell(case["entries"][name]) for name in timed),
            *(ratio_cell(column[index]) for column in ratios.values()),
        ]
        for index, case in enumerate(cases)
    ]
    for label, how in (("geometric mean", statistics.geometric_mean), ("worst shape", min)):
        cells = [ratio_cell(summary(how, column)) for column in ratios.values()]
        rows.append([label, *[""] * len(timed), *cells])
    return Table(f"{title} (µs)", ["M, N, K", *timed, *ratios], rows)


def summary(how: Callable[[list[float]], float], ratios: list[float | None]) -> float | None:
    """A summary of only some shapes would pass for one of them all, so there is none."""
    known = [ratio for ratio in ratios if ratio is not None]
    return how(known) if len(known) == len(ratios) else None
