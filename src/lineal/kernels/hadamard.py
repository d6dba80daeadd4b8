"""`core.hadamard.sums` for a tile in registers, in one order for every kernel.

The matrix is a product of one factor for each of the seven bits of a column's place in its block.
The tensor cores apply the low four, which include the two that lie across threads.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2


@gluon.jit
def _signs(COUNT: gl.constexpr, LAYOUT: gl.constexpr):
    """COUNT copies of the matrix of size 16, with its columns in an order that gives each thread
    four adjacent sums."""
    FLAT: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    row, column = (
        gl.arange(0, 16, gl.SliceLayout(1, FLAT)),
        gl.arange(0, 16, gl.SliceLayout(0, FLAT)),
    )
    column = column % 8 // 2 * 4 + column // 8 * 2 + column % 2
    is_odd = 0x6996 >> (row[:, None] & column[None, :]) & 1
    signs = (1 - 2 * is_odd).to(gl.float32).to(gl.bfloat16)[None, :, :]
    return gl.broadcast(signs, gl.full((COUNT, 16, 16), 0, gl.bfloat16, LAYOUT))[0]


@gluon.jit
def _times_signs(x, total):
    """A wider type goes in as exact pieces of bf16, the smallest first."""
    signs = _signs(x.shape[0], gl.DotOperandLayout(1, total.type.layout, 2))
    if x.dtype == gl.bfloat16:
        return mma_v2(x, signs, total)
    else:
        rest, pieces = x.to(gl.float32), ()
        for _ in gl.static_range(3 if x.dtype == gl.float32 else 2):
            piece = (rest.to(gl.int32, bitcast=True) & -0x10000).to(gl.float32, bitcast=True)
            pieces += (piece.to(gl.bfloat16),)
            rest -= piece
        for index in gl.static_range(len(pieces)):
            total = mma_v2(pieces[len(pieces) - 1 - index], signs, total)
        return total


@gluon.jit
def staged(tile):
    """The tile in shared memory, a block to a row. One of 128 x 128 can be read in either way."""
    BITS: gl.constexpr = tile.dtype.primitive_bitwidth
    blocks = tile.reshape((tile.shape[0] * tile.shape[1] // 128, 128))
    return gl.allocate_shared_memory(
        tile.dtype, blocks.shape, gl.NVMMASharedLayout(128, BITS), blocks
    )


@gluon.jit
def rotated(blocks):
    """From shared memory to fp32 in registers. A warp takes eight blocks at a time."""
    COUNT: gl.constexpr = blocks.shape[0] // 8
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1, 1], [1, 16, 8])
    x = blocks.load(gl.BlockedLayout([1, 2], [8, 4], [gl.num_warps(), 1], [1, 0]))
    x = x.reshape((COUNT, 8, 8, 16)).permute((0, 2, 1, 3)).reshape((COUNT, 64, 16))
    x = gl.convert_layout(x, gl.DotOperandLayout(0, SUMS, 2))
    x = _times_signs(x, gl.zeros((COUNT, 64, 16), gl.float32, SUMS))
    for _ in gl.static_range(3):
        # Each step takes the outermost of the high bits, and leaves it innermost.
        first, second = gl.split(x.reshape((COUNT, 2, 512)).permute((0, 2, 1)))
        x = gl.join(first + second, first - second)
    return x.reshape((COUNT, 8, 2, 4, 2, 8)).permute((0, 1, 5, 3, 2, 4)).reshape((8 * COUNT, 128))
