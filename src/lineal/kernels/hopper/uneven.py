"""MXFP8 whose blocks are too far apart to share a scale.

The usual loop needs one scale for a token, and shifts a weight's blocks to the largest scale in a
step. A consumer first reads its tile's scales. Where they do not allow that, as for a token with a
massive activation, it multiplies a part of 32 tokens block by block, with both blocks' own scales.
A step in which a weight's blocks lie too far apart takes further rounds, for those left over.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lineal.kernels import widening
from lineal.kernels.elements import scale_value
from lineal.kernels.hopper.addresses import from_lane, release, wait_until_full
from lineal.kernels.hopper.multiplies import as_operand, multiply, waited, zeros
from lineal.kernels.hopper.shared import advance
from lineal.kernels.hopper.sums import promoted
from lineal.kernels.hopper.weights import as_words, in_eight_bits, load_scales, scale_rows

_PART = gl.constexpr(32)
_FAR = gl.constexpr(1 << 8)
"""The bit after the parts': some step of the weight takes several rounds."""
_ALL = gl.constexpr(0xFFFF)
"""The bits of all parts, and more: the weight's blocks keep their own scales too."""
_LARGEST_EXPONENT = gl.constexpr(127 + 80)
"""Under a larger scale of the weight's, a sum could overflow before it meets the token's."""
_SURVEY = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0]))
"""[row, run of blocks]"""


@gluon.jit
def _either(a, b):
    return a | b


@gluon.jit
def _words(source, rows, block, BLOCKS: gl.constexpr, C: gl.constexpr):
    return as_words(load_scales(source, rows, block, BLOCKS, C), C)


@gluon.jit
def uneven_parts(tile, weight, tokens, C: gl.constexpr):
    """A bit for each part that needs its blocks' own scales in this tile's steps."""
    RUN: gl.constexpr = 16 if C.scale_run > 1 else 4  # Single bytes take a register each.
    found, start = gl.zeros((_PART, 8), gl.int32, _SURVEY), tile.entry // 32
    rows = gl.arange(0, _PART, gl.SliceLayout(1, _SURVEY))[:, None]
    for first in range(start // RUN * RUN, start + 4 * tile.steps, 8 * RUN):
        block = first + RUN * gl.arange(0, 8, gl.SliceLayout(0, _SURVEY))[None, :]
        of_weight = _words(weight, rows, block, RUN, C)
        of_weight += _words(weight, _PART + rows, block, RUN, C)
        for part in gl.static_range(C.parts):
            words = _words(tokens, part * _PART + rows, block, RUN, C)
            base, offsets = scale_rows(tokens, part * _PART + rows)
            even = gl.load(base + offsets).to(gl.int32) * 0x01010101
            differs = words[0] ^ even
            for index in gl.static_range(1, len(words)):
                differs |= words[index] ^ even
            found |= gl.where(differs == 0, 0, 1 << part)
        for index in gl.static_range(len(of_weight)):
            largest = widening.largest_byte(of_weight[index])
            far = (largest * 0x01010101 - of_weight[index]) & ~(widening.E4M3_SHIFTS * 0x01010101)
            found |= gl.where(largest > _LARGEST_EXPONENT, _ALL, gl.where(far != 0, _FAR, 0))
    return gl.reduce(found.reshape((found.numel,)), 0, _either)


@gluon.jit
def remaining_scales(first_scales, uneven):
    """What the tokens' sums still lack, from the scales of their first blocks."""
    part = gl.arange(0, first_scales.shape[0], first_scales.type.layout) // _PART
    return gl.where(uneven >> part & 1 == 0, scale_value(first_scales), 1.0)


@gluon.jit
def _scale_of(word, BLOCK: gl.constexpr):
    return scale_value((word >> 8 * BLOCK).to(gl.uint8))


@gluon.jit
def _spread(of_lane, sums):
    """From a value for one token in each lane, [1, token]."""
    lanes = gl.arange(0, _PART, gl.SliceLayout(0, sums.type.layout))
    values = from_lane(of_lane.to(gl.int32, bitcast=True), lanes)
    return values.to(gl.float32, bitcast=True)[None, :]


@gluon.jit
def _lowest(bits):
    return widening.word_of("bfind.u32 $0, $1;", (bits & -bits,))


@gluon.jit
def _token_word(tokens, remaining, block, C: gl.constexpr):
    """A step's scales of the first of these parts: one token's in each lane."""
    part = gl.maximum(_lowest(remaining), 0)  # There may be none.
    return _words(tokens, part * _PART + widening.lane(), block, 4, C)[0]


@gluon.jit
def _by_blocks(ring, stage, weight, part, of_rows, of_token, C: gl.constexpr):
    """A part's sums in one step."""
    total = zeros(ring, C)[0]
    for first in gl.static_range(0, 4, 2):
        blocks = ()
        for index in gl.static_range(first, first + 2):
            blocks += multiply(ring, stage, weight, part, (total,), False, C, index, 1)
        blocks = waited(blocks)
        for index in gl.static_range(first, first + 2):
            both = _scale_of(of_rows, index)[:, None] * _spread(_scale_of(of_token, index), total)
            total = promoted(total, blocks[index - first], (both,))
    return total


@gluon.jit
def _round(scales, pending, uneven):
    """Of the `pending` blocks, whose bytes are set: the scales that this round gives them, the
    factors for that, and those left over. The others get a factor of zero."""
    scales &= pending
    common = gl.where(uneven == _ALL, scales, widening.largest_byte(scales) * 0x01010101)
    left = widening.picked(widening.exceeds(common - scales, widening.E4M3_SHIFTS), 0, 0xBA98)
    taken = pending & ~left
    return common & taken, widening.e4m3_factors(common - scales) & taken, pending & left


@gluon.jit
def _add_round(ring, stage, totals, weight, of_rows, tokens, block, uneven, C: gl.constexpr):
    remaining, updated = uneven & (1 << C.parts) - 1, ()
    of_token = _token_word(tokens, remaining, block, C)
    for first in gl.static_range(0, C.parts, C.run):
        sums = totals[first : first + C.run]
        sums = waited(multiply(ring, stage, weight, first, sums, False, C))
        common = _scale_of(widening.largest_byte(of_rows), 0)
        for part in gl.static_range(first, first + C.run):
            factor = gl.where(uneven >> part & 1 == 0, common, 0.0)
            updated += (promoted(totals[part], sums[part - first], (factor[:, None],)),)
    totals = updated
    while remaining != 0:
        chosen, remaining = _lowest(remaining), remaining & remaining - 1
        term, updated = _by_blocks(ring, stage, weight, chosen, of_rows, of_token, C), ()
        if remaining != 0:
            of_token = _token_word(tokens, remaining, block, C)
        for part in gl.static_range(C.parts):
            total = totals[part]
            if chosen == part:
                total = promoted(total, term, ())
            updated += (total,)
        totals = updated
    return totals


@gluon.jit
def sum_uneven(ring, stage, phase, steps, sources, uneven, HALF: gl.constexpr, C: gl.constexpr):
    """The sums of an uneven part have its tokens' scales in."""
    ROW: gl.constexpr = 64 * (HALF // C.sharers)
    totals = zeros(ring, C)
    SUMS: gl.constexpr = totals[0].type.layout
    rows, uneven = gl.arange(0, 64, gl.SliceLayout(1, SUMS)), from_lane(uneven, 0)
    source, tokens = sources
    block, end = 4 * source.start, 4 * (source.start + steps * C.sharers)
    scales = _words(source, rows, block, 4, C)[0]
    pending = gl.full_like(scales, -1)
    while block < end:
        of_rows, factors, pending = _round(scales, pending, uneven)
        repeats = 0
        if uneven & _FAR != 0:
            repeats = from_lane(gl.reduce(pending, 0, _either), 0)
        following = gl.where(repeats != 0, block, block + 4 * C.sharers)
        scales = _words(source, rows, following, 4, C)[0]
        wait_until_full(ring, stage, phase)
        weight = as_operand(in_eight_bits(ring, stage, factors, ROW, C), SUMS, C)
        totals = _add_round(ring, stage, totals, weight, of_rows, tokens, block, uneven, C)
        if repeats == 0:
            release(ring, stage)
            stage, phase = advance(stage, phase, C.stages, C.sharers)
            pending = gl.full_like(scales, -1)
        block = following
    return totals, stage, phase
