"""Codes in registers to the elements that the tensor cores take, with their blocks' scales in."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

E5M2_GAIN = gl.constexpr(2.0**13)
_E5M2_SHIFTS = gl.constexpr(26)
"""Times the gain, E2M1's values are E5M2's largest. They stay normal if halved this often."""


@gluon.jit
def in_pairs(ASSEMBLY: gl.constexpr, CONSTRAINTS: gl.constexpr, operands):
    """One instruction for two elements. The results are the bits of 16-bit floats."""
    return gl.inline_asm_elementwise(ASSEMBLY, CONSTRAINTS, operands, gl.int16, True, pack=2)


@gluon.jit
def halves_of(words, DTYPE: gl.constexpr):
    low, high = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (gl.int16, gl.int16), is_pure=True, pack=1
    )
    return gl.join(low, high).to(DTYPE, bitcast=True)


@gluon.jit
def bytes_of(words):
    return gl.join(gl.join(words, words >> 16), gl.join(words >> 8, words >> 24)).to(gl.int8)


@gluon.jit
def e4m3_to_bf16(x):
    """From fp16. The low half of such a value's fp32 is empty. A direct conversion is slower."""
    return in_pairs(
        """{
        .reg .b16 low, high;
        .reg .b32 wide_low, wide_high;
        mov.b32 {low, high}, $1;
        cvt.f32.f16 wide_low, low;
        cvt.f32.f16 wide_high, high;
        prmt.b32 $0, wide_low, wide_high, 0x7632;
        }""",
        "=r,r",
        (x,),
    ).to(gl.bfloat16, bitcast=True)


@gluon.jit
def e2m1_to_bf16(codes):
    """Each byte gives two elements. Moved to their places, its bits are those over 2^126."""
    apart = codes.to(gl.int32) * 0x1001 & 0x000F000F
    x = halves_of(apart * 0x1040 & -0x7E3F7E40, gl.bfloat16)  # 0x81C081C0
    return times(x, gl.full_like(x, 0x7E80, dtype=gl.int32))


@gluon.jit
def bf16_bits(scales):
    """Of fp32 scales that bf16 holds."""
    return scales.to(gl.int32, bitcast=True) >> 16


@gluon.jit
def times(x, bits):
    factor = bits.to(gl.int16).to(gl.bfloat16, bitcast=True)
    x = in_pairs("mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", (x, factor))
    return x.to(gl.bfloat16, bitcast=True)


@gluon.jit
def larger_halves(a, b):
    return gl.inline_asm_elementwise(
        "max.u16x2 $0, $1, $2;", "=r,r,r", [a, b], gl.int32, is_pure=True, pack=1
    )


@gluon.jit
def largest_byte(words):
    pair = larger_halves(words, words << 8).to(gl.uint32)
    return (gl.maximum(pair, pair << 16) >> 24).to(gl.int32)


@gluon.jit
def shifted_words(words, shifts):
    """Four E4M3 codes in each word, halved so often and rounded."""
    factors = gl.maximum(15 - shifts, 0) * 0x04000400
    return gl.inline_asm_elementwise(
        """{
        .reg .b16 low, high;
        .reg .b32 first, second;
        mov.b32 {low, high}, $1;
        cvt.rn.f16x2.e4m3x2 first, low;
        cvt.rn.f16x2.e4m3x2 second, high;
        mul.rn.f16x2 first, first, $2;
        mul.rn.f16x2 second, second, $2;
        cvt.rn.satfinite.e4m3x2.f16x2 low, first;
        cvt.rn.satfinite.e4m3x2.f16x2 high, second;
        mov.b32 $0, {low, high};
        }""",
        "=r,r,r",
        (words, factors),
        gl.int32,
        is_pure=True,
        pack=1,
    )


@gluon.jit
def _picked(low, high, nibbles):
    """Each of the first four nibbles picks one of eight bytes."""
    operands = low, high, gl.to_tensor(nibbles)
    return gl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, gl.int32, is_pure=True, pack=1
    )


@gluon.jit
def e2m1_to_e5m2(codes, shifts):
    """Each 16 bits give a word of four elements, times the gain and halved so often. A block that
    would not stay normal becomes zero."""
    codes = codes.to(gl.uint16, bitcast=True).to(gl.int32)
    large = gl.where(shifts > _E5M2_SHIFTS, 0, 0x7A787674 - shifts * 0x04040404)  # 2, 3, 4 and 6
    small = gl.where(shifts > _E5M2_SHIFTS, 0, 0x72706C00 - shifts * 0x04040400)  # 0 to 1.5
    signs = _picked(codes << 4, codes, 0x5140) & -0x7F7F7F80  # 0x80808080
    return _picked(small, large, codes & 0x7777) | signs
