"""The public tensor interface: `quantize`, `QuantizedTensor` and `matmul_nt`."""

import math
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from lineal import ops
from lineal.core.formats import (
    ACCUMULATIONS,
    UNSCALED,
    Role,
    Scaling,
    require_choice,
    require_float_dtype,
    require_float_tensor,
    scaling_of,
)
from lineal.core.operand import Copies, Operand, plain
from lineal.core.versions import described


@dataclass(eq=False, repr=False)
class QuantizedTensor:
    """What `quantize` returns: a tensor's rowwise copy, its columnwise copy, or both.

    Each copy is None or has `.data` and `.scale`. The rowwise data has the tensor's shape. The
    columnwise data is the transpose of the matrix whose rows are the leading dimensions. In
    "int8" each row of data is rotated, and padded to a multiple of 128. A 4-bit weight has
    two elements in each byte, and is padded to whole blocks.
    """

    shape: torch.Size
    dtype: torch.dtype
    """The dtype of the tensor that was quantized."""
    format: str
    role: Role
    rowwise: Operand | None
    columnwise: Operand | None

    @property
    def device(self) -> torch.device:
        return _any_copy(self).data.device

    @property
    def T(self) -> "QuantizedTensor":
        """The transposed matrix, which shares this tensor's memory: the two copies swap."""
        rows, columns = _matrix_shape(self.shape)
        rowwise = None if self.rowwise is None else _as_matrix(self.rowwise, self.shape, "self")
        shape = torch.Size((columns, rows))
        return QuantizedTensor(shape, self.dtype, self.format, self.role, self.columnwise, rowwise)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values of the rowwise copy, or of the columnwise copy if there is no other."""
        if dtype != torch.float64:
            require_float_dtype("dtype", dtype)
        _any_copy(self)
        transposed = self.rowwise is None
        source = self.T if transposed else self
        operand, columns = rowwise_operand(source, "the tensor"), source.shape[-1]
        values = ops.dequantize(
            operand, torch.float32 if dtype == torch.float64 else dtype, columns
        )
        values = (values.T if transposed else values).reshape(self.shape)
        # Unscaled values are the copy itself, which a later `out=` overwrites.
        return values.to(dtype, copy=operand.scale is None)

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"format={self.format!r}, role={self.role!r}, rowwise={self.rowwise is not None}, "
            f"columnwise={self.columnwise is not None})"
        )


def quantize(
    x: Tensor,
    format: str = "fp8",
    *,
    role: Role = "activation",
    rowwise: bool = True,
    columnwise: bool = False,
    amax_limit: float | None = None,
    out: QuantizedTensor | None = None,
) -> QuantizedTensor:
    """Quantize `x`, whose leading dimensions count as rows. No gradient flows through this.

    Args:
        role: "activation" or "weight"; "fp8-block" gives them different blocks. Only a weight
            gets the 4 bits of "mxfp4" and "nvfp4".
        rowwise: make the copy of `x`.
        columnwise: make the copy of `x.T`, from the original values.
        amax_limit: cap each block's amax; larger elements saturate.
        out: make this hold exactly the copies asked for. Those that it has are overwritten
            in place, missing ones are allocated, and the others are dropped.
    """
    scaling = scaling_of(format, role)
    require_float_tensor("x", x)
    if x.dim() == 0:
        raise ValueError("x has no dimension to quantize along; pass x.reshape(1)")
    if not (rowwise or columnwise):
        raise ValueError("no copy was asked for; pass rowwise=True, columnwise=True or both")
    limit = None if amax_limit is None else _checked_limit(amax_limit)
    matrix = x.detach().reshape(_matrix_shape(x.shape))
    if scaling == UNSCALED:
        # The result owns its memory in every format, so a later `out=` cannot write to x.
        matrix = matrix.clone()
    first = second = None
    if out is not None:
        _check_out(out, x, format, scaling)
        first, second = _refill(out, matrix, bool(rowwise), bool(columnwise), limit)
    rowwise, columnwise = bool(rowwise) and first is None, bool(columnwise) and second is None
    new = ops.quantize(matrix, scaling, rowwise=rowwise, columnwise=columnwise, amax_limit=limit)
    first, second = _shaped(first or new[0], x.shape), second or new[1]
    if out is None:
        return QuantizedTensor(x.shape, x.dtype, format, role, first, second)
    out.dtype, out.role, out.rowwise, out.columnwise = x.dtype, role, first, second
    return out


def matmul_nt(
    a: QuantizedTensor | Tensor,
    b: QuantizedTensor | Tensor,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate: str = "precise",
) -> Tensor:
    """`a @ b.T + bias`, for `a` of [..., K] and `b` of [N, K]. No gradient flows through this.

    The operands may have any two formats; a plain tensor is used as it is. The result has the
    dtype of `out`, else `out_dtype`, else the one that `a` had before it was quantized.
    """
    require_choice("accumulate", accumulate, ACCUMULATIONS)
    left, right = rowwise_operand(a, "a"), rowwise_operand(b, "b")
    check_product(
        left.data, right.data, bias, names=("a", "b"), right_shape=b.shape, width=a.shape[-1]
    )
    shape = (*a.shape[:-1], b.shape[0])
    if out_dtype is not None:
        require_float_dtype("out_dtype", out_dtype)
    if out is None:
        return ops.matmul_nt(left, right, bias, out_dtype or a.dtype, accumulate).view(shape)
    check_product_out(out, shape, left.data.device)
    if out_dtype not in (None, out.dtype):
        raise TypeError(f"out is {out.dtype} but out_dtype is {out_dtype}; pass only one of them")
    ops.matmul_nt_into(left, right, bias, out, accumulate)
    return out


def rowwise_operand(x: QuantizedTensor | Tensor, name: str) -> Operand:
    """The checked matrix that a matmul reads for `x`."""
    if not isinstance(x, QuantizedTensor):
        require_float_tensor(name, x)
        if x.dim() == 0:
            raise ValueError(f"{name} has no dimension to sum over; pass {name}.reshape(1)")
        return plain(x.reshape(_matrix_shape(x.shape)))
    if x.rowwise is None:
        raise ValueError(
            f"{name} has no rowwise copy; quantize it with rowwise=True "
            "(or with columnwise=True, if it is the .T of what was quantized)"
        )
    return _as_matrix(x.rowwise, x.shape, name)


def check_product(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None,
    *,
    names: tuple[str, str],
    right_shape: torch.Size,
    width: int | None = None,
) -> None:
    """Raise unless `left @ right.T + bias` is defined. `width` is left's without any padding."""
    width = left.shape[-1] if width is None else width
    if len(right_shape) != 2:
        raise ValueError(f"{names[1]} has shape {tuple(right_shape)}; it must be a matrix [N, K]")
    if width != right_shape[1]:
        raise ValueError(
            f"{names[1]} has {right_shape[1]} columns but {names[0]} has {width}; "
            f"{names[1]} must be [N, {width}], so transpose it or check the sizes"
        )
    device = left.device
    _require_device(names[1], right.device, names[0], device)
    if bias is not None:
        require_float_tensor("bias", bias)
        if bias.shape != right_shape[:1]:
            raise ValueError(
                f"bias has shape {tuple(bias.shape)} but {names[1]} has {right_shape[0]} rows; "
                "pass one entry for each"
            )
        _require_device("bias", bias.device, names[0], device)


def check_product_out(out: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    """Raise unless `out` can take a product of this shape, whose left operand is on `device`."""
    require_float_tensor("out", out)
    if out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)} but the product has {shape}")
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "out requires a gradient, which this matmul lacks; detach it, or use lineal.linear"
        )
    _require_device("out", out.device, "a", device)


def _require_device(name: str, device: torch.device, other: str, expected: torch.device) -> None:
    if device != expected:
        raise ValueError(f"{name} is on {device} but {other} is on {expected}; move one of them")


def _matrix_shape(shape: torch.Size) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1]


def _any_copy(q: QuantizedTensor) -> Operand:
    copy = q.columnwise if q.rowwise is None else q.rowwise
    if copy is None:
        raise ValueError("the QuantizedTensor holds no copy; fill it with quantize(x, out=...)")
    return copy


def _scale_shape(scaling: Scaling, shape: torch.Size) -> tuple[int, ...]:
    down, across = scaling.scale_shape(*_matrix_shape(shape))
    return (*shape[:-1], across) if scaling.rows == 1 else (down, across)


def _shaped(copy: Operand | None, shape: torch.Size) -> Operand | None:
    """Give a rowwise copy its tensor's leading dimensions."""
    if copy is None or len(shape) == 2:
        return copy
    scale = None if copy.scale is None else copy.scale.view(_scale_shape(copy.scaling, shape))
    return Operand(copy.data.view(*shape[:-1], copy.shape[1]), scale, copy.scaling)


def _as_matrix(copy: Operand, shape: torch.Size, name: str) -> Operand:
    """Undo `_shaped`. Users can replace a copy's tensors, and kernels trust them, so check."""
    data, scale, scaling, _ = copy
    if scaling != UNSCALED:
        _require_part(
            f"{name}'s data", data, (*shape[:-1], scaling.width(shape[-1])), scaling.dtype
        )
        _require_part(f"{name}'s scale", scale, _scale_shape(scaling, shape), scaling.scale_dtype)
    if scale is not None:
        _require_device(f"{name}'s scale", scale.device, "its data", data.device)
    if len(shape) == 2:
        return copy
    rows, columns = _matrix_shape(shape)
    scale = None if scale is None else scale.reshape(scaling.scale_shape(rows, columns))
    return Operand(data.reshape(rows, data.shape[-1]), scale, scaling)


def _require_part(
    name: str, part: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype
) -> None:
    if part is None or part.shape != shape or part.dtype != dtype:
        raise ValueError(f"{name} is {described(part)}; its format needs {dtype} of shape {shape}")


def _checked_limit(amax_limit: float) -> float:
    if isinstance(amax_limit, bool) or not isinstance(amax_limit, int | float):
        raise TypeError(f"amax_limit is a {type(amax_limit).__name__}; pass a float or None")
    if not amax_limit > 0:
        raise ValueError(f"amax_limit is {amax_limit}; pass a positive number or None")
    return min(float(amax_limit), torch.finfo(torch.float32).max)


def _check_out(out: QuantizedTensor, x: Tensor, format: str, scaling: Scaling) -> None:
    if not isinstance(out, QuantizedTensor):
        raise TypeError(f"out is a {type(out).__name__}; pass what quantize returned earlier")
    if out.shape != x.shape:
        raise ValueError(
            f"out has shape {tuple(out.shape)} but x has {tuple(x.shape)}; leave out= away "
            "to get a new tensor"
        )
    if out.format != format:
        raise ValueError(f"out has format {out.format!r}, not {format!r}; pass that format")
    if scaling_of(out.format, out.role) != scaling:
        raise ValueError(f"out has the blocks of role {out.role!r}; pass that role")
    if scaling == UNSCALED and out.dtype != x.dtype:
        raise TypeError(f"out holds {out.dtype} but x is {x.dtype}; cast x")
    if out.rowwise is not None or out.columnwise is not None:
        _require_device("out", out.device, "x", x.device)


def _refill(
    out: QuantizedTensor, matrix: Tensor, rowwise: bool, columnwise: bool, limit: float | None
) -> Copies:
    """Overwrite those of the copies asked for that `out` has, and return them as matrices."""
    first = second = None
    if rowwise and out.rowwise is not None:
        first = _as_matrix(out.rowwise, out.shape, "out")
    if columnwise and out.columnwise is not None:
        second = _as_matrix(out.columnwise, matrix.T.shape, "out's columnwise copy")
    if kept := [copy for copy in (first, second) if copy is not None]:
        # A copy that validation made under inference mode can only be written under it.
        is_inference = ops.is_direct(matrix) and any(copy.data.is_inference() for copy in kept)
        with torch.inference_mode() if is_inference else nullcontext():
            ops.quantize_into(matrix, (first, second), limit)
    return first, second
