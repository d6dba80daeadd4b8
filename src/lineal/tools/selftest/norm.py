"""The probes of the norms' kernels."""

from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from lineal.core import norm_reference
from lineal.core.formats import SCALINGS, UNSCALED
from lineal.core.norm_reference import CENTRED
from lineal.core.normed import Normed
from lineal.tools.bench.checks import bits_check, require_all
from lineal.tools.selftest.evidence import (
    Verify,
    poisoned,
    poisoned_copy,
    random_matrix,
    verify_bits,
    verify_rounded,
)

_EPS = 1e-5
_SUM_ERROR = 2.0**-18
"""What another order of a sum in fp32 may change, beside the largest result of that sum's kind."""


@dataclass(frozen=True)
class NormProbe:
    """A norm with its rowwise copy."""

    scaling: str
    form: str = "round-first"
    columns: int = 400
    adds: bool = False
    weighted: bool = True
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        words = [f"norm {self.form} of {self.columns} columns to {self.scaling}"]
        words += ["after a residual"] * self.adds + ["no weight"] * (not self.weighted)
        return ", ".join([*words, str(self.dtype).removeprefix("torch.")])

    def launch(self, backend: ModuleType, device: torch.device) -> Verify:
        x, addend, weight, bias = _inputs(33, self.columns, self.dtype, device)
        scaling, is_centred = SCALINGS[self.scaling], self.form == CENTRED
        source = (
            *(x, addend.bfloat16() if self.adds else None, weight if self.weighted else None),
            *(bias if self.weighted and is_centred else None, _EPS, self.form),
        )
        copy = None if scaling == UNSCALED else poisoned_copy(33, self.columns, scaling, device)
        got, expected = (
            (
                poisoned(x.shape, x.dtype, device),
                poisoned((33, 1 + is_centred), torch.float32, device),
                poisoned(x.shape, x.dtype, device) if self.adds else None,
            )
            for _ in range(2)
        )
        backend.quantize_normed(*source, *got, copy)

        def verify() -> None:
            norm_reference.quantize_normed(*source, *expected, None)
            _verify_close(got[0], expected[0], "the norm")
            _verify_close(got[1], expected[1], "the statistics")
            if got[2] is not None and expected[2] is not None:
                bits_check({"the sum": expected[2]})([got[2]])
            if copy is not None:
                verify_bits(copy, got[0])

        return verify


@dataclass(frozen=True)
class NormColumnsProbe:
    """The columnwise copy of a norm's result, made from its input."""

    form: str = "round-first"

    def __str__(self) -> str:
        return f"norm {self.form} again, to a columnwise copy"

    def launch(self, backend: ModuleType, device: torch.device) -> Verify:
        x, _, weight, bias = _inputs(300, 400, torch.bfloat16, device)
        source = weight, bias if self.form == CENTRED else None, _EPS, self.form
        out, statistics = torch.empty_like(x), norm_reference.statistics_of(x, _EPS, self.form)
        copy = poisoned_copy(400, 300, SCALINGS["row"], device)
        backend.quantize_normed_columns(Normed(x, statistics, *source), copy)

        def verify() -> None:
            norm_reference.quantize_normed(x, None, *source, out, statistics, None, None)
            verify_rounded(copy, out.T)

        return verify


@dataclass(frozen=True)
class NormGradientProbe:
    """A norm's backward. By default its programs each go through several tiles."""

    form: str = "round-first"
    shape: tuple[int, int] = (1201, 400)
    wanted: tuple[str, ...] = ("input", "weight")
    adds: bool = True
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        words = [f"gradients of norm {self.form} for {' and '.join(self.wanted)}"]
        words += ["x".join(map(str, self.shape)), *["with a residual's"] * self.adds]
        return ", ".join([*words, str(self.dtype).removeprefix("torch.")])

    def launch(self, backend: ModuleType, device: torch.device) -> Verify:
        x, dy, weight, _ = _inputs(*self.shape, self.dtype, device)
        # The part of dy along x is what the row's sum takes away.
        dy, dstream = dy + x, dy.flip(0) if self.adds else None
        source = x, norm_reference.statistics_of(x, _EPS, self.form), weight, dy, dstream, self.form
        likes = {"input": x, "weight": weight, "bias": weight}
        outs = [
            poisoned(like.shape, self.dtype, device) if name in self.wanted else None
            for name, like in likes.items()
        ]
        backend.write_norm_gradients(*source, outs)

        def verify() -> None:
            results = norm_reference.gradients(*source)
            for name, out, result in zip(likes, outs, results, strict=True):
                if out is not None:
                    added = dstream if name == "input" else None
                    _verify_close(out, result, f"the {name}'s gradient", added)

        return verify


def _inputs(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Two matrices, the first with a mean, and two vectors."""
    x, other, vectors = random_matrix(2 * rows + 2, columns, dtype, device).split([rows, rows, 2])
    return [x + 1, other.clone(), vectors[0].abs(), vectors[1].clone()]


def _verify_close(got: Tensor, expected: Tensor, name: str, added: Tensor | None = None) -> None:
    """Within two roundings. The first of them came before anything was `added`."""
    size = expected.double().abs() + (0 if added is None else added.double().abs())
    bound = size * 2 * torch.finfo(got.dtype).eps + size.amax(-1, keepdim=True) * _SUM_ERROR
    require_all((got.double() - expected).abs() <= bound, f"elements of {name} are off")
