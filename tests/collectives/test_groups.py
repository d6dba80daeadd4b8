"""Every way to name a group, and DTensor's local tensors."""

import pytest
import ranks
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from lineal.collectives import all_gather, all_reduce, broadcast, permute
from lineal.collectives.groups import resolve_group


def name_groups(me):
    x = torch.tensor([me.rank])
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    row, column = [me.rank // 2 * 2, me.rank // 2 * 2 + 1], [me.rank % 2, me.rank % 2 + 2]
    tp = mesh.get_group("tp")
    for group, members in [
        (None, [0, 1, 2, 3]),
        (dist.group.WORLD, [0, 1, 2, 3]),
        (tp, row),
        (tp.group_name, row),
        (mesh["tp"], row),
        ((mesh, "tp"), row),
        ((mesh, -1), row),
        ((mesh, 0), column),
    ]:
        assert dist.get_process_group_ranks(resolve_group(group)) == members
        ring = [*range(1, len(members)), 0]
        results = all_gather(x, group=group), broadcast(x, 1, group), permute(x, ring, group)
        expected = [members, [members[1]], [members[members.index(me.rank) - 1]]]
        assert [y.tolist() for y in results] == expected

    def in_one_graph(x, groups):
        return [all_gather(x, group=group).sum() for group in groups]

    torch.compiler.reset()
    compiled = torch.compile(in_one_graph, fullgraph=True, backend="eager")
    sums = compiled(x, [None, tp.group_name, mesh["tp"], (mesh, "dp")])
    assert sums == [6, sum(row), sum(row), sum(column)]
    assert [compiled(x, [group]) for group in (tp, dist.group.WORLD)] == [[sum(row)], [6]]

    for error, message, group in [
        (ValueError, r"pass \(mesh, dimension\)", mesh),
        (ValueError, "no dimension 'pp'; use one of .*'tp'", (mesh, "pp")),
        (ValueError, "no dimension 2", (mesh, 2)),
        (ValueError, "no process group named 'absent'", "absent"),
        (TypeError, "group is a list", [0, 1]),
    ]:
        with pytest.raises(error, match=message):
            all_reduce(x, group=group)


@ranks.at_sizes(4)
def test_every_name_of_a_group_works_and_ranks_count_within_it(size):
    ranks.run(name_groups, size)


def call_from_outside(me):
    group = dist.new_group([0, 2])
    if me.rank == 1:
        with pytest.raises(ValueError, match="not in the group"):
            all_reduce(torch.ones(1), group=group)
    else:
        assert all_gather(torch.tensor(me.rank), group=group).tolist() == [0, 2]


@ranks.at_sizes(3)
def test_a_rank_outside_the_group_is_refused(size):
    ranks.run(call_from_outside, size)


def test_a_call_without_a_process_group_says_how_to_make_one():
    with pytest.raises(ValueError, match="init_process_group"):
        all_reduce(torch.ones(1))


def use_local_tensors(me):
    mesh = init_device_mesh("cpu", (me.size,))
    wholes = torch.randint(9, (me.size, me.size, 3)).float()
    shard = DTensor.from_local(wholes[0, me.rank : me.rank + 1], mesh, [Shard(0)]).requires_grad_()
    gathered = DTensor.from_local(all_gather(shard.to_local(), group=mesh), mesh, [Replicate()])
    assert torch.equal((gathered * 2).to_local(), wholes[0] * 2)
    gathered.to_local().sum().backward()
    assert shard.grad.to_local().tolist() == [[me.size] * 3]

    partial = DTensor.from_local(wholes[me.rank], mesh, [Partial()])
    in_flight = partial.redistribute(mesh, [Shard(0)], async_op=True).to_local()
    assert torch.equal(all_gather(in_flight, group=mesh), wholes.sum(0))

    ours = DTensor.from_local(all_reduce(wholes[me.rank], "max"), mesh, [Shard(0)])
    assert torch.equal(ours.full_tensor(), wholes.amax(0).repeat(me.size, 1))
    with pytest.raises(TypeError, match=r"x.to_local\(\)"):
        all_reduce(shard)


@ranks.every_size
def test_local_tensors_of_a_dtensor_go_in_and_come_out(size):
    ranks.run(use_local_tensors, size)
