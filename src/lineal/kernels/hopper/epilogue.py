"""Writing a consumer's sums: in pieces 128 bytes wide, through shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from lineal.kernels.compat import barrier, tma_store

_NOWHERE = gl.constexpr(2**31 - 128)
"""A row past the end of any output."""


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
def _store_directly(out, piece, at, end, n):
    LAYOUT: gl.constexpr = piece.type.layout
    row = at[0] + gl.arange(0, piece.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    column = at[1] + gl.arange(0, piece.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(out + row.to(gl.int64) * n + column, piece, (row < end) & (column < n))


@gluon.jit
def store_piece(out, out_data, buffers, piece, at, end, problem, INDEX: gl.constexpr):
    """Write the rows before `end`. With `out_data`, that may be before the end of `out`."""
    if is_pointer(out.type):
        # The copy engine cannot write rows that start off a 16-byte boundary.
        _store_directly(out, piece.to(out.dtype.element_ty), at, end, problem.n)
    else:
        buffer, row = buffers.index(INDEX % buffers.shape[0]), at[0]
        narrow = piece.to(out.dtype)
        tma.store_wait(buffers.shape[0] - 1)
        barrier()
        buffer.store(narrow)
        fence_async_shared()
        barrier()
        if len(out_data) > 0:
            # The copy engine would write another group's rows. It gets none, since leaving
            # its store out would upset the count of those in flight.
            row = gl.where(row + 64 <= end, row, _NOWHERE)
        tma_store(out, [row, at[1]], buffer)
        if len(out_data) > 0:  # noqa: SIM102
            if (row == _NOWHERE) & (at[0] < end):
                VECTOR: gl.constexpr = piece.shape[1] // 8
                ROWS: gl.constexpr = gl.BlockedLayout([1, VECTOR], [4, 8], [4, 1], [1, 0])
                n = problem.n // VECTOR * VECTOR  # It is; now the compiler knows.
                _store_directly(out_data[0], buffer.load(ROWS), at, end, n)
