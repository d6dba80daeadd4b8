"""`bsr_dense_mm`: a block-sparse matrix times a dense one, with batch dimensions."""

import math

import torch
from torch import Tensor

from lineal.core.formats import require_float_tensor
from lineal.core.pattern import Pattern
from lineal.core.recipe import as_recipe
from lineal.nn import chain
from lineal.nn.bsr import patterns
from lineal.nn.sparse_weight import is_packed, unpack
from lineal.nn.weight import weight_of


def bsr_dense_mm(bsr: Tensor, dense: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`bsr @ dense`, for torch BSR or packed [..., N, K] and dense [..., K, M], with gradients.

    Batch dimensions broadcast. It takes one kernel for each matrix of `bsr`. The kernels want K
    contiguous and give N contiguous, so the result is a transposed view, unless `out` is given.
    """
    batch = _checked_batch(bsr, dense)
    if bsr.dim() == 2:
        result = _product(*unpack(bsr, "bsr"), dense)
    else:
        result = _batched_product(bsr, dense, batch)
    if out is None:
        return result
    require_float_tensor("out", out)
    if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
        raise ValueError(
            f"out is {out.dtype} of shape {tuple(out.shape)} on {out.device}, but the product is "
            f"{result.dtype} of shape {tuple(result.shape)} on {result.device}"
        )
    return out.copy_(result)


def _product(blocks: Tensor, pattern: Pattern, dense: Tensor) -> Tensor:
    return chain.run(dense.mT, [weight_of(blocks, None, as_recipe("none"), pattern)]).mT


def _batched_product(bsr: Tensor, dense: Tensor, batch: torch.Size) -> Tensor:
    """Each sparse matrix takes, at once, all the dense ones that it is broadcast against."""
    found, shape = patterns(bsr, "bsr"), (*batch, bsr.shape[-2], dense.shape[-1])
    if math.prod(batch) == 0:
        return dense.new_empty(shape)
    own = (1,) * (len(batch) + 2 - bsr.dim()) + tuple(bsr.shape[:-2])
    varying = [dim for dim, length in enumerate(own) if length != 1]
    front = list(range(len(varying)))
    grouped = dense.expand(*batch, -1, -1).movedim(varying, front)
    groups = grouped.reshape(len(found), *grouped.shape[len(varying) :])
    blocks = bsr.values().flatten(0, -4)
    products = [_product(*parts).mT for parts in zip(blocks, found, groups, strict=True)]
    return (
        torch.stack(products).view(*grouped.shape[:-2], *shape[:-3:-1]).movedim(front, varying).mT
    )


def _checked_batch(bsr: Tensor, dense: Tensor) -> torch.Size:
    if not is_packed(bsr):
        found = f"{bsr.layout} tensor" if isinstance(bsr, Tensor) else type(bsr).__name__
        raise TypeError(f"bsr is a {found}; pass what to_sparse_bsr or lineal.sparse.pack returns")
    require_float_tensor("dense", dense)
    shapes = f"bsr has shape {tuple(bsr.shape)} and dense {tuple(dense.shape)}"
    if dense.dim() < 2 or dense.shape[-2] != bsr.shape[-1]:
        raise ValueError(f"{shapes}; dense must be [..., {bsr.shape[-1]}, M]")
    if bsr.dtype != dense.dtype:
        raise TypeError(f"bsr is {bsr.dtype} but dense is {dense.dtype}; cast one of them")
    if bsr.device != dense.device:
        raise ValueError(f"bsr is on {bsr.device} but dense is on {dense.device}; move one of them")
    try:
        return torch.broadcast_shapes(bsr.shape[:-2], dense.shape[:-2])
    except RuntimeError as error:
        raise ValueError(f"{shapes}; their batch dimensions must be equal or 1") from error
