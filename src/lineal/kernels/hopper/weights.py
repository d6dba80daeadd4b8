"""64 rows of a streamed weight, from a stage to the instruction's first operand.

Four neighbouring threads share a row. Each loads a quarter of its scales, and passes them on.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lineal.kernels import widening
from lineal.kernels.elements import block_scale_value, prefetch
from lineal.kernels.hopper.shared import entry_pointers, lane_layout


@gluon.constexpr_function
def _unit_layout(units):
    """[row, unit], where a unit gives one register of the operand."""
    across = [[0, 4 << bit] for bit in range(units.bit_length() - 3)]
    lanes = [[0, int(units > 1)], [0, 2 * int(units > 1)], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([[8, 0], *across], lanes, [[16, 0], [32, 0]], [], [64, units])


@gluon.jit
def block_scales(vector, first, n, step, k, C: gl.constexpr):
    """The stored scales [row, block] of a step, if they change along K and skip the ring."""
    if C.b_block == 0:
        return ()
    else:
        BLOCKS: gl.constexpr = C.depth // C.b_block
        LAYOUT: gl.constexpr = _unit_layout(BLOCKS)
        rows = entry_pointers(vector, first, n, 64, gl.SliceLayout(1, LAYOUT))[:, None]
        block = step * BLOCKS + gl.arange(0, BLOCKS, gl.SliceLayout(0, LAYOUT))[None, :]
        return (gl.load(rows + block.to(gl.int64) * vector.step, block * C.b_block < k, 0),)


@gluon.jit
def warm_scales(vector, first, n, k, C: gl.constexpr):
    """Scales are loaded one step ahead, which hides L2's latency but not the memory's."""
    if C.b_block > 0:
        LINE: gl.constexpr = 1024 // vector.base.dtype.element_ty.primitive_bitwidth
        rows, blocks = entry_pointers(vector, first, n, 64, lane_layout(4)), gl.cdiv(k, C.b_block)
        for block in range(0, blocks + LINE - 1, LINE):
            pointers = rows + gl.minimum(block, blocks - 1).to(gl.int64) * vector.step
            prefetch(pointers, gl.full_like(pointers.to(gl.int64), 1))


@gluon.jit
def _spread(words, UNITS: gl.constexpr):
    """[row, block] to [row, unit]."""
    first, second, third, fourth = gl.inline_asm_elementwise(
        """shfl.sync.idx.b32 $0, $4, 0, 0x1C1F, -1;
        shfl.sync.idx.b32 $1, $4, 1, 0x1C1F, -1;
        shfl.sync.idx.b32 $2, $4, 2, 0x1C1F, -1;
        shfl.sync.idx.b32 $3, $4, 3, 0x1C1F, -1;""",
        "=&r,=&r,=&r,=&r,r",
        [words],
        (gl.int32, gl.int32, gl.int32, gl.int32),
        is_pure=False,
        pack=1,
    )
    BLOCKS: gl.constexpr = words.shape[1]
    x = gl.join(gl.join(first, third), gl.join(second, fourth))
    for bit in gl.static_range(2):
        if (4 * BLOCKS << bit) < UNITS:
            x = gl.join(x, x)
    x = x.reshape((64, BLOCKS // 4, 4, UNITS // BLOCKS)).permute((0, 1, 3, 2))
    return gl.convert_layout(x.reshape((64, UNITS)), _unit_layout(UNITS), assert_trivial=True)


@gluon.jit
def _as_operand(x, SUMS: gl.constexpr):
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 32 // x.dtype.primitive_bitwidth)
    return gl.convert_layout(x.reshape((64, 128)), LAYOUT, assert_trivial=True)


@gluon.jit
def unpacked(weight, SUMS: gl.constexpr):
    """Bytes that outlive a step travel as words, with their signs flipped. The assembler would
    merge a plain copy with the running multiply's registers, and then wait for each one."""
    if weight.dtype == gl.int32:
        x = _as_operand(widening.bytes_of(weight), SUMS)
        x = gl.inline_asm_elementwise(
            "xor.b32 $0, $1, 0x80808080;", "=r,r", (x,), gl.int8, False, pack=4
        )
        return x.to(gl.float8e5, bitcast=True)
    else:
        return weight


@gluon.jit
def _of_rows(scales, SUMS: gl.constexpr):
    flat = scales.reshape((64,))
    return gl.convert_layout(flat, gl.SliceLayout(1, SUMS), assert_trivial=True)[:, None]


@gluon.jit
def weight_operand(ring, stage, scales, ROW: gl.constexpr, SUMS: gl.constexpr, C: gl.constexpr):
    """The operand, and the scale that its rows have in this step, if there is one."""
    codes, factor = ring.b.index(stage).slice(ROW, 64), ()
    if C.blockwise:
        of_rows = ring.b_scales.index(stage).slice(ROW, 64)
        factor = (of_rows.load(gl.SliceLayout(1, SUMS))[:, None],)
    if C.b_block == C.depth:
        factor = (_of_rows(scales[0], SUMS),)
    if ring.a.dtype == ring.b.dtype:
        return codes, factor
    elif ring.a.dtype == gl.float8e4nv:
        WORDS: gl.constexpr = gl.NVMMASharedLayout(64, 16, rank=2)
        words = ring.b._reinterpret(gl.int16, [C.stages, C.tile_n, 32], WORDS)
        tables, largest = widening.e5m2_tables(scales[0])
        units = words.index(stage).slice(ROW, 64).load(_unit_layout(32))
        x = widening.e2m1_to_e5m2(units, _spread(tables, 32))
        if C.ahead:
            x ^= -0x7F7F7F80
        else:
            x = _as_operand(widening.bytes_of(x).to(gl.float8e5, bitcast=True), SUMS)
        return x, (_of_rows(largest, SUMS),)
    else:
        if C.packing == 2:
            x = _as_operand(widening.e2m1_to_bf16(codes.load(_unit_layout(64))), SUMS)
        else:
            x = codes.load(gl.DotOperandLayout(0, SUMS, 2)).to(gl.float16)
            if ring.a.dtype == gl.bfloat16:
                x = widening.e4m3_to_bf16(x)
        if C.b_block > 0 and C.b_block < C.depth:
            bits = widening.bf16_bits(block_scale_value(scales[0], C.b_block, True))
            bits = _spread(bits, 64).to(gl.int16)
            x = widening.times(x, _as_operand(gl.join(bits, bits), SUMS))
        return x, factor
