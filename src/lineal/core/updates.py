"""Keep an update to a quantized matrix that may be far smaller than the steps between its codes."""

import torch
from torch import Tensor

from lineal.core import fp4, hadamard, reference
from lineal.core.formats import E4M3, E4M3_MAX
from lineal.core.operand import Operand, scale_of

_TOLERANCE = 0.01
"""How far the share of the update that is kept, measured along it, may be from 1."""
_DRAWS = 64
"""A large matrix needs one. A small one has too few elements to average out in every draw."""
_NEAR = 1 / 64
"""Dequantized to 16 bits, a value is this near its code's, relatively. Few whole blocks of other
values are."""
_REACH = 1 / 14
"""A little more than the largest relative error of rounding to E4M3."""
_ON_GRID = 0.15
"""The root mean square distance from integers, in steps. Other values than codes' have 0.29."""
_ROUNDS = 8
"""Each finds a new value for about half of the elements, or more."""
_OUTGROWN = 7.0
"""In steps of a 4-bit block's scale. Up to here, saturating errs no more than rounding does."""


def updated(old: Operand, values: Tensor, nearest: Operand) -> Operand:
    """Codes for `values`, which is `old` plus an update: `nearest`, unless that loses the update.

    The seed comes from the old codes, so replicas agree, and the next update draws anew.
    """
    columns = values.shape[1]
    update = values - reference.fp32_values(old)[:, :columns]
    if not update.any():
        return old

    def miss(new: Operand) -> float:
        error = reference.fp32_values(new)[:, :columns] - values
        return abs(float((update * error).sum() / update.square().sum()))

    best, least = nearest, miss(nearest)
    generator = _generator(old)
    for _ in range(_DRAWS):
        if not least > _TOLERANCE:  # A NaN stays visible.
            break
        if old.scaling.rotation:
            drawn = _drawn_integers(old, update, generator)
        elif old.scaling.is_packed:
            drawn = _drawn_packed(old, update, generator)
        else:
            drawn = _drawn(old, values, generator)
        if (error := miss(drawn)) < least:
            best, least = drawn, error
    return best


def scattered(matrix: Tensor, codes: Operand) -> Tensor:
    """Move dequantized values anywhere among those that give the same `codes`, as trained weights
    lie. Rounding to nearest then keeps a later update, on average. Other blocks stay as they are.
    """
    if codes.scaling.rotation:
        return _scattered_integers(matrix, codes)
    if codes.scaling.is_packed:
        return _scattered_packed(matrix, codes)

    def in_block(most: Tensor) -> Tensor:
        most = reference.in_blocks(most, codes.scaling).amax((1, 3))
        return reference.scale_per_element(codes._replace(scale=most))

    scale, wanted = reference.scale_per_element(codes), codes.data.float()
    values, size = wanted * scale, matrix.abs().float()
    amax, generator = in_block(size), _generator(codes)
    is_free = in_block((matrix - values).abs() - _NEAR * (size + scale)) <= 0
    # The largest element sets its block's scale, which must stay.
    low, high = torch.zeros_like(scale), E4M3_MAX * scale
    if codes.scaling.rule == "fp32":
        is_free, high = is_free & (size < amax), amax
    elif codes.scaling.rule == "round-down":
        low = (size == amax) * 256 * scale
    inverse = 1 / scale
    for _ in range(_ROUNDS):
        chance = torch.empty_like(values).uniform_(1 - _REACH, 1 + _REACH, generator=generator)
        drawn = (values * chance).to(matrix.dtype)
        fits = is_free & (low <= drawn.abs()) & (drawn.abs() <= high)
        matrix = torch.where(fits & ((drawn * inverse).to(E4M3).float() == wanted), drawn, matrix)
    return matrix


def _scattered_integers(matrix: Tensor, codes: Operand) -> Tensor:
    """By up to half a step in the rotated row, but for the element that sets its scale."""
    block, scale = codes.scaling.rotation, scale_of(codes)
    wanted = codes.data.float().unflatten(1, (-1, block))
    off = (hadamard.rotated(matrix, block) / scale).view_as(wanted) - wanted
    is_free = (off.square().mean(2, keepdim=True) < _ON_GRID**2) & wanted.any(2, keepdim=True)
    noise = torch.empty_like(wanted).uniform_(-0.5, 0.5, generator=_generator(codes)) - off
    noise = noise.where(is_free & (wanted.abs() < codes.scaling.largest), 0).flatten(1)
    moves = hadamard.rotated(noise, block)[:, : matrix.shape[1]]
    return torch.where(moves == 0, matrix, matrix + moves * scale).to(matrix.dtype)


def _drawn_integers(old: Operand, update: Tensor, generator: torch.Generator) -> Operand:
    """As `_drawn`. A scale grows only as far as it must, since doubling it would cost a bit."""
    largest, scale = old.scaling.largest, scale_of(old).clamp_min(reference.SMALLEST_SCALE)
    steps = old.data + hadamard.rotated(update, old.scaling.rotation) / scale
    growth = (steps.abs().amax(1, keepdim=True) / largest).clamp_min(1)
    chance = torch.rand(steps.shape, generator=generator, device=steps.device, dtype=steps.dtype)
    data = (steps / growth + chance).floor().nan_to_num(0).clamp(-largest, largest)
    return old._replace(data=data.to(old.data.dtype), scale=scale * growth)


def _scattered_packed(matrix: Tensor, codes: Operand) -> Tensor:
    """Up to halfway to the neighbouring elements, but for the one that sets each block's scale."""
    scaling, scale = codes.scaling, torch.div(*fp4.scales_and_divisors(codes))[..., None]
    wanted, blocks = (fp4.in_blocks(x, scaling) for x in (fp4.elements(codes.data), matrix))
    size = wanted.abs()
    # Another tool's divisor gives other scales than ours, by one rounding to E4M3.
    is_free = ((blocks - wanted * scale).abs() <= _REACH * size * scale).all(2, keepdim=True)
    amax, place = size.max(2, keepdim=True)
    is_free = is_free.expand_as(size).scatter(2, place, False)
    below, above = fp4.step_above(size * 0.9).minimum(size), fp4.step_above(size) * (size < amax)
    chance = torch.empty_like(size).uniform_(generator=_generator(codes))
    drawn = (size + (chance * (below + above) - below) / 2).copysign(wanted) * scale
    drawn = drawn.to(matrix.dtype)
    # The rounding to 16 bits may have crossed the border.
    fits = fp4.elements(fp4.packed((drawn / scale).flatten(1))).view_as(wanted) == wanted
    return torch.where(is_free & fits, drawn, blocks).flatten(1)[:, : matrix.shape[1]]


def _drawn_packed(old: Operand, update: Tensor, generator: torch.Generator) -> Operand:
    """As `_drawn`. Doubling a scale costs one bit of very few, so a block's largest elements
    saturate first, and the others make up for the share of the update that they lose."""
    scaling, (scales, divisors) = old.scaling, fp4.scales_and_divisors(old)
    before, update = (fp4.in_blocks(x, scaling) for x in (fp4.values(old), update))
    amax = (before + update).abs().amax(2) * divisors
    scales = scales.where(scales > 0, amax / scaling.largest)
    doublings = (amax / (_OUTGROWN * scales)).log2().ceil().clamp_min(0)
    scales = scales * doublings.where(amax != 0, 0).exp2()
    if scaling.has_divisor:
        room = (scales.nan_to_num(0).amax() / E4M3_MAX).log2().ceil().clamp_min(0).exp2()
        scales, divisors = scales / room, divisors / room
    new = old._replace(scale=fp4.stored_scales(scales, divisors, scaling))
    scale = torch.div(*fp4.scales_and_divisors(new))[..., None]
    limit = scaling.largest * scale
    kept = (
        ((before + update).clamp(-limit, limit) - before) * update
    ).sum() / update.square().sum()
    scaled = torch.where(scale > 0, (before + update / kept.clamp_min(0.5)) / scale, 0).flatten(1)
    size = scaled.abs()
    step, chance = fp4.step_above(size), torch.empty_like(size).uniform_(generator=generator)
    return new._replace(data=fp4.packed(((size / step + chance).floor() * step).copysign(scaled)))


def _generator(codes: Operand) -> torch.Generator:
    return torch.Generator(codes.data.device).manual_seed(int(codes.data.view(torch.uint8).sum()))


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
