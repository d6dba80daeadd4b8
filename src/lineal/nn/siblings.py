"""Layers that read their parent's input, as q, k and v do, run as one stage when its call begins.

The parent's own forward then calls them as ever, and each hands over its result.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lineal.nn.chain import autocast_dtype, saving_hooks


class _Ahead(threading.local):
    x: Tensor | None = None
    conditions: tuple[Any, ...] = ()
    results: dict[nn.Module, Tensor] | None = None


ahead = _Ahead()


def with_results(x: Tensor, results: dict[nn.Module, Tensor], forward: Callable[[], Any]) -> Any:
    """Run `forward`, in which each of these layers has its result for `x` already."""
    outer = ahead.x, ahead.conditions, ahead.results
    ahead.x, ahead.conditions, ahead.results = x, _conditions(x), results
    try:
        return forward()
    finally:
        ahead.x, ahead.conditions, ahead.results = outer


def made_ahead(layer: nn.Module, x: Tensor) -> Tensor | None:
    """The layer's result, if it was made for this very call."""
    y = ahead.results.pop(layer, None) if ahead.results else None
    return y if x is ahead.x and _conditions(x) == ahead.conditions else None


def _conditions(x: Tensor) -> tuple[Any, ...]:
    """A checkpoint that begins later would run the layer itself again, and save other tensors."""
    version = None if x.is_inference() else x._version
    return version, torch.is_grad_enabled(), autocast_dtype(x), saving_hooks()
