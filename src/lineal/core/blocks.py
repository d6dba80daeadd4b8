"""Between a matrix and its kept blocks: block sizes, masks and patterns."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lineal.core.formats import E8M0, Scaling
from lineal.core.operand import Operand
from lineal.core.pattern import BLOCK_SIZES, Pattern, pattern_of
from lineal.core.recipe import Recipe, weight_scaling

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
    """MXFP8's scales and a rotation must stay inside a block, along the rows in forward and the
    columns in backward."""
    scaling = weight_scaling(recipe)
    _require_sparse_form(scaling)
    group = scaling.columns if scaling.power_of_two else scaling.rotation
    if min(block) < group:
        sizes = tuple(size for size in BLOCK_SIZES if size >= group)
        bond = "are rotated together" if scaling.rotation else "share a scale"
        raise ValueError(
            f"blocks of {block[0]}x{block[1]} would cut the groups of {group} that "
            f"{bond} in {recipe.format!r}; use block sides from {sizes}, or an fp8 format"
        )


def _require_sparse_form(scaling: Scaling) -> None:
    if scaling.is_packed:
        raise ValueError(
            f'a weight in {scaling.name!r} cannot be block-sparse; keep it dense, or use "fp8" '
            "(for a frozen one, after lineal.unfreeze)"
        )


def nonzero_blocks(matrix: Tensor, block: tuple[int, int]) -> Tensor:
    """The mask of the blocks that hold anything but zero, NaN included."""
    return block_grid(matrix.detach() != 0, block).any(3).any(2)


def pattern_on(
    device: torch.device, mask: Tensor, shape: tuple[int, ...], block: tuple[int, int]
) -> Pattern:
    """Indexed on the host, which takes one synchronisation where the device takes several."""
    with torch.inference_mode(False):
        return pattern_of(mask.cpu(), (shape[0], shape[1]), block).to(device)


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
    return a[1:] == b[1:] and (a.index is b.index or a.index.equal(b.index.to(a.index.device)))


def block_grid(matrix: Tensor, block: tuple[int, int]) -> Tensor:
    """Pad with zeros and split: [blocks down, blocks across, *block]."""
    (rows, columns), (height, width) = matrix.shape, block
    down, across = -(-rows // height), -(-columns // width)
    if (down * height, across * width) != (rows, columns):
        matrix = F.pad(matrix, (0, across * width - columns, 0, down * height - rows))
    return matrix.reshape(down, height, across, width).transpose(1, 2)


def to_matrix(values: Tensor, pattern: Pattern) -> Tensor:
    """The dense matrix of the kept blocks `values`. Gradients flow through this."""
    (down, across), (height, width) = pattern.grid, pattern.block
    arrays = pattern.arrays()
    blocks = values.new_zeros(down, height, across, width)
    blocks[arrays.rows, :, arrays.columns] = values
    return blocks.view(down * height, across * width)[: pattern.shape[0], : pattern.shape[1]]


def to_blocks(matrix: Tensor, pattern: Pattern) -> Tensor:
    """The kept blocks of a dense matrix, in a new tensor. Gradients flow through this."""
    arrays = pattern.arrays()
    return block_grid(matrix, pattern.block)[arrays.rows, arrays.columns].contiguous()


def of_codes(pattern: Pattern, scaling: Scaling) -> Pattern:
    """The same blocks in the matrix of codes, which a rotation may have padded."""
    return pattern._replace(shape=(pattern.shape[0], scaling.width(pattern.shape[1])))


def dense_operand(operand: Operand) -> Operand:
    """The same values and scales without a pattern."""
    if operand.pattern is None:
        return operand
    return Operand(*_rearranged(operand, to_matrix, operand.pattern), operand.scaling)


def sparse_operand(operand: Operand, pattern: Pattern | None) -> Operand:
    """The kept blocks of a dense operand."""
    if pattern is None:
        return operand
    _require_sparse_form(operand.scaling)
    return Operand(*_rearranged(operand, to_blocks, pattern), operand.scaling, pattern)


def describe(pattern: Pattern) -> str:
    down, across = pattern.grid
    return f"{pattern.kept} of {down * across} blocks of {pattern.block[0]}x{pattern.block[1]}"


def _rearranged(
    operand: Operand, move: Callable[[Tensor, Pattern], Tensor], pattern: Pattern
) -> tuple[Tensor, Tensor | None]:
    """The data and the scales. Only MXFP8's lie by block, one for each `span` columns."""
    data, scale, scaling, _ = operand
    if scale is None:
        return move(data, pattern), None
    if scaling.power_of_two:
        (rows, columns), (height, width), span = pattern.shape, pattern.block, scaling.columns
        narrow = pattern._replace(shape=(rows, -(-columns // span)), block=(height, width // span))
        scale = move(scale.view(torch.uint8), narrow).view(E8M0)
    return move(data.view(torch.uint8), of_codes(pattern, scaling)).view(data.dtype), scale
