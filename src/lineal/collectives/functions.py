"""The public collectives: their arguments are checked here, and lists are taken apart.

`x` is a tensor, a QuantizedTensor, or a list or tuple of them, which travels as one message.
Ranks are counted within the group.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from lineal.collectives import agreement, quantized, reductions
from lineal.collectives.agreement import Call, Kind
from lineal.collectives.exchanges import AllToAll, Axis, Broadcast, Exchange, Gather, Reduce, run
from lineal.collectives.groups import Group, Peers, peers_of
from lineal.collectives.messages import breaks, resized
from lineal.collectives.pending import hold_until, wait_for
from lineal.core.formats import require_choice
from lineal.ops.tensors import QuantizedTensor

Item = Tensor | QuantizedTensor
Sent = TypeVar("Sent", bound=Item | Sequence[Item])
Reduced = TypeVar("Reduced", bound=Tensor | Sequence[Tensor])


def all_reduce(x: Reduced, op: str = "sum", group: Group = None) -> Reduced:
    """The "sum", "avg", "max", "min" or "product" of all ranks' `x`, on every rank."""
    items, peers = _items(x), peers_of(group)
    call = _compared(peers, f"all_reduce(op={op!r})", items)
    return _as_given(x, _run(call, Reduce(peers, op), _reducible(items, op)))


def all_gather(
    x: Sent, dim: int = 0, group: Group = None, *, sizes: Sequence[int] | None = None
) -> Sent:
    """All ranks' `x`, joined along `dim` in rank order. A 0-d tensor counts as one of length 1.

    `sizes` is each rank's length along `dim`. None means equal lengths.
    """
    items = [y.view(1) if isinstance(y, Tensor) and y.dim() == 0 else y for y in _items(x)]
    peers, sizes = peers_of(group), _integers("sizes", sizes)
    _require_integer("dim", dim)
    lengths = [] if sizes is None else [y.shape[dim] for y in items if _has_dimension(dim, y)]
    # Tensors of one list that differ in length show as a difference between the ranks.
    uneven = lengths and not any(guard_or_false(n != lengths[0]) for n in lengths[1:])
    extra = (dim, lengths[:1] * peers.size, sizes) if uneven else ()
    call = _compared(peers, f"all_gather(dim={dim})", items, *extra)
    _require_lengths("sizes", sizes, peers)
    dims = [_dimension(dim, item) for item in items]
    items = [_shard(item) for item in items]
    parts, shapes = [], []
    for item, along in zip(items, dims, strict=True):
        length = item.shape[along]
        if sizes is not None and breaks(sizes[peers.rank] == length):
            raise ValueError(
                f"x has length {length} along dim {dim}, but sizes is {list(sizes)} and this is "
                f"rank {peers.rank}; give every rank's own length"
            )
        shapes.append(
            resized(item.shape, along, length * peers.size if sizes is None else sum(sizes))
        )
        if isinstance(item, QuantizedTensor):
            parts += quantized.gathered_parts(item, Axis(along, sizes), peers.size)
        else:
            parts.append((item, Axis(along, sizes)))
    results = _run(
        call, Gather(peers, tuple(axis for _, axis in parts)), [part for part, _ in parts]
    )
    return _as_given(x, _rebuilt(items, shapes, results))


def reduce_scatter(
    x: Reduced,
    op: str = "sum",
    dim: int = 0,
    group: Group = None,
    *,
    sizes: Sequence[int] | None = None,
) -> Reduced:
    """This rank's part, along `dim`, of what `all_reduce` gives.

    `sizes` is each rank's length along `dim`. None means equal lengths.
    """
    items, peers, sizes = _items(x), peers_of(group), _integers("sizes", sizes)
    _require_integer("dim", dim)
    own = [sizes[peers.rank]] * peers.size if sizes and len(sizes) == peers.size else None
    call = _compared(peers, f"reduce_scatter(op={op!r}, dim={dim})", items, None, sizes, own)
    _require_lengths("sizes", sizes, peers)
    tensors = _reducible(items, op)
    axes = tuple(Axis(_dimension(dim, tensor), sizes) for tensor in tensors)
    for tensor, axis in zip(tensors, axes, strict=True):
        _require_split(tensor.shape[axis.dim], dim, "sizes", sizes, peers)
    return _as_given(x, _run(call, Reduce(peers, op, axes), tensors))


def all_to_all(
    x: Sent,
    output_sizes: Sequence[int] | None = None,
    input_sizes: Sequence[int] | None = None,
    group: Group = None,
) -> Sent:
    """Send rank r the r-th run of `input_sizes[r]` rows, and join what arrives in rank order.

    `output_sizes[r]` rows come from rank r. Without the two lists all runs are equally long.
    """
    items, peers = _items(x), peers_of(group)
    received, sent = _integers("output_sizes", output_sizes), _integers("input_sizes", input_sizes)
    call = _compared(peers, "all_to_all()", items, None if sent is None else 0, sent, received)
    if (received is None) != (sent is None):
        given = "input_sizes" if received is None else "output_sizes"
        raise ValueError(
            f"only {given} was given; give both output_sizes and input_sizes, or neither"
        )
    _require_lengths("output_sizes", received, peers)
    _require_lengths("input_sizes", sent, peers)
    if received and sent and breaks(received[peers.rank] == sent[peers.rank]):
        raise ValueError(
            f"rank {peers.rank} sends itself {sent[peers.rank]} rows but expects "
            f"{received[peers.rank]}; make that entry of input_sizes and output_sizes equal"
        )
    items = [_shard(item) for item in items]
    for item in items:
        _require_split(item.shape[_dimension(0, item)], 0, "input_sizes", sent, peers)
        if isinstance(item, QuantizedTensor):
            quantized.require_scales_by_row(item)
    shapes = [y.shape if received is None else resized(y.shape, 0, sum(received)) for y in items]
    results = _run(call, AllToAll(peers, received, sent), _parts(items))
    return _as_given(x, _rebuilt(items, shapes, results))


def broadcast(x: Sent, src: int = 0, group: Group = None) -> Sent:
    """Rank `src`'s `x`, on every rank. The other ranks' `x` gives only its shape and dtype."""
    items, peers = _items(x), peers_of(group)
    _require_integer("src", src)
    call = _compared(peers, f"broadcast(src={src})", items)
    if not 0 <= src < peers.size:
        raise ValueError(f"src is {src}; pass a rank within the group, from 0 to {peers.size - 1}")
    return _as_given(x, _moved(call, Broadcast(peers, src), items))


def permute(x: Sent, destinations: Sequence[int], group: Group = None) -> Sent:
    """Send rank r's `x` to rank `destinations[r]`, and return the one that arrives."""
    items, peers = _items(x), peers_of(group)
    ranks = list(_integers("destinations", destinations) or ())
    call = _compared(peers, f"permute(destinations={ranks})", items)
    everyone = range(peers.size)
    if len(ranks) != peers.size or any(all(r != rank for r in ranks) for rank in everyone):
        raise ValueError(f"destinations is {ranks}; name each rank from 0 to {peers.size - 1} once")
    received = tuple(1 if rank == peers.rank else 0 for rank in ranks)
    sent = tuple(1 if rank == ranks[peers.rank] else 0 for rank in everyone)
    return _as_given(x, _moved(call, AllToAll(peers, received, sent, whole=True), items))


def wait(x: Sent) -> Sent:
    """Wait now, and return plain tensors that keep their gradients. Others pass through."""
    items = _items(x)
    arrived = [wait_for(part) for part in _parts(items)]
    return _as_given(x, _rebuilt(items, [item.shape for item in items], arrived))


def _items(x: Any) -> list[Item]:
    items = list(x) if isinstance(x, (list, tuple)) else [x]
    for item in items:
        if isinstance(item, QuantizedTensor):
            quantized.require_intact(item)
        elif isinstance(item, DTensor):
            raise TypeError("x is a DTensor; pass x.to_local(), or use x.redistribute")
        elif not isinstance(item, Tensor):
            raise TypeError(
                f"x holds a {type(item).__name__}; pass a tensor, a QuantizedTensor "
                "or a list of them"
            )
        elif item.layout != torch.strided or item.is_nested or item.is_quantized:
            raise TypeError(
                "x is a sparse, nested or torch-quantized tensor; make it a dense one first"
            )
    return items


def _as_given(x: Any, results: Sequence[Item]) -> Any:
    if isinstance(x, (list, tuple)):
        return list(results) if isinstance(x, list) else tuple(results)
    return results[0]


def _parts(items: Sequence[Item]) -> list[Tensor]:
    return [
        part for y in items for part in ([y] if isinstance(y, Tensor) else quantized.parts_of(y))
    ]


def _rebuilt(
    items: Sequence[Item], shapes: Sequence[Sequence[int]], parts: Sequence[Tensor]
) -> list[Item]:
    """Undo `_parts`, for results of the given shapes."""
    results: list[Item] = []
    start = 0
    for index, item in enumerate(items):
        if isinstance(item, Tensor):
            results.append(parts[start])
            start += 1
        else:
            own = parts[start : start + len(quantized.parts_of(item))]
            results.append(quantized.from_parts(item, shapes[index], own))
            start += len(own)
    return results


def _run(call: Call, exchange: Exchange, tensors: Sequence[Tensor]) -> list[Tensor]:
    verdict = agreement.enter(exchange.peers, call)
    results = run(exchange, tensors)
    if verdict is not None:
        hold_until(verdict, results)
    return results


def _moved(call: Call, exchange: Exchange, items: Sequence[Item]) -> list[Item]:
    return _rebuilt(items, [item.shape for item in items], _run(call, exchange, _parts(items)))


def _shard(item: Item) -> Item:
    return item if isinstance(item, Tensor) else quantized.with_own_scales(item)


def _reducible(items: Sequence[Item], op: str) -> list[Tensor]:
    require_choice("op", op, reductions.OPS)
    tensors = []
    for item in items:
        if isinstance(item, QuantizedTensor):
            raise TypeError("x is a QuantizedTensor, which cannot be reduced; pass x.dequantize()")
        reductions.require_reducible(item.dtype, op)
        tensors.append(item)
    return tensors


def _compared(
    peers: Peers,
    name: str,
    items: Sequence[Item],
    uneven_dim: int | None = None,
    sent: Sequence[int] | None = None,
    expected: Sequence[int] | None = None,
) -> Call:
    """Comes before the checks that one rank might fail alone, and so leave the others waiting."""
    kinds: tuple[Kind, ...] = ()
    shapes: tuple[Sequence[int], ...] = ()
    for y in items:
        if isinstance(y, Tensor):
            kinds += ((y.dtype, y.is_cpu, agreement.gradient_words(y)),)
        else:
            copies = (" rowwise" if y.rowwise else "") + (" columnwise" if y.columnwise else "")
            kinds += ((y.dtype, y.device.type == "cpu", f" as {y.format} {y.role}{copies}"),)
        if uneven_dim is not None and _has_dimension(uneven_dim, y):
            shapes += (resized(y.shape, uneven_dim, -1),)
        else:
            shapes += (y.shape,)
    call = name, kinds, shapes, sent or (), expected or ()
    agreement.compare(peers, call)
    return call


def _has_dimension(dim: int, item: Item) -> bool:
    return -len(item.shape) <= dim < len(item.shape)


def _dimension(dim: int, item: Item) -> int:
    count = len(item.shape)
    if not _has_dimension(dim, item):
        remedy = f"use one from {-count} to {count - 1}" if count else "pass x.reshape(1)"
        raise ValueError(f"x has shape {tuple(item.shape)} and so no dim {dim}; {remedy}")
    return dim % count


def _require_integer(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} is a {type(value).__name__}; pass an int")


def _integers(name: str, values: Sequence[int] | None) -> tuple[int, ...] | None:
    if values is None:
        return None
    if not isinstance(values, (list, tuple, range)):
        raise TypeError(
            f"{name} is a {type(values).__name__}; pass a list with an int for each rank"
        )
    for value in values:
        if type(value) is not int:
            _require_integer(f"an entry of {name}", value)
    return tuple(values)


def _require_lengths(name: str, sizes: Sequence[int] | None, peers: Peers) -> None:
    if sizes is not None and (len(sizes) != peers.size or _has_negative(sizes)):
        raise ValueError(
            f"{name} is {list(sizes)}; give a length of 0 or more for each of {peers.size} ranks"
        )


def _has_negative(sizes: Sequence[int]) -> bool:
    if torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack():
        return any(breaks(n >= 0) for n in sizes)
    return min(sizes) < 0


def _require_split(
    length: int, dim: int, name: str, sizes: Sequence[int] | None, peers: Peers
) -> None:
    if sizes is None and length % peers.size:
        raise ValueError(
            f"x has length {length} along dim {dim}, which {peers.size} ranks cannot share "
            f"equally; give {name}"
        )
    if sizes is not None and breaks(sum(sizes) == length):
        raise ValueError(
            f"x has length {length} along dim {dim}, but {name} is {list(sizes)}; "
            f"make them add up to {length}"
        )
