"""What a Hopper matmul of up to a few waves takes: a model, fitted to `scripts/time_plans.py`.

On an H100 SXM it is off by 7 % in the mean.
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
    "tiled": Rates(110, 1.25, 4300),
    "tiled in blocks": Rates(155, 1.84, 3350),
    "bytes": Rates(155, 1.23, 3100),
    "blocks": Rates(190, 2.96, 3150),
    "shifted": Rates(260, 2.16, 4300),
    "four to eight": Rates(270, 2.00, 2750),
    "eight to sixteen": Rates(285, 2.59, 150),
    "scaled to sixteen": Rates(350, 2.60, 900),
    "four to sixteen": Rates(400, 2.37, 700),
}
REBASING = 8000
"""What the passes and the second launch add to a tiled MXFP8 matmul."""
_MEMORY = 2580
"""Bytes in a nanosecond."""
_FEEDING, _FINISHING = 0.49, 955
"""Nanoseconds for a token's 128 bytes in each step, and for a tile's end."""
_MEETING, _EXCHANGING = 655, 13
"""What splitting K adds to a tile, and to each token's 128 results."""
_CROWDING = 0.37
"""What a wave takes more if it fills the GPU, whose power and cache the programs share."""
_TWINS, _LONE_TWIN = 0.75, 1.2
"""The share of their time that two programs take side by side, and one with so few stages."""


class Work(NamedTuple):
    """A plan and its shape, as the model sees them."""

    tile_m: int
    tile_n: int
    programs: int
    steps: float
    splits: bool
    has_twins: bool
    token_bytes: int
    weight_bytes: int


def nanoseconds(work: Work, rates: Rates, multiprocessors: int) -> float:
    """The slower of the programs and the memory sets the pace."""
    share, waves = work.tile_n / 128, -(-work.programs // multiprocessors)
    step = share * (rates.weights**2 + (rates.token * work.tile_m) ** 2) ** 0.5
    step += _FEEDING * work.tile_m * work.token_bytes
    if work.has_twins:
        step *= _TWINS if waves > 1 else _LONE_TWIN if work.tile_m > 32 else 1
    ending = _FINISHING + (_MEETING + _EXCHANGING * work.tile_m * share) * work.splits
    working = (waves + _CROWDING * work.programs / multiprocessors) * (work.steps * step + ending)
    return rates.start + float((working**4 + (work.weight_bytes / _MEMORY) ** 4) ** 0.25)
