"""torch's BSR tensors as kept blocks and patterns. Their indices are validated once."""

import math

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lineal.core.blocks import pattern_on
from lineal.core.formats import require_float_dtype
from lineal.core.pattern import BLOCK_SIZES, Pattern

_KNOWN = WeakIdKeyDictionary()


def is_bsr(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.sparse_bsr


def block_of(bsr: Tensor) -> tuple[int, int]:
    height, width = bsr.values().shape[-2:]
    return height, width


def unpack(bsr: Tensor, name: str) -> tuple[Tensor, Pattern]:
    """The kept blocks of a matrix, through which gradients flow, and its pattern."""
    if bsr.dim() != 2:
        raise ValueError(f"{name} has shape {tuple(bsr.shape)}; it must be a matrix [N, K]")
    return bsr.values(), patterns(bsr, name)[0]


def patterns(bsr: Tensor, name: str) -> list[Pattern]:
    """The pattern of each matrix of the batch, remembered until `bsr` is written to."""
    version = None if bsr.is_inference() else bsr._version
    stamp = (version, bsr.shape, bsr.col_indices().data_ptr(), bsr.col_indices().shape)
    known = _KNOWN.get(bsr)
    if known is None or known[0] != stamp:
        masks, block = checked_masks(bsr, name), block_of(bsr)
        if any(side not in BLOCK_SIZES for side in block):
            raise ValueError(
                f"{name} has blocks of {block[0]}x{block[1]}, but each side must be one of "
                f"{BLOCK_SIZES}; regroup them with lineal.sparse.pack({name}, block)"
            )
        found = [pattern_on(bsr.device, mask, bsr.shape[-2:], block) for mask in masks]
        known = _KNOWN[bsr] = stamp, found
    return known[1]


def checked_masks(bsr: Tensor, name: str) -> Tensor:
    """[matrices, blocks down, blocks across], on the host. torch checks none of this by default."""
    require_float_dtype(name, bsr.dtype)
    batch, values = bsr.shape[:-2], bsr.values()
    if bsr.dense_dim() or values.dim() != len(batch) + 3:
        raise ValueError(
            f"{name} has values of shape {tuple(values.shape)}; one matrix needs "
            "[blocks, rows, columns], with no dense dimension"
        )
    (rows, columns), (kept, height, width) = bsr.shape[-2:], values.shape[-3:]
    if not height or not width or rows % height or columns % width:
        raise ValueError(
            f"{name} is {rows}x{columns}, which its blocks of {height}x{width} do not divide; "
            "pass the dense matrix to lineal.sparse.pack"
        )
    count, down, across = math.prod(batch), rows // height, columns // width
    starts, indices = bsr.crow_indices().cpu().long(), bsr.col_indices().cpu().long()
    shapes = (starts.shape, indices.shape, values.shape[:-3])
    if shapes != ((*batch, down + 1), (*batch, kept), batch):
        raise ValueError(
            f"{name} has row pointers of shape {tuple(starts.shape)} and column indices of shape "
            f"{tuple(indices.shape)}, but its values of shape {tuple(values.shape)} need "
            f"{(*batch, down + 1)} and {(*batch, kept)}"
        )
    starts, indices = starts.reshape(count, down + 1), indices.reshape(count, kept)
    if (starts[:, 0] != 0).any() or (starts[:, -1] != kept).any() or (starts.diff() < 0).any():
        raise ValueError(
            f"the row pointers of {name} must rise from 0 to its {kept} blocks and never fall; "
            "rebuild it, as with to_sparse_bsr"
        )
    outside = indices[(indices < 0) | (indices >= across)]
    if len(outside):
        raise ValueError(
            f"{name} has the column index {int(outside[0])}, but only {across} block columns; "
            "rebuild it, as with to_sparse_bsr"
        )
    places = torch.repeat_interleave(starts.diff().flatten()) * across + indices.flatten()
    if (places.diff() <= 0).any():
        raise ValueError(
            f"the column indices of {name} must rise within each row; sort its blocks, and sum "
            "those that repeat"
        )
    masks = places.new_zeros(count * down * across, dtype=torch.bool)
    return masks.index_fill_(0, places, True).view(count, down, across)
