"""What lies between the two stages of an MLP."""

from typing import NamedTuple

from torch import Tensor


class Activation(NamedTuple):
    name: str
    merged: bool = False
    """The one input is the gate and then `up`, side by side."""


class Gate(NamedTuple):
    """`activation(gate) * up`, or without an `up` the activation alone. Given that product's
    gradient `dh`, its results are the gradients of the one or two inputs."""

    first: Tensor
    second: Tensor | None
    dh: Tensor | None
    activation: str
    merged: bool = False

    @property
    def columns(self) -> int:
        """Those of the product."""
        return self.first.shape[1] // 2 if self.merged else self.first.shape[1]

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Those of the results."""
        rows, columns = self.first.shape
        if self.dh is None:
            return [(rows, self.columns)]
        return [(rows, columns)] * (1 if self.second is None else 2)

    def contiguous(self) -> "Gate":
        """A saved-tensor hook may hand back any layout."""
        second, dh = (None if x is None else x.contiguous() for x in (self.second, self.dh))
        return Gate(self.first.contiguous(), second, dh, self.activation, self.merged)
