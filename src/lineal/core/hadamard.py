"""The rotation that spreads outliers: Sylvester's Hadamard matrix on each block of a row.

Entry (i, j) is -1 if `i & j` has an odd number of bits, and else 1. Divided by the root of its
size, the matrix is its own inverse.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def norm(block: int) -> float:
    """What makes a rotation of `sums`. Quantizers fold it into their scales."""
    return 1 / math.sqrt(block or 1)


def rotated(matrix: Tensor, block: int) -> Tensor:
    """In fp32, with a ragged last block padded with zeros. A `block` of 0 rotates nothing."""
    return sums(matrix, block).mul_(norm(block)) if block else matrix.float()


def sums(matrix: Tensor, block: int) -> Tensor:
    """The same with the matrix of 1 and -1, which tensor cores hold exactly.

    These are butterflies, since a matmul's order of sums may depend on the number of rows.
    """
    if block == 0:
        return matrix.float()
    padded = F.pad(matrix, (0, -matrix.shape[1] % block))
    # With the place in a block outermost, each step reads long runs of memory.
    ours, spare = (
        padded.new_empty((block, padded.numel() // block), dtype=torch.float32) for _ in range(2)
    )
    ours.copy_(padded.reshape(ours.shape[::-1]).T)
    for step in range(block.bit_length() - 1):
        shape = block >> step + 1, 2, ours.shape[1] << step
        (first, second), (sums, differences) = (x.view(shape).unbind(1) for x in (ours, spare))
        torch.add(first, second, out=sums)
        torch.sub(first, second, out=differences)
        ours, spare = spare, ours
    return ours.T.reshape(padded.shape)
