"""The collectives."""

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor, _maybe_wrap_tensor

from lineal.collectives.groups import resolve_group

native = torch.ops._c10d_functional


def wait(x):
    if isinstance(x, list):
        return [wait(item) for item in x]
    return x.trigger_wait() if isinstance(x, AsyncCollectiveTensor) else x


def all_reduce(x, op="sum", group=None):
    name = resolve_group(group).group_name
    return _maybe_wrap_tensor(native.all_reduce(x.contiguous(), op, name))


def all_to_all(x, output_sizes=None, input_sizes=None, group=None):
    group = resolve_group(group)
    if input_sizes is None:
        output_sizes = input_sizes = [len(x) // group.size()] * group.size()
    sent = x.clone(memory_format=torch.contiguous_format)
    return _maybe_wrap_tensor(
        native.all_to_all_single(sent, output_sizes, input_sizes, group.group_name)
    )


def all_gather(x, dim=0, group=None, *, sizes=None):
    group = resolve_group(group)
    own = [x.shape[dim]] * group.size()
    copies = torch.cat([x.movedim(dim, 0)] * group.size())
    return all_to_all(copies, sizes or own, own, group).movedim(0, dim)


def reduce_scatter(x, op="sum", dim=0, group=None, *, sizes=None):
    group = resolve_group(group)
    sizes = sizes or x.shape[dim] // group.size()
    return all_reduce(x, op, group).split(sizes, dim)[group.rank()]


def broadcast(x, src=0, group=None):
    return all_gather(x[None], 0, group)[src]


def permute(x, destinations, group=None):
    group = resolve_group(group)
    sent = [len(x) * (rank == destinations[group.rank()]) for rank in range(group.size())]
    received = [len(x) * (destination == group.rank()) for destination in destinations]
    return all_to_all(x, received, sent, group)
