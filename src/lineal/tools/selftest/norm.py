"""The probes of the norms' kernels."""

from dataclasses import dataclass
from types import ModuleType

import torch

from lineal.core import norm_reference
from lineal.core.formats import SCALINGS, UNSCALED
from lineal.tools.bench.checks import require_all
from lineal.tools.selftest.evidence import (
    Verify,
    poisoned,
    poisoned_copy,
    random_matrix,
    verify_bits,
)


@dataclass(frozen=True)
class NormProbe:
    """RMSNorm with its rowwise copy."""

    scaling: str
    form: str = "round-first"
    columns: int = 400

    def __str__(self) -> str:
        return f"RMSNorm {self.form} of {self.columns} columns to {self.scaling}"

    def launch(self, backend: ModuleType, device: torch.device) -> Verify:
        x, weight = random_matrix(34, self.columns, torch.bfloat16, device).split(33)
        scaling, source = SCALINGS[self.scaling], (x, weight[0], 1e-5, self.form)
        copy = None if scaling == UNSCALED else poisoned_copy(33, self.columns, scaling, device)
        got, expected = (
            (poisoned(x.shape, x.dtype, device), poisoned((33,), torch.float32, device))
            for _ in range(2)
        )
        backend.quantize_normed(*source, *got, copy)

        def verify() -> None:
            norm_reference.quantize_normed(*source, *expected, None)
            for ours, theirs, error in zip(got, expected, (2.0**-6, 2.0**-20), strict=True):
                require_all((ours - theirs).abs() <= theirs.abs() * error, "values are off")
            if copy is not None:
                verify_bits(copy, got[0])

        return verify
