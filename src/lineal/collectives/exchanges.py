"""Each collective on a list of checked tensors: the native op that it starts, and its gradient.

The loss is taken to be the sum of all ranks' losses, so each backward is the forward's adjoint.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lineal.collectives import agreement, reductions
from lineal.collectives.groups import Peers
from lineal.collectives.messages import (
    concatenate,
    distinct,
    is_float8,
    movable,
    outgoing,
    pack,
    padded,
    reinterpreted,
    resized,
    unpack,
)
from lineal.collectives.pending import deliver, wait_for

native = torch.ops._c10d_functional


class Axis(NamedTuple):
    """The dimension along which a tensor is spread, and each rank's length, unless all equal."""

    dim: int
    sizes: tuple[int, ...] | None


class Reduce(NamedTuple):
    """An all-reduce, or with an axis for each tensor a reduce-scatter. One message a dtype."""

    peers: Peers
    op: str
    axes: tuple[Axis, ...] | None = None

    def start(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        by_dtype: dict[torch.dtype, list[int]] = {}
        for index, x in enumerate(tensors):
            by_dtype.setdefault(x.dtype, []).append(index)
        results: dict[int, Tensor] = {}
        for which in by_dtype.values():
            part = Reduce(self.peers, self.op, self.axes and _pick(self.axes, which))
            results.update(zip(which, part.start_alike(_pick(tensors, which)), strict=True))
        return [results[index] for index in range(len(tensors))]

    def start_alike(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        peers, op, axes = self
        dtype = tensors[0].dtype
        if axes is None:
            shapes = [tuple(x.shape) for x in tensors]
            matrices = [x.reshape(1, x.numel()) for x in tensors]
        else:
            shapes = [_shard_shape(x, axis, peers) for x, axis in zip(tensors, axes, strict=True)]
            matrices = [_split(x, axis, peers) for x, axis in zip(tensors, axes, strict=True)]
        message, columns = pack([reductions.encode(matrix, op, peers.size) for matrix in matrices])
        if axes is None:
            message = outgoing(message, peers)
            buffer = native.all_reduce(message, reductions.native_op(op), peers.name)
        else:
            message = outgoing(message, peers, detached_from=tensors[0])
            buffer = native.reduce_scatter_tensor(
                message, reductions.native_op(op), peers.size, peers.name
            )

        def finish(arrived: Tensor) -> list[Tensor]:
            rows = [reductions.decode(m, op, peers.size, dtype) for m in unpack(arrived, columns)]
            return [_leading(row, shape) for row, shape in zip(rows, shapes, strict=True)]

        return deliver(buffer, finish, tensors, shapes)

    def adjoint(self, gradients: Sequence[Tensor], which: Sequence[int]) -> list[Tensor]:
        """For the ops that are not linear, `_slope` gives the remaining factor."""
        if self.axes is None:
            return _now(Reduce(self.peers, "avg" if self.op == "avg" else "sum"), gradients)
        if self.op == "avg":
            gradients = [gradient / self.peers.size for gradient in gradients]
        return _now(Gather(self.peers, _pick(self.axes, which)), gradients)


class Gather(NamedTuple):
    """An all-gather. Uneven shards are padded to the longest."""

    peers: Peers
    axes: tuple[Axis, ...]

    def start(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        peers, axes = self
        shards = [tuple(x.shape) for x in tensors]
        dtypes = [x.dtype for x in tensors]
        shapes, rows = [], []
        for x, (dim, sizes) in zip(tensors, axes, strict=True):
            row = movable(x).reshape(1, x.numel())
            if sizes is None:
                shapes.append(resized(x.shape, dim, x.shape[dim] * peers.size))
            else:
                shapes.append(resized(x.shape, dim, sum(sizes)))
                row = padded(row, 1, _widest(x, dim, sizes))
            rows.append(row)
        message, columns = pack(rows)
        if any(axis.sizes is not None for axis in axes):
            message = distinct(message, tensors)
        message = outgoing(message, peers, detached_from=tensors[0])
        buffer = native.all_gather_into_tensor(message, peers.size, peers.name)

        def finish(arrived: Tensor) -> list[Tensor]:
            parts = zip(unpack(arrived, columns), axes, shards, dtypes, strict=True)
            return [reinterpreted(_join(m, axis, shard), dtype) for m, axis, shard, dtype in parts]

        return deliver(buffer, finish, tensors, shapes)

    def adjoint(self, gradients: Sequence[Tensor], which: Sequence[int]) -> list[Tensor]:
        return _now(Reduce(self.peers, "sum", _pick(self.axes, which)), gradients)


class AllToAll(NamedTuple):
    """Sends runs of rows to the ranks. With `whole`, each tensor is one row."""

    peers: Peers
    received: tuple[int, ...] | None
    sent: tuple[int, ...] | None
    whole: bool = False

    def start(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        peers, received, sent, whole = self
        shapes = [tuple(x.shape) for x in tensors]
        if received is None or sent is None:
            received = sent = (1,) * peers.size
            matrices = [x.reshape(peers.size, x.numel() // peers.size) for x in tensors]
        elif whole:
            matrices = [x.reshape(1, x.numel()) for x in tensors]
        else:
            matrices = [x.reshape(x.shape[0], math.prod(x.shape[1:])) for x in tensors]
            shapes = [resized(shape, 0, sum(received)) for shape in shapes]
        message, columns = pack(matrices)
        if self.sent is not None:
            message = distinct(message, tensors)
        message = outgoing(message, peers, detached_from=tensors[0])
        buffer = native.all_to_all_single(message, list(received), list(sent), peers.name)
        return deliver(buffer, lambda m: _shaped(unpack(m, columns), shapes), tensors, shapes)

    def adjoint(self, gradients: Sequence[Tensor], which: Sequence[int]) -> list[Tensor]:
        return _now(AllToAll(self.peers, self.sent, self.received, self.whole), gradients)


class Broadcast(NamedTuple):
    peers: Peers
    source: int

    def start(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        shapes = [tuple(x.shape) for x in tensors]
        message, columns = pack([x.reshape(1, x.numel()) for x in tensors])
        message = outgoing(distinct(message, tensors), self.peers)
        buffer = native.broadcast(message, self.source, self.peers.name)
        return deliver(buffer, lambda m: _shaped(unpack(m, columns), shapes), tensors, shapes)

    def adjoint(self, gradients: Sequence[Tensor], which: Sequence[int]) -> list[Tensor]:
        # With zeros_like the compiler would drop the other ranks' half of the collective.
        is_source = gradients[0].new_full((), self.peers.rank == self.source, dtype=torch.bool)
        totals = _now(Reduce(self.peers, "sum"), gradients)
        return [torch.where(is_source, total, 0) for total in totals]


Exchange = Reduce | Gather | AllToAll | Broadcast


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def run(exchange: Exchange, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Start the exchange, and return its pending, differentiable results.

    Dynamo mistraces a Function with symbolic or non-differentiable results, so it sees one call
    here. The stages after it see the native ops.
    """
    tensors = [wait_for(x) for x in tensors]
    if not tensors:
        return []
    for x in tensors:
        if x.device != tensors[0].device:
            raise ValueError(
                f"x holds tensors on {tensors[0].device} and on {x.device}; one message needs one "
                "device, so move them or make two calls"
            )
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    # The Function refuses the tangents of forward-mode differentiation, which detach would drop.
    if needs_gradient or forward_ad._current_level >= 0:
        return list(_Differentiable.apply(exchange, *tensors))
    return exchange.start([x.detach() for x in tensors])


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: Exchange, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.exchange = exchange
        ctx.which = [index for index, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        if _is_nonlinear(exchange):
            ctx.save_for_backward(*_pick(tensors, ctx.which))
        results = exchange.start([x.detach() for x in tensors])
        ctx.mark_non_differentiable(*[y for i, y in enumerate(results) if i not in ctx.which])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        exchange, which = ctx.exchange, ctx.which
        # So that a rank that leaves this out shows.
        agreement.enter(exchange.peers, ("backward", (), (), (), ()), waits=True)
        found = exchange.adjoint([_widened(y) for y in _pick(gradients, which)], which)
        if _is_nonlinear(exchange):
            pairs = zip(found, ctx.saved_tensors, strict=True)
            found = [total * _slope(_widened(x), exchange.op, exchange.peers) for total, x in pairs]
        by_index = dict(zip(which, found, strict=True))
        return None, *[by_index.get(index) for index in range(len(gradients))]


def _is_nonlinear(exchange: Exchange) -> bool:
    return isinstance(exchange, Reduce) and exchange.op not in ("sum", "avg")


def _widened(x: Tensor) -> Tensor:
    """float8 has no arithmetic. Autograd casts the gradient back."""
    return x.float() if is_float8(x.dtype) else x


def _slope(x: Tensor, op: str, peers: Peers) -> Tensor:
    """The derivative of the reduction over all ranks by this rank's `x`."""
    if op == "product":
        # Dividing the product by x would fail at zeros, and where the product underflows.
        (stacked,) = _now(Gather(peers, (Axis(0, None),)), [x.unsqueeze(0)])
        return stacked[: peers.rank].prod(0).mul(stacked[peers.rank + 1 :].prod(0)).to(x.dtype)
    (extremum,) = _now(Reduce(peers, op), [x.detach()])
    holds = (x == extremum).float()
    (holders,) = _now(Reduce(peers, "sum"), [holds])
    return holds.to(x.dtype) / holders.to(x.dtype)


def _now(exchange: Exchange, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [wait_for(y) for y in run(exchange, tensors)]


def _pick(items: Sequence[Any], which: Sequence[int]) -> tuple[Any, ...]:
    return tuple(items[index] for index in which)


def _shaped(matrices: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    return [matrix.view(shape) for matrix, shape in zip(matrices, shapes, strict=True)]


def _leading(row: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The shard at the start of a row that may be padded."""
    return row.view(-1).narrow(0, 0, math.prod(shape)).view(shape)


def _shard_shape(x: Tensor, axis: Axis, peers: Peers) -> tuple[int, ...]:
    dim, sizes = axis
    return resized(x.shape, dim, x.shape[dim] // peers.size if sizes is None else sizes[peers.rank])


def _widest(x: Tensor, dim: int, sizes: Sequence[int]) -> int:
    """The elements of the longest shard."""
    return math.prod(resized(x.shape, dim, functools.reduce(torch.sym_max, sizes)))


def _split(x: Tensor, axis: Axis, peers: Peers) -> Tensor:
    """A matrix with one row for each rank's shard of `x`."""
    dim, sizes = axis
    if sizes is None:
        shards = x.unflatten(dim, (peers.size, x.shape[dim] // peers.size)).movedim(dim, 0)
        return shards.reshape(peers.size, x.numel() // peers.size)
    width = _widest(x, dim, sizes)
    rows = [shard.reshape(1, shard.numel()) for shard in movable(x).split(list(sizes), dim)]
    return reinterpreted(concatenate([padded(row, 1, width) for row in rows], 0), x.dtype)


def _join(matrix: Tensor, axis: Axis, shard: tuple[int, ...]) -> Tensor:
    """Undo `_split`. `shard` is the shape of any rank's shard."""
    dim, sizes = axis
    if sizes is None:
        return (
            matrix.view(matrix.shape[0], *shard).movedim(0, dim).flatten(dim, dim + 1).contiguous()
        )
    shards = [_leading(matrix[rank], resized(shard, dim, size)) for rank, size in enumerate(sizes)]
    return concatenate(shards, dim).contiguous()
