"""What a stage multiplies: activations or gradients, which need not have been written yet."""

import torch
from torch import Tensor

from lineal import ops
from lineal.core.formats import SCALINGS, UNSCALED, WHOLE, Scaling
from lineal.core.gate import Gate
from lineal.core.normed import Normed
from lineal.core.operand import Copies, Operand, present
from lineal.nn.weight import InputRule


class Source:
    """Matrices of one shape. `known` are the only one's copies, if another reader made them."""

    def __init__(
        self, matrices: list[Tensor], known: Copies | None = None, is_kept: bool = False
    ) -> None:
        self._matrices, self.known, self._is_kept = matrices, known, is_kept

    @property
    def is_written(self) -> bool:
        return len(self._matrices) > 0

    def returns(self, scaling: Scaling) -> bool:
        """Whether backward will make the columnwise copy, from what is kept anyway. With a scale
        for each block, the gate's kernel has no registers for that."""
        return self._is_kept and scaling.columns == WHOLE

    def values(self) -> list[Tensor]:
        return self._matrices

    def copies(
        self, scaling: Scaling, rowwise: bool, columnwise: bool, dtype: torch.dtype, flat: bool
    ) -> list[Copies]:
        """Autocast's `dtype` applies to what stays unquantized; a quantizer reads any directly."""
        if self.known is not None:
            return [self.known]
        return [
            ops.quantize(
                x.to(dtype) if scaling == UNSCALED else x,
                scaling,
                rowwise=rowwise,
                columnwise=columnwise,
                flat=flat,
            )
            for x in self.values()
        ]

    def sum(self, index: int, dtype: torch.dtype) -> Tensor:
        """Of one matrix's rows, at least as precise as `dtype`."""
        matrix = self.values()[index]
        return matrix.sum(0, dtype=torch.promote_types(matrix.dtype, dtype))

    def calibrated(self, rule: InputRule, input_scale: Tensor | None) -> Operand:
        (x,) = self.values()
        if input_scale is not None:
            return ops.quantize_static(x, input_scale)
        return present(ops.quantize(x, SCALINGS[rule.scaling], amax_limit=rule.amax_limit)[0])


class Recalled(Source):
    """A norm's result, of which backward needs only the columnwise copy."""

    def __init__(self, normed: Normed) -> None:
        super().__init__([])
        self._normed = normed

    def copies(
        self, scaling: Scaling, rowwise: bool, columnwise: bool, dtype: torch.dtype, flat: bool
    ) -> list[Copies]:
        return [(None, ops.normed_columns(self._normed, scaling))]


class Gated(Source):
    """A gate's results. The quantizer computes them, so they are written only if something asks
    for their values.

    Gradients can bring the `product` its columnwise copy, and find their own `sums` in that dtype.
    """

    def __init__(
        self,
        gate: Gate,
        is_kept: bool = False,
        product: Source | None = None,
        sums: torch.dtype | None = None,
    ) -> None:
        super().__init__([], None, is_kept)
        self._gate, self._product, self._sums_dtype = gate, product, sums
        self._sums: list[Tensor] = []

    def values(self) -> list[Tensor]:
        if not self.is_written:
            self._matrices = ops.write_gated(self._release())
        return self._matrices

    def copies(
        self, scaling: Scaling, rowwise: bool, columnwise: bool, dtype: torch.dtype, flat: bool
    ) -> list[Copies]:
        """Unless the values were asked for first, this is the source's last use."""
        if self.known or self.is_written or scaling == UNSCALED or not (rowwise or columnwise):
            return super().copies(scaling, rowwise, columnwise, dtype, flat)
        product = self._product if columnwise else None
        copies, turned, self._sums = ops.quantize_gated(
            *(self._release(), scaling, rowwise, columnwise, flat),
            *(product is not None, self._sums_dtype),
        )
        if product is not None:
            product.known = None, turned
        return copies

    def sum(self, index: int, dtype: torch.dtype) -> Tensor:
        return self._sums[index] if self._sums else super().sum(index, dtype)

    def _release(self) -> Gate:
        """It holds a step's widest tensors."""
        gate = self._gate
        del self._gate
        return gate
