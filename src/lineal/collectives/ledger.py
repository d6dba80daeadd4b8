"""Notes of each rank's calls, compared by way of the group's store. No call waits for a peer.

The store puts no work on a GPU, and no note can be taken for a collective's data.
"""

import contextlib
import functools
import json
import weakref
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed import ProcessGroup

from lineal.collectives.groups import Peers, backends_of, named_group, peers_of, timeout_of

FIRST_CALLS = 16
"""These are compared one by one, before their results are used."""
PERIOD, LAG = 384, 32
"""Later ones share a checksum, since a note costs a few round trips. It is read LAG calls on."""

Verdict = Callable[[], None]
"""Waits for the peers' notes of one call, and raises if they differ."""


class Note(NamedTuple):
    text: str
    sent: Sequence[int] = ()
    """The length that goes to each rank."""
    expected: Sequence[int] = ()
    """The length that should come from each."""
    size: int = 0
    """Bytes, which differ only if the backend cannot pair the calls."""


def require_same(notes: Sequence[Note], cure: str = "make their calls match") -> None:
    lines = [note.text for note in notes]
    if len(set(lines)) == 1:
        counts = {len(lengths) for note in notes for lengths in (note.sent, note.expected)}
        if counts in ({0}, {len(notes)}) and all(
            length == notes[receiver].expected[sender]
            for sender, note in enumerate(notes)
            for receiver, length in enumerate(note.sent)
        ):
            return
        lines = [
            f"{text} sends {sent or 'equal lengths'} and expects {expected or 'the same'}"
            for text, sent, expected, _ in notes
        ]
    ranks = "".join(f"\n  rank {rank}: {line}" for rank, line in enumerate(lines))
    raise ValueError(f"the ranks disagree; {cure}:{ranks}")


class Ledger:
    """One rank's calls on one group."""

    def __init__(self, group: ProcessGroup) -> None:
        self._rank, self._ranks = group.rank(), range(group.size())
        self.calls, self._checksum = 0, 0
        self._lengths = [(0,) * (2 * group.size())]
        """For each call that has them, what it sends and then what it expects."""
        self._have_all_posted = False
        self._failure: ValueError | None = None
        backends = set(backends_of(group.group_name).values())
        self.is_open = group.size() > 1 and bool(backends & {"gloo", "nccl"})
        if self.is_open:
            store, self._timeout = group.get_group_store(), timeout_of(group)
            # A store may outlive its groups, and still hold the notes of an earlier one.
            life = store.add(f"lineal/{self._rank}", 1)
            self._store = PrefixStore(f"lineal/life-{life}", store)

    def post(self, note: Note) -> Verdict:
        """Enter one of the first calls."""
        self.calls += 1
        self._store.set(f"{self.calls}/{self._rank}", json.dumps(note))
        verdict = functools.partial(self._judge, self.calls)
        if int(self._store.compare_set(f"{self.calls}/size", "", str(note.size))) != note.size:
            verdict()  # Before this rank sends: gloo would abort the process, and NCCL hang.
        return verdict

    def add(
        self,
        call: Hashable,
        shapes: tuple[Sequence[int], ...],
        sent: Sequence[int],
        expected: Sequence[int],
    ) -> None:
        """Enter a later call."""
        if self._failure is not None:
            raise self._failure
        self.calls += 1
        # Of Python's hashes, only those of integers are the same in every process.
        self._checksum = hash((self._checksum, _checksum(call), shapes))
        if sent:
            self._lengths.append((*sent, *expected))
        if self.calls % PERIOD in (0, LAG) and self.calls >= PERIOD:
            with _while_the_store_lasts():
                self._compare_checksums()

    def close(self) -> None:
        """Stop for good, and let no peer wait for a note."""
        for call in range(self.calls, FIRST_CALLS) if self.is_open else ():
            self._store.set(f"{call + 1}/{self._rank}", "[null]")
        self.is_open = False

    def _judge(self, call: int) -> None:
        with _while_the_store_lasts():
            try:
                self._store.wait(self._keys(call), self._timeout)
            except dist.DistStoreError:
                raise RuntimeError(
                    f"a rank has not made the group's call {call} after {self._timeout}; look for "
                    "one that died, or that takes another path through the program"
                ) from None
            notes = self._read(call)
            if any(note.text is None for note in notes):
                return
            if len({note.size for note in notes}) > 1:
                self.calls = FIRST_CALLS
                self._failure = ValueError(
                    "the ranks disagreed on an earlier call, which only some of them sent; make "
                    "their calls match, and use a new process group"
                )
            require_same(notes)

    def _compare_checksums(self) -> None:
        size, prefix = len(self._ranks), f"the first {self.calls // PERIOD * PERIOD} calls"
        if self.calls % PERIOD == 0:
            text = f"{prefix} have the checksum {self._checksum % 2**32:08x}"
            sums = tuple(map(hash, zip(*self._lengths, strict=True)))
            note, self._lengths = Note(text, sums[:size], sums[size:]), [sums]
            self._store.set(f"latest/{self._rank}", json.dumps(note))
        elif self._have_all_posted or self._store.check(self._keys("latest")):
            self._have_all_posted = True
            notes = self._read("latest")
            # If a peer is far behind, the next checksum covers these calls too.
            if all(note.text.startswith(prefix) for note in notes):
                require_same(
                    notes,
                    "discard recent results, and find the call with "
                    "lineal.collectives.check_agreement()",
                )

    def _keys(self, call: int | str) -> list[str]:
        return [f"{call}/{rank}" for rank in self._ranks]

    def _read(self, call: int | str) -> list[Note]:
        return [Note(*json.loads(text)) for text in self._store.multi_get(self._keys(call))]


_ledgers: dict[int, Ledger] = {}
"""By the id of a group's own Peers, which takes a call less time to look up than the group."""


def ledger_of(peers: Peers) -> Ledger:
    if (ledger := _ledgers.get(id(peers))) is not None:
        return ledger
    group = named_group(peers.name)
    if (key := id(peers_of(group))) not in _ledgers:
        _ledgers[key] = Ledger(group)
        weakref.finalize(group, _ledgers.pop, key)
    return _ledgers[key]


@functools.lru_cache(1024)
def _checksum(call: Hashable) -> int:
    return zlib.crc32(repr(call).encode())


def _while_the_store_lasts() -> contextlib.suppress:
    """Its host may have finished and left. If it died, the collective itself says so."""
    return contextlib.suppress(dist.DistNetworkError)
