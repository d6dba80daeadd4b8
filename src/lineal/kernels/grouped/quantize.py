"""The quantizer for many matrices at once: each weight of a stack, or each block of grouped rows.

A program finds its matrix, moves every pointer there, and goes on as for a single one.

With one scale a row, a survey walks down whole rows. It writes the rowwise copy and finds the amax
of each column, so each copy takes one pass, and the second may wait for backward.
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lineal.core.groups import Groups, Rows
from lineal.core.operand import Copies, Operand, padded_length, present, scale_of
from lineal.kernels import fp4
from lineal.kernels.dequantize import dequantize
from lineal.kernels.elements import (
    NO_LIMIT,
    follow_previous_kernel,
    magnitude_bits,
    scale_rule,
)
from lineal.kernels.gpu import gpu_for
from lineal.kernels.grouped.fronts import Front, read, read_ahead, rows_from
from lineal.kernels.groups import BLOCK, Tables, block_at, group_arguments, rows_in_use
from lineal.kernels.launch import Kernel, Options
from lineal.kernels.quantize import load_tile
from lineal.kernels.tile_plan import QuantizePlan, plan_group_tiles, plan_survey
from lineal.kernels.tiles import (
    SCALE_STRIDES,
    codes_of,
    copy_arguments,
    copy_of,
    raise_amax,
    raise_amaxes,
    source_of,
    tile_at,
    tile_config,
    to_quantize,
    write_copies,
)

_SURVEYED_ROWS = 16
"""A program's rows, which share one atomic for each column. More leave a longer last wave."""


def quantize_rows(
    rows: Rows,
    groups: Groups,
    rowwise: Operand | None,
    columnwise: Operand | None,
    dweights: Tensor | None,
) -> None:
    _quantize(rows, groups, (rowwise, columnwise), None, dweights)


def quantize_stack(
    stack: Tensor, rowwise: Operand | None, columnwise: Operand | None, column_amax: Tensor | None
) -> None:
    if present(rowwise or columnwise).scaling.is_packed:
        fp4.quantize(stack.resolve_neg(), rowwise, columnwise)
        return
    if column_amax is None and stack.stride(1) == 1 and stack.stride(2) > 1:
        stack, rowwise, columnwise = stack.mT, columnwise, rowwise
    _quantize(Rows(stack.resolve_neg()), None, (rowwise, columnwise), column_amax)


def transpose_stack(operand: Operand, number: int, out: Operand) -> None:
    data = operand.data.unflatten(0, (number, -1))
    if operand.scaling.power_of_two or operand.scaling.run > 1:
        shape = *data.shape[:2], len(out.data) // number
        values = torch.empty(shape, dtype=torch.bfloat16, device=data.device)
        dequantize(operand, values.flatten(0, 1), gpu_for(data))
        quantize_stack(values, None, out, None)
    else:
        _quantize(Rows(data), None, (None, out), x_scales=scale_of(operand).contiguous())


def _quantize(
    source: Rows,
    groups: Groups | None,
    copies: Copies,
    column_amax: Tensor | None = None,
    dweights: Tensor | None = None,
    x_scales: Tensor | None = None,
) -> None:
    """Without `groups` the source's matrix is a stack, and with `x_scales` one in FP8."""
    matrix, tokens, places, activation, *gating, _ = source
    matrix = matrix.contiguous() if activation else matrix
    (rowwise, columnwise), gpu = copies, gpu_for(matrix)
    scaling, results = present(rowwise or columnwise).scaling, source.results
    number, rows, width = matrix.shape if groups is None else (groups.number, *source.shape)
    columns, strides = width // results, (0, *matrix.stride())[-3:]

    # Each pass starts with what the kernel before it touched last, which is still in L2.
    directions = itertools.cycle((1, 0))

    def launch(plan: QuantizePlan, walk: int, copies: Copies, *rest: Tensor | None) -> None:
        """A program takes one tile, or in a survey `walk` rows. `rest`: amaxes, and `dweights`."""
        by_block = groups is not None and (copies[1] is not None or rest[1] is not None)
        matrices, height = (number if groups is None else 1), rows
        if groups is not None and by_block:
            matrices, height = len(groups.blocks), BLOCK.value
        each = -(-height // (walk or plan.rows)) * -(-columns // plan.columns)
        config, picks = tile_config(plan, scaling, gpu), (tokens, None, None)
        if walk and places is not None:
            picks, each = (None, places, places.shape[1]), -(-len(places) // walk)
        front = matrix, *strides, x_scales, *picks, activation, results, *gating
        _QUANTIZE(
            *(matrix.get_device(), matrices * each),
            Options(plan.warps, 1, config.overlaps, plan.registers),
            *(*front, rest[2], *group_arguments(groups), by_block, each, rows, columns),
            *(*copy_arguments(copies[0]), rest[0], *copy_arguments(copies[1]), rest[1]),
            *(NO_LIMIT, next(directions), walk, config),
        )

    def zeros(size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.int32, device=matrix.device)

    amaxes: list[Any] = [None, None if column_amax is None else column_amax.view(torch.int32)]
    survey = plan_survey(columns, scaling, results) if x_scales is None else None
    # Gathered tiles go down strips of columns, which stay in L2 as whole rows would not.
    surveys_columns = columnwise is not None and column_amax is None and tokens is None
    surveys_columns &= not scaling.rotation
    if survey is not None and (rowwise is not None or surveys_columns):
        amaxes[1] = zeros(number * width) if surveys_columns else amaxes[1]
        launch(
            survey, 1 if amaxes[1] is None else _SURVEYED_ROWS, (rowwise, None), *amaxes, dweights
        )
        rowwise = dweights = None
    if rowwise is None and columnwise is None:
        return
    only_gathers = rowwise is None and tokens is not None and matrix.itemsize == 2
    tiles = plan_group_tiles(scaling, results, only_gathers, gpu)
    if tiles.needs_amax_pass and amaxes[1] is None:
        split = padded_length(len(rowwise.data), 4) if rowwise else 0
        room = zeros(split + number * width)
        amaxes = [room if rowwise else None, room[split:] if columnwise else None]
        launch(tiles, 0, (None, None), *amaxes, None)
    launch(tiles, 0, (rowwise, columnwise), *amaxes, dweights)


@gluon.jit
def _store_rows(copy, codes, scale, row, exists, column, columns):
    data, pitch, scales = copy[:3]
    gl.store(scales + row, scale, exists)
    # Rows are padded to `pitch`, a multiple of 16, which keeps the stores whole vectors.
    inside = exists[:, None] & (column < (pitch if len(codes) == 1 else columns))
    for result in gl.static_range(len(codes)):
        gl.store(data + row[:, None] * pitch + result * columns + column, codes[result], inside)


@gluon.jit
def _survey(
    front,
    first,
    end,
    columns,
    copy,
    targets,
    amax,
    limit,
    ACTIVATION: gl.constexpr,
    RESULTS: gl.constexpr,
    C: gl.constexpr,
):
    """Quantize these whole rows into `copy`, and raise each column's `amax`. Either may be ().

    With `targets`, the rows are tokens, and each goes to all its places that are in a group.
    """
    _, _, column, inside = tile_at(first // C.rows, end, columns, C)
    largest = (gl.zeros_like(inside.to(gl.int32)),) * RESULTS
    AHEAD: gl.constexpr = 1 if len(front.gating) == 0 else 2
    if len(amax) > 0:
        for ahead in gl.static_range(1, AHEAD):
            read_ahead(front, first + ahead * C.rows, end, columns, C)
    for start in range(first, end, C.rows):
        if len(amax) > 0:
            read_ahead(front, start + AHEAD * C.rows, end, columns, C)
        tiles = read(front, start, column, end, columns, ACTIVATION, RESULTS, C)
        values, magnitudes, raised = (), (), ()
        for result in gl.static_range(len(tiles)):
            values += (to_quantize(source_of(tiles[result], C), C),)
            magnitudes += (magnitude_bits(values[result]),)
            if len(amax) > 0:
                raised += (gl.maximum(largest[result], magnitudes[result]),)
        if len(amax) > 0:
            largest = raised
        if len(copy) > 0:
            in_row = gl.maximum(magnitudes[0], magnitudes[len(front.dh)])  # type: ignore[misc]
            scale, inverse = scale_rule(gl.max(in_row, 1), limit, C.rule)
            row, codes = rows_from(start, column, C).to(gl.int64), ()
            scale = gl.convert_layout(scale, row.type.layout)
            for result in gl.static_range(1 + len(front.dh)):
                own = codes_of(values[result], inverse[:, None], C)
                codes += (gl.convert_layout(own, column.type.layout),)
            if len(targets) == 0:
                _store_rows(copy, codes, scale, row, row < end, column, columns)
            else:
                places, top, total = targets
                for slot in range(top):
                    place = gl.load(places + row * top + slot, row < end, -1).to(gl.int64)
                    _store_rows(
                        copy, codes, scale, place, (place >= 0) & (place < total), column, columns
                    )
    if len(amax) > 0:
        for result in gl.static_range(len(largest)):
            of_result = amax[0] + result * columns
            raise_amax(of_result, largest[result], 0, columns, 0, len(front.gating) == 0)


@gluon.jit
def _moved(pointer, distance):
    """An optional pointer as a tuple, which can be passed on inside another."""
    if pointer is None:
        return ()
    else:
        return (pointer + distance,)


@gluon.jit(do_not_specialize=["backwards", "top", "number", "each", "rows", *SCALE_STRIDES])
def _quantize_groups_kernel(
    matrix,
    matrix_stride,
    row_stride,
    column_stride,
    x_scales,
    tokens,
    places,
    top,
    ACTIVATION: gl.constexpr,
    RESULTS: gl.constexpr,
    weights,
    slots,
    dh,
    dweights,
    spans,
    blocks,
    number,
    BY_BLOCK: gl.constexpr,
    each,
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
    backwards,
    WALK: gl.constexpr,
    C: gl.constexpr,
):
    """One of a matrix's `each` tiles or walks. A tile without a copy is the amax pass."""
    follow_previous_kernel(C.overlaps)
    WRITES: gl.constexpr = rowwise is not None or columnwise is not None
    program = gl.where(backwards != 0, gl.num_programs(0) - 1 - gl.program_id(0), gl.program_id(0))
    if tokens is not None:
        strips = gl.cdiv(columns, C.columns)
        length = gl.num_programs(0) // strips
        program = program % length * strips + program // length
    which, index = program // each, program % each
    if spans is None:
        first, height, group = which.to(gl.int64) * rows, rows, which
    elif places is not None:
        first, height, group = gl.to_tensor(0), rows // top, which
    elif BY_BLOCK:
        first, end, group = block_at(Tables(spans, blocks, number), which)
        height = end - first
    else:
        first, height, group = gl.to_tensor(0), rows_in_use(Tables(spans, blocks, number)), which
    if height <= index * WALK:
        return

    first, group, width = first.to(gl.int64), group.to(gl.int64), columns * RESULTS
    if tokens is None:
        matrix += group * matrix_stride if spans is None else first * row_stride
    if dweights is not None and WALK == 0:
        dweights += (index % gl.cdiv(columns, C.columns)).to(gl.int64) * rows
    gating = () if weights is None else (weights, slots + first)
    outer, terms = _moved(dh, first * columns), _moved(dweights, first)
    front = Front(matrix, row_stride, column_stride, _moved(tokens, first), gating, outer, terms)
    if row_amax is not None:
        row_amax += first
    if column_amax is not None:
        column_amax += group * width
    if rowwise is not None:
        rowwise += first * rowwise_pitch
        rowwise_scales += first // C.block_rows * rowwise_scale_stride
    if columnwise is not None:
        columnwise += group * width * columnwise_pitch if spans is None else which * BLOCK
        if spans is None:
            columnwise_scales += group * width // C.block_rows * columnwise_scale_stride
        else:
            across = which.to(gl.int64) * (BLOCK // C.block_columns) if C.block_columns else group
            columnwise_scales += across * columnwise_scale_step
    along = copy_of(
        rowwise, rowwise_pitch, rowwise_scales, rowwise_scale_stride, rowwise_scale_step, row_amax
    )
    down = copy_of(
        columnwise,
        columnwise_pitch,
        columnwise_scales,
        columnwise_scale_stride,
        columnwise_scale_step,
        column_amax,
    )

    if WALK > 0:
        last, amax = gl.minimum(index * WALK + WALK, height), _moved(column_amax, 0)
        targets = (
            () if places is None else (places, top, rows_in_use(Tables(spans, blocks, number)))
        )
        _survey(
            front, index * WALK, last, columns, along, targets, amax, limit, ACTIVATION, RESULTS, C
        )
    else:
        origin, _, column, _ = tile_at(index, height, columns, C)
        if x_scales is None:
            tiles = read(front, origin[0], column, height, columns, ACTIVATION, RESULTS, C)
        else:
            in_row = gl.cdiv(columns, C.block_columns) if C.block_columns else 1
            x_scales += first // C.block_rows * in_row
            tiles = load_tile(matrix, x_scales, rows, columns, row_stride, 1, index, C)[:1]
        for result in gl.static_range(len(tiles)):
            tile, at = tiles[result], (origin[0], origin[1] + result * columns)
            if WRITES:
                write_copies(source_of(tile, C), at, height, width, along, down, limit, C)
            else:
                raise_amaxes(source_of(tile, C), at, height, width, row_amax, column_amax, C)


_QUANTIZE = Kernel(_quantize_groups_kernel)
