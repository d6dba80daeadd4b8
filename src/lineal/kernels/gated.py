"""The quantizer with an MLP's activation in front, so that the wide result exists only in FP8.

In backward a program makes all the results of a tile: the gradients, and the product once more.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lineal.core.formats import Scaling
from lineal.core.gate import Gate
from lineal.core.operand import Copies, Operand, present, scale_of
from lineal.kernels.elements import NO_LIMIT, follow_previous_kernel, magnitude_bits, prefetch
from lineal.kernels.gpu import Gpu
from lineal.kernels.launch import Kernel, Options
from lineal.kernels.tile_plan import SHORT_BATCH, plan_gated, plan_strips
from lineal.kernels.tiles import (
    SCALE_STRIDES,
    copy_arguments,
    copy_of,
    raise_amaxes,
    raise_column_amax,
    source_of,
    tile_at,
    tile_config,
    tile_from,
    write_copies,
    zeroed_amax,
)

_WHOLE_TILES = 128
"""A merged gradient's halves must be multiples of this, so that no tile or block spans both."""
_TILES_AHEAD = gl.constexpr(32)
"""From 16 to 64 this gains 5 %. At 132 it loses 11 %."""
_WRITTEN_ELEMENTS = 1024
"""One vector of 16 bytes for each thread of 4 warps."""


def can_fuse(gate: Gate, scaling: Scaling, gpu: Gpu) -> bool:
    """Only Hopper has the shared memory to rotate three tiles, and only of 16 bits."""
    has_room = not scaling.rotation or (gpu.family == "hopper" and gate.first.itemsize == 2)
    return gate.dh is None or (has_room and not (gate.merged and gate.columns % _WHOLE_TILES))


def quantize_gated(
    gate: Gate, outs: Sequence[Copies], product: Operand | None, sums: Sequence[Tensor], gpu: Gpu
) -> None:
    """See `reference.quantize_gated`. All the matrices are contiguous."""
    rows, columns = len(gate.first), gate.columns
    results, is_halved = [*outs], gate.merged and gate.dh is not None
    if is_halved:
        results.append((_from(outs[0][0], columns, 1), _from(outs[0][1], columns, 0)))
    if product is not None:
        results.append((None, product))
    (rowwise, columnwise), count = results[0], len(results)
    scaling = present(rowwise or columnwise).scaling
    inputs = 1 + (gate.merged or gate.second is not None) + (gate.dh is not None)
    needs_tiles = columnwise is not None or is_halved or len(sums) > 0
    plan = plan_gated(columns, scaling, needs_tiles, rows <= SHORT_BATCH, gpu, inputs, count)
    config, down = tile_config(plan, scaling, gpu), -(-rows // plan.rows)
    launch = gate.first.get_device(), down * -(-columns // plan.columns)
    options = Options(plan.warps, 1, config.overlaps, plan.registers)
    source = (*_inputs(gate), rows, columns, count)

    amaxes: tuple[Tensor | None, ...] = None, None
    if plan.needs_amax_pass:
        wanted = (rowwise is not None, columnwise is not None)
        amaxes = zeroed_amax(gate.first[:, :columns], scaling, *wanted, count)
        strip, height = plan_strips(rows, columns, plan, scaling, gpu)
        strips = -(-rows // height) * -(-columns // strip.columns)
        walks = Options(strip.warps, 1, config.overlaps, strip.registers)
        _AMAX(launch[0], strips, walks, *source, *amaxes, height, tile_config(strip, scaling, gpu))
    width = sum(map(len, sums))
    terms = gate.first.new_empty((down, width), dtype=torch.float32) if sums else None
    seconds = results[1] if count - (product is not None) == 2 else (None, None)
    arguments: list[object] = []
    for copy, second in zip(results[0], seconds, strict=True):
        arguments += [*copy_arguments(copy), *(second[:2] if second else (None, None))]
    arguments += [*(product[:2] if product else (None, None)), *amaxes, terms, NO_LIMIT, config]
    _QUANTIZE(*launch, options, *source, *arguments)
    if terms is not None:
        for out, total in zip(sums, terms.sum(0).chunk(len(sums)), strict=True):
            out.copy_(total)


def write_gated(gate: Gate, outs: Sequence[Tensor], gpu: Gpu) -> None:
    """The same results unquantized, for adapters and `weight_only`."""
    size, overlaps = len(gate.first) * gate.columns, gpu.family == "hopper"
    second = outs[0][:, gate.columns :] if gate.merged and gate.dh is not None else outs[-1]
    _WRITE(
        *(gate.first.get_device(), -(-size // _WRITTEN_ELEMENTS), Options(4, 1, overlaps)),
        *(*_inputs(gate), outs[0], second, size, gate.columns * gate.merged),
        *(_WRITTEN_ELEMENTS, overlaps),
    )


def _inputs(gate: Gate) -> tuple[object, ...]:
    up = gate.first[:, gate.columns :] if gate.merged else gate.second
    return gate.first, up, gate.dh, gate.activation, gate.merged


def _from(copy: Operand | None, start: int, dim: int) -> Operand | None:
    """A copy from this row or column on."""
    if copy is None:
        return None
    block = (copy.scaling.rows, copy.scaling.columns)[dim]
    data, scale = (
        x[first:] if dim == 0 else x[:, first:]
        for x, first in ((copy.data, start), (scale_of(copy), start // block if block else 0))
    )
    return Operand(data, scale, copy.scaling)


@gluon.jit
def _approximate(ASSEMBLY: gl.constexpr, x):
    """One instruction, good to a few last places of fp32, where `exp` and `/` take several."""
    return gl.inline_asm_elementwise(ASSEMBLY, "=f,f", [x], gl.float32, is_pure=True, pack=1)


@gluon.jit
def _exp(x, FACTOR: gl.constexpr):
    return _approximate("ex2.approx.ftz.f32 $0, $1;", x * (FACTOR * 1.4426950408889634))


@gluon.jit
def _reciprocal(x):
    return _approximate("rcp.approx.ftz.f32 $0, $1;", x)


@gluon.jit
def openness(x, ACTIVATION: gl.constexpr):
    """Each activation is x * p(x). This gives p and its derivative."""
    if ACTIVATION == "silu":
        p = _reciprocal(1.0 + _exp(x, -1.0))
        slope = p * (1.0 - p)
    elif ACTIVATION == "gelu_tanh":
        LINEAR: gl.constexpr = 1.5957691216057308  # sqrt(8 / pi)
        CUBIC: gl.constexpr = 0.044715 * LINEAR
        p = _reciprocal(1.0 + _exp(x * (LINEAR + CUBIC * x * x), -1.0))
        slope = p * (1.0 - p) * (LINEAR + 3 * CUBIC * x * x)
    else:
        # The normal distribution's tail to 7.5e-8 (Abramowitz and Stegun, 26.2.17). `erf` spills.
        slope = 0.3989422804014327 * _exp(x * x, -0.5)  # 1 / sqrt(2 pi)
        t = _reciprocal(1.0 + 0.2316419 * gl.abs(x))
        tail = 1.781477937 + t * (-1.821255978 + t * 1.330274429)
        tail = slope * t * (0.319381530 + t * (-0.356563782 + t * tail))
        p = gl.where(x < 0, tail, 1.0 - tail)
    return p, slope


@gluon.jit
def opened(x, ACTIVATION: gl.constexpr):
    wide = x.to(gl.float32)
    return (wide * openness(wide, ACTIVATION)[0]).to(x.dtype)


@gluon.jit
def paired(x):
    """Keep 16-bit values two to a register, as if they had been loaded. Apart, they would spill."""
    if x.dtype.primitive_bitwidth == 16:
        x = gl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=2
        )
    return x


@gluon.jit
def _results(gate, up, dh, at, dh_at, inside, ACTIVATION: gl.constexpr, COUNT: gl.constexpr):
    """The gate's results at these offsets, with each step rounded as eager PyTorch does. If they
    are gradients, and fewer than COUNT, the product follows."""
    DTYPE: gl.constexpr = gate.dtype.element_ty
    x = gl.load(gate + at, inside, 0.0)
    factor = 1.0 if up is None else gl.load(up + at, inside, 0.0)
    outer = 1.0 if dh is None else gl.load(dh + dh_at, inside, 0.0)
    x = x.to(gl.float32)
    p, slope = openness(x, ACTIVATION)
    active, results = (x * p).to(DTYPE), ()
    if dh is not None:
        results += (paired(((p + x * slope) * (factor * outer)).to(DTYPE)),)
        if up is not None:
            results += (paired(active * outer),)
    if len(results) < COUNT:
        results += (paired(active * factor),)
    return results


@gluon.jit
def _tiles(
    gate,
    up,
    dh,
    rows,
    columns,
    origin,
    ACTIVATION: gl.constexpr,
    MERGED: gl.constexpr,
    COUNT: gl.constexpr,
    C: gl.constexpr,
):
    _, row, column, inside = tile_from(origin, rows, columns, C)
    at = row * (2 * columns if MERGED else columns) + column
    return _results(gate, up, dh, at, row * columns + column, inside, ACTIVATION, COUNT)


@gluon.jit
def _sources(tiles, C: gl.constexpr):
    """All at once, since the assembler would put the later ones off and spill their inputs."""
    sources = ()
    for result in gl.static_range(len(tiles)):
        sources += (source_of(tiles[result], C),)
    return sources


@gluon.jit
def _read_ahead(gate, up, dh, rows, columns, origin, MERGED: gl.constexpr, C: gl.constexpr):
    """Bring a tile's inputs into L2, which keeps the bus full without taking registers."""
    LINE: gl.constexpr = 1024 // gate.dtype.element_ty.primitive_bitwidth
    LINES: gl.constexpr = C.columns // LINE
    line = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    row, column = (origin[0] + line // LINES).to(gl.int64), origin[1] + line % LINES * LINE
    inside = (line < C.rows * LINES) & (row < rows) & (column < columns)
    at = row * (2 * columns if MERGED else columns) + column
    prefetch(gate + at, inside)
    if up is not None:
        prefetch(up + at, inside)
    if dh is not None:
        prefetch(dh + row * columns + column, inside)


@gluon.jit
def _amax_offsets(RESULT: gl.constexpr, rows, columns, MERGED: gl.constexpr, C: gl.constexpr):
    """Where a result's amaxes of rows and of columns begin. Merged halves share their rows."""
    MATRIX: gl.constexpr = RESULT // 2 if MERGED else RESULT
    return MATRIX * (rows if C.block_rows else 1), RESULT * columns if C.block_rows else MATRIX


@gluon.jit(do_not_specialize=["rows", "height"])
def _gated_amax_kernel(
    gate,
    up,
    dh,
    ACTIVATION: gl.constexpr,
    MERGED: gl.constexpr,
    rows,
    columns,
    COUNT: gl.constexpr,
    row_amax,
    column_amax,
    height,
    C: gl.constexpr,
):
    """A program walks down a strip of `height` rows. Unless it rotates them, it merges its columns'
    amaxes only once."""
    GRADIENTS: gl.constexpr = 1 + (dh is not None and up is not None)
    follow_previous_kernel(C.overlaps)
    strips = gl.cdiv(columns, C.columns)
    top, left = gl.program_id(0) // strips * height, gl.program_id(0) % strips * C.columns
    length = C.rows if C.rule == "rotated" else gl.minimum(height, rows - top)
    largest = (gl.zeros_like(tile_from((top, left), rows, columns, C)[3].to(gl.int32)),) * COUNT
    for step in range(0, length, C.rows):
        first = top + step
        tiles = _tiles(gate, up, dh, rows, columns, (first, left), ACTIVATION, MERGED, COUNT, C)
        sources, raised = _sources(tiles, C), ()
        for result in gl.static_range(COUNT):
            down, across = _amax_offsets(result, rows, columns, MERGED, C)
            raise_amaxes(
                *(sources[result], (first, left), rows, columns),
                None if row_amax is None or result == GRADIENTS else row_amax + down,
                None if column_amax is None or C.rule != "rotated" else column_amax + across,
                C,
            )
            raised += (gl.maximum(largest[result], magnitude_bits(tiles[result].to(gl.float32))),)
        largest = raised
    if column_amax is not None and C.rule != "rotated":
        for result in gl.static_range(COUNT):
            amax = column_amax + _amax_offsets(result, rows, columns, MERGED, C)[1]
            raise_column_amax(amax, largest[result], left, columns, C)


@gluon.jit(do_not_specialize=["rows", *SCALE_STRIDES])
def _gated_kernel(
    gate,
    up,
    dh,
    ACTIVATION: gl.constexpr,
    MERGED: gl.constexpr,
    rows,
    columns,
    COUNT: gl.constexpr,
    rowwise,
    rowwise_pitch,
    rowwise_scales,
    rowwise_scale_stride,
    rowwise_scale_step,
    second_rowwise,
    second_rowwise_scales,
    columnwise,
    columnwise_pitch,
    columnwise_scales,
    columnwise_scale_stride,
    columnwise_scale_step,
    second_columnwise,
    second_columnwise_scales,
    product,
    product_scales,
    row_amax,
    column_amax,
    terms,
    limit,
    C: gl.constexpr,
):
    """`terms` [tiles down, gradient, column] gets the sum of each tile's rows."""
    GRADIENTS: gl.constexpr = COUNT - (product is not None)
    follow_previous_kernel(C.overlaps)
    # Start with what the kernel before this one touched last, which is still in L2.
    index = gl.num_programs(0) - 1 - gl.program_id(0)
    origin = tile_at(index, rows, columns, C)[0]
    if COUNT > 1 and C.thread_rows > 2:
        later = tile_at(gl.maximum(index - _TILES_AHEAD, 0), rows, columns, C)[0]
        _read_ahead(gate, up, dh, rows, columns, later, MERGED, C)
    tiles = _tiles(gate, up, dh, rows, columns, origin, ACTIVATION, MERGED, COUNT, C)
    sources = _sources(tiles, C)
    for result in gl.static_range(COUNT):
        if terms is not None and result < GRADIENTS:
            total = gl.sum(tiles[result].to(gl.float32), 0)
            column = origin[1] + gl.arange(0, C.columns, total.type.layout)
            first = (origin[0] // C.rows * GRADIENTS + result).to(gl.int64) * columns
            gl.store(terms + first + column, total, column < columns)
        down, across = _amax_offsets(result, rows, columns, MERGED, C)
        along = copy_of(
            None if result == GRADIENTS else second_rowwise if result else rowwise,
            rowwise_pitch,
            second_rowwise_scales if result else rowwise_scales,
            *(rowwise_scale_stride, rowwise_scale_step),
            None if row_amax is None else row_amax + down,
        )
        turned = copy_of(
            product if result == GRADIENTS else second_columnwise if result else columnwise,
            columnwise_pitch,
            product_scales
            if result == GRADIENTS
            else second_columnwise_scales
            if result
            else columnwise_scales,
            *(columnwise_scale_stride, columnwise_scale_step),
            None if column_amax is None else column_amax + across,
        )
        write_copies(sources[result], origin, rows, columns, along, turned, limit, C)


@gluon.jit
def _write_kernel(
    gate,
    up,
    dh,
    ACTIVATION: gl.constexpr,
    MERGED: gl.constexpr,
    first,
    second,
    size,
    columns,
    ELEMENTS: gl.constexpr,
    OVERLAPS: gl.constexpr,
):
    follow_previous_kernel(OVERLAPS)
    index = gl.arange(0, ELEMENTS, gl.BlockedLayout([8], [32], [4], [0]))
    index = gl.program_id(0).to(gl.int64) * ELEMENTS + index
    inside, wide = index < size, index + index // columns * columns if MERGED else index
    results = _results(gate, up, dh, wide, index, inside, ACTIVATION, 1)
    gl.store(first + (index if dh is None else wide), results[0], inside)
    if len(results) == 2:
        gl.store(second + wide, results[1], inside)


_WRITE = Kernel(_write_kernel)
_AMAX = Kernel(_gated_amax_kernel)
_QUANTIZE = Kernel(_gated_kernel)
