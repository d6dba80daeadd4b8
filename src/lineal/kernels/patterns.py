"""How kernels read one side of a `lineal.core.pattern.Pattern`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lineal.core.pattern import Pattern

PATTERN_SIZES = ["pattern_offset", "block_rows", "kept"]
"""Kernel arguments that must not cause a compile when a pattern changes."""


class Arrays(NamedTuple):
    """Pointers to the fields of `lineal.core.pattern.PatternArrays`."""

    rows: Any
    columns: Any
    walk: Any
    entry_columns: Any
    entry_slots: Any
    starts: Any
    order: Any


def pattern_arguments(pattern: Pattern | None) -> tuple[Tensor | None, int, int, int]:
    if pattern is None:
        return None, 0, 0, 0
    return pattern.index, pattern.offset, pattern.grid[0], pattern.kept


@triton.jit
def pattern_arrays(index, offset, block_rows, kept):
    # The transpose swaps the rows, which come first, with the columns.
    rows = tl.where(offset == 2 * kept, 0, 2 * kept)
    entries = index + offset
    starts = entries + 2 * kept
    return Arrays(
        index + rows,
        index + (2 * kept - rows),
        index + kept,
        entries,
        entries + kept,
        starts,
        starts + block_rows + 1,
    )
