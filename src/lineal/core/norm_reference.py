"""The norms in plain PyTorch: the path for the CPU, and the specification of their kernels."""

import torch
from torch import Tensor

from lineal.core.operand import Operand
from lineal.core.reference import quantize

NORM_FORMS = ("round-first", "round-last", "one-plus")
"""Llama rounds the normalised value before it multiplies by the weight. torch.nn.RMSNorm rounds
once, at the end, and so does Gemma, which multiplies by `1 + weight`."""


@torch.no_grad()
def quantize_normed(
    x: Tensor,
    weight: Tensor,
    eps: float,
    form: str,
    out: Tensor,
    inverse_rms: Tensor,
    rowwise: Operand | None,
) -> None:
    """Write the RMSNorm of each row to `out`, and quantize that into `rowwise`."""
    wide = x.float()
    inverse_rms.copy_(torch.rsqrt(wide.pow(2).mean(-1) + eps))
    normalised = wide * inverse_rms[:, None]
    if form == "round-first":
        normalised = normalised.to(x.dtype).float()
    out.copy_(normalised * (1 + weight.float() if form == "one-plus" else weight.float()))
    quantize(out, rowwise, None, None)
