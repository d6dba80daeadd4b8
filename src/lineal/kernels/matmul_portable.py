"""The matmul in plain Triton: for GPUs other than Hopper, and for few rows on all of them."""

import triton
import triton.language as tl
from torch import Tensor

from lineal.kernels.elements import decode, follow_previous_kernel, scale_value, tile_position
from lineal.kernels.gpu import Gpu
from lineal.kernels.launch import Kernel, Options
from lineal.kernels.plan import PortablePlan
from lineal.operand import Operand


def matmul_nt(
    a: Operand, b: Operand, bias: Tensor | None, out: Tensor, plan: PortablePlan, gpu: Gpu
) -> None:
    """`out = a @ b.T + bias`, for operands with aligned rows and a contiguous `out`."""
    m, n = out.shape
    overlaps = gpu.family == "hopper"
    _MATMUL(
        out.get_device(),
        -(-m // plan.tile_m) * -(-n // plan.tile_n),
        Options(plan.warps, plan.stages, overlaps),
        *(*_side(a), *_side(b), bias, 0 if bias is None else bias.stride(0)),
        *(out, m, n, a.data.shape[1]),
        *(a.scaling.rows, a.scaling.columns, b.scaling.rows, b.scaling.columns),
        *(plan.tile_m, plan.tile_n, plan.tile_k, plan.step, plan.element, plan.promotes),
        *(gpu.has_fp8, overlaps),
    )


def _side(operand: Operand) -> tuple[object, ...]:
    data, scale, _ = operand
    return data, data.stride(0), scale, *((0, 0) if scale is None else scale.stride())


@triton.constexpr_function
def _element_type(name):
    return tl.dtype({"fp8": "fp8e4nv"}.get(name, name))


@triton.jit
def _load(pointers, inside, ELEMENT: tl.constexpr, HAS_FP8: tl.constexpr):
    tile = tl.load(pointers) if inside is None else tl.load(pointers, inside, 0.0)
    if tile.dtype == tl.uint8:
        tile = decode(tile, HAS_FP8)
    return tile.to(_element_type(ELEMENT))


@triton.jit
def _row_scales(scales, row, row_stride, BLOCK_ROWS: tl.constexpr):
    """Pointers to the first scale of each row."""
    return scales + (row // BLOCK_ROWS if BLOCK_ROWS else row * 0) * row_stride


@triton.jit
def _multiply(
    total,
    a,
    b,
    a_scales,
    a_scale_step,
    b_scales,
    b_scale_step,
    start,
    k,
    A_BLOCK: tl.constexpr,
    B_BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    ELEMENT: tl.constexpr,
    PROMOTES: tl.constexpr,
    HAS_FP8: tl.constexpr,
    RAGGED: tl.constexpr,
):
    """Add STEP products to each sum. They lie within one scale block of either operand."""
    depth = start + tl.arange(0, STEP)
    left = _load(
        b[:, None] + depth[None, :], (depth < k)[None, :] if RAGGED else None, ELEMENT, HAS_FP8
    )
    right = _load(
        a[None, :] + depth[:, None], (depth < k)[:, None] if RAGGED else None, ELEMENT, HAS_FP8
    )
    PRECISION: tl.constexpr = "tf32x3" if ELEMENT == "fp32" else None
    if PROMOTES:
        factor = tl.full((1, 1), 1.0, tl.float32)
        if A_BLOCK:
            factor *= scale_value(tl.load(a_scales + start // A_BLOCK * a_scale_step))[None, :]
        if B_BLOCK:
            factor *= scale_value(tl.load(b_scales + start // B_BLOCK * b_scale_step))[:, None]
        # Triton would fold a plain sum back into the instruction's short accumulator.
        total = tl.fma(tl.dot(left, right, input_precision=PRECISION), factor, total)
    else:
        total = tl.dot(left, right, total, input_precision=PRECISION)
    return total


@triton.jit(
    do_not_specialize=[
        "a_scale_row_stride",
        "a_scale_step",
        "b_scale_row_stride",
        "b_scale_step",
        "bias_stride",
        "m",
        "k",
    ]
)
def _matmul_kernel(
    a,
    a_pitch,
    a_scales,
    a_scale_row_stride,
    a_scale_step,
    b,
    b_pitch,
    b_scales,
    b_scale_row_stride,
    b_scale_step,
    bias,
    bias_stride,
    out,
    m,
    n,
    k,
    A_BLOCK_ROWS: tl.constexpr,
    A_BLOCK: tl.constexpr,
    B_BLOCK_ROWS: tl.constexpr,
    B_BLOCK: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    STEP: tl.constexpr,
    ELEMENT: tl.constexpr,
    PROMOTES: tl.constexpr,
    HAS_FP8: tl.constexpr,
    OVERLAPS: tl.constexpr,
):
    """One tile of out [m, n] from a [m, k] and b [n, k], computed as its transpose.

    The instruction's first operand has at least 64 rows and its second as few as 8, so the
    weight goes first and few tokens waste nothing. Rows past the edge repeat the last one.
    """
    follow_previous_kernel(OVERLAPS)
    down, across = tile_position(tl.program_id(0), tl.cdiv(m, TILE_M), tl.cdiv(n, TILE_N), 8)
    row = down * TILE_M + tl.arange(0, TILE_M)
    column = across * TILE_N + tl.arange(0, TILE_N)
    a_row, b_row = tl.minimum(row, m - 1).to(tl.int64), tl.minimum(column, n - 1).to(tl.int64)
    if ELEMENT == "fp8":
        a, b = a.to(tl.pointer_type(tl.float8e4nv)), b.to(tl.pointer_type(tl.float8e4nv))
    a_rows, b_rows = a + a_row * a_pitch, b + b_row * b_pitch

    # Scales that span all of K, and the bias, are fetched now and applied at the end.
    factor = tl.full((1, 1), 1.0, tl.float32)
    if a_scales is not None:
        a_scales = _row_scales(a_scales, a_row, a_scale_row_stride, A_BLOCK_ROWS)
        if A_BLOCK == 0:
            a_factor = tl.load(a_scales)
    if b_scales is not None:
        b_scales = _row_scales(b_scales, b_row, b_scale_row_stride, B_BLOCK_ROWS)
        if B_BLOCK == 0:
            b_factor = tl.load(b_scales)
    if bias is not None:
        addend = tl.load(bias + b_row * bias_stride)

    total = tl.zeros((TILE_N, TILE_M), tl.float32)
    a_scale_step, b_scale_step = a_scale_step.to(tl.int64), b_scale_step.to(tl.int64)
    for tile in range(k // TILE_K):
        for offset in tl.static_range(0, TILE_K, STEP):
            total = _multiply(
                total,
                a_rows,
                b_rows,
                a_scales,
                a_scale_step,
                b_scales,
                b_scale_step,
                tile * TILE_K + offset,
                k,
                A_BLOCK,
                B_BLOCK,
                STEP,
                ELEMENT,
                PROMOTES,
                HAS_FP8,
                False,
            )
    for step in tl.range(k // TILE_K * (TILE_K // STEP), tl.cdiv(k, STEP), num_stages=1):
        total = _multiply(
            total,
            a_rows,
            b_rows,
            a_scales,
            a_scale_step,
            b_scales,
            b_scale_step,
            step * STEP,
            k,
            A_BLOCK,
            B_BLOCK,
            STEP,
            ELEMENT,
            PROMOTES,
            HAS_FP8,
            True,
        )

    if a_scales is not None and A_BLOCK == 0:
        factor *= a_factor[None, :]
    if b_scales is not None and B_BLOCK == 0:
        factor *= b_factor[:, None]
    total *= factor
    if bias is not None:
        total += addend.to(tl.float32)[:, None]
    pointers = out + row.to(tl.int64)[None, :] * n + column[:, None]
    tl.store(pointers, total.to(out.dtype.element_ty), (row < m)[None, :] & (column < n)[:, None])


_MATMUL = Kernel(_matmul_kernel)
