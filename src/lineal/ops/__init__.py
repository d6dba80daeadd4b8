"""Each operation on matrices, with no gradient. Arguments are checked by the callers."""

from lineal.kernels.replay import is_direct
from lineal.ops.grouped import transpose_stack
from lineal.ops.into import mark_written, matmul_nt_into, overlaps, quantize_into
from lineal.ops.loss import chunk_rows, head_logits, head_loss
from lineal.ops.norm import WIDEST_NORM, norm_gradients, normalize, normed_columns
from lineal.ops.operations import (
    can_gate,
    dequantize,
    gated_matmul_nt,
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
    "can_gate",
    "chunk_rows",
    "dequantize",
    "gated_matmul_nt",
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
    "normed_columns",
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
