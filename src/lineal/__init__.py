"""Fast FP8 linear layers for PyTorch that are never silently wrong.

The names in `__all__` are the public interface. Other submodules are internal.
"""

from lineal import sparse
from lineal.conversion import convert, freeze
from lineal.explanation import explain
from lineal.nn.functional import linear
from lineal.nn.linear import Linear, reuse_weights
from lineal.recipe import Recipe
from lineal.tensors import QuantizedTensor, matmul_nt, quantize

__version__ = "0.1.0"

__all__ = [
    "Linear",
    "QuantizedTensor",
    "Recipe",
    "convert",
    "explain",
    "freeze",
    "linear",
    "matmul_nt",
    "quantize",
    "reuse_weights",
    "sparse",
]
