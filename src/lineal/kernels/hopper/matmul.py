"""The host side of the Hopper matmul: from operands and a plan to a launch."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lineal.core.formats import WHOLE, Scaling
from lineal.core.groups import Groups
from lineal.core.operand import Matmul, Operand, has_aligned_rows, scale_of
from lineal.core.pattern import Pattern
from lineal.kernels.gpu import Gpu
from lineal.kernels.groups import group_arguments
from lineal.kernels.hopper.kernel import matmul_kernel
from lineal.kernels.hopper.pairs import PairedKernel
from lineal.kernels.hopper.shared import Config
from lineal.kernels.hopper.walk import order_of
from lineal.kernels.launch import Kernel, Options, Tiled
from lineal.kernels.patterns import pattern_arguments
from lineal.kernels.plan import BYTES, PROMOTION_DEPTH, HopperPlan
from lineal.kernels.signals import NO_ARRIVALS, Arrivals

_SINGLE, _PAIRED = Kernel(matmul_kernel), PairedKernel(matmul_kernel)
_LINE = 128
"""Bytes in a row of a stage or of a staged piece of output: the widest swizzle."""
_SHARED_BYTES = 227 * 1024
_FREE_MULTIPROCESSORS = 4
"""Left for the kernels that copy the rows for which a matmul waits."""
_MOST_STAGES, _MOST_STREAMED_STAGES = 6, 12
_SHARES = {None: (_SHARED_BYTES, 240), 128: (208 * 1024, 176), 80: (113 * 1024, 104)}
"""A program's shared memory and a consumer's registers, by the plan's `registers`."""
_BARRIER_BYTES = 2048 + 320
"""The ring's, and Triton's own."""
_MOST_WARM_ROWS = 16384
_PIECED_TOKENS = 128
"""A streamed tile of up to so many loads them part by part, and so can leave out empty ones."""


def matmul_nt(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    out: Tensor,
    plan: HopperPlan,
    gpu: Gpu,
    *,
    gate: tuple[Tensor | None, int] = (None, 0),
    pattern: Pattern | None = None,
    groups: Groups | None = None,
    signals: Arrivals = NO_ARRIVALS,
    transposed: tuple[bool, bool] = (False, False),
    addend: Tensor | None = None,
    joined: Sequence[Matmul] = (),
    activation: str = "",
) -> None:
    """`out = a @ b.T + bias`, for aligned rows of one dtype and scales constant over a stage.

    Args:
        gate: a flag on the device and a number; the kernel works only if they are equal.
        pattern: by `plan.walk`, that of b or of out, which is then its blocks one below another.
        groups: by `plan.walk`, those of the rows or of K; b or out is then a stack, as one matrix.
        transposed: whether a's and b's data is stored with K going down; 16-bit types only.
        addend: is like `out`, whose elements have 16 bits and whose rows are aligned.
        joined: up to two more products, which differ from this one only in a or only in b.
        activation: `out` gets this of the product, times the one that is `joined`.
    """
    sampled, sparse = plan.walk == "sampled", plan.walk == "sparse"
    m, n = pattern.shape if pattern and sampled else out.shape
    outputs = groups.number if groups and plan.walk == "segmented" else 1
    m //= outputs
    blockwise = a.scaling.columns != WHOLE or b.scaling.columns != WHOLE
    is_aligned = has_aligned_rows(out)
    if plan.streams:
        # A single row can have an aligned stride and any length.
        in_vectors = is_aligned and n % 4 == 0
        sides = b, *(part.b for part in joined), *[a] * a.scaling.power_of_two
        run = min(_scale_run(side, a.data.shape[1]) for side in sides)
        run = run if a.scaling.power_of_two else min(run, 4)
        config = _streaming_config(plan, a.scaling, b.scaling, bool(joined), in_vectors, run)
    else:
        config = _config(
            plan,
            a.data.itemsize,
            pattern.block[1] if pattern and sparse else _LINE,
            blockwise,
            blockwise and b.scaling.rows != 1,
            transposed,
            (b.scale is not None and not blockwise) + (bias is not None),
            "" if not joined or activation else "columns" if joined[0].a is a else "rows",
            activation,
        )
    later: list[Any] = [None] * 15
    if joined:
        span, later[: 1 + 7 * len(joined)] = _later_parts(joined, out, config)
        m, n = span if config.joins == "rows" else m, span if config.joins == "columns" else n
    down, across = -(-m // plan.tile_m), -(-n // (config.out_n * config.programs))
    if groups and plan.walk == "grouped":
        down = len(groups.blocks)  # At most.
    tiles = pattern.kept if pattern and sampled else outputs * down * across
    multiprocessors, group, waits = gpu.multiprocessors, plan.group, plan.walk == "signals"
    if waits:
        multiprocessors = max(multiprocessors - _FREE_MULTIPROCESSORS, 1)
        group = max(min(group, signals.chunk_rows // plan.tile_m), 1)
    warms = plan.walk == "dense" and not gate[1] and not transposed[1]
    if plan.streams:
        # Few tokens leave the memory bus idle for longest, if the weight needs no widening.
        warmth = 1024 if down == 1 and plan.registers == 128 else 512
    else:  # Only a single wave is short enough to feel its start.
        is_short = tiles * config.programs <= multiprocessors
        warmth = min(out.shape[1], _MOST_WARM_ROWS) * is_short
    programs = min(tiles, multiprocessors * plan.tenants // config.programs) * config.programs
    a_rows, a_depth = plan.tile_m // config.programs, min(config.depth, _LINE // a.data.itemsize)
    if plan.streams and plan.tile_m <= _PIECED_TOKENS:
        a_rows = min(a_rows, config.width)
    (_PAIRED if plan.splits or plan.programs == 2 else _SINGLE)(
        out.get_device(),
        2 * tiles if plan.splits else programs,
        Options(4, 1, not waits, plan.registers),
        _tiled(a.data, a_rows & -a_rows, a_depth, transposed[0]),
        _tiled(b.data, config.out_n, config.depth // config.packing, transposed[1]),
        _output(out, config) if is_aligned else out,
        *(*_scales(a), *_scales(b), bias, 0 if bias is None else bias.stride(0), *gate),
        *(*pattern_arguments(pattern), *group_arguments(groups)),
        *(out if groups and is_aligned and not plan.streams else None, *signals),
        *(m, n, a.data.shape[not transposed[0]], tiles, *order_of(down, across, group, outputs)),
        *(b.data if warms else None, b.data.stride(0), warmth),
        addend if addend is None or plan.streams else Tiled(addend, plan.tile_m, 64),
        *(*later, config),
    )


@functools.cache
def _config(
    plan: HopperPlan,
    itemsize: int,
    block_k: int,
    blockwise: bool,
    shared_b_scale: bool,
    transposed: tuple[bool, bool],
    column_vectors: int,
    joins: str,
    activation: str,
) -> Config:
    """Shared memory goes to the stages first, and then to a second buffer for the output."""
    depth = min(_LINE // itemsize, block_k)
    stage = (plan.tile_m + plan.tile_n) * (depth * itemsize + 4 * blockwise) + 16
    stage += 64 * 4 * (plan.walk == "signals")
    buffer = 2 * 64 * _LINE
    # Triton's own barriers and reductions take a little.
    free = _SHARED_BYTES - 256 - 2 * 4 * plan.tile_n * column_vectors - buffer
    stages = min(free // stage, _MOST_STAGES)
    # A tile of one piece would use the same buffer twice in a row.
    buffers = 2 if free - stages * stage >= buffer and plan.tile_m * plan.tile_n > 128 * 64 else 1
    width = min(plan.tile_n, 128) if plan.promotes or plan.element == "int8" else plan.tile_n
    parts = plan.tile_m * plan.tile_n // (2 * 64 * width)
    combines_scales = shared_b_scale and parts == 2 and plan.walk != "sparse"
    return Config(
        *(plan.walk, plan.tile_m, plan.tile_n, parts, width, depth, block_k, stages),
        *(plan.promotes, blockwise, shared_b_scale, combines_scales, *transposed, buffers, joins),
        *(activation, plan.tile_n // 2 if activation else plan.tile_n, plan.programs),
        span=plan.tile_m,
    )


@functools.cache
def _streaming_config(
    plan: HopperPlan, a: Scaling, b: Scaling, is_joined: bool, is_aligned: bool, scale_run: int
) -> Config:
    blockwise, is_wide = a.columns == PROMOTION_DEPTH, plan.element not in BYTES
    # Only two whole steps of so many 16-bit tokens would fit.
    depth = 64 if is_wide and plan.tile_m > 192 and b.columns == WHOLE else PROMOTION_DEPTH
    packing, sharers = b.elements_in(1), 128 // plan.tile_n
    stage = depth * (plan.tile_m * (1 + is_wide) + plan.tile_n // packing)
    span, width = 1 << (plan.tile_m - 1).bit_length(), min(plan.tile_m, 32)
    stage += 4 * (span + plan.tile_n) * blockwise
    shared, registers = _SHARES[plan.registers]
    # Each consumer has a part of the sums, the tokens' scales, and the columns' scales and biases.
    free = shared - _BARRIER_BYTES - 2 * 4 * (span + (width + 2) * 64 * (not plan.splits))
    stages = min(free // stage, _MOST_STREAMED_STAGES) // sharers * sharers
    parts = plan.tile_m // width
    # To be promoted, a part needs registers for a second result.
    runs = 2 if plan.promotes and parts > (5 if a.power_of_two else 6) else 1
    return Config(
        *(plan.walk, plan.tile_m, plan.tile_n, parts, width, depth, depth, stages),
        promotes=plan.promotes,
        blockwise=blockwise,
        shared_b_scale=blockwise and b.rows != 1,
        joins="columns" if is_joined else "",
        out_n=plan.tile_n,
        streams=True,
        sharers=sharers,
        packing=packing,
        b_block=0 if blockwise else b.columns,
        scale_run=scale_run,
        shifts=a.power_of_two,
        run=parts // runs,
        scales_columns=not blockwise and (b.columns == WHOLE or b.name == "nvfp4"),
        is_aligned=is_aligned,
        splits=plan.splits,
        span=span,
        registers=registers,
    )


def _scale_run(operand: Operand, k: int) -> int:
    """How many of its scales a kernel can read at once."""
    scale, blocks = scale_of(operand), -(-k // (operand.scaling.columns or k))
    run = math.gcd(blocks, scale.stride(0), scale.data_ptr(), 16)
    return {16: 16, 8: 4, 4: 4}.get(run, 1) if scale.itemsize == scale.stride(1) == 1 else 1


def _output(out: Tensor, config: Config) -> Tensor | Tiled:
    return out if config.streams else Tiled(out, 64, _LINE // out.itemsize)


def _later_parts(joined: Sequence[Matmul], first: Tensor, config: Config) -> tuple[int, list[Any]]:
    """The rows or columns that all the products span in whole tiles, and the kernel's arguments."""
    side = config.joins != "rows"
    tile, arguments = (config.tile_m, config.out_n)[side], [first.shape[side]]
    start = -(-first.shape[side] // tile) * tile
    for a, b, bias, out in joined:
        scale, _, _, step = _scales(b if side else a)
        rows = tile if side else tile // config.programs
        tiled = Tiled((a, b)[side].data, rows, config.depth // config.packing), _output(out, config)
        arguments += [*tiled, scale, step, bias, out.shape[side], start]  # type: ignore[list-item]
        start += -(-out.shape[side] // tile) * tile
    return start, arguments


def _tiled(data: Tensor, rows: int, depth: int, transposed: bool) -> Tiled:
    return Tiled(data, depth, rows) if transposed else Tiled(data, rows, depth)


def _scales(operand: Operand) -> tuple[Tensor | None, int, int, int]:
    """The fields of a `Vector`, with strides of 0 where the scales do not vary."""
    _, scale, scaling, _ = operand
    if scale is None:
        return None, 0, 0, 0
    row_stride, step = scale.stride()
    shift = max(scaling.rows.bit_length() - 1, 0)
    return scale, shift, row_stride if scaling.rows else 0, step if scale.shape[1] > 1 else 0
