"""The quantizer: one kernel writes the rowwise copy, the columnwise copy or both, in any format.

A scale that spans more than a tile needs its amax first, from a pass that only reads. One row
as the tile avoids that pass where only the rowwise copy is wanted.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lineal.formats import WHOLE
from lineal.kernels.elements import (
    INFINITY_BITS,
    NAN_BITS,
    NAN_EXPONENT,
    as_float,
    decode,
    encode,
    follow_previous_kernel,
    magnitude_bits,
    rebase_block,
    shifted,
    tile_position,
)
from lineal.kernels.gpu import Gpu
from lineal.kernels.launch import Kernel, Options
from lineal.kernels.plan import plan_quantize
from lineal.operand import Operand, padded_length, present, scale_of

_NO_LIMIT = torch.finfo(torch.float32).max
_NO_COPY = (None, 0, None, 0, 0)


def quantize(
    x: Tensor,
    rowwise: Operand | None,
    columnwise: Operand | None,
    amax_limit: float | None,
    gpu: Gpu,
) -> None:
    if x.stride(0) == 1 and x.stride(1) > 1 and x.shape[0] > 1:
        x, rowwise, columnwise = x.T, columnwise, rowwise
    scaling = present(rowwise or columnwise).scaling
    rows, columns = x.shape
    rebases = scaling.rebased and gpu.family == "hopper"
    plan = plan_quantize(columns, scaling, rebases, columnwise is not None)
    programs = -(-rows // plan.rows) * -(-columns // plan.columns)
    overlaps = gpu.family == "hopper"
    options = Options(plan.warps, launch_pdl=overlaps, maxnreg=plan.registers)
    source = (x, rows, columns, *x.stride())
    tile = (plan.rows, plan.columns, plan.thread_rows, plan.lanes_down, plan.warps_down, plan.group)

    row_amax = column_amax = None
    per_tensor = scaling.rows == WHOLE
    if plan.needs_amax_pass:
        down = 1 if per_tensor else padded_length(rows, 4)
        amax = torch.zeros(1 if per_tensor else down + columns, dtype=torch.int32, device=x.device)
        row_amax = amax if rowwise or per_tensor else None
        column_amax = amax if per_tensor else amax[down:] if columnwise else None
        _AMAX(
            x.get_device(),
            programs,
            options,
            *source,
            row_amax,
            column_amax,
            *tile,
            per_tensor,
            overlaps,
        )
    _QUANTIZE(
        *(x.get_device(), programs, options, *source),
        *(*_destination(rowwise), row_amax, *_destination(columnwise), column_amax),
        _NO_LIMIT if amax_limit is None else amax_limit,
        *(
            *tile,
            scaling.rows,
            scaling.columns,
            scaling.rule,
            rebases,
            plan.compact,
            gpu.has_fp8,
            overlaps,
        ),
    )


def _destination(copy: Operand | None) -> tuple[object, ...]:
    if copy is None:
        return _NO_COPY
    scale = scale_of(copy)
    return copy.data, padded_length(copy.data.shape[1]), scale, *scale.stride()


@gluon.constexpr_function
def _tile_layout(thread_rows, lanes_down, warps_down, warps):
    """A thread holds 8 adjacent columns of adjacent rows, so both copies form in its registers."""
    lanes, warps = [lanes_down, 32 // lanes_down], [warps_down, warps // warps_down]
    return gl.BlockedLayout([thread_rows, 8], lanes, warps, [1, 0])


@gluon.constexpr_function
def _store_layout(columns, warps):
    lanes_across = columns // 16
    return gl.BlockedLayout([1, 16], [32 // lanes_across, lanes_across], [warps, 1], [1, 0])


@gluon.constexpr_function
def _scale_layout(columns, warps):
    """One scale to a thread."""
    lanes_across = min(columns, 32)
    return gl.BlockedLayout([1, 1], [32 // lanes_across, lanes_across], [warps, 1], [1, 0])


@gluon.jit
def _indices(
    first_row, first_column, ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr
):
    row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    column = first_column + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return row[:, None], column[None, :]


@gluon.jit
def _load_tile(
    x,
    rows,
    columns,
    row_stride,
    column_stride,
    index,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    LAYOUT: gl.constexpr,
    GROUP: gl.constexpr,
):
    down, across = tile_position(index, gl.cdiv(rows, ROWS), gl.cdiv(columns, COLUMNS), GROUP)
    row, column = _indices(down * ROWS, across * COLUMNS, ROWS, COLUMNS, LAYOUT)
    pointers = x + row.to(gl.int64) * row_stride + column.to(gl.int64) * column_stride
    tile = gl.load(pointers, (row < rows) & (column < columns), 0.0).to(gl.float32)
    return tile, down * ROWS, across * COLUMNS


@gluon.jit
def _raise_amax(amax, magnitudes, first, length, AXIS: gl.constexpr):
    """A maximum of integers gives the same bits in any order."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    largest = gl.convert_layout(gl.max(magnitudes, AXIS), LAYOUT)
    index = first + gl.arange(0, largest.shape[0], LAYOUT)
    gl.atomic_max(amax + index, largest, index < length, sem="relaxed")


@gluon.jit(do_not_specialize=["rows"])
def _amax_kernel(
    x,
    rows,
    columns,
    row_stride,
    column_stride,
    row_amax,
    column_amax,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    THREAD_ROWS: gl.constexpr,
    LANES_DOWN: gl.constexpr,
    WARPS_DOWN: gl.constexpr,
    GROUP: gl.constexpr,
    PER_TENSOR: gl.constexpr,
    OVERLAPS: gl.constexpr,
):
    """Raise the zeroed amax of each row, each column or the whole tensor by one tile."""
    follow_previous_kernel(OVERLAPS)
    LAYOUT: gl.constexpr = _tile_layout(THREAD_ROWS, LANES_DOWN, WARPS_DOWN, gl.num_warps())
    tile, first_row, first_column = _load_tile(
        x, rows, columns, row_stride, column_stride, gl.program_id(0), ROWS, COLUMNS, LAYOUT, GROUP
    )
    magnitudes = magnitude_bits(tile)
    if PER_TENSOR:
        gl.atomic_max(row_amax, gl.max(magnitudes.reshape((ROWS * COLUMNS,)), 0), sem="relaxed")
    else:
        if row_amax is not None:
            _raise_amax(row_amax, magnitudes, first_row, rows, 1)
        if column_amax is not None:
            _raise_amax(column_amax, magnitudes, first_column, columns, 0)


@gluon.jit
def _scale_rule(amax_bits, limit, RULE: gl.constexpr):
    """The scale to store (fp32, or an exponent) and its inverse; see `reference._quantized`."""
    finite = amax_bits < INFINITY_BITS
    bits = gl.minimum(amax_bits, magnitude_bits(limit))
    if RULE == "fp32":
        scale = gl.maximum(magnitude_bits(gl.div_rn(as_float(bits), 448.0)), 1 << 23)  # 2^-126
        scale = as_float(gl.where(finite, scale, NAN_BITS))
        inverse = gl.div_rn(1.0, scale)
    else:
        if RULE == "round-down":
            exponent = gl.maximum((bits >> 23) - 8, 0)
        else:
            target = magnitude_bits(as_float(bits) * (1 / 448))
            exponent = gl.where(target <= 1 << 22, 0, (target + 0x7FFFFF) >> 23)  # 2^-127
        scale = gl.where(finite, exponent, NAN_EXPONENT)
        inverse = as_float(gl.where(finite, (254 - exponent) << 23, NAN_BITS))
    return scale, inverse


@gluon.jit
def _split_blocks(tile, BLOCK_COLUMNS: gl.constexpr):
    """[row, block, element]. A block that spans whole rows has one piece in the tile."""
    WIDTH: gl.constexpr = BLOCK_COLUMNS if BLOCK_COLUMNS else tile.shape[1]
    return tile.reshape((tile.shape[0], tile.shape[1] // WIDTH, WIDTH))


@gluon.jit
def _block_amax(blocks, BLOCK_ROWS: gl.constexpr):
    amax = gl.max(magnitude_bits(blocks), 2)
    if BLOCK_ROWS > 1:
        amax = gl.maximum(amax, gl.max(amax, 0)[None, :])
    return amax


@gluon.jit
def _write_copy(
    blocks,
    amax,
    first_row,
    first_column,
    rows,
    columns,
    data,
    pitch,
    scales,
    scale_row_stride,
    scale_column_stride,
    whole_amax,
    limit,
    BLOCK_ROWS: gl.constexpr,
    BLOCK_COLUMNS: gl.constexpr,
    RULE: gl.constexpr,
    REBASES: gl.constexpr,
    COMPACT: gl.constexpr,
    HAS_FP8: gl.constexpr,
    DATA_LAYOUT: gl.constexpr,
):
    """Quantize a tile in blocks along its rows, and store its bytes and scales."""
    ROWS: gl.constexpr = blocks.shape[0]
    ACROSS: gl.constexpr = blocks.shape[1]
    WIDTH: gl.constexpr = blocks.shape[2]
    COLUMNS: gl.constexpr = ACROSS * WIDTH
    PER_BLOCK: gl.constexpr = gl.SliceLayout(2, blocks.type.layout)
    # Many threads share each block. In the compact layout only one of them works out its scale.
    SCALES: gl.constexpr = _scale_layout(ACROSS, gl.num_warps()) if COMPACT else PER_BLOCK
    row, block = _indices(first_row, first_column // WIDTH, ROWS, ACROSS, SCALES)

    if whole_amax is not None:
        row_amax = gl.load(whole_amax + row * BLOCK_ROWS, row < rows, 0)
    if whole_amax is not None and BLOCK_COLUMNS == 0:
        amax = row_amax
    else:
        amax = gl.convert_layout(amax, SCALES)
        if REBASES and whole_amax is None:
            row_amax = gl.max(amax, 1)[:, None]

    scale, inverse = _scale_rule(amax, limit, RULE)
    codes = encode(blocks * gl.convert_layout(inverse, PER_BLOCK)[:, :, None], HAS_FP8)
    if REBASES:
        rounded_amax = decode(encode(as_float(amax) * inverse, True), True).to(gl.float32)
        scale, factor = rebase_block(rounded_amax, scale, _scale_rule(row_amax, limit, RULE)[0])
        codes = shifted(codes, gl.convert_layout(factor, PER_BLOCK)[:, :, None])

    if BLOCK_ROWS == 0:
        scale_row, owns = row, row == 0
    else:
        scale_row, owns = row // BLOCK_ROWS, (row % BLOCK_ROWS == 0) & (row < rows)
    owns = owns & (block * WIDTH < (columns if BLOCK_COLUMNS else 1))
    scales += scale_row.to(gl.int64) * scale_row_stride + block.to(gl.int64) * scale_column_stride
    gl.store(scales, scale.to(scales.dtype.element_ty), owns)

    row, column = _indices(first_row, first_column, ROWS, COLUMNS, DATA_LAYOUT)
    codes = gl.convert_layout(codes.reshape((ROWS, COLUMNS)), DATA_LAYOUT)
    # Rows are padded to `pitch`, a multiple of 16, which keeps the stores whole vectors.
    gl.store(data + row.to(gl.int64) * pitch + column, codes, (row < rows) & (column < pitch))


@gluon.jit(
    do_not_specialize=[
        "rows",
        "rowwise_scale_row_stride",
        "rowwise_scale_column_stride",
        "columnwise_scale_row_stride",
        "columnwise_scale_column_stride",
    ]
)
def _quantize_kernel(
    x,
    rows,
    columns,
    row_stride,
    column_stride,
    rowwise,
    rowwise_pitch,
    rowwise_scales,
    rowwise_scale_row_stride,
    rowwise_scale_column_stride,
    row_amax,
    columnwise,
    columnwise_pitch,
    columnwise_scales,
    columnwise_scale_row_stride,
    columnwise_scale_column_stride,
    column_amax,
    limit,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    THREAD_ROWS: gl.constexpr,
    LANES_DOWN: gl.constexpr,
    WARPS_DOWN: gl.constexpr,
    GROUP: gl.constexpr,
    BLOCK_ROWS: gl.constexpr,
    BLOCK_COLUMNS: gl.constexpr,
    RULE: gl.constexpr,
    REBASES: gl.constexpr,
    COMPACT: gl.constexpr,
    HAS_FP8: gl.constexpr,
    OVERLAPS: gl.constexpr,
):
    """Read one tile of x [rows, columns] once, and write it to each copy that is not None."""
    follow_previous_kernel(OVERLAPS)
    LAYOUT: gl.constexpr = _tile_layout(THREAD_ROWS, LANES_DOWN, WARPS_DOWN, gl.num_warps())
    index = gl.program_id(0)
    if row_amax is not None or column_amax is not None:
        # Start with what the amax pass read last, which is still in L2.
        index = gl.num_programs(0) - 1 - index
    tile, first_row, first_column = _load_tile(
        x, rows, columns, row_stride, column_stride, index, ROWS, COLUMNS, LAYOUT, GROUP
    )
    # Both maxima come first, which frees the magnitudes' registers. Unused ones cost nothing.
    along = _split_blocks(tile, BLOCK_COLUMNS)
    along_amax = _block_amax(along, BLOCK_ROWS)
    if columnwise is not None:
        down = _split_blocks(tile.permute((1, 0)), BLOCK_COLUMNS)
        down_amax = _block_amax(down, BLOCK_ROWS)
    if rowwise is not None:
        _write_copy(
            along,
            along_amax,
            first_row,
            first_column,
            rows,
            columns,
            rowwise,
            rowwise_pitch,
            rowwise_scales,
            rowwise_scale_row_stride,
            rowwise_scale_column_stride,
            row_amax,
            limit,
            BLOCK_ROWS,
            BLOCK_COLUMNS,
            RULE,
            REBASES,
            COMPACT,
            HAS_FP8,
            LAYOUT,
        )
    if columnwise is not None:
        _write_copy(
            down,
            down_amax,
            first_column,
            first_row,
            columns,
            rows,
            columnwise,
            columnwise_pitch,
            columnwise_scales,
            columnwise_scale_row_stride,
            columnwise_scale_column_stride,
            column_amax,
            limit,
            BLOCK_ROWS,
            BLOCK_COLUMNS,
            RULE,
            REBASES,
            COMPACT,
            HAS_FP8,
            _store_layout(ROWS, gl.num_warps()),
        )


_AMAX = Kernel(_amax_kernel)
_QUANTIZE = Kernel(_quantize_kernel)
