"""The ranks of a group choose their transport together, once."""

import os
import socket
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch._C import _autograd, _distributed_c10d
from torch.distributed import ProcessGroup

from lineal.collectives.agreement import from_every_rank
from lineal.collectives.groups import peers_of
from lineal.core.formats import require_choice
from lineal.parallel.symmetric import Symmetric
from lineal.parallel.transport import Distributed, Transport

TRANSPORTS = ("auto", "distributed", "symmetric")
SHARED_CARD = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"
_FOLDER_VARIABLES = ("TMPDIR", "TMP", "TEMP", "TEMPDIR")
"""Where torch looks for the folder of the sockets through which ranks share their memory."""

_chosen: "weakref.WeakKeyDictionary[ProcessGroup, dict[tuple[torch.device, str], Transport]]" = (
    weakref.WeakKeyDictionary()
)


class Ballot(NamedTuple):
    """What one rank tells the others."""

    requested: str
    host: str
    """Its machine, and the folder that it would have to share with its peers."""
    process: int
    card: str | None
    """The identity of its GPU, or None if it computes on something else."""
    number: int = 0
    """Under which it knows that GPU."""
    linked: Sequence[str] = ()
    """Its card, and those that it reaches over NVLink."""
    backend: str | None = "CUDA"
    forbids_peers: bool = False
    may_share_card: bool = False


def transport_for(group: ProcessGroup, device: torch.device, requested: str) -> Transport:
    """The first call with these arguments is a collective."""
    require_choice("transport", requested, TRANSPORTS)
    transport = chosen_transport(group, device, requested)
    if transport is None:
        kind = decide(all_ballots(group, device, requested))
        known = _chosen.setdefault(group, {})
        same = [t for (where, _), t in known.items() if where == device and type(t) is kind]
        transport = known[device, requested] = same[0] if same else kind(group, device)
    return transport


def chosen_transport(group: ProcessGroup, device: torch.device, requested: str) -> Transport | None:
    return _chosen.get(group, {}).get((device, requested))


def decide(ballots: Sequence[Ballot]) -> type[Transport]:
    """A function of the ballots alone, so every rank gets the same answer or the same error."""
    requests = [ballot.requested for ballot in ballots]
    if len(set(requests)) > 1:
        raise ValueError(f"the ranks ask for the transports {requests}; pass the same on all")
    obstacle = symmetric_obstacle(ballots)
    if requests[0] == "symmetric":
        if obstacle is not None:
            raise ValueError(f"symmetric memory cannot work: {obstacle}; pass transport='auto'")
        return Symmetric
    # Ranks on one card take turns on it, so one that waits on the device holds up the others.
    has_own_cards = len({ballot.card for ballot in ballots}) == len(ballots) > 1
    is_best = requests[0] == "auto" and obstacle is None and has_own_cards
    return Symmetric if is_best else Distributed


def symmetric_obstacle(ballots: Sequence[Ballot]) -> str | None:
    cards = [ballot.card for ballot in ballots]
    if None in cards:
        return f"the tensors of rank {cards.index(None)} are not on an NVIDIA GPU"
    hosts, processes, numbers = (
        {getattr(ballot, name) for ballot in ballots} for name in ("host", "process", "number")
    )
    if len(hosts) > 1 or len(processes) < len(ballots):
        return "the ranks are on several hosts, in several containers, or differ in TMPDIR"
    # torch tells cards apart by their numbers.
    is_shared = min(len(set(cards)), len(numbers)) < len(ballots)
    if is_shared and not all(ballot.may_share_card for ballot in ballots):
        return f"some ranks share a GPU or its number, which needs {SHARED_CARD}=1"
    for rank, ballot in enumerate(ballots):
        if ballot.backend != "CUDA":
            # The barrier of NVSHMEM's does nothing.
            return f"rank {rank} uses its {ballot.backend} backend, and lineal needs CUDA's"
        if ballot.forbids_peers and len(set(cards)) > 1:
            return f"NCCL_P2P_DISABLE or NCCL_P2P_LEVEL forbids peer access on rank {rank}"
        if not set(ballot.linked).issuperset(cards):
            # torch's barrier needs atomics on a peer's memory, which PCIe does not promise.
            return f"rank {rank} does not reach the GPUs of all the others over NVLink"
    return None


def all_ballots(group: ProcessGroup, device: torch.device, requested: str) -> list[Ballot]:
    own = _ballot(device, requested)
    # A group that has only NCCL must not meet on the first GPU.
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return [Ballot(*ballot) for ballot in from_every_rank(own, peers_of(group))]


def _ballot(device: torch.device, requested: str) -> Ballot:
    host, environment = socket.gethostname(), os.environ
    if device.type != "cuda" or torch.version.hip:
        return Ballot(requested, host, os.getpid(), None)
    folder = next((environment[name] for name in _FOLDER_VARIABLES if name in environment), "/tmp")
    place = os.stat(folder)[1:3] if os.path.isdir(folder) else os.getpid()
    cards = {
        index: str(torch.cuda.get_device_properties(index).uuid)
        for index in (device.index, *_linked_to(device.index))
    }
    level = environment.get("NCCL_P2P_LEVEL")
    return Ballot(
        requested,
        f"{host} {place}",
        os.getpid(),
        cards[device.index],
        device.index,
        list(cards.values()),
        _distributed_c10d._SymmetricMemory.get_backend(device),
        environment.get("NCCL_P2P_DISABLE", "0") != "0" or level in ("LOC", "0"),
        environment.get(SHARED_CARD) == "1",
    )


def _linked_to(index: int) -> list[int]:
    """The other GPUs that this one reaches over NVLink. If the driver cannot tell, none."""
    try:
        found = _distributed_c10d._detect_dma_connectivity(_autograd.DeviceType.CUDA, "nvlink")  # type: ignore[attr-defined]
    except RuntimeError:
        return []
    linked = [other for other, count in enumerate(found.matrix[index]) if count]
    return [other for other in linked if torch.cuda.can_device_access_peer(index, other)]
