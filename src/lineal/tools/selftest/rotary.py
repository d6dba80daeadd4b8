"""The probe of the rotary embedding's kernels."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lineal.core import rotary_reference
from lineal.core.rotary_reference import Rotation
from lineal.tools.bench.checks import require_all
from lineal.tools.selftest.evidence import Verify, poisoned, random_matrix

_BATCH, _HEADS = 2, (5, 2)


@dataclass(frozen=True)
class RotaryProbe:
    """Forward and backward, on queries and keys that are columns of one wider matrix."""

    size: int
    rotation: Rotation
    tokens: int = 19
    dtype: torch.dtype = torch.bfloat16
    autocast: bool = False
    """The tables and the weights are fp32."""
    pair_tables: bool = False
    trains: bool = True

    def __str__(self) -> str:
        width, adjacent, widens, form, _ = self.rotation
        traits = {"adjacent": adjacent, "in fp32": widens or self.autocast}
        traits |= {f"norm {form}": form != "none", "frozen": not self.trains}
        named = [str(self.dtype).removeprefix("torch."), *filter(traits.get, traits)]
        return f"rotary, {width} of {self.size}, {self.tokens} tokens, {', '.join(named)}"

    def launch(self, backend: ModuleType, device: torch.device) -> Verify:
        rotation, size, tokens = self.rotation, self.size, self.tokens
        other = torch.float32 if self.autocast else self.dtype
        matrix = random_matrix(_BATCH * tokens, (sum(_HEADS) + 1) * size, self.dtype, device)
        xs = matrix.view(_BATCH, tokens, -1, size).transpose(1, 2).split([*_HEADS, 1], 1)[:2]
        batch, columns = (1, rotation.width // 2) if self.pair_tables else (_BATCH, rotation.width)
        angles = random_matrix(batch * tokens, columns, other, device).view(batch, tokens, columns)
        has_norms = rotation.form != "none"
        weights = list(random_matrix(2, size, other, device)) if has_norms else [None, None]
        shared = weights, angles.cos(), angles.sin(), rotation
        result = self.dtype if rotation.widens else other
        dys = [xs[0].flip(2).to(result).contiguous(), xs[1].flip(0).to(result)]

        def run(functions: Any) -> list[Tensor]:
            outs = [_poisoned_like(x, result, by_token=rotation.width == size) for x in xs]
            dxs = [_poisoned_like(x, self.dtype, by_token=True) for x in xs]
            dweights = [poisoned((size,), other, device) for _ in xs if has_norms and self.trains]
            functions.rotate(xs, *shared, outs)
            functions.rotate_back(dys, xs if has_norms else [None, None], *shared, dxs, dweights)
            return [*outs, *dxs, *dweights]

        got = run(backend)

        def verify() -> None:
            """A norm's sum has another order here, which may tip a rounding."""
            error = max(4 * torch.finfo(self.dtype).eps, 2.0**-16) if has_norms else 0.0
            for ours, theirs in zip(got, run(rotary_reference), strict=True):
                bound = theirs.abs().amax(-1, keepdim=True).double() * error
                require_all((ours.double() - theirs).abs() <= bound, "values are off")

        return verify


def _poisoned_like(x: Tensor, dtype: torch.dtype, by_token: bool) -> Tensor:
    if by_token:
        return poisoned(x.transpose(1, 2).shape, dtype, x.device).transpose(1, 2)
    return poisoned(x.shape, dtype, x.device)
