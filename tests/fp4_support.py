"""The formats "mxfp4" and "nvfp4" in float64, sharing no code with lineal."""

import pytest
import torch
import torch.nn.functional as F
from support import as_matrix, power_of_two, round_to_e4m3

BLOCKS = {"mxfp4": 32, "nvfp4": 16}
SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
both_formats = pytest.mark.parametrize("format", BLOCKS)


def round_to_e2m1(x):
    """The nearest of the sizes. The even codes come first, and so win ties."""
    choices = torch.cat([SIZES[::2], SIZES[1::2]]).to(x.device)
    return choices[(x.abs().clamp_max(6)[..., None] - choices).abs().argmin(-1)].copysign(x)


def unpacked(data):
    codes = torch.stack([data.long() % 16, data.long() // 16], -1).flatten(-2)
    return torch.cat([SIZES, -SIZES]).to(data.device)[codes]


def scales_for(x, format):
    """For each element, as the documentation gives it."""
    x, block = as_matrix(x).double(), BLOCKS[format]
    amax = F.pad(x, (0, -x.shape[1] % block)).unflatten(1, (-1, block)).abs().amax(2)
    if format == "mxfp4":
        fraction, exponent = torch.frexp(amax)
        scales = power_of_two((exponent - 3 + (fraction >= 7 / 8)).clamp(-127, 125))
    else:
        divisor = power_of_two((11 - torch.frexp(amax.max()).exponent).clamp_max(112))
        scales = round_to_e4m3((amax * divisor / 6).float().double()) / divisor
    return scales.repeat_interleave(block, 1)[:, : x.shape[1]]


def rounded(x, format):
    """The values of a matrix once it is quantized, or of each matrix of a stack."""
    if x.dim() == 3:
        return torch.stack([rounded(matrix, format) for matrix in x])
    scales = scales_for(x, format)
    return round_to_e2m1((x.detach().double() / scales).nan_to_num(0)) * scales


def stored_values(data, scale, factor=1.0):
    """Those of a checkpoint's bytes, whose scales are E4M3, or exponents in bytes."""
    scale = power_of_two(scale.long() - 127) if scale.dtype == torch.uint8 else scale.double()
    elements = unpacked(data)
    return elements * scale.repeat_interleave(elements.shape[-1] // scale.shape[-1], -1) * factor


def error(got, exact):
    got, exact = got.detach().double(), exact.detach().double()
    return ((got - exact).norm() / exact.norm()).item()
