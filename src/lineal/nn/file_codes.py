"""The keys under which a file holds a dense layer's codes.

weight                  [N, K]
weight_scale            beside E4M3
weight_rotated_scale    beside rotated INT8, which must not pass for another tool's plain INT8
weight_tail             the codes beyond column K, if the last block of the rotation is ragged
weight_packed           in the place of `weight`, 4-bit codes [N, K / 2], padded to whole blocks
weight_global_scale     NVFP4's divisor
"""

import torch
from torch import Tensor

from lineal.core import fp4, pieces
from lineal.core.formats import E4M3, E8M0, Scaling
from lineal.core.operand import Operand, scale_of
from lineal.core.versions import CheckpointError, described

ROTATED_SCALE, TAIL = "weight_rotated_scale", "weight_tail"
PACKED, DIVISOR = "weight_packed", "weight_global_scale"


def scale_name(scaling: Scaling) -> str:
    return ROTATED_SCALE if scaling.rotation else "weight_scale"


def split(data: Tensor, columns: int) -> dict[str, Tensor]:
    """So `weight` has the shape by which loaders know it."""
    if data.shape[1] == columns:
        return {"weight": data}
    return {"weight": data[:, :columns].contiguous(), TAIL: data[:, columns:].contiguous()}


def joined(data: Tensor, tail: object, tail_key: str, scaling: Scaling) -> Tensor:
    """The inverse of `split`."""
    rows, columns = data.shape
    shape = rows, scaling.width(columns) - columns
    if shape[1] == 0:
        return data
    if not isinstance(tail, Tensor) or (tail.dtype, tail.shape) != (data.dtype, shape):
        raise CheckpointError(
            f"{tail_key} is {described(tail)}, but a rotated weight of {columns} columns needs "
            f"{data.dtype} of shape {shape}; load the whole checkpoint"
        )
    return torch.cat([data, tail], 1)


def packed_parts(operand: Operand) -> dict[str, Tensor]:
    """Those of a 4-bit matrix. Rows that were quantized apart come to share one divisor."""
    if not operand.scaling.has_divisor:
        scale = scale_of(operand).view(torch.uint8)
        return {PACKED: operand.data.contiguous(), "weight_scale": scale.contiguous()}
    if len(fp4.scales_and_divisors(operand)[1].unique()) > 1:
        operand = pieces.join([operand], 0, operand.scaling)
    scales, divisors = fp4.scales_and_divisors(operand)
    divisor = divisors[0].clone() if len(divisors) else divisors.new_ones(1)
    return {PACKED: operand.data.contiguous(), "weight_scale": scales.to(E4M3), DIVISOR: divisor}


def packed_operand(
    data: Tensor, scale: Tensor, divisor: Tensor | None, scaling: Scaling
) -> Operand:
    """The inverse of `packed_parts`, for tensors that were checked."""
    if divisor is None:
        return Operand(data, scale.view(E8M0), scaling)
    return Operand(data, fp4.stored_scales(scale, divisor, scaling), scaling)
