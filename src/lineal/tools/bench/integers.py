"""The suite `int8`: a whole training step beside "fp8", and the matmul beside torch's."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from lineal.core.formats import FORMATS
from lineal.core.operand import Operand
from lineal.kernels.gpu import force_family
from lineal.tools.bench import llama, matmul, training
from lineal.tools.bench.changes import converted
from lineal.tools.bench.checks import product_check, reference_copy, require_all
from lineal.tools.bench.contest import Bench, Case, Contender
from lineal.tools.bench.llama import FUSED, LLAMA, Shape
from lineal.tools.bench.tables import Table, peak_memory, side_by_side
from lineal.tools.bench.timing import Call

OURS, THEIRS = "lineal int8, fused", "_int_mm"
TUNED, PORTABLE = "lineal", "lineal portable"


def measure(
    bench: Bench, model: Shape = LLAMA, shapes: Sequence[matmul.Shape] = matmul.SHAPES[:5]
) -> list[Case]:
    step, _ = training.contest(
        bench,
        f"training step, {model}",
        llama.build(model, bench.device),
        llama.random_tokens(model, bench.device),
        {FUSED: training.fused, OURS: partial(converted, recipe="int8", fused=True, loss=True)},
    )
    return [step, *(_matmul(bench, shape) for shape in shapes)]


def tables(cases: Sequence[Case]) -> list[Table]:
    step, *products = cases
    return [
        side_by_side('A whole step in "int8": ms (speed against "fp8")', [step], FUSED, 1000),
        *peak_memory([step]),
        matmul.table("INT8 matmul", products, [THEIRS, TUNED], {"vs _int_mm": [THEIRS]}),
        matmul.table("The portable one", products, [THEIRS, PORTABLE], {"vs _int_mm": [THEIRS]}),
    ]


def _matmul(bench: Bench, shape: matmul.Shape) -> Case:
    """torch's result is the sums, unscaled and in twice the bytes."""
    m, n, k = shape
    a, b = (reference_copy(bench.normal(rows, k), FORMATS["int8"].weight) for rows in (m, n))
    exact, check = (a.data.double() @ b.data.double().T).int(), product_check(a, b)

    def check_sums(results: Sequence[Tensor]) -> None:
        require_all(results[0] == exact, "sums are wrong")

    def theirs() -> list[Tensor]:
        return [torch._int_mm(a.data, b.data.T)]

    contenders = [
        Contender(THEIRS, lambda: [theirs], check_sums),
        Contender(TUNED, lambda: [matmul.ours("int8", "precise", a, b)], check, ours=True),
        Contender(PORTABLE, lambda: [_portable(a, b)], check, ours=True),
    ]
    return bench.contest(f"{m}, {n}, {k}", contenders)


def _portable(a: Operand, b: Operand) -> Call:
    multiply = matmul.ours("int8", "precise", a, b)

    def call() -> Sequence[Tensor]:
        with force_family("portable"):
            return multiply()

    return call
