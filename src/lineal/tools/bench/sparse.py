"""The suite `sparse`: weights with random zero blocks, beside dense ones and PyTorch's BSR.

The dense weights hold no zeros, as those of a model that was never pruned.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lineal import ops
from lineal.core.blocks import pattern_on, sparse_operand, to_blocks
from lineal.core.formats import FORMATS, UNSCALED
from lineal.core.operand import Operand, scale_of
from lineal.core.pattern import Pattern
from lineal.kernels import describe_sparse_matmul
from lineal.kernels.gpu import gpu_of
from lineal.kernels.plan import Product, dense_is_faster, plan_sampled
from lineal.sparse import pack, sparsify
from lineal.tools.bench.checks import (
    product_check,
    reference_copy,
    segment_check,
    unquantized_check,
)
from lineal.tools.bench.contest import CONTROL, Bench, Case, Contender, Entry
from lineal.tools.bench.memory import _storage_bytes
from lineal.tools.bench.tables import Table, control_ratio, ratio_cell, speedup, time_cell
from lineal.tools.bench.timing import Call

BF16 = torch.bfloat16
DENSE, DENSE_FP8 = "dense bf16", "lineal dense fp8"
FORWARD, TRAINING, DECODING, MEMORY = "forward", "training", "decoding", "memory"
CAPTURED = "captured training"
LARGE_BLOCK = 128
BF16_BLOCKS, FP8_BLOCKS = (128, 64, 32, 16), (128, 64)
BSR_BLOCKS = (128, 32, 16)
"""Its best size and the two small ones. Each takes PyTorch seconds to compile."""
_FP8 = FORMATS["fp8"]


class Sizes(NamedTuple):
    tokens: int = 4096
    few_tokens: int = 16
    features: int = 8192
    sparsities: Sequence[float] = (0.5, 0.75, 0.9)
    more_sparsities: Sequence[float] = (0.0, 0.25, 0.95)
    """For the forward curves alone, so that each has a point on both sides of break-even."""


SIZES = Sizes()


class SparseCase(Case):
    work: str
    shape: list[int]
    sparsity: float
    dense_kernel: list[str]
    """The sparse contenders for which the plan chose a dense kernel, in any of their products."""


class _Entrant(NamedTuple):
    contender: Contender
    dense_kernel: bool = False


class _Weight(NamedTuple):
    matrix: Tensor
    pattern: Pattern


def measure(bench: Bench, sizes: Sizes = SIZES) -> list[Case]:
    width = sizes.features
    dense = bench.normal(width, width)
    x, dy, few = (bench.normal(m, width) for m in (sizes.tokens, sizes.tokens, sizes.few_tokens))
    dense_forward = [_bf16(bench, DENSE, x, dense), _fp8(bench, DENSE_FP8, x, dense, None)]
    dense_eager, dense_captured = _training(DENSE, x, dy, dense, None)
    dense_decoding, dense_bytes = _bf16(bench, DENSE, few, dense), _bytes(x, dense, None)

    contest = partial(_contest, bench)
    cases: list[Case] = []
    for sparsity in sorted({*sizes.sparsities, *sizes.more_sparsities}):
        weights = {side: _pruned(dense, side, sparsity) for side in BF16_BLOCKS}
        entrants = [
            *dense_forward,
            *(_bf16(bench, ours("bf16", side), x, *weights[side]) for side in BF16_BLOCKS),
            *(_fp8(bench, ours("fp8", side), x, *weights[side]) for side in FP8_BLOCKS),
        ]
        if sparsity not in sizes.sparsities:
            cases.append(contest(FORWARD, x, sparsity, entrants))
            continue
        entrants += [_bsr(x, *weights[side]) for side in BSR_BLOCKS]
        name, large = ours("bf16", LARGE_BLOCK), weights[LARGE_BLOCK]
        eager, captured = _training(name, x, dy, *large)
        cases += [
            contest(FORWARD, x, sparsity, entrants),
            contest(TRAINING, x, sparsity, [dense_eager, eager]),
            contest(CAPTURED, x, sparsity, [dense_captured, captured]),
            contest(DECODING, few, sparsity, [dense_decoding, _bf16(bench, name, few, *large)]),
        ]
        for part, size in _bytes(x, *large).items():
            held = {DENSE: dense_bytes[part], name: size}
            entries = {key: Entry(status="ok", bytes=value) for key, value in held.items()}
            cases.append(_case(part, entries, MEMORY, [len(x), width, width], sparsity, []))
    return cases


def measure_eager_training(bench: Bench, sizes: Sizes) -> list[Case]:
    """The eager forward and backward of `measure`, alone."""
    dense = bench.normal(sizes.features, sizes.features)
    x, dy = (bench.normal(sizes.tokens, sizes.features) for _ in range(2))
    dense_eager, _ = _training(DENSE, x, dy, dense, None)
    cases: list[Case] = []
    for sparsity in sizes.sparsities:
        weight = _pruned(dense, LARGE_BLOCK, sparsity)
        eager, _ = _training(ours("bf16", LARGE_BLOCK), x, dy, *weight)
        cases.append(_contest(bench, TRAINING, x, sparsity, [dense_eager, eager]))
    return cases


def ours(element: str, side: int) -> str:
    return f"lineal {element}, block {side}"


def bsr(side: int) -> str:
    return f"PyTorch BSR, block {side}"


def cases_of(cases: Sequence[Case], work: str) -> list[SparseCase]:
    return [case for case in cast(Sequence[SparseCase], cases) if case["work"] == work]


def break_even(cases: Sequence[SparseCase], name: str, rival: str) -> float | None:
    """The sparsity from which `name` stays faster than `rival`, or None if it never does.

    A sparse kernel's time is linear in its blocks, so this solves the line through the two nearest
    measurements of one. If that is not between the last loss and the first win, it is the win.
    """
    speeds = {case["sparsity"]: s for case in cases if (s := speedup(case, name, [rival]))}
    last_loss = max((sparsity for sparsity, speed in speeds.items() if speed <= 1), default=-1)
    wins = [sparsity for sparsity in speeds if sparsity > last_loss]
    if not wins or last_loss < 0:
        return min(wins, default=None)
    sparse = {case["sparsity"] for case in cases if name not in case["dense_kernel"]}
    points = sorted(sparsity for sparsity in sparse & speeds.keys() if sparsity >= last_loss)
    if len(points) < 2 or speeds[points[0]] >= speeds[points[1]]:
        return min(wins)
    (left, before), (right, after) = ((point, 1 / speeds[point]) for point in points[:2])
    crossing = left + (right - left) * (before - 1) / (before - after)
    return crossing if last_loss < crossing < min(wins) else min(wins)


def tables(cases: Sequence[Case]) -> list[Table]:
    forward = cases_of(cases, FORWARD)
    rivals = [
        *((ours("bf16", side), bsr(side)) for side in BSR_BLOCKS),
        *((ours("fp8", side), DENSE_FP8) for side in FP8_BLOCKS),
    ]
    return [
        _speed_table("Sparse forward, FP8 operands already quantized", forward),
        Table(
            title_with_shape("Sparse forward against PyTorch's BSR and dense FP8", forward),
            ["zero blocks", *_columns(forward)],
            [
                [f"{name} vs {rival}", *(speed_cell(case, name, rival) for case in forward)]
                for name, rival in rivals
            ],
        ),
        _speed_table("Sparse forward and backward, eager", cases_of(cases, TRAINING)),
        _speed_table("Sparse forward and backward in a CUDA graph", cases_of(cases, CAPTURED)),
        _speed_table("Sparse forward in a CUDA graph", cases_of(cases, DECODING)),
        _memory_table(cases_of(cases, MEMORY)),
    ]


def _contest(
    bench: Bench, work: str, x: Tensor, sparsity: float, entrants: list[_Entrant]
) -> SparseCase:
    name, (tokens, width) = f"{work}, {sparsity:.0%} zero blocks", x.shape
    entries = bench.contest(name, [entrant.contender for entrant in entrants])["entries"]
    chose_dense = [entrant.contender.name for entrant in entrants if entrant.dense_kernel]
    return _case(name, entries, work, [tokens, width, width], sparsity, chose_dense)


def _case(
    name: str,
    entries: dict[str, Entry],
    work: str,
    shape: list[int],
    sparsity: float,
    dense_kernel: list[str],
) -> SparseCase:
    return SparseCase(
        name=name,
        entries=entries,
        work=work,
        shape=shape,
        sparsity=sparsity,
        dense_kernel=dense_kernel,
    )


def _pruned(dense: Tensor, side: int, sparsity: float) -> _Weight:
    across = len(dense) // side
    mask = torch.randperm(across**2).view(across, across) < round((1 - sparsity) * across**2)
    pattern = pattern_on(dense.device, mask, dense.shape, (side, side))
    kept = mask.to(dense.device)[:, None, :, None]
    matrix = torch.where(kept, dense.view(across, side, across, side), 0)
    return _Weight(matrix.view_as(dense), pattern)


def _bf16(
    bench: Bench, name: str, x: Tensor, matrix: Tensor, pattern: Pattern | None = None
) -> _Entrant:
    def call() -> Call:
        rows, weight = x.clone(), matrix.clone() if pattern is None else pack(matrix, pattern.block)
        return lambda: [F.linear(rows, weight)]

    prepare = _copies(bench, call, x, matrix, pattern)
    check = unquantized_check(x, matrix)
    contender = Contender(name, prepare, check, ours=pattern is not None)
    return _Entrant(contender, pattern is not None and _multiplies_densely(x, pattern, "none"))


def _fp8(bench: Bench, name: str, x: Tensor, matrix: Tensor, pattern: Pattern | None) -> _Entrant:
    a, b = reference_copy(x, _FP8.activation), reference_copy(matrix, _FP8.weight)

    def call() -> Call:
        left, right = (Operand(q.data.clone(), scale_of(q).clone(), q.scaling) for q in (a, b))
        if pattern is None:
            return lambda: [ops.matmul_nt(left, right, None, BF16, "precise")]
        blocks = sparse_operand(right, pattern)
        return lambda: [ops.matmul_nt(left, blocks, None, BF16, "precise")]

    prepare = _copies(bench, call, a.data, b.data, pattern)
    contender = Contender(name, prepare, product_check(a, b), ours=True)
    return _Entrant(contender, pattern is not None and _multiplies_densely(x, pattern, "fp8"))


def _bsr(x: Tensor, matrix: Tensor, pattern: Pattern) -> _Entrant:
    """Timed eagerly, as PyTorch does not promise that it can be captured."""

    def prepare() -> list[Call]:
        weight = matrix.to_sparse_bsr(pattern.block)
        return [lambda: [F.linear(x, weight)]]

    check = unquantized_check(x, matrix)
    return _Entrant(Contender(bsr(pattern.block[0]), prepare, check, graph=False))


def _copies(
    bench: Bench, call: Callable[[], Call], x: Tensor, matrix: Tensor, pattern: Pattern | None
) -> Callable[[], list[Call]]:
    read = x.nbytes + round(matrix.nbytes * (1 if pattern is None else pattern.density))
    return lambda: [call() for _ in range(bench.copies_past_cache(read))]


def _layer(matrix: Tensor, pattern: Pattern | None) -> nn.Module:
    layer = nn.Linear(matrix.shape[1], matrix.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(matrix.clone())
    return layer if pattern is None else sparsify(layer, pattern.block)


def _training(
    name: str, x: Tensor, dy: Tensor, matrix: Tensor, pattern: Pattern | None
) -> list[_Entrant]:
    """Eager, and in a CUDA graph."""
    x = x.detach().requires_grad_()

    def step(layer: nn.Module) -> list[Tensor]:
        y = layer(x)
        dx, dw = torch.autograd.grad(y, [x, *layer.parameters()], dy)
        return [y.detach(), dx, dw.flatten(1)]

    y, dx, dw = step(_layer(matrix, None))
    if pattern is not None:
        dw = to_blocks(dw, pattern).flatten(1)
    check = segment_check({"the output": y, "the gradient of x": dx, "the weight gradient": dw})
    calls = [partial(step, _layer(matrix, pattern))]
    densely = pattern is not None and _trains_densely(x, pattern)
    return [
        _Entrant(Contender(name, lambda: calls, check, pattern is not None, graph), densely)
        for graph in (False, True)
    ]


def _bytes(x: Tensor, matrix: Tensor, pattern: Pattern | None) -> dict[str, int]:
    layer = _layer(matrix, pattern)
    (weight,), optimizer = layer.parameters(), torch.optim.AdamW(layer.parameters())
    (weight.grad,) = gradients = torch.autograd.grad(layer(x), [weight], x)
    optimizer.step()
    return {
        "weight and index": _storage_bytes([weight, *layer.buffers()]),
        "gradient": _storage_bytes(gradients),
        "AdamW state": _storage_bytes(optimizer.state[weight].values()),
    }


def _multiplies_densely(x: Tensor, pattern: Pattern, format: str) -> bool:
    scalings = FORMATS[format].activation, FORMATS[format].weight
    kernel = describe_sparse_matmul(len(x), pattern, scalings, "precise", x.dtype, x.device)
    return kernel.startswith("dense")


def _trains_densely(x: Tensor, pattern: Pattern) -> bool:
    gpu = gpu_of(x.device) if x.is_cuda else None
    if gpu is None:
        return False
    plan = plan_sampled(pattern.block, Product(UNSCALED, UNSCALED, x.dtype, "precise"), gpu)
    samples_densely = dense_is_faster(plan, len(x), pattern.density)
    return samples_densely or any(_multiplies_densely(x, p, "none") for p in (pattern, pattern.T))


def _speed_table(title: str, cases: Sequence[SparseCase]) -> Table:
    names = dict.fromkeys(name for case in cases for name in case["entries"])
    rows = [
        [f"{DENSE}, µs", *(time_cell(case["entries"][DENSE]) for case in cases), ""],
        [f"{DENSE} ({CONTROL})", *(ratio_cell(control_ratio(case)) for case in cases), ""],
        *(
            [name, *(speed_cell(case, name, DENSE) for case in cases), _even_cell(cases, name)]
            for name in names
            if name not in (DENSE, CONTROL)
        ),
    ]
    header = ["zero blocks", *_columns(cases), "break-even"]
    return Table(title_with_shape(f"{title}, as a multiple of {DENSE}", cases), header, rows)


def _memory_table(cases: Sequence[SparseCase]) -> Table:
    shares: dict[str, list[str]] = {}
    for case in cases:
        dense, sparse = (entry["bytes"] for entry in case["entries"].values())
        shares.setdefault(case["name"], []).append(f"{sparse / dense:.4f}")
    return Table(
        f"Memory of a layer in blocks of {LARGE_BLOCK}, as a share of {DENSE}",
        ["zero blocks", *dict.fromkeys(_columns(cases))],
        [[name, *cells] for name, cells in shares.items()],
    )


def title_with_shape(title: str, cases: Sequence[SparseCase]) -> str:
    note = " (* a dense kernel ran)" if any(case["dense_kernel"] for case in cases) else ""
    return f"{title}; M, N, K = {', '.join(map(str, cases[0]['shape']))}{note}"


def _columns(cases: Sequence[SparseCase]) -> list[str]:
    return [f"{case['sparsity']:.0%}" for case in cases]


def speed_cell(case: SparseCase, name: str, rival: str) -> str:
    return ratio_cell(speedup(case, name, [rival])) + "*" * (name in case["dense_kernel"])


def _even_cell(cases: Sequence[SparseCase], name: str) -> str:
    timed = [case["sparsity"] for case in cases if speedup(case, name, [DENSE])]
    if name == DENSE_FP8 or not timed:
        return ""
    sparsity = break_even(cases, name, DENSE)
    if sparsity is None:
        return f"over {max(timed):.0%}"
    return f"{'at most ' * (0 < sparsity == min(timed))}{sparsity:.0%}"
