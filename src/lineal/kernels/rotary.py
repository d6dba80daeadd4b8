"""The rotary embedding of queries and keys with their norms; see `core/rotary_reference`.

A row is one head of one token. The first programs take the queries' rows, and the rest the keys'.
A thread holds 8 pairs of a row, so turning needs no exchange. The elements that do not turn are
paired too, which makes every head two tiles of one shape.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lineal.core.rotary_reference import Rotation, dtype_of
from lineal.kernels.elements import follow_previous_kernel
from lineal.kernels.gpu import gpu_for
from lineal.kernels.launch import Constants, Kernel, Options

_WARPS = 4
_VECTOR = 8
"""16-bit elements in the widest load."""
_SUMMING_PROGRAMS = 5
"""How many fit a multiprocessor, with the 96 registers that summing a weight's gradient takes."""
_TERMS_AT_ONCE = gl.constexpr(512)


@dataclass(frozen=True, eq=False)
class _Config(Constants):
    size: int
    width: int
    adjacent: bool
    form: str
    has_pair_tables: bool
    rounds_norm: bool
    rounds_products: bool
    by_token: bool
    unit: int
    """Strides come as multiples of this, so the compiler knows the alignment but not the values."""
    rows: int
    pairs: int
    overlaps: bool


_config = functools.cache(_Config)


def rotate(
    xs: Sequence[Tensor],
    weights: Sequence[Tensor | None],
    cos: Tensor,
    sin: Tensor,
    rotation: Rotation,
    outs: Sequence[Tensor],
) -> None:
    """Both `outs` are dense, in one order."""
    by_token = all(out.transpose(1, 2).is_contiguous() for out in outs)
    config = _plan(xs, xs[0].dtype, weights[0], cos, rotation, by_token, thread_rows=2)
    q_programs, k_programs = _tiles(xs, config)
    _FORWARD(
        cos.get_device(),
        q_programs + k_programs,
        Options(_WARPS, 1, config.overlaps),
        *(q_programs, *_sizes(xs), *_strided(*xs, cos, config=config), sin),
        *(*weights, float(rotation.eps), *outs, config),
    )


def rotate_back(
    dys: Sequence[Tensor],
    xs: Sequence[Tensor | None],
    weights: Sequence[Tensor | None],
    cos: Tensor,
    sin: Tensor,
    rotation: Rotation,
    dxs: Sequence[Tensor],
    dweights: Sequence[Tensor],
) -> None:
    """`dxs` keep the heads of a token together. For `dweights` each program sums its own rows,
    and a second, small kernel adds those terms in a fixed order."""
    # With norms a thread loads two tensors, so one row has as many loads in flight.
    thread_rows = 2 if weights[0] is None else 1
    config = _plan([*dys, *xs], dxs[0].dtype, weights[0], cos, rotation, True, thread_rows)
    tiles, device = _tiles(dys, config), cos.get_device()
    # Queries and keys each round up, and one program too many would make a second wave.
    most = _SUMMING_PROGRAMS * gpu_for(cos).multiprocessors - 1
    steps = -(-sum(tiles) // most) if dweights else 1
    q_programs, k_programs = (-(-count // steps) for count in tiles)
    programs, options = q_programs + k_programs, Options(_WARPS, 1, config.overlaps)
    terms = cos.new_empty((programs, config.size), dtype=torch.float32) if dweights else None
    _BACKWARD(
        *(device, programs, options),
        *(q_programs, *_sizes(dys), steps, *_strided(*dys, *xs, cos, config=config), sin),
        *(*weights, float(rotation.eps), *dxs, terms, config),
    )
    if dweights:
        strips = -(-config.size // _VECTOR)
        _TOTAL(device, 2 * strips, options, q_programs, programs, terms, *dweights, config)


def _plan(
    inputs: Sequence[Tensor | None],
    dtype: torch.dtype,
    weight: Tensor | None,
    cos: Tensor,
    rotation: Rotation,
    by_token: bool,
    thread_rows: int,
) -> _Config:
    given = [x for x in (*inputs, cos) if x is not None]
    size, normed = given[0].shape[-1], rotation.normed_dtype(dtype, dtype_of(weight))
    pairs = max(1 << (size // 2 - 1).bit_length(), _VECTOR)
    return _config(
        size=size,
        width=rotation.width,
        adjacent=rotation.adjacent,
        form=rotation.form,
        has_pair_tables=cos.shape[-1] < rotation.width,
        rounds_norm=normed != torch.float32,
        rounds_products=rotation.product_dtype(normed, cos.dtype) != torch.float32,
        by_token=by_token,
        unit=math.gcd(_VECTOR, *(n for x in given for n in (x.shape[-1], *_strides(x)))),
        rows=thread_rows * 32 * _WARPS * _VECTOR // pairs,
        pairs=pairs,
        overlaps=gpu_for(cos).family == "hopper",
    )


def _tiles(xs: Sequence[Tensor], config: _Config) -> list[int]:
    return [-(-math.prod(x.shape[:3]) // config.rows) for x in xs]


def _sizes(xs: Sequence[Tensor]) -> tuple[int, ...]:
    batch, q_heads, tokens, _ = xs[0].shape
    return batch, tokens, q_heads, xs[1].shape[1]


def _strides(x: Tensor) -> list[int]:
    """All but the last. A dimension of one element is broadcast."""
    return [0 if length == 1 else x.stride(dim) for dim, length in enumerate(x.shape[:-1])]


def _strided(*tensors: Tensor | None, config: _Config) -> list[Tensor | int | None]:
    """Each tensor, and then its strides."""
    arguments: list[Tensor | int | None] = []
    for x in tensors:
        arguments += [None] * 4 if x is None else [x, *(n // config.unit for n in _strides(x))]
    return arguments


@gluon.constexpr_function
def _layout(columns, thread_columns):
    lanes = columns // thread_columns
    return gl.BlockedLayout([1, thread_columns], [32 // lanes, lanes], [_WARPS, 1], [1, 0])


@gluon.jit
def _columns(COUNT: gl.constexpr, THREAD_COLUMNS: gl.constexpr):
    return gl.arange(0, COUNT, gl.SliceLayout(0, _layout(COUNT, THREAD_COLUMNS)))[None, :]


@gluon.jit
def _side(q_programs, q_heads, k_heads):
    """Whether this program has keys, its number among those that do the same, and their heads."""
    is_key = gl.program_id(0) >= q_programs
    program = gl.program_id(0) - gl.where(is_key, q_programs, 0)
    return is_key, program, gl.where(is_key, k_heads, q_heads)


@gluon.jit
def _rows(tile, batch, tokens, heads, C: gl.constexpr):
    """Each row's number, its (sequence, head, position), and whether there is such a row."""
    row = tile * C.rows + gl.arange(0, C.rows, gl.SliceLayout(1, _layout(C.pairs, 8)))[:, None]
    token = row // heads
    sequence = token // tokens
    place = (sequence.to(gl.int64), (row % heads).to(gl.int64), (token % tokens).to(gl.int64))
    return row.to(gl.int64), place, sequence < batch


@gluon.jit
def _offsets(place, is_key, q_strides, k_strides, C: gl.constexpr):
    total = place[0] * gl.where(is_key, k_strides[0], q_strides[0])
    for dim in gl.static_range(1, 3):
        total += place[dim] * gl.where(is_key, k_strides[dim], q_strides[dim])
    return total * C.unit


@gluon.jit
def _halves(C: gl.constexpr):
    """Each pair's number, and the columns of its two elements unless they are adjacent."""
    pair = _columns(C.pairs, 8)
    half: gl.constexpr = C.width // 2
    if C.width == C.size:
        return pair, pair, pair + half
    else:
        turns = pair < half
        return pair, pair + gl.where(turns, 0, half), pair + gl.where(turns, half, C.size // 2)


@gluon.jit
def _load(base, offsets, inside, COLUMNS: gl.constexpr, C: gl.constexpr):
    """The first and the second elements of the pairs in a row's first COLUMNS, in fp32."""
    if C.adjacent:
        wide: gl.constexpr = _layout(2 * C.pairs, 16)
        column = _columns(2 * C.pairs, 16)
        mask = gl.convert_layout(inside, wide) & (column < COLUMNS)
        both = gl.load(base + gl.convert_layout(offsets, wide) + column, mask, 0.0)
        a, b = gl.split(gl.reshape(both, [both.shape[0], C.pairs, 2]))
        a = gl.convert_layout(a, _layout(C.pairs, 8))
        b = gl.convert_layout(b, _layout(C.pairs, 8))
    else:
        pair, first, second = _halves(C)
        mask = inside & (pair < COLUMNS // 2)
        a = gl.load(base + offsets + first, mask, 0.0)
        b = gl.load(base + offsets + second, mask, 0.0)
    return a.to(gl.float32), b.to(gl.float32)


@gluon.jit
def _store(base, offsets, inside, a, b, C: gl.constexpr):
    a, b = a.to(base.dtype.element_ty), b.to(base.dtype.element_ty)
    if C.adjacent:
        wide: gl.constexpr = _layout(2 * C.pairs, 16)
        column = _columns(2 * C.pairs, 16)
        mask = gl.convert_layout(inside, wide) & (column < C.size)
        both = gl.convert_layout(gl.reshape(gl.join(a, b), [a.shape[0], 2 * C.pairs]), wide)
        gl.store(base + gl.convert_layout(offsets, wide) + column, both, mask)
    else:
        pair, first, second = _halves(C)
        mask = inside & (pair < C.size // 2)
        gl.store(base + offsets + first, a, mask)
        gl.store(base + offsets + second, b, mask)


@gluon.jit
def _table(base, strides, place, inside, C: gl.constexpr):
    offsets = (place[0] * strides[0] + place[2] * strides[1]) * C.unit
    if C.has_pair_tables:
        pair = _columns(C.pairs, 8)
        both = gl.load(base + offsets + pair, inside & (pair < C.width // 2), 0.0).to(gl.float32)
        return both, both
    else:
        return _load(base, offsets, inside, C.width, C)


@gluon.jit
def _only_row(C: gl.constexpr):
    """The offset and the mask of a vector."""
    zero = gl.zeros([1, 1], gl.int32, _layout(C.pairs, 8))
    return zero, zero == 0


@gluon.jit
def _gain(weight, C: gl.constexpr):
    offset, inside = _only_row(C)
    a, b = _load(weight, offset, inside, C.size, C)
    if C.form == "one-plus":
        a, b = a + 1.0, b + 1.0
    return a, b


@gluon.jit
def _rounded(a, b, like, ROUNDS: gl.constexpr):
    if ROUNDS:
        a = a.to(like.dtype.element_ty).to(gl.float32)
        b = b.to(like.dtype.element_ty).to(gl.float32)
    return a, b


@gluon.jit
def _times(a, b):
    """The compiler would fuse a plain product into the next sum, and leave out its rounding."""
    return gl.inline_asm_elementwise(
        "mul.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], dtype=gl.float32, is_pure=True, pack=1
    )


@gluon.jit
def _turned(a, b, cos, sin, table, C: gl.constexpr):
    """Pairs beyond the width pass as they are. `table` has the dtype of 16-bit products."""
    a_cos, b_cos = _rounded(_times(a, cos[0]), _times(b, cos[1]), table, C.rounds_products)
    b_sin, a_sin = _rounded(_times(b, sin[0]), _times(a, sin[1]), table, C.rounds_products)
    first, second = a_cos - b_sin, b_cos + a_sin
    if C.width < C.size:
        turns = _columns(C.pairs, 8) < C.width // 2
        first, second = gl.where(turns, first, a), gl.where(turns, second, b)
    return first, second


@gluon.jit
def _mean(values, C: gl.constexpr):
    return gl.sum(values, 1)[:, None] * (1.0 / C.size)


def _varying(*tensors: str) -> list[str]:
    """The kernel arguments that must not cause a compile."""
    strides = [f"{x}_{dim}" for x in tensors for dim in ("sequence", "head", "position")]
    sizes = ["q_programs", "batch", "tokens", "q_heads", "k_heads"]
    return [*sizes, *strides, "table_sequence", "table_position"]


@gluon.jit(do_not_specialize=_varying("q", "k"))
def _rotate_kernel(
    q_programs,
    batch,
    tokens,
    q_heads,
    k_heads,
    q,
    q_sequence,
    q_head,
    q_position,
    k,
    k_sequence,
    k_head,
    k_position,
    cos,
    table_sequence,
    table_position,
    sin,
    q_weight,
    k_weight,
    eps,
    q_out,
    k_out,
    C: gl.constexpr,
):
    follow_previous_kernel(C.overlaps)
    is_key, program, heads = _side(q_programs, q_heads, k_heads)
    row, place, inside = _rows(program, batch, tokens, heads, C)
    q_strides, k_strides = (q_sequence, q_head, q_position), (k_sequence, k_head, k_position)
    offsets = _offsets(place, is_key, q_strides, k_strides, C)
    a, b = _load(gl.where(is_key, k, q), offsets, inside, C.size, C)
    cosines = _table(cos, (table_sequence, table_position), place, inside, C)
    sines = _table(sin, (table_sequence, table_position), place, inside, C)
    if q_weight is not None:
        gain = _gain(gl.where(is_key, k_weight, q_weight), C)
        inverse = gl.rsqrt(_mean(a * a + b * b, C) + eps)
        a, b = _rounded(a * inverse, b * inverse, q, C.form == "round-first")
        a, b = _rounded(a * gain[0], b * gain[1], q, C.rounds_norm)
    a, b = _turned(a, b, cosines, sines, cos, C)
    if not C.by_token:
        row = (place[0] * heads + place[1]) * tokens + place[2]
    _store(gl.where(is_key, k_out, q_out), row * C.size, inside, a, b, C)


@gluon.jit(do_not_specialize=["steps", *_varying("dq", "dk", "q", "k")])
def _rotate_back_kernel(
    q_programs,
    batch,
    tokens,
    q_heads,
    k_heads,
    steps,
    dq,
    dq_sequence,
    dq_head,
    dq_position,
    dk,
    dk_sequence,
    dk_head,
    dk_position,
    q,
    q_sequence,
    q_head,
    q_position,
    k,
    k_sequence,
    k_head,
    k_position,
    cos,
    table_sequence,
    table_position,
    sin,
    q_weight,
    k_weight,
    eps,
    q_out,
    k_out,
    terms,
    C: gl.constexpr,
):
    follow_previous_kernel(C.overlaps)
    is_key, program, heads = _side(q_programs, q_heads, k_heads)
    dy_strides = (dq_sequence, dq_head, dq_position), (dk_sequence, dk_head, dk_position)
    if q_weight is not None:
        gain = _gain(gl.where(is_key, k_weight, q_weight), C)
    sum_a = gl.zeros([C.rows, C.pairs], gl.float32, _layout(C.pairs, 8))
    sum_b = sum_a
    for step in range(steps):
        row, place, inside = _rows(program * steps + step, batch, tokens, heads, C)
        offsets = _offsets(place, is_key, dy_strides[0], dy_strides[1], C)
        da, db = _load(gl.where(is_key, dk, dq), offsets, inside, C.size, C)
        if q_weight is not None:
            x_strides = (q_sequence, q_head, q_position), (k_sequence, k_head, k_position)
            offsets = _offsets(place, is_key, x_strides[0], x_strides[1], C)
            a, b = _load(gl.where(is_key, k, q), offsets, inside, C.size, C)
        cosines = _table(cos, (table_sequence, table_position), place, inside, C)
        sin_a, sin_b = _table(sin, (table_sequence, table_position), place, inside, C)
        da, db = _turned(da, db, cosines, (-sin_b, -sin_a), cos, C)
        if q_weight is not None:
            da, db = _rounded(da, db, q, C.rounds_norm)
            # Without eps, a missing row would put NaN in the sums.
            inverse = gl.where(inside, gl.rsqrt(_mean(a * a + b * b, C) + eps), 0.0)
            a, b = a * inverse, b * inverse
            sum_a, sum_b = sum_a + da * a, sum_b + db * b
            da, db = da * gain[0], db * gain[1]
            along = _mean(da * a + db * b, C)
            da, db = (da - a * along) * inverse, (db - b * along) * inverse
        _store(gl.where(is_key, k_out, q_out), row * C.size, inside, da, db, C)
    if terms is not None:
        offset, whole = _only_row(C)
        term = terms + gl.program_id(0) * C.size
        _store(term, offset, whole, gl.sum(sum_a, 0)[None, :], gl.sum(sum_b, 0)[None, :], C)


@gluon.jit(do_not_specialize=["q_programs", "programs"])
def _total_kernel(q_programs, programs, terms, q_out, k_out, C: gl.constexpr):
    """A program adds up 8 columns of the queries' terms, or of the keys'."""
    follow_previous_kernel(C.overlaps)
    is_key = gl.program_id(0) % 2 == 1
    start, end = gl.where(is_key, q_programs, 0), gl.where(is_key, programs, q_programs)
    row = gl.arange(0, _TERMS_AT_ONCE, gl.SliceLayout(1, _layout(8, 4)))[:, None]
    column = gl.program_id(0) // 2 * 8 + _columns(8, 4)
    total = gl.zeros([_TERMS_AT_ONCE, 8], gl.float32, _layout(8, 4))
    for first in range(start, end, _TERMS_AT_ONCE):
        inside = (first + row < end) & (column < C.size)
        total += gl.load(terms + (first + row) * C.size + column, inside, 0.0)
    result = gl.sum(total, 0)[None, :].to(q_out.dtype.element_ty)
    gl.store(gl.where(is_key, k_out, q_out) + column, result, column < C.size)


_FORWARD = Kernel(_rotate_kernel)
_BACKWARD = Kernel(_rotate_back_kernel)
_TOTAL = Kernel(_total_kernel)
