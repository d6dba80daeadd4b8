"""From a model's name and a text to the report on each recipe."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from lineal.tools.evaluation import loading
from lineal.tools.evaluation.text import DEFAULT_TEXT, FEWEST_TOKENS, read_text, token_windows
from lineal.tools.evaluation.trial import Trial, try_recipe, weight_bytes

_SEQUENCE_LENGTH = 512


class Report(NamedTuple):
    model: str
    device: str
    dtype: str
    text: str
    tokens: int
    sequence_length: int
    speed_batch: tuple[int, int]
    """The sequences, and their length, in a timed prefill or training step."""
    skip: list[str]
    weight_bytes: int
    trials: list[Trial]

    @property
    def perplexity(self) -> float:
        return self.trials[0].accuracy.original_perplexity


def evaluate(
    name: str,
    recipes: Sequence[str],
    *,
    text_file: Path | None,
    device: torch.device,
    tokens: int,
    sequence_length: int | None,
    speed_tokens: int,
    timed: bool,
    skip: Sequence[str] = (),
) -> Report:
    """Try each recipe on the hub model or folder `name`. The weights are the last thing loaded."""
    for option, value in (("--tokens", tokens), ("--sequence-length", sequence_length)):
        if value is not None and value < FEWEST_TOKENS:
            raise ValueError(f"{option} is {value}; pass {FEWEST_TOKENS} or more")
    if speed_tokens < 2:
        raise ValueError(f"--speed-tokens is {speed_tokens}; pass 2 or more")
    text = read_text(text_file)
    source = loading.ModelFiles(name)
    config = loading.load_config(source)
    length = _window_length(config, sequence_length)
    windows = token_windows(text, loading.load_tokenizer(name, config), tokens, length)
    stream = torch.cat(windows)
    _require_in_vocabulary(stream, config, name)
    model = loading.load_model(source, config, device)

    windows = [window.to(device) for window in windows]
    batch = _speed_batch(stream, speed_tokens, min(length, speed_tokens)).to(device)
    dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
    trials = [
        try_recipe(model, recipe, windows, batch, timed=timed, skip=skip) for recipe in recipes
    ]
    report = Report(
        model=name,
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        dtype=dtype,
        text=str(text_file or DEFAULT_TEXT),
        tokens=len(stream),
        sequence_length=len(windows[0]),
        speed_batch=(batch.shape[0], batch.shape[1]),
        skip=list(skip),
        weight_bytes=weight_bytes(model),
        trials=trials,
    )
    if math.isnan(report.perplexity):
        raise ValueError(f"{name} gives NaN in {dtype} before any conversion; check its weights")
    return report


def _window_length(config: PreTrainedConfig, requested: int | None) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf
    if requested is not None and requested > limit:
        raise ValueError(f"--sequence-length is {requested}, but the model takes at most {limit}")
    return requested or int(min(_SEQUENCE_LENGTH, limit))


def _require_in_vocabulary(stream: Tensor, config: PreTrainedConfig, name: str) -> None:
    largest, size = int(stream.max()), config.get_text_config().vocab_size
    if largest >= size:
        raise ValueError(
            f"the tokenizer of {name} gives token {largest}, but the model has {size}; "
            "save the model's own tokenizer beside it"
        )


def _speed_batch(stream: Tensor, tokens: int, length: int) -> Tensor:
    """Whole sequences of real text, repeated if need be: some kernels' speed depends on values."""
    positions = torch.arange(tokens // length * length) % len(stream)
    return stream[positions].view(-1, length)
