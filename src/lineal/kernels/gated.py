"""The quantizer with a gated activation in front, so that the wide result exists only in FP8.

In backward two neighbouring programs take the same tile, one for each gradient, and the second
finds its inputs in L2. One program for both would not fit its registers.
"""

from collections.abc import Sequence

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lineal.core.operand import Copies, present
from lineal.kernels.elements import NO_LIMIT, follow_previous_kernel
from lineal.kernels.gpu import Gpu
from lineal.kernels.launch import Kernel, Options
from lineal.kernels.plan import FEW_ROWS, plan_quantize
from lineal.kernels.tiles import (
    SCALE_STRIDES,
    copy_arguments,
    copy_of,
    raise_amaxes,
    tile_at,
    tile_config,
    write_copies,
    zeroed_amax,
)

_WRITTEN_ELEMENTS = 1024
"""One vector of 16 bytes for each thread of 4 warps."""


def quantize_gated(
    gate: Tensor,
    up: Tensor,
    dh: Tensor | None,
    activation: str,
    copies: Copies,
    up_copies: Copies,
    gpu: Gpu,
) -> None:
    """Fill `copies` from `act(gate) * up`; or, given that product's gradient `dh`, fill them from
    gate's gradient and `up_copies` from up's. All the matrices are contiguous."""
    rowwise, columnwise = copies
    scaling, (rows, columns) = present(rowwise or columnwise).scaling, gate.shape
    results = 1 if dh is None else 2
    plan = plan_quantize(
        columns, scaling, columnwise is not None, rows <= FEW_ROWS, gpu, inputs=1 + results
    )
    config = tile_config(plan, scaling, gpu)
    programs = results * -(-rows // plan.rows) * -(-columns // plan.columns)
    # The exact GELU's derivative needs a few registers more than the plan allows.
    registers = None if activation == "gelu" and dh is not None else plan.registers
    device, options = gate.get_device(), Options(plan.warps, 1, config.overlaps, registers)
    source = (gate, up, dh, rows, columns, activation)

    row_amax = column_amax = None
    if plan.needs_amax_pass:
        wanted = (rowwise is not None, columnwise is not None)
        row_amax, column_amax = zeroed_amax(gate, scaling, *wanted, results)
        _AMAX(device, programs, options, *source, row_amax, column_amax, config)
    arguments: list[object] = []
    for copy, second, amax in zip(copies, up_copies, (row_amax, column_amax), strict=True):
        arguments += [*copy_arguments(copy), amax, *(second[:2] if second else (None, None))]
    _QUANTIZE(device, programs, options, *source, *arguments, NO_LIMIT, config)


def write_gated(
    gate: Tensor, up: Tensor, dh: Tensor | None, activation: str, outs: Sequence[Tensor], gpu: Gpu
) -> None:
    """The same results unquantized, for adapters, biases and `weight_only`."""
    size, overlaps = gate.numel(), gpu.family == "hopper"
    _WRITE(
        *(gate.get_device(), -(-size // _WRITTEN_ELEMENTS), Options(4, 1, overlaps)),
        *(gate, up, dh, outs[0], outs[-1], size, activation, _WRITTEN_ELEMENTS, overlaps),
    )


@gluon.jit
def _approximate(ASSEMBLY: gl.constexpr, x):
    """One instruction, good to a few last places of fp32, where `exp` and `/` take several."""
    return gl.inline_asm_elementwise(ASSEMBLY, "=f,f", [x], gl.float32, is_pure=True, pack=1)


@gluon.jit
def _exp(x, FACTOR: gl.constexpr):
    return _approximate("ex2.approx.ftz.f32 $0, $1;", x * (FACTOR * 1.4426950408889634))


@gluon.jit
def _reciprocal(x):
    return _approximate("rcp.approx.ftz.f32 $0, $1;", x)


@gluon.jit
def openness(x, ACTIVATION: gl.constexpr):
    """Each activation is x * p(x). This gives p and its derivative."""
    if ACTIVATION == "silu":
        p = _reciprocal(1.0 + _exp(x, -1.0))
        slope = p * (1.0 - p)
    elif ACTIVATION == "gelu_tanh":
        LINEAR: gl.constexpr = 1.5957691216057308  # sqrt(8 / pi)
        CUBIC: gl.constexpr = 0.044715 * LINEAR
        p = _reciprocal(1.0 + _exp(x * (LINEAR + CUBIC * x * x), -1.0))
        slope = p * (1.0 - p) * (LINEAR + 3 * CUBIC * x * x)
    else:
        # The normal distribution's tail to 7.5e-8 (Abramowitz and Stegun, 26.2.17). `erf` spills.
        slope = 0.3989422804014327 * _exp(x * x, -0.5)  # 1 / sqrt(2 pi)
        t = _reciprocal(1.0 + 0.2316419 * gl.abs(x))
        tail = 1.781477937 + t * (-1.821255978 + t * 1.330274429)
        tail = slope * t * (0.319381530 + t * (-0.356563782 + t * tail))
        p = gl.where(x < 0, tail, 1.0 - tail)
    return p, slope


@gluon.jit
def paired(x):
    """Keep 16-bit values two to a register, as if they had been loaded. Apart, they would spill."""
    if x.dtype.primitive_bitwidth == 16:
        x = gl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=2
        )
    return x


@gluon.jit
def _gated_tile(gate, up, dh, rows, columns, index, ACTIVATION: gl.constexpr, C: gl.constexpr):
    """Program `index`'s tile, with each step rounded as eager PyTorch does; and which result."""
    DTYPE: gl.constexpr = gate.dtype.element_ty
    RESULTS: gl.constexpr = 1 if dh is None else 2
    result = index % RESULTS
    origin, row, column, inside = tile_at(index // RESULTS, rows, columns, C)
    offsets = row * columns + column
    factor = gl.load(up + offsets, inside & (result == 0), 0.0 if dh is None else 1.0)
    if dh is not None:
        factor = paired(factor * gl.load(dh + offsets, inside, 0.0))
    x = gl.load(gate + offsets, inside, 0.0).to(gl.float32)
    p, slope = openness(x, ACTIVATION)
    if dh is None:
        tile = (x * p).to(DTYPE) * factor
    else:
        other = gl.where(result == 0, p + x * slope, (x * p).to(DTYPE).to(gl.float32))
        tile = (other * factor.to(gl.float32)).to(DTYPE)
    return paired(tile).to(gl.float32), origin, result


@gluon.jit(do_not_specialize=["rows"])
def _gated_amax_kernel(
    gate, up, dh, rows, columns, ACTIVATION: gl.constexpr, row_amax, column_amax, C: gl.constexpr
):
    follow_previous_kernel(C.overlaps)
    tile, origin, result = _gated_tile(gate, up, dh, rows, columns, gl.program_id(0), ACTIVATION, C)
    if row_amax is not None:
        row_amax += result * (rows if C.block_rows else 1)
    if column_amax is not None:
        column_amax += result * (columns if C.block_rows else 1)
    raise_amaxes(tile, origin, rows, columns, row_amax, column_amax, C)


@gluon.jit
def _copy_for(
    result, data, pitch, scales, stride, step, amax, second, second_scales, rows, C: gl.constexpr
):
    if second is not None:
        data = gl.where(result == 0, data, second)
        scales = gl.where(result == 0, scales, second_scales)
        if amax is not None:
            amax += result * (rows if C.block_rows else 1)
    return copy_of(data, pitch, scales, stride, step, amax)


@gluon.jit(do_not_specialize=["rows", *SCALE_STRIDES])
def _gated_kernel(
    gate,
    up,
    dh,
    rows,
    columns,
    ACTIVATION: gl.constexpr,
    rowwise,
    rowwise_pitch,
    rowwise_scales,
    rowwise_scale_stride,
    rowwise_scale_step,
    row_amax,
    second_rowwise,
    second_rowwise_scales,
    columnwise,
    columnwise_pitch,
    columnwise_scales,
    columnwise_scale_stride,
    columnwise_scale_step,
    column_amax,
    second_columnwise,
    second_columnwise_scales,
    limit,
    C: gl.constexpr,
):
    follow_previous_kernel(C.overlaps)
    # Start with what the kernel before this one touched last, which is still in L2.
    index = gl.num_programs(0) - 1 - gl.program_id(0)
    tile, origin, result = _gated_tile(gate, up, dh, rows, columns, index, ACTIVATION, C)
    along = _copy_for(
        result,
        rowwise,
        rowwise_pitch,
        rowwise_scales,
        rowwise_scale_stride,
        rowwise_scale_step,
        row_amax,
        second_rowwise,
        second_rowwise_scales,
        rows,
        C,
    )
    down = _copy_for(
        result,
        columnwise,
        columnwise_pitch,
        columnwise_scales,
        columnwise_scale_stride,
        columnwise_scale_step,
        column_amax,
        second_columnwise,
        second_columnwise_scales,
        columns,
        C,
    )
    write_copies(tile, origin, rows, columns, along, down, limit, C)


@gluon.jit
def _write_kernel(
    gate,
    up,
    dh,
    first,
    second,
    size,
    ACTIVATION: gl.constexpr,
    ELEMENTS: gl.constexpr,
    OVERLAPS: gl.constexpr,
):
    DTYPE: gl.constexpr = gate.dtype.element_ty
    follow_previous_kernel(OVERLAPS)
    index = gl.arange(0, ELEMENTS, gl.BlockedLayout([8], [32], [4], [0]))
    index = gl.program_id(0).to(gl.int64) * ELEMENTS + index
    inside = index < size
    x, factor = gl.load(gate + index, inside).to(gl.float32), gl.load(up + index, inside)
    p, slope = openness(x, ACTIVATION)
    opened = (x * p).to(DTYPE)
    if dh is None:
        gl.store(first + index, opened * factor, inside)
    else:
        outer = gl.load(dh + index, inside)
        gl.store(first + index, ((p + x * slope) * (factor * outer)).to(DTYPE), inside)
        gl.store(second + index, opened * outer, inside)


_WRITE = Kernel(_write_kernel)
_AMAX = Kernel(_gated_amax_kernel)
_QUANTIZE = Kernel(_gated_kernel)
