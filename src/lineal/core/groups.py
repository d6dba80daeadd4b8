"""Rows in groups whose sizes only the device knows, as the tokens of each expert are.

A group's rows form blocks of `BLOCK`, of which the last may be short. A rowwise copy has no gaps.
A columnwise copy, whose sums run along the rows, gives each block `BLOCK` columns and pads with
zeros; scales that span a whole segment have a column for each group.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 128


class Groups(NamedTuple):
    spans: Tensor
    """int32 [groups + 1, 3]. Two columns have the first row and the first block of each group, and
    then the totals. The third lists the groups by their blocks, the most first.

    Ends that made no sense leave no block, and a total of -1 rows."""
    blocks: Tensor
    """int32 [most blocks, 3]: the first row, the end and the group; zeros for one not in use."""

    @property
    def number(self) -> int:
        return self.spans.shape[0] - 1


class Routing(NamedTuple):
    """Tokens sorted by expert, stably. A slot is an entry of the flattened index [tokens, top].

    Slots without an expert come after every group.
    """

    groups: Groups
    tokens: Tensor
    """The token of each row."""
    slots: Tensor
    places: Tensor
    """[tokens, top]: the row of each slot, or -1 if its index was out of range."""


class Rows(NamedTuple):
    """Grouped rows that need not have been written: a quantizer computes them from `matrix`."""

    matrix: Tensor
    tokens: Tensor | None = None
    """With these, row r is `matrix[tokens[r]]`."""
    places: Tensor | None = None
    """They come with `tokens`; see `Routing`."""
    activation: str = ""
    """With one, `matrix` is gate and up side by side, and row r is their gated product times
    `weights[slots[r]]`. The gate's width is a multiple of `BLOCK`."""
    weights: Tensor | None = None
    slots: Tensor | None = None
    dh: Tensor | None = None
    """With that product's gradient, the rows are the gradient of `matrix`."""
    with_product: bool = False
    """The columnwise copy of that gradient goes on with the product, from the same pass."""

    @property
    def results(self) -> int:
        """The matrices that are computed side by side."""
        return 1 if self.dh is None else 2 + self.with_product

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = math.prod(self.matrix.shape[:-1]), self.matrix.shape[-1]
        columns = columns // 2 * self.results if self.activation else columns
        return rows if self.tokens is None else self.tokens.shape[0], columns


def empty_groups(number: int, rows: int, device: torch.device) -> Groups:
    most = torch.sym_min(rows // BLOCK + number, rows)
    return Groups(
        torch.empty((number + 1, 3), dtype=torch.int32, device=device),
        torch.empty((most, 3), dtype=torch.int32, device=device),
    )


def padded_columns(rows: Rows, groups: Groups) -> Tensor:
    """The unquantized columnwise copy of rows that have no activation."""
    row = groups.blocks[:, :1] + torch.arange(BLOCK, device=rows.matrix.device)
    is_padding = (row >= groups.blocks[:, 1:2]).flatten()
    row = row.flatten().masked_fill(is_padding, 0)
    picked = rows.matrix[row if rows.tokens is None else rows.tokens[row]]
    return picked.masked_fill_(is_padding[:, None], 0).T
