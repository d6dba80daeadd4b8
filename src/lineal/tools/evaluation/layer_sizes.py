"""Which layers are too small to gain speed: measured on a GPU, estimated elsewhere."""

from collections.abc import Iterable
from typing import NamedTuple

from lineal.model.explanation import Row
from lineal.tools.evaluation.speed import Pair, time_layer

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
    experts: int | None = None
    """For modules of experts, which go by the shape of their first stack."""


def estimate_shapes(rows: Iterable[Row], tokens: int, top: int = 1) -> list[LayerShape]:
    """Each token goes to `top` experts."""
    shapes = []
    for (*stack, n, k), names in _by_shape(rows).items():
        time = h100_microseconds(tokens * (top if stack else 1), n, k, *stack)
        shapes.append(LayerShape(n, k, names, time < LAUNCH_BOUND_MICROSECONDS, None, *stack))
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


def h100_microseconds(m: int, n: int, k: int, experts: int = 1) -> float:
    """The time of a bf16 matmul at the limit of arithmetic or of memory, whichever is slower."""
    moved_bytes = 2 * (m * k + min(m, experts) * n * k + m * n)
    return 1e6 * max(2 * m * n * k / _H100_FLOPS, moved_bytes / _H100_BYTES_A_SECOND)


def _by_shape(rows: Iterable[Row]) -> dict[tuple[int, ...], list[str]]:
    groups: dict[tuple[int, ...], list[str]] = {}
    for row in rows:
        groups.setdefault(row.shape, []).append(row.name)
    return groups
