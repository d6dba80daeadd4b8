"""How kernels read one side of a `lineal.pattern.Pattern`."""

from typing import Any, NamedTuple

import triton
from torch import Tensor

from lineal.pattern import Pattern

PATTERN_SIZES = ["pattern_offset", "block_rows", "kept"]
"""Kernel arguments that must not cause a compile when a pattern changes."""


class Arrays(NamedTuple):
    """Pointers to the fields of `lineal.pattern.PatternArrays`."""

    starts: Any
    order: Any
    rows: Any
    columns: Any
    slots: Any
    walk: Any


def pattern_arguments(pattern: Pattern | None) -> tuple[Tensor | None, int, int, int]:
    if pattern is None:
        return None, 0, 0, 0
    return pattern.index, pattern.offset, pattern.grid[0], pattern.kept


@triton.jit
def pattern_arrays(index, offset, block_rows, kept):
    starts = index + offset
    rows = starts + 2 * block_rows + 1
    order = starts + block_rows + 1
    return Arrays(starts, order, rows, rows + kept, rows + 2 * kept, rows + 3 * kept)
