import gc
import weakref

import pytest
import ranks
import torch
import torch.distributed as dist

from lineal.parallel import all_gather_linear
from lineal.parallel.choice import Ballot, decide, transport_for
from lineal.parallel.symmetric import Symmetric
from lineal.parallel.transport import Distributed

FIRST = Ballot("auto", "node", "a", frozenset("ab"))
SECOND = FIRST._replace(card="b")
OBSTACLES = {
    "rank 1 are not on an NVIDIA GPU": SECOND._replace(card=None),
    "several hosts": SECOND._replace(host="other"),
    "share a GPU": FIRST,
    "rank 1 has no peer access": SECOND._replace(reaches=frozenset("b")),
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
    sharing = FIRST._replace(may_share_card=True)
    assert decide([sharing, sharing]) is Distributed
    assert decide(asking("symmetric", sharing, sharing)) is Symmetric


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
