"""Each operation on matrices, with no gradient. Arguments are checked by the callers."""

from lineal.kernels.replay import is_direct
from lineal.ops.grouped import transpose_stack
from lineal.ops.into import mark_written, matmul_nt_into, overlaps, quantize_into
from lineal.ops.loss import chunk_rows, head_logits, head_loss
from lineal.ops.norm import WIDEST_NORM, norm_gradients, normalize
from lineal.ops.operations import (
    dequantize,
    joined_matmul_nt,
    linear,
    matmul_nt,
    quantize,
    quantize_gated,
    quantize_one,
    quantize_static,
    sum_in_order,
    transpose,
    weight_gradient,
    write_gated,
)

__all__ = [
    "WIDEST_NORM",
    "chunk_rows",
    "dequantize",
    "head_logits",
    "head_loss",
    "is_direct",
    "joined_matmul_nt",
    "linear",
    "mark_written",
    "matmul_nt",
    "matmul_nt_into",
    "norm_gradients",
    "normalize",
    "overlaps",
    "quantize",
    "quantize_gated",
    "quantize_into",
    "quantize_one",
    "quantize_static",
    "sum_in_order",
    "transpose",
    "transpose_stack",
    "weight_gradient",
    "write_gated",
]
