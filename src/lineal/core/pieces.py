"""Cutting quantized matrices and joining them again, without changing a value."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lineal.core import fp4, reference
from lineal.core.blocks import dense_operand, of_codes, sparse_operand, to_blocks, to_matrix
from lineal.core.formats import SCALINGS, WHOLE, Scaling
from lineal.core.operand import Operand, scale_of
from lineal.core.pattern import Pattern


def extent(scaling: Scaling, axis: int) -> int:
    return scaling.columns if axis else scaling.rows


def refined(scaling: Scaling, axis: int) -> Scaling:
    """With a scale of its own for each index along `axis`. Kernels read only the named ones."""
    if scaling.is_packed:  # No cut falls inside its blocks.
        return scaling
    rows, columns = (scaling.rows, 1) if axis else (1, scaling.columns)
    finer = scaling._replace(name=f"{rows}x{columns}", rows=rows, columns=columns, rebased=False)
    return next((known for known in SCALINGS.values() if known[1:] == finer[1:]), finer)


def owns_scales(operand: Operand, axis: int, start: int, stop: int) -> bool:
    """Whether this range shares no scale with the rest of the matrix."""
    side, length = extent(operand.scaling, axis), operand.shape[axis]
    if axis and operand.scaling.is_packed:
        side = WHOLE if operand.scaling.has_divisor else operand.scaling.width(side)
    return all(edge in (0, length) or (side and edge % side == 0) for edge in (start, stop))


def cut(operand: Operand, axis: int, start: int, stop: int) -> Operand:
    """A view of a dense operand, but for its scales if the range begins inside their blocks or
    takes a divisor along. Columns are those of the data."""
    scale, scaling = scale_of(operand), operand.scaling
    side, data = extent(scaling, axis), operand.data.narrow(axis, start, stop - start)
    if side == WHOLE:
        return Operand(data, scale, scaling)
    side = scaling.width(side) if axis else side
    if axis and scaling.has_divisor:
        if data.shape == operand.data.shape:
            return operand
        scales, divisors = fp4.scales_and_divisors(operand)
        kept = scales[:, start // side : stop // side]
        return Operand(data, fp4.stored_scales(kept, divisors, scaling), scaling)
    if start % side and stop > (start // side + 1) * side:
        index = torch.arange(start, stop, device=scale.device) // side
        bits = scale.view(torch.uint8 if scaling.power_of_two else torch.int32)
        return Operand(
            data, bits.index_select(axis, index).view(scale.dtype), refined(scaling, axis)
        )
    return Operand(data, scale.narrow(axis, start // side, -(-(stop - start) // side)), scaling)


def join(pieces: Sequence[Operand], axis: int, scaling: Scaling) -> Operand:
    """One dense operand. Where a block of `scaling` gets several scales, it is rounded again."""
    pieces = [dense_operand(piece) for piece in pieces]
    data = torch.cat([piece.data.view(torch.uint8) for piece in pieces], axis).view(scaling.dtype)
    scales = zip(*map(scales_by_byte, pieces), strict=True)
    return recoded(data, [torch.cat(each, axis) for each in scales], scaling)


def scales_by_byte(operand: Operand) -> list[Tensor]:
    """Each level of scales, in fp32 and in the data's shape, so that any cut suits them."""
    if not operand.scaling.is_packed:
        return [reference.scale_per_element(operand).expand(operand.shape)]
    scales, divisors = fp4.scales_and_divisors(operand)
    side = operand.scaling.width(operand.scaling.columns)
    return [scales.repeat_interleave(side, 1), divisors.expand(operand.shape)]


def recoded(data: Tensor, scales: Sequence[Tensor], scaling: Scaling) -> Operand:
    """The inverse of `scales_by_byte`."""
    if not scaling.is_packed:
        return reference.recode(data, scales[0], scaling)
    blocks, divisors = (each[:, :: scaling.width(scaling.columns)] for each in scales)
    return fp4.united(data, blocks, divisors, scaling)


def stacked(operand: Operand) -> Operand:
    """A sparse operand's blocks one below another, with scales that need no pattern."""
    data, scale, scaling, pattern = operand
    if pattern is not None and not scaling.power_of_two:
        scales = reference.scale_per_element(dense_operand(operand)).expand(pattern.shape)
        scale = to_blocks(scales, pattern)[..., :1].contiguous()
        scaling = refined(scaling._replace(columns=WHOLE), 0)
    return Operand(
        data.flatten(0, -2), scale_of(operand._replace(scale=scale)).flatten(0, -2), scaling
    )


def unstacked(operand: Operand, pattern: Pattern, scaling: Scaling) -> Operand:
    """The inverse of `stacked`."""
    shape = (pattern.kept, *pattern.block)
    data, scale = operand.data.view(shape), scale_of(operand)
    if scaling.power_of_two:
        return Operand(data, scale.unflatten(0, shape[:2]), scaling, pattern)
    padded = of_codes(pattern, scaling)
    codes = to_matrix(data.view(torch.uint8), padded).view(data.dtype)
    scales = to_matrix(scale.view(*shape[:2], 1).expand(shape), padded)
    return sparse_operand(reference.recode(codes, scales, scaling), pattern)
