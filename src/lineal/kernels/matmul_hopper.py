"""The Hopper matmul: persistent, warp-specialised, and fed by the copy engine (TMA).

Each multiprocessor runs one program, which walks over output tiles of 128 rows. A loader fills
a ring of shared-memory stages, each 128 bytes of K deep. Two consumer warp groups take 64 rows
each. A stage's `full` barrier releases the consumers, and its `empty` barrier the loader.

The FP8 instruction truncates its sum. To promote it, a consumer multiplies one part of the
tile's columns by one stage, waits, and adds the result to fp32 registers; meanwhile the other
consumer has the tensor cores. 64 x 256 sums and one part just fit 240 registers a thread.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from lineal.formats import WHOLE
from lineal.kernels.compat import barrier, copy_to_shared, tma_load, tma_store
from lineal.kernels.elements import follow_previous_kernel, scale_value, tile_position
from lineal.kernels.gpu import Gpu
from lineal.kernels.launch import Kernel, Options, Tiled
from lineal.kernels.plan import HopperPlan
from lineal.operand import Operand, has_aligned_rows

_OPTIONS = Options(4, launch_pdl=True)
_LINE = 128
"""Bytes in a row of a stage or of a staged piece of output: the widest swizzle."""


def matmul_nt(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    out: Tensor,
    plan: HopperPlan,
    gpu: Gpu,
    gate: Tensor | None = None,
    runs_if: int = 0,
) -> None:
    """`out = a @ b.T + bias`, unless `gate` holds another number than `runs_if`.

    The operands have aligned rows of one dtype, and scales that are constant over a stage.
    """
    m, n = out.shape
    depth = _LINE // a.data.itemsize
    blockwise = a.scaling.columns != WHOLE or b.scaling.columns != WHOLE
    tiles = -(-m // 128) * -(-n // plan.tile_n)
    # Scales and the bias take the shared memory of the second output buffer.
    buffers = 1 if plan.tile_n == 256 and (blockwise or bias is not None) else 2
    _MATMUL(
        *(out.get_device(), min(tiles, gpu.multiprocessors), _OPTIONS),
        *(Tiled(a.data, 128, depth), Tiled(b.data, plan.tile_n, depth)),
        Tiled(out, 64, _LINE // out.itemsize) if has_aligned_rows(out) else out,
        *(*_scales(a), *_scales(b), bias, 0 if bias is None else bias.stride(0)),
        *(gate, runs_if, m, n, a.data.shape[1]),
        *(
            plan.stages,
            plan.part_n,
            plan.promotes,
            blockwise,
            b.scaling.rows != 1,
            buffers,
            plan.group,
            plan.variant,
        ),
    )


def _scales(operand: Operand) -> tuple[Tensor | None, int, int, int]:
    """The scales; log2 of the rows that share one; their strides, 0 where they do not vary."""
    _, scale, scaling = operand
    if scale is None:
        return None, 0, 0, 0
    row_stride, step = scale.stride()
    shift = max(scaling.rows.bit_length() - 1, 0)
    return scale, shift, row_stride if scaling.rows else 0, step if scaling.columns else 0


@gluon.constexpr_function
def _sum_layout(columns, element):
    return gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, columns, 256 // element.primitive_bitwidth]
    )


@gluon.constexpr_function
def _is_pointer(dtype):
    return isinstance(dtype, gl.pointer_type)


@gluon.jit
def _scale_pointers(scales, first, length, COUNT: gl.constexpr, LAYOUT: gl.constexpr):
    """The first scale of COUNT rows. Rows past the edge repeat the last one."""
    row = gl.minimum(first + gl.arange(0, COUNT, LAYOUT), length - 1)
    return scales[0] + (row >> scales[1]).to(gl.int64) * scales[2]


@gluon.jit
def _fetch_scales(stages, stage, pointers, scales, depth):
    copy_to_shared(stages.index(stage), pointers + (depth // 128).to(gl.int64) * scales[3])


@gluon.jit
def _load(
    a,
    b,
    a_scales,
    b_scales,
    ring,
    scale_ring,
    problem,
    BLOCKWISE: gl.constexpr,
    GROUP: gl.constexpr,
):
    a_stages, b_stages, full, empty = ring
    m, n, k, tiles = problem
    STAGES: gl.constexpr = b_stages.shape[0]
    TILE_N: gl.constexpr = b_stages.shape[1]
    LANES: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    stage, phase = 0, 1
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        down, across = tile_position(tile, gl.cdiv(m, 128), gl.cdiv(n, TILE_N), GROUP)
        if BLOCKWISE:
            a_pointers = _scale_pointers(a_scales, down * 128, m, 128, LANES)
            b_pointers = _scale_pointers(b_scales, across * TILE_N, n, TILE_N, LANES)
        for depth in range(0, k, b_stages.shape[2]):
            arrived = full.index(stage)
            mbarrier.wait(empty.index(stage), phase)
            mbarrier.expect(arrived, a.block_type.nbytes + b.block_type.nbytes)
            tma_load(a, [down * 128, depth], arrived, a_stages.index(stage))
            tma_load(b, [across * TILE_N, depth], arrived, b_stages.index(stage))
            if BLOCKWISE:
                _fetch_scales(scale_ring[0], stage, a_pointers, a_scales, depth)
                _fetch_scales(scale_ring[1], stage, b_pointers, b_scales, depth)
                async_copy.mbarrier_arrive(arrived, increment_count=False)
            stage, phase = _advance(stage, phase, STAGES)
    if BLOCKWISE:
        async_copy.commit_group()
        async_copy.wait_group(0)


@gluon.jit
def _advance(stage, phase, STAGES: gl.constexpr):
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def _promote(total, partial, factor):
    """Impure, so that the compiler cannot move it past the next multiply and keep two parts."""
    if factor is None:
        total = gl.inline_asm_elementwise(
            "add.rn.f32 $0, $1, $2;", "=f,f,f", [partial, total], gl.float32, is_pure=False, pack=1
        )
    else:
        total = gl.inline_asm_elementwise(
            "fma.rn.f32 $0, $1, $2, $3;",
            "=f,f,f,f",
            [partial, factor, total],
            gl.float32,
            is_pure=False,
            pack=1,
        )
    return total


@gluon.jit
def _sum_directly(ring, stage, phase, steps, HALF: gl.constexpr):
    """Leave the sums to the instruction, and keep one multiply in flight."""
    a_stages, b_stages, full, empty = ring
    STAGES: gl.constexpr = b_stages.shape[0]
    TILE_N: gl.constexpr = b_stages.shape[1]
    total = warpgroup_mma_init(
        gl.zeros((64, TILE_N), gl.float32, _sum_layout(TILE_N, b_stages.dtype))
    )
    for step in range(steps):
        mbarrier.wait(full.index(stage), phase)
        rows = a_stages.index(stage).slice(HALF * 64, 64)
        total = warpgroup_mma(rows, b_stages.index(stage).permute((1, 0)), total, is_async=True)
        total = warpgroup_mma_init(warpgroup_mma_wait(1, (total,)))
        mbarrier.arrive(empty.index((stage + STAGES - 1) % STAGES), pred=step > 0)
        stage, phase = _advance(stage, phase, b_stages.shape[0])
    result = warpgroup_mma_wait(0, (total,))
    mbarrier.arrive(empty.index((stage + STAGES - 1) % STAGES))
    return (result,), stage, phase


@gluon.jit
def _start_part(
    rows, columns, spent, never, PART: gl.constexpr, PART_N: gl.constexpr, VARIANT: gl.constexpr
):
    part = columns.slice(PART * PART_N, PART_N).permute((1, 0))
    if VARIANT & 4:
        return warpgroup_mma(rows, part, spent, use_acc=never, is_async=True)
    else:
        unused = gl.zeros((64, PART_N), gl.float32, _sum_layout(PART_N, columns.dtype))
        return warpgroup_mma(rows, part, unused, use_acc=False, is_async=True)


@gluon.jit
def _sum_promoted(
    ring,
    scale_ring,
    stage,
    phase,
    steps,
    never,
    HALF: gl.constexpr,
    PART_N: gl.constexpr,
    BLOCKWISE: gl.constexpr,
    SHARED_B_SCALE: gl.constexpr,
    VARIANT: gl.constexpr,
):
    """Add each stage's products to fp32 sums, times that stage's scales if BLOCKWISE."""
    a_stages, b_stages, full, empty = ring
    PARTS: gl.constexpr = b_stages.shape[1] // PART_N
    SUMS: gl.constexpr = _sum_layout(PART_N, b_stages.dtype)
    PER_ROW: gl.constexpr = gl.SliceLayout(1, SUMS)
    totals = ()
    for _ in gl.static_range(PARTS):
        totals += (gl.zeros((64, PART_N), gl.float32, SUMS),)
    partial = gl.zeros((64, PART_N), gl.float32, SUMS)
    spare = gl.zeros((64, PART_N), gl.float32, SUMS)
    for _step in range(steps):
        mbarrier.wait(full.index(stage), phase)
        rows, columns = a_stages.index(stage).slice(HALF * 64, 64), b_stages.index(stage)
        if VARIANT & 1:
            rows = rows.load(gl.DotOperandLayout(0, SUMS, 32 // b_stages.dtype.primitive_bitwidth))
        pending = _start_part(rows, columns, partial, never, 0, PART_N, VARIANT)
        if BLOCKWISE:
            a_scale = scale_ring[0].index(stage).slice(HALF * 64, 64).load(PER_ROW)
        updated = ()
        for part in gl.static_range(PARTS):
            if not BLOCKWISE:
                factor = None
            elif SHARED_B_SCALE:
                # Any 64 of the part's equal scales will do; this layout costs two loads.
                b_scale = scale_ring[1].index(stage).slice(part * PART_N, 64).load(PER_ROW)
                factor = (a_scale * b_scale)[:, None]
            else:
                b_scale = (
                    scale_ring[1]
                    .index(stage)
                    .slice(part * PART_N, PART_N)
                    .load(gl.SliceLayout(0, SUMS))
                )
                factor = a_scale[:, None] * b_scale[None, :]
            if VARIANT & 2 and part + 1 < PARTS:
                following = _start_part(rows, columns, spare, never, part + 1, PART_N, VARIANT)
                partial = warpgroup_mma_wait(1, (pending,))
                pending, spare = following, partial
            else:
                partial = warpgroup_mma_wait(0, (pending,))
            if part + 1 == PARTS:
                mbarrier.arrive(empty.index(stage))
            updated += (_promote(totals[part], partial, factor),)
            if not VARIANT & 2 and part + 1 < PARTS:
                pending = _start_part(rows, columns, partial, never, part + 1, PART_N, VARIANT)
        totals = updated
        stage, phase = _advance(stage, phase, b_stages.shape[0])
    return totals, stage, phase


@gluon.jit
def _split_columns(parts, WIDTH: gl.constexpr):
    """Halve each part until it is WIDTH columns wide. No value leaves its register."""
    if parts[0].shape[1] == WIDTH:
        return parts
    else:
        HALF_N: gl.constexpr = parts[0].shape[1] // 2
        halves = ()
        for index in gl.static_range(len(parts)):
            left, right = gl.split(parts[index].reshape((64, 2, HALF_N)).permute((0, 2, 1)))
            halves += (left, right)
        return _split_columns(halves, WIDTH)


@gluon.jit
def _store_piece(out, buffers, piece, first_row, first_column, m, n, INDEX: gl.constexpr):
    if _is_pointer(out.type):
        # The copy engine cannot write rows that start off a 16-byte boundary.
        row = first_row + gl.arange(0, 64, gl.SliceLayout(1, piece.type.layout))[:, None]
        column = (
            first_column
            + gl.arange(0, piece.shape[1], gl.SliceLayout(0, piece.type.layout))[None, :]
        )
        pointers = out + row.to(gl.int64) * n + column
        gl.store(pointers, piece.to(out.dtype.element_ty), (row < m) & (column < n))
    else:
        buffer = buffers.index(INDEX % buffers.shape[0])
        narrow = piece.to(out.dtype)
        tma.store_wait(buffers.shape[0] - 1)
        barrier()
        buffer.store(narrow)
        fence_async_shared()
        barrier()
        tma_store(out, [first_row, first_column], buffer)


@gluon.jit
def _consume(
    out,
    a_scales,
    b_scales,
    bias,
    ring,
    scale_ring,
    problem,
    HALF: gl.constexpr,
    PART_N: gl.constexpr,
    PROMOTES: gl.constexpr,
    BLOCKWISE: gl.constexpr,
    SHARED_B_SCALE: gl.constexpr,
    BUFFERS: gl.constexpr,
    GROUP: gl.constexpr,
    VARIANT: gl.constexpr,
):
    m, n, k, tiles = problem
    TILE_N: gl.constexpr = ring[1].shape[1]
    DIRECT: gl.constexpr = _is_pointer(out.type)
    WIDTH: gl.constexpr = 32 if DIRECT else out.block_type.shape[1]
    PIECE: gl.constexpr = _sum_layout(WIDTH, ring[1].dtype)
    LANES: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    SCALES_A: gl.constexpr = len(a_scales) > 0 and not BLOCKWISE
    SCALES_B: gl.constexpr = len(b_scales) > 0 and not BLOCKWISE
    HAS_BIAS: gl.constexpr = len(bias) > 0
    buffers = (
        None if DIRECT else gl.allocate_shared_memory(out.dtype, [BUFFERS, 64, WIDTH], out.layout)
    )
    if SCALES_B:
        column_scales = gl.allocate_shared_memory(gl.float32, [TILE_N], FLAT)
    if HAS_BIAS:
        addends = gl.allocate_shared_memory(gl.float32, [TILE_N], FLAT)

    stage, phase, steps = 0, 0, gl.cdiv(k, ring[1].shape[2])
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        down, across = tile_position(tile, gl.cdiv(m, 128), gl.cdiv(n, TILE_N), GROUP)
        first_row, first_column = down * 128 + HALF * 64, across * TILE_N
        # These loads hide behind the sum. They take few registers until shared memory spreads them.
        if SCALES_A:
            a_scale = gl.load(_scale_pointers(a_scales, first_row, m, 64, gl.SliceLayout(1, PIECE)))
        if SCALES_B:
            b_scale = gl.load(_scale_pointers(b_scales, first_column, n, TILE_N, LANES))
        if HAS_BIAS:
            addend = gl.load(_scale_pointers(bias, first_column, n, TILE_N, LANES))

        if PROMOTES:
            totals, stage, phase = _sum_promoted(
                ring,
                scale_ring,
                stage,
                phase,
                steps,
                m < 0,
                HALF,
                PART_N,
                BLOCKWISE,
                SHARED_B_SCALE,
                VARIANT,
            )
        else:
            totals, stage, phase = _sum_directly(ring, stage, phase, steps, HALF)

        if SCALES_B:
            column_scales.store(scale_value(b_scale))
        if HAS_BIAS:
            addends.store(addend.to(gl.float32))
        pieces = _split_columns(totals, WIDTH)
        for index in gl.static_range(TILE_N // WIDTH):
            piece = gl.convert_layout(pieces[index], PIECE, assert_trivial=True)
            # Multiplying the scales first lets a huge one and a tiny one cancel.
            factor = gl.full((1, 1), 1.0, gl.float32, PIECE)
            if SCALES_A:
                factor *= scale_value(a_scale)[:, None]
            if SCALES_B:
                factor *= column_scales.slice(index * WIDTH, WIDTH).load(gl.SliceLayout(0, PIECE))[
                    None, :
                ]
            piece *= factor
            if HAS_BIAS:
                piece += addends.slice(index * WIDTH, WIDTH).load(gl.SliceLayout(0, PIECE))[None, :]
            _store_piece(out, buffers, piece, first_row, first_column + index * WIDTH, m, n, index)
    if not DIRECT:
        tma.store_wait(0)
        buffers._keep_alive()


@gluon.jit(
    do_not_specialize=[
        "a_shift",
        "a_scale_row_stride",
        "a_scale_step",
        "b_shift",
        "b_scale_row_stride",
        "b_scale_step",
        "bias_stride",
        "runs_if",
        "m",
        "n",
        "k",
    ],
    do_not_specialize_on_alignment=["a_scale", "b_scale", "bias"],
)
def _matmul_kernel(
    a,
    b,
    out,
    a_scale,
    a_shift,
    a_scale_row_stride,
    a_scale_step,
    b_scale,
    b_shift,
    b_scale_row_stride,
    b_scale_step,
    bias,
    bias_stride,
    gate,
    runs_if,
    m,
    n,
    k,
    STAGES: gl.constexpr,
    PART_N: gl.constexpr,
    PROMOTES: gl.constexpr,
    BLOCKWISE: gl.constexpr,
    SHARED_B_SCALE: gl.constexpr,
    BUFFERS: gl.constexpr,
    GROUP: gl.constexpr,
    VARIANT: gl.constexpr,
):
    TILE_N: gl.constexpr = b.block_type.shape[0]
    LOADER_WARPS: gl.constexpr = 4 if BLOCKWISE else 1
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    a_stages = gl.allocate_shared_memory(a.dtype, [STAGES] + a.block_type.shape, a.layout)
    b_stages = gl.allocate_shared_memory(b.dtype, [STAGES] + b.block_type.shape, b.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        # The tiles arrive once, and with block scales so does each thread that copies those.
        mbarrier.init(full.index(stage), count=1 + (32 * LOADER_WARPS if BLOCKWISE else 0))
        mbarrier.init(empty.index(stage), count=2)
    fence_async_shared()
    ring, scale_ring = (a_stages, b_stages, full, empty), ()
    if BLOCKWISE:
        scale_ring = (
            gl.allocate_shared_memory(gl.float32, [STAGES, 128], FLAT),
            gl.allocate_shared_memory(gl.float32, [STAGES, TILE_N], FLAT),
        )
    a_scales = () if a_scale is None else (a_scale, a_shift, a_scale_row_stride, a_scale_step)
    b_scales = () if b_scale is None else (b_scale, b_shift, b_scale_row_stride, b_scale_step)
    biases = () if bias is None else (bias, gl.to_tensor(0), bias_stride)

    follow_previous_kernel(True)
    tiles = gl.cdiv(m, 128) * gl.cdiv(n, TILE_N)
    if gate is not None:
        tiles = gl.where(gl.load(gate) == runs_if, tiles, 0)
    problem = (m, n, k, tiles)
    gl.warp_specialize(
        [
            (
                _consume,
                (
                    out,
                    a_scales,
                    b_scales,
                    biases,
                    ring,
                    scale_ring,
                    problem,
                    0,
                    PART_N,
                    PROMOTES,
                    BLOCKWISE,
                    SHARED_B_SCALE,
                    BUFFERS,
                    GROUP,
                    VARIANT,
                ),
            ),
            (
                _consume,
                (
                    out,
                    a_scales,
                    b_scales,
                    biases,
                    ring,
                    scale_ring,
                    problem,
                    1,
                    PART_N,
                    PROMOTES,
                    BLOCKWISE,
                    SHARED_B_SCALE,
                    BUFFERS,
                    GROUP,
                    VARIANT,
                ),
            ),
            (_load, (a, b, a_scales, b_scales, ring, scale_ring, problem, BLOCKWISE, GROUP)),
        ],
        [4, LOADER_WARPS],
        [240, 24],
    )


_MATMUL = Kernel(_matmul_kernel)
