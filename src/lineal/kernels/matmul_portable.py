"""The matmul in plain Triton: for other GPUs, and on Hopper for short tiles and small blocks.

Every tile is computed as its transpose. The instruction's first operand has at least 64 rows
and its second as few as 8, so the weight goes first and few tokens waste nothing.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lineal.core.formats import Scaling
from lineal.core.groups import Groups
from lineal.core.operand import Operand
from lineal.core.pattern import Pattern
from lineal.kernels.elements import (
    INTEGER_RUN,
    block_scale_value,
    decode,
    decode_e2m1,
    divisor_of,
    finished,
    follow_previous_kernel,
    scale_value,
    tile_position,
)
from lineal.kernels.gpu import Gpu
from lineal.kernels.groups import Tables, block_at, group_arguments, segment_of
from lineal.kernels.launch import Constants, Kernel, Options, has_words
from lineal.kernels.patterns import PATTERN_SIZES, pattern_arguments, pattern_arrays
from lineal.kernels.plan import PortablePlan


@dataclass(frozen=True, eq=False)
class _Config(Constants):
    """All that is fixed when a kernel compiles."""

    tile_m: int
    tile_n: int
    tile_k: int
    step: int
    element: str
    promotes: bool
    stages: int
    a_scale_rows: int
    a_scale_columns: int
    b_scale_rows: int
    b_scale_columns: int
    block_rows: int
    block_columns: int
    a_transposed: bool
    b_transposed: bool
    ragged: bool
    """The last block column of a sparse b reaches past K."""
    scale_words: bool
    """Byte scales can be read four at a time."""
    packed: bool
    """A byte of b has two elements."""
    has_fp8: bool
    overlaps: bool


class _Side(NamedTuple):
    """Pointers to the start of a tile's rows and to their first scales, and the steps along K."""

    rows: Any
    step: Any
    scales: Any
    scale_step: Any


def matmul_nt(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    out: Tensor,
    plan: PortablePlan,
    gpu: Gpu,
    *,
    pattern: Pattern | None = None,
    groups: Groups | None = None,
    transposed: tuple[bool, bool] = (False, False),
    addend: Tensor | None = None,
) -> None:
    """`out = a @ b.T + bias`; the arguments are those of the Hopper matmul."""
    k = a.data.shape[not transposed[0]]
    block = pattern.block if pattern else (plan.tile_n, plan.tile_k)
    ragged = plan.walk == "sparse" and k % block[1] != 0
    words = plan.tile_k % 128 == 0 and _has_scale_words(a) and _has_scale_words(b)
    config = _config(plan, a.scaling, b.scaling, block, transposed, ragged, words, gpu)
    device = out.get_device()
    options = Options(plan.warps, plan.stages, config.overlaps, plan.registers)
    operands = (*_side(a), *_side(b), *pattern_arguments(pattern))
    if pattern and plan.walk == "sampled":
        tiles = pattern.kept * (block[0] // plan.tile_m) * (block[1] // plan.tile_n)
        _SAMPLED(device, tiles, options, *operands, out, *pattern.shape, k, config)
        return
    m, n = out.shape
    if groups is not None:
        is_segmented = plan.walk == "segmented"
        m //= groups.number if is_segmented else 1
        down = groups.number * -(-m // plan.tile_m) if is_segmented else len(groups.blocks)
        _GROUPS(
            *(device, down * -(-n // plan.tile_n), options),
            *(
                *_side(a),
                *_side(b),
                *group_arguments(groups),
                bias,
                out,
                m,
                n,
                k,
                is_segmented,
                config,
            ),
        )
        return
    tiles = -(-m // plan.tile_m) * -(-n // block[0]) * (block[0] // plan.tile_n)
    bias_stride = 0 if bias is None else bias.stride(0)
    _MATMUL(device, tiles, options, *operands, bias, bias_stride, addend, out, m, n, k, config)


@functools.cache
def _config(
    plan: PortablePlan,
    a: Scaling,
    b: Scaling,
    block: tuple[int, int],
    transposed: tuple[bool, bool],
    ragged: bool,
    words: bool,
    gpu: Gpu,
) -> _Config:
    return _Config(
        *(plan.tile_m, plan.tile_n, plan.tile_k, plan.step, plan.element, plan.promotes),
        *(plan.stages, a.rows, a.columns, b.rows, b.columns, *block),
        a_transposed=transposed[0],
        b_transposed=transposed[1],
        ragged=ragged,
        scale_words=words,
        packed=b.is_packed,
        has_fp8=gpu.has_fp8,
        overlaps=gpu.family == "hopper",
    )


def _has_scale_words(operand: Operand) -> bool:
    scale = operand.scale
    return scale is None or scale.itemsize == 4 or has_words(scale)


def _side(operand: Operand) -> tuple[object, ...]:
    data, scale = operand[:2]
    return data, data.stride(0), scale, *((0, 0) if scale is None else scale.stride())


@triton.constexpr_function
def _element_type(name):
    return tl.dtype({"fp8": "fp8e4nv"}.get(name, name))


@triton.jit
def _side_at(
    data,
    pitch,
    scales,
    scale_stride,
    scale_step,
    row,
    scale_row,
    TRANSPOSED: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    C: tl.constexpr,
):
    if C.element == "fp8" and data.dtype.element_ty == tl.uint8:
        data = data.to(tl.pointer_type(tl.float8e4nv))
    first_scales = ()
    if scales is not None:
        shared = scale_row // SCALE_ROWS if SCALE_ROWS else scale_row * 0
        first_scales = scales + shared.to(tl.int64) * scale_stride
    if TRANSPOSED:
        return _Side(data + row, tl.cast(pitch, tl.int64), first_scales, scale_step.to(tl.int64))
    else:
        return _Side(
            data + row.to(tl.int64) * pitch,
            tl.cast(1, tl.int32),
            first_scales,
            scale_step.to(tl.int64),
        )


@triton.jit
def _load(pointers, inside, C: tl.constexpr):
    tile = tl.load(pointers) if inside is None else tl.load(pointers, inside, 0.0)
    return decode(tile, C.has_fp8) if tile.dtype == tl.uint8 else tile


@triton.jit
def _block_scale(
    side,
    start,
    COLUMNS: tl.constexpr,
    OFFSET: tl.constexpr,
    WORDS: tl.constexpr,
    AXIS: tl.constexpr,
    C: tl.constexpr,
):
    """The scales of the step at `start + OFFSET`. Triton fetches WORDS ahead, but never bytes."""
    if COLUMNS == 0:
        scale = tl.full((1, 1), 1.0, tl.float32)
    elif COLUMNS == 32 and WORDS:
        word = tl.load(side.scales.to(tl.pointer_type(tl.int32)) + start // 128 + OFFSET // 128)
        byte = tl.expand_dims(word, AXIS) >> (OFFSET % 128 // 4)
        scale = scale_value(byte.to(tl.uint8))
    else:
        stored = tl.load(side.scales + (start + OFFSET) // COLUMNS * side.scale_step)
        scale = tl.expand_dims(block_scale_value(stored, COLUMNS, C.has_fp8), AXIS)
    return scale


@triton.jit
def _factor(a, b, a_start, b_start, OFFSET: tl.constexpr, WORDS: tl.constexpr, C: tl.constexpr):
    a_scale = _block_scale(a, a_start, C.a_scale_columns, OFFSET, WORDS, 0, C)
    return a_scale * _block_scale(b, b_start, C.b_scale_columns, OFFSET, WORDS, 1, C)


@triton.jit
def _multiply(total, a, b, a_start, b_start, factor, a_inside, b_inside, C: tl.constexpr):
    """Add `C.step` products to each sum. They lie within one scale block of either operand."""
    ELEMENT: tl.constexpr = _element_type(C.element)
    depth = tl.arange(0, C.step)
    if C.packed:  # Its rows end with a whole step.
        codes = tl.load(b.rows[:, None] + (b_start // 2 + tl.arange(0, C.step // 2))[None, :])
        left = tl.interleave(decode_e2m1(codes), decode_e2m1(codes >> 4))
    else:
        left = _load(b.rows[:, None] + (b_start + depth)[None, :] * b.step, b_inside, C)
    right = _load(a.rows[None, :] + (a_start + depth)[:, None] * a.step, a_inside, C)
    left, right = left.to(ELEMENT), right.to(ELEMENT)
    PRECISION: tl.constexpr = "tf32x3" if C.element == "fp32" else None
    if C.element == "int8":
        total = tl.dot(left, right, total, out_dtype=tl.int32)
    elif C.promotes:
        # Triton would fold a plain sum back into the instruction's short accumulator.
        total = tl.fma(tl.dot(left, right, input_precision=PRECISION), factor, total)
    else:
        total = tl.dot(left, right, total, input_precision=PRECISION)
    return total


@triton.jit
def _zero_sums(C: tl.constexpr):
    return tl.zeros((C.tile_n, C.tile_m), tl.int32 if C.element == "int8" else tl.float32)


@triton.jit
def _sum_dense(a, b, k, a_inside, b_inside, C: tl.constexpr):
    if C.element == "int8" and C.promotes:
        total = _zero_sums(C).to(tl.float32)
        for first in tl.range(0, k, INTEGER_RUN, num_stages=1):
            sides = _segment(a, 0, first, False, 0), _segment(b, 0, first, False, 0)
            length = tl.minimum(k - first, INTEGER_RUN)
            total += _sum_run(*sides, length, a_inside, b_inside, C).to(tl.float32)
        return total
    else:
        return _sum_run(a, b, k, a_inside, b_inside, C)


@triton.jit
def _sum_run(a, b, k, a_inside, b_inside, C: tl.constexpr):
    total = _zero_sums(C)
    # Only a loop that names its stages has its scales fetched ahead too.
    for tile in tl.range(k // C.tile_k, num_stages=C.stages):
        start = tile * C.tile_k
        for offset in tl.static_range(0, C.tile_k, C.step):
            factor = _factor(a, b, start, start, offset, C.scale_words, C)
            at = start + offset
            total = _multiply(total, a, b, at, at, factor, a_inside, b_inside, C)
    # Only this last piece needs a mask along K, so that K never causes a compile.
    for step in tl.range(k // C.tile_k * (C.tile_k // C.step), tl.cdiv(k, C.step), num_stages=1):
        first = step * C.step
        before_end = first + tl.arange(0, C.step) < k
        a_mask = before_end[:, None] & a_inside
        b_mask = before_end[None, :] if b_inside is None else before_end[None, :] & b_inside
        factor = _factor(a, b, first, first, 0, False, C)
        total = _multiply(total, a, b, first, first, factor, a_mask, b_mask, C)
    return total


@triton.jit
def _sum_sparse(a, b, pattern, block_row, k, exists, C: tl.constexpr):
    """b points into the first stored block, and each entry moves it on to its own."""
    STEPS: tl.constexpr = C.block_columns // C.step
    BLOCK: tl.constexpr = C.block_rows * C.block_columns
    total = _zero_sums(C)
    for index in range(
        tl.load(pattern.starts + block_row) * STEPS, tl.load(pattern.starts + block_row + 1) * STEPS
    ):
        within = index % STEPS * C.step
        start = tl.load(pattern.entry_columns + index // STEPS) * C.block_columns + within
        slot = tl.load(pattern.entry_slots + index // STEPS).to(tl.int64)
        a_inside = exists
        if C.ragged:
            a_inside &= (start + tl.arange(0, C.step) < k)[:, None]
            # A step past the edge adds nothing, but its scales must exist.
            start = tl.minimum(start, (k - 1) // C.step * C.step)
        # A sparse operand keeps MXFP8's scales by block, and all others as the dense matrix does.
        scaled_at = slot * BLOCK + within if C.b_scale_columns == 32 else start
        factor = _factor(a, b, start, scaled_at, 0, False, C)
        block = _Side(b.rows + slot * BLOCK, b.step, b.scales, b.scale_step)
        total = _multiply(total, a, block, start, within, factor, a_inside, None, C)
    return total


@triton.jit
def _final_factor(a, b, k, HAS_A: tl.constexpr, HAS_B: tl.constexpr, C: tl.constexpr):
    """The scales that span all of K. Their product comes first, so that huge and tiny cancel."""
    factor = tl.full((1, 1), 1.0, tl.float32)
    if HAS_A and C.a_scale_columns == 0:
        factor *= tl.load(a.scales)[None, :]
    if HAS_B and C.b_scale_columns == 0:
        factor *= tl.load(b.scales)[:, None]
    if C.b_scale_columns == 16:
        factor *= tl.div_rn(1.0, divisor_of(b.scales, b.scale_step, k))[:, None]
    return factor


_SCALE_STRIDES = ["a_scale_stride", "a_scale_step", "b_scale_stride", "b_scale_step"]


@triton.jit(do_not_specialize=[*_SCALE_STRIDES, *PATTERN_SIZES, "bias_stride", "m", "k"])
def _matmul_kernel(
    a,
    a_pitch,
    a_scales,
    a_scale_stride,
    a_scale_step,
    b,
    b_pitch,
    b_scales,
    b_scale_stride,
    b_scale_step,
    pattern_index,
    pattern_offset,
    block_rows,
    kept,
    bias,
    bias_stride,
    addend,
    out,
    m,
    n,
    k,
    C: tl.constexpr,
):
    """One tile of out [m, n] from a [m, k] and b [n, k], whose last row repeats past its edge."""
    follow_previous_kernel(C.overlaps)
    PARTS: tl.constexpr = C.block_rows // C.tile_n
    tiles_across = tl.cdiv(n, C.block_rows) * PARTS
    down, across = tile_position(tl.program_id(0), tl.cdiv(m, C.tile_m), tiles_across, 8)
    block_row, within = across // PARTS, across % PARTS * C.tile_n + tl.arange(0, C.tile_n)
    if pattern_index is not None:
        pattern = pattern_arrays(pattern_index, pattern_offset, block_rows, kept)
        block_row = tl.load(pattern.order + block_row)
    row, column = down * C.tile_m + tl.arange(0, C.tile_m), block_row * C.block_rows + within
    a_row, b_row = tl.minimum(row, m - 1), tl.minimum(column, n - 1)
    stored_row = b_row if pattern_index is None else within
    scale_row = stored_row if C.b_scale_columns == 32 else b_row
    left = _side_at(
        a, a_pitch, a_scales, a_scale_stride, a_scale_step, a_row, a_row, False, C.a_scale_rows, C
    )
    right = _side_at(
        b,
        b_pitch,
        b_scales,
        b_scale_stride,
        b_scale_step,
        stored_row,
        scale_row,
        C.b_transposed,
        C.b_scale_rows,
        C,
    )
    if C.tile_m <= 16:
        # A short kernel cannot afford to wait for these at its end; a wide tile lacks registers.
        factor = _final_factor(left, right, k, a_scales is not None, b_scales is not None, C)
    # Repeating the last token in place of this mask would make every program queue for one line.
    exists = (row < m)[None, :]

    if pattern_index is None:
        total = _sum_dense(left, right, k, exists, None, C)
    else:
        total = _sum_sparse(left, right, pattern, block_row, k, exists, C)

    if C.tile_m > 16:
        factor = _final_factor(left, right, k, a_scales is not None, b_scales is not None, C)
    entries = None if bias is None else tl.load(bias + b_row.to(tl.int64) * bias_stride)[:, None]
    total = finished(total, factor, entries)
    at = row.to(tl.int64)[None, :] * n + column[:, None]
    y, inside = total.to(out.dtype.element_ty), (row < m)[None, :] & (column < n)[:, None]
    if addend is not None:
        y += tl.load(addend + at, inside)
    tl.store(out + at, y, inside)


@triton.jit(do_not_specialize=[*_SCALE_STRIDES, *PATTERN_SIZES, "k"])
def _sampled_kernel(
    a,
    a_pitch,
    a_scales,
    a_scale_stride,
    a_scale_step,
    b,
    b_pitch,
    b_scales,
    b_scale_stride,
    b_scale_step,
    pattern_index,
    pattern_offset,
    block_rows,
    kept,
    out,
    m,
    n,
    k,
    C: tl.constexpr,
):
    """One tile of one kept block of a [m, k] @ b [n, k].T, into out [kept, *block]."""
    follow_previous_kernel(C.overlaps)
    ACROSS: tl.constexpr = C.block_columns // C.tile_n
    TILES: tl.constexpr = C.block_rows // C.tile_m * ACROSS
    pattern = pattern_arrays(pattern_index, pattern_offset, block_rows, kept)
    slot, tile = tl.load(pattern.walk + tl.program_id(0) // TILES), tl.program_id(0) % TILES
    inner_row = tile // ACROSS * C.tile_m + tl.arange(0, C.tile_m)
    inner_column = tile % ACROSS * C.tile_n + tl.arange(0, C.tile_n)
    row = tl.load(pattern.rows + slot) * C.block_rows + inner_row
    column = tl.load(pattern.columns + slot) * C.block_columns + inner_column
    a_inside, b_inside = (row < m)[None, :], (column < n)[:, None]
    a_row, b_row = tl.minimum(row, m - 1), tl.minimum(column, n - 1)
    left = _side_at(
        a,
        a_pitch,
        a_scales,
        a_scale_stride,
        a_scale_step,
        row,
        a_row,
        C.a_transposed,
        C.a_scale_rows,
        C,
    )
    right = _side_at(
        b,
        b_pitch,
        b_scales,
        b_scale_stride,
        b_scale_step,
        column,
        b_row,
        C.b_transposed,
        C.b_scale_rows,
        C,
    )

    total = _sum_dense(left, right, k, a_inside, b_inside, C)
    total *= _final_factor(left, right, k, a_scales is not None, b_scales is not None, C)
    out += slot.to(tl.int64) * (C.block_rows * C.block_columns)
    pointers = out + inner_row[None, :] * C.block_columns + inner_column[:, None]
    tl.store(pointers, tl.where(a_inside & b_inside, total, 0.0).to(out.dtype.element_ty))


@triton.jit
def _segment(side, group, first, SCALED: tl.constexpr, COLUMNS: tl.constexpr):
    scales = side.scales
    if SCALED:
        scales += (first // COLUMNS if COLUMNS else group) * side.scale_step
    return _Side(side.rows + first * side.step, side.step, scales, side.scale_step)


@triton.jit(do_not_specialize=[*_SCALE_STRIDES, "number", "m"])
def _groups_kernel(
    a,
    a_pitch,
    a_scales,
    a_scale_stride,
    a_scale_step,
    b,
    b_pitch,
    b_scales,
    b_scale_stride,
    b_scale_step,
    spans,
    blocks,
    number,
    bias,
    out,
    m,
    n,
    k,
    SEGMENTED: tl.constexpr,
    C: tl.constexpr,
):
    """One tile of a group's [m, n] from its segment of K; or the tiles down one block of rows."""
    follow_previous_kernel(C.overlaps)
    tables, tiles_across = Tables(spans, blocks, number), tl.cdiv(n, C.tile_n)
    down = tl.program_id(0) // tiles_across
    column = tl.program_id(0) % tiles_across * C.tile_n + tl.arange(0, C.tile_n)
    if SEGMENTED:
        group, first = down // tl.cdiv(m, C.tile_m), down % tl.cdiv(m, C.tile_m) * C.tile_m
        end = tl.minimum(first + C.tile_m, m)
        depth, k = segment_of(tables, group)
        out += group.to(tl.int64) * m * n
    else:
        first, end, group = block_at(tables, down)
    b_row = tl.minimum(column, n - 1)
    b_row += 0 if SEGMENTED else group * n
    # What is worked out ahead of this loop would stay in registers, and spill.
    for start in tl.range(first, end, C.tile_m, num_stages=1, disable_licm=True):
        right = _side_at(
            b,
            b_pitch,
            b_scales,
            b_scale_stride,
            b_scale_step,
            b_row,
            b_row,
            C.b_transposed,
            C.b_scale_rows,
            C,
        )
        row = start + tl.arange(0, C.tile_m)
        a_row = tl.minimum(row, end - 1)
        left = _side_at(
            a,
            a_pitch,
            a_scales,
            a_scale_stride,
            a_scale_step,
            row if C.a_transposed else a_row,
            a_row,
            C.a_transposed,
            C.a_scale_rows,
            C,
        )
        if SEGMENTED:
            left = _segment(left, group, depth, a_scales is not None, C.a_scale_columns)
            right = _segment(right, group, depth, b_scales is not None, C.b_scale_columns)
        exists = (row < end)[None, :]
        total = _sum_dense(left, right, k, exists, None, C)
        factor = _final_factor(left, right, k, a_scales is not None, b_scales is not None, C)
        total = finished(total, factor, None if bias is None else tl.load(bias + b_row)[:, None])
        pointers = out + row.to(tl.int64)[None, :] * n + column[:, None]
        tl.store(pointers, total.to(out.dtype.element_ty), exists & (column < n)[:, None])


_GROUPS = Kernel(_groups_kernel)
_MATMUL = Kernel(_matmul_kernel)
_SAMPLED = Kernel(_sampled_kernel)
