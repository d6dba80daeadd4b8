"""The rotary embedding and its gradients. `core/rotary_reference` gives the shapes and fields."""

import torch
from torch import Tensor

from lineal.core import rotary_reference
from lineal.core.rotary_reference import Rotation
from lineal.ops.dispatch import backend_for, operator

WIDEST_HEAD = 512
"""The kernels give a head to at most one warp, and 16 elements to a thread."""


@operator()
def rotate(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    dtype: torch.dtype,
    by_token: bool,
    width: int,
    adjacent: bool,
    widens: bool,
    form: str,
    eps: float,
) -> list[Tensor]:
    """The queries and the keys in `dtype`. `by_token` keeps the heads of a token together."""
    outs = [_empty(x, dtype, by_token) for x in (q, k)]
    rotation = Rotation(width, adjacent, widens, form, eps)
    weights = _dense(q_weight, k_weight)
    backend_for(q, plain=rotary_reference).rotate(
        _dense(q, k), weights, *_tables(cos, sin), rotation, outs
    )
    return outs


@operator()
def rotate_back(
    dq: Tensor,
    dk: Tensor,
    q: Tensor | None,
    k: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    dtype: torch.dtype,
    trains: bool,
    width: int,
    adjacent: bool,
    widens: bool,
    form: str,
    eps: float,
) -> list[Tensor]:
    """The gradients of `q` and `k`, which have `dtype`, laid out as a projection's result is.
    Then, if it `trains` them, those of the norms' weights."""
    weights = _dense(q_weight, k_weight)
    dxs = [_empty(dy, dtype, True) for dy in (dq, dk)]
    dweights = [x.new_empty(x.shape) for x in weights if trains and x is not None]
    rotation = Rotation(width, adjacent, widens, form, eps)
    inputs = _dense(dq, dk), _dense(q, k), weights, *_tables(cos, sin)
    backend_for(dq, plain=rotary_reference).rotate_back(*inputs, rotation, dxs, dweights)
    return [*dxs, *dweights]


def _empty(like: Tensor, dtype: torch.dtype, by_token: bool) -> Tensor:
    _, heads, tokens, size = like.shape
    inner = (size, heads * size) if by_token else (tokens * size, size)
    strides = (heads * tokens * size, *inner, 1)
    return torch.empty_strided(like.shape, strides, dtype=dtype, device=like.device)


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    """With the elements of a head side by side. The kernels take any other strides."""
    return [x if x is None or x.stride(-1) == 1 else x.contiguous() for x in tensors]


def _tables(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The kernels find both by one set of strides."""
    if cos.stride() == sin.stride() and cos.stride(-1) == 1:
        return cos, sin
    return cos.contiguous(), sin.contiguous()
