"""Fast 8-bit linear layers for PyTorch that are never silently wrong.

The names in `__all__` are the public interface. Other submodules are internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from lineal import released, sparse
from lineal.checkpoint.saving import save
from lineal.core.recipe import Recipe
from lineal.model.conversion import convert
from lineal.model.diagnosis import diagnose
from lineal.model.explanation import explain
from lineal.model.freezing import freeze, unfreeze
from lineal.model.fusion.modules import fuse
from lineal.model.loading import load
from lineal.nn.experts import experts, grouped_linear
from lineal.nn.functional import linear
from lineal.nn.linear import Linear
from lineal.nn.loss import linear_cross_entropy
from lineal.nn.module import reuse_weights
from lineal.ops.tensors import QuantizedTensor, matmul_nt, quantize

if TYPE_CHECKING:
    from lineal import collectives, parallel
    from lineal.parallel.models import parallelize

__version__ = "0.2.0"

__all__ = [
    "Linear",
    "QuantizedTensor",
    "Recipe",
    "collectives",
    "convert",
    "diagnose",
    "experts",
    "explain",
    "freeze",
    "fuse",
    "grouped_linear",
    "linear",
    "linear_cross_entropy",
    "load",
    "matmul_nt",
    "parallel",
    "parallelize",
    "quantize",
    "reuse_weights",
    "save",
    "sparse",
    "unfreeze",
]

released.install()


def __dir__() -> list[str]:
    """Completion offers the public names, the lazy ones included, and no internal module."""
    return [*__all__, *(name for name in globals() if name.startswith("__"))]


def __getattr__(name: str) -> Any:
    """torch.distributed is slow to import, and some builds lack it, so it loads on first use."""
    if name in ("collectives", "parallel"):
        return importlib.import_module(f"lineal.{name}")
    if name == "parallelize":
        return importlib.import_module("lineal.parallel.models").parallelize
    raise AttributeError(f"module 'lineal' has no attribute {name!r}")
