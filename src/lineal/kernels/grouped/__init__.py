"""The functions of `grouped_reference`, on a GPU. Each kernel reads the groups from the device."""

from lineal.kernels.grouped.combine import by_slot, combine, finish
from lineal.kernels.grouped.matmul import grouped_matmul_nt, segmented_matmul_nt
from lineal.kernels.grouped.quantize import quantize_rows, quantize_stack, transpose_stack
from lineal.kernels.grouped.routing import route, tabulate

__all__ = [
    "by_slot",
    "combine",
    "finish",
    "grouped_matmul_nt",
    "quantize_rows",
    "quantize_stack",
    "route",
    "segmented_matmul_nt",
    "tabulate",
    "transpose_stack",
]
