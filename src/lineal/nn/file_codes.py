"""The keys under which a file holds a dense layer's codes.

weight                  [N, K]
weight_scale            beside E4M3
weight_rotated_scale    beside rotated INT8, which must not pass for another tool's plain INT8
weight_tail             the codes beyond column K, if the last block of the rotation is ragged
"""

import torch
from torch import Tensor

from lineal.core.formats import Scaling
from lineal.core.versions import CheckpointError, described

ROTATED_SCALE, TAIL = "weight_rotated_scale", "weight_tail"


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
