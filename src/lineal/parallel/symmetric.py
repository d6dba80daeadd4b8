"""Chunks that move by plain copies to and from the peers' memory.

Every barrier and every copy runs on one side stream, in the order of the calls. Each exchange
ends with a barrier, so it starts with a workspace that no rank is using.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import _SymmetricMemory
from torch.distributed import ProcessGroup

from lineal.core.operand import padded_length
from lineal.parallel.transport import Arrivals, Deliveries, Transport

SMALLEST_WORKSPACE = 1 << 20
"""Bytes. The driver maps memory in pieces no smaller than this."""


def rendezvous(size: int, group: ProcessGroup, device: torch.device) -> tuple[Tensor, Any]:
    """`size` bytes on every rank, and the handle with their `get_buffer` and `barrier`."""
    # torch's pool might reuse a block on one rank, while its peers wait to share a new one.
    memory = _SymmetricMemory.empty_strided_p2p((size,), (1,), torch.uint8, device)
    # torch 2.11 may still be zeroing the barrier's flags when a peer sets one.
    torch.cuda.synchronize(device)
    return memory, _SymmetricMemory.rendezvous(memory, group.group_name)


def announce(signals: Tensor, index: int) -> None:
    """Set a signal with no kernel: a waiting matmul and NCCL may hold every multiprocessor."""
    if torch.cuda.is_current_stream_capturing():
        _SymmetricMemory.memset32(signals.view(torch.uint32), index, 1)
    else:
        _SymmetricMemory.stream_write_value32(signals.view(torch.uint32), index, 1)


class Symmetric(Transport):
    """A gather pulls from the peers' workspaces, and a scatter pushes into them."""

    name = "symmetric memory"
    has_signals = True

    def __init__(self, group: ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        self._streams: Any = torch.get_device_module(device)
        # The priority lets barriers pass the blocks that a matmul has yet to start.
        self._side = self._streams.Stream(
            **({"device": device} if device.type == "cuda" else {}), priority=-1
        )
        self._workspaces: list[Tensor] = []
        # Outgrown memory is kept for the CUDA graphs that may use it. It at most doubles the total.
        self._allocations: list[tuple[Tensor, Any]] = []

    @contextmanager
    def gather(self, chunks: Sequence[Tensor]) -> Iterator[Arrivals]:
        self._reserve(max(chunk.numel() for chunk in chunks))
        signals = torch.zeros(self.size, dtype=torch.int32, device=self.device)
        announce(signals, self.rank)
        current, events = self._streams.current_stream(self.device), {}
        # All of this is enqueued before any matmul waits for it: loading a kernel or allocating
        # memory can block the host for as long as a waiting kernel runs.
        with self._aside():
            own = chunks[self.rank].view(-1)
            self._workspaces[self.rank][: len(own)].copy_(own)
            self._barrier()
            events[self.rank] = self._side.record_event()
            for source in self.peers:
                chunk = chunks[source].view(-1)
                chunk.copy_(self._workspaces[source][: len(chunk)])
                announce(signals, source)
                events[source] = self._side.record_event()
            self._barrier()
        try:
            yield Arrivals(lambda source: current.wait_event(events[source]), signals)
        finally:
            current.wait_stream(self._side)

    @contextmanager
    def scatter(
        self, rows: Sequence[int], columns: int, dtype: torch.dtype
    ) -> Iterator[Deliveries]:
        row_bytes = columns * dtype.itemsize
        slot_bytes = padded_length(max(rows) * row_bytes)
        self._reserve(self.size * slot_bytes)
        current = self._streams.current_stream(self.device)
        sent = []  # The allocator must not reuse these before the side stream has read them.

        def slot(owner: int, source: int) -> Tensor:
            start = source * slot_bytes
            memory = self._workspaces[owner].view(dtype)[start // dtype.itemsize :]
            return memory[: rows[owner] * columns].view(rows[owner], columns)

        def send(destination: int, matrix: Tensor) -> None:
            sent.append(matrix)
            with self._aside():
                slot(destination, self.rank).copy_(matrix)
                if destination == self.peers[-1]:
                    self._barrier()

        def receive() -> dict[int, Tensor]:
            current.wait_stream(self._side)
            return {source: slot(self.rank, source) for source in self.peers}

        try:
            yield Deliveries(send, receive)
            with self._aside():
                self._barrier()
        finally:
            current.wait_stream(self._side)

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Work on the side stream, after all that the current stream has been given."""
        self._side.wait_stream(self._streams.current_stream(self.device))
        with self._streams.stream(self._side):
            yield

    def _barrier(self) -> None:
        self._allocations[-1][1].barrier(timeout_ms=self._timeout_ms)

    def _reserve(self, needed: int) -> None:
        """Every rank knows every chunk's size, so all of them grow at the same call."""
        if self._workspaces and needed <= len(self._workspaces[0]):
            return
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "the symmetric workspace cannot grow during a CUDA graph capture; run the same "
                "shapes once before capturing"
            )
        size = max(SMALLEST_WORKSPACE, 1 << (needed - 1).bit_length())
        self._timeout_ms = max(round(self.timeout * 1000), 1)
        with torch.inference_mode(False):
            memory, handle = rendezvous(size, self.group, self.device)
            self._allocations.append((memory, handle))
            self._workspaces = [
                handle.get_buffer(rank, (size,), torch.uint8) for rank in range(self.size)
            ]
