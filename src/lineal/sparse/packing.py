"""`pack`: from a dense or BSR matrix to its kept blocks."""

import torch
from torch import Tensor

from lineal.core.blocks import Block, checked_block, nonzero_blocks, pattern_on, to_blocks
from lineal.core.formats import require_float_tensor
from lineal.core.pattern import BLOCK_SIZES
from lineal.nn import bsr
from lineal.nn.sparse_weight import PackedWeight, is_packed, unpack, wrap

DEFAULT_BLOCK = 64


def pack(weight: Tensor, block: Block | None = None, *, mask: Tensor | None = None) -> PackedWeight:
    """A copy of the matrix `weight` without its zero blocks. Gradients flow back to `weight`.

    Args:
        weight: dense, torch BSR or packed already.
        block: 16, 32, 64 or 128, or a pair of them. By default a sparse weight's own, else 64.
        mask: True for each block to keep, zero or not. Packing never changes a value, so the
            other blocks must be zero.
    """
    own = _own_block(weight)
    sides = (own or checked_block(DEFAULT_BLOCK)) if block is None else checked_block(block)
    if sides == own and mask is None:
        blocks, pattern = unpack(weight, "weight")
        return wrap(blocks.clone(memory_format=torch.contiguous_format), pattern)
    if bsr.is_bsr(weight):
        bsr.checked_masks(weight, "weight")
    matrix = weight.to_dense() if is_packed(weight) else weight
    require_float_tensor("weight", matrix)
    if matrix.dim() != 2:
        raise ValueError(f"weight has shape {tuple(matrix.shape)}; it must be a matrix [N, K]")
    if matrix.is_meta:
        raise ValueError("weight is on the meta device, so its zeros are unknown; load it first")
    nonzero = nonzero_blocks(matrix, sides).cpu()
    kept = nonzero if mask is None else _checked_mask(mask, nonzero)
    pattern = pattern_on(matrix.device, kept, matrix.shape, sides)
    return wrap(to_blocks(matrix, pattern), pattern)


def _own_block(weight: object) -> tuple[int, int] | None:
    if isinstance(weight, PackedWeight):
        return weight.block
    if isinstance(weight, Tensor) and bsr.is_bsr(weight):
        block = bsr.block_of(weight)
        return block if all(side in BLOCK_SIZES for side in block) else None
    return None


def _checked_mask(mask: object, nonzero: Tensor) -> Tensor:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        found = mask.dtype if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise TypeError(f"mask is {found}; pass a torch.bool tensor")
    if mask.shape != nonzero.shape:
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}; pass one entry a block, {tuple(nonzero.shape)}"
        )
    lost = (nonzero & ~mask.cpu()).nonzero()
    if len(lost):
        raise ValueError(
            f"mask drops {len(lost)} blocks that are not zero, the first at {lost[0].tolist()}; "
            "pack never changes a value, so zero them first, or train with lineal.sparse.Pruner"
        )
    return mask
