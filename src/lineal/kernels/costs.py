"""What a Hopper matmul of up to a few waves takes: a model, fitted to `scripts/time_plans.py`.

On an H100 SXM it is off by 6 % in the mean.
"""

from typing import NamedTuple


class Rates(NamedTuple):
    """In nanoseconds, for one way to bring a weight to the tensor cores."""

    weights: float
    """For 128 x 128 of them."""
    token: float
    """To multiply those by one token."""
    start: float
    """Of the whole call, with its quantizer and any other pass."""


RATES = {
    "tiled": Rates(80, 2.21, 3700),
    "tiled in blocks": Rates(135, 2.46, 3800),
    "bytes": Rates(115, 2.39, 3950),
    "blocks": Rates(295, 4.06, 3750),
    "shifted": Rates(505, 3.18, 10150),
    "four to eight": Rates(495, 2.90, 2850),
    "eight to sixteen": Rates(365, 3.85, 1550),
    "scaled to sixteen": Rates(580, 4.65, 5350),
    "four to sixteen": Rates(625, 4.29, 1150),
}
REBASING = 8000
"""What the passes and the second launch add to a tiled MXFP8 matmul."""
_MEMORY, _CACHE = 3000, 10500
"""Bytes in a nanosecond."""
_FEEDING, _FINISHING = 0.46, 5.4
"""Nanoseconds for a token's 128 bytes in each step, and for its 128 results."""
_MEETING, _EXCHANGING = 650, 23.9
"""What splitting K adds to a tile, and to each of those results."""
_TWINS = 0.88
"""The share of their time that two programs take if they run side by side."""


class Work(NamedTuple):
    """A plan and its shape, as the model sees them."""

    tile_m: int
    tile_n: int
    programs: int
    steps: float
    splits: bool
    has_twins: bool
    token_bytes: int
    weight_bytes: float
    """Of one element."""
    weights: int


def nanoseconds(work: Work, rates: Rates, multiprocessors: int) -> float:
    """The slowest of the programs, the memory and the cache sets the pace."""
    share, waves = work.tile_n / 128, -(-work.programs // multiprocessors)
    step = share * (rates.weights**2 + (rates.token * work.tile_m) ** 2) ** 0.5
    step += _FEEDING * work.tile_m * work.token_bytes
    step *= _TWINS if work.has_twins and waves > 1 else 1
    ending = work.tile_m * share * (_FINISHING + _EXCHANGING * work.splits) + _MEETING * work.splits
    stage = 128 * (work.tile_m * work.token_bytes + work.tile_n * work.weight_bytes)
    limits = (
        waves * (work.steps * step + ending),
        work.weights * work.weight_bytes / _MEMORY,
        work.programs * work.steps * stage / _CACHE,
    )
    return rates.start + float(sum(limit**4 for limit in limits) ** 0.25)
