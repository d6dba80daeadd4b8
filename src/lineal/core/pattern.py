"""Which blocks of a matrix are kept."""

from typing import NamedTuple

import torch
from torch import Tensor

BLOCK_SIZES = (16, 32, 64, 128)
_BAND_ROWS = 16
"""At half density, the 132 blocks that an H100 works on at once then form a square."""


class Pattern(NamedTuple):
    """The kept blocks of a matrix, indexed from both sides. Kernels trust it unchecked.

    Blocks are stored in the row-major order of the matrix that `pattern_of` was given. The
    transpose keeps that order and shares `index`.
    """

    index: Tensor  # type: ignore[assignment]
    """int32, six numbers a block: of `PatternArrays`, the rows and the walk, and then the last
    four for the matrix and for its transpose. The matrix's entries are in the order of its
    slots, so one array serves as both kinds of columns."""
    shape: tuple[int, int]
    block: tuple[int, int]
    transposed: bool = False

    @property
    def T(self) -> "Pattern":
        (n, k), (height, width) = self.shape, self.block
        return Pattern(self.index, (k, n), (width, height), not self.transposed)

    @property
    def grid(self) -> tuple[int, int]:
        """Blocks down and across. A ragged last block is stored whole, padded with zeros."""
        return -(-self.shape[0] // self.block[0]), -(-self.shape[1] // self.block[1])

    @property
    def kept(self) -> int:
        return (self.index.shape[0] - 2 * sum(self.grid) - 2) // 6

    @property
    def density(self) -> float:
        down, across = self.grid
        return self.kept / max(down * across, 1)

    @property
    def offset(self) -> int:
        """Where this side's arrays begin in `index`."""
        return 4 * self.kept + 2 * self.grid[1] + 1 if self.transposed else 2 * self.kept

    def to(self, device: torch.device | str) -> "Pattern":
        return self if self.index.device == device else self._replace(index=self.index.to(device))

    def arrays(self) -> "PatternArrays":
        down, kept = self.grid[0], self.kept
        rows, walk, columns = self.index.narrow(0, 0, 3 * kept).split([kept] * 3)
        if self.transposed:
            rows, columns = columns, rows
        side = self.index.narrow(0, self.offset, 2 * kept + 2 * down + 1)
        return PatternArrays(rows, columns, walk, *side.split([kept, kept, down + 1, down]))


class PatternArrays(NamedTuple):
    """One side of a pattern. A block's slot is where it is stored, and its entry is its place in
    this side's row-major order."""

    rows: Tensor
    """By slot, as are the columns."""
    columns: Tensor
    walk: Tensor
    """The slots in bands of rows, column by column, so that neighbours share operands in L2."""
    entry_columns: Tensor
    entry_slots: Tensor
    starts: Tensor
    """Block row r has the entries from starts[r] up to starts[r + 1]."""
    order: Tensor
    """The block rows from the longest to the shortest, by which kernels share out their work."""


def pattern_of(mask: Tensor, shape: tuple[int, int], block: tuple[int, int]) -> Pattern:
    """The pattern of a boolean mask with one entry a block. It is valid by construction."""
    slots = mask.flatten().cumsum(0).view(mask.shape) - 1
    sides = []
    for side, side_slots in ((mask, slots), (mask.T, slots.T)):
        lengths = side.sum(1)
        rows, columns = side.nonzero(as_tuple=True)
        starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        order = lengths.argsort(descending=True, stable=True)
        sides += [columns, side_slots[rows, columns], starts, order]
    rows, columns = mask.nonzero(as_tuple=True)
    walk = (rows // _BAND_ROWS * mask.shape[1] + columns).argsort(stable=True)
    return Pattern(torch.cat([rows, walk, *sides]).int(), shape, block)
