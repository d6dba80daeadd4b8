"""Cross entropy in plain PyTorch: the path for the CPU, and what the softmax kernel must give."""

from typing import NamedTuple

import torch
from torch import Tensor


class Objective(NamedTuple):
    """The softmax is of `logits * scale`; or, with a cap, of `tanh(logits * scale) * cap`."""

    ignore_index: int = -100
    scale: float = 1.0
    cap: float | None = None

    @property
    def slope(self) -> float:
        """That function's derivative at 0."""
        return self.scale if self.cap is None else self.scale * self.cap


@torch.no_grad()
def cross_entropy(
    logits: Tensor, target: Tensor, objective: Objective, losses: Tensor, factors: Tensor | None
) -> None:
    """Write each row's loss. With `factors`, the gradient of `losses @ factors` replaces `logits`.

    An ignored row gets zeros, and one whose target is out of range NaN.
    """
    ignore_index, scale, cap = objective
    label = target.clamp(0, logits.shape[1] - 1)[:, None]
    is_ignored, is_valid = target == ignore_index, target == label[:, 0]
    scores = logits.to(torch.float32, copy=True).mul_(scale)
    bend = None if cap is None else 1 - scores.tanh_().square()
    if cap is not None:
        scores *= cap
    scores -= scores.amax(1, keepdim=True)
    picked = scores.gather(1, label)[:, 0]
    total = scores.exp_().sum(1).where(is_valid, torch.nan)
    losses.copy_((total.log() - picked).masked_fill_(is_ignored, 0))
    if factors is None:
        return
    scores /= total[:, None]
    scores.scatter_(1, label, scores.gather(1, label) - 1)
    scores *= factors[:, None] * objective.slope
    if bend is not None:
        scores *= bend
    logits.copy_(scores.masked_fill_(is_ignored[:, None], 0))
