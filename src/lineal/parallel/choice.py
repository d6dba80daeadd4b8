"""The ranks of a group choose their transport together, once."""

import json
import os
import socket
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup

from lineal import collectives
from lineal.core.formats import require_choice
from lineal.parallel.symmetric import Symmetric
from lineal.parallel.transport import Distributed, Transport

TRANSPORTS = ("auto", "distributed", "symmetric")
SHARED_CARD = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"
_BALLOT_BYTES = 8192
"""Room for the names of 200 cards."""

_chosen: "weakref.WeakKeyDictionary[ProcessGroup, dict[tuple[torch.device, str], Transport]]" = (
    weakref.WeakKeyDictionary()
)


class Ballot(NamedTuple):
    """What one rank tells the others."""

    requested: str
    host: str
    card: str | None
    """The identity of its GPU, or None if it computes on something else."""
    reaches: Sequence[str] = ()
    """The cards whose memory it can map."""
    may_share_card: bool = False


def transport_for(group: ProcessGroup, device: torch.device, requested: str) -> Transport:
    """The first call with these arguments is a collective."""
    require_choice("transport", requested, TRANSPORTS)
    transport = chosen_transport(group, device, requested)
    if transport is None:
        kind = decide(_all_ballots(_ballot(device, requested), group, device))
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
    if len({ballot.host for ballot in ballots}) > 1:
        return "the ranks are on several hosts"
    if len(set(cards)) < len(cards) and not all(ballot.may_share_card for ballot in ballots):
        return f"some ranks share a GPU, which needs {SHARED_CARD}=1"
    for rank, ballot in enumerate(ballots):
        if not set(ballot.reaches).issuperset(cards):
            return f"rank {rank} has no peer access to the GPUs of all the others"
    return None


def _all_ballots(own: Ballot, group: ProcessGroup, device: torch.device) -> list[Ballot]:
    """As JSON, because torch's `all_gather_object` needs NumPy."""
    text = json.dumps(own).encode().ljust(_BALLOT_BYTES)
    row = torch.tensor([list(text)], dtype=torch.uint8, device=device)
    rows = collectives.wait(collectives.all_gather(row, 0, group)).tolist()
    return [Ballot(*json.loads(bytes(row))) for row in rows]


def _ballot(device: torch.device, requested: str) -> Ballot:
    if device.type != "cuda" or torch.version.hip:
        return Ballot(requested, socket.gethostname(), None)
    cards = {
        index: str(torch.cuda.get_device_properties(index).uuid)
        for index in range(torch.cuda.device_count())
        if index == device.index or torch.cuda.can_device_access_peer(device.index, index)
    }
    may_share = os.environ.get(SHARED_CARD) == "1"
    return Ballot(
        requested, socket.gethostname(), cards[device.index], list(cards.values()), may_share
    )
