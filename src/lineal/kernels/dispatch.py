"""The reference's three functions on a GPU: prepare the operands and follow the plan."""

import torch
from torch import Tensor

from lineal import reference
from lineal.formats import SCALINGS, UNSCALED, WHOLE
from lineal.kernels import matmul_hopper, matmul_portable
from lineal.kernels.dequantize import dequantize as launch_dequantize
from lineal.kernels.gpu import Gpu, gpu_of
from lineal.kernels.plan import HopperPlan, plan_matmul
from lineal.kernels.quantize import quantize as launch_quantize
from lineal.kernels.rebase import rebase
from lineal.operand import Operand, padded_length, plain, with_aligned_rows

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def quantize(
    x: Tensor, rowwise: Operand | None, columnwise: Operand | None, amax_limit: float | None
) -> None:
    launch_quantize(x.resolve_neg() if x.is_neg() else x, rowwise, columnwise, amax_limit, _gpu(x))


def dequantize(operand: Operand, out: Tensor) -> None:
    launch_dequantize(operand, out, _gpu(out))


def matmul_nt(a: Operand, b: Operand, bias: Tensor | None, out: Tensor, accumulate: str) -> None:
    if a.data.shape[1] == 0:
        return reference.matmul_nt(a, b, bias, out, accumulate)
    gpu = _gpu(out)
    dtype = (a if a.scale is None else b).data.dtype
    plan = plan_matmul(*out.shape, a.scaling, b.scaling, dtype, accumulate, gpu)
    a, b = _aligned(a), _aligned(b)
    if not isinstance(plan, HopperPlan):
        matmul_portable.matmul_nt(a, b, bias, out, plan, gpu)
    elif plan.rebases:
        _rebased_matmul(a, b, bias, out, plan, gpu)
    else:
        if plan.element != "fp8":
            a, b = (_widened(side, _DTYPES[plan.element], gpu) for side in (a, b))
        if a.scaling.columns != WHOLE or b.scaling.columns != WHOLE:
            a, b = _with_scale(a), _with_scale(b)
        matmul_hopper.matmul_nt(a, b, bias, out, plan, gpu)


def _rebased_matmul(
    a: Operand, b: Operand, bias: Tensor | None, out: Tensor, plan: HopperPlan, gpu: Gpu
) -> None:
    """MXFP8. Both paths are launched, and a flag on the device lets exactly one of them work."""
    uneven = torch.zeros(1, dtype=torch.int32, device=out.device)
    a, b = rebase(a, uneven), rebase(b, uneven)
    # Where all of a row's scales are equal, the first one stands for them.
    by_row = [Operand(side.data, side.scale, SCALINGS["row"]) for side in (a, b)]
    matmul_hopper.matmul_nt(by_row[0], by_row[1], bias, out, plan, gpu, uneven, runs_if=0)
    a, b = (_widened(side, torch.bfloat16, gpu, uneven) for side in (a, b))
    matmul_hopper.matmul_nt(a, b, bias, out, plan._replace(promotes=False), gpu, uneven, runs_if=1)


def _widened(operand: Operand, dtype: torch.dtype, gpu: Gpu, gate: Tensor | None = None) -> Operand:
    """The same values with 16-bit elements. Only power-of-two scales fold in without rounding."""
    data, scale, scaling = operand
    if scale is None:
        return operand
    rows, columns = data.shape
    wide = torch.empty((rows, padded_length(columns)), dtype=dtype, device=data.device)
    folds = scaling.power_of_two
    launch_dequantize(operand if folds else plain(data), wide, gpu, gate)
    if wide.shape[1] != columns:
        wide = wide[:, :columns]
    return plain(wide) if folds else Operand(wide, scale, scaling)


def _with_scale(operand: Operand) -> Operand:
    if operand.scaling != UNSCALED:
        return operand
    one = torch.ones((1, 1), dtype=torch.float32, device=operand.data.device)
    return Operand(operand.data, one, SCALINGS["tensor"])


def _aligned(operand: Operand) -> Operand:
    data = with_aligned_rows(operand.data)
    return operand if data is operand.data else operand._replace(data=data)


def _gpu(tensor: Tensor) -> Gpu:
    gpu = gpu_of(tensor.device)
    if gpu is None:
        raise RuntimeError(f"no kernel runs on {tensor.device}")
    return gpu
