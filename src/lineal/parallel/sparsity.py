"""Block-sparse layers over several ranks.

Ranks keep different numbers of blocks, which no DTensor can describe. So the Parameter is the
dense matrix, as FSDP2 and distributed checkpoints need it, and each call takes its kept blocks.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh

from lineal import collectives
from lineal.core.blocks import mask_of, pattern_on, to_blocks, to_matrix
from lineal.core.pattern import Pattern
from lineal.nn.sparse_weight import wrap
from lineal.nn.sparsity import make_dense
from lineal.parallel.replicas import retire
from lineal.parallel.shards import chunk_sizes


def cut_obstacle(layer: Any, axis: int, ranks: int) -> str | None:
    """`axis` is that of the [N, K] weight along which the ranks share it."""
    pattern = layer._pattern
    length, side = pattern.shape[axis], pattern.block[axis]
    share = chunk_sizes(length, ranks)[0]
    if share == length or share % side == 0:
        return None
    return (
        f"each rank would get {share} of its {length} features, which cuts its blocks of {side}; "
        "use smaller blocks, or a mesh of another size"
    )


def cut(
    layer: Any, axis: int, mesh: DeviceMesh, device: torch.device, source: int | None
) -> Pattern:
    """This rank's part of the pattern that the rank `source` has, as for the values."""
    whole, rank = layer._pattern, mesh.get_local_rank()
    mask = mask_of(whole).to(device)
    if source is not None:
        mask = collectives.wait(collectives.broadcast(mask, source, mesh))
    lengths, shape = chunk_sizes(whole.shape[axis], mesh.size()), list(whole.shape)
    shape[axis] = lengths[rank]
    part = mask.split([-(-length // whole.block[axis]) for length in lengths], axis)[rank]
    return pattern_on(device, part, tuple(shape), whole.block)


def unpack_in_place(layer: Any) -> None:
    """Give the layer a dense `weight` again. Its class has to change next."""
    blocks = layer.weight_blocks
    matrix = to_matrix(blocks.detach(), layer._pattern)
    weight = (matrix.T if layer._stores_transposed else matrix).contiguous()
    retire(blocks)
    make_dense(layer, nn.Parameter(weight, blocks.requires_grad))


def packed(weight: Tensor, pattern: Pattern | None, transposed: bool) -> Tensor:
    if pattern is None:
        return weight
    return wrap(_KeptBlocks.apply(weight.T if transposed else weight, pattern), pattern)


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
