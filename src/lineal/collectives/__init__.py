"""Functional collectives: each returns at once, and its result waits by itself when first used."""

from lineal.collectives.agreement import check_agreement
from lineal.collectives.functions import (
    all_gather,
    all_reduce,
    all_to_all,
    broadcast,
    permute,
    reduce_scatter,
    wait,
)

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "check_agreement",
    "permute",
    "reduce_scatter",
    "wait",
]
