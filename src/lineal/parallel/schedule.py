"""The order of matmuls and transfers, for any transport and any format. No gradients here.

A gather multiplies the local chunk first, while the others arrive. A scatter is its mirror image:
it multiplies the local chunk last, while the others leave.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lineal import kernels, ops
from lineal.core.formats import Scaling
from lineal.core.operand import Operand
from lineal.parallel import signalled
from lineal.parallel.message import Layout, as_received
from lineal.parallel.transport import Transport


def gather(transport: Transport, matrix: Tensor, rows: Sequence[int], layout: Layout) -> Tensor:
    """The message that holds every rank's `matrix`, in rank order."""
    message, chunks = _outgoing(transport, matrix, rows, layout)
    with transport.gather(chunks):
        return message


def gather_and_multiply(
    transport: Transport,
    matrix: Tensor,
    rows: Sequence[int],
    layout: Layout,
    weight: Operand,
    bias: Tensor | None,
    accumulate: str,
) -> tuple[Tensor, Tensor]:
    """What `gather` gives, and its product with `weight.T`."""
    message, chunks = _outgoing(transport, matrix, rows, layout)
    out = matrix.new_empty((len(message), weight.shape[0]), dtype=layout.dtype)
    is_one_kernel = (
        weight.pattern is None
        and bias is None
        and len(set(rows)) == 1
        and ops.is_direct(matrix, weight.data)
        and feeds_kernel(transport, layout, weight.scaling, accumulate)
    )
    with transport.gather(chunks) as (wait, signals):
        if is_one_kernel and signals is not None:
            whole, pivot = layout.operand(message), transport.rank
            signalled.multiply(whole, weight, out, signals, pivot, transport.timeout, accumulate)
        else:
            parts = out.split(list(rows))
            for source in (transport.rank, *transport.peers):
                if source != transport.rank:
                    wait(source)
                chunk = layout.operand(chunks[source])
                multiply_into(chunk, weight, bias, parts[source], accumulate)
    return message, out


def feeds_kernel(transport: Transport, layout: Layout, weight: Scaling, accumulate: str) -> bool:
    """Whether signals can feed one kernel. The peers see no difference, so it needs no vote."""
    scalings = (as_received(layout.scaling), weight)
    return transport.has_signals and kernels.overlaps_signals(
        scalings, accumulate, layout.dtype, transport.device
    )


def multiply_and_scatter(
    transport: Transport,
    products: Sequence[tuple[Operand, Operand]],
    rows: Sequence[int],
    dtype: torch.dtype,
    result: torch.dtype,
    accumulate: str,
) -> Tensor:
    """This rank's rows of the sum of `a @ b.T` over `products` and over the ranks.

    Terms travel in `dtype`, and are added in rank order whoever arrived first.
    """
    columns, starts = products[0][1].shape[0], [0, *itertools.accumulate(rows)]

    def partial(owner: int) -> Tensor:
        span, terms = slice(starts[owner], starts[owner + 1]), []
        for a, b in products:
            terms.append(torch.empty((rows[owner], columns), dtype=dtype, device=transport.device))
            multiply_into(signalled.rows_of(a, span), b, None, terms[-1], accumulate)
        return terms[0] if len(terms) == 1 else ops.sum_in_order(terms, dtype)

    return scatter(transport, partial, rows, columns, dtype, result)


def scatter(
    transport: Transport,
    partial: Callable[[int], Tensor],
    rows: Sequence[int],
    columns: int,
    dtype: torch.dtype,
    result: torch.dtype,
) -> Tensor:
    """The sum of the terms that the ranks' `partial` gives for this rank."""
    signalled.raise_if_expired(transport.device)
    with transport.scatter(rows, columns, dtype) as (send, receive):
        for destination in transport.peers:
            send(destination, partial(destination))
        partials = {transport.rank: partial(transport.rank)} | receive()
        return ops.sum_in_order([partials[rank] for rank in range(transport.size)], result)


def multiply_into(
    a: Operand, b: Operand, bias: Tensor | None, out: Tensor, accumulate: str
) -> None:
    is_plain = bias is None and b.pattern is None and a.data.dtype == b.data.dtype == out.dtype
    if is_plain and ops.is_direct(out):
        torch.mm(a.data, b.data.T, out=out)
    else:
        ops.matmul_nt_into(a, b, bias, out, accumulate)


def _outgoing(
    transport: Transport, matrix: Tensor, rows: Sequence[int], layout: Layout
) -> tuple[Tensor, Sequence[Tensor]]:
    """A message with only this rank's chunk written, and all its chunks."""
    signalled.raise_if_expired(transport.device)
    message = layout.empty(sum(rows), matrix.device)
    chunks = message.split(list(rows))
    layout.write(chunks[transport.rank], matrix)
    return message, chunks
