"""What the quantizing kernels share: from a tile in registers to its copies in any format.

A scale that spans more than a tile needs its amax first, from a pass that only reads. One row
as the tile avoids that pass where only the rowwise copy is wanted.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lineal.core.formats import WHOLE, Scaling
from lineal.core.operand import Operand, padded_length, scale_of
from lineal.kernels.elements import (
    as_float,
    decode,
    encode,
    encode_integer,
    magnitude_bits,
    rebase_block,
    scale_rule,
    shifted,
)
from lineal.kernels.gpu import Gpu
from lineal.kernels.hadamard import rotated, staged
from lineal.kernels.launch import Constants
from lineal.kernels.tile_plan import QuantizePlan

SCALE_STRIDES = [
    f"{copy}_scale_{name}" for copy in ("rowwise", "columnwise") for name in ("stride", "step")
]
"""Kernel arguments that change with the token count, and must not cause a compile."""


@dataclass(frozen=True, eq=False)
class TileConfig(Constants):
    """All that is fixed when the kernels compile; see `QuantizePlan` and `Scaling`."""

    rows: int
    columns: int
    thread_rows: int
    lanes_down: int
    warps_down: int
    block_rows: int
    block_columns: int
    rule: str
    rebases: bool
    has_fp8: bool
    overlaps: bool


@functools.cache
def tile_config(plan: QuantizePlan, scaling: Scaling, gpu: Gpu, given: bool = False) -> TileConfig:
    rule = "given" if given else "rotated" if scaling.rotation else scaling.rule
    return TileConfig(
        *(plan.rows, plan.columns, plan.thread_rows, plan.lanes_down, plan.warps_down),
        *(scaling.rows, scaling.columns, rule, plan.rebases),
        *(gpu.has_fp8, gpu.family == "hopper"),
    )


def copy_arguments(copy: Operand | None) -> tuple[Tensor | None, int, Tensor | None, int, int]:
    if copy is None:
        return None, 0, None, 0, 0
    scale = scale_of(copy)
    return copy.data, padded_length(copy.data.shape[1]), scale, scale.stride(0), scale.stride(1)


def zeroed_amax(
    x: Tensor, scaling: Scaling, rowwise: bool, columnwise: bool, matrices: int = 1
) -> tuple[Tensor | None, Tensor | None]:
    """Room for the amax of each row and of each column, of `matrices` matrices in a row."""
    if scaling.rows == WHOLE:
        amax = torch.zeros(matrices, dtype=torch.int32, device=x.device)
        return amax, amax
    rows, columns = padded_length(matrices * x.shape[0], 4), matrices * x.shape[1]
    amax = torch.zeros(rows + columns, dtype=torch.int32, device=x.device)
    return amax if rowwise else None, amax[rows:] if columnwise else None


@gluon.constexpr_function
def _tile_layout(thread_rows, lanes_down, warps_down, warps):
    """A thread holds 8 adjacent columns of adjacent rows, so both copies form in its registers."""
    lanes = [lanes_down, 32 // lanes_down]
    warps = [warps_down, warps // warps_down]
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
def tile_at(index, rows, columns, C: gl.constexpr):
    """A tile's first row and column, its rows and columns as int64, and which of them exist."""
    tiles_across = gl.cdiv(columns, C.columns)
    origin = index // tiles_across * C.rows, index % tiles_across * C.columns
    return tile_from(origin, rows, columns, C)


@gluon.jit
def tile_from(origin, rows, columns, C: gl.constexpr):
    LAYOUT: gl.constexpr = _tile_layout(C.thread_rows, C.lanes_down, C.warps_down, gl.num_warps())
    row, column = _indices(origin[0], origin[1], C.rows, C.columns, LAYOUT)
    inside = (row < rows) & (column < columns)
    return origin, row.to(gl.int64), column.to(gl.int64), inside


@gluon.jit
def source_of(tile, C: gl.constexpr):
    """A tile as the functions below take it. One that will be rotated leaves the registers."""
    if C.rule == "rotated":
        return staged(tile)
    else:
        return tile


@gluon.jit
def to_quantize(source, C: gl.constexpr):
    """The front that all share: what is rounded along a tile's rows, in fp32."""
    if C.rule == "rotated":
        return rotated(source).reshape((C.rows, C.columns))
    else:
        return source.to(gl.float32)


@gluon.jit
def _turned(source, C: gl.constexpr):
    """The same along its columns."""
    if C.rule == "rotated":
        return rotated(source.permute((1, 0)))
    else:
        return source.to(gl.float32).permute((1, 0))


@gluon.jit
def codes_of(values, inverse, C: gl.constexpr):
    scaled = values * inverse
    if C.rule == "rotated":
        return encode_integer(scaled, gl.where(inverse == inverse, 127.0, 0.0), C.has_fp8)
    else:
        if C.rule == "given":
            scaled += values * 0.0  # Infinity must become NaN, where it would saturate.
        return encode(scaled, C.has_fp8)


@gluon.jit
def raise_amax(amax, magnitudes, first, length, AXIS: gl.constexpr, LOOKS: gl.constexpr = False):
    """A maximum of integers gives the same bits in any order. Where hundreds of programs raise
    each entry, one that LOOKS first saves most of them from queueing for it."""
    largest = gl.max(magnitudes, AXIS)
    if largest.shape[0] >= 32:
        largest = gl.convert_layout(largest, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    index = first + gl.arange(0, largest.shape[0], largest.type.layout)
    raises = index < length
    if LOOKS:
        raises &= largest > gl.load(amax + index, raises, 0, cache_modifier=".cg")
    gl.atomic_max(amax + index, largest, raises, sem="relaxed")


@gluon.jit
def raise_column_amax(amax, magnitudes, first, columns, C: gl.constexpr):
    """Or that of the whole tensor, if one scale spans it."""
    if C.block_rows == 0:
        gl.atomic_max(amax, gl.max(magnitudes.reshape((C.rows * C.columns,)), 0), sem="relaxed")
    else:
        raise_amax(amax, magnitudes, first, columns, 0)


@gluon.jit
def raise_amaxes(source, origin, rows, columns, row_amax, column_amax, C: gl.constexpr):
    """Raise the zeroed amax of each row, each column or the whole tensor by one tile."""
    if row_amax is not None and C.block_rows > 0:
        raise_amax(row_amax, magnitude_bits(to_quantize(source, C)), origin[0], rows, 1)
    if column_amax is not None:
        magnitudes = magnitude_bits(_turned(source, C)).permute((1, 0))
        raise_column_amax(column_amax, magnitudes, origin[1], columns, C)


@gluon.jit
def _blocks_of(tile, C: gl.constexpr):
    """[row, block, element], and their amaxes. A block that spans rows has one piece in a tile."""
    WIDTH: gl.constexpr = C.block_columns if C.block_columns else tile.shape[1]
    blocks = tile.reshape((tile.shape[0], tile.shape[1] // WIDTH, WIDTH))
    amax = gl.max(magnitude_bits(blocks), 2)
    if C.block_rows > 1:
        amax = gl.maximum(amax, gl.max(amax, 0)[None, :])
    return blocks, amax


@gluon.jit
def _write_copy(
    blocks, amax, origin, rows, columns, copy, limit, DATA_LAYOUT: gl.constexpr, C: gl.constexpr
):
    """Quantize a tile in blocks along its rows, and store its bytes and scales."""
    data, pitch, scales, scale_row_stride, scale_column_stride, whole_amax = copy
    first_row, first_column = origin
    ROWS: gl.constexpr = blocks.shape[0]
    ACROSS: gl.constexpr = blocks.shape[1]
    WIDTH: gl.constexpr = blocks.shape[2]
    COLUMNS: gl.constexpr = ACROSS * WIDTH
    PER_BLOCK: gl.constexpr = gl.SliceLayout(2, blocks.type.layout)
    # Many threads share each block. In the compact layout only one of them works out its scale.
    SCALES: gl.constexpr = _scale_layout(ACROSS, gl.num_warps()) if C.thread_rows > 2 else PER_BLOCK
    row, block = _indices(first_row, first_column // WIDTH, ROWS, ACROSS, SCALES)

    if len(whole_amax) > 0:
        row_amax = gl.load(whole_amax[0] + row * C.block_rows, row < rows, 0)
    if len(whole_amax) > 0 and C.block_columns == 0:
        amax = row_amax
    else:
        amax = gl.convert_layout(amax, SCALES)
        if C.rebases and len(whole_amax) == 0:
            row_amax = gl.max(amax, 1)[:, None]

    scale, inverse = scale_rule(amax, limit, C.rule)
    codes = codes_of(blocks, gl.convert_layout(inverse, PER_BLOCK)[:, :, None], C)
    if C.rebases:
        rounded_amax = decode(encode(as_float(amax) * inverse, True), True).to(gl.float32)
        scale, factor = rebase_block(rounded_amax, scale, scale_rule(row_amax, limit, C.rule)[0])
        codes = shifted(codes, gl.convert_layout(factor, PER_BLOCK)[:, :, None])

    if C.block_rows == 0:
        scale_row, owns = row, row == 0
    else:
        scale_row, owns = row // C.block_rows, (row % C.block_rows == 0) & (row < rows)
    owns = owns & (block * WIDTH < (columns if C.block_columns else 1))
    scales += scale_row.to(gl.int64) * scale_row_stride + block.to(gl.int64) * scale_column_stride
    gl.store(scales, scale.to(scales.dtype.element_ty), owns)

    row, column = _indices(first_row, first_column, ROWS, COLUMNS, DATA_LAYOUT)
    codes = gl.convert_layout(codes.reshape((ROWS, COLUMNS)), DATA_LAYOUT)
    # Rows are padded to `pitch`, a multiple of 16, which keeps the stores whole vectors.
    gl.store(data + row.to(gl.int64) * pitch + column, codes, (row < rows) & (column < pitch))


@gluon.jit
def copy_of(data, pitch, scales, scale_stride, scale_step, whole_amax):
    """`copy_arguments` and the result of the amax pass, as `write_copies` takes them."""
    if data is None:
        return ()
    elif whole_amax is None:
        return data, pitch, scales, scale_stride, scale_step, ()
    else:
        return data, pitch, scales, scale_stride, scale_step, (whole_amax,)


@gluon.jit
def write_copies(source, origin, rows, columns, rowwise, columnwise, limit, C: gl.constexpr):
    # Both maxima come first, which frees the magnitudes' registers. Unused ones cost nothing.
    along, along_amax = _blocks_of(to_quantize(source, C), C)
    if len(columnwise) > 0 and C.rule != "rotated":
        down, down_amax = _blocks_of(_turned(source, C), C)
    if len(rowwise) > 0:
        AS_LOADED: gl.constexpr = _tile_layout(
            C.thread_rows, C.lanes_down, C.warps_down, gl.num_warps()
        )
        _write_copy(along, along_amax, origin, rows, columns, rowwise, limit, AS_LOADED, C)
    if len(columnwise) > 0:
        if C.rule == "rotated":  # Two rotations at once would spill.
            down, down_amax = _blocks_of(_turned(source, C), C)
        LAYOUT: gl.constexpr = _store_layout(C.rows, gl.num_warps())
        turned = (origin[1], origin[0])
        _write_copy(down, down_amax, turned, columns, rows, columnwise, limit, LAYOUT, C)
