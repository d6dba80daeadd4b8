"""What the grouped quantizer reads: rows as they lie, gathered ones, or a gate's results."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lineal.kernels.elements import prefetch
from lineal.kernels.gated import openness, paired


class Front(NamedTuple):
    """The fields of `Rows`, from one matrix's first row on. An absent one is an empty tuple."""

    matrix: Any
    row_stride: Any
    column_stride: Any
    tokens: Any
    gating: Any
    """The routing weights and the slots."""
    dh: Any
    dweights: Any


@gluon.jit
def rows_from(first, column, C: gl.constexpr):
    """A tile's rows as a vector. As [rows, 1], a thread would load or store each one 8 times."""
    return first + gl.arange(0, C.rows, gl.SliceLayout(1, column.type.layout))


@gluon.jit
def read(
    front,
    first,
    column,
    rows,
    columns,
    ACTIVATION: gl.constexpr,
    RESULTS: gl.constexpr,
    C: gl.constexpr,
):
    """A tile of each of the `Rows.results`, which have `columns` each."""
    DTYPE: gl.constexpr = front.matrix.dtype.element_ty
    row = rows_from(first, column, C)
    exists = row < rows
    inside = exists[:, None] & (column < columns)
    if len(front.tokens) > 0:
        row = gl.load(front.tokens[0] + row, exists, 0)
    down = row.to(gl.int64)[:, None]
    pointers = front.matrix + down * front.row_stride + column * front.column_stride
    if len(front.gating) == 0:
        return (gl.load(pointers, inside, 0.0),)
    else:
        slot = gl.load(front.gating[1] + row, exists, 0)
        x, up = gl.load(pointers, inside, 0.0), gl.load(pointers + columns, inside, 0.0)
        if len(front.dh) > 0:
            dh = gl.load(front.dh[0] + down * columns + column, inside, 0.0).to(gl.float32)
        weight = gl.load(front.gating[0] + slot, exists, 0.0).to(gl.float32)[:, None]
        x, up = x.to(gl.float32), up.to(gl.float32)
        p, slope = openness(x, ACTIVATION)
        if len(front.dh) == 0:
            return (paired((x * p * weight * up).to(DTYPE)),)
        else:
            opened, both = x * p, up * dh
            tiles = (paired(((p + x * slope) * weight * both).to(DTYPE)),)
            tiles += (paired((opened * weight * dh).to(DTYPE)),)
            if RESULTS == 3:
                tiles += (paired((opened * weight * up).to(DTYPE)),)
            if len(front.dweights) > 0:
                gl.store(front.dweights[0] + row, gl.sum(opened * both, 1), exists)
            return tiles


@gluon.jit
def read_ahead(front, first, rows, columns, C: gl.constexpr):
    """Bring a tile of whole rows into L2, which keeps the bus full without taking registers."""
    LINE: gl.constexpr = 1024 // front.matrix.dtype.element_ty.primitive_bitwidth
    LINES: gl.constexpr = C.columns // LINE
    line = gl.arange(0, C.rows * LINES, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    row, column = (first + line // LINES).to(gl.int64), line % LINES * LINE
    inside = (row < rows) & (column < columns)
    pointers = front.matrix + row * front.row_stride + column * front.column_stride
    prefetch(pointers, inside)
    if len(front.gating) > 0:
        prefetch(pointers + columns, inside)
    if len(front.dh) > 0:
        prefetch(front.dh[0] + row * columns + column, inside)
