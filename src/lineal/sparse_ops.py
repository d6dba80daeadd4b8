"""Dispatch for block-sparse operands, as `ops` does it for dense ones."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lineal import ops
from lineal.core import sparse_reference
from lineal.core.formats import SCALINGS, UNSCALED, Scaling
from lineal.core.operand import Operand
from lineal.core.pattern import Pattern, SparseOperand, empty_sparse_operand


def quantize(values: Tensor, pattern: Pattern, scaling: Scaling) -> SparseOperand:
    """Quantize the kept blocks `values`. Their columnwise copy is that of `values.mT` and
    `pattern.T`."""
    if scaling == UNSCALED:
        return SparseOperand(values, None, scaling, pattern)
    if ops.is_direct(values):
        return _quantize_now(values, pattern, scaling)
    data, scale = torch.ops.lineal.quantize_sparse(values.detach(), scaling.name, *flatten(pattern))
    return SparseOperand(data, scale, scaling, pattern)


def quantize_copy(
    values: Tensor, pattern: Pattern, scaling: Scaling, *, columnwise: bool = False
) -> Operand:
    """The rowwise or the columnwise copy, apart from its pattern."""
    copy = quantize(*((values.mT, pattern.T) if columnwise else (values, pattern)), scaling)
    return Operand(copy.data, copy.scale, scaling)


def dequantize(operand: SparseOperand, dtype: torch.dtype) -> Tensor:
    """The values of the kept blocks."""
    data, scale, scaling, pattern = operand
    if scale is None:
        return data.to(dtype)
    call = _dequantize if ops.is_direct(data, scale) else torch.ops.lineal.dequantize_sparse
    return call(data, scale, scaling.name, dtype, *flatten(pattern))


def matmul_nt(
    a: Operand, b: SparseOperand, bias: Tensor | None, dtype: torch.dtype, accumulate: str
) -> Tensor:
    """`a @ b.T + bias` in a new contiguous matrix, with no gradient."""
    if a.scale is None and b.scale is None and a.data.dtype != b.data.dtype:
        b = b._replace(data=b.data.to(a.data.dtype))
    if ops.is_direct(a.data, b.data, bias):
        return _matmul_nt_now(a, b, bias, dtype, accumulate)
    return torch.ops.lineal.sparse_matmul_nt(
        *(a.data.detach(), a.scale, a.scaling.name),
        *(b.data.detach(), b.scale, b.scaling.name),
        *(None if bias is None else bias.detach(), dtype, accumulate),
        *flatten(b.pattern),
    )


def sampled_matmul_nt(
    a: Operand, b: Operand, pattern: Pattern, dtype: torch.dtype, accumulate: str
) -> Tensor:
    """The kept blocks of `a @ b.T`, with no gradient."""
    if ops.is_direct(a.data, b.data):
        return sampled_matmul_nt_now(a, b, pattern, dtype, accumulate)
    return torch.ops.lineal.sampled_matmul_nt(
        *(a.data.detach(), a.scale, a.scaling.name),
        *(b.data.detach(), b.scale, b.scaling.name),
        *(dtype, accumulate, *flatten(pattern)),
    )


def sampled_matmul_nt_now(
    a: Operand, b: Operand, pattern: Pattern, dtype: torch.dtype, accumulate: str
) -> Tensor:
    """The direct call, for real tensors."""
    out = _empty_blocks(pattern, dtype)
    _backend(out, a.data).sampled_matmul_nt(a, b, pattern, out, accumulate)
    return out


def _quantize_now(values: Tensor, pattern: Pattern, scaling: Scaling) -> SparseOperand:
    out = empty_sparse_operand(pattern, scaling)
    _backend(values, values).quantize_sparse(values, out)
    return out


def _matmul_nt_now(
    a: Operand, b: SparseOperand, bias: Tensor | None, dtype: torch.dtype, accumulate: str
) -> Tensor:
    out = a.data.new_empty((a.data.shape[0], b.pattern.shape[0]), dtype=dtype)
    _backend(out, b.data).sparse_matmul_nt(a, b, bias, out, accumulate)
    return out


def _backend(out: Tensor, operand: Tensor) -> ModuleType:
    """An empty operand can have a product that is not empty, which the reference fills."""
    return ops.backend_for(out, sparse_reference) if operand.numel() > 0 else sparse_reference


def _empty_blocks(pattern: Pattern, dtype: torch.dtype) -> Tensor:
    return pattern.index.new_empty((pattern.kept, *pattern.block), dtype=dtype)


def flatten(pattern: Pattern) -> tuple[Tensor, list[int]]:
    """A pattern as the last two arguments of an operator."""
    return pattern.index, [*pattern.shape, *pattern.block, int(pattern.transposed)]


def unflatten(index: Tensor, geometry: list[int]) -> Pattern:
    rows, columns, height, width, transposed = geometry
    return Pattern(index, (rows, columns), (height, width), bool(transposed))


def _tensors(operand: SparseOperand) -> list[Tensor]:
    return [x for x in (operand.data, operand.scale) if x is not None]


def _quantize(values: Tensor, scaling: str, index: Tensor, geometry: list[int]) -> list[Tensor]:
    return _tensors(_quantize_now(values, unflatten(index, geometry), SCALINGS[scaling]))


def _dequantize(
    data: Tensor,
    scale: Tensor,
    scaling: str,
    dtype: torch.dtype,
    index: Tensor,
    geometry: list[int],
) -> Tensor:
    out = data.new_empty(data.shape, dtype=dtype)
    operand = SparseOperand(data, scale, SCALINGS[scaling], unflatten(index, geometry))
    _backend(out, data).dequantize_sparse(operand, out)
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
    index: Tensor,
    geometry: list[int],
) -> Tensor:
    right = SparseOperand(b, b_scale, SCALINGS[b_scaling], unflatten(index, geometry))
    return _matmul_nt_now(Operand(a, a_scale, SCALINGS[a_scaling]), right, bias, dtype, accumulate)


def _fake_matmul_nt(a: Tensor, *rest: Any) -> Tensor:
    *_, dtype, _accumulate, _index, geometry = rest
    return a.new_empty((a.shape[0], geometry[0]), dtype=dtype)


def _sampled_matmul_nt(
    a: Tensor,
    a_scale: Tensor | None,
    a_scaling: str,
    b: Tensor,
    b_scale: Tensor | None,
    b_scaling: str,
    dtype: torch.dtype,
    accumulate: str,
    index: Tensor,
    geometry: list[int],
) -> Tensor:
    left, right = Operand(a, a_scale, SCALINGS[a_scaling]), Operand(b, b_scale, SCALINGS[b_scaling])
    return sampled_matmul_nt_now(left, right, unflatten(index, geometry), dtype, accumulate)


def fake_sampled_matmul(*arguments: Any) -> Tensor:
    *_, dtype, _accumulate, index, geometry = arguments
    return _empty_blocks(unflatten(index, geometry), dtype)


ops.register(
    "quantize_sparse",
    _quantize,
    lambda values, scaling, index, geometry: _tensors(
        empty_sparse_operand(unflatten(index, geometry), SCALINGS[scaling])
    ),
)
ops.register(
    "dequantize_sparse",
    _dequantize,
    lambda data, scale, scaling, dtype, index, geometry: data.new_empty(data.shape, dtype=dtype),
)
ops.register("sparse_matmul_nt", _matmul_nt, _fake_matmul_nt)
ops.register("sampled_matmul_nt", _sampled_matmul_nt, fake_sampled_matmul)
