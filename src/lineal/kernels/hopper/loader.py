"""The loader: it runs ahead of the consumers by as many stages as the ring has."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from lineal.kernels.compat import barrier, copy_to_shared, tma_load
from lineal.kernels.elements import prefetch, start_next_kernel, wait_for_previous_kernel
from lineal.kernels.hopper.addresses import expect
from lineal.kernels.hopper.pairs import for_both, meet, stand_by
from lineal.kernels.hopper.shared import (
    addend_slots,
    advance,
    entry_pointers,
    from_row,
    lane_layout,
)
from lineal.kernels.hopper.walk import (
    first_turn,
    next_turn,
    part_of,
    step_of,
    tile_of,
    vectors_of,
)
from lineal.kernels.signals import deadline_after, wait_for_flags


@gluon.jit
def warm_cache(data, pitch, rows, k):
    """Prefetch four lines of each row. The first programs do it for all: they start on the
    multiprocessors that the previous kernel left free, while the rest still wait for one."""
    LINE: gl.constexpr = 1024 // data.dtype.element_ty.primitive_bitwidth
    programs = gl.minimum(gl.num_programs(0), 16)
    if gl.program_id(0) < programs:
        thread = gl.arange(0, 128, lane_layout(4))
        column = thread % 4 * LINE
        for first in range(32 * gl.program_id(0), rows, 32 * programs):
            row = first + thread // 4
            prefetch(data + row.to(gl.int64) * pitch + column, (row < rows) & (column < k))


@gluon.jit
def warm_tile(data, pitch, scales, length, problem, C: gl.constexpr):
    """Prefetch the start of this program's first rows of a streamed weight, and of their scales."""
    tile, thread = tile_of(first_turn(C)[0], problem, C), gl.arange(0, 128, lane_layout(4))
    if C.b_block > 0:
        pointers = entry_pointers(scales, tile.column, problem.n, 128, lane_layout(4))
        wanted = thread < C.tile_n
        block = tile.entry // C.b_block
        for first in range(block, block + (4 * tile.steps if C.shifts else 1), 128):
            inside = wanted & (first * C.b_block < problem.k)
            prefetch(pointers + scales.step.to(gl.int64) * first, inside)
    for first in range(0, length, 512):
        for down in gl.static_range(C.tile_n // 32):
            row = tile.column + 32 * down + thread // 4
            column = tile.entry // C.packing + first + thread % 4 * 128
            wanted = (row < problem.n) & (column < problem.k // C.packing)
            prefetch(data + row.to(gl.int64) * pitch + column, wanted)


@gluon.jit
def _finish_scale_copies():
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _wait_for_rows(tile, problem, deadline, C: gl.constexpr):
    """Wait for every chunk that the tile touches. Returns 1, or NaN if the time ran out."""
    signals = problem.signals
    THREADS: gl.constexpr = 32 * gl.num_warps()
    lanes = gl.arange(0, THREADS, lane_layout(gl.num_warps()))
    last = (gl.minimum(tile.row + C.tile_m, problem.m) - 1) // signals.chunk_rows
    arrived = 1
    for first in range(tile.row // signals.chunk_rows, last + 1, THREADS):
        flags = wait_for_flags(signals.flags + gl.minimum(first + lanes, last), deadline)
        arrived &= gl.min(flags.to(gl.int32), 0)
    # The copy engine reads through another proxy than the one that saw the signal.
    gl.inline_asm_elementwise(
        "fence.proxy.async.global; // $0", "=r", [], gl.int32, is_pure=False, pack=1
    )
    gl.store(signals.expired, 1, arrived == 0)
    return gl.where(arrived != 0, 1.0, float("nan"))


@gluon.jit
def _load_streamed_tokens(a, b, tile, end, depth, ring, stage, C: gl.constexpr):
    """Only the pieces that begin before the `end`, since the copy engine is slow to fill rows with
    zeros. The stage's other rows give sums that nobody reads."""
    ROWS: gl.constexpr = ring.a.shape[1]
    DOWN: gl.constexpr = C.tile_m // ROWS
    ACROSS: gl.constexpr = C.depth // ring.a.shape[2]
    pieces = gl.minimum((end - tile.row - 1).to(gl.uint32) // ROWS + 1, DOWN).to(gl.int32)
    expect(ring, stage, pieces * ACROSS * a.block_type.nbytes + b.block_type.nbytes)
    for index in gl.static_range(DOWN * ACROSS):
        at = tile.row + index % DOWN * ROWS, depth + index // DOWN * ring.a.shape[2]
        slot = ring.a.index(DOWN * ACROSS * stage + index)
        tma_load(a, at, ring.full.index(stage), slot, pred=index % DOWN < pieces)


@gluon.jit
def load(work, C: gl.constexpr):
    parts, addend, _, ring, problem = work
    if C.streams:
        wait_for_previous_kernel()
    LANES: gl.constexpr = lane_layout(gl.num_warps())
    SIGNALS: gl.constexpr = C.walk == "signals"
    COPIES_SCALES: gl.constexpr = C.blockwise and not C.combines_scales
    if SIGNALS:
        deadline = deadline_after(problem.signals.seconds)
    SIDES: gl.constexpr = C.tile_n // C.out_n
    b_slots = ring.b
    if SIDES == 2:
        b_slots = ring.b._reinterpret(ring.b.dtype, [2 * C.stages, C.out_n, C.depth], ring.b.layout)
    if C.programs == 2:
        HALF: gl.constexpr = C.tile_m // 2
        a_halves = ring.a._reinterpret(ring.a.dtype, [2 * C.stages, HALF, C.depth], ring.a.layout)
        rank = gl.program_id(0) & 1
        meet()
    stage, phase = 0, 1
    turn, distance = first_turn(C)
    while turn < problem.tiles:
        part, tile = part_of(tile_of(turn, problem, C), parts, C)
        a, b, a_scales, b_scales = part.a, part.b, part.a_scales, part.b_scales
        turn, distance = next_turn(turn, distance, C)
        if SIGNALS:
            if COPIES_SCALES:
                # A copy in flight could leave a stale line in L1 after the signal has cleared it.
                _finish_scale_copies()
            health = _wait_for_rows(tile, problem, deadline, C)
            mbarrier.wait(ring.empty.index(stage), phase)
            ring.health.index(stage).store(gl.zeros((64,), gl.float32, LANES) + health)
            barrier()
        if C.blockwise:
            of_b = vectors_of(part, tile, problem, C)[1]
            a_pointers = entry_pointers(a_scales, tile.row, part.m, ring.a_scales.shape[1], LANES)
        if C.combines_scales:
            b_pointer = from_row(of_b, gl.minimum(tile.column, part.n - 1)).base
        if COPIES_SCALES:
            b_pointers = entry_pointers(of_b, tile.column, part.n, C.tile_n, LANES)
        for step in range(tile.steps):
            depth, b_at = step_of(step, tile, problem, C)
            a_at = (depth, tile.row) if C.a_transposed else (tile.row, depth)
            arrived = ring.full.index(stage)
            # A block that lies past a ragged edge of K is zero, and takes the last scale.
            block = (gl.minimum(depth, problem.k - 1) >> 7).to(gl.int64)
            if C.combines_scales:
                a_scale = gl.load(a_pointers + block * a_scales.step, volatile=SIGNALS)
                b_scale = gl.load(b_pointer + block * b_scales.step)
                if C.width < C.tile_n:
                    second = b_pointer + gl.where(tile.column + C.width < part.n, of_b.stride, 0)
                    second_scale = gl.load(second + block * b_scales.step)
            mbarrier.wait(ring.empty.index(stage), phase)
            if C.streams:
                end = tile.out_end if len(problem.groups) > 0 else part.m
                _load_streamed_tokens(a, b, tile, end, depth, ring, stage, C)
            else:
                SIZE: gl.constexpr = C.programs * a.block_type.nbytes + SIDES * b.block_type.nbytes
                mbarrier.expect(arrived, SIZE)
                if C.programs == 2:
                    half = a_halves.index(2 * stage + rank)
                    for_both()
                    tma_load(a, (tile.row + rank * HALF, depth), arrived, half)
                else:
                    tma_load(a, a_at, arrived, ring.a.index(stage))
            tma_load(b, b_at, arrived, b_slots.index(SIDES * stage))
            if SIDES == 2:
                tma_load(parts[1].b, b_at, arrived, b_slots.index(2 * stage + 1))
            if C.combines_scales:
                ring.a_scales.index(stage).store(a_scale * b_scale)
                if C.width < C.tile_n:
                    # The second consumer's products go where b's scales would.
                    ring.b_scales.index(stage).slice(0, C.tile_m).store(a_scale * second_scale)
                barrier()
                mbarrier.arrive(arrived)
            if COPIES_SCALES:
                copy_to_shared(ring.a_scales.index(stage), a_pointers + block * a_scales.step)
                copy_to_shared(ring.b_scales.index(stage), b_pointers + block * b_scales.step)
                async_copy.mbarrier_arrive(arrived, increment_count=False)
            stage, phase = advance(stage, phase, C.stages)
        for index in gl.static_range(0 if C.streams else len(addend) * C.tile_n // 64):
            arrived, slot = ring.full.index(stage), addend_slots(ring, addend[0], C).index(stage)
            mbarrier.wait(ring.empty.index(stage), phase)
            mbarrier.expect(arrived, addend[0].block_type.nbytes)
            tma_load(addend[0], (tile.row, tile.column + 64 * index), arrived, slot)
            if C.combines_scales:
                mbarrier.arrive(arrived)
            if COPIES_SCALES:
                async_copy.mbarrier_arrive(arrived, increment_count=False)
            stage, phase = advance(stage, phase, C.stages)
    # An earlier start crowds the next kernel's programs together, which cost up to 16 %.
    # A kernel that waits for signals must leave the free multiprocessors to the copies.
    if not SIGNALS:
        start_next_kernel()
    if COPIES_SCALES:
        _finish_scale_copies()
    if C.splits:
        stand_by()
    if C.programs == 2:
        # The other program's consumers must have made their last arrivals before this one ends.
        for _stage in range(C.stages):
            mbarrier.wait(ring.empty.index(stage), phase)
            stage, phase = advance(stage, phase, C.stages)
