"""The few-row kernel and its launch."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from lineal.core.formats import UNSCALED, Scaling
from lineal.core.groups import Groups
from lineal.core.operand import Matmul, Operand
from lineal.kernels.elements import finished, prefetch, start_next_kernel, wait_for_previous_kernel
from lineal.kernels.few_rows.pieces import (
    Side,
    load_scales,
    load_words,
    operand_of,
    row_starts,
    unpack,
)
from lineal.kernels.few_rows.quantizer import quantize, row_scales
from lineal.kernels.groups import Tables, block_at, group_arguments
from lineal.kernels.launch import Constants, Kernel, Options
from lineal.kernels.plan import FewRowPlan


@dataclass(frozen=True, eq=False)
class _Config(Constants):
    """All that is fixed when the kernel compiles."""

    tile_m: int
    tile_n: int
    element: str
    a_block_rows: int
    a_block: int
    b_block_rows: int
    b_block: int
    rule: str
    """That by which the kernel itself quantizes a, or "none"."""
    rebases: bool


def matmul_nt(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    out: Tensor,
    plan: FewRowPlan,
    groups: Groups | None = None,
    addend: Tensor | None = None,
    joined: Sequence[Matmul] = (),
) -> None:
    """`out = a @ b.T + bias`, for aligned rows whose length is a multiple of 16.

    An `a` that has a scaling but no scales yet is quantized on the way, to the same bits.
    With `groups`, b and the bias are stacks. The `joined` products have the same a.
    """
    m, n = out.shape
    config = _config(plan, a.scaling, b.scaling, a.scale is None and a.scaling != UNSCALED)
    across, later = -(-n // plan.tile_n), []
    for _, weight, own_bias, own_out in joined:
        later += [*weight[:2], own_bias, own_out, own_out.shape[1], across * plan.tile_n]
        across += -(-own_out.shape[1] // plan.tile_n)
    later += [None] * 6 * (2 - len(joined))
    tiles = (len(groups.blocks) if groups else 1) * across
    _MATMUL(
        *(out.get_device(), tiles, Options(plan.warps, 1, True, plan.registers)),
        *(*_side(a), *_side(b), bias, 0 if bias is None else bias.stride(0), out),
        *(*group_arguments(groups), m, n, a.data.shape[1], addend, *later, config),
    )


@functools.cache
def _config(plan: FewRowPlan, a: Scaling, b: Scaling, quantizes: bool) -> _Config:
    return _Config(
        *(plan.tile_m, plan.tile_n, plan.element),
        *(a.rows, a.columns, b.rows, b.columns),
        *(a.rule if quantizes else "none", quantizes and a.rebased),
    )


def _side(operand: Operand) -> tuple[object, ...]:
    data, scale, scaling, _ = operand
    stride, step = (0, 0) if scale is None else scale.stride()
    return data, data.stride(0) * data.itemsize, scale, stride, step if scaling.columns else 0


@gluon.jit
def _warm_cache(a, b, k, C: gl.constexpr):
    """Prefetch the start of the tile, 4 to 8 MB for the programs that run together. With more,
    the first loads would queue behind it."""
    WARPS: gl.constexpr = gl.num_warps()
    LINES: gl.constexpr = min(WARPS * C.tile_n // 32, 32 * WARPS // C.tile_n)
    thread = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    row, column = b.first + thread // LINES, thread % LINES * 128
    inside = row < gl.minimum(b.first + C.tile_n, b.rows)
    prefetch(row_starts(b, row) + column, inside & (column < k))
    if C.b_block_rows:
        scales = b.scales[0] + (row // C.b_block_rows).to(gl.int64) * b.scale_stride
        prefetch(scales, inside & (column == 0))
    if gl.program_id(0) < a.rows:
        column = thread * (1024 // a.data.dtype.element_ty.primitive_bitwidth)
        prefetch(row_starts(a, gl.program_id(0)) + column, column < k)
        if len(a.scales) > 0:
            prefetch(a.scales[0] + thread, thread == 0)


@gluon.jit
def _step(total, a, b, of_rows, start, k, C: gl.constexpr):
    """Add 128 products to each warp's sums, which are [warp, b's row, a's row]."""
    SUMS: gl.constexpr = total.type.layout
    DTYPE: gl.constexpr = a.data.dtype.element_ty
    a_words = load_words(a, start, k, C.tile_m)
    a_scales = load_scales(a, start, k, C.tile_m, C.a_block_rows, C.a_block)
    b_words = load_words(b, start, k, C.tile_n)
    if not C.rebases:
        b_scales = load_scales(b, start, k, C.tile_n, C.b_block_rows, C.b_block)
    # Any earlier, and the next kernel's prefetch would compete with these loads.
    if k - start <= 128 * gl.num_warps():
        start_next_kernel()

    if C.rule == "none":
        x = unpack(a_words, DTYPE, False)
    else:
        x, a_scales = quantize(a_words, DTYPE, of_rows, C)
    if C.rebases:  # Until here it needs all the registers.
        b_scales = load_scales(b, start, k, C.tile_n, C.b_block_rows, C.b_block)
    left = operand_of(
        unpack(b_words, b.data.dtype.element_ty, False), b_scales, C.b_block, C.element
    )
    right = operand_of(x, a_scales, C.a_block, C.element).permute((0, 2, 1))
    WORD: gl.constexpr = 32 // left.dtype.primitive_bitwidth
    left = gl.convert_layout(left, gl.DotOperandLayout(0, SUMS, WORD), assert_trivial=True)
    right = gl.convert_layout(right, gl.DotOperandLayout(1, SUMS, WORD), assert_trivial=True)
    if C.a_block == 128 or C.b_block == 128:
        factor = gl.full((1, 1, 1), 1.0, gl.float32, SUMS)
        if C.a_block == 128:
            factor *= _for_sums(a_scales, 2, SUMS)
        if C.b_block == 128:
            factor *= _for_sums(b_scales, 1, SUMS)
        return gl.fma(mma_v2(left, right, gl.zeros_like(total)), factor, total)
    else:
        return mma_v2(left, right, total)


@gluon.jit
def _for_sums(scales, DIMENSION: gl.constexpr, SUMS: gl.constexpr):
    flat = scales.reshape((scales.shape[0], scales.shape[1]))
    OTHER: gl.constexpr = 3 - DIMENSION
    return gl.expand_dims(gl.convert_layout(flat, gl.SliceLayout(OTHER, SUMS)), OTHER)


@gluon.jit
def _whole_scales(a, b, row, column, C: gl.constexpr):
    """The stored scales that span all of K, or 1."""
    of_a = gl.full((1, 1), 1.0, gl.float32, row.type.layout)
    of_b = of_a
    if len(a.scales) > 0 and C.a_block == 0:
        of_a = gl.load(a.scales[0] + row * C.a_block_rows * a.scale_stride, row < a.rows)
    if C.b_block == 0:
        of_b = gl.load(b.scales[0] + column * C.b_block_rows * b.scale_stride, column < b.rows)
    return of_a, of_b


@gluon.constexpr_function
def _out_layout(tile_n, warps):
    """[warp, b's row, a's row], with every warp's part of a sum in one thread."""
    lanes = min(tile_n, 32)
    return gl.BlockedLayout([1, 1, 1], [1, lanes, 32 // lanes], [1, 1, warps], [1, 2, 0])


@gluon.jit
def _write_tile(a, b, bias, bias_stride, addend, out, n, k, C: gl.constexpr):
    WARPS: gl.constexpr = gl.num_warps()
    PARTS: gl.constexpr = _out_layout(C.tile_n, WARPS)
    OUT: gl.constexpr = gl.SliceLayout(0, PARTS)
    column = (b.first + gl.arange(0, C.tile_n, gl.SliceLayout(1, OUT))[:, None]).to(gl.int64)
    row = (a.first + gl.arange(0, C.tile_m, gl.SliceLayout(0, OUT))[None, :]).to(gl.int64)
    # Where registers allow, these loads hide behind the sum.
    HOLDS: gl.constexpr = C.tile_m == 8 and C.rule == "none" and C.b_block == 0
    if HOLDS:
        row_factor, column_factor = _whole_scales(a, b, row, column, C)
    SURVEYS: gl.constexpr = C.rule != "none" and (C.a_block == 0 or C.rebases)
    of_rows = row_scales(a, k, C) if SURVEYS else ()

    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    total = gl.zeros(
        (WARPS, C.tile_n, C.tile_m), gl.int32 if C.element == "int8" else gl.float32, SUMS
    )
    for start in range(0, k, 128 * WARPS):
        total = _step(total, a, b, of_rows, start, k, C)

    if not HOLDS:
        row_factor, column_factor = _whole_scales(a, b, row, column, C)
    entries = None if bias is None else gl.load(bias + column * bias_stride, column < b.rows)
    if addend is not None:
        term = gl.load(addend + row * n + column, (row < a.rows) & (column < b.rows))
    if C.rule != "none" and C.a_block == 0:
        computed = of_rows[0]  # type: ignore[misc]
        row_factor = gl.convert_layout(computed.reshape((1, C.tile_m)), OUT)
    # Multiplying the scales first lets a huge one and a tiny one cancel.
    y = finished(gl.sum(gl.convert_layout(total, PARTS), 0), row_factor * column_factor, entries)
    y = y.to(out.dtype.element_ty)
    if addend is not None:
        y += term
    gl.store(out + row * n + column, y, (row < a.rows) & (column < b.rows))


@gluon.jit(
    do_not_specialize=[
        *("a_scale_stride", "a_scale_step", "b_scale_stride", "bias_stride"),
        *("number", "m", "n", "k", "second_n", "second_start", "third_n", "third_start"),
    ],
    do_not_specialize_on_alignment=[
        *("a_scale", "b_scale", "bias", "out", "addend"),
        *(f"{part}_{name}" for part in ("second", "third") for name in ("scale", "bias", "out")),
    ],
)
def _few_row_kernel(
    a_data,
    a_pitch,
    a_scale,
    a_scale_stride,
    a_scale_step,
    b_data,
    b_pitch,
    b_scale,
    b_scale_stride,
    b_scale_step,
    bias,
    bias_stride,
    out,
    spans,
    blocks,
    number,
    m,
    n,
    k,
    addend,
    second,
    second_scale,
    second_bias,
    second_out,
    second_n,
    second_start,
    third,
    third_scale,
    third_bias,
    third_out,
    third_n,
    third_start,
    C: gl.constexpr,
):
    """One tile of out [m, n] = a [m, k] @ b [n, k].T; or those down one block of grouped rows.

    From their starts on, the columns are those of a `second` and a `third` weight.
    """
    a_scales = () if a_scale is None else (a_scale,)
    if spans is None:
        first_column, start = gl.program_id(0) * C.tile_n, 0
        if second is not None and first_column >= second_start:
            b_data, b_scale, out, n, start = (
                second,
                second_scale,
                second_out,
                second_n,
                second_start,
            )
            if bias is not None:
                bias = second_bias
        if third is not None and first_column >= third_start:
            b_data, b_scale, out, n, start = third, third_scale, third_out, third_n, third_start
            if bias is not None:
                bias = third_bias
        first_column -= start
        a = Side(a_data, a_pitch, a_scales, a_scale_stride, a_scale_step, 0, m)
        b = Side(b_data, b_pitch, (b_scale,), b_scale_stride, b_scale_step, first_column, n)
        _warm_cache(a, b, k, C)
        wait_for_previous_kernel()
        _write_tile(a, b, bias, bias_stride, addend, out, n, k, C)
    else:
        wait_for_previous_kernel()
        across = gl.cdiv(n, C.tile_n)
        first, end, group = block_at(Tables(spans, blocks, number), gl.program_id(0) // across)
        above = group * n
        column = above + gl.program_id(0) % across * C.tile_n
        b = Side(b_data, b_pitch, (b_scale,), b_scale_stride, b_scale_step, column, above + n)
        for row in range(first, end, C.tile_m):
            a = Side(a_data, a_pitch, a_scales, a_scale_stride, a_scale_step, row, end)
            _write_tile(a, b, bias, bias_stride, None, out - above, n, k, C)


_MATMUL = Kernel(_few_row_kernel)
