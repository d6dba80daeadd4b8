"""The functions of `reference`, `fused_reference` and `sparse_reference`, on a GPU."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lineal.core import reference
from lineal.core.formats import SCALINGS, UNSCALED, Scaling
from lineal.core.operand import Copies, Operand, empty_operand, has_aligned_rows, plain, scale_of
from lineal.core.pattern import Pattern, SparseOperand
from lineal.kernels import blocks, gated, matmul, norm, summation
from lineal.kernels.dequantize import dequantize as launch_dequantize
from lineal.kernels.gpu import Gpu, gpu_of
from lineal.kernels.launch import Launch
from lineal.kernels.plan import (
    HopperPlan,
    MatmulPlan,
    dense_is_faster,
    plan_few_rows,
    plan_matmul,
    plan_sampled,
    plan_signals,
    plan_sparse,
)
from lineal.kernels.quantize import quantize as launch_quantize
from lineal.kernels.signals import arrivals, wait_for_all


def quantize(
    x: Tensor, rowwise: Operand | None, columnwise: Operand | None, amax_limit: float | None
) -> None:
    launch_quantize(x.resolve_neg() if x.is_neg() else x, rowwise, columnwise, amax_limit, _gpu(x))


def quantize_static(x: Tensor, scale: Tensor, data: Tensor) -> None:
    copy = Operand(data, torch.empty_like(scale), SCALINGS["tensor"])
    launch_quantize(x, copy, None, None, _gpu(x), scale)


def transpose(operand: Operand, out: Operand) -> None:
    data, _, scaling = operand
    if scaling.power_of_two:
        values = torch.empty(data.shape, dtype=torch.bfloat16, device=data.device)
        dequantize(operand, values)
        quantize(values, None, out, None)
    else:
        launch_quantize(data, None, out, None, _gpu(data), x_scales=scale_of(operand).contiguous())


def quantize_gated(gate: Tensor, up: Tensor, activation: str, copies: Copies) -> None:
    gated.quantize_gated(gate, up, None, activation, copies, (None, None), _gpu(gate))


def quantize_gated_gradients(
    dh: Tensor, gate: Tensor, up: Tensor, activation: str, gate_copies: Copies, up_copies: Copies
) -> None:
    gated.quantize_gated(gate, up, dh, activation, gate_copies, up_copies, _gpu(gate))


def quantize_normed(
    x: Tensor,
    weight: Tensor,
    eps: float,
    form: str,
    out: Tensor,
    inverse_rms: Tensor,
    rowwise: Operand | None,
) -> None:
    norm.quantize_normed(x, weight, eps, form, out, inverse_rms, rowwise, _gpu(x))


def dequantize(operand: Operand, out: Tensor) -> None:
    launch_dequantize(operand, out, _gpu(out))


def sum_in_order(terms: Sequence[Tensor], out: Tensor) -> None:
    summation.sum_in_order(terms, out)


def matmul_nt(a: Operand, b: Operand, bias: Tensor | None, out: Tensor, accumulate: str) -> None:
    if a.data.shape[1] == 0:
        reference.matmul_nt(a, b, bias, out, accumulate)
        return
    gpu, (m, n) = _gpu(out), out.shape
    plan = plan_matmul(m, n, a.data.shape[1], matmul.product_of(a, b, accumulate), gpu)
    matmul.run(a, b, bias, out, plan, gpu)


def linear_in_one_launch(
    x: Tensor, scaling: Scaling, weight: Operand, bias: Tensor | None, out: Tensor, accumulate: str
) -> Launch | None:
    """Quantize the matrix `x` and multiply. The launch's tensors are x, the weight, its scale,
    any bias and out. None if no one launch can do it, and then nothing is done."""
    gpu, a = _gpu(out), Operand(x, None, scaling)
    if not (has_aligned_rows(x) and has_aligned_rows(weight.data)):
        return None
    (m, k), n, product = x.shape, out.shape[1], matmul.product_of(a, weight, accumulate)
    plan: MatmulPlan | None
    if scaling == UNSCALED:
        plan = plan_matmul(m, n, k, product, gpu)
    else:
        plan = plan_few_rows(m, n, k, product, gpu, quantizes=True)
    if plan is None or isinstance(plan, HopperPlan):
        return None
    return matmul.run(a, weight, bias, out, plan, gpu)


def repeatable_linear(
    x: Tensor, scaling: Scaling, weight: Operand, bias: Tensor | None, out: Tensor, accumulate: str
) -> Callable[..., None] | None:
    """A `Launch.repeater` for `linear_in_one_launch`, or one like it for a quantizer and a matmul.
    None if the call takes more than that. It may write `out`."""
    launch = linear_in_one_launch(x, scaling, weight, bias, out, accumulate)
    if launch is not None:
        return launch.repeater()
    if scaling == UNSCALED or not has_aligned_rows(weight.data):
        return None
    gpu, (m, k) = _gpu(out), x.shape
    a = empty_operand(m, k, scaling, x.device)
    quantizer = launch_quantize(x, a, None, None, gpu)
    if quantizer is None:
        return None
    plan = plan_matmul(m, out.shape[1], k, matmul.product_of(a, weight, accumulate), gpu)
    product = None if isinstance(plan, HopperPlan) else matmul.run(a, weight, bias, out, plan, gpu)
    if product is None:
        return None
    first, second = quantizer.repeater(), product.repeater()
    # Rows are padded, so the scales that follow them are aligned too.
    data_bytes, place = m * a.data.stride(0), x.device
    copy_bytes = data_bytes + scale_of(a).nbytes

    def repeat(device: int, x_address: int, *addresses: int) -> None:
        copy = torch.empty(copy_bytes, dtype=torch.uint8, device=place)
        data = copy.data_ptr()
        first(device, x_address, data, data + data_bytes)
        second(device, data, data + data_bytes, *addresses)

    return repeat


def async_matmul_nt(
    a: Operand,
    b: Operand,
    out: Tensor,
    signals: Tensor,
    pivot: int,
    timeout: float,
    expired: Tensor,
    accumulate: str,
) -> None:
    gpu, (m, n) = _gpu(out), out.shape
    waits = arrivals(signals, m, pivot, timeout, expired)
    product = matmul.product_of(a, b, accumulate)
    plan = plan_signals(m, n, product, gpu)
    if plan is not None and has_aligned_rows(a.data):
        matmul.run(a, b, None, out, plan, gpu, signals=waits)
        return

    def multiply(health: Tensor) -> None:
        _dense_matmul_nt(a, b, None, out, accumulate)
        out.mul_(health)

    # Loading a kernel can wait for the running ones, and so for a signal that this thread has
    # yet to send. A rehearsal, whose result is overwritten, loads them before anything spins.
    tensors = [x for x in (a.data, a.scale, b.data, b.scale, out) if x is not None]
    call = (
        product,
        gpu,
        *((x.dtype, x.device, x.shape, x.stride(), x.data_ptr() % 16) for x in tensors),
    )
    if call not in _REHEARSED:
        _REHEARSED.add(call)
        multiply(torch.ones((m, 1), dtype=torch.float32, device=out.device))
    multiply(wait_for_all(waits, out))


def quantize_sparse(values: Tensor, out: SparseOperand) -> None:
    if out.scaling.power_of_two:
        quantize(values.flatten(0, 1), _stacked(out), None, None)
    else:
        blocks.quantize_blocks(values, out, scale_of(_stacked(out)), _gpu(values))


def dequantize_sparse(operand: SparseOperand, out: Tensor) -> None:
    if operand.scaling.power_of_two:
        dequantize(_stacked(operand), out.flatten(0, 1))
    else:
        blocks.dequantize_blocks(operand, scale_of(_stacked(operand)), out, _gpu(out))


def sparse_matmul_nt(
    a: Operand, b: SparseOperand, bias: Tensor | None, out: Tensor, accumulate: str
) -> None:
    gpu, pattern = _gpu(out), b.pattern
    plan = plan_sparse(out.shape[0], pattern.block, matmul.product_of(a, b, accumulate), gpu)
    expands = dense_is_faster(plan, out.shape[0], pattern.density)
    if expands and not b.scaling.power_of_two:
        dense = Operand(blocks.to_dense(b.data, pattern), b.scale, b.scaling)
        _dense_matmul_nt(a, dense, bias, out, accumulate)
        return
    transposed = b.scale is None and b.data.mT.is_contiguous()
    stacked = plain(b.data.mT.flatten(0, 1)) if transposed else _stacked(b)
    matmul.run(a, stacked, bias, out, plan, gpu, pattern=pattern, transposed=(False, transposed))


def sampled_matmul_nt(
    a: Operand, b: Operand, pattern: Pattern, out: Tensor, accumulate: str
) -> None:
    gpu = _gpu(out)
    plan = plan_sampled(pattern.block, matmul.product_of(a, b, accumulate), gpu)
    if dense_is_faster(plan, a.data.shape[1], pattern.density):
        dense = out.new_empty(pattern.shape)
        _dense_matmul_nt(a, b, None, dense, accumulate)
        blocks.from_dense(dense, pattern, out)
        return
    transposed = tuple(side.scale is None and side.data.stride(0) == 1 for side in (a, b))
    a, b = (plain(x.data.T) if flip else x for x, flip in zip((a, b), transposed, strict=True))
    matmul.run(a, b, None, out.flatten(0, 1), plan, gpu, pattern=pattern, transposed=transposed)


_REHEARSED: set[tuple[object, ...]] = set()


def _dense_matmul_nt(
    a: Operand, b: Operand, bias: Tensor | None, out: Tensor, accumulate: str
) -> None:
    """`matmul_nt`, but by cuBLAS where nothing is quantized and all has one dtype."""
    dtypes = {x.dtype for x in (a.data, b.data, out, bias) if x is not None}
    if len(dtypes) > 1:
        matmul_nt(a, b, bias, out, accumulate)
        return
    left, right = a.data.detach(), b.data.detach().T
    if bias is None:
        torch.mm(left, right, out=out)
    else:
        torch.addmm(bias.detach(), left, right, out=out)


def _stacked(operand: SparseOperand) -> Operand:
    """The blocks one below another, as a contiguous matrix."""
    data, scale, scaling, _ = operand
    if scale is not None and scaling.power_of_two:
        scale = scale.contiguous().flatten(0, 1)
    return Operand(data.contiguous().flatten(0, 1), scale, scaling)


def _gpu(tensor: Tensor) -> Gpu:
    gpu = gpu_of(tensor.device)
    if gpu is None:
        raise RuntimeError(f"no kernel runs on {tensor.device}")
    return gpu
