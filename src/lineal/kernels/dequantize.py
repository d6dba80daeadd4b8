"""Codes to a wider type, with their scales or without."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lineal.core.operand import Operand
from lineal.kernels.elements import (
    ROTATION_GAIN,
    block_scale_value,
    decode,
    decode_e2m1,
    divisor_of,
    follow_previous_kernel,
)
from lineal.kernels.gpu import Gpu
from lineal.kernels.hadamard import rotated, staged
from lineal.kernels.launch import Kernel, Options

_TILE_ROWS, _TILE_COLUMNS = 8, 512
_PROGRAMS_PER_MULTIPROCESSOR = 8
"""Enough loads in flight to fill the memory bus, and few enough that a closed gate is cheap."""


def dequantize(operand: Operand, out: Tensor, gpu: Gpu, gate: Tensor | None = None) -> None:
    """Fill the contiguous `out`, which may include the data's padding, unless `gate` holds 0."""
    data, scale, scaling, _ = operand
    rows, columns = out.shape
    tiles = -(-rows // _TILE_ROWS) * -(-columns // _TILE_COLUMNS)
    overlaps = gpu.family == "hopper"
    _DEQUANTIZE(
        out.get_device(),
        min(tiles, gpu.multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR),
        Options(4, launch_pdl=overlaps),
        *(data, *data.stride(), scale, *((0, 0) if scale is None else scale.stride())),
        *(out, rows, columns, gate, scaling.rows, scaling.columns, scaling.rotation),
        *(scaling.elements_in(1), _TILE_ROWS, _TILE_COLUMNS, gpu.has_fp8, overlaps),
    )


@gluon.jit(do_not_specialize=["rows", "scale_row_stride", "scale_column_stride"])
def _dequantize_kernel(
    data,
    row_stride,
    column_stride,
    scales,
    scale_row_stride,
    scale_column_stride,
    out,
    rows,
    columns,
    gate,
    BLOCK_ROWS: gl.constexpr,
    BLOCK_COLUMNS: gl.constexpr,
    ROTATION: gl.constexpr,
    PACKING: gl.constexpr,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    HAS_FP8: gl.constexpr,
    OVERLAPS: gl.constexpr,
):
    """Tiles are [row, run, 8]. A thread holds whole runs, and a run has one scale in any format."""
    follow_previous_kernel(OVERLAPS)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, 8], [1, 32, 1], [2, 2, 1], [2, 1, 0])
    RUNS: gl.constexpr = gl.SliceLayout(2, LAYOUT)
    tiles_across = gl.cdiv(columns, COLUMNS)
    tiles = gl.cdiv(rows, ROWS) * tiles_across
    if gate is not None:
        tiles *= gl.load(gate)
    within = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        row = tile // tiles_across * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, RUNS))
        run = (
            tile % tiles_across * COLUMNS + gl.arange(0, COLUMNS // 8, gl.SliceLayout(0, RUNS)) * 8
        )
        row, run = row.to(gl.int64)[:, None], run.to(gl.int64)[None, :]
        column = run[:, :, None] + within
        inside = (row < rows)[:, :, None] & (column < columns)
        pointers = data + (row * row_stride)[:, :, None] + column // PACKING * column_stride
        if ROTATION:
            is_stored = (row < rows)[:, :, None] & (column < gl.cdiv(columns, ROTATION) * ROTATION)
            codes = gl.load(pointers, is_stored, 0).to(gl.float32).to(gl.bfloat16)
            sums = rotated(staged(codes.reshape((ROWS, COLUMNS)))).reshape(codes.shape)
            values = gl.convert_layout(sums, LAYOUT) * (1.0 / ROTATION_GAIN)
        elif PACKING == 2:
            values = decode_e2m1(gl.load(pointers, inside) >> (within & 1) * 4).to(gl.float32)
        else:
            values = decode(gl.load(pointers, inside), HAS_FP8).to(gl.float32)
        if scales is not None:
            down = row // BLOCK_ROWS if BLOCK_ROWS else row * 0
            across = run // BLOCK_COLUMNS if BLOCK_COLUMNS else run * 0
            own = scales + down * scale_row_stride + across * scale_column_stride
            stored = gl.load(own, (row < rows) & (run < columns))
            scale = block_scale_value(stored, BLOCK_COLUMNS, HAS_FP8)
            if BLOCK_COLUMNS == 16:
                own = scales + gl.minimum(row, rows - 1) * scale_row_stride
                scale = gl.div_rn(
                    *gl.broadcast(scale, divisor_of(own, scale_column_stride, columns))
                )
            values *= scale[:, :, None]
        gl.store(
            out + (row * columns)[:, :, None] + column, values.to(out.dtype.element_ty), inside
        )


_DEQUANTIZE = Kernel(_dequantize_kernel)
