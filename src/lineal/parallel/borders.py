"""Crossings between what every rank computes alike and what each computes a part of.

Every rank holds the whole gradient of a replicated tensor. The collectives' own gradients
assume a loss that is summed over the ranks, and would count it once for each. A group goes by its
name, which a compiled graph can hold.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd.function import once_differentiable

from lineal import collectives
from lineal.collectives.groups import peers_of
from lineal.parallel.eager import in_graph
from lineal.parallel.shards import chunk_sizes

Step = Callable[[Tensor], Tensor]


@in_graph
def sum_gradient(x: Tensor, group: str) -> Tensor:
    """A replicated tensor, of whose gradient each rank will compute one term."""
    # While a graph is traced, all readers of one tensor share its crossing.
    made = vars(x).setdefault("_crossings", {}) if isinstance(x, FunctionalTensor) else {}
    key = group, x.grad_fn, torch.is_grad_enabled()
    if key not in made:
        made[key] = _Crossing.apply(x, lambda x: x.view_as(x), lambda dy: _sum(dy, group))
    return made[key]


@in_graph
def sum_terms(x: Tensor, group: str) -> Tensor:
    return _Crossing.apply(x, lambda x: _sum(x, group), lambda dy: dy)


@in_graph
def split(x: Tensor, dim: int, group: str) -> Tensor:
    """This rank's shard of a replicated tensor."""
    take, gather = _steps(x.shape[dim], dim, group)
    return _Crossing.apply(x, take, gather)


@in_graph
def join(x: Tensor, dim: int, length: int, group: str) -> Tensor:
    """Undo `split` for a whole of this `length`."""
    take, gather = _steps(length, dim, group)
    return _Crossing.apply(x, gather, take)


def reordered(matrix: Tensor, forward: Step, backward: Step) -> Tensor:
    """The same rows in the order that `forward` gives, which `backward` undoes."""
    # A view that a Function returns could not be changed in place.
    return _Crossing.apply(matrix, lambda x: forward(x).detach(), backward)


def _sum(x: Tensor, group: str) -> Tensor:
    return collectives.wait(collectives.all_reduce(x, "sum", group))


def _steps(length: int, dim: int, group: str) -> tuple[Step, Step]:
    _, rank, ranks = peers_of(group)
    sizes = chunk_sizes(length, ranks)

    def take(whole: Tensor) -> Tensor:
        return whole.split(sizes, dim)[rank].clone(memory_format=torch.contiguous_format)

    def gather(shard: Tensor) -> Tensor:
        whole = collectives.wait(collectives.all_gather(shard, dim, group, sizes=sizes))
        # A view that a Function returns could not be changed in place.
        return whole.contiguous().detach()

    return take, gather


class _Crossing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Step, backward: Step) -> Tensor:
        ctx.step = backward
        return forward(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return ctx.step(dy), None, None
