"""A norm's result as the tensors that its backward keeps anyway."""

from typing import NamedTuple

from torch import Tensor


class Normed(NamedTuple):
    """The result has the dtype of `x`. See `norm_reference` for the statistics and the forms."""

    x: Tensor
    statistics: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    form: str
