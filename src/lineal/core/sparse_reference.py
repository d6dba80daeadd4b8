"""The block-sparse numerics: those of the dense matrix whose absent blocks are zero."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lineal.core import reference
from lineal.core.formats import E4M3, E8M0
from lineal.core.operand import Operand, empty_operand, scale_of
from lineal.core.pattern import Pattern, SparseOperand


@torch.no_grad()
def quantize_sparse(values: Tensor, out: SparseOperand) -> None:
    """Fill `out` from the kept blocks `values`."""
    dense = empty_operand(*out.pattern.shape, out.scaling, values.device)
    reference.quantize(to_matrix(values, out.pattern), dense, None, None)
    kept = sparse_operand(dense, out.pattern)
    out.data.copy_(kept.data)
    if out.scale is not None and kept.scale is not None:
        out.scale.copy_(kept.scale)


@torch.no_grad()
def dequantize_sparse(operand: SparseOperand, out: Tensor) -> None:
    matrix = out.new_empty(operand.pattern.shape)
    reference.dequantize(dense_operand(operand), matrix)
    out.copy_(to_blocks(matrix, operand.pattern))


@torch.no_grad()
def sparse_matmul_nt(
    a: Operand, b: SparseOperand, bias: Tensor | None, out: Tensor, accumulate: str
) -> None:
    """`out = a @ b.T + bias`."""
    reference.matmul_nt(a, dense_operand(b), bias, out, accumulate)


@torch.no_grad()
def sampled_matmul_nt(
    a: Operand, b: Operand, pattern: Pattern, out: Tensor, accumulate: str
) -> None:
    """`out` = the kept blocks of `a @ b.T`."""
    if pattern.kept > 0:
        matrix = out.new_empty(pattern.shape)
        reference.matmul_nt(a, b, None, matrix, accumulate)
        out.copy_(to_blocks(matrix, pattern))


def to_matrix(values: Tensor, pattern: Pattern) -> Tensor:
    """The dense matrix of the kept blocks `values`. Gradients flow through this."""
    (down, across), (height, width) = pattern.grid, pattern.block
    arrays = pattern.arrays()
    blocks = values.new_zeros(down, height, across, width)
    blocks[arrays.rows, :, arrays.columns] = values
    return blocks.view(down * height, across * width)[: pattern.shape[0], : pattern.shape[1]]


def to_blocks(matrix: Tensor, pattern: Pattern) -> Tensor:
    """The kept blocks of a dense matrix, in a new tensor. Gradients flow through this."""
    arrays = pattern.arrays()
    return block_grid(matrix, pattern.block)[arrays.rows, arrays.columns].contiguous()


def block_grid(matrix: Tensor, block: tuple[int, int]) -> Tensor:
    """Pad with zeros and split: [blocks down, blocks across, *block]."""
    (rows, columns), (height, width) = matrix.shape, block
    down, across = -(-rows // height), -(-columns // width)
    if (down * height, across * width) != (rows, columns):
        matrix = F.pad(matrix, (0, across * width - columns, 0, down * height - rows))
    return matrix.reshape(down, height, across, width).transpose(1, 2)


def dense_operand(operand: SparseOperand) -> Operand:
    """The same values and scales as a dense operand."""
    data, scale, scaling, pattern = operand
    if scale is None:
        return Operand(to_matrix(data, pattern), None, scaling)
    if scaling.power_of_two:
        scale = to_matrix(scale.view(torch.uint8), _scale_pattern(pattern, scaling.columns))
        scale = scale.view(E8M0)
    return Operand(to_matrix(data.view(torch.uint8), pattern).view(E4M3), scale, scaling)


def sparse_operand(operand: Operand, pattern: Pattern) -> SparseOperand:
    """The kept blocks of a quantized dense operand."""
    scale, scaling = scale_of(operand), operand.scaling
    if scaling.power_of_two:
        scale = to_blocks(scale.view(torch.uint8), _scale_pattern(pattern, scaling.columns))
        scale = scale.view(E8M0)
    data = to_blocks(operand.data.view(torch.uint8), pattern).view(E4M3)
    return SparseOperand(data, scale, scaling, pattern)


def _scale_pattern(pattern: Pattern, span: int) -> Pattern:
    """The same pattern over the matrix that has one scale for `span` columns."""
    (rows, columns), (height, width) = pattern.shape, pattern.block
    return pattern._replace(shape=(rows, -(-columns // span)), block=(height, width // span))
