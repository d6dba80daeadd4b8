"""From memory to the instruction's operands, without any exchange between threads.

Tensors are [warp, row, piece, within]. A warp has 128 columns of each row, as 4 pieces of 32. A
piece belongs to one thread, so an MXFP8 block does too, and a warp asks memory for whole lines.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lineal.kernels.elements import scale_value
from lineal.kernels.widening import bf16_bits, bytes_of, e4m3_to_bf16, halves_of, times


class Side(NamedTuple):
    """An operand, from the tile's first row on. `pitch` counts bytes."""

    data: Any
    pitch: Any
    scales: Any
    scale_stride: Any
    scale_step: Any
    first: Any
    rows: Any


@gluon.constexpr_function
def piece_layout(within, warps):
    return gl.BlockedLayout([1, 1, 1, within], [1, 8, 4, 1], [warps, 1, 1, 1], [3, 2, 1, 0])


@gluon.constexpr_function
def _along(dimension, layout):
    for other in (3, 2, 1, 0):
        if other != dimension:
            layout = gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def axis(SIZE: gl.constexpr, DIMENSION: gl.constexpr, LAYOUT: gl.constexpr):
    """The indices along one of the four dimensions."""
    indices = gl.arange(0, SIZE, _along(DIMENSION, LAYOUT))
    for other in gl.static_range(4):
        if other != DIMENSION:
            indices = gl.expand_dims(indices, other)
    return indices


@gluon.jit
def row_starts(side, row):
    return (side.data.to(gl.pointer_type(gl.uint8)) + row.to(gl.int64) * side.pitch).to(
        side.data.dtype
    )


@gluon.jit
def load_words(side, start, k, ROWS: gl.constexpr):
    """Pieces as 32-bit words, which keeps narrow elements packed. Zeros lie past every edge."""
    WORDS: gl.constexpr = side.data.dtype.element_ty.primitive_bitwidth
    LAYOUT: gl.constexpr = piece_layout(WORDS, gl.num_warps())
    row, word = side.first + axis(ROWS, 1, LAYOUT), axis(WORDS, 3, LAYOUT)
    column = 128 * axis(gl.num_warps(), 0, LAYOUT) + 32 * axis(4, 2, LAYOUT)
    pointers = (row_starts(side, row) + column + start).to(gl.pointer_type(gl.int32)) + word
    # K may end in the middle of a piece.
    inside = (row < side.rows) & (column + word // (WORDS // 2) * 16 < k - start)
    return gl.load(pointers, inside, 0)


@gluon.jit
def load_scales(side, start, k, ROWS: gl.constexpr, BLOCK_ROWS: gl.constexpr, BLOCK: gl.constexpr):
    """The stored scales that change along K: of each piece, or of each warp's 128 columns."""
    if BLOCK == 0 or len(side.scales) == 0:
        return ()
    else:
        LAYOUT: gl.constexpr = piece_layout(32, gl.num_warps())
        row = side.first + axis(ROWS if BLOCK_ROWS == 1 else 1, 1, LAYOUT)
        column = 128 * axis(gl.num_warps(), 0, LAYOUT) + BLOCK * axis(128 // BLOCK, 2, LAYOUT)
        inside = (row < side.rows) & (column < k - start)
        # The choice keeps the addresses from being held in registers throughout the loop.
        block_row = gl.where(inside, row // BLOCK_ROWS, 0).to(gl.int64)
        block = (column // BLOCK + start // BLOCK).to(gl.int64)
        pointers = side.scales[0] + block_row * side.scale_stride + block * side.scale_step
        return gl.load(pointers, inside, 0)


@gluon.jit
def unpack(words, DTYPE: gl.constexpr, WIDENS: gl.constexpr):
    """The elements in the words; E4M3 bytes become fp16, and all fp32 if it WIDENS."""
    if gl.uint8 == DTYPE:
        first, second, third, fourth = gl.inline_asm_elementwise(
            """{
            .reg .b16 low, high;
            .reg .b32 pair;
            mov.b32 {low, high}, $4;
            cvt.rn.f16x2.e4m3x2 pair, low;
            mov.b32 {$0, $1}, pair;
            cvt.rn.f16x2.e4m3x2 pair, high;
            mov.b32 {$2, $3}, pair;
            }""",
            "=h,=h,=h,=h,r",
            [words],
            (gl.float16, gl.float16, gl.float16, gl.float16),
            is_pure=True,
            pack=1,
        )
        x = gl.join(gl.join(first, third), gl.join(second, fourth))
    elif gl.int8 == DTYPE:
        x = bytes_of(words)
    elif gl.bfloat16 == DTYPE and WIDENS:
        x = gl.join(words << 16, words & -0x10000).to(gl.float32, bitcast=True)
    elif gl.float32 == DTYPE:
        x = words.to(DTYPE, bitcast=True)
    else:
        x = halves_of(words, DTYPE)
    x = x.reshape((x.shape[0], x.shape[1], 4, 32))
    x = gl.convert_layout(x, piece_layout(32, gl.num_warps()), assert_trivial=True)
    return x.to(gl.float32) if WIDENS else x


@gluon.jit
def operand_of(x, scales, BLOCK: gl.constexpr, ELEMENT: gl.constexpr):
    """[warp, row, 128] for the instruction, with MXFP8's scales multiplied in."""
    if ELEMENT == "bf16" and x.dtype == gl.float16:
        x = e4m3_to_bf16(x)
    if BLOCK == 32:
        x = times(x, bf16_bits(scale_value(scales.to(gl.uint8))))
    # Any order of K gives the sum if both operands have it. In this one no element moves.
    WORD: gl.constexpr = 32 // x.dtype.primitive_bitwidth
    x = x.reshape((x.shape[0], x.shape[1], 4, 32 // WORD, WORD)).permute((0, 1, 3, 2, 4))
    return x.reshape((x.shape[0], x.shape[1], 128))
