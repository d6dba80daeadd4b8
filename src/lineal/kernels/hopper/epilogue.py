"""Writing a consumer's sums: in pieces 128 bytes wide, through shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from lineal.kernels.compat import barrier, tma_store


@gluon.constexpr_function
def is_pointer(kind):
    return isinstance(kind, gl.pointer_type)


@gluon.jit
def split_columns(pieces, WIDTH: gl.constexpr):
    """Halve each piece until it is WIDTH columns wide. No value leaves its register."""
    if pieces[0].shape[1] == WIDTH:
        return pieces
    else:
        HALF: gl.constexpr = pieces[0].shape[1] // 2
        halves = ()
        for index in gl.static_range(len(pieces)):
            left, right = gl.split(pieces[index].reshape((64, 2, HALF)).permute((0, 2, 1)))
            halves += (left, right)
        return split_columns(halves, WIDTH)


@gluon.jit
def store_piece(out, buffers, piece, first_row, first_column, problem, INDEX: gl.constexpr):
    if is_pointer(out.type):
        # The copy engine cannot write rows that start off a 16-byte boundary.
        LAYOUT: gl.constexpr = piece.type.layout
        row = first_row + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))[:, None]
        column = first_column + gl.arange(0, piece.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
        pointers = out + row.to(gl.int64) * problem.n + column
        gl.store(pointers, piece.to(out.dtype.element_ty), (row < problem.m) & (column < problem.n))
    else:
        buffer = buffers.index(INDEX % buffers.shape[0])
        narrow = piece.to(out.dtype)
        tma.store_wait(buffers.shape[0] - 1)
        barrier()
        buffer.store(narrow)
        fence_async_shared()
        barrier()
        tma_store(out, [first_row, first_column], buffer)
