"""Codes in registers to the elements that the tensor cores take, with their blocks' scales in."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lineal.kernels.elements import scale_value

_E5M2_GAIN = gl.constexpr(2.0**13)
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
def _picked(low, high, nibbles):
    """Each of the first four nibbles picks one of eight bytes."""
    return gl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", (low, high, nibbles), gl.int32, True, pack=1
    )


@gluon.jit
def e5m2_tables(exponents):
    """For MXFP4's scales [row, block]: each block's E5M2 codes of 2, 3, 4 and 6 under one scale
    for the row, and that scale. A block that is too far below the row's largest becomes zero."""
    largest = gl.max(exponents.to(gl.int32), 1)
    shifts = largest[:, None] - exponents.to(gl.int32)
    tables = gl.where(shifts > _E5M2_SHIFTS, 0, 0x7A787674 - shifts * 0x04040404)
    return tables, scale_value(largest.to(gl.uint8)) * (1 / _E5M2_GAIN)


@gluon.jit
def e2m1_to_e5m2(codes, tables):
    """Each 16 bits give a word of four elements."""
    codes = codes.to(gl.uint16, bitcast=True).to(gl.int32)
    small = gl.maximum(tables - 0x08080A00, 0) & -0x100  # 0, 0.5, 1 and 1.5
    signs = _picked(codes << 4, codes, gl.full_like(codes, 0x5140)) & -0x7F7F7F80  # 0x80808080
    return _picked(small, tables, codes & 0x7777) | signs
