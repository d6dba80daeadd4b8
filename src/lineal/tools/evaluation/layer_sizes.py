"""Which layers are too small to gain speed: measured on a GPU, estimated elsewhere."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lineal.model.explanation import Row
from lineal.tools.evaluation.speed import Pair, time_layer

# What an H100 sustains in large matmuls of 16 and of 8 bits, and in a copy within its memory.
_H100_PLAIN_FLOPS, _H100_QUANTIZED_FLOPS = 770e12, 1250e12
_H100_BYTES_A_SECOND = 2.97e12
_QUANTIZER_SECONDS = 4e-6
"""Beside its traffic. Fitted to a frozen 4096 x 4096 layer on 128 and 256 tokens."""


class LayerShape(NamedTuple):
    """The converted layers of one shape."""

    out_features: int
    in_features: int
    layers: list[str]
    too_small: bool
    speedup: float | None
    """Of the frozen layer over the original; None where `too_small` is an estimate."""
    experts: int | None = None
    """For modules of experts, which go by the shape of their first stack."""


def estimate_shapes(rows: Iterable[Row], tokens: int, top: int = 1) -> list[LayerShape]:
    """Each token goes to `top` experts."""
    shapes = []
    for shape, names in _by_shape(rows).items():
        *stack, n, k = shape
        too_small = estimated_speedup([shape], tokens, top) <= 1
        shapes.append(LayerShape(n, k, names, too_small, None, *stack))
    return shapes


def measure_shapes(rows: Iterable[Row], tokens: int, top: int, models: Pair) -> list[LayerShape]:
    """Experts are timed with a uniform routing."""
    shapes = []
    for (*stack, n, k), names in _by_shape(rows).items():
        original, frozen = (model.get_submodule(names[0]) for model in models)
        weight = next(original.parameters())
        inputs = [weight.new_empty(tokens, k).normal_()]
        if stack:
            shares, index = weight.new_empty(tokens, *stack).uniform_().topk(top)
            inputs += index, shares
        speedup = time_layer((original, frozen), *inputs).speedup
        shapes.append(LayerShape(n, k, names, speedup <= 1, speedup, *stack))
    return shapes


def estimated_speedup(
    shapes: Iterable[Sequence[int]], tokens: int, top: int, widening: float = 1
) -> float:
    """Of all these layers, frozen, on an H100. A matmul runs at the limit of arithmetic or of
    memory, whichever is slower, and a quantized one comes after a pass over its input."""
    plain = quantized = 0.0
    for *stack, rows, columns in shapes:
        m, n, k = tokens * (top if stack else 1), rows * widening, columns * widening
        weights = min(m, math.prod(stack)) * n * k
        plain += _seconds(2 * m * n * k / _H100_PLAIN_FLOPS, 2 * (m * k + weights + m * n))
        quantized += _seconds(2 * m * n * k / _H100_QUANTIZED_FLOPS, m * k + weights + 2 * m * n)
        quantized += _seconds(0, 3 * m * k) + _QUANTIZER_SECONDS
    return plain / quantized


def _seconds(arithmetic: float, moved_bytes: float) -> float:
    return max(arithmetic, moved_bytes / _H100_BYTES_A_SECOND)


def _by_shape(rows: Iterable[Row]) -> dict[tuple[int, ...], list[str]]:
    groups: dict[tuple[int, ...], list[str]] = {}
    for row in rows:
        groups.setdefault(row.shape, []).append(row.name)
    return groups
