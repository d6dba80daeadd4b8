"""How far a converted model's predictions move from the original's."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

_ROWS_AT_ONCE = 128
"""Tokens whose float32 log-probabilities exist together: 64 MiB at a vocabulary of 128k."""


class Accuracy(NamedTuple):
    original_perplexity: float
    perplexity: float
    kl_divergence: float
    """KL(original || converted) of the next token, in nats, as a mean over the tokens."""


@torch.no_grad()
def measure_accuracy(
    original: nn.Module, converted: nn.Module, windows: Iterable[Tensor]
) -> Accuracy:
    sums, predictions = torch.zeros(3, dtype=torch.float64), 0
    for window in windows:
        sums += _window_sums(original, converted, window).cpu()
        predictions += len(window) - 1
    original_loss, loss, divergence = sums / predictions
    return Accuracy(original_loss.exp().item(), loss.exp().item(), divergence.item())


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
