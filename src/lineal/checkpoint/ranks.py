"""Saving from several ranks: whole tensors from their shards, and one outcome for all."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lineal.core import pieces
from lineal.core.blocks import mask_of, of_codes, pattern_on, sparse_operand, to_blocks, to_matrix
from lineal.core.formats import Scaling
from lineal.core.operand import Operand, plain, scale_of
from lineal.core.pattern import Pattern
from lineal.core.recipe import weight_scaling
from lineal.core.reference import SMALLEST_SCALE
from lineal.nn.sparse_weight import PackedWeight
from lineal.nn.stored import StoredWeight

_ERRORS = (FileExistsError, PermissionError, OSError, TypeError, ValueError)
"""Those that reach other ranks as what they are. Not every exception can be pickled."""


@contextmanager
def together() -> Iterator[None]:
    """Every rank leaves when all are done, and raises the first error that any of them had."""
    mine = report = None
    try:
        yield
    except Exception as error:
        kind = next((kind for kind in _ERRORS if isinstance(error, kind)), RuntimeError)
        mine, report = error, kind(str(error))
    reports: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(reports, report)
    for first in filter(None, reports):
        raise first from mine


def whole(like: Any, shard: Tensor | None = None, shape: Any = None) -> Tensor:
    """The whole of the DTensor `like`, or of plain shards that are cut as its own are."""
    mesh, shard = like.device_mesh, like._local_tensor if shard is None else shard
    shard = shard.to(mesh.device_type).contiguous()
    hollow: Any = like if shape is None else torch.empty(shape, device="meta")
    layout = {"shape": hollow.shape, "stride": hollow.stride()}
    return DTensor.from_local(shard, mesh, like.placements, **layout).full_tensor()


def whole_weight(weight: Any, layer: Any) -> Operand:
    """A layer's sharded matrix or kept blocks. Codes travel with a scale for each of them, so
    that it does not matter where the shards were cut."""
    shard, pattern = weight._local_tensor, _whole_pattern(layer, weight.device_mesh.device_type)
    shard = shard._unpacked() if isinstance(shard, PackedWeight) else shard
    is_turned = layer._stores_transposed and shard.dim() == 2

    scaling = weight_scaling(layer.recipe)
    if isinstance(shard, StoredWeight) and shard.dim() == 2:
        shard = (
            shard
            if _has_whole_runs(weight, int(not is_turned), scaling)
            else shard.dequantize(torch.float32)
        )
    has_codes = isinstance(shard, StoredWeight)

    def matrix(part: Tensor) -> Tensor:
        if pattern is not None and shard.dim() == 3:
            blocks = whole(weight, part.reshape(shard.shape))
            return to_matrix(blocks, of_codes(pattern, scaling) if has_codes else pattern)
        rows, columns = weight.shape[:: -1 if is_turned else 1]
        shape = rows, scaling.width(columns) if has_codes else columns
        return whole(weight, part.T, shape[::-1]).T if is_turned else whole(weight, part, shape)

    if not isinstance(shard, StoredWeight):
        values = matrix(shard.T if is_turned else shard)
        return plain(values if pattern is None else to_blocks(values, pattern), pattern)
    ours = shard.operand
    codes = matrix(ours.data.view(torch.uint8)).view(scaling.dtype)
    scales = [matrix(each) for each in pieces.scales_by_byte(ours)]
    if scaling.rule == "fp32":
        scales[0].clamp_min_(SMALLEST_SCALE)  # Absent blocks bring none.
    return sparse_operand(pieces.recoded(codes, scales, scaling), pattern)


def _has_whole_runs(weight: Any, dim: int, scaling: Scaling) -> bool:
    """Whether the shards' codes, side by side along the columns `dim`, are the whole weight's.
    If not, each was coded from its own first column."""
    sides = zip(weight.device_mesh.shape, weight.placements, strict=True)
    ranks = math.prod(size for size, at in sides if getattr(at, "dim", None) == dim)
    return scaling.run == 1 or ranks == 1 or weight.shape[dim] % (ranks * scaling.run) == 0


def whole_stack(weight: Any, layer: Any) -> Operand:
    """The same for a stack of experts. Frozen ones are cut between experts, as their scales are."""
    shard = weight._local_tensor
    if not isinstance(shard, StoredWeight):
        return plain(whole(weight).mT if layer._stores_transposed else whole(weight))
    experts, rows, columns = shard.upright(weight.shape)
    if shard.shape[1:] != weight.shape[1:]:
        raise ValueError("frozen experts are cut within their matrices; call lineal.unfreeze first")

    def gathered(part: Tensor, height: int) -> Tensor:
        ours = part.contiguous().view(torch.uint8).unflatten(0, (len(shard), height))
        return whole(weight, ours, (experts, *ours.shape[1:])).flatten(0, 1).view(part.dtype)

    ours = shard.operand
    scale = gathered(scale_of(ours), ours.scaling.scale_shape(rows, columns)[0])
    return Operand(gathered(ours.data, rows), scale, ours.scaling)


def _whole_pattern(layer: Any, device: str) -> Pattern | None:
    pattern, cut = layer._pattern, layer._sharding
    if cut is not None and cut.pattern is not None:
        masks: list[Any] = [None] * cut.mesh.size()
        dist.all_gather_object(masks, mask_of(cut.pattern).cpu(), cut.mesh.get_group())
        mask = torch.cat(masks, int(cut.kind == "row"))
        return pattern_on(torch.device(device), mask, cut.shape, cut.pattern.block)
    return pattern and pattern._replace(index=pattern.index.to(device))
