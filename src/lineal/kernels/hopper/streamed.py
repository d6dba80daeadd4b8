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
    warpgroup_mma_wait,
)

from lineal.kernels.elements import divisor_of, finished, instruction
from lineal.kernels.hopper.epilogue import split_columns
from lineal.kernels.hopper.shared import (
    advance,
    entry_pointers,
    flat_layout,
    lane_layout,
    release,
    sum_layout,
)
from lineal.kernels.hopper.sums import promoted
from lineal.kernels.hopper.walk import first_turn, next_turn, part_of, tile_of, vectors_of
from lineal.kernels.hopper.weights import block_scales, unpacked, warm_scales, weight_operand


@gluon.jit
def _next_stage(stage, phase, C: gl.constexpr):
    for _ in gl.static_range(C.sharers):
        stage, phase = advance(stage, phase, C.stages)
    return stage, phase


@gluon.jit
def _with_tokens(factor, ring, stage, PART: gl.constexpr, SUMS: gl.constexpr, C: gl.constexpr):
    """The weight's scales for this step, times the tokens' if those change along K too."""
    if C.blockwise:
        of_tokens = ring.a_scales.index(stage).slice(PART * C.width, C.width)
        factor = (factor[0] * of_tokens.load(gl.SliceLayout(0, SUMS))[None, :],)
    return factor


@gluon.jit
def _sum(ring, stage, phase, steps, b_scales, left, n, k, HALF: gl.constexpr, C: gl.constexpr):
    """The sums [weight's row, token], in parts of the tokens."""
    FIRST: gl.constexpr = HALF % C.sharers
    ROW: gl.constexpr = 64 * (HALF // C.sharers)
    SUMS: gl.constexpr = sum_layout(C.width, ring.a.dtype)
    DTYPE: gl.constexpr = gl.int32 if ring.a.dtype == gl.int8 else gl.float32
    totals, partial = (), gl.zeros((64, C.width), DTYPE, SUMS)
    for _ in gl.static_range(C.parts):
        totals += (partial,)
    scales = block_scales(b_scales, left, n, FIRST, k, C)
    warm_scales(b_scales, left, n, k, C)
    if C.ahead:
        used, scales = scales, block_scales(b_scales, left, n, FIRST + C.sharers, k, C)
        mbarrier.wait(ring.full.index(stage), phase)
        weight, factor = weight_operand(ring, stage, used, ROW, SUMS, C)
    for step in range(FIRST, steps, C.sharers):
        next_stage, next_phase = _next_stage(stage, phase, C)
        used = scales
        scales = block_scales(b_scales, left, n, step + C.sharers * (1 + C.ahead), k, C)
        if not C.ahead:
            mbarrier.wait(ring.full.index(stage), phase)
            weight, factor = weight_operand(ring, stage, used, ROW, SUMS, C)
        operand, updated = unpacked(weight, SUMS), ()
        for part in gl.static_range(C.parts):
            tokens = ring.a.index(stage).slice(part * C.width, C.width).permute((1, 0))
            sums = partial if C.promotes else totals[part]
            pending = warpgroup_mma(operand, tokens, sums, use_acc=not C.promotes, is_async=True)
            if C.ahead and part + 1 == C.parts:
                mbarrier.wait(ring.full.index(next_stage), next_phase, step + C.sharers < steps)
                upcoming = weight_operand(ring, next_stage, used, ROW, SUMS, C)
            sums = warpgroup_mma_wait(0, (pending,))
            if part + 1 == C.parts and not C.blockwise:
                release(ring, stage, True, C)
            if C.promotes:
                both = _with_tokens(factor, ring, stage, part, SUMS, C)
                partial, sums = sums, promoted(totals[part], sums, both)
            updated += (sums,)
        if C.blockwise:
            release(ring, stage, True, C)
        if C.ahead:
            weight, factor = upcoming
        totals, stage, phase = updated, next_stage, next_phase
    return totals, stage, phase


@gluon.jit
def _both_consumers():
    instruction("bar.sync 15, 256; // $0")


@gluon.jit
def _turned(piece, buffers, HALF: gl.constexpr, ROWS: gl.constexpr, C: gl.constexpr):
    """This consumer's tokens of a piece, as rows. Sharers add up half of them each."""
    buffers.index(HALF).store(piece.permute((1, 0)))
    if C.sharers == 1:
        return buffers.index(HALF).load(ROWS)
    else:
        HEIGHT: gl.constexpr = piece.shape[1] // 2
        _both_consumers()
        total = buffers.index(0).slice(HALF * HEIGHT, HEIGHT).load(ROWS)
        total += buffers.index(1).slice(HALF * HEIGHT, HEIGHT).load(ROWS)
        _both_consumers()
        return total


@gluon.jit
def _places(row, column, end, n):
    return row.to(gl.int64) * n + column, (row < end) & (column < n)


@gluon.jit
def consume_streamed(work, HALF: gl.constexpr, C: gl.constexpr):
    parts, addend, _, ring, problem = work
    LANES: gl.constexpr = lane_layout(4)
    ROWS: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    PER_ROW: gl.constexpr = gl.SliceLayout(1, ROWS)
    PER_COLUMN: gl.constexpr = gl.SliceLayout(0, ROWS)
    PIECE: gl.constexpr = ring.sums.shape[1]
    HEIGHT: gl.constexpr = PIECE // C.sharers
    TOP: gl.constexpr = HALF % C.sharers * HEIGHT
    SCALES_A: gl.constexpr = len(parts[0].a_scales) > 0 and not C.blockwise
    SCALES_B: gl.constexpr = not C.blockwise and (C.b_block == 0 or C.b_block == 16)
    HAS_BIAS: gl.constexpr = len(parts[0].bias) > 0
    if SCALES_A:
        row_scales = gl.allocate_shared_memory(gl.float32, [C.tile_m], flat_layout())
    if SCALES_B:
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
            a_scale = gl.load(entry_pointers(a_scales, tile.row, product.m, C.tile_m, LANES))
        if SCALES_B:
            pointers = entry_pointers(b_scales, left, n, 64, LANES)
            if C.b_block == 0:
                b_scale = gl.load(pointers)
            else:
                b_scale = divisor_of(pointers, b_scales.step, problem.k)
        if HAS_BIAS:
            entries = gl.load(entry_pointers(bias, left, n, 64, LANES))

        totals, stage, phase = _sum(
            ring, stage, phase, tile.steps, b_scales, left, n, problem.k, HALF, C
        )

        if SCALES_A:
            row_scales.store(a_scale)
        if SCALES_B:
            column_scales.store(b_scale if C.b_block == 0 else gl.div_rn(1.0, b_scale))
        if HAS_BIAS:
            biases.store(entries.to(gl.float32))
        column_factor, of_columns = gl.full((1, 1), 1.0, gl.float32, ROWS), None
        if SCALES_B:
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
                at, inside = _places(row + part * C.width + index * PIECE, column, end, n)
                terms += (gl.load(addend[0] + at, inside),)
            for index in gl.static_range(len(pieces)):
                factor = column_factor
                if SCALES_A:
                    of_rows = row_scales.slice(part * C.width + index * PIECE + TOP, HEIGHT)
                    factor *= of_rows.load(PER_ROW)[:, None]
                total = _turned(pieces[index], ring.sums, HALF, ROWS, C)
                y = finished(total, factor, of_columns).to(product.out.dtype.element_ty)
                if len(addend) > 0:
                    y += terms[index]
                at, inside = _places(row + part * C.width + index * PIECE, column, end, n)
                gl.store(product.out + at, y, inside)
