"""RMSNorm that also writes its result's rowwise copy. A program holds whole rows."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lineal.core.formats import SCALINGS
from lineal.core.operand import Operand
from lineal.kernels.elements import NO_LIMIT, follow_previous_kernel
from lineal.kernels.gpu import gpu_for
from lineal.kernels.launch import Kernel, Options
from lineal.kernels.plan import plan_rows
from lineal.kernels.tiles import copy_arguments, copy_of, tile_at, tile_config, write_copies


def quantize_normed(
    x: Tensor,
    weight: Tensor,
    eps: float,
    form: str,
    out: Tensor,
    inverse_rms: Tensor,
    rowwise: Operand | None,
) -> None:
    """See `norm_reference.quantize_normed`. `x` and `out` are contiguous."""
    (rows, columns), gpu = x.shape, gpu_for(x)
    scaling = rowwise.scaling if rowwise else SCALINGS["row"]
    plan = plan_rows(columns, scaling, gpu)
    config = tile_config(plan, scaling, gpu)
    _NORM(
        x.get_device(),
        -(-rows // plan.rows),
        Options(plan.warps, 1, config.overlaps),
        *(x, rows, columns, weight, weight.stride(0), float(eps), form, out, inverse_rms),
        *(*copy_arguments(rowwise), NO_LIMIT, config),
    )


@gluon.jit(do_not_specialize=["rows", "scale_stride", "scale_step"])
def _norm_kernel(
    x,
    rows,
    columns,
    weight,
    weight_stride,
    eps,
    FORM: gl.constexpr,
    out,
    inverse_rms,
    data,
    pitch,
    scales,
    scale_stride,
    scale_step,
    limit,
    C: gl.constexpr,
):
    follow_previous_kernel(C.overlaps)
    origin, row, column, inside = tile_at(gl.program_id(0), rows, columns, C)
    values = gl.load(x + row * columns + column, inside, 0.0).to(gl.float32)
    gain = gl.load(weight + column * weight_stride, column < columns, 0.0).to(gl.float32)
    inverse = gl.rsqrt(gl.sum(values * values, 1)[:, None] / columns + eps)
    gl.store(inverse_rms + row, inverse, row < rows)
    values *= inverse
    if FORM == "round-first":
        values = values.to(x.dtype.element_ty).to(gl.float32)
    if FORM == "one-plus":
        gain += 1.0
    # Without eps, a row of zeros would put NaN in the padding as well.
    result = gl.where(inside, values * gain, 0.0).to(out.dtype.element_ty)
    gl.store(out + row * columns + column, result, inside)
    if data is not None:
        copy = copy_of(data, pitch, scales, scale_stride, scale_step, None)
        write_copies(result.to(gl.float32), origin, rows, columns, copy, (), limit, C)


_NORM = Kernel(_norm_kernel)
