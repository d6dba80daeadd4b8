"""The operations that make new tensors, for dense and sparse operands alike."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lineal.core import reference
from lineal.core.formats import E4M3, SCALINGS, UNSCALED, Scaling
from lineal.core.gate import Gate
from lineal.core.operand import (
    Copies,
    Matmul,
    Operand,
    empty_matrix,
    empty_operand,
    has_aligned_rows,
    padded_length,
    plain,
    present,
    scale_of,
)
from lineal.core.pattern import Pattern
from lineal.kernels.plan import Product, one_launch_is_faster
from lineal.kernels.replay import is_direct, is_recording
from lineal.ops.dispatch import backend_for, operator
from lineal.ops.grouped import quantize_stack


def quantize(
    x: Tensor,
    scaling: Scaling,
    *,
    rowwise: bool = True,
    columnwise: bool = False,
    amax_limit: float | None = None,
    pattern: Pattern | None = None,
    flat: bool = False,
) -> Copies:
    """The copies of `x`, which is a matrix, a stack of them, or a pattern's kept blocks.

    A `flat` columnwise copy is two vectors, which only `weight_gradient` reads. Shown padded
    rows, and one scale for so many tokens, the compiler would make a graph for each answer to
    "is there padding?" and "is there just one block?".
    """
    if pattern is None and x.dim() == 3:
        return quantize_stack(x, scaling, rowwise, columnwise)
    if scaling == UNSCALED:
        turned = None if pattern is None else pattern.T
        return plain(x, pattern) if rowwise else None, plain(x.mT, turned) if columnwise else None
    if not (rowwise or columnwise):
        return None, None
    made = _quantize(x, scaling, rowwise, columnwise, amax_limit, pattern, flat)
    return _copies(made, scaling, rowwise, columnwise, pattern)


def quantize_one(
    x: Tensor, scaling: Scaling, *, columnwise: bool = False, pattern: Pattern | None = None
) -> Operand:
    """The rowwise copy alone, or the columnwise copy alone."""
    copies = quantize(x, scaling, rowwise=not columnwise, columnwise=columnwise, pattern=pattern)
    return present(copies[1] if columnwise else copies[0])


def quantize_static(x: Tensor, scale: Tensor) -> Operand:
    """Quantize with one given fp32 scale, saturating. NaN and infinity give NaN bytes."""
    scale = scale.reshape(1, 1)
    return Operand(_quantize_static(x, scale), scale, SCALINGS["tensor"])


def quantize_gated(
    gate: Gate,
    scaling: Scaling,
    rowwise: bool,
    columnwise: bool,
    flat: bool,
    product: bool = False,
    sums: torch.dtype | None = None,
) -> tuple[list[Copies], Operand | None, list[Tensor]]:
    """The copies of each of the gate's results. The passes for gradients can also give the `sums`
    of their rows; and, where scales span whole columns, the `product`'s columnwise copy."""
    made = _quantize_gated(gate, scaling, rowwise, columnwise, flat, product, sums)
    each, count = 2 * (rowwise + columnwise), len(gate.shapes)
    parts, rest = [made[i * each : (i + 1) * each] for i in range(count)], made[count * each :]
    copies = [_copies(part, scaling, rowwise, columnwise, None) for part in parts]
    return copies, _copies(rest[:2], scaling, False, product, None)[1], rest[2 * product :]


@operator()
def write_gated(gate: Gate) -> list[Tensor]:
    outs = [gate.first.new_empty(shape) for shape in gate.shapes]
    backend_for(gate.first).write_gated(gate.contiguous(), outs)
    return outs


def dequantize(operand: Operand, dtype: torch.dtype, columns: int | None = None) -> Tensor:
    """The values of the kept blocks, or of the matrix, whose padding begins at `columns`."""
    values = operand.data.to(dtype) if operand.scale is None else _dequantize(operand, dtype)
    is_padded = columns is not None and operand.pattern is None and operand.scaling.run > 1
    return values[:, :columns].contiguous() if is_padded else values


def transpose(operand: Operand, columns: int) -> Operand:
    """The columnwise copy of a matrix of so many columns, of which the rowwise copy is left."""
    data, scale, scaling, pattern = operand
    if scale is None or pattern is not None or not is_direct(data, scale):
        values = data if scale is None else dequantize(operand, torch.bfloat16, columns)
        return quantize_one(values, scaling.turned, columnwise=True, pattern=pattern)
    out = empty_operand(columns, data.shape[0], scaling.turned, data.device)
    backend_for(data).transpose(operand, out)
    return out


def matmul_nt(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    dtype: torch.dtype,
    accumulate: str,
    addend: Tensor | None = None,
) -> Tensor:
    """`a @ b.T + bias` in a new contiguous matrix. Only `b` may be sparse. The `addend` has the
    result's shape and dtype, and is added after the result is rounded."""
    if a.scale is None and b.scale is None:
        if b.pattern is None:
            y = _unquantized_matmul_nt(a.data, b.data, bias, dtype)
            return y if addend is None else y + addend
        b = plain(b.data.to(a.data.dtype), b.pattern)
    return _matmul_nt(a, b, bias, dtype, accumulate, addend)


def joined_matmul_nt(
    factors: Sequence[tuple[Operand, Operand, Tensor | None]], dtype: torch.dtype, accumulate: str
) -> list[Tensor]:
    """`matmul_nt` of each a, b and bias. Those that share an operand may take one launch."""
    tensors = [x for a, b, bias in factors for x in (a.data, b.data, bias)]
    is_ours = all(b.scale is not None and b.pattern is None for _, b, _ in factors)
    if len(factors) < 2 or not is_ours or not is_direct(*tensors):
        return [matmul_nt(*each, dtype, accumulate) for each in factors]
    parts = [
        Matmul(a, b, bias, a.data.new_empty((a.shape[0], b.shape[0]), dtype=dtype))
        for a, b, bias in factors
    ]
    backend = backend_for(*[x for part in parts for x in (part.out, part.b.data)])
    backend.joined_matmul_nt(parts, accumulate)
    return [part.out for part in parts]


def can_gate(x: Tensor, width: int, product: Product) -> bool:
    """Whether `gated_matmul_nt` is for these tokens, and a gate and an up that have this width."""
    backend = backend_for(x) if is_direct(x) else reference
    return backend is not reference and backend.can_gate(x, width, product)


def gated_matmul_nt(
    a: Operand,
    factors: Sequence[tuple[Operand, Tensor | None]],
    activation: str,
    dtype: torch.dtype,
    accumulate: str,
) -> Tensor:
    """`activation(gate) * up`. They are `a`'s products with two weights and biases, or the halves
    of its product with one."""
    if len(factors) == 1:
        ((b, bias),) = factors
        pieces = zip(b.data.chunk(2), scale_of(b).chunk(2), strict=True)
        halves = [Operand(data, scale, b.scaling) for data, scale in pieces]
        factors = [*zip(halves, [None] * 2 if bias is None else bias.chunk(2), strict=True)]
    out = a.data.new_empty((a.shape[0], factors[0][0].shape[0]), dtype=dtype)
    gate, up = (Matmul(a, b, bias, out) for b, bias in factors)
    backend_for(out).gated_matmul_nt(gate, up, activation, accumulate)
    return out


def linear(
    x: Tensor,
    scaling: Scaling,
    weight: Operand,
    bias: Tensor | None,
    dtype: torch.dtype,
    accumulate: str,
) -> Tensor:
    """`matmul_nt` of the quantized x, in one launch where that is faster."""
    if (
        is_direct(x, weight.data, bias)
        and scaling != UNSCALED
        and weight.pattern is None
        and one_launch_is_faster(len(x), weight.data.numel(), scaling, is_eager=is_recording())
        and (backend := backend_for(x, weight.data)) is not reference
        and has_aligned_rows(x)
    ):
        out = x.new_empty((len(x), len(weight.data)), dtype=dtype)
        if backend.linear_in_one_launch(x, scaling, weight, bias, out, accumulate):
            return out
    return matmul_nt(quantize_one(x, scaling), weight, bias, dtype, accumulate)


def weight_gradient(
    dy: Operand,
    x: Operand,
    sizes: list[int],
    pattern: Pattern | None,
    dtype: torch.dtype,
    accumulate: str,
) -> Tensor:
    """The product of two columnwise copies, or its kept blocks. `sizes` are N, K and the tokens."""
    if dy.scale is None and x.scale is None:
        dtype = dy.data.dtype  # Autograd casts the result, as it does under autocast.
        if pattern is None:
            return _unquantized_matmul_nt(dy.data, x.data, None, dtype)
    return _weight_gradient(dy, x, sizes, pattern, dtype, accumulate)


def sum_in_order(terms: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """A new tensor: the terms added in fp32 from first to last, and rounded once."""
    out = terms[0].new_empty(terms[0].shape, dtype=dtype)
    backend = backend_for(out) if is_direct(*terms) else reference
    backend.sum_in_order([term.contiguous() for term in terms], out)
    return out


@operator()
def _quantize(
    x: Tensor,
    scaling: Scaling,
    rowwise: bool,
    columnwise: bool,
    amax_limit: float | None,
    pattern: Pattern | None,
    flat: bool,
) -> list[Tensor]:
    copies = _empty_copies(x.shape, x.device, scaling, rowwise, columnwise, pattern)
    backend_for(x).quantize(x, *copies, amax_limit)
    return _tensors(copies, flat)


@operator()
def _quantize_static(x: Tensor, scale: Tensor) -> Tensor:
    data = empty_matrix(x.shape[0], x.shape[1], E4M3, x.device)
    backend_for(x).quantize_static(x, scale, data)
    return data


@operator()
def _quantize_gated(
    gate: Gate,
    scaling: Scaling,
    rowwise: bool,
    columnwise: bool,
    flat: bool,
    product: bool,
    sums: torch.dtype | None,
) -> list[Tensor]:
    x, shapes = gate.first, gate.shapes
    outs = [_empty_copies(shape, x.device, scaling, rowwise, columnwise, None) for shape in shapes]
    extra = _empty_copies((x.shape[0], gate.columns), x.device, scaling, False, product, None)
    totals = [] if sums is None else [x.new_empty(columns, dtype=sums) for _, columns in shapes]
    backend_for(x).quantize_gated(gate.contiguous(), outs, extra[1], totals)
    return [tensor for copies in (*outs, extra) for tensor in _tensors(copies, flat)] + totals


@operator()
def _dequantize(operand: Operand, dtype: torch.dtype) -> Tensor:
    *rows, width = operand.data.shape
    out = operand.data.new_empty((*rows, operand.scaling.elements_in(width)), dtype=dtype)
    backend_for(out).dequantize(operand, out)
    return out


@operator(flops=lambda a, b, *_: 2 * a.data.shape[0] * b.scaling.elements_in(b.data.numel()))
def _matmul_nt(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    dtype: torch.dtype,
    accumulate: str,
    addend: Tensor | None,
) -> Tensor:
    out = a.data.new_empty((a.data.shape[0], b.shape[0]), dtype=dtype)
    backend_for(out, b.data).matmul_nt(a, b, bias, out, accumulate, addend)
    return out


@operator(flops=lambda dy, x, sizes, kept, *_: 2 * sizes[2] * math.prod(_stored(sizes, kept)))
def _weight_gradient(
    dy: Operand,
    x: Operand,
    sizes: list[int],
    pattern: Pattern | None,
    dtype: torch.dtype,
    accumulate: str,
) -> Tensor:
    out = dy.data.new_empty(_stored(sizes, pattern), dtype=dtype)
    backend = backend_for(out, dy.data)
    if dy.data.dim() == 1 and is_direct(out):
        dy, x = _unflattened(dy, sizes[0], sizes[2]), _unflattened(x, sizes[1], sizes[2])
    if pattern is None:
        backend.matmul_nt(dy, x, None, out, accumulate)
    else:
        backend.sampled_matmul_nt(dy, x, pattern, out, accumulate)
    return out


def _stored(sizes: list[int], pattern: Pattern | None) -> tuple[int, ...]:
    return (sizes[0], sizes[1]) if pattern is None else (pattern.kept, *pattern.block)


def _unquantized_matmul_nt(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    same = a.dtype == b.dtype == dtype and (bias is None or bias.dtype == dtype)
    common = dtype if same else torch.float32
    with torch.no_grad(), torch.autocast(a.device.type, enabled=False):
        addend = None if bias is None else bias.to(common)
        return torch.nn.functional.linear(a.to(common), b.to(common), addend).to(dtype)


def _empty_copies(
    shape: Sequence[int],
    device: torch.device,
    scaling: Scaling,
    rowwise: bool,
    columnwise: bool,
    pattern: Pattern | None,
) -> Copies:
    (rows, columns), turned = (shape, None) if pattern is None else (pattern.shape, pattern.T)
    return (
        empty_operand(rows, columns, scaling, device, pattern) if rowwise else None,
        empty_operand(columns, rows, scaling, device, turned) if columnwise else None,
    )


def _tensors(copies: Copies, flat: bool) -> list[Tensor]:
    tensors = [x for copy in copies if copy is not None for x in (copy.data, scale_of(copy))]
    if flat and copies[1] is not None:
        (rows, columns), scaling = copies[1].shape, copies[1].scaling
        lengths = rows * padded_length(columns), math.prod(scaling.scale_shape(rows, columns))
        tensors[-2:] = [
            x.as_strided((n,), (1,)) for x, n in zip(tensors[-2:], lengths, strict=True)
        ]
    return tensors


def _unflattened(operand: Operand, rows: int, columns: int) -> Operand:
    like = empty_operand(rows, columns, operand.scaling, torch.device("meta"))
    pairs = (operand.data, like.data), (scale_of(operand), scale_of(like))
    data, scale = (x.as_strided(model.shape, model.stride()) for x, model in pairs)
    return Operand(data, scale, operand.scaling)


def _copies(
    made: list[Tensor], scaling: Scaling, rowwise: bool, columnwise: bool, pattern: Pattern | None
) -> Copies:
    turned = None if pattern is None else pattern.T
    return (
        Operand(made[0], made[1], scaling, pattern) if rowwise else None,
        Operand(made[-2], made[-1], scaling, turned) if columnwise else None,
    )
