"""The rotary embedding of queries and keys, after their norms if they have any.

Queries and keys are [batch, heads, tokens, head size]. `cos` and `sin` are [batch or 1, tokens, n],
with a column for each element that turns, or one for each pair. Tuples hold the queries' tensor
and then the keys'.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lineal.core import norm_reference


class Rotation(NamedTuple):
    width: int
    """How many elements of a head turn. The rest pass as they are."""
    adjacent: bool = False
    """A pair is two neighbours. Otherwise it has an element from each half of the width."""
    widens: bool = False
    """The products are fp32 even where both factors have one 16-bit dtype."""
    form: str = "none"
    """That of the norms, which are RMSNorms."""
    eps: float = 0.0

    def normed_dtype(self, x: torch.dtype, weight: torch.dtype | None) -> torch.dtype:
        return torch.float32 if self.form == "round-first" and weight != x else x

    def product_dtype(self, normed: torch.dtype, table: torch.dtype) -> torch.dtype:
        return torch.float32 if self.widens or table != normed else normed


def dtype_of(weight: Tensor | None) -> torch.dtype | None:
    return None if weight is None else weight.dtype


def rotate(
    xs: Sequence[Tensor],
    weights: Sequence[Tensor | None],
    cos: Tensor,
    sin: Tensor,
    rotation: Rotation,
    outs: Sequence[Tensor],
) -> None:
    """Each product and their sum are rounded, as they are by one operator after another."""
    for x, weight, out in zip(xs, weights, outs, strict=True):
        dtype = rotation.normed_dtype(x.dtype, dtype_of(weight))
        if weight is not None:
            statistics = norm_reference.statistics_of(x, rotation.eps, rotation.form)
            x = norm_reference.rms_normed(x, statistics, weight, rotation.form).to(dtype)
        x = x.to(rotation.product_dtype(dtype, cos.dtype))
        out.copy_(_turned(x, cos, sin, rotation, is_back=False))


def rotate_back(
    dys: Sequence[Tensor],
    xs: Sequence[Tensor | None],
    weights: Sequence[Tensor | None],
    cos: Tensor,
    sin: Tensor,
    rotation: Rotation,
    dxs: Sequence[Tensor],
    dweights: Sequence[Tensor],
) -> None:
    """The gradients of `rotate`, which need `xs` only with norms. `dweights` may be empty."""
    for side, dx in enumerate(dxs):
        made = gradients(dys[side], xs[side], weights[side], cos, sin, rotation, dx.dtype)
        for out, values in zip((dx, *dweights[side : side + 1]), made, strict=False):
            out.copy_(values)


def gradients(
    dy: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    rotation: Rotation,
    dtype: torch.dtype,
) -> list[Tensor]:
    """That of `x`, which has `dtype`, and with a norm that of its weight. Both have gradients."""
    normed = rotation.normed_dtype(dtype, dtype_of(weight))
    dy = dy.to(rotation.product_dtype(normed, cos.dtype))
    outer = _turned(dy, cos, sin, rotation, is_back=True).to(normed)
    if x is None or weight is None:
        return [outer]
    statistics = norm_reference.statistics_of(x, rotation.eps, rotation.form)
    dx, dweight, _ = norm_reference.gradients(x, statistics, weight, outer, None, rotation.form)
    return [dx, dweight.to(weight.dtype)]


def _turned(x: Tensor, cos: Tensor, sin: Tensor, rotation: Rotation, is_back: bool) -> Tensor:
    def pair(values: Tensor) -> tuple[Tensor, ...]:
        if values.shape[-1] < rotation.width:
            return values, values
        if rotation.adjacent:
            return values.unflatten(-1, (-1, 2)).unbind(-1)
        return values.chunk(2, -1)

    a, b = pair(x[..., : rotation.width])
    (cos_a, cos_b), (sin_a, sin_b) = pair(cos[:, None]), pair(sin[:, None])
    if is_back:
        sin_a, sin_b = -sin_b, -sin_a
    with torch.autocast(x.device.type, enabled=False):
        turned = a * cos_a - b * sin_a, b * cos_b + a * sin_b
        whole = torch.stack(turned, -1 if rotation.adjacent else -2).flatten(-2)
        return torch.cat((whole, x[..., rotation.width :]), -1)
