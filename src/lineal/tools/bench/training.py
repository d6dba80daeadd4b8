"""A whole training step, with embedding, head, loss and optimizer, in several stacks."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lineal.tools.bench import llama
from lineal.tools.bench.changes import Change, converted
from lineal.tools.bench.checks import WrongResult
from lineal.tools.bench.contest import Bench, Case, Contender
from lineal.tools.bench.timing import Call

LEARNING_RATE = 1e-6
LOSS_ERROR = 0.02
"""FP8 moves the loss by under 0.002 of itself, and steps on one batch lower it."""
STEPS_A_SAMPLE = 2
"""In a row, so that the host can run ahead into the next step, as it does in training."""


def fused(model: nn.Module) -> nn.Module:
    return converted(model, fused=True, loss=True)


class Step:
    """Each call trains `model` on `tokens`, and returns the loss."""

    def __init__(self, model: nn.Module, tokens: Tensor, autocast: bool = False) -> None:
        self.model, self._tokens, self._autocast = model, tokens, autocast
        self._weights = llama.trained(model)
        self._optimizer = torch.optim.AdamW(self._weights.values(), LEARNING_RATE, fused=True)

    def __call__(self) -> list[Tensor]:
        loss = self.forward().loss
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return [loss.detach()]

    def forward(self) -> Any:
        with torch.autocast(self._tokens.device.type, torch.bfloat16, enabled=self._autocast):
            return self.model(self._tokens, labels=self._tokens)

    def loss_and_gradients(self) -> tuple[float, dict[str, Tensor]]:
        loss = self.forward().loss
        gradients = torch.autograd.grad(loss, list(self._weights.values()))
        return loss.item(), dict(zip(self._weights, gradients, strict=True))


def contest(
    bench: Bench,
    title: str,
    model: nn.Module,
    tokens: Tensor,
    ours: Mapping[str, Change],
    peers: Mapping[str, Change] = {},
    *,
    autocast: bool = False,
    in_a_row: int = STEPS_A_SAMPLE,
) -> tuple[Case, dict[str, Step]]:
    """Each side trains its own changed copy of `model`. Also gives the steps of those that ran."""
    first_loss, expected = Step(model, tokens, autocast).loss_and_gradients()
    steps = {}

    def prepare(name: str, change: Change) -> list[Call]:
        steps[name] = step = Step(change(deepcopy(model)), tokens, autocast)
        _require_close(*step.loss_and_gradients(), first_loss, expected)
        return [step] * in_a_row

    def check(results: Sequence[Tensor]) -> None:
        loss = results[0].item()
        if not 0 < loss <= first_loss * (1 + LOSS_ERROR):
            raise WrongResult(f"the loss is {loss:.3f}, and bf16 began at {first_loss:.3f}")

    contenders = [
        Contender(name, partial(prepare, name, change), check, name in ours, graph=False)
        for name, change in {**ours, **peers}.items()
    ]
    case = bench.contest(title, contenders, llama.ROUNDS, weigh=True)
    # NaN draws less power, so a model that went astray on the way would look faster.
    for name in ours.keys() & steps.keys():
        check(steps[name]())
    return case, {name: s for name, s in steps.items() if case["entries"][name]["status"] == "ok"}


def _require_close(
    loss: float, gradients: dict[str, Tensor], plain_loss: float, expected: dict[str, Tensor]
) -> None:
    """Projections are compared in tiles. A piece of the head's gradient, of a bias's or of an
    expert's can be nearly zero, so the others are compared as wholes."""
    if not abs(loss - plain_loss) <= LOSS_ERROR * plain_loss:
        raise WrongResult(f"the first loss is {loss:.3f}, and bf16's is {plain_loss:.3f}")
    for name, want in expected.items():
        if name.endswith("_proj.weight"):
            llama.close_to({f"the gradient of {name}": want})([gradients[name]])
            continue
        error = (gradients[name].float() - want).norm() / want.float().norm()
        if not error <= llama.GRADIENT_ERROR:
            raise WrongResult(f"the gradient of {name} differs from bf16 by {error.item():.0%}")
