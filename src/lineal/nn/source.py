"""What a stage multiplies: activations or gradients, which need not have been written yet."""

import torch
from torch import Tensor

from lineal import ops
from lineal.core.formats import SCALINGS, UNSCALED, Scaling
from lineal.core.operand import Copies, Operand, present
from lineal.nn.weight import InputRule


class Source:
    """Matrices of one shape. `known` are the only one's copies, if another reader made them."""

    def __init__(self, matrices: list[Tensor], known: Copies | None = None) -> None:
        self._matrices, self.known = matrices, known

    @property
    def is_written(self) -> bool:
        return len(self._matrices) > 0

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

    def calibrated(self, rule: InputRule, input_scale: Tensor | None) -> Operand:
        (x,) = self.values()
        if input_scale is not None:
            return ops.quantize_static(x, input_scale)
        return present(ops.quantize(x, SCALINGS[rule.scaling], amax_limit=rule.amax_limit)[0])


class Gated(Source):
    """`activation(gate) * up`; or, given that product's gradient `dh`, those of `gate` and `up`.

    The quantizer computes them, so they are written only if something asks for their values.
    """

    def __init__(self, gate: Tensor, up: Tensor, dh: Tensor | None, activation: str) -> None:
        super().__init__([])
        self._gate, self._up, self._dh, self._activation = gate, up, dh, activation

    def values(self) -> list[Tensor]:
        if not self.is_written:
            self._matrices = ops.write_gated(self._gate, self._up, self._dh, self._activation)
            self._release()
        return self._matrices

    def copies(
        self, scaling: Scaling, rowwise: bool, columnwise: bool, dtype: torch.dtype, flat: bool
    ) -> list[Copies]:
        """Unless the values were asked for first, this is the source's last use."""
        if self.is_written or scaling == UNSCALED or not (rowwise or columnwise):
            return super().copies(scaling, rowwise, columnwise, dtype, flat)
        inputs = self._gate, self._up, self._dh, self._activation
        self._release()
        return ops.quantize_gated(*inputs, scaling, rowwise, columnwise, flat)

    def _release(self) -> None:
        """These are a step's widest tensors."""
        del self._gate, self._up, self._dh
