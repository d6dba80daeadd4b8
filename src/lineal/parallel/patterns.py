"""Block-sparse layers over several ranks.

The Parameter is a DTensor of the dense shape, as optimizers and distributed checkpoints need it,
and its local tensor is packed. FSDP2 and the meta device leave that dense, so the layer's
`Sharding` has the pattern too, and a call then takes the kept blocks.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lineal import collectives
from lineal.core.blocks import covers, mask_of, nonzero_blocks, pattern_on, require_block_fits
from lineal.core.pattern import Pattern
from lineal.core.versions import CheckpointError
from lineal.nn import stale
from lineal.nn.sparse_state import NOT_ZERO
from lineal.nn.sparse_weight import PackedWeight, packed
from lineal.nn.sparsity import make_dense
from lineal.parallel.replicas import from_source


def unpack_in_place(layer: Any, source: int | None, mesh: Any) -> Tensor:
    """Give a sparse layer a dense `weight` again. Returns the mask that the rank `source` has."""
    blocks, pattern = layer.weight_blocks, layer._pattern
    weight = PackedWeight(blocks.detach(), pattern, layer._stores_transposed)._unpacked()
    stale.note_replaced(blocks, "parallelize")
    make_dense(layer, nn.Parameter(weight, blocks.requires_grad))
    return from_source(mask_of(pattern), source, mesh)


def found_in(layer: Any, name: str, weight: Tensor, block: tuple[int, int]) -> Pattern | None:
    """This rank's part of a whole weight's pattern, if it lacks any block. A collective."""
    matrix = _whole(weight)
    mask = nonzero_blocks(matrix.T if layer._stores_transposed else matrix, block).cpu()
    if mask.all():
        return None
    if (obstacle := layer._sharding.block_obstacle(block)) is not None:
        raise ValueError(f"{name} cannot be packed: {obstacle}")
    return share_of(layer, mask, block)


def share_of(layer: Any, mask: Tensor, block: tuple[int, int]) -> Pattern:
    """This rank's part of a whole mask, whose blocks no rank cuts."""
    sharding = layer._sharding
    (start, length), side = sharding.span(), block[sharding.axis]
    part = mask.narrow(sharding.axis, start // side, -(-length // side))
    return pattern_on(sharding.device, part, sharding.local_shape(), block)


def set_pattern(layer: Any, pattern: Pattern) -> None:
    """Keep only these blocks of this rank's part. The Parameter stays the same object."""
    layer._weight_cache.clear()
    layer._sharding = layer._sharding._replace(pattern=pattern)
    if layer.weight.is_meta or not _is_on_line(layer, layer.weight):
        return
    for tensor in (layer.weight, layer.weight.grad):
        if tensor is not None:
            with torch.inference_mode(False):
                local = packed(tensor._local_tensor.detach(), pattern, layer._stores_transposed)
            tensor._local_tensor = local


def follow_checkpoint(layer: Any, key: str, theirs: Tensor, sent: Pattern | None) -> None:
    """Take the pattern that `theirs` carries, or else keep the layer's. All ranks raise alike."""
    sharding, block = layer._sharding, vars(layer).get("_awaited_block")
    local, pattern = getattr(theirs, "_local_tensor", None), sharding.pattern
    is_alike = _is_on_line(layer, theirs)
    if is_alike and isinstance(local, PackedWeight):
        pattern = local._pattern()
    elif sent is not None and (pattern or block) and sharding.block_obstacle(sent.block) is None:
        pattern = share_of(layer, mask_of(sent), sent.block)
    elif pattern is not None:
        local = local if is_alike else _whole(theirs).narrow(_dim(layer), *sharding.span())
        fits = covers(pattern, local.T if layer._stores_transposed else local)  # type: ignore[union-attr, arg-type]
        votes = torch.tensor(int(fits), device=sharding.device)
        if not collectives.wait(collectives.all_reduce(votes, "min", sharding.mesh)):
            raise CheckpointError(NOT_ZERO.format(key))
    try:
        if pattern is None and block is not None:
            pattern = found_in(layer, "it", theirs, block)
        if pattern is not None:
            require_block_fits(pattern.block, layer.recipe)
            set_pattern(layer, pattern)
    except ValueError as error:
        raise CheckpointError(f"{key}: {error}") from None


def _dim(layer: Any) -> int:
    return layer._sharding.axis ^ layer._stores_transposed


def _is_on_line(layer: Any, weight: Tensor) -> bool:
    """Whether its local tensor is just this rank's part of the layer."""
    return (
        isinstance(weight, DTensor)
        and weight.device_mesh == layer._sharding.mesh
        and weight.placements[0].is_shard(_dim(layer))
    )


def _whole(weight: Tensor) -> Tensor:
    weight = weight.detach()
    return weight.full_tensor() if isinstance(weight, DTensor) else weight
