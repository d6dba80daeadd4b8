"""From what size a model that is too small to gain speed would gain."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from lineal.tools.evaluation.layer_sizes import estimated_speedup
from lineal.tools.evaluation.speed import Timing

LAYERS = "layers"
"""The work of an estimate: the converted layers alone, frozen."""
_BATCH_FACTORS = (2, 4, 8)
_WIDTH_STEP, _WIDEST = 128, 16384


class BreakEven(NamedTuple):
    """A work that gains nothing as it is, and one way to grow it."""

    work: str
    measured: bool
    """Otherwise it is an estimate for an H100."""
    size: str
    """Either "tokens" in a batch, or the model's "width", with which all its layers grow."""
    gains_from: int | None
    """The first size tried that gains, if one does."""
    tried_up_to: int


def estimate(shapes: Sequence[Sequence[int]], tokens: int, top: int, width: int) -> list[BreakEven]:
    """Nothing if the layers together gain already."""
    speedup = partial(estimated_speedup, shapes, top=top)
    if not shapes or speedup(tokens) > 1:
        return []
    widths = range((width // _WIDTH_STEP + 1) * _WIDTH_STEP, _WIDEST + 1, _WIDTH_STEP)
    batches = [tokens * factor for factor in _BATCH_FACTORS]
    wider = next((each for each in widths if speedup(tokens, widening=each / width) > 1), None)
    longer = next((each for each in batches if speedup(each) > 1), None)
    return [
        BreakEven(LAYERS, False, "width", wider, _WIDEST),
        BreakEven(LAYERS, False, "tokens", longer, batches[-1]),
    ]


def measure(
    work: str, timing: Timing | None, time: Callable[[Tensor], Timing | None], batch: Tensor
) -> list[BreakEven]:
    """If `timing` of `batch` is no gain, times larger batches until one is, or does not fit."""
    if timing is None or timing.speedup > 1:
        return []
    tried = timing.tokens
    for factor in _BATCH_FACTORS:
        if (larger := time(batch.repeat(factor, 1))) is None:
            break
        tried = larger.tokens
        if larger.speedup > 1:
            return [BreakEven(work, True, "tokens", tried, tried)]
    return [BreakEven(work, True, "tokens", None, tried)]
