"""Block-sparse weights: pack them, multiply by them, and prune a model to get them."""

from lineal.nn.sparse_weight import PackedWeight
from lineal.sparse.matmul import bsr_dense_mm
from lineal.sparse.packing import pack
from lineal.sparse.pruner import Pruner
from lineal.sparse.sparsification import sparsify

__all__ = ["PackedWeight", "Pruner", "bsr_dense_mm", "pack", "sparsify"]
