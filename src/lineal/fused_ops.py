"""Dispatch for the quantizers that compute their own input, as `ops` does it for the plain one."""

import torch
from torch import Tensor

from lineal import ops
from lineal.core import fused_reference
from lineal.core.formats import SCALINGS, Scaling
from lineal.core.operand import Copies, Operand

WIDEST_NORM = 16384
"""The norm's kernel holds a whole row in registers."""


def quantize_gated(
    gate: Tensor, up: Tensor, activation: str, scaling: Scaling, columnwise: bool
) -> Copies:
    """The rowwise copy of `activation(gate) * up`, and the columnwise one if it is asked for."""
    if ops.is_direct(gate, up):
        return quantize_gated_now(gate, up, activation, scaling, columnwise)
    flat = torch.ops.lineal.quantize_gated(gate, up, activation, scaling.name, columnwise)
    return ops._unflatten(flat, scaling, True, columnwise)


def quantize_gated_now(
    gate: Tensor, up: Tensor, activation: str, scaling: Scaling, columnwise: bool
) -> Copies:
    copies = ops._empty_copies(gate, scaling, True, columnwise)
    ops.backend_for(gate, fused_reference).quantize_gated(
        gate.contiguous(), up.contiguous(), activation, copies
    )
    return copies


def quantize_gated_gradients(
    dh: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: str,
    scaling: Scaling,
    rowwise: bool,
    columnwise: bool,
) -> tuple[Copies, Copies]:
    """The copies of the gradients of `gate` and of `up`, given that of their gated product."""
    if ops.is_direct(dh, gate, up):
        return quantize_gated_gradients_now(dh, gate, up, activation, scaling, rowwise, columnwise)
    flat = torch.ops.lineal.quantize_gated_gradients(
        dh, gate, up, activation, scaling.name, rowwise, columnwise
    )
    half = len(flat) // 2
    return (
        ops._unflatten(flat[:half], scaling, rowwise, columnwise),
        ops._unflatten(flat[half:], scaling, rowwise, columnwise),
    )


def quantize_gated_gradients_now(
    dh: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: str,
    scaling: Scaling,
    rowwise: bool,
    columnwise: bool,
) -> tuple[Copies, Copies]:
    of_gate = ops._empty_copies(gate, scaling, rowwise, columnwise)
    of_up = ops._empty_copies(gate, scaling, rowwise, columnwise)
    # A saved-tensor hook may hand back any layout.
    ops.backend_for(gate, fused_reference).quantize_gated_gradients(
        dh.contiguous(), gate.contiguous(), up.contiguous(), activation, of_gate, of_up
    )
    return of_gate, of_up


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, form: str, rowwise: Operand | None = None
) -> tuple[Tensor, Tensor]:
    """The norm of `x` over its last dimension, and each row's inverse RMS, with no gradient.

    Only a direct call can fill `rowwise`.
    """
    if rowwise is not None or ops.is_direct(x, weight):
        return _rms_norm_now(x, weight, eps, form, rowwise)
    return torch.ops.lineal.rms_norm(x.detach(), weight.detach(), eps, form)


def _rms_norm_now(
    x: Tensor, weight: Tensor, eps: float, form: str, rowwise: Operand | None
) -> tuple[Tensor, Tensor]:
    if rowwise is not None and torch.is_inference_mode_enabled():
        # Only an ordinary tensor counts its writes, which is how a copy is known to be fresh.
        with torch.inference_mode(False):
            out, inverse_rms = _empty_normed(x)
    else:
        out, inverse_rms = _empty_normed(x)
    columns = x.shape[-1]
    matrix, result = x.contiguous().view(-1, columns), out.view(-1, columns)
    ops.backend_for(x, fused_reference).quantize_normed(
        matrix, weight.contiguous(), eps, form, result, inverse_rms, rowwise
    )
    return out, inverse_rms


def _empty_normed(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.numel() // x.shape[-1], dtype=torch.float32)


def _quantize_gated(
    gate: Tensor, up: Tensor, activation: str, scaling: str, columnwise: bool
) -> list[Tensor]:
    return ops._flatten(quantize_gated_now(gate, up, activation, SCALINGS[scaling], columnwise))


def _quantize_gated_gradients(
    dh: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: str,
    scaling: str,
    rowwise: bool,
    columnwise: bool,
) -> list[Tensor]:
    of_gate, of_up = quantize_gated_gradients_now(
        dh, gate, up, activation, SCALINGS[scaling], rowwise, columnwise
    )
    return ops._flatten(of_gate) + ops._flatten(of_up)


def _rms_norm(x: Tensor, weight: Tensor, eps: float, form: str) -> tuple[Tensor, Tensor]:
    return _rms_norm_now(x, weight, eps, form, None)


ops.register(
    "quantize_gated",
    _quantize_gated,
    lambda gate, up, activation, scaling, columnwise: ops._fake_copies(
        gate, scaling, True, columnwise
    ),
)
ops.register(
    "quantize_gated_gradients",
    _quantize_gated_gradients,
    lambda dh, gate, up, activation, *wanted: (
        ops._fake_copies(dh, *wanted) + ops._fake_copies(dh, *wanted)
    ),
)
ops.register("rms_norm", _rms_norm, lambda x, weight, eps, form: _empty_normed(x))
