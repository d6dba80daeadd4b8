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
    model: nn.Module,
    recipe: Recipe | str = "fp8",
    *,
    fused: bool = False,
    frozen: bool = False,
    loss: bool = False,
) -> nn.Module:
    lineal.convert(model, recipe)
    if frozen:
        lineal.freeze(model)
    return fuse_whole(model, loss=loss) if fused else model


def fuse_whole(model: nn.Module, *, loss: bool) -> nn.Module:
    """`fuse` leaves alone what it cannot verify, and that must not be timed under its name."""
    rows = lineal.explain(lineal.fuse(model, loss=loss))
    last_layers = [row for row in rows if "down_proj" in row.name and row.recipe]
    is_fused = ["of a fused" in str(r.fusion) or "fused gate" in str(r.kernel) for r in last_layers]
    if "not fused" in str(rows) or not all(is_fused):
        raise RuntimeError(f"a part is not fused, so the time would be mislabelled:\n{rows}")
    return model
