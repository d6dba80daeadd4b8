"""Requantize a matrix after an update that may be far smaller than the steps between its codes."""

import torch
from torch import Tensor

from lineal.core import reference
from lineal.core.formats import E4M3, E4M3_MAX
from lineal.core.operand import Operand, scale_of

_TOLERANCE = 0.01
"""How far the share of the update that is kept, measured along it, may be from 1."""
_DRAWS = 64
"""A large matrix needs one. A small one has too few elements to average out in every draw."""


def updated(old: Operand, values: Tensor, nearest: Operand) -> Operand:
    """Codes for `values`, which is `old` plus an update: `nearest`, unless that loses the update.

    The seed comes from the old codes, so replicas agree, and the next update draws anew.
    """
    update = values - reference.fp32_values(old)
    if not update.any():
        return old

    def miss(new: Operand) -> float:
        error = reference.fp32_values(new) - values
        return abs(float((update * error).sum() / update.square().sum()))

    best, least = nearest, miss(nearest)
    generator = torch.Generator(values.device).manual_seed(int(old.data.view(torch.uint8).sum()))
    for _ in range(_DRAWS):
        if not least > _TOLERANCE:  # A NaN stays visible.
            break
        drawn = _drawn(old, values, generator)
        if (error := miss(drawn)) < least:
            best, least = drawn, error
    return best


def _drawn(old: Operand, values: Tensor, generator: torch.Generator) -> Operand:
    """Round up or down by chance, without bias. A scale changes only by a power of two, if its
    block outgrows it, so the old values stay codes and few elements move."""
    scale = scale_of(old).float().clamp_min(reference.SMALLEST_SCALE)
    amax = reference.in_blocks(values, old.scaling).abs().amax((1, 3))
    # An amax that was 448 times the scale may come back a rounding error above that.
    doublings = ((amax / E4M3_MAX).log2() - scale.log2() - 1e-5).ceil().clamp_min(0)
    scale = (scale.double() * 2 ** doublings.double()).to(old.scaling.scale_dtype)
    new = old._replace(scale=scale)
    scaled = values / reference.scale_per_element(new)
    size = scaled.abs()
    # E4M3 has 8 steps from one power of two to the next, and none below 2^-9.
    step = (size.view(torch.int32) & 0x7F800000).view(torch.float32).div(8).clamp_min(2.0**-9)
    chance = torch.rand(size.shape, generator=generator, device=size.device, dtype=size.dtype)
    size = ((size / step + chance).floor() * step).clamp_max(E4M3_MAX)
    return new._replace(data=size.copysign(scaled).to(E4M3))
