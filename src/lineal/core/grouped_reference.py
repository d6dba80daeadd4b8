"""`reference` for rows in groups: each group is a matrix of its own.

The host sees every size here, so what the kernels answer with NaN is an error.
"""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from lineal.core import pieces, reference
from lineal.core.formats import WHOLE
from lineal.core.groups import BLOCK, Groups, Routing, Rows
from lineal.core.operand import Operand, plain


def tabulate(ends: Tensor, rows: int, groups: Groups) -> None:
    edges = [0, *ends.tolist()]
    blocks: list[tuple[int, int, int]] = []
    firsts = [(0, 0)]
    for group, (start, end) in enumerate(itertools.pairwise(edges)):
        if not start <= end <= rows:
            raise ValueError(
                f"ends[{group}] is {end}, after {start}, and x has {rows} rows; pass the running "
                "sum of the groups' sizes"
            )
        blocks += [(row, min(row + BLOCK, end), group) for row in range(start, end, BLOCK)]
        firsts.append((end, len(blocks)))
    blocks += [(0, 0, 0)] * (len(groups.blocks) - len(blocks))
    counts = [end[1] - start[1] for start, end in itertools.pairwise(firsts)] + [0]
    order = sorted(range(len(counts)), key=lambda group: -counts[group])
    spans = [(*first, group) for first, group in zip(firsts, order, strict=True)]
    for table, entries in zip(groups, (spans, blocks), strict=True):
        table.copy_(torch.tensor(entries, device="cpu").view(table.shape))


def route(index: Tensor, routing: Routing) -> None:
    experts, flat = routing.groups.number, index.flatten()
    if (wrong := flat[(flat < 0) | (flat > experts)]).numel():
        raise IndexError(
            f"index holds {int(wrong[0])}, but there are {experts} experts; pass 0 to "
            f"{experts - 1}, or {experts} for none"
        )
    slots = flat.argsort(stable=True)
    routing.slots.copy_(slots)
    routing.tokens.copy_(slots // max(index.shape[1], 1))
    routing.places.copy_(slots.argsort().view(index.shape))
    tabulate(flat.bincount(minlength=experts)[:experts].cumsum(0), len(flat), routing.groups)


@torch.no_grad()
def quantize_rows(
    rows: Rows,
    groups: Groups,
    rowwise: Operand | None,
    columnwise: Operand | None,
    dweights: Tensor | None,
) -> None:
    """Fill the copies. Given `dh`, also add the gradient of each row's weight to `dweights`."""
    for group, (start, end), (first, last) in spans(groups):
        matrix = values(rows, slice(start, end), dweights)
        if rowwise is not None:
            reference.quantize(matrix[:, : rowwise.shape[1]], part(rowwise, start, end), None, None)
        if columnwise is not None:
            padded = F.pad(matrix, (0, 0, 0, last - first - len(matrix)))
            reference.quantize(padded, None, segment(columnwise, group, first, last), None)


@torch.no_grad()
def quantize_stack(
    stack: Tensor, rowwise: Operand | None, columnwise: Operand | None, column_amax: Tensor | None
) -> None:
    """`column_amax` is filled along with a rowwise copy, and saves a columnwise one a pass."""
    for matrices, copy in ((stack, rowwise), (stack.mT, columnwise)):
        if copy is not None and copy.scaling.is_packed:
            for index, matrix in enumerate(matrices):  # Each has its own divisor.
                rows = index * len(matrix), (index + 1) * len(matrix)
                reference.quantize(matrix, part(copy, *rows), None, None)
        elif copy is not None:
            reference.quantize(matrices.flatten(0, 1), copy, None, None)
    if rowwise is not None and column_amax is not None and stack.numel() > 0:
        column_amax.copy_(stack.abs().amax(1))


def transpose_stack(operand: Operand, number: int, out: Operand) -> None:
    shape = operand.shape[0], out.shape[0] // number
    values = operand.data.new_empty(shape, dtype=torch.bfloat16)
    reference.dequantize(operand, values)
    quantize_stack(values.unflatten(0, (number, -1)), None, out, None)


def grouped_matmul_nt(
    a: Operand, b: Operand, bias: Tensor | None, groups: Groups, out: Tensor, accumulate: str
) -> None:
    """Each group's rows of `a` times its matrix in the stack `b`. Later rows stay unwritten."""
    n = out.shape[1]
    for group, (start, end), _ in spans(groups):
        left, right = part(a, start, end), part(b, group * n, (group + 1) * n)
        addend = None if bias is None else bias[group]
        reference.matmul_nt(left, right, addend, out[start:end], accumulate)


def segmented_matmul_nt(
    a: Operand, b: Operand, groups: Groups, out: Tensor, accumulate: str
) -> None:
    """`out[g]` is the product of group g's segments of two columnwise copies."""
    out.zero_()
    for group, _, columns in spans(groups):
        left, right = segment(a, group, *columns), segment(b, group, *columns)
        reference.matmul_nt(left, right, None, out[group], accumulate)


def finish(out: Tensor, groups: Groups) -> None:
    """Zero a matrix's rows that follow the groups. Kernels fill any `out` with NaN if the ends
    made no sense."""
    if out.dim() == 2:
        out[int(groups.spans[-1, 0]) :] = 0


def combine(rows: Tensor, places: Tensor, groups: Groups, out: Tensor) -> None:
    """Each token's rows, added in fp32 in the order of its slots."""
    total = torch.zeros_like(out, dtype=torch.float32)
    for place in places.T:
        total += rows[place].where((place < groups.spans[-1, 0])[:, None], 0)
    out.copy_(total)


def by_slot(terms: Tensor, places: Tensor, out: Tensor) -> None:
    """Each slot gets the sum of its row's column of `terms`."""
    out.copy_(terms.sum(0)[places.flatten()])


def spans(groups: Groups) -> Iterator[tuple[int, tuple[int, int], tuple[int, int]]]:
    """Each group that has rows, with them and with its columns in a columnwise copy."""
    for group, (start, end) in enumerate(itertools.pairwise(groups.spans.tolist())):
        if start[0] < end[0]:
            yield group, (start[0], end[0]), (start[1] * BLOCK, end[1] * BLOCK)


def values(rows: Rows, span: slice, dweights: Tensor | None) -> Tensor:
    matrix = rows.matrix[span if rows.tokens is None else rows.tokens[span]]
    if rows.weights is None or rows.slots is None:
        return matrix
    (gate, up), slots = matrix.float().chunk(2, 1), rows.slots[span]
    dh = None if rows.dh is None else rows.dh[span].float()
    results = reference.gated(gate, up, dh, rows.activation)
    if rows.with_product:
        results += reference.gated(gate, up, None, rows.activation)
    if dweights is not None:
        dweights[0, span] += (results[1] * up).sum(1)
    return (torch.cat(results, 1) * rows.weights[slots, None]).to(matrix.dtype)


def part(operand: Operand, start: int, end: int) -> Operand:
    if operand.scale is None:
        return plain(operand.data[start:end])
    return pieces.cut(operand, 0, start, end)


def segment(operand: Operand, group: int, first: int, last: int) -> Operand:
    data, scale, scaling, _ = operand
    if scale is None:
        return plain(data[:, first:last])
    if scaling.columns != WHOLE:
        return pieces.cut(operand, 1, first, last)
    return Operand(data[:, first:last], scale[:, group : group + 1], scaling)
