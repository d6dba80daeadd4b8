"""Dispatch: each operation on matrices, as a direct call and as a registered operator.

The direct call costs a few microseconds less, but tracers cannot see it. So it is taken only
for plain tensors while nothing is watching. Arguments are checked by the callers.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lineal import kernels
from lineal.core import reference
from lineal.core.formats import E4M3, SCALINGS, UNSCALED, Scaling
from lineal.core.operand import (
    Copies,
    Operand,
    copy_operand,
    empty_matrix,
    empty_operand,
    plain,
    present,
    scale_of,
)
from lineal.kernels.plan import one_launch_is_faster

_PLAIN_TYPES = (Tensor, torch.nn.Parameter, type(None))


def is_direct(*tensors: Tensor | None) -> bool:
    """Whether these are real tensors, with no compiler, mode or subclass to be told of a call."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    ):
        return False
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES:
            return False
        # A lazy negation is not in memory, and torch carries it out before an operator.
        if tensor is not None and (tensor.is_meta or tensor.is_neg()):
            return False
    return True


def quantize(
    x: Tensor,
    scaling: Scaling,
    *,
    rowwise: bool = True,
    columnwise: bool = False,
    amax_limit: float | None = None,
) -> Copies:
    if scaling == UNSCALED:
        return plain(x) if rowwise else None, plain(x.T) if columnwise else None
    if is_direct(x):
        return quantize_now(x, scaling, rowwise, columnwise, amax_limit)
    flat = torch.ops.lineal.quantize(x.detach(), scaling.name, rowwise, columnwise, amax_limit)
    return _unflatten(flat, scaling, rowwise, columnwise)


def quantize_now(
    x: Tensor, scaling: Scaling, rowwise: bool, columnwise: bool, amax_limit: float | None = None
) -> Copies:
    """The direct call, for real tensors."""
    copies = _empty_copies(x, scaling, rowwise, columnwise)
    backend_for(x).quantize(x, *copies, amax_limit)
    return copies


def quantize_one(x: Tensor, scaling: Scaling, *, columnwise: bool = False) -> Operand:
    """The rowwise copy alone, or the columnwise copy alone."""
    copies = quantize(x, scaling, rowwise=not columnwise, columnwise=columnwise)
    return present(copies[1] if columnwise else copies[0])


def quantize_static(x: Tensor, scale: Tensor) -> Operand:
    """Quantize with one given fp32 scale, saturating. NaN and infinity give NaN bytes."""
    scale = scale.reshape(1, 1)
    call = _quantize_static if is_direct(x, scale) else torch.ops.lineal.quantize_static
    return Operand(call(x.detach(), scale), scale, SCALINGS["tensor"])


def empty_like(x: Tensor, scaling: Scaling) -> Operand:
    """An uninitialised rowwise copy for `quantize_into`."""
    if scaling == UNSCALED:
        return plain(x.new_empty(x.shape))
    return empty_operand(x.shape[0], x.shape[1], scaling, x.device)


def quantize_into(x: Tensor, copies: Copies, amax_limit: float | None = None) -> None:
    """Overwrite the given copies, which have one scaling and may have any layout."""
    wanted = [copy for copy in copies if copy is not None]
    if is_direct(x) and all(_is_writable(copy) for copy in wanted):
        backend_for(x).quantize(x, *copies, amax_limit)
        for copy in wanted:
            _mark_written(copy.data, scale_of(copy))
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


def dequantize(operand: Operand, dtype: torch.dtype) -> Tensor:
    data, scale, scaling = operand
    if scale is None:
        return data.to(dtype)
    call = _dequantize if is_direct(data, scale) else torch.ops.lineal.dequantize
    return call(data, scale, scaling.name, dtype)


def transpose(operand: Operand) -> Operand:
    """The columnwise copy of a matrix of which only the rowwise copy is left."""
    if operand.scale is None:
        return plain(operand.data.T)
    if not is_direct(operand.data, operand.scale):
        return quantize_one(dequantize(operand, torch.bfloat16), operand.scaling, columnwise=True)
    out = present(_empty_copies(operand.data, operand.scaling, False, True)[1])
    backend_for(operand.data).transpose(operand, out)
    return out


def matmul_nt(
    a: Operand, b: Operand, bias: Tensor | None, dtype: torch.dtype, accumulate: str
) -> Tensor:
    """`a @ b.T + bias` in a new contiguous matrix, with no gradient."""
    if a.scale is None and b.scale is None:
        return _unquantized_matmul_nt(a.data, b.data, bias, dtype)
    if is_direct(a.data, b.data, bias):
        return matmul_nt_now(a, b, bias, dtype, accumulate)
    return torch.ops.lineal.matmul_nt(
        *(a.data.detach(), a.scale, a.scaling.name),
        *(b.data.detach(), b.scale, b.scaling.name),
        *(None if bias is None else bias.detach(), dtype, accumulate),
    )


def linear(
    x: Tensor,
    scaling: Scaling,
    weight: Operand,
    bias: Tensor | None,
    dtype: torch.dtype,
    accumulate: str,
) -> Tensor:
    """`matmul_nt` of the quantized x, in one launch where that is faster."""
    if not (is_direct(x, weight.data, bias) and one_launch_is_faster(len(x), scaling)):
        return matmul_nt(quantize_one(x, scaling), weight, bias, dtype, accumulate)
    out = _empty_product(x, weight.data, dtype)
    backend = backend_for(out)
    can_launch = backend is not reference and x.numel() > 0
    if not (can_launch and backend.linear_in_one_launch(x, scaling, weight, bias, out, accumulate)):
        backend.matmul_nt(quantize_one(x, scaling), weight, bias, out, accumulate)
    return out


def matmul_nt_now(
    a: Operand, b: Operand, bias: Tensor | None, dtype: torch.dtype, accumulate: str
) -> Tensor:
    """The direct call, for real tensors."""
    out = _empty_product(a.data, b.data, dtype)
    backend_for(out).matmul_nt(a, b, bias, out, accumulate)
    return out


def matmul_nt_into(
    a: Operand, b: Operand, bias: Tensor | None, out: Tensor, accumulate: str
) -> None:
    """Write the product to `out`, of any strides, whose leading dimensions are the rows."""
    inputs = (a.data, a.scale, b.data, b.scale, bias)
    quantized = a.scale is not None or b.scale is not None
    if quantized and is_direct(out, *inputs) and out.is_contiguous() and not _overlaps(out, inputs):
        matrix = out.view(a.data.shape[0], b.data.shape[0])
        backend_for(out).matmul_nt(a, b, bias, matrix, accumulate)
        _mark_written(out)
    else:
        out.copy_(matmul_nt(a, b, bias, out.dtype, accumulate).view(out.shape))


def _unquantized_matmul_nt(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    same = a.dtype == b.dtype == dtype and (bias is None or bias.dtype == dtype)
    common = dtype if same else torch.float32
    with torch.no_grad(), torch.autocast(a.device.type, enabled=False):
        addend = None if bias is None else bias.to(common)
        return torch.nn.functional.linear(a.to(common), b.to(common), addend).to(dtype)


def sum_in_order(terms: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """A new tensor: the terms added in fp32 from first to last, and rounded once."""
    out = terms[0].new_empty(terms[0].shape, dtype=dtype)
    backend = backend_for(out) if is_direct(*terms) else reference
    backend.sum_in_order([term.contiguous() for term in terms], out)
    return out


def backend_for(tensor: Tensor, fallback: ModuleType = reference) -> ModuleType:
    """The kernels for this tensor's GPU, or `fallback`, which also takes empty tensors."""
    if tensor.is_cuda and tensor.numel() > 0:
        return kernels.backend(tensor.device) or fallback
    return fallback


def _empty_copies(x: Tensor, scaling: Scaling, rowwise: bool, columnwise: bool) -> Copies:
    rows, columns = x.shape
    return (
        empty_operand(rows, columns, scaling, x.device) if rowwise else None,
        empty_operand(columns, rows, scaling, x.device) if columnwise else None,
    )


def _empty_product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty((a.shape[0], b.shape[0]), dtype=dtype, device=a.device)


def _is_writable(copy: Operand) -> bool:
    """Kernels store whole aligned vectors, so they only get rows that end on such a boundary."""
    data = copy.data
    return (
        copy.scale is not None
        and is_direct(data, copy.scale)
        and data.is_contiguous()
        and data.shape[1] % 16 == data.stride(0) % 16 == data.data_ptr() % 16 == 0
    )


def _overlaps(out: Tensor, inputs: tuple[Tensor | None, ...]) -> bool:
    storage = out.untyped_storage().data_ptr()
    return any(x is not None and x.untyped_storage().data_ptr() == storage for x in inputs)


def _mark_written(*tensors: Tensor) -> None:
    """Tell autograd of a kernel's write, so that a backward that saved the old value raises."""
    torch.autograd.graph.increment_version([x for x in tensors if not x.is_inference()])


def _flatten(copies: Copies) -> list[Tensor]:
    return [x for copy in copies if copy is not None for x in (copy.data, scale_of(copy))]


def _unflatten(flat: list[Tensor], scaling: Scaling, rowwise: bool, columnwise: bool) -> Copies:
    return (
        Operand(flat[0], flat[1], scaling) if rowwise else None,
        Operand(flat[-2], flat[-1], scaling) if columnwise else None,
    )


def _quantize(
    x: Tensor, scaling: str, rowwise: bool, columnwise: bool, amax_limit: float | None
) -> list[Tensor]:
    return _flatten(quantize_now(x, SCALINGS[scaling], rowwise, columnwise, amax_limit))


def _fake_copies(like: Tensor, scaling: str, rowwise: bool, columnwise: bool) -> list[Tensor]:
    return _flatten(_empty_copies(like, SCALINGS[scaling], rowwise, columnwise))


def _quantize_static(x: Tensor, scale: Tensor) -> Tensor:
    data = empty_matrix(x.shape[0], x.shape[1], E4M3, x.device)
    backend_for(x).quantize_static(x, scale, data)
    return data


def _dequantize(data: Tensor, scale: Tensor, scaling: str, dtype: torch.dtype) -> Tensor:
    out = torch.empty(data.shape, dtype=dtype, device=data.device)
    backend_for(data).dequantize(Operand(data, scale, SCALINGS[scaling]), out)
    return out


def _matmul_nt(
    a: Tensor,
    a_scale: Tensor | None,
    a_scaling: str,
    b: Tensor,
    b_scale: Tensor | None,
    b_scaling: str,
    bias: Tensor | None,
    dtype: torch.dtype,
    accumulate: str,
) -> Tensor:
    left, right = Operand(a, a_scale, SCALINGS[a_scaling]), Operand(b, b_scale, SCALINGS[b_scaling])
    return matmul_nt_now(left, right, bias, dtype, accumulate)


_LIBRARY = torch.library.Library("lineal", "DEF")


def register(name: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _LIBRARY.define(name + torch.library.infer_schema(real, mutates_args=()))
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"lineal::{name}", fake, lib=_LIBRARY)


register(
    "quantize",
    _quantize,
    lambda x, scaling, rowwise, columnwise, _: _fake_copies(x, scaling, rowwise, columnwise),
)
register(
    "quantize_static",
    _quantize_static,
    lambda x, scale: empty_matrix(x.shape[0], x.shape[1], E4M3, x.device),
)
register(
    "dequantize",
    _dequantize,
    lambda data, scale, scaling, dtype: data.new_empty(data.shape, dtype=dtype),
)
register(
    "matmul_nt",
    _matmul_nt,
    lambda a, a_scale, a_scaling, b, b_scale, b_scaling, bias, dtype, accumulate: _empty_product(
        a, b, dtype
    ),
)
