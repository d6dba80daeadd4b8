"""A QuantizedTensor as the plain tensors that travel, and back."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lineal.collectives.exchanges import Axis
from lineal.collectives.messages import breaks
from lineal.core.formats import WHOLE, scaling_of
from lineal.core.operand import Operand, scale_of
from lineal.ops.tensors import QuantizedTensor, rowwise_operand


def parts_of(q: QuantizedTensor) -> list[Tensor]:
    """The data and the scale of each copy."""
    copies = [copy for copy in (q.rowwise, q.columnwise) if copy is not None]
    return [part for copy in copies for part in (copy.data, copy.scale) if part is not None]


def from_parts(
    like: QuantizedTensor, shape: Sequence[int], parts: Sequence[Tensor]
) -> QuantizedTensor:
    """Undo `parts_of`, for a tensor of `shape`. The parts' own shapes do not matter."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    remaining = list(parts)

    def rebuilt(copy: Operand | None, shape: Sequence[int], height: int) -> Operand | None:
        if copy is None:
            return None
        data = remaining.pop(0).reshape(*shape[:-1], copy.scaling.width(shape[-1]))
        if copy.scale is None:
            return Operand(data, None, copy.scaling)
        down, across = copy.scaling.scale_shape(height, shape[-1])
        leading = shape[:-1] if copy.scaling.rows == 1 else (down,)
        return Operand(data, remaining.pop(0).reshape(*leading, across), copy.scaling)

    rowwise = rebuilt(like.rowwise, shape, rows)
    columnwise = rebuilt(like.columnwise, (columns, rows), columns)
    return QuantizedTensor(
        torch.Size(shape), like.dtype, like.format, like.role, rowwise, columnwise
    )


def require_intact(q: QuantizedTensor) -> None:
    """Raise unless the parts have the shapes and dtypes that the other ranks will expect."""
    if q.rowwise is not None or q.columnwise is None:
        rowwise_operand(q, "x")
    if q.columnwise is not None:
        rowwise_operand(q.T, "x's columnwise copy")


def with_own_scales(q: QuantizedTensor) -> QuantizedTensor:
    """The same values, with scales that stay valid beside the rows of another rank.

    Ranks have different scales for the whole tensor, so each row gets a copy of its rank's.
    """
    if scaling_of(q.format, q.role).name != "tensor":
        return q
    scaling = scaling_of("fp8", q.role)
    copies = [
        copy
        and Operand(copy.data, scale_of(copy).view(()).expand(*copy.data.shape[:-1], 1), scaling)
        for copy in (q.rowwise, q.columnwise)
    ]
    return QuantizedTensor(q.shape, q.dtype, "fp8", q.role, copies[0], copies[1])


def gathered_parts(q: QuantizedTensor, axis: Axis, size: int) -> list[tuple[Tensor, Axis]]:
    """Each of `parts_of(q)`, viewed so that a gather along its own axis gathers `q` along `axis`.

    Each copy is a matrix. Along one side of it lie `outer` runs, each of which grows by the
    other ranks' runs. The scales stay valid if no block would span two runs.
    """
    dim, sizes = axis
    is_last = dim == len(q.shape) - 1
    outer = 1 if is_last else math.prod(q.shape[:dim])
    inner = math.prod(q.shape[dim + 1 : -1])
    own = q.shape[dim] * inner
    runs = [own] * size if sizes is None else [length * inner for length in sizes]
    parts = []
    for name, source, side in (("rowwise", q, int(is_last)), ("columnwise", q.T, int(not is_last))):
        if source.rowwise is None:
            continue
        data, scale, scaling, _ = rowwise_operand(source, "x")
        block = scaling.columns if side else scaling.rows
        if side and scaling.is_packed:
            raise ValueError(
                f"x cannot be gathered along dim {dim}, along which its {name} copy is packed; "
                "use another dim, or gather before quantizing"
            )
        if scale is not None:
            _require_whole_blocks(q, name, dim, block, runs[:-1] if outer == 1 else runs)
        parts.append((data.unflatten(side, (outer, own)), Axis(side + 1, sizes and tuple(runs))))
        if scale is None:
            continue
        counts = tuple((run + block - 1) // block for run in runs)
        scale = scale.unflatten(side, (outer, (own + block - 1) // block))
        parts.append((scale, Axis(side + 1, sizes and counts)))
    return parts


def require_scales_by_row(q: QuantizedTensor) -> None:
    """Raise unless any rows of `q` can be sent with the same rows of each part."""
    rowwise = q.rowwise
    if q.columnwise is not None or rowwise is None:
        raise ValueError(
            "x has a columnwise copy, which cannot be split by rows; "
            "quantize it with columnwise=False"
        )
    if len(q.shape) < 2 or (rowwise.scale is not None and rowwise.scaling.rows != 1):
        raise ValueError(
            f"x of shape {tuple(q.shape)} has scales ({rowwise.scaling.name}) that span its first "
            "dimension; send it before quantizing, or use a format with scales for each row"
        )


def _require_whole_blocks(
    q: QuantizedTensor, name: str, dim: int, block: int, runs: Sequence[int]
) -> None:
    if block == WHOLE:
        cause = "has one scale for that whole length, and each rank has another"
    elif any(breaks(run % block == 0) for run in runs):
        cause = f"has scales for blocks of {block}, which shards of {runs} would cut"
    else:
        return
    remedy = f"quantize it with {name}=False, " if q.rowwise and q.columnwise else ""
    raise ValueError(
        f"x cannot be gathered along dim {dim}: its {name} copy {cause}; {remedy}"
        "use another dim, or gather before quantizing"
    )
