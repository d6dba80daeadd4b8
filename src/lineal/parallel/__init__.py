"""Tensor parallelism whose exchanges overlap its matmuls, and send what is already quantized."""

from lineal.parallel.functional import all_gather_linear, linear_reduce_scatter
from lineal.parallel.sharing import share_inputs
from lineal.parallel.signalled import SignalTimeout, async_matmul_nt, check_signals
from lineal.parallel.styles import ColumnParallel, RowParallel

__all__ = [
    "ColumnParallel",
    "RowParallel",
    "SignalTimeout",
    "all_gather_linear",
    "async_matmul_nt",
    "check_signals",
    "linear_reduce_scatter",
    "share_inputs",
]
