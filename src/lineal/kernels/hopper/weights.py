"""64 rows of a streamed weight, from a stage to the instruction's first operand.

Widening is bound by the number of instructions. A thread gets all of a row's scales for a step in
one word, and works out every block's itself, which saves a dozen shuffles.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lineal.kernels import widening
from lineal.kernels.elements import block_scale_value
from lineal.kernels.hopper.shared import from_row

_QUAD = gl.constexpr(4)
"""The neighbouring threads that share a row. Each loads the scales of one step for all."""


@gluon.constexpr_function
def _unit_layout(groups):
    """[row, group, thread of the quad], where a unit gives one register of the operand."""
    across = [[0, 1 << bit, 0] for bit in range(groups.bit_length() - 1)]
    lanes = [[0, 0, 1], [0, 0, 2], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    warps = [[16, 0, 0], [32, 0, 0]]
    return gl.DistributedLinearLayout([*across, [8, 0, 0]], lanes, warps, [], [64, groups, 4])


@gluon.constexpr_function
def _flat_layout(groups):
    """The same as [row, unit]."""
    across = [[0, 4 << bit] for bit in range(groups.bit_length() - 1)]
    lanes, warps = [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout([*across, [8, 0]], lanes, warps, [], [64, 4 * groups])


@gluon.jit
def _place_in_quad():
    """Triton takes this, and what follows from it, to be the same in all four threads."""
    return gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, True, pack=1) & 3


@gluon.jit
def load_batch(source, taken, SUMS: gl.constexpr, C: gl.constexpr):
    """The rows' stored scales for four steps from the `taken`th, if they change along K and skip
    the ring. One step is too short to hide their loading. Past K any scale suits the zeros."""
    vector, first, n, start, k = source
    batch = ()
    if C.b_block > 0:
        BLOCKS: gl.constexpr = C.depth // C.b_block
        # From the tile's own start, offsets fit 32 bits. That saves registers.
        base = from_row(vector, gl.minimum(first, n - 1)).base
        row = gl.minimum(gl.arange(0, 64, gl.SliceLayout(1, SUMS)), gl.maximum(n - 1 - first, 0))
        rows = (row >> vector.shift) * vector.stride
        block = (start + (taken + _place_in_quad()) * C.sharers) * BLOCKS
        for index in gl.static_range(0, BLOCKS, 4 if C.scale_words else 1):
            within = gl.minimum(block + index, (k - 1) // C.b_block)
            if C.scale_words:
                batch += (gl.load(base.to(gl.pointer_type(gl.int32)) + (rows + within >> 2)),)
            else:
                stored = gl.load(base + (rows + within * vector.step))
                batch += (stored.to(gl.int32, bitcast=BLOCKS == 1),)
    return batch


@gluon.jit
def as_words(batch):
    """A batch that came byte by byte, packed."""
    if len(batch) < 4:
        return batch
    else:
        words = ()
        for at in gl.static_range(0, len(batch), 4):
            words += (batch[at] | batch[at + 1] << 8 | batch[at + 2] << 16 | batch[at + 3] << 24,)
        return words


@gluon.jit
def next_scales(held, batch, taken, source, SUMS: gl.constexpr, C: gl.constexpr):
    """The words of the step after so many were `taken`; then the quad's, and those on their way."""
    words = ()
    if C.b_block > 0:
        if taken % _QUAD == 0:
            held, batch = as_words(batch), load_batch(source, taken + _QUAD, SUMS, C)
        for index in gl.static_range(len(held)):
            words += (
                gl.inline_asm_elementwise(
                    "shfl.sync.idx.b32 $0, $1, $2, 0x1C1F, -1;",
                    "=r,r,r",
                    (held[index], taken),
                    gl.int32,
                    is_pure=False,
                    pack=1,
                ),
            )
    return words, held, batch


@gluon.jit
def _along_rows(x, GROUPS: gl.constexpr):
    """A value for each row, as [row, 1, 1]."""
    LAYOUT: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(2, _unit_layout(GROUPS)))
    return gl.convert_layout(x, LAYOUT, assert_trivial=True)[:, None][:, :, None]


@gluon.jit
def _of_groups(words, GROUPS: gl.constexpr):
    """The byte of each group's block, as [row, group, 1]."""
    LAYOUT: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(2, _unit_layout(GROUPS)))
    block = gl.arange(0, GROUPS, LAYOUT)[None, :][:, :, None] // (GROUPS // (4 * len(words)))
    word = gl.where(
        block < 4, _along_rows(words[0], GROUPS), _along_rows(words[len(words) - 1], GROUPS)
    )
    return word >> block % 4 * 8 & 0xFF


@gluon.jit
def _load_units(ring, stage, ROW: gl.constexpr, UNIT: gl.constexpr, C: gl.constexpr):
    BYTES: gl.constexpr = C.depth // C.packing
    GROUPS: gl.constexpr = 8 * BYTES // UNIT.primitive_bitwidth // _QUAD
    STORED: gl.constexpr = gl.NVMMASharedLayout(BYTES, UNIT.primitive_bitwidth, rank=2)
    stages = ring.b._reinterpret(UNIT, [C.stages, C.tile_n, GROUPS * _QUAD], STORED)
    units = stages.index(stage).slice(ROW, 64).load(_flat_layout(GROUPS))
    units = units.reshape((64, GROUPS, _QUAD))
    return gl.convert_layout(units, _unit_layout(GROUPS), assert_trivial=True)


@gluon.jit
def _as_operand(x, SUMS: gl.constexpr):
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 32 // x.dtype.primitive_bitwidth)
    return gl.convert_layout(x.reshape((64, 128)), LAYOUT, assert_trivial=True)


@gluon.jit
def _in_eight_bits(ring, stage, words, ROW: gl.constexpr, SUMS: gl.constexpr, C: gl.constexpr):
    """MXFP4 or MXFP8 under the largest scale that each row has in this step, and that scale."""
    largest = widening.largest_byte(words[0])
    shifts = _of_groups((largest * 0x01010101 - words[0],), 8)
    if C.packing == 2:
        x = widening.e2m1_to_e5m2(_load_units(ring, stage, ROW, gl.int16, C), shifts)
        x = widening.bytes_of(x).to(gl.float8e5, bitcast=True)
    else:
        x = widening.shifted_words(_load_units(ring, stage, ROW, gl.int32, C), shifts)
        x = widening.bytes_of(x).to(gl.float8e4nv, bitcast=True)
    scale = block_scale_value(largest.to(gl.uint8), C.b_block, True)
    return _as_operand(x, SUMS), (scale * (1 / widening.E5M2_GAIN) if C.packing == 2 else scale)


@gluon.jit
def _in_sixteen_bits(ring, stage, words, ROW: gl.constexpr, SUMS: gl.constexpr, C: gl.constexpr):
    """With any scales of short blocks multiplied in."""
    if C.packing == 2:
        x = _as_operand(widening.e2m1_to_bf16(_load_units(ring, stage, ROW, gl.uint8, C)), SUMS)
    else:
        x = ring.b.index(stage).slice(ROW, 64).load(gl.DotOperandLayout(0, SUMS, 2)).to(gl.float16)
    if x.dtype != ring.a.dtype:
        x = widening.e4m3_to_bf16(x)
    if C.b_block > 0 and C.b_block < C.depth:
        scales = block_scale_value(_of_groups(words, 16).to(gl.uint8), C.b_block, True)
        bits = widening.bf16_bits(scales).broadcast_to((64, 16, _QUAD)).to(gl.int16)
        x = widening.times(x, _as_operand(gl.join(bits, bits), SUMS))
    return x


@gluon.jit
def weight_operand(ring, stage, words, ROW: gl.constexpr, SUMS: gl.constexpr, C: gl.constexpr):
    """The operand, and the scale that its rows have in this step, if there is one."""
    factor = ()
    if C.b_block == C.depth:
        factor = (words[0].to(gl.float32, bitcast=True)[:, None],)
    if ring.a.dtype.primitive_bitwidth == 16:
        return _in_sixteen_bits(ring, stage, words, ROW, SUMS, C), factor
    elif C.b_block == 32:
        x, scale = _in_eight_bits(ring, stage, words, ROW, SUMS, C)
        return x, (scale[:, None],)
    elif C.parts > 2:  # Narrow instructions would each read it again.
        return ring.b.index(stage).slice(ROW, 64).load(gl.DotOperandLayout(0, SUMS, 4)), factor
    else:
        return ring.b.index(stage).slice(ROW, 64), factor
