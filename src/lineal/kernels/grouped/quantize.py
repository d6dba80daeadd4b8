"""The quantizer for many matrices at once: each weight of a stack, or each block of grouped rows.

A program finds its matrix, moves the copies' pointers there, and goes on as for a single one.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lineal.core.formats import SCALINGS
from lineal.core.groups import Groups, Rows
from lineal.core.operand import Operand, padded_length, present, scale_of
from lineal.kernels.dequantize import dequantize
from lineal.kernels.elements import NO_LIMIT, follow_previous_kernel, magnitude_bits
from lineal.kernels.gated import openness, paired
from lineal.kernels.gpu import gpu_for
from lineal.kernels.groups import BLOCK, Tables, block_at, group_arguments, rows_in_use
from lineal.kernels.launch import Kernel, Options
from lineal.kernels.plan import plan_quantize, plan_rows
from lineal.kernels.quantize import load_tile
from lineal.kernels.tiles import (
    SCALE_STRIDES,
    copy_arguments,
    copy_of,
    raise_amax,
    raise_amaxes,
    tile_at,
    tile_config,
    write_copies,
)

_SURVEYED_ROWS = 32
"""A program's rows, which share one atomic for each column."""


class _Front(NamedTuple):
    """The kernel's arguments that say what is quantized; see `Rows` and `load_tile`."""

    matrix: Tensor
    matrix_stride: int
    row_stride: int
    column_stride: int
    x_scales: Tensor | None = None
    x_scales_stride: int | None = None
    tokens: Tensor | None = None
    activation: str = ""
    inner: int | None = None
    weights: Tensor | None = None
    slots: Tensor | None = None
    dh: Tensor | None = None


def quantize_rows(
    rows: Rows,
    groups: Groups,
    rowwise: Operand | None,
    columnwise: Operand | None,
    dweights: Tensor | None,
) -> None:
    matrix, tokens, activation, *gate = rows
    if activation:
        matrix = matrix.contiguous()
    inner = matrix.shape[1] // 2 if activation else None
    front = _Front(matrix, 0, *matrix.stride(), None, None, tokens, activation, inner, *gate)  # type: ignore[call-arg, arg-type]
    _launch(front, groups.number, *rows.shape, groups, rowwise, columnwise, None, dweights)


def quantize_stack(
    stack: Tensor, rowwise: Operand | None, columnwise: Operand | None, column_amax: Tensor | None
) -> None:
    stack = stack.resolve_neg()
    if column_amax is None and stack.stride(1) == 1 and stack.stride(2) > 1:
        stack, rowwise, columnwise = stack.mT, columnwise, rowwise
    if column_amax is not None:
        column_amax = column_amax.view(torch.int32)
        if rowwise is not None:
            return _quantize_and_survey(stack, rowwise, column_amax)
    front = _Front(stack, *stack.stride())
    return _launch(front, *stack.shape, None, rowwise, columnwise, column_amax, None)  # type: ignore[call-arg, arg-type]


def transpose_stack(operand: Operand, number: int, out: Operand) -> None:
    data = operand.data.unflatten(0, (number, -1))
    if operand.scaling.power_of_two:
        values = torch.empty(data.shape, dtype=torch.bfloat16, device=data.device)
        dequantize(operand, values.flatten(0, 1), gpu_for(data))
        return quantize_stack(values, None, out, None)
    scales = scale_of(operand).contiguous()
    front = _Front(data, *data.stride(), scales, scales.numel() // number)  # type: ignore[call-arg, arg-type]
    return _launch(front, *data.shape, None, None, out, None, None)  # type: ignore[call-arg, arg-type]


def _launch(
    front: _Front,
    number: int,
    rows: int,
    columns: int,
    groups: Groups | None,
    rowwise: Operand | None,
    columnwise: Operand | None,
    column_amax: Tensor | None,
    dweights: Tensor | None,
) -> None:
    """`rows` are those of all the groups, or without groups those of each of `number` matrices."""
    gpu, scaling = gpu_for(front.matrix), present(rowwise or columnwise).scaling
    inputs = 1 + (front.inner is not None) + (front.dh is not None)
    plan = plan_quantize(columns, scaling, columnwise is not None, False, gpu, inputs)
    config, by_block = (
        tile_config(plan, scaling, gpu),
        groups is not None and columnwise is not None,
    )
    matrices, height = (number, rows) if groups is None else (1, rows)
    if groups is not None and by_block:
        matrices, height = len(groups.blocks), BLOCK.value
    tiles = -(-height // plan.rows) * -(-columns // plan.columns)
    # A gate's gradient needs a few registers more than the plan allows.
    registers = None if front.activation == "gelu" and front.dh is not None else plan.registers
    options = Options(plan.warps, 1, config.overlaps, registers)

    def launch(copies: tuple[Operand | None, ...], amaxes: list[Any], terms: Tensor | None) -> None:
        _QUANTIZE(
            *(front.matrix.get_device(), matrices * tiles, options, *front, terms),
            *(*group_arguments(groups), by_block, tiles, rows, columns),
            *(*copy_arguments(copies[0]), amaxes[0], *copy_arguments(copies[1]), amaxes[1]),
            *(NO_LIMIT, config),
        )

    amaxes: list[Tensor | None] = [None, column_amax]
    if plan.needs_amax_pass and column_amax is None:
        split = padded_length(len(rowwise.data), 4) if rowwise else 0
        room = torch.zeros(split + number * columns, dtype=torch.int32, device=front.matrix.device)
        amaxes = [room if rowwise else None, room[split:] if columnwise else None]
        launch((None, None), amaxes, None)
    launch((rowwise, columnwise), amaxes, dweights)


def _quantize_and_survey(stack: Tensor, copy: Operand, column_amax: Tensor) -> None:
    gpu, (number, rows, columns) = gpu_for(stack), stack.shape
    plan = plan_rows(columns, SCALINGS["row"], gpu)
    config, parts = tile_config(plan, SCALINGS["row"], gpu), -(-rows // _SURVEYED_ROWS)
    _SURVEY(
        *(stack.get_device(), number * parts, Options(plan.warps, 1, config.overlaps)),
        *(stack, *stack.stride()[:2], rows, columns, *copy_arguments(copy)[:3], column_amax),
        *(NO_LIMIT, _SURVEYED_ROWS, config),
    )


@gluon.jit
def _gated_tile(gate, up, weight, inside, ACTIVATION: gl.constexpr):
    DTYPE: gl.constexpr = gate.dtype.element_ty
    x = gl.load(gate, inside, 0.0).to(gl.float32)
    product = (x * openness(x, ACTIVATION)[0]).to(DTYPE) * gl.load(up, inside, 0.0)
    return paired((product.to(gl.float32) * weight).to(DTYPE))


@gluon.jit
def _gradient_tile(gate, up, dh, weight, inside, is_up, ACTIVATION: gl.constexpr):
    """Gate's gradient, or up's; and each row's term of its routing weight's gradient."""
    DTYPE: gl.constexpr = gate.dtype.element_ty
    factor = paired(gl.load(up, inside & ~is_up, 1.0) * gl.load(dh, inside, 0.0)).to(gl.float32)
    x = gl.load(gate, inside, 0.0).to(gl.float32)
    p, slope = openness(x, ACTIVATION)
    opened = x * p * factor
    tile = gl.where(is_up, opened, (p + x * slope) * factor) * weight
    return paired(tile.to(DTYPE)), gl.sum(gl.where(is_up, 0.0, opened), 1)[:, None]


@gluon.jit(do_not_specialize=["number", "tiles", "rows", "x_scales_stride", *SCALE_STRIDES])
def _quantize_groups_kernel(
    matrix,
    matrix_stride,
    row_stride,
    column_stride,
    x_scales,
    x_scales_stride,
    tokens,
    ACTIVATION: gl.constexpr,
    inner,
    weights,
    slots,
    dh,
    dweights,
    spans,
    blocks,
    number,
    BY_BLOCK: gl.constexpr,
    tiles,
    rows,
    columns,
    rowwise,
    rowwise_pitch,
    rowwise_scales,
    rowwise_scale_stride,
    rowwise_scale_step,
    row_amax,
    columnwise,
    columnwise_pitch,
    columnwise_scales,
    columnwise_scale_stride,
    columnwise_scale_step,
    column_amax,
    limit,
    C: gl.constexpr,
):
    """One of a matrix's `tiles`. Without a copy, this is the amax pass."""
    follow_previous_kernel(C.overlaps)
    WRITES: gl.constexpr = rowwise is not None or columnwise is not None
    # Start with what the kernel before this one touched last, which is still in L2.
    program = gl.num_programs(0) - 1 - gl.program_id(0) if WRITES else gl.program_id(0)
    which, index = program // tiles, program % tiles
    if spans is None:
        first, height, group = which.to(gl.int64) * rows, rows, which
    elif BY_BLOCK:
        first, end, group = block_at(Tables(spans, blocks, number), which)
        height = end - first
    else:
        first, height, group = gl.to_tensor(0), rows_in_use(Tables(spans, blocks, number)), which
    if height <= 0:
        return

    first, group = first.to(gl.int64), group.to(gl.int64)
    if spans is None:
        if x_scales is not None:
            x_scales += group * x_scales_stride
        matrix += group * matrix_stride
        tile, origin = load_tile(
            matrix, x_scales, rows, columns, row_stride, column_stride, index, C
        )
    else:
        origin, row, column, inside = tile_at(index, height, columns, C)
        row, exists = first + row, row < height
        if ACTIVATION == "":
            if tokens is not None:
                row = gl.load(tokens + row, exists, 0).to(gl.int64)
            tile = gl.load(matrix + row * row_stride + column * column_stride, inside, 0.0)
        else:
            slot = gl.load(slots + row, exists, 0)
            weight = gl.load(weights + slot, exists, 0.0).to(gl.float32)
            if dh is None:
                gate = matrix + row * row_stride + column
                tile = _gated_tile(gate, gate + inner, weight, inside, ACTIVATION)
            else:
                is_up = column >= inner
                column -= is_up.to(gl.int64) * inner
                gate, outer = matrix + row * row_stride + column, dh + row * inner + column
                tile, term = _gradient_tile(
                    gate, gate + inner, outer, weight, inside, is_up, ACTIVATION
                )
                if dweights is not None:
                    terms = dweights + (origin[1] // C.columns).to(gl.int64) * rows
                    gl.store(terms + slot, term, exists & (origin[1] < inner))
        tile = tile.to(gl.float32)

    if row_amax is not None:
        row_amax += first
    if column_amax is not None:
        column_amax += group * columns
    if rowwise is not None:
        rowwise += first * rowwise_pitch
        rowwise_scales += first // C.block_rows * rowwise_scale_stride
    if columnwise is not None:
        if spans is None:
            columnwise += group * columns * columnwise_pitch
        else:
            columnwise += which * BLOCK
        if spans is None or C.block_columns == 0:
            columnwise_scales += group * columns // C.block_rows * columnwise_scale_stride
        else:
            columnwise_scales += (
                which.to(gl.int64) * (BLOCK // C.block_columns) * columnwise_scale_step
            )
    if WRITES:
        along = copy_of(
            rowwise,
            rowwise_pitch,
            rowwise_scales,
            rowwise_scale_stride,
            rowwise_scale_step,
            row_amax,
        )
        down = copy_of(
            columnwise,
            columnwise_pitch,
            columnwise_scales,
            columnwise_scale_stride,
            columnwise_scale_step,
            column_amax,
        )
        write_copies(tile, origin, height, columns, along, down, limit, C)
    else:
        raise_amaxes(tile, origin, height, columns, row_amax, column_amax, C)


@gluon.jit(do_not_specialize=["rows"])
def _survey_kernel(
    stack,
    matrix_stride,
    row_stride,
    rows,
    columns,
    data,
    pitch,
    scales,
    column_amax,
    limit,
    ROWS: gl.constexpr,
    C: gl.constexpr,
):
    """Quantize ROWS whole rows, a tile at a time, and raise the amax of each column by them."""
    follow_previous_kernel(C.overlaps)
    parts = gl.cdiv(rows, ROWS)
    group, first = (gl.program_id(0) // parts).to(gl.int64), gl.program_id(0) % parts * ROWS
    end = gl.minimum(first + ROWS, rows)
    copy = copy_of(data + group * rows * pitch, pitch, scales + group * rows, 1, 0, None)
    _, row, column, inside = tile_at(first // C.rows, end, columns, C)
    pointers = stack + group * matrix_stride + row * row_stride + column
    loaded = gl.load(pointers, inside, 0.0)
    largest = gl.zeros_like(loaded.to(gl.int32))
    for start in range(first, end, C.rows):
        tile, ahead = loaded.to(gl.float32), (start - first + C.rows).to(gl.int64)
        # The next tile is on its way while this one is reduced.
        loaded = gl.load(pointers + ahead * row_stride, inside & (row + ahead < end), 0.0)
        largest = gl.maximum(largest, magnitude_bits(tile))
        write_copies(tile, (start, gl.to_tensor(0)), end, columns, copy, (), limit, C)
    raise_amax(column_amax + group * columns, largest, 0, columns, 0)


_QUANTIZE = Kernel(_quantize_groups_kernel)
_SURVEY = Kernel(_survey_kernel)
