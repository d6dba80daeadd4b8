import gc
import os
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist

from lineal.parallel import all_gather_linear, choice
from lineal.parallel.choice import Ballot, decide, transport_for
from lineal.parallel.symmetric import Symmetric
from lineal.parallel.transport import Distributed

FIRST = Ballot("auto", "node", 100, "a", 0, "ab")
SECOND = FIRST._replace(process=101, card="b", number=1)
OBSTACLES = {
    "rank 1 are not on an NVIDIA GPU": SECOND._replace(card=None),
    "several hosts": SECOND._replace(host="other"),
    "several containers": SECOND._replace(process=100),
    "share a GPU": SECOND._replace(card="a"),
    "or its number": SECOND._replace(number=0),
    "rank 1 does not reach .* NVLink": SECOND._replace(linked="b"),
    "NVSHMEM backend": SECOND._replace(backend="NVSHMEM"),
    "NCCL_P2P_DISABLE": SECOND._replace(forbids_peers=True),
}


def asking(transport, *ballots):
    return [ballot._replace(requested=transport) for ballot in ballots]


def test_cards_that_reach_each_other_use_symmetric_memory_unless_told_otherwise():
    assert decide([FIRST, SECOND]) is Symmetric
    assert decide(asking("distributed", FIRST, SECOND)) is Distributed


@pytest.mark.parametrize("reason", OBSTACLES)
def test_one_ranks_obstacle_decides_for_all(reason):
    assert decide([FIRST, OBSTACLES[reason]]) is Distributed
    with pytest.raises(ValueError, match=reason):
        decide(asking("symmetric", FIRST, OBSTACLES[reason]))


def test_ranks_on_one_card_use_symmetric_memory_only_on_request():
    sharing = [FIRST._replace(may_share_card=True, process=process) for process in (1, 2)]
    assert decide(sharing) is Distributed
    assert decide(asking("symmetric", *sharing)) is Symmetric


@pytest.mark.parametrize(
    ("links", "environment", "expected"),
    [
        (18, {}, Symmetric),
        (0, {}, Distributed),
        (18, {"NCCL_P2P_DISABLE": "1"}, Distributed),
        (18, {"NCCL_P2P_DISABLE": "0"}, Symmetric),
        (18, {"NCCL_P2P_LEVEL": "LOC"}, Distributed),
        (18, {"TMPDIR": "/no/such/folder"}, Distributed),
    ],
)
def test_a_ballot_tells_what_the_host_allows(links, environment, expected, monkeypatch):
    """Two cards with peer access, and no NVLink on a PCIe host."""
    found = SimpleNamespace(matrix=[[0, links], [links, 0]])
    torch_parts = SimpleNamespace(
        _detect_dma_connectivity=lambda *_: found,
        _SymmetricMemory=SimpleNamespace(get_backend=lambda _: "CUDA"),
    )
    monkeypatch.setattr(choice, "_distributed_c10d", torch_parts)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda *_: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda n: SimpleNamespace(uuid=n))
    ballots = []
    for rank in range(2):
        with mock.patch.dict(os.environ, environment), mock.patch("os.getpid", return_value=rank):
            ballots.append(choice._ballot(torch.device("cuda", rank), "auto"))
    assert decide(ballots) is expected


def disagreeing(me):
    group, x = dist.new_group(), torch.ones(2, 16)
    with pytest.raises(ValueError, match=r"\['auto', 'distributed'"):
        all_gather_linear(x, [x], group=group, transport="distributed" if me.rank else "auto")
    with pytest.raises(ValueError, match="not on an NVIDIA GPU"):
        all_gather_linear(x, [x], group=group, transport="symmetric")
    transport = weakref.ref(transport_for(group, x.device, "auto"))
    assert isinstance(transport(), Distributed)
    dist.destroy_process_group(group)
    del group
    gc.collect()
    assert transport() is None


@ranks.at_sizes(2)
def test_every_rank_refuses_a_transport_that_one_cannot_take(size):
    ranks.run(disagreeing, size)
