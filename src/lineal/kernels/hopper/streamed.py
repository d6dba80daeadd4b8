"""The consumers for a weight that is streamed past a few hundred tokens, or must be widened.

They compute the tile's transpose. That makes the weight the instruction's first operand, which may
come from registers, and the tokens its second, which may be few. A consumer has 64 of the weight's
rows. If the tile has no more, the two take the steps along K in turn, and then add their sums.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
)

from lineal.kernels.elements import divisor_of, finished, instruction, scale_value
from lineal.kernels.hopper.epilogue import split_columns
from lineal.kernels.hopper.shared import (
    advance,
    entry_pointers,
    flat_layout,
    lane_layout,
    release,
    sum_layout,
)
from lineal.kernels.hopper.sums import end_basic_block, promoted, waited
from lineal.kernels.hopper.walk import first_turn, next_turn, part_of, tile_of, vectors_of
from lineal.kernels.hopper.weights import as_words, load_batch, next_scales, weight_operand

ROWS = gl.constexpr(gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))
"""[token, column], in which the sums are finished."""


@gluon.jit
def _both_scales(ring, stage, ROW: gl.constexpr, SUMS: gl.constexpr, C: gl.constexpr):
    """Of a step whose scales are in the ring: each part's tokens', and the weight's rows' unless
    those are equal, and so already multiplied in."""
    of_weight, of_parts = ring.b_scales.index(stage), ()
    if C.shared_b_scale:
        shared, of_rows = of_weight.slice(ROW, 1).load(gl.SliceLayout(0, SUMS)), ()
    else:
        shared, of_rows = 1.0, (of_weight.slice(ROW, 64).load(gl.SliceLayout(1, SUMS))[:, None],)
    for part in gl.static_range(C.parts):
        of_tokens = ring.a_scales.index(stage).slice(part * C.width, C.width)
        of_parts += ((shared * of_tokens.load(gl.SliceLayout(0, SUMS)))[None, :],)
    return of_parts, of_rows


@gluon.jit
def sum_streamed(
    ring, stage, phase, tile, b_scales, left, n, k, HALF: gl.constexpr, C: gl.constexpr
):
    """The sums [weight's row, token], in parts of the tokens."""
    FIRST: gl.constexpr = HALF % C.sharers
    ROW: gl.constexpr = 64 * (HALF // C.sharers)
    SUMS: gl.constexpr = sum_layout(C.width, ring.a.dtype)
    DTYPE: gl.constexpr = gl.int32 if ring.a.dtype == gl.int8 else gl.float32
    # The parts that multiply at once. To be promoted, each needs registers for a second result.
    BATCH: gl.constexpr = 1 if C.promotes and C.tile_m > (128 if C.blockwise else 192) else C.parts
    zeros, totals = gl.zeros((64, C.width), DTYPE, SUMS), ()
    for _ in gl.static_range(C.parts):
        totals += (zeros,)
    partials = totals[:BATCH]
    source = b_scales, left, n, tile.entry // C.depth + FIRST, k
    batch = load_batch(source, 0, SUMS, C)
    held = as_words(batch)
    for step in range(tile.steps // C.sharers):
        words, held, batch = next_scales(held, batch, step, source, SUMS, C)
        mbarrier.wait(ring.full.index(stage), phase)
        weight, factor = weight_operand(ring, stage, words, ROW, SUMS, C)
        updated = ()
        for first in gl.static_range(0, C.parts, BATCH):
            pending = ()
            for part in gl.static_range(BATCH):
                tokens = ring.a.index(stage * C.parts + first + part).permute((1, 0))
                sums = (partials if C.promotes else totals)[part]
                pending += (
                    warpgroup_mma(weight, tokens, sums, use_acc=not C.promotes, is_async=True),
                )
            if C.blockwise and first == 0:
                end_basic_block(k < 0)  # Else these loads land between the multiplies.
                of_parts, factor = _both_scales(ring, stage, ROW, SUMS, C)
            results = waited(0, pending)
            if first + BATCH == C.parts:
                release(ring, stage, True, C)
            if C.promotes:
                partials = results
                for part in gl.static_range(BATCH):
                    both = factor
                    if C.blockwise:
                        both = (of_parts[first + part] * (factor[0] if len(factor) else 1.0),)
                    updated += (promoted(totals[first + part], results[part], both),)
            else:
                updated = results
        totals = updated
        for _ in gl.static_range(C.sharers):
            stage, phase = advance(stage, phase, C.stages)
    return totals, stage, phase


@gluon.jit
def both_consumers():
    instruction("bar.sync 15, 256; // $0")


@gluon.jit
def _turned(piece, buffers, HALF: gl.constexpr, C: gl.constexpr):
    """This consumer's tokens of a piece, as rows. Sharers add up half of them each."""
    buffers.index(HALF).store(piece.permute((1, 0)))
    if C.sharers == 1:
        return buffers.index(HALF).load(ROWS)
    else:
        HEIGHT: gl.constexpr = piece.shape[1] // 2
        both_consumers()
        total = buffers.index(0).slice(HALF * HEIGHT, HEIGHT).load(ROWS)
        total += buffers.index(1).slice(HALF * HEIGHT, HEIGHT).load(ROWS)
        both_consumers()
        return total


@gluon.jit
def places(row, column, end, n):
    return row.to(gl.int64) * n + column, (row < end) & (column < n)


@gluon.jit
def column_scales_at(pointers, vector, k, C: gl.constexpr):
    """Those that span K. NVFP4 has one beside its blocks'."""
    if C.b_block == 0:
        return gl.load(pointers)
    else:
        return gl.div_rn(1.0, divisor_of(pointers, vector.step, k))


@gluon.jit
def consume_streamed(work, HALF: gl.constexpr, C: gl.constexpr):
    parts, addend, _, ring, problem = work
    LANES: gl.constexpr = lane_layout(4)
    PER_ROW: gl.constexpr = gl.SliceLayout(1, ROWS)
    PER_COLUMN: gl.constexpr = gl.SliceLayout(0, ROWS)
    PIECE: gl.constexpr = ring.sums.shape[1]
    HEIGHT: gl.constexpr = PIECE // C.sharers
    TOP: gl.constexpr = HALF % C.sharers * HEIGHT
    SCALES_A: gl.constexpr = len(parts[0].a_scales) > 0 and not C.blockwise
    HAS_BIAS: gl.constexpr = len(parts[0].bias) > 0
    if SCALES_A:
        row_scales = gl.allocate_shared_memory(gl.float32, [C.span], flat_layout())
    if C.scales_columns:
        column_scales = gl.allocate_shared_memory(gl.float32, [64], flat_layout())
    if HAS_BIAS:
        biases = gl.allocate_shared_memory(gl.float32, [64], flat_layout())

    stage, phase = HALF % C.sharers, 0
    turn, distance = first_turn(C)
    while turn < problem.tiles:
        product, tile = part_of(tile_of(turn, problem, C), parts, C)
        turn, distance = next_turn(turn, distance, C)
        a_scales, b_scales, bias = vectors_of(product, tile, problem, C)
        left, n = (tile.column // 64 + HALF // C.sharers) * 64, product.n
        # These loads hide behind the sum, and take few registers until shared memory spreads them.
        if SCALES_A:
            a_scale = gl.load(entry_pointers(a_scales, tile.row, product.m, C.span, LANES))
        if C.scales_columns:
            pointers = entry_pointers(b_scales, left, n, 64, LANES)
            b_scale = column_scales_at(pointers, b_scales, problem.k, C)
        if HAS_BIAS:
            entries = gl.load(entry_pointers(bias, left, n, 64, LANES))

        totals, stage, phase = sum_streamed(
            ring, stage, phase, tile, b_scales, left, n, problem.k, HALF, C
        )

        if SCALES_A:
            row_scales.store(scale_value(a_scale))
        if C.scales_columns:
            column_scales.store(b_scale)
        if HAS_BIAS:
            biases.store(entries.to(gl.float32))
        column_factor, of_columns = gl.full((1, 1), 1.0, gl.float32, ROWS), None
        if C.scales_columns:
            column_factor = column_scales.load(PER_COLUMN)[None, :]
        if HAS_BIAS:
            of_columns = biases.load(PER_COLUMN)[None, :]
        if C.is_aligned:
            n = n // 4 * 4  # It is; now the compiler knows.
        row = tile.row + TOP + gl.arange(0, HEIGHT, PER_ROW)[:, None]
        column = left + gl.arange(0, 64, PER_COLUMN)[None, :]
        end = tile.out_end if len(problem.groups) > 0 else product.m
        for part in gl.static_range(C.parts):
            pieces, terms = split_columns((totals[part],), PIECE), ()
            for index in gl.static_range(len(addend) * len(pieces)):
                at, inside = places(row + part * C.width + index * PIECE, column, end, n)
                terms += (gl.load(addend[0] + at, inside),)
            for index in gl.static_range(len(pieces)):
                factor = column_factor
                if SCALES_A:
                    of_rows = row_scales.slice(part * C.width + index * PIECE + TOP, HEIGHT)
                    factor *= of_rows.load(PER_ROW)[:, None]
                total = _turned(pieces[index], ring.sums, HALF, C)
                y = finished(total, factor, of_columns).to(product.out.dtype.element_ty)
                if len(addend) > 0:
                    y += terms[index]
                at, inside = places(row + part * C.width + index * PIECE, column, end, n)
                gl.store(product.out + at, y, inside)
