"""The operations on rows in groups, and on stacks of weights [groups, N, K].

A quantized stack is one operand, with its matrices one below another.
"""

import torch
from torch import Tensor

from lineal.core.formats import SCALINGS, UNSCALED, WHOLE, Scaling
from lineal.core.groups import BLOCK, Groups, Routing, Rows, empty_groups
from lineal.core.operand import Copies, Operand, empty_operand, plain, scale_of
from lineal.kernels import tile_plan
from lineal.ops.dispatch import grouped_backend_for as backend_for
from lineal.ops.dispatch import operator

_BY_ROW = SCALINGS["row"]


@operator()
def tabulate(ends: Tensor, rows: int) -> list[Tensor]:
    """The fields of `Groups`."""
    groups = empty_groups(ends.shape[0], rows, ends.device)
    backend_for(groups.blocks).tabulate(ends.contiguous(), rows, groups)
    return [*groups]


@operator()
def route(index: Tensor, experts: int) -> list[Tensor]:
    """The fields of `Groups`, and then the others of `Routing`."""
    rows = index.numel()
    tables = [index.new_empty(n, dtype=torch.int32) for n in (rows, rows, index.shape)]
    groups = empty_groups(experts, rows, index.device)
    backend_for(index).route(index.contiguous(), Routing(groups, *tables))
    return [*groups, *tables]


def quantize_rows(
    rows: Rows, groups: Groups, scaling: Scaling, rowwise: bool, columnwise: bool
) -> Copies:
    """Unquantized rows get only the rowwise copy."""
    if scaling == UNSCALED:
        matrix = rows.matrix[rows.tokens] if rowwise and rows.tokens is not None else rows.matrix
        return plain(matrix) if rowwise else None, None
    if not (rowwise or columnwise):
        return None, None
    made = _quantize_rows(rows, groups, scaling, rowwise, columnwise)
    return _copies(made, scaling, rowwise, columnwise)


def quantize_gate_gradient(
    rows: Rows, groups: Groups, scaling: Scaling, columnwise: bool, product: bool
) -> tuple[Copies, Operand | None, Tensor]:
    """For rows with `dh`: their copies, the `product`'s columnwise one, and for `by_slot` the
    terms of the routing weights' gradient."""
    wide = rows.matrix.shape[1]
    # A thread then holds about twice as much.
    together = product and columnwise and tile_plan.can_survey(2 * wide, scaling)
    together = together and not scaling.rotation
    *made, terms = _quantize_rows(
        rows._replace(with_product=together), groups, scaling, True, columnwise
    )
    along, down = _copies(made, scaling, True, columnwise)
    if not together:
        turned = quantize_rows(rows._replace(dh=None), groups, scaling, False, product)[1]
        return (along, down), turned, terms
    own, rest = (
        Operand(made[2][at], made[3][at], scaling) for at in (slice(wide), slice(wide, None))
    )
    return (along, own), rest, terms


def quantize_stack(
    stack: Tensor,
    scaling: Scaling,
    rowwise: bool,
    columnwise: bool,
    column_amax: Tensor | None = None,
) -> Copies:
    """`column_amax`, from `quantize_and_survey`, saves the columnwise copy a pass."""
    if scaling == UNSCALED:
        along = plain(stack.flatten(0, 1)) if rowwise else None
        return along, plain(stack.mT.flatten(0, 1)) if columnwise else None
    made = _quantize_stack(stack, scaling, rowwise, columnwise, column_amax)
    return _copies(made, scaling, rowwise, columnwise)


def should_survey(weight: Tensor, scaling: Scaling) -> bool:
    """For a stack, or for one matrix."""
    is_large = weight.dim() == 3 or weight.numel() >= tile_plan.SURVEYED_WEIGHTS
    # A columnwise copy that is rotated has other amaxes than the weight's columns.
    is_suited = weight.stride(-1) == 1 and not scaling.rotation
    return is_large and is_suited and tile_plan.can_survey(weight.shape[-1], scaling)


def quantize_and_survey(stack: Tensor) -> tuple[Operand, Tensor]:
    """The copy with a scale for each row, and from the same pass the amax of each column."""
    data, scale, column_amax = _quantize_and_survey(stack)
    return Operand(data, scale, _BY_ROW), column_amax


def transpose_stack(operand: Operand, number: int, columns: int) -> Operand:
    """The columnwise copy of a stack [number, N, columns], from its rowwise copy."""
    data, scale = _transpose_stack(operand, number, columns)
    return Operand(data, scale, operand.scaling.turned)


def _flops(a: Operand, b: Operand, bias: Tensor | None, groups: Groups, *_: object) -> int:
    return 2 * len(a.data) * b.scaling.elements_in(b.data.numel()) // groups.number


@operator(flops=_flops)
def grouped_matmul_nt(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    groups: Groups,
    dtype: torch.dtype,
    accumulate: str,
    finishes: bool,
) -> Tensor:
    """Each group's rows of `a` times its matrix in `b`. Unless this `finishes`, the rows after the
    groups stay unwritten."""
    out = a.data.new_empty((a.shape[0], b.shape[0] // groups.number), dtype=dtype)
    backend = backend_for(out, b.data)
    bias = None if bias is None else bias.contiguous()
    backend.grouped_matmul_nt(a, b, bias, groups, out, accumulate)
    if finishes:
        backend.finish(out, groups)
    return out


@operator(flops=lambda dy, x, groups, rows, *_: 2 * rows * len(dy.data) * len(x.data))
def segmented_matmul_nt(
    dy: Operand,
    x: Operand,
    groups: Groups,
    rows: int,
    dtype: torch.dtype,
    accumulate: str,
    finishes: bool,
) -> Tensor:
    """A stack's gradient, from the columnwise copies of `rows` rows."""
    out = dy.data.new_empty((groups.number, dy.shape[0], x.shape[0]), dtype=dtype)
    backend = backend_for(out, dy.data)
    backend.segmented_matmul_nt(dy, x, groups, out, accumulate)
    if finishes:
        backend.finish(out, groups)
    return out


@operator()
def combine(rows: Tensor, places: Tensor, groups: Groups) -> Tensor:
    """The sum of each token's rows."""
    out = rows.new_empty((places.shape[0], rows.shape[1]))
    backend_for(rows).combine(rows, places, groups, out)
    return out


@operator()
def by_slot(terms: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
    """The sums of `terms` [any, rows], in the order of the slots."""
    out = terms.new_empty(places.numel(), dtype=dtype)
    backend_for(out).by_slot(terms, places, out)
    return out


@operator()
def _quantize_rows(
    rows: Rows, groups: Groups, scaling: Scaling, rowwise: bool, columnwise: bool
) -> list[Tensor]:
    (height, width), matrix = rows.shape, rows.matrix
    own = width if rows.dh is None else matrix.shape[1]
    along = empty_operand(height, own, scaling, matrix.device) if rowwise else None
    down = empty_columnwise(width, groups, scaling) if columnwise else None
    dweights = []
    if rows.dh is not None:
        # One term for each tile of the gate, since floats must not be added by atomics.
        terms = 1 if tile_plan.can_survey(own, scaling) else own // 2 // tile_plan.NARROWEST_TILE
        dweights = [torch.zeros((terms, height), dtype=torch.float32, device=matrix.device)]
    backend = backend_for(matrix, groups.blocks)
    backend.quantize_rows(rows, groups, along, down, dweights[0] if dweights else None)
    return _tensors(along, down) + dweights


@operator()
def _quantize_stack(
    stack: Tensor, scaling: Scaling, rowwise: bool, columnwise: bool, column_amax: Tensor | None
) -> list[Tensor]:
    number, rows, columns = stack.shape
    along = empty_operand(number * rows, columns, scaling, stack.device) if rowwise else None
    down = empty_operand(number * columns, rows, scaling, stack.device) if columnwise else None
    backend_for(stack).quantize_stack(stack, along, down, column_amax)
    return _tensors(along, down)


@operator()
def _quantize_and_survey(stack: Tensor) -> list[Tensor]:
    number, rows, columns = stack.shape
    copy = empty_operand(number * rows, columns, _BY_ROW, stack.device)
    column_amax = torch.zeros((number, columns), dtype=torch.float32, device=stack.device)
    backend_for(stack).quantize_stack(stack, copy, None, column_amax)
    return [*_tensors(copy), column_amax]


@operator()
def _transpose_stack(operand: Operand, number: int, columns: int) -> list[Tensor]:
    rows, scaling = operand.shape[0], operand.scaling.turned
    out = empty_operand(number * columns, rows // number, scaling, operand.data.device)
    backend_for(operand.data).transpose_stack(operand, number, out)
    return _tensors(out)


def empty_columnwise(columns: int, groups: Groups, scaling: Scaling) -> Operand:
    """The scales start as zeros: no tile writes those of an empty group, or of mere padding."""
    device = groups.blocks.device
    copy = empty_operand(columns, BLOCK * groups.blocks.shape[0], scaling, device)
    if scaling.columns == WHOLE:
        scale = torch.zeros((groups.number, columns), dtype=torch.float32, device=device)
        return copy._replace(scale=scale.T)
    if scaling.power_of_two:
        scale_of(copy).view(torch.uint8).zero_()
    return copy


def _tensors(*copies: Operand | None) -> list[Tensor]:
    return [x for copy in copies if copy is not None for x in (copy.data, scale_of(copy))]


def _copies(made: list[Tensor], scaling: Scaling, rowwise: bool, columnwise: bool) -> Copies:
    return (
        Operand(made[0], made[1], scaling) if rowwise else None,
        Operand(made[2 * rowwise], made[2 * rowwise + 1], scaling) if columnwise else None,
    )
