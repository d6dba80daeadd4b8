"""The weight gradient's operands as flat buffers, so that one graph serves every token count.

A columnwise copy has padded rows, and one scale for so many tokens. Shown such matrices, the
compiler makes a graph for each answer to "is there padding?" and "is there just one block?".
"""

import math

import torch
from torch import Tensor

from lineal import ops, sparse_ops
from lineal.core.formats import E4M3, SCALINGS, Scaling
from lineal.core.operand import Copies, Operand, empty_operand, padded_length, present, scale_of
from lineal.core.pattern import Pattern


def quantize(x: Tensor, scaling: Scaling, rowwise: bool) -> Copies:
    """The rowwise copy if it is asked for, and the packed columnwise copy."""
    return unflatten(torch.ops.lineal.quantize_packed(x.detach(), scaling.name, rowwise), scaling)


def flatten(copies: Copies, x: Tensor) -> list[Tensor]:
    """The copies of a matrix with the shape of `x`, as an operator returns them."""
    columns = present(copies[1])
    parts = zip(_tensors(columns), _lengths(x, columns.scaling), strict=True)
    return [part.as_strided((length,), (1,)) for part, length in parts] + _tensors(copies[0])


def unflatten(flat: list[Tensor], scaling: Scaling) -> Copies:
    rows = Operand(flat[2], flat[3], scaling) if len(flat) > 2 else None
    return rows, Operand(flat[0], flat[1], scaling)


def matmul_nt(
    a: Operand,
    b: Operand,
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    accumulate: str,
    pattern: Pattern | None = None,
) -> Tensor:
    """The product, of `shape` (M, N, K), of two packed copies that have one scaling. With a
    pattern, its kept blocks."""
    if pattern is not None:
        return torch.ops.lineal.sampled_matmul_packed(
            *(a.data, a.scale, b.data, b.scale, a.scaling.name, shape[2], dtype, accumulate),
            *sparse_ops.flatten(pattern),
        )
    return torch.ops.lineal.matmul_packed(
        a.data, a.scale, b.data, b.scale, a.scaling.name, *shape, dtype, accumulate
    )


def _lengths(x: Tensor, scaling: Scaling) -> tuple[int, int]:
    tokens, features = x.shape
    return features * padded_length(tokens), math.prod(scaling.scale_shape(features, tokens))


def _quantize(x: Tensor, scaling: str, rowwise: bool) -> list[Tensor]:
    return flatten(ops.quantize_now(x, SCALINGS[scaling], rowwise, True), x)


def fake_quantize(x: Tensor, scaling: str, rowwise: bool) -> list[Tensor]:
    kind = SCALINGS[scaling]
    parts = zip(_lengths(x, kind), (E4M3, kind.scale_dtype), strict=True)
    rows = ops.empty_like(x, kind) if rowwise else None
    return [x.new_empty(length, dtype=dtype) for length, dtype in parts] + _tensors(rows)


def _tensors(copy: Operand | None) -> list[Tensor]:
    return [] if copy is None else [copy.data, scale_of(copy)]


def _unpack(data: Tensor, scale: Tensor, rows: int, columns: int, scaling: Scaling) -> Operand:
    like = _tensors(empty_operand(rows, columns, scaling, torch.device("meta")))
    return Operand(
        data.as_strided(like[0].shape, like[0].stride()),
        scale.as_strided(like[1].shape, like[1].stride()),
        scaling,
    )


def _matmul_nt(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    scaling: str,
    m: int,
    n: int,
    k: int,
    dtype: torch.dtype,
    accumulate: str,
) -> Tensor:
    kind = SCALINGS[scaling]
    left, right = _unpack(a, a_scale, m, k, kind), _unpack(b, b_scale, n, k, kind)
    return ops.matmul_nt_now(left, right, None, dtype, accumulate)


def _sampled_matmul_nt(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    scaling: str,
    k: int,
    dtype: torch.dtype,
    accumulate: str,
    index: Tensor,
    geometry: list[int],
) -> Tensor:
    kind, pattern = SCALINGS[scaling], sparse_ops.unflatten(index, geometry)
    m, n = pattern.shape
    left, right = _unpack(a, a_scale, m, k, kind), _unpack(b, b_scale, n, k, kind)
    return sparse_ops.sampled_matmul_nt_now(left, right, pattern, dtype, accumulate)


ops.register("sampled_matmul_packed", _sampled_matmul_nt, sparse_ops.fake_sampled_matmul)
ops.register("quantize_packed", _quantize, fake_quantize)
ops.register(
    "matmul_packed",
    _matmul_nt,
    lambda a, a_scale, b, b_scale, scaling, m, n, k, dtype, accumulate: a.new_empty(
        (m, n), dtype=dtype
    ),
)
