"""A consumer's loop along K. Its rows form parts of 64, the height of one instruction.
AT is its first row and column in the tile.

The FP8 instruction truncates its sum. To promote it, a consumer multiplies one part by one
stage, waits, and adds the result to fp32 registers; meanwhile the other consumer has the tensor
cores. Two parts of 64 x 128 sums and one partial result just fit 240 registers a thread.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from lineal.kernels.elements import INTEGER_RUN
from lineal.kernels.hopper.shared import advance, release, sum_layout


@gluon.jit
def _rows(ring, stage, FIRST: gl.constexpr, C: gl.constexpr):
    if C.a_transposed:
        return ring.a.index(stage).slice(FIRST, 64, dim=1).permute((1, 0))
    else:
        return ring.a.index(stage).slice(FIRST, 64)


@gluon.jit
def _columns(ring, stage, FIRST: gl.constexpr, C: gl.constexpr):
    if C.b_transposed:
        return ring.b.index(stage)
    else:
        return ring.b.index(stage).slice(FIRST, C.width).permute((1, 0))


@gluon.jit
def _before(stage, C: gl.constexpr):
    return (stage + C.stages - 1) % C.stages


@gluon.jit
def sum_directly(ring, stage, phase, steps, AT: gl.constexpr, C: gl.constexpr):
    """Leave the sums to the instruction, and keep one stage's multiplies in flight."""
    DTYPE: gl.constexpr = gl.int32 if ring.b.dtype == gl.int8 else gl.float32
    SUMS: gl.constexpr = sum_layout(C.width, ring.b.dtype)
    totals = ()
    for _ in gl.static_range(C.parts):
        totals += (warpgroup_mma_init(gl.zeros((64, C.width), DTYPE, SUMS)),)
    for step in range(steps):
        mbarrier.wait(ring.full.index(stage), phase)
        started = ()
        for part in gl.static_range(C.parts):
            rows = _rows(ring, stage, AT[0] + 64 * part, C)
            started += (
                warpgroup_mma(rows, _columns(ring, stage, AT[1], C), totals[part], is_async=True),
            )
        running = waited(C.parts, started)
        totals = ()
        for part in gl.static_range(C.parts):
            totals += (warpgroup_mma_init(running[part]),)
        release(ring, _before(stage, C), step > 0, C)
        stage, phase = advance(stage, phase, C.stages)
    results = waited(0, totals)
    release(ring, _before(stage, C), steps > 0, C)
    return results, stage, phase


@gluon.jit
def sum_in_runs(ring, stage, phase, steps, AT: gl.constexpr, C: gl.constexpr):
    """For integers and one part: add each run that an int32 is sure to hold to fp32 sums."""
    STEPS: gl.constexpr = INTEGER_RUN // C.depth
    total = gl.zeros((64, C.width), gl.float32, sum_layout(C.width, ring.b.dtype))
    for first in range(0, steps, STEPS):
        run, stage, phase = sum_directly(
            ring, stage, phase, gl.minimum(steps - first, STEPS), AT, C
        )
        total += run[0].to(gl.float32)
    return (total,), stage, phase


@gluon.jit
def waited(PENDING: gl.constexpr, totals):
    if len(totals) == 1:
        return (warpgroup_mma_wait(PENDING, totals),)
    else:
        return warpgroup_mma_wait(PENDING, totals)


@gluon.jit
def _in_order(ASSEMBLY: gl.constexpr, CONSTRAINTS: gl.constexpr, operands):
    """Arithmetic that stays where it is written. Moved up, it would wait for shared memory
    between two multiplies; moved down, it would keep two partial results in registers."""
    return gl.inline_asm_elementwise(
        ASSEMBLY, CONSTRAINTS, operands, gl.float32, is_pure=False, pack=1
    )


@gluon.jit
def promoted(total, partial, factor):
    """`total` plus `partial`, times the `factor` if that tuple holds one."""
    if len(factor) == 0:
        return _in_order("add.rn.f32 $0, $1, $2;", "=f,f,f", (partial, total))
    else:
        return _in_order("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", (partial, factor[0], total))


@gluon.jit
def _load_scales(ring, stage, AT: gl.constexpr, SUMS: gl.constexpr, C: gl.constexpr):
    a_scales, of_rows = (), ring.b_scales if C.combines_scales and AT[1] > 0 else ring.a_scales
    for part in gl.static_range(C.parts):
        rows = of_rows.index(stage).slice(AT[0] + 64 * part, 64)
        a_scales += (rows.load(gl.SliceLayout(1, SUMS))[:, None],)
    if C.combines_scales:
        b_scale = ()
    elif C.shared_b_scale:
        # Any 64 of the equal scales will do, and this layout takes two loads.
        b_scale = ring.b_scales.index(stage).slice(AT[1], 64).load(gl.SliceLayout(1, SUMS))[:, None]
    else:
        b_scale = (
            ring.b_scales.index(stage).slice(AT[1], C.width).load(gl.SliceLayout(0, SUMS))[None, :]
        )
    return a_scales, b_scale


@gluon.jit
def end_basic_block(never):
    """A loop that never runs. The assembler moves no instruction up past it."""
    gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.u32 p, $1, 0; L: @p nanosleep.u32 0; @p bra.uni L; } // $0",
        "=r,r",
        [never.to(gl.int32)],
        gl.int32,
        is_pure=False,
        pack=1,
    )


@gluon.jit
def sum_promoted(ring, stage, phase, steps, never, AT: gl.constexpr, C: gl.constexpr):
    """Add each stage's products to fp32 sums, times that stage's scales if they vary along K.

    A pair releases the last stage and waits for the next one while its multiplies run. That gains
    only without the barrier that `pairs` takes out.
    """
    AHEAD: gl.constexpr = C.programs == 2
    SUMS: gl.constexpr = sum_layout(C.width, ring.b.dtype)
    totals = ()
    for _ in gl.static_range(C.parts):
        totals += (gl.zeros((64, C.width), gl.float32, SUMS),)
    partial = gl.zeros((64, C.width), gl.float32, SUMS)
    if AHEAD:
        mbarrier.wait(ring.full.index(stage), phase, pred=steps > 0)
    for step in range(steps):
        if not AHEAD:
            mbarrier.wait(ring.full.index(stage), phase)
        next_stage, next_phase = advance(stage, phase, C.stages)
        if C.blockwise:
            a_scales, b_scale = _load_scales(ring, stage, AT, SUMS, C)
        updated = ()
        for part in gl.static_range(C.parts):
            rows, columns = (
                _rows(ring, stage, AT[0] + 64 * part, C),
                _columns(ring, stage, AT[1], C),
            )
            # Naming the last result, which is not read, keeps this one in the same registers.
            pending = warpgroup_mma(rows, columns, partial, use_acc=False, is_async=True)
            if AHEAD and part == 0:
                release(ring, _before(stage, C), step > 0, C)
            if AHEAD and part + 1 == C.parts:
                mbarrier.wait(ring.full.index(next_stage), next_phase, pred=step + 1 < steps)
            partial = warpgroup_mma_wait(0, (pending,))
            if C.blockwise and C.parts == 2 and part == (0 if C.shared_b_scale else 1):
                # Else other work lands between the multiplies and stalls them, by 3 to 9 %.
                # Row scales and short tiles gain nothing from this.
                end_basic_block(never)
            if part + 1 == C.parts and not AHEAD:
                release(ring, stage, True, C)
            factor = (a_scales[part],) if C.blockwise else ()
            if C.blockwise and not C.combines_scales:
                scales = a_scales[part], b_scale
                factor = (_in_order("mul.rn.f32 $0, $1, $2;", "=f,f,f", scales),)
            updated += (promoted(totals[part], partial, factor),)
        totals = updated
        stage, phase = next_stage, next_phase
    if AHEAD:
        release(ring, _before(stage, C), steps > 0, C)
    return totals, stage, phase
