"""Codes in registers to the elements that the tensor cores take, with their blocks' scales in."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

E4M3_SHIFTS = gl.constexpr(7)
"""A block's largest code is over 224, so it stays over 1, as `reference.rebase` demands."""
E5M2_GAIN = gl.constexpr(-(2.0**13))
_E5M2_SHIFTS = gl.constexpr(26)
"""Times the gain, E2M1's values are E5M2's largest. They stay normal if halved this often."""
_TO_BF16 = gl.constexpr("""{
    .reg .b16 low, high;
    .reg .b32 wide_low, wide_high;
    mov.b32 {low, high}, $1;
    cvt.f32.f16 wide_low, low;
    cvt.f32.f16 wide_high, high;
    prmt.b32 $0, wide_low, wide_high, 0x7632;
    }""")
"""For E4M3's values in fp16, whose fp32 has an empty low half. A direct conversion is slower."""


@gluon.constexpr_function
def _word_constraints(operands):
    return "=r" + ",r" * operands


@gluon.jit
def word_of(ASSEMBLY: gl.constexpr, operands, IS_PURE: gl.constexpr = True):
    """An instruction on 32-bit registers."""
    CONSTRAINTS: gl.constexpr = _word_constraints(len(operands))
    return gl.inline_asm_elementwise(ASSEMBLY, CONSTRAINTS, operands, gl.int32, IS_PURE, pack=1)


@gluon.jit
def lane():
    """Triton takes this, and what follows from it, to be the same in all threads."""
    return word_of("mov.u32 $0, %laneid;", ())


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
    """From fp16."""
    return in_pairs(_TO_BF16, "=r,r", (x,)).to(gl.bfloat16, bitcast=True)


@gluon.jit
def e4m3_to(codes, DTYPE: gl.constexpr):
    """Each 16 bits give a word of two elements."""
    words = gl.inline_asm_elementwise(
        "cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", (codes,), gl.int32, True, pack=1
    )
    return words if gl.float16 == DTYPE else word_of(_TO_BF16, (words,))


@gluon.jit
def e2m1_to_bf16(codes):
    """Each byte gives a word of two elements. Moved to their places, its bits are those over
    2^126."""
    apart = codes.to(gl.int32) * 0x1001 & 0x000F000F
    return words_times(apart * 0x1040 & -0x7E3F7E40, gl.to_tensor(0x7E807E80))  # 0x81C081C0


@gluon.jit
def words_times(words, factors):
    return word_of("mul.rn.bf16x2 $0, $1, $2;", (words, factors))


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
    return word_of("max.u16x2 $0, $1, $2;", (a, b))


@gluon.jit
def largest_byte(words):
    pair = larger_halves(words, words << 8).to(gl.uint32)
    return (gl.maximum(pair, pair << 16) >> 24).to(gl.int32)


@gluon.jit
def picked(low, high, nibbles):
    """Each of the first four nibbles picks one of eight bytes, or from 8 on fills a byte with the
    top bit of one."""
    operands = gl.to_tensor(low), gl.to_tensor(high), gl.to_tensor(nibbles)
    return word_of("prmt.b32 $0, $1, $2, $3;", operands)


@gluon.jit
def exceeds(words, LIMIT: gl.constexpr):
    """Says so in the top bit of each byte."""
    return (words & 0x7F7F7F7F) + (0x7F - LIMIT) * 0x01010101 | words


@gluon.jit
def e4m3_factors(shifts):
    """From four bytes of shifts, the high bytes of their factors in fp16."""
    return (0x0F0F0F0F - (shifts & E4M3_SHIFTS * 0x01010101)) * 4


@gluon.jit
def shifted_words(words, factors, block):
    """Four E4M3 codes in each word, times that block's factor and rounded."""
    factors = picked(factors, 0, block * 0x1010 + 0x0404)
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
def e5m2_marks(shifts):
    """The same four bytes, with the top bit set where a block stays normal."""
    return shifts & 0x7F7F7F7F | ~exceeds(shifts, _E5M2_SHIFTS) & -0x7F7F7F80  # 0x80808080


@gluon.jit
def e2m1_to_e5m2(codes, marks, block):
    """Each 16 bits give a word of four elements, times the gain and halved as that block's mark
    says. A block that would not stay normal becomes zero.

    Bit operations have half the rate of others, so multiplications stand in for all that they can.
    """
    codes = codes.to(gl.uint16, bitcast=True).to(gl.int32)
    shifts = word_of("dp4a.u32.u32 $0, $1, $2, -128;", (marks, 1 << 8 * block))
    large = 0x7A787674 - shifts * 0x04040404  # 2, 3, 4 and 6
    small = 0x72706C00 - shifts * 0x04040400  # 0 to 1.5
    stays = picked(marks, 0, block * 0x1111 + 0x8888)
    sizes = picked(small, large, word_of("lop3.b32 $0, $1, $2, 0x7777, 0x80;", (codes, stays)))
    # The assembler would copy a constant into a new register for each use.
    ones = word_of("min.u32 $0, $1, 0x01010101;", (lane() + 0x01010101,))
    return word_of("mad.lo.s32 $0, $1, 128, $2;", (picked(ones, ones, codes), sizes))
