"""How a tensor is cut along one dimension, and how its shards become the rows of a matrix."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Shards(NamedTuple):
    """Each rank's length along one dimension, between the other leading dimensions."""

    before: tuple[int, ...]
    sizes: tuple[int, ...]
    after: tuple[int, ...]

    @property
    def rows(self) -> list[int]:
        return [math.prod((*self.before, size, *self.after)) for size in self.sizes]

    def shape(self, features: int, rank: int | None = None) -> tuple[int, ...]:
        """Of one rank's shard, or of the whole."""
        length = sum(self.sizes) if rank is None else self.sizes[rank]
        return (*self.before, length, *self.after, features)

    def by_rank(self, whole: Tensor) -> Tensor:
        """The matrix of a whole tensor's rows, with each rank's rows together."""
        matrix = (sum(self.rows), whole.shape[-1])
        if math.prod(self.before) <= 1:
            return whole.reshape(matrix)
        parts = whole.reshape(self.shape(matrix[1])).split(list(self.sizes), len(self.before))
        return torch.cat([part.flatten(0, -2) for part in parts])

    def in_order(self, matrix: Tensor) -> Tensor:
        """Undo `by_rank`, as far as a matrix: the rows in the order of the whole tensor."""
        if math.prod(self.before) <= 1:
            return matrix
        features, whole = matrix.shape[1], torch.empty_like(matrix)
        places = whole.view(self.shape(features)).split(list(self.sizes), len(self.before))
        for place, part in zip(places, matrix.split(self.rows), strict=True):
            place.copy_(part.view(place.shape))
        return whole


def of_shard(x: Tensor, dim: int, sizes: Sequence[int] | None, rank: int, size: int) -> Shards:
    """`x` is this rank's shard."""
    dim = _checked_dim(x, dim)
    lengths = (x.shape[dim],) * size if sizes is None else _checked_sizes(sizes, size)
    if lengths[rank] != x.shape[dim]:
        raise ValueError(
            f"sizes gives rank {rank} the length {lengths[rank]}, but its x has {x.shape[dim]} "
            f"along dimension {dim}; pass every rank's length"
        )
    return Shards(tuple(x.shape[:dim]), lengths, tuple(x.shape[dim + 1 : -1]))


def of_whole(x: Tensor, dim: int, sizes: Sequence[int] | None, size: int) -> Shards:
    """`x` has the rows of all ranks."""
    dim = _checked_dim(x, dim)
    length = x.shape[dim]
    lengths = (length // size,) * size if sizes is None else _checked_sizes(sizes, size)
    if sum(lengths) != length:
        cure = f"sizes sums to {sum(lengths)}; make them agree"
        if sizes is None:
            cure = f"{size} ranks cannot share that equally; pad it, or pass sizes="
        raise ValueError(f"x has the length {length} along dimension {dim}, but {cure}")
    return Shards(tuple(x.shape[:dim]), lengths, tuple(x.shape[dim + 1 : -1]))


def chunk_sizes(length: int, size: int) -> list[int]:
    """The lengths into which a DTensor's `Shard` cuts a dimension."""
    longest = -(-length // size)
    return [max(min(longest, length - rank * longest), 0) for rank in range(size)]


def span_of(length: int, size: int, rank: int) -> tuple[int, int]:
    """The start and the length of one of those parts."""
    sizes = chunk_sizes(length, size)
    return sum(sizes[:rank]), sizes[rank]


def _checked_dim(x: Tensor, dim: int) -> int:
    if isinstance(dim, bool) or not isinstance(dim, int):
        raise TypeError(f"dim is a {type(dim).__name__}; pass an integer")
    if not -x.dim() <= dim < x.dim() or dim % x.dim() == x.dim() - 1:
        raise ValueError(
            f"dim is {dim} for x of shape {tuple(x.shape)}; pass one of the dimensions before "
            "the last, which holds the features"
        )
    return dim % x.dim()


def _checked_sizes(sizes: Sequence[int], size: int) -> tuple[int, ...]:
    if not isinstance(sizes, Sequence) or any(type(length) is not int for length in sizes):
        raise TypeError(f"sizes is {sizes!r}; pass a list of integers")
    if len(sizes) != size or min(sizes) < 0:
        raise ValueError(f"sizes is {list(sizes)}; pass a length of 0 or more for all {size} ranks")
    return tuple(sizes)
