"""The functions of `reference`, on a GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lineal.core.blocks import of_codes
from lineal.core.formats import SCALINGS, Scaling
from lineal.core.gate import Gate
from lineal.core.normed import Normed
from lineal.core.operand import (
    Copies,
    Matmul,
    Operand,
    empty_operand,
    has_aligned_rows,
    plain,
    present,
    scale_of,
)
from lineal.core.pattern import Pattern
from lineal.kernels import blocks, fp4, gated, matmul, summation
from lineal.kernels import grouped as grouped
from lineal.kernels.dequantize import dequantize as launch_dequantize
from lineal.kernels.gpu import gpu_for
from lineal.kernels.norm import quantize_normed as quantize_normed
from lineal.kernels.norm import write_norm_gradients as write_norm_gradients
from lineal.kernels.plan import (
    IN_RUNS,
    Product,
    dense_is_faster,
    plan_few_rows,
    plan_gate,
    plan_joined,
    plan_matmul,
    plan_sampled,
    plan_signals,
    plan_sparse,
)
from lineal.kernels.quantize import quantize as launch_quantize
from lineal.kernels.rotary import rotate as rotate
from lineal.kernels.rotary import rotate_back as rotate_back
from lineal.kernels.signals import arrivals, wait_for_all
from lineal.kernels.softmax import cross_entropy as cross_entropy


def quantize(
    x: Tensor, rowwise: Operand | None, columnwise: Operand | None, amax_limit: float | None
) -> None:
    if present(rowwise or columnwise).scaling.is_packed:
        fp4.quantize(x.resolve_neg()[None], rowwise, columnwise, amax_limit)
        return
    if present(rowwise or columnwise).pattern is None:
        launch_quantize(x.resolve_neg(), rowwise, columnwise, amax_limit, gpu_for(x))
        return
    for values, copy in ((x, rowwise), (x.mT, columnwise)):
        if copy is None or copy.pattern is None:
            continue
        if copy.scaling.power_of_two:
            quantize(values.flatten(0, 1), _stacked(copy), None, None)
        elif copy.scaling.rotation:
            dense = empty_operand(*copy.shape, copy.scaling, x.device)
            quantize(
                blocks.to_dense(values, copy.pattern), dense._replace(scale=copy.scale), None, None
            )
            blocks.from_dense(dense.data, of_codes(copy.pattern, copy.scaling), copy.data)
        else:
            blocks.quantize_blocks(
                values, copy.data, scale_of(copy), copy.scaling, copy.pattern, gpu_for(x)
            )


def quantize_static(x: Tensor, scale: Tensor, data: Tensor) -> None:
    copy = Operand(data, torch.empty_like(scale), SCALINGS["tensor"])
    launch_quantize(x, copy, None, None, gpu_for(x), scale)


def quantize_normed_columns(normed: Normed, columnwise: Operand) -> None:
    launch_quantize(normed.x, None, columnwise, None, gpu_for(normed.x), norm=normed)


def transpose(operand: Operand, out: Operand) -> None:
    data, _, scaling, _ = operand
    if scaling.power_of_two or scaling.run > 1:
        values = data.new_empty((len(data), len(out.data)), dtype=torch.bfloat16)
        dequantize(operand, values)
        quantize(values, None, out, None)
    else:
        launch_quantize(
            data, None, out, None, gpu_for(data), x_scales=scale_of(operand).contiguous()
        )


def write_gated(gate: Gate, outs: Sequence[Tensor]) -> None:
    gated.write_gated(gate, outs, gpu_for(gate.first))


def quantize_gated(
    gate: Gate, outs: Sequence[Copies], product: Operand | None, sums: Sequence[Tensor]
) -> None:
    gpu = gpu_for(gate.first)
    if gated.can_fuse(gate, present(outs[0][0] or outs[0][1]).scaling, gpu):
        gated.quantize_gated(gate, outs, product, sums, gpu)
        return
    results = [gate.first.new_empty(shape) for shape in gate.shapes]
    gated.write_gated(gate, results, gpu)
    for values, copies in zip(results, outs, strict=True):
        quantize(values, *copies, None)
    if product is not None:
        gated.quantize_gated(gate._replace(dh=None), [(None, product)], None, [], gpu)
    for values, total in zip(results, sums, strict=False):
        torch.sum(values, 0, dtype=total.dtype, out=total)


def dequantize(operand: Operand, out: Tensor) -> None:
    data, _, scaling, pattern = operand
    if pattern is None:
        launch_dequantize(operand, out, gpu_for(out))
    elif scaling.power_of_two:
        dequantize(_stacked(operand), out.flatten(0, 1))
    elif scaling.rotation:
        values = out.new_empty(pattern.shape)
        dequantize(_expanded(operand, pattern), values)
        blocks.from_dense(values, pattern, out)
    else:
        blocks.dequantize_blocks(data, out, scale_of(operand), scaling, pattern, gpu_for(out))


def sum_in_order(terms: Sequence[Tensor], out: Tensor) -> None:
    summation.sum_in_order(terms, out)


def matmul_nt(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    out: Tensor,
    accumulate: str,
    addend: Tensor | None = None,
) -> None:
    a, b = matmul.alike(a, b, dequantize)
    if b.pattern is not None:
        _sparse_matmul_nt(a, b, b.pattern, bias, out, accumulate)
    else:
        gpu, (m, n) = gpu_for(out), out.shape
        plan = plan_matmul(m, n, a.data.shape[1], matmul.product_of(a, b, accumulate), gpu)
        if addend is not None and matmul.can_add(addend):
            matmul.run(a, b, bias, out, plan, gpu, addend=addend)
            return
        matmul.run(a, b, bias, out, plan, gpu)
    if addend is not None:
        out.add_(addend)


def joined_matmul_nt(parts: Sequence[Matmul], accumulate: str) -> None:
    (a, b, _, out), plan = parts[0], None
    gpu, product = gpu_for(out), matmul.product_of(a, b, accumulate)
    if matmul.can_join(parts):
        shapes = tuple(part.out.shape for part in parts)
        plan = plan_joined(shapes, a.data.shape[1], parts[1].a is a, product, gpu)
    if plan is not None:
        matmul.run(*parts[0], plan, gpu, joined=parts[1:])
        return
    for part in parts:
        matmul_nt(*part, accumulate)


def can_gate(x: Tensor, width: int, product: Product) -> bool:
    return plan_gate(len(x), width, x.shape[1], product, gpu_for(x)) is not None


def gated_matmul_nt(gate: Matmul, up: Matmul, activation: str, accumulate: str) -> None:
    """Both have one `a`, and the `out` that gets `activation(gate) * up`. See `can_gate`."""
    (m, n), gpu = gate.out.shape, gpu_for(gate.out)
    product = matmul.product_of(gate.a, gate.b, accumulate)
    plan = plan_gate(m, 2 * n, gate.a.data.shape[1], product, gpu)
    if plan is not None and matmul.can_join([gate, up]):
        matmul.run(*gate, plan, gpu, joined=[up], activation=activation)
        return
    wide = [torch.empty_like(gate.out) for _ in range(2)]
    for part, out in zip((gate, up), wide, strict=True):
        matmul_nt(*part[:3], out, accumulate)
    write_gated(Gate(wide[0], wide[1], None, activation), [gate.out])


def linear_in_one_launch(
    x: Tensor, scaling: Scaling, weight: Operand, bias: Tensor | None, out: Tensor, accumulate: str
) -> bool:
    """Quantize the matrix `x` and multiply, and say whether one launch could do that."""
    gpu, a = gpu_for(out), Operand(x, None, scaling)
    (m, k), n, product = x.shape, out.shape[1], matmul.product_of(a, weight, accumulate)
    plan = plan_few_rows(m, n, k, product, gpu, quantizes=True)
    if plan is not None:
        matmul.run(a, weight, bias, out, plan, gpu)
    return plan is not None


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
    gpu, (m, n) = gpu_for(out), out.shape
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


def _sparse_matmul_nt(
    a: Operand, b: Operand, pattern: Pattern, bias: Tensor | None, out: Tensor, accumulate: str
) -> None:
    gpu = gpu_for(out)
    product = matmul.product_of(a, b, accumulate)
    plan = plan_sparse(out.shape[0], pattern.block, product, gpu)
    expands = dense_is_faster(plan, out.shape[0], pattern.density) or product.accumulate == IN_RUNS
    if expands and not b.scaling.power_of_two:
        _dense_matmul_nt(a, _expanded(b, pattern), bias, out, accumulate)
        return
    transposed = b.scale is None and b.data.mT.is_contiguous()
    stacked = plain(b.data.mT.flatten(0, 1)) if transposed else _stacked(b)
    matmul.run(a, stacked, bias, out, plan, gpu, pattern=pattern, transposed=(False, transposed))


def sampled_matmul_nt(
    a: Operand, b: Operand, pattern: Pattern, out: Tensor, accumulate: str
) -> None:
    gpu = gpu_for(out)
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


def _expanded(operand: Operand, pattern: Pattern) -> Operand:
    data = blocks.to_dense(operand.data, of_codes(pattern, operand.scaling))
    return Operand(data, operand.scale, operand.scaling)


def _stacked(operand: Operand) -> Operand:
    """The blocks one below another, as a contiguous matrix."""
    data, scale, scaling, _ = operand
    if scale is not None and scaling.power_of_two:
        scale = scale.contiguous().flatten(0, 1)
    return Operand(data.contiguous().flatten(0, 1), scale, scaling)
