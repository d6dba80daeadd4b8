"""Saving from several ranks: whole tensors from their shards, and one outcome for all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lineal.core.blocks import (
    dense_operand,
    nonzero_blocks,
    pattern_on,
    sparse_operand,
    to_blocks,
    to_matrix,
)
from lineal.core.formats import E4M3
from lineal.core.operand import Operand, plain
from lineal.core.recipe import weight_scaling
from lineal.core.reference import recode, scale_per_element
from lineal.nn.linear import QuantizedLayer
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


def whole(like: Any, shard: Tensor | None = None) -> Tensor:
    """The whole of the DTensor `like`, or of plain shards that are cut as its own are."""
    mesh, shard = like.device_mesh, like._local_tensor if shard is None else shard
    shard = shard.to(mesh.device_type).contiguous()
    layout = {"shape": like.shape, "stride": like.stride()}
    return DTensor.from_local(shard, mesh, like.placements, **layout).full_tensor()


def whole_weight(weight: Any, layer: QuantizedLayer) -> Operand:
    """A layer's sharded matrix or kept blocks. Codes travel with a scale for each of them, so
    that it does not matter where the shards were cut."""
    shard, pattern, local = weight._local_tensor, layer._pattern, None
    if isinstance(shard, PackedWeight):
        shard, local = shard._blocks, shard._pattern()
    is_turned = layer._stores_transposed and pattern is None

    def matrix(part: Tensor) -> Tensor:
        if pattern is None:
            gathered = whole(weight, part.T if is_turned else part)
            return gathered.T if is_turned else gathered
        blocks = whole(weight, part.reshape(shard.shape))
        return to_matrix(blocks, pattern._replace(index=pattern.index.to(blocks.device)))

    if isinstance(shard, StoredWeight):
        ours = dense_operand(shard.operand)
        codes = matrix(ours.data.view(torch.uint8)).view(E4M3)
        scales = matrix(scale_per_element(ours).expand(ours.shape))
        operand = recode(codes, scales, weight_scaling(layer.recipe))
    elif local is None:
        operand = plain(matrix(shard.T if is_turned else shard))
    else:
        operand = plain(matrix(to_matrix(shard, local)))
    if local is not None:
        kept = to_matrix(torch.ones(shard.shape, dtype=torch.uint8, device=shard.device), local)
        mask = nonzero_blocks(matrix(kept), local.block)
        pattern = pattern_on(mask.device, mask, operand.shape, local.block)
    if pattern is None:
        return operand
    pattern = pattern._replace(index=pattern.index.to(operand.data.device))
    if operand.scale is None:
        return plain(to_blocks(operand.data, pattern), pattern)
    return sparse_operand(operand, pattern)
