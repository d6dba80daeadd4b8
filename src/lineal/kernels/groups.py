"""How kernels read the tables of `lineal.core.groups.Groups`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lineal.core import groups

BLOCK = tl.constexpr(groups.BLOCK)


class Tables(NamedTuple):
    spans: Any
    blocks: Any
    number: Any


def group_arguments(
    tables: groups.Groups | None,
) -> tuple[Tensor | None, Tensor | None, int | None]:
    return (None, None, None) if tables is None else (tables.spans, tables.blocks, tables.number)


@triton.jit
def block_at(tables, block):
    """A block's first row, its end and its group."""
    entry = tables.blocks + 3 * block
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def segment_of(tables, group):
    """Where a group begins in a columnwise copy, and its length there."""
    first, end = tl.load(tables.spans + 3 * group + 1), tl.load(tables.spans + 3 * group + 4)
    return first * BLOCK, (end - first) * BLOCK


@triton.jit
def group_of_rank(tables, rank):
    return tl.load(tables.spans + 3 * rank + 2)


@triton.jit
def rows_in_use(tables):
    return tl.load(tables.spans + 3 * tables.number)


@triton.jit
def blocks_in_use(tables):
    return tl.load(tables.spans + 3 * tables.number + 1)
