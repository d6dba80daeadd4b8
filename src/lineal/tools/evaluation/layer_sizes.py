"""Which layers are too small to gain speed: measured on a GPU, estimated elsewhere."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from lineal.model.explanation import Row
from lineal.tools.evaluation.speed import time_layer

LAUNCH_BOUND_MICROSECONDS = 40
"""A bf16 matmul that is shorter saves less than the launches of a quantized layer cost."""

# What an H100 sustains in cuBLAS's bf16 matmuls, and in a copy within its memory.
_H100_FLOPS = 770e12
_H100_BYTES_A_SECOND = 2.97e12


class LayerShape(NamedTuple):
    """The converted layers of one shape."""

    out_features: int
    in_features: int
    layers: list[str]
    too_small: bool
    speedup: float | None
    """Of the frozen layer over the original; None where `too_small` is an estimate."""


def estimate_shapes(rows: Iterable[Row], tokens: int) -> list[LayerShape]:
    return [
        LayerShape(n, k, names, h100_microseconds(tokens, n, k) < LAUNCH_BOUND_MICROSECONDS, None)
        for (n, k), names in _by_shape(rows).items()
    ]


def measure_shapes(
    rows: Iterable[Row], tokens: int, original: nn.Module, frozen: nn.Module
) -> list[LayerShape]:
    shapes = []
    for (n, k), names in _by_shape(rows).items():
        layers = original.get_submodule(names[0]), frozen.get_submodule(names[0])
        speedup = time_layer(layers, tokens, k).speedup
        shapes.append(LayerShape(n, k, names, speedup <= 1, speedup))
    return shapes


def h100_microseconds(m: int, n: int, k: int) -> float:
    """The time of a bf16 matmul at the limit of arithmetic or of memory, whichever is slower."""
    moved_bytes = 2 * (m * k + n * k + m * n)
    return 1e6 * max(2 * m * n * k / _H100_FLOPS, moved_bytes / _H100_BYTES_A_SECOND)


def _by_shape(rows: Iterable[Row]) -> dict[tuple[int, ...], list[str]]:
    groups: dict[tuple[int, ...], list[str]] = {}
    for row in rows:
        groups.setdefault(row.shape, []).append(row.name)
    return groups
