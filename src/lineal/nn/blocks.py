"""Block sizes and block masks: how they are checked, and how they become patterns."""

import torch
from torch import Tensor

from lineal.core.pattern import BLOCK_SIZES, Pattern, pattern_of
from lineal.core.recipe import Recipe, weight_scaling
from lineal.core.sparse_reference import block_grid

Block = int | tuple[int, int]
"""The side of a square block, or its extents along out_features and in_features."""


def checked_block(block: object, name: str = "block") -> tuple[int, int]:
    sides = tuple(block) if isinstance(block, tuple | list) else (block, block)
    if len(sides) != 2 or any(type(side) is not int for side in sides):
        raise TypeError(f"{name} is {block!r}; pass an integer, or a pair of them")
    if any(side not in BLOCK_SIZES for side in sides):
        raise ValueError(f"{name} is {block!r}, but each side must be one of {BLOCK_SIZES}")
    return sides[0], sides[1]


def require_block_fits(block: tuple[int, int], recipe: Recipe) -> None:
    """MXFP8 keeps its scales by block, along the rows in forward and the columns in backward."""
    scaling = weight_scaling(recipe)
    if scaling.power_of_two and min(block) < scaling.columns:
        sizes = tuple(size for size in BLOCK_SIZES if size >= scaling.columns)
        raise ValueError(
            f"blocks of {block[0]}x{block[1]} would cut the groups of {scaling.columns} that "
            f"share a scale in {recipe.format!r}; use block sides from {sizes}, or an fp8 format"
        )


def nonzero_blocks(matrix: Tensor, block: tuple[int, int]) -> Tensor:
    """The mask of the blocks that hold anything but zero, NaN included."""
    return block_grid(matrix.detach() != 0, block).any(3).any(2)


def pattern_on(
    device: torch.device, mask: Tensor, shape: tuple[int, ...], block: tuple[int, int]
) -> Pattern:
    """Indexed on the host, which takes one synchronisation where the device takes several."""
    with torch.inference_mode(False):
        pattern = pattern_of(mask.cpu(), (shape[0], shape[1]), block)
        return pattern._replace(index=pattern.index.to(device))


def mask_of(pattern: Pattern) -> Tensor:
    """True for each kept block."""
    arrays = pattern.arrays()
    mask = pattern.index.new_zeros(pattern.grid, dtype=torch.bool)
    return mask.index_put_((arrays.rows, arrays.columns), mask.new_ones(()))


def covers(pattern: Pattern, matrix: Tensor) -> bool:
    """Whether `matrix` is zero in every absent block."""
    nonzero = nonzero_blocks(matrix, pattern.block)
    return not (nonzero & ~mask_of(pattern).to(nonzero.device)).any()


def same_pattern(a: Pattern, b: Pattern) -> bool:
    return a[1:] == b[1:] and (a.index is b.index or torch.equal(a.index, b.index))
