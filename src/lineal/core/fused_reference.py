"""The fused numerics: what eager PyTorch gives step by step, followed by the usual quantization."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lineal.core import reference
from lineal.core.operand import Copies, Operand

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
NORM_FORMS = ("round-first", "round-last", "one-plus")
"""Llama rounds the normalised value before it multiplies by the weight. torch.nn.RMSNorm rounds
once, at the end, and so does Gemma, which multiplies by `1 + weight`."""


@torch.no_grad()
def quantize_gated(gate: Tensor, up: Tensor, activation: str, copies: Copies) -> None:
    """Fill the rowwise and the columnwise copy of `activation(gate) * up`."""
    reference.quantize(activate(gate, activation) * up, *copies, None)


@torch.no_grad()
def quantize_gated_gradients(
    dh: Tensor, gate: Tensor, up: Tensor, activation: str, gate_copies: Copies, up_copies: Copies
) -> None:
    """Fill the copies of the gradients of `gate` and `up`, given that of their gated product."""
    d_gate, d_up = gated_gradients(dh, gate, up, activation)
    reference.quantize(d_gate, *gate_copies, None)
    reference.quantize(d_up, *up_copies, None)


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
    reference.quantize(out, rowwise, None, None)


def activate(gate: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return F.silu(gate)
    return F.gelu(gate, approximate=_approximation(activation))


def gated_gradients(dh: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The gradients of `gate` and `up`, by the operations that autograd would run."""
    if activation == "silu":
        d_gate = torch.ops.aten.silu_backward(dh * up, gate)
    else:
        d_gate = torch.ops.aten.gelu_backward(dh * up, gate, approximate=_approximation(activation))
    return d_gate, dh * activate(gate, activation)


def _approximation(activation: str) -> str:
    return "tanh" if activation == "gelu_tanh" else "none"
