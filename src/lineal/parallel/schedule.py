"""The order of matmuls and transfers, for any transport and any format. No gradients here.

A gather multiplies the local chunk first, while the others arrive. A scatter is its mirror image:
it multiplies the local chunk last, while the others leave.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lineal import kernels, ops
from lineal.core.formats import UNSCALED, Scaling
from lineal.core.operand import Operand
from lineal.parallel import signalled
from lineal.parallel.message import Layout, as_received
from lineal.parallel.transport import Transport


class Schedule(NamedTuple):
    """Exchanges of matrices that hold each rank's `rows` together, in rank order."""

    transport: Transport
    rows: list[int]

    def gather(self, matrix: Tensor, layout: Layout) -> Operand:
        """Every rank's `matrix`."""
        whole, chunks = self._outgoing(matrix, layout)
        with self.transport.gather(chunks):
            return whole

    def whole(self, matrix: Tensor) -> Tensor:
        """The same, unquantized."""
        return self.gather(matrix, Layout(matrix.shape[1], UNSCALED, matrix.dtype)).data

    def gather_and_multiply(
        self, matrix: Tensor, layout: Layout, weight: Operand, bias: Tensor | None, accumulate: str
    ) -> tuple[Operand, Tensor]:
        """What `gather` gives, and its product with `weight.T`."""
        transport, (whole, chunks) = self.transport, self._outgoing(matrix, layout)
        out = matrix.new_empty((sum(self.rows), weight.shape[0]), dtype=layout.dtype)
        is_one_kernel = (
            weight.pattern is None
            and bias is None
            and len(set(self.rows)) == 1
            and ops.is_direct(matrix, weight.data)
            and feeds_kernel(transport, layout, weight.scaling, accumulate)
        )
        with transport.gather(chunks) as (wait, signals):
            if is_one_kernel and signals is not None:
                pivot, timeout = transport.rank, transport.timeout
                wait(pivot)
                signalled.multiply(whole, weight, out, signals, pivot, timeout, accumulate)
            else:
                parts = out.split(self.rows)
                for source in (transport.rank, *transport.peers):
                    if source != transport.rank:
                        wait(source)
                    chunk = layout.operand(chunks[source])
                    multiply_into(chunk, weight, bias, parts[source], accumulate)
        return whole, out

    def summed(self, matrix: Tensor) -> Tensor:
        """This rank's rows of the sum over the ranks."""
        parts = matrix.split(self.rows)
        return self._scatter(parts.__getitem__, matrix.shape[1], matrix.dtype, matrix.dtype)

    def multiply_and_scatter(
        self,
        products: Sequence[tuple[Operand, Operand]],
        dtype: torch.dtype,
        result: torch.dtype,
        accumulate: str,
    ) -> Tensor:
        """This rank's rows of the sum of `a @ b.T` over `products` and over the ranks.

        Terms travel in `dtype`, and are added in rank order whoever arrived first.
        """
        columns, starts = products[0][1].shape[0], [0, *itertools.accumulate(self.rows)]

        def partial(owner: int) -> Tensor:
            span, terms = slice(starts[owner], starts[owner + 1]), []
            for a, b in products:
                terms.append(a.data.new_empty((self.rows[owner], columns), dtype=dtype))
                multiply_into(signalled.rows_of(a, span), b, None, terms[-1], accumulate)
            return terms[0] if len(terms) == 1 else ops.sum_in_order(terms, dtype)

        return self._scatter(partial, columns, dtype, result)

    def _scatter(
        self, partial: Callable[[int], Tensor], width: int, dtype: torch.dtype, result: torch.dtype
    ) -> Tensor:
        """The sum of the terms that the ranks' `partial` gives for this rank."""
        transport = self.transport
        signalled.raise_if_expired(transport.device)
        with transport.scatter(self.rows, width, dtype) as (send, receive):
            for destination in transport.peers:
                send(destination, partial(destination))
            partials = {transport.rank: partial(transport.rank)} | receive()
            return ops.sum_in_order([partials[rank] for rank in range(transport.size)], result)

    def _outgoing(self, matrix: Tensor, layout: Layout) -> tuple[Operand, Sequence[Tensor]]:
        """A message with only this rank's chunk written, and the bytes of all its chunks."""
        signalled.raise_if_expired(self.transport.device)
        message = layout.empty(sum(self.rows), matrix.device)
        chunks = message.split(self.rows)
        layout.write(chunks[self.transport.rank], matrix)
        return layout.operand(message), chunks


def feeds_kernel(transport: Transport, layout: Layout, weight: Scaling, accumulate: str) -> bool:
    """Whether signals can feed one kernel. The peers see no difference, so it needs no vote."""
    scalings = (as_received(layout.scaling), weight)
    return transport.has_signals and kernels.overlaps_signals(
        scalings, accumulate, layout.dtype, transport.device
    )


def multiply_into(
    a: Operand, b: Operand, bias: Tensor | None, out: Tensor, accumulate: str
) -> None:
    is_plain = bias is None and b.pattern is None and a.data.dtype == b.data.dtype == out.dtype
    if is_plain and ops.is_direct(out):
        torch.mm(a.data, b.data.T, out=out)
    else:
        ops.matmul_nt_into(a, b, bias, out, accumulate)
