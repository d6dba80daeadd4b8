"""One side of a matmul: a matrix, its scales, and how they lie in memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from lineal.core.formats import UNSCALED, Scaling
from lineal.core.pattern import Pattern

ROW_ALIGNMENT = 16
"""Bytes. The copy engine and vector loads need every row to start on such a boundary."""


class Operand(NamedTuple):
    """A matrix whose values are `data` times the `scale` of their block.

    Blocks run along the last dimension, which is the one that a matmul sums over.
    `scale` is None where the data is not quantized. With a rotation those are the rotated values.
    Rotated or packed, a row takes `scaling.width` bytes: its holder knows how wide it was.
    """

    data: Tensor
    scale: Tensor | None
    scaling: Scaling
    pattern: Pattern | None = None
    """With one, `data` is the kept blocks [kept, *pattern.block], quantized as their dense matrix
    would be. fp32 scales keep that matrix's shape, and MXFP8's are [kept, rows, columns / 32]."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.shape if self.pattern else (self.data.shape[0], self.data.shape[1])


Copies = tuple[Operand | None, Operand | None]
"""The rowwise and the columnwise copy of a matrix."""


class Matmul(NamedTuple):
    """`out = a @ b.T + bias`."""

    a: Operand
    b: Operand
    bias: Tensor | None
    out: Tensor


def plain(matrix: Tensor, pattern: Pattern | None = None) -> Operand:
    return Operand(matrix, None, UNSCALED, pattern)


def padded_length(columns: int, itemsize: int = 1) -> int:
    step = ROW_ALIGNMENT // itemsize
    return (columns + step - 1) // step * step


def empty_matrix(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised matrix with aligned rows. Kernels may write the padding after each row."""
    pitch = padded_length(columns, dtype.itemsize)
    matrix = torch.empty((rows, pitch), dtype=dtype, device=device)
    # A symbolic length always takes the slice, so that tracing adds no guard on it.
    return matrix if type(columns) is int and pitch == columns else matrix[:, :columns]


def empty_operand(
    rows: int, columns: int, scaling: Scaling, device: torch.device, pattern: Pattern | None = None
) -> Operand:
    """An uninitialised quantized operand, in the layout that the kernels read fastest."""
    shape: tuple[int, ...] = scaling.scale_shape(rows, columns)
    if pattern is None:
        data = empty_matrix(rows, scaling.width(columns), scaling.dtype, device)
    else:
        data = torch.empty((pattern.kept, *pattern.block), dtype=scaling.dtype, device=device)
        if scaling.power_of_two:
            shape = (pattern.kept, pattern.block[0], pattern.block[1] // scaling.columns)
    if scaling.name == "1x128" and pattern is None:
        # Each step of the matmul reads one scale of every row, so those lie side by side.
        scale = torch.empty(shape[::-1], dtype=torch.float32, device=device).T
    else:
        scale = torch.empty(shape, dtype=scaling.scale_dtype, device=device)
    return Operand(data, scale, scaling, pattern)


def present(copy: Operand | None) -> Operand:
    """A copy that is known to have been asked for."""
    if copy is None:
        raise RuntimeError("quantize returned no copy where one was asked for")
    return copy


def scale_of(operand: Operand) -> Tensor:
    """The scale of an operand that is known to be quantized."""
    if operand.scale is None:
        raise ValueError(f"an operand with {operand.scaling.name!r} scaling lacks its scale")
    return operand.scale


def copy_operand(destination: Operand, source: Operand) -> None:
    destination.data.copy_(source.data)
    if destination.scale is not None:
        destination.scale.copy_(scale_of(source))


def has_aligned_rows(matrix: Tensor) -> bool:
    row_stride, column_stride = matrix.stride()
    return (
        column_stride == 1
        and row_stride >= matrix.shape[1]
        and row_stride * matrix.itemsize % ROW_ALIGNMENT == 0
        and matrix.data_ptr() % ROW_ALIGNMENT == 0
    )


def with_aligned_rows(matrix: Tensor) -> Tensor:
    if has_aligned_rows(matrix):
        return matrix
    rows, columns = matrix.shape
    return empty_matrix(rows, columns, matrix.dtype, matrix.device).copy_(matrix)
