"""The norms in plain PyTorch: the path for the CPU, and the specification of their kernels.

A row's statistics are the inverse of its root mean square and, for LayerNorm, its mean.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lineal.core.normed import Normed
from lineal.core.operand import Operand
from lineal.core.reference import quantize

RMS_FORMS = ("round-first", "round-last", "one-plus")
"""Llama rounds the normalised value before it multiplies by the weight. torch.nn.RMSNorm rounds
once, at the end, and so does Gemma, which multiplies by `1 + weight`."""
CENTRED = "centred"
"""LayerNorm's form, the only one with a bias."""


@torch.no_grad()
def quantize_normed(
    x: Tensor,
    addend: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    form: str,
    out: Tensor,
    statistics: Tensor,
    stream: Tensor | None,
    rowwise: Operand | None,
) -> None:
    """Write the norm of each row to `out`, and quantize that into `rowwise`. With an `addend`,
    the rows are those of `x + addend`, which goes to `stream`."""
    if addend is not None and stream is not None:
        x = stream.copy_(x + addend)
    statistics.copy_(statistics_of(x, eps, form))
    if form == CENTRED:
        gain, shift = (None if each is None else each.to(out.dtype) for each in (weight, bias))
        out.copy_(F.layer_norm(x.to(out.dtype), x.shape[-1:], gain, shift, eps))
    else:
        out.copy_(rms_normed(x, statistics, weight, form))
    quantize(out, rowwise, None, None)


def quantize_normed_columns(normed: Normed, columnwise: Operand) -> None:
    x, statistics, weight, bias, eps, form = normed
    out = torch.empty_like(x)
    quantize_normed(x, None, weight, bias, eps, form, out, torch.empty_like(statistics), None, None)
    quantize(out, None, columnwise, None)


@torch.no_grad()
def write_norm_gradients(
    x: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    dy: Tensor,
    dstream: Tensor | None,
    form: str,
    outs: list[Tensor | None],
) -> None:
    """Fill those of `gradients` that have a tensor in `outs`."""
    for out, result in zip(outs, gradients(x, statistics, weight, dy, dstream, form), strict=True):
        if out is not None:
            out.copy_(result)


def statistics_of(x: Tensor, eps: float, form: str) -> Tensor:
    wide, means = x.float(), []
    if form == CENTRED:
        means = [wide.mean(-1, keepdim=True)]
        wide = wide - means[0]
    return torch.cat([torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps), *means], -1)


def rms_normed(x: Tensor, statistics: Tensor, weight: Tensor | None, form: str) -> Tensor:
    """In fp32, before its last rounding."""
    normalised = _normalised(x, statistics, form)
    if form == "round-first":
        normalised = normalised.to(x.dtype).float()
    return normalised * _gain(weight, form)


def gradients(
    x: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    dy: Tensor,
    dstream: Tensor | None,
    form: str,
) -> list[Tensor]:
    """Those of the norm's input `x`, of the weight and of the bias. `dstream` is the gradient
    that `x` gets from its other reader, and is added as autograd would add it."""
    normalised, outer = _normalised(x, statistics, form), dy.float()
    scaled = outer * _gain(weight, form)
    dx = scaled - normalised * (scaled * normalised).mean(-1, keepdim=True)
    if form == CENTRED:
        dx = dx - scaled.mean(-1, keepdim=True)
    dx = (dx * statistics[..., :1]).to(x.dtype)
    sums = [terms.reshape(-1, x.shape[-1]).sum(0) for terms in (outer * normalised, outer)]
    return [dx if dstream is None else dx + dstream, *sums]


def _normalised(x: Tensor, statistics: Tensor, form: str) -> Tensor:
    wide = x.float() - statistics[..., 1:] if form == CENTRED else x.float()
    return wide * statistics[..., :1]


def _gain(weight: Tensor | None, form: str) -> Tensor | float:
    if weight is None:
        return 1.0
    return 1 + weight.float() if form == "one-plus" else weight.float()
