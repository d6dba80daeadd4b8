"""The operations that write to tensors of any layout, which the caller holds."""

import torch
from torch import Tensor

from lineal.core.operand import Copies, Operand, copy_operand, scale_of
from lineal.kernels.replay import is_direct
from lineal.ops.dispatch import backend_for
from lineal.ops.operations import matmul_nt, quantize


def quantize_into(x: Tensor, copies: Copies, amax_limit: float | None = None) -> None:
    """Overwrite the given copies, which have one scaling."""
    wanted = [copy for copy in copies if copy is not None]
    if is_direct(x) and all(_is_writable(copy) for copy in wanted):
        backend_for(x).quantize(x, *copies, amax_limit)
        for copy in wanted:
            mark_written(copy.data, scale_of(copy))
        return
    fresh = quantize(
        x.detach(),
        wanted[0].scaling,
        rowwise=copies[0] is not None,
        columnwise=copies[1] is not None,
        amax_limit=amax_limit,
    )
    for destination, source in zip(copies, fresh, strict=True):
        if destination is not None and source is not None:
            copy_operand(destination, source)


def matmul_nt_into(
    a: Operand, b: Operand, bias: Tensor | None, out: Tensor, accumulate: str
) -> None:
    """Write the product to `out`, whose leading dimensions are the rows."""
    inputs = (a.data, a.scale, b.data, b.scale, bias)
    quantized = a.scale is not None or b.scale is not None
    if quantized and is_direct(out, *inputs) and out.is_contiguous() and not overlaps(out, inputs):
        matrix = out.view(a.shape[0], b.shape[0])
        backend_for(out, b.data).matmul_nt(a, b, bias, matrix, accumulate)
        mark_written(out)
    else:
        out.copy_(matmul_nt(a, b, bias, out.dtype, accumulate).view(out.shape))


def overlaps(out: Tensor, inputs: tuple[Tensor | None, ...]) -> bool:
    storage = out.untyped_storage().data_ptr()
    return any(x is not None and x.untyped_storage().data_ptr() == storage for x in inputs)


def mark_written(*tensors: Tensor) -> None:
    """Tell autograd of a kernel's write, so that a backward that saved the old value raises."""
    torch.autograd.graph.increment_version([x for x in tensors if not x.is_inference()])


def _is_writable(copy: Operand) -> bool:
    """Kernels store whole aligned vectors, so they only get rows that end on such a boundary."""
    data = copy.data
    return (
        copy.scale is not None
        and is_direct(data, copy.scale)
        and data.is_contiguous()
        and data.shape[1] % 16 == data.stride(0) % 16 == data.data_ptr() % 16 == 0
    )
