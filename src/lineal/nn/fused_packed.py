"""The gated quantizers with packed columnwise copies, for the compiler; `packed` says why."""

import torch
from torch import Tensor

from lineal import fused_ops, ops
from lineal.core.formats import SCALINGS, Scaling
from lineal.core.operand import Copies
from lineal.nn import packed


def quantize_gated(gate: Tensor, up: Tensor, activation: str, scaling: Scaling) -> Copies:
    flat = torch.ops.lineal.quantize_gated_packed(gate, up, activation, scaling.name)
    return packed.unflatten(flat, scaling)


def quantize_gated_gradients(
    dh: Tensor, gate: Tensor, up: Tensor, activation: str, scaling: Scaling, rowwise: bool
) -> tuple[Copies, Copies]:
    flat = torch.ops.lineal.quantize_gated_gradients_packed(
        dh, gate, up, activation, scaling.name, rowwise
    )
    half = len(flat) // 2
    return packed.unflatten(flat[:half], scaling), packed.unflatten(flat[half:], scaling)


def _quantize_gated(gate: Tensor, up: Tensor, activation: str, scaling: str) -> list[Tensor]:
    copies = fused_ops.quantize_gated_now(gate, up, activation, SCALINGS[scaling], True)
    return packed.flatten(copies, gate)


def _quantize_gated_gradients(
    dh: Tensor, gate: Tensor, up: Tensor, activation: str, scaling: str, rowwise: bool
) -> list[Tensor]:
    of_gate, of_up = fused_ops.quantize_gated_gradients_now(
        dh, gate, up, activation, SCALINGS[scaling], rowwise, True
    )
    return packed.flatten(of_gate, gate) + packed.flatten(of_up, up)


ops.register(
    "quantize_gated_packed",
    _quantize_gated,
    lambda gate, up, activation, scaling: packed.fake_quantize(gate, scaling, True),
)
ops.register(
    "quantize_gated_gradients_packed",
    _quantize_gated_gradients,
    lambda dh, gate, up, activation, *wanted: (
        packed.fake_quantize(gate, *wanted) + packed.fake_quantize(up, *wanted)
    ),
)
