"""The probe of the loss's kernel."""

from dataclasses import dataclass
from types import ModuleType

import torch

from lineal.core import loss_reference
from lineal.core.loss_reference import Objective
from lineal.tools.bench.checks import require_all
from lineal.tools.selftest.evidence import Verify, poisoned, random_matrix


@dataclass(frozen=True)
class SoftmaxProbe:
    """Cross entropy, with targets at both ends, ignored and out of range, and masked logits."""

    columns: int = 33008
    dtype: torch.dtype = torch.bfloat16
    cap: float | None = None
    gradient: bool = True

    def __str__(self) -> str:
        notes = ", capped" * (self.cap is not None) + ", with its gradient" * self.gradient
        return f"cross entropy of {self.columns} {str(self.dtype).removeprefix('torch.')}{notes}"

    def launch(self, backend: ModuleType, device: torch.device) -> Verify:
        last, objective = self.columns - 1, Objective(-100, 0.75, self.cap)
        target = torch.tensor([last, 0, -100, last + 1, last // 2, -1, 2**32, 7], device=device)
        source = random_matrix(len(target), self.columns, self.dtype, device)
        source[0, : last * 3 // 4] = -torch.inf
        source[-1, last] = torch.nan
        factors = torch.linspace(-2, 900, len(target), device=device) if self.gradient else None
        got, expected = (
            (source.clone(), poisoned(target.shape, torch.float32, device)) for _ in range(2)
        )
        backend.cross_entropy(got[0], target, objective, got[1], factors)

        def verify() -> None:
            loss_reference.cross_entropy(expected[0], target, objective, expected[1], factors)
            for ours, theirs in zip(got, expected, strict=True):
                # Near its cap, tanh's derivative is the difference of two numbers near 1.
                error, least = torch.finfo(ours.dtype).eps + 2.0**-15, 1e-6 if self.cap else 1e-7
                is_close = torch.isclose(ours, theirs, error, least, equal_nan=True)
                require_all(is_close, "values are off")

        return verify
