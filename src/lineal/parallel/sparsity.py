"""Block-sparse layers over several ranks.

Ranks keep different numbers of blocks, which no DTensor can describe. So the Parameter is the
dense matrix, as FSDP2 and distributed checkpoints need it, and each call takes its kept blocks.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from lineal import collectives
from lineal.core.pattern import Pattern
from lineal.core.sparse_reference import to_blocks, to_matrix
from lineal.nn.blocks import mask_of, nonzero_blocks, pattern_on
from lineal.nn.sparse import SparseLayer
from lineal.nn.sparse_state import BLOCKS
from lineal.nn.state import CheckpointError
from lineal.parallel.replicas import retire
from lineal.parallel.shards import chunk_sizes


class Sparsity(NamedTuple):
    mask: Tensor
    """Of the whole weight, on the CPU."""
    pattern: Pattern
    """Of this rank's part."""


def cut_obstacle(layer: SparseLayer, axis: int, ranks: int) -> str | None:
    """`axis` is that of the [N, K] weight along which the ranks share it."""
    pattern = layer._pattern()
    length, side = pattern.shape[axis], pattern.block[axis]
    share = chunk_sizes(length, ranks)[0]
    if share == length or share % side == 0:
        return None
    return (
        f"each rank would get {share} of its {length} features, which cuts its blocks of {side}; "
        "use smaller blocks, or a mesh of another size"
    )


def cut(
    layer: SparseLayer, axis: int, mesh: DeviceMesh, device: torch.device, source: int | None
) -> Sparsity:
    """This rank's part of the pattern that the rank `source` has, as for the values."""
    whole, rank = layer._known_pattern(), mesh.get_local_rank()
    mask = mask_of(whole).to(device)
    if source is not None:
        mask = collectives.wait(collectives.broadcast(mask, source, mesh))
    lengths, shape = chunk_sizes(whole.shape[axis], mesh.size()), list(whole.shape)
    shape[axis] = lengths[rank]
    part = mask.split([-(-length // whole.block[axis]) for length in lengths], axis)[rank]
    return Sparsity(mask.cpu(), pattern_on(device, part, tuple(shape), whole.block))


def unpack_in_place(layer: SparseLayer) -> None:
    """Give the layer a dense `weight` again. Its class has to change next."""
    blocks = layer.weight_blocks
    matrix = to_matrix(blocks.detach(), layer._pattern())
    weight = (matrix.T if layer._stores_transposed else matrix).contiguous()
    retire(blocks)
    del layer._parameters[BLOCKS], layer._buffers["_pattern_index"]
    layer._parameters = {"weight": nn.Parameter(weight, blocks.requires_grad), **layer._parameters}


def kept_blocks(matrix: Tensor, pattern: Pattern) -> Tensor:
    return _KeptBlocks.apply(matrix, pattern)


def require_covered(key: str, weight: Tensor, sparsity: Sparsity, transposed: bool) -> None:
    """A collective for a DTensor, so that all ranks refuse together."""
    matrix = weight.full_tensor() if isinstance(weight, DTensor) else weight
    if matrix.is_meta or matrix.dim() != 2:
        return
    nonzero = nonzero_blocks(matrix.T if transposed else matrix, sparsity.pattern.block).cpu()
    if nonzero.shape == sparsity.mask.shape and (nonzero & ~sparsity.mask).any():
        raise CheckpointError(
            f"{key} is not zero in the blocks that this sparse layer lacks; give the model the "
            "checkpoint's pattern before lineal.parallelize"
        )


class _KeptBlocks(torch.autograd.Function):
    """Autograd's own backward of an indexing would sort the indices, in case some repeat."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, pattern: Pattern) -> Tensor:
        ctx.pattern = pattern
        return to_blocks(matrix, pattern)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return to_matrix(gradient, ctx.pattern), None
