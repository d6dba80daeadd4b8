"""Quantizing the rows inside the matmul, to the bits of `kernels.tiles`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lineal.kernels.elements import (
    NO_LIMIT_BITS,
    as_float,
    magnitude_bits,
    rebase_block,
    scale_rule,
)
from lineal.kernels.few_rows.pieces import axis, piece_layout, row_starts, unpack
from lineal.kernels.widening import in_pairs, larger_halves


@gluon.jit
def _amax(words, DTYPE: gl.constexpr):
    """`magnitude_bits` of the amax along the last axis. 16-bit elements go two at a time."""
    LAST: gl.constexpr = len(words.shape) - 1
    if gl.float32 == DTYPE:
        return gl.max(words & 0x7FFFFFFF, LAST)
    else:
        pair = gl.reduce(words & 0x7FFF7FFF, LAST, larger_halves)
        larger = gl.maximum(pair >> 16, pair & 0xFFFF).to(gl.int16)
        return magnitude_bits(larger.to(DTYPE, bitcast=True).to(gl.float32))


@gluon.jit
def row_scales(a, k, C: gl.constexpr):
    """The scale that spans each row and its inverse, from a pass of their own over a.

    The threads form 16 teams. The fewer the rows, the more teams share one.
    """
    DTYPE: gl.constexpr = a.data.dtype.element_ty
    WARPS: gl.constexpr = gl.num_warps()
    TEAMS: gl.constexpr = gl.BlockedLayout([1, 4], [16 // WARPS, 2 * WARPS], [WARPS, 1], [1, 0])
    WORDS: gl.constexpr = 2 * WARPS * (16 if C.tile_m == 8 else 32)
    stripes = 16 // a.rows
    team = gl.arange(0, 16, gl.SliceLayout(1, TEAMS))
    row = team // stripes
    word = gl.arange(0, WORDS, gl.SliceLayout(0, TEAMS))[None, :]
    word += (team % stripes * WORDS)[:, None]
    pointers = row_starts(a, row[:, None]).to(gl.pointer_type(gl.int32)) + word
    row_words = k // 16 * (DTYPE.primitive_bitwidth // 2)
    amax = gl.zeros_like(team)
    for start in range(0, row_words, stripes * WORDS):
        inside = (row[:, None] < a.rows) & (word < row_words - start)
        amax = gl.maximum(amax, _amax(gl.load(pointers + start, inside, 0), DTYPE))

    LAYOUT: gl.constexpr = piece_layout(32, WARPS)
    GATHERED: gl.constexpr = piece_layout(4, WARPS)
    amax = gl.convert_layout(amax.reshape((1, 1, 4, 4)), GATHERED)
    # Each row takes the largest of its teams, and a scale for the whole tensor that of them all.
    place = 4 * axis(4, 2, GATHERED) + axis(4, 3, GATHERED) - axis(C.tile_m, 1, GATHERED) * stripes
    counts = ((place >= 0) & (place < stripes)) | (C.a_block_rows == 0)
    amax = gl.max(gl.max(gl.where(counts, amax, 0), 3), 2)[:, :, None][:, :, :, None]
    return scale_rule(gl.convert_layout(amax, LAYOUT), as_float(NO_LIMIT_BITS), C.rule)


@gluon.jit
def _rounded(x):
    """fp32 or fp16 to the nearest E4M3 value, as fp16."""
    if x.dtype == gl.float32:
        bits = in_pairs(
            "{ .reg .b16 e; cvt.rn.satfinite.e4m3x2.f32 e, $2, $1; cvt.rn.f16x2.e4m3x2 $0, e; }",
            "=r,f,f",
            (x,),
        )
    else:
        bits = in_pairs(
            "{ .reg .b16 e; cvt.rn.satfinite.e4m3x2.f16x2 e, $1; cvt.rn.f16x2.e4m3x2 $0, e; }",
            "=r,r",
            (x,),
        )
    return bits.to(gl.float16, bitcast=True)


@gluon.jit
def quantize(words, DTYPE: gl.constexpr, of_rows, C: gl.constexpr):
    """The E4M3 elements as fp16, and their scales. `of_rows` is `row_scales`, if they count."""
    if C.a_block == 0:
        scales, inverse = of_rows
    else:
        amax = _amax(words, DTYPE)
        if C.a_block == 128:
            amax = gl.max(amax, 2)[:, :, None]
        amax = gl.convert_layout(amax[:, :, :, None], piece_layout(32, gl.num_warps()))
        scales, inverse = scale_rule(amax, as_float(NO_LIMIT_BITS), C.rule)
    if C.rebases:
        rounded_amax = _rounded(as_float(amax) * inverse).to(gl.float32)
        scales, factor = rebase_block(rounded_amax, scales, of_rows[0])
    x = _rounded(unpack(words, DTYPE, True) * inverse)
    if C.rebases:
        x = _rounded(x * factor)
    return x, scales
