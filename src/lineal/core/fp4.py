"""The numerics of 4-bit weights: E2M1 elements, two to a byte, with the first in the low half.

A row of codes is padded with zeros to whole blocks. NVFP4's scale for the tensor is a divisor, as
compressed-tensors stores it. Each row of scales ends with a copy of it, so that rows of several
tensors can be cut, sent and stacked like those of any other format:

    uint8 [rows, a multiple of 16]: an E4M3 byte for each block, zeros, and the fp32 divisor
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lineal.core.formats import DIVISOR_BYTES, E4M3, E4M3_MAX, E8M0, Scaling
from lineal.core.operand import Operand, scale_of

_MANTISSA_BITS = 23
_LARGEST = 6.0
_DIVISOR_EXPONENT = 10
"""The divisor takes the tensor's amax to between 2^10 and 2^11, under E4M3's 448 times 6."""
_LARGEST_DIVISOR = 2.0**112
"""E4M3's smallest scale over this is still a normal fp32 number."""


def quantized(x: Tensor, scaling: Scaling, amax_limit: float | None) -> Operand:
    blocks = in_blocks(x.float(), scaling)
    amax = blocks.abs().amax(2)
    finite = amax.isfinite()
    amax = amax.where(finite, 0).clamp_max(amax_limit or torch.inf)
    if scaling.has_divisor:
        # A power of two, so shards and neighbours can come to share one without a rounding.
        exponent = F.pad(amax.flatten(), (0, 1)).amax().view(torch.int32) >> _MANTISSA_BITS
        divisor = _power_of_two((254 + _DIVISOR_EXPONENT - exponent).clamp_max(254))
        divisor = divisor.clamp_max(_LARGEST_DIVISOR)
        scales = amax * divisor / amax.new_full((), _LARGEST)
    else:
        # The carry starts at 1.75 times a power of two: 7 is as near to 8 as to 6.
        exponent = (amax.view(torch.int32) + (1 << _MANTISSA_BITS - 2)) >> _MANTISSA_BITS
        scales, divisor = _power_of_two(exponent.clamp(2, 254)) / 4, amax.new_ones(())
    return encoded(blocks, scales.where(finite, torch.nan), divisor, scaling)


def encoded(blocks: Tensor, scales: Tensor, divisor: Tensor, scaling: Scaling) -> Operand:
    """The values `blocks` [rows, blocks, columns of one], under these scales once rounded."""
    scales = scales.to(E4M3 if scaling.has_divisor else E8M0)
    steps = (scales.float() / divisor)[..., None]
    data = packed(torch.where(steps > 0, blocks / steps, 0).flatten(1))
    return Operand(data, stored_scales(scales, divisor, scaling), scaling)


def united(data: Tensor, scales: Tensor, divisors: Tensor, scaling: Scaling) -> Operand:
    """Blocks that came with divisors of their own, under the smallest. They keep their values if
    those differ by powers of two, unless a scale falls below E4M3's normal range."""
    divisor = divisors.amin()
    if (divisors == divisor).all():
        return Operand(data, stored_scales(scales, divisor, scaling), scaling)
    blocks = in_blocks(elements(data), scaling) * (scales / divisors)[..., None]
    return encoded(blocks, (scales * (divisor / divisors)).clamp_max(E4M3_MAX), divisor, scaling)


def stored_scales(scales: Tensor, divisor: Tensor, scaling: Scaling) -> Tensor:
    """An operand's `scale`. The divisor is one number, or a column of them."""
    if not scaling.has_divisor:
        return scales.to(E8M0)
    rows, blocks = scales.shape
    room = scaling.scale_shape(rows, blocks * scaling.columns)[1] - DIVISOR_BYTES
    ends = scales.new_empty((rows, 1), dtype=torch.float32).copy_(divisor).view(torch.uint8)
    return torch.cat([F.pad(scales.to(E4M3).view(torch.uint8), (0, room - blocks)), ends], 1)


def scales_and_divisors(operand: Operand) -> tuple[Tensor, Tensor]:
    """In fp32, [rows, blocks] and [rows, 1]. MXFP4 has divisors of 1."""
    scale, scaling = scale_of(operand), operand.scaling
    if not scaling.has_divisor:
        return scale.float(), scale.new_ones((len(scale), 1), dtype=torch.float32)
    blocks = operand.data.shape[1] // scaling.width(scaling.columns)
    ends = scale.new_empty((len(scale), DIVISOR_BYTES)).copy_(scale[:, -DIVISOR_BYTES:])
    return scale[:, :blocks].view(E4M3).float(), ends.view(torch.float32)


def scaled(data: Tensor, scales: Tensor, scaling: Scaling) -> Tensor:
    """Each element times its block's scale, in fp32."""
    return in_blocks(elements(data), scaling).mul_(scales[..., None]).flatten(1)


def values(operand: Operand) -> Tensor:
    return scaled(operand.data, torch.div(*scales_and_divisors(operand)), operand.scaling)


def in_blocks(matrix: Tensor, scaling: Scaling) -> Tensor:
    if padding := -matrix.shape[1] % scaling.columns:
        matrix = F.pad(matrix, (0, padding))
    return matrix.unflatten(1, (matrix.shape[1] // scaling.columns, scaling.columns))


def step_above(size: Tensor) -> Tensor:
    """The distance to the next larger element, among 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
    return _power_of_two(size.view(torch.int32) >> _MANTISSA_BITS).clamp_min_(1).div_(2)


def packed(x: Tensor) -> Tensor:
    """Saturate, and round to nearest even. There is no NaN, so a scale must carry that."""
    size = x.abs().clamp_max_(_LARGEST)
    step = step_above(size)
    bits = size.div_(step).round_().mul_(step).mul_(2.0**-14).half().view(torch.int16) >> 9
    codes = bits.to(torch.uint8) | x.signbit().to(torch.uint8) << 3
    return codes[:, ::2] | codes[:, 1::2] << 4


def elements(data: Tensor) -> Tensor:
    """In fp32. Moved to their places in an fp16, the bits are the element over 2^14."""
    codes = torch.stack([data & 15, data >> 4], 2).flatten(1).to(torch.int16)
    return ((codes & 7) << 9 | (codes & 8) << 12).view(torch.float16).float().mul_(2.0**14)


def _power_of_two(biased_exponent: Tensor) -> Tensor:
    return (biased_exponent << _MANTISSA_BITS).view(torch.float32)
