"""One rank's weight in a layer's three matmuls, whether it is dense, quantized or sparse."""

from typing import NamedTuple

import torch
from torch import Tensor

from lineal import ops, sparse_ops
from lineal.core.formats import Scaling
from lineal.core.operand import Operand
from lineal.core.pattern import Pattern, SparseOperand

Factor = Operand | SparseOperand


class LocalWeight(NamedTuple):
    rowwise: Factor
    original: Tensor | None = None
    """The matrix, or the kept blocks, that get the gradient. None if frozen."""
    columnwise: Operand | None = None

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.rowwise, SparseOperand)

    @property
    def shape(self) -> tuple[int, int]:
        return shape_of(self.rowwise)

    def for_backward(self) -> "KeptWeight":
        """What backward needs besides `original`, which autograd saves."""
        rowwise = self.rowwise
        pattern = rowwise.pattern if isinstance(rowwise, SparseOperand) else None
        frozen = rowwise if self.original is None and isinstance(rowwise, Operand) else None
        return KeptWeight(rowwise.scaling, pattern, frozen, self.columnwise)


class KeptWeight(NamedTuple):
    scaling: Scaling
    pattern: Pattern | None
    frozen: Operand | None
    columnwise: Operand | None

    def transposed(self, original: Tensor | None) -> Factor:
        if self.columnwise is not None:
            return self.columnwise
        if self.frozen is not None:
            return ops.transpose(self.frozen)
        if original is None:
            raise RuntimeError("backward has neither the weight nor a quantized copy of it")
        if self.pattern is not None:
            return sparse_ops.quantize(original.mT, self.pattern.T, self.scaling)
        return ops.quantize_one(original, self.scaling, columnwise=True)

    def gradient(self, dy: Operand, x: Operand, dtype: torch.dtype, accumulate: str) -> Tensor:
        """From the columnwise copies of the output's gradient and of the input."""
        if dy.scale is None and x.scale is None:
            dtype = dy.data.dtype  # Autograd casts the result, as it does under autocast.
        if self.pattern is not None:
            return sparse_ops.sampled_matmul_nt(dy, x, self.pattern, dtype, accumulate)
        return ops.matmul_nt(dy, x, None, dtype, accumulate)


def shape_of(factor: Factor) -> tuple[int, int]:
    if isinstance(factor, SparseOperand):
        return factor.pattern.shape
    return factor.data.shape[0], factor.data.shape[1]


def multiply_into(a: Operand, b: Factor, bias: Tensor | None, out: Tensor, accumulate: str) -> None:
    if isinstance(b, SparseOperand):
        out.copy_(sparse_ops.matmul_nt(a, b, bias, out.dtype, accumulate))
    elif bias is None and a.data.dtype == b.data.dtype == out.dtype and ops.is_direct(out):
        torch.mm(a.data, b.data.T, out=out)
    else:
        ops.matmul_nt_into(a, b, bias, out, accumulate)
