"""The functions of `norm_reference`, on a GPU. A program holds whole rows.

All tensors are contiguous. The weight's gradient sums over the rows, so in backward a few programs
each go through many tiles and keep their own sums, which a second launch adds in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lineal.core.formats import SCALINGS
from lineal.core.operand import Operand
from lineal.kernels.elements import NO_LIMIT, follow_previous_kernel, prefetch
from lineal.kernels.gpu import gpu_for
from lineal.kernels.launch import Kernel, Options
from lineal.kernels.tile_plan import (
    LONGEST_SUMMED_ROW,
    RESIDENT_WARPS,
    plan_norm_gradient,
    plan_rows,
)
from lineal.kernels.tiles import (
    copy_arguments,
    copy_of,
    source_of,
    tile_at,
    tile_config,
    write_copies,
)

_TOTAL_TILE = (128, 32)
"""A tile of the programs' sums is one cache line wide, so that many programs share the adding."""
_ROOMY = gl.constexpr(LONGEST_SUMMED_ROW)
"""Up to here the registers let all loads go before a row's sum, which waits for the other warps."""


def quantize_normed(
    x: Tensor,
    addend: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    form: str,
    out: Tensor,
    statistics: Tensor,
    stream: Tensor | None,
    rowwise: Operand | None,
) -> None:
    (rows, columns), gpu = x.shape, gpu_for(x)
    scaling = rowwise.scaling if rowwise else SCALINGS["row"]
    plan = plan_rows(columns, scaling, gpu)
    config = tile_config(plan, scaling, gpu)
    _NORM(
        x.get_device(),
        -(-rows // plan.rows),
        Options(plan.warps, 1, config.overlaps),
        *(x, addend, rows, columns, weight, bias, float(eps), form, out, statistics, stream),
        *(*copy_arguments(rowwise), NO_LIMIT, config),
    )


def write_norm_gradients(
    x: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    dy: Tensor,
    dstream: Tensor | None,
    form: str,
    outs: list[Tensor | None],
) -> None:
    (rows, columns), gpu, (dx, *totals) = x.shape, gpu_for(x), outs
    has_sums = any(total is not None for total in totals)
    plan = plan_norm_gradient(columns, has_sums, gpu)
    config, device = tile_config(plan, SCALINGS["row"], gpu), x.get_device()
    down, across = -(-rows // plan.rows), -(-columns // plan.columns)
    if across > 1 and dx is not None:
        write_norm_gradients(x, statistics, weight, dy, dstream, form, [dx, None, None])
        dx = dstream = None
    if has_sums:
        down = min(down, gpu.multiprocessors * RESIDENT_WARPS // (plan.warps * across))
    sums = [
        None if total is None else x.new_empty((down, columns), dtype=torch.float32)
        for total in totals
    ]
    options = Options(plan.warps, 1, config.overlaps, plan.registers)
    source = x, statistics, weight, dy, dstream, rows, columns, form
    _GRADIENT(device, down * across, options, *source, dx, *sums, config)
    if has_sums:
        programs, options = -(-columns // _TOTAL_TILE[1]), Options(8, 1, config.overlaps)
        constants = *_TOTAL_TILE, config.overlaps
        _TOTAL(device, programs, options, *sums, down, columns, *totals, *constants)


@gluon.jit
def load_statistics(statistics, first_row, rows, tile, FORM: gl.constexpr):
    """For each row of `tile`, its inverse root mean square and the mean that the norm takes off."""
    # A column of the tile's own layout would be loaded once for each element of a thread.
    row = first_row.to(gl.int64) + gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))
    if FORM == "centred":
        pair = statistics + 2 * row
        return gl.load(pair, row < rows, 0.0)[:, None], gl.load(pair + 1, row < rows, 0.0)[:, None]
    else:
        return gl.load(statistics + row, row < rows, 0.0)[:, None], 0.0


@gluon.jit
def normed(
    centred, inverse, weight, bias, column, columns, FORM: gl.constexpr, DTYPE: gl.constexpr
):
    """The norm's result for any tile of its fp32 input, less the mean."""
    values = centred * inverse
    if FORM == "round-first":
        values = values.to(DTYPE).to(gl.float32)
    values = _times_gain(values, weight, column, columns, FORM)
    if bias is not None:
        values += gl.load(bias + column, column < columns, 0.0).to(gl.float32)
    return values.to(DTYPE)


@gluon.jit
def _times_gain(values, weight, column, columns, FORM: gl.constexpr):
    if weight is not None:
        gain = gl.load(weight + column, column < columns, 0.0).to(gl.float32)
        if FORM == "one-plus":
            gain += 1.0
        values *= gain
    return values


@gluon.jit
def _row_mean(values, columns):
    return gl.sum(values, 1)[:, None] / columns


@gluon.jit
def _warm(vector, columns, C: gl.constexpr):
    """A decoding step would wait for it to come from memory, after the row's sum."""
    if vector is not None:
        LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
        first = 32 * gl.arange(0, C.columns // 32, LAYOUT)
        prefetch(vector + first, (first < columns) & (gl.program_id(0) == 0))


@gluon.jit(do_not_specialize=["rows", "scale_stride", "scale_step"])
def _norm_kernel(
    x,
    addend,
    rows,
    columns,
    weight,
    bias,
    eps,
    FORM: gl.constexpr,
    out,
    statistics,
    stream,
    data,
    pitch,
    scales,
    scale_stride,
    scale_step,
    limit,
    C: gl.constexpr,
):
    origin, row, column, inside = tile_at(gl.program_id(0), rows, columns, C)
    _warm(weight, columns, C)
    _warm(bias, columns, C)
    follow_previous_kernel(C.overlaps)
    offset = row * columns + column
    values = gl.load(x + offset, inside, 0.0).to(gl.float32)
    if addend is not None:
        values += gl.load(addend + offset, inside, 0.0).to(gl.float32)
        rounded = values.to(stream.dtype.element_ty)
        gl.store(stream + offset, rounded, inside)
        values = rounded.to(gl.float32)
    own = statistics + row * (2 if FORM == "centred" else 1)
    if FORM == "centred":
        mean = _row_mean(values, columns)
        gl.store(own + 1, mean, row < rows)
        values = gl.where(inside, values - mean, 0.0)
    inverse = gl.rsqrt(_row_mean(values * values, columns) + eps)
    gl.store(own, inverse, row < rows)
    result = normed(values, inverse, weight, bias, column, columns, FORM, out.dtype.element_ty)
    gl.store(out + offset, result, inside)
    if data is not None:
        # Without eps, a row of zeros would put NaN in the padding as well.
        tile = gl.where(inside, result, 0.0).to(result.dtype)
        copy = copy_of(data, pitch, scales, scale_stride, scale_step, None)
        write_copies(source_of(tile, C), origin, rows, columns, copy, (), limit, C)


@gluon.jit(do_not_specialize=["rows"])
def _gradient_kernel(
    x,
    statistics,
    weight,
    dy,
    dstream,
    rows,
    columns,
    FORM: gl.constexpr,
    dx,
    weight_sums,
    bias_sums,
    C: gl.constexpr,
):
    """The programs are a multiple of the tiles across, so each one keeps to its columns."""
    follow_previous_kernel(C.overlaps)
    across, first = gl.cdiv(columns, C.columns), gl.program_id(0)
    _, _, _, inside = tile_at(first, rows, columns, C)
    weight_sum = gl.full(inside.shape, 0.0, gl.float32, inside.type.layout)
    bias_sum = weight_sum
    for index in range(first, gl.cdiv(rows, C.rows) * across, gl.num_programs(0)):
        origin, row, column, present = tile_at(index, rows, columns, C)
        offset = row * columns + column
        values, outer = gl.load(x + offset, present, 0.0), gl.load(dy + offset, present, 0.0)
        if dstream is not None and C.columns <= _ROOMY:
            other = gl.load(dstream + offset, present, 0.0)
        inverse, mean = load_statistics(statistics, origin[0], rows, values, FORM)
        normalised, outer = (values.to(gl.float32) - mean) * inverse, outer.to(gl.float32)
        weight_sum += outer * normalised
        bias_sum += outer
        if dx is not None:
            scaled = _times_gain(outer, weight, column, columns, FORM)
            along = _row_mean(scaled * normalised, columns)
            if FORM == "centred":
                scaled -= _row_mean(scaled, columns)
            result = ((scaled - normalised * along) * inverse).to(dx.dtype.element_ty)
            if dstream is not None:
                if C.columns > _ROOMY:
                    other = gl.load(dstream + offset, present, 0.0)
                result = _rounded_sum(result, other).to(dx.dtype.element_ty)
            gl.store(dx + offset, result, present)
    _store_sum(weight_sums, weight_sum, first // across, first % across * C.columns, columns)
    _store_sum(bias_sums, bias_sum, first // across, first % across * C.columns, columns)


@gluon.jit
def _rounded_sum(a, b):
    """In fp32. A plain sum could fuse with the product before it, which autograd's does not."""
    terms = a.to(gl.float32), b.to(gl.float32)
    return gl.inline_asm_elementwise("add.rn.f32 $0, $1, $2;", "=f,f,f", terms, gl.float32, True, 1)


@gluon.jit
def _store_sum(sums, tile, row, first_column, columns):
    if sums is not None:
        total = gl.sum(tile, 0)
        column = first_column + gl.arange(0, total.shape[0], total.type.layout)
        gl.store(sums + row.to(gl.int64) * columns + column, total, column < columns)


@triton.jit
def _write_total(sums, rows, columns, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    if sums is not None:
        column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, rows, ROWS):
            row = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
            inside = (row < rows) & (column < columns)[None, :]
            total += tl.load(sums + row * columns + column[None, :], inside, 0.0)
        tl.store(out + column, tl.sum(total, 0).to(out.dtype.element_ty), column < columns)


@triton.jit(do_not_specialize=["rows"])
def _total_kernel(
    weight_sums,
    bias_sums,
    rows,
    columns,
    dweight,
    dbias,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAPS: tl.constexpr,
):
    follow_previous_kernel(OVERLAPS)
    _write_total(weight_sums, rows, columns, dweight, ROWS, COLUMNS)
    _write_total(bias_sums, rows, columns, dbias, ROWS, COLUMNS)


_NORM = Kernel(_norm_kernel)
_GRADIENT = Kernel(_gradient_kernel)
_TOTAL = Kernel(_total_kernel)
