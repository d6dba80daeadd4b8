"""What the schedule needs of a way to move chunks, and that way over torch.distributed."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lineal import collectives
from lineal.collectives.groups import timeout_of


class Arrivals(NamedTuple):
    """A gather in flight."""

    wait: Callable[[int], None]
    """Makes later work of the current stream wait for the chunk of this rank."""
    signals: Tensor | None
    """One for each rank, set once its chunk is in place. A kernel that waits for them must come
    after the `wait` for its own rank, since until then the transport needs a multiprocessor."""


class Deliveries(NamedTuple):
    """A scatter in flight."""

    send: Callable[[int, Tensor], None]
    """Starts to send a matrix to this rank. Every rank calls it for its `peers`, in order."""
    receive: Callable[[], dict[int, Tensor]]
    """What each peer sent. It is valid until the scatter ends."""


class Transport(ABC):
    """Moves chunks between the ranks of one group, on one device."""

    name: str
    has_signals = False

    def __init__(self, group: ProcessGroup, device: torch.device) -> None:
        # Weak, so that destroying the group releases the transport and its memory.
        self._group, self.device = weakref.ref(group), device
        self.rank, self.size = group.rank(), group.size()
        self.peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        """The other ranks in ring order, so that at each step no two ranks pick the same one."""

    @property
    def group(self) -> ProcessGroup:
        group = self._group()
        if group is None:
            raise RuntimeError("the process group was destroyed; finish backward before that")
        return group

    @property
    def timeout(self) -> float:
        return timeout_of(self.group).total_seconds()

    @property
    def overlaps(self) -> bool:
        """Whether chunks move while the matmuls run."""
        return True

    @abstractmethod
    def gather(self, chunks: Sequence[Tensor]) -> AbstractContextManager[Arrivals]:
        """Fill each peer's chunk of bytes. This rank's own is already written."""

    @abstractmethod
    def scatter(
        self, rows: Sequence[int], columns: int, dtype: torch.dtype
    ) -> AbstractContextManager[Deliveries]:
        """Let every rank send a matrix of `rows[r]` rows to each peer r."""


class Distributed(Transport):
    """One asynchronous collective for each step around the ring, over gloo or NCCL."""

    name = "torch.distributed"

    @property
    def overlaps(self) -> bool:
        # gloo gets CUDA tensors through the host, by copies that stop the stream.
        return self.device.type != "cuda" or self.group._get_backend(self.device).name() != "gloo"

    @contextmanager
    def gather(self, chunks: Sequence[Tensor]) -> Iterator[Arrivals]:
        pending = {
            source: self._swap(chunks[self.rank], self._opposite(source), len(chunks[source]))
            for source in self.peers
        }

        def wait(source: int) -> None:
            chunks[source].copy_(collectives.wait(pending.pop(source)))

        yield Arrivals(wait, None)
        for source in list(pending):
            wait(source)

    @contextmanager
    def scatter(
        self, rows: Sequence[int], columns: int, dtype: torch.dtype
    ) -> Iterator[Deliveries]:
        pending: dict[int, Tensor] = {}

        def send(destination: int, matrix: Tensor) -> None:
            pending[self._opposite(destination)] = self._swap(matrix, destination, rows[self.rank])

        yield Deliveries(send, lambda: {peer: collectives.wait(x) for peer, x in pending.items()})

    def _opposite(self, peer: int) -> int:
        """The rank that is as far behind this one in the ring as `peer` is ahead."""
        return (2 * self.rank - peer) % self.size

    def _swap(self, matrix: Tensor, destination: int, rows: int) -> Tensor:
        """Send to `destination`, and receive `rows` rows from the opposite rank."""
        incoming, outgoing = [0] * self.size, [0] * self.size
        incoming[self._opposite(destination)], outgoing[destination] = rows, len(matrix)
        return collectives.all_to_all(matrix, incoming, outgoing, self.group)
