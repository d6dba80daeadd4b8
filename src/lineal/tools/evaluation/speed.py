"""Eager speed of a converted model, and of its layers, beside the original's."""

import inspect
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from lineal.tools.evaluation.progress import progress

DECODED_TOKENS = 16

_WARM_UP_ROUNDS = 2
"""The first compiles kernels, and the second lets the allocator settle."""
_ROUNDS = 6
_LAYER_CALLS = 10
"""Calls in one timing of a layer, so that launches overlap with work as they do in a model."""


class Timing(NamedTuple):
    """Median times for work on this many tokens."""

    tokens: int
    original_seconds: float
    seconds: float

    @property
    def speedup(self) -> float:
        return self.original_seconds / self.seconds


Pair = tuple[nn.Module, nn.Module]
"""An original module and its converted twin."""


def time_prefill(models: Pair, batch: Tensor) -> Timing:
    """One forward pass that fills the key-value cache and predicts the next token."""
    can_skip_logits = "logits_to_keep" in inspect.signature(models[0].forward).parameters
    options = {"logits_to_keep": 1} if can_skip_logits else {}

    @torch.no_grad()
    def prefill(model: nn.Module) -> None:
        model(batch, use_cache=True, **options)

    return _time_pair("prefill", prefill, models, batch.numel(), batch.device)


def time_decode(models: Pair, batch: Tensor) -> Timing:
    """Greedy generation of one sequence from its first token."""
    prompt = batch[:1, :1]
    mask = torch.ones_like(prompt)
    for model in models:
        # The checkpoint's own settings could sample, compile, or stop at an end token.
        model.generation_config = GenerationConfig()  # type: ignore[assignment]

    def decode(model: Any) -> None:
        model.generate(prompt, attention_mask=mask, max_new_tokens=DECODED_TOKENS)

    return _time_pair("decode", decode, models, DECODED_TOKENS, batch.device)


def time_training(models: Pair, batch: Tensor) -> Timing:
    """Forward, loss and backward. No optimizer runs, so the weights stay as they are."""

    @torch.enable_grad()
    def step(model: nn.Module) -> None:
        try:
            model(batch, labels=batch, use_cache=False).loss.backward()
        finally:
            model.zero_grad()

    return _time_pair("training step", step, models, batch.numel(), batch.device)


def time_layer(layers: Pair, x: Tensor, *routing: Tensor) -> Timing:
    @torch.no_grad()
    def call(layer: nn.Module) -> None:
        for _ in range(_LAYER_CALLS):
            layer(x, *routing)

    return _time_pair("layer", call, layers, len(x) * _LAYER_CALLS, x.device)


def _time_pair(
    label: str, work: Callable[[nn.Module], None], pair: Pair, tokens: int, device: torch.device
) -> Timing:
    samples: tuple[list[float], list[float]] = [], []
    for round_number in progress(range(_WARM_UP_ROUNDS + _ROUNDS), f"timing {label}"):
        # Clocks drift with power, so the two take turns to go first.
        for side in (1, 0) if round_number % 2 else (0, 1):
            samples[side].append(_seconds(partial(work, pair[side]), device))
    return Timing(tokens, *(statistics.median(times[_WARM_UP_ROUNDS:]) for times in samples))


def _seconds(work: Callable[[], None], device: torch.device) -> float:
    if device.type != "cuda":
        began = time.perf_counter()
        work()
        return time.perf_counter() - began
    stream = torch.cuda.current_stream(device)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    stream.synchronize()
    start.record(stream)
    work()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end) / 1e3
