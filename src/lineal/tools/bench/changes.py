"""The ways in which the suites hand a bf16 model to lineal, through its public interface."""

from collections.abc import Callable

from torch import nn

import lineal
from lineal.core.recipe import Recipe

Change = Callable[[nn.Module], nn.Module]
"""Changes a model in place, and returns it."""


def unchanged(model: nn.Module) -> nn.Module:
    return model


def converted(
    model: nn.Module, recipe: Recipe | str = "fp8", *, fused: bool = False, frozen: bool = False
) -> nn.Module:
    lineal.convert(model, recipe)
    if frozen:
        lineal.freeze(model)
    if fused:
        _require_fused(lineal.fuse(model))
    return model


def _require_fused(model: nn.Module) -> None:
    """`fuse` leaves alone what it cannot verify, and that must not be timed under its name."""
    rows = lineal.explain(model)
    last_layers = [row for row in rows if row.name.endswith("down_proj")]
    is_fused = ["of a fused" in str(r.fusion) or "fused gate" in str(r.kernel) for r in last_layers]
    if any(rows.norms.values()) or not all(is_fused):
        raise RuntimeError(f"a part is not fused, so the time would be mislabelled:\n{rows}")
