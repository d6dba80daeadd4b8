"""How far a converted model's predictions, and each of its layers, move from the original's."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_ROWS_AT_ONCE = 128
"""Tokens whose float32 log-probabilities exist together: 64 MiB at a vocabulary of 128k."""


class Accuracy(NamedTuple):
    original_perplexity: float
    perplexity: float
    kl_divergence: float
    """KL(original || converted) of the next token, in nats, as a mean over the tokens."""
    layer_errors: dict[str, float]
    """The relative Frobenius error of each layer's output on the original's input, worst first."""


@torch.no_grad()
def measure_accuracy(
    original: nn.Module, converted: nn.Module, layers: Collection[str], windows: Iterable[Tensor]
) -> Accuracy:
    sums, predictions = torch.zeros(3, dtype=torch.float64), 0
    with _comparing_layers(original, converted, layers) as squares:
        for window in windows:
            sums += _window_sums(original, converted, window).cpu()
            predictions += len(window) - 1
    original_loss, loss, divergence = sums / predictions
    errors = {name: _relative_error(*pair) for name, pair in squares.items()}
    worst_first = sorted(errors, key=lambda name: -errors[name].nan_to_num(torch.inf).item())
    return Accuracy(
        original_loss.exp().item(),
        loss.exp().item(),
        divergence.item(),
        {name: errors[name].item() for name in worst_first},
    )


def _window_sums(original: nn.Module, converted: nn.Module, window: Tensor) -> Tensor:
    """The two losses and the divergence, each summed over the window's predictions."""
    logits = [
        model(window[None], use_cache=False).logits[0, :-1] for model in (original, converted)
    ]
    sums = window.new_zeros(3, dtype=torch.float64)
    chunks = (tensor.split(_ROWS_AT_ONCE) for tensor in (*logits, window[1:, None]))
    for original_logits, converted_logits, targets in zip(*chunks, strict=True):
        log_p = original_logits.log_softmax(-1, dtype=torch.float32)
        log_q = converted_logits.log_softmax(-1, dtype=torch.float32)
        # A token that the model rules out adds nothing, where 0 * inf would give NaN.
        terms = (log_p.exp() * (log_p - log_q)).masked_fill_(log_p.isneginf(), 0)
        losses = [-log.gather(1, targets).sum() for log in (log_p, log_q)]
        sums += torch.stack([*losses, terms.sum()])
    return sums


@contextmanager
def _comparing_layers(
    original: nn.Module, converted: nn.Module, layers: Collection[str]
) -> Iterator[dict[str, Tensor]]:
    """While `original` runs, sum each layer's squared error and squared output.

    The converted layer gets the original's input, so the error of earlier layers is not in it.
    """
    squares: dict[str, Tensor] = {}

    def compare(name: str, _: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        error = converted.get_submodule(name)(*args, **kwargs).float() - output
        norms = [torch.linalg.vector_norm(x, dtype=torch.float32) for x in (error, output)]
        squares[name] = squares.get(name, 0) + torch.stack(norms).double().square()

    with ExitStack() as hooks:
        for name in layers:
            layer = original.get_submodule(name)
            hooks.enter_context(
                layer.register_forward_hook(partial(compare, name), with_kwargs=True)
            )
        yield squares


def _relative_error(squared_error: Tensor, squared_output: Tensor) -> Tensor:
    return torch.where(squared_error == 0, 0, squared_error / squared_output).sqrt()
