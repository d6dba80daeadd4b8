"""Random numbers: the same on every rank for what all hold whole, and its own for a rank's share.

Both come from torch's default generator, whose seed says which of the two it is giving. So
activation checkpointing, which saves that generator, recomputes either.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from lineal.collectives.groups import backends_of
from lineal.parallel.replicas import device_of, owner_of

_SEEDS = 2**56
_OWN = 0xA5
"""The byte above those seeds, while the numbers are a rank's own."""
_STRIDE = 0x9E3779B97F4A7D
"""Between the ranks' seeds. It is odd, as the CPU's generator reads only the low 32 bits."""

_NO_GRAPH = (
    "dropout on a rank's share needs that rank's own random numbers, and a graph cannot switch to "
    "them; {}, or set that dropout to 0"
)
_between_graphs = partial(
    torch.compiler.disable, reason=_NO_GRAPH.format("compile without fullgraph=True")
)

_HOST_GROUPS: "weakref.WeakKeyDictionary[ProcessGroup, Any]" = weakref.WeakKeyDictionary()


def generators(device: torch.device) -> list[torch.Generator]:
    """The CPU's, and last the one that serves `device`."""
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def follow_first_rank(group: ProcessGroup, device: torch.device) -> None:
    """Give all ranks its generators' states. They are on the host; NCCL would await the GPU."""
    _reseed(device, group.rank(), False)  # An interrupt can leave the generator a rank's own.
    if "cpu" not in backends_of(group.group_name) and group not in _HOST_GROUPS:
        ranks = dist.get_process_group_ranks(group)
        _HOST_GROUPS[group] = dist.new_group(ranks, backend="gloo", use_local_synchronization=True)
    states = [generator.get_state() for generator in generators(device)]
    joined = torch.cat(states)
    dist.broadcast(joined, dist.get_global_rank(group, 0), _HOST_GROUPS.get(group, group))
    for generator, state in zip(generators(device), joined.split([*map(len, states)]), strict=True):
        generator.set_state(state.clone())


@_between_graphs
def with_own_numbers(mesh: DeviceMesh, function: Callable[..., Tensor], *args: Any) -> Tensor:
    before = _switch(mesh, True)
    try:
        return function(*args)
    finally:
        _switch(mesh, before)


class Draws:
    """The pair of hooks that gives a module's own forward the kind of numbers that it needs."""

    def __init__(self, module: nn.Module, mesh: DeviceMesh) -> None:
        self.mesh = mesh
        self.are_own: dict[bool, bool] = {}
        """For each value of `training` with which the module draws any."""
        self.before: list[bool] = []
        module.register_forward_pre_hook(self.enter)
        module.register_forward_hook(self.leave, always_call=True)

    @classmethod
    def of(cls, module: nn.Module, mesh: DeviceMesh) -> "Draws":
        return owner_of(module, cls) or cls(module, mesh)

    def enter(self, module: nn.Module, *_: Any) -> None:
        if module.training in self.are_own:
            self._enter(self.are_own[module.training])

    def leave(self, module: nn.Module, *_: Any) -> None:
        if module.training in self.are_own:
            self._leave()

    @_between_graphs
    def _enter(self, are_own: bool) -> None:
        self.before.append(_switch(self.mesh, are_own))

    @_between_graphs
    def _leave(self) -> None:
        if self.before:
            _switch(self.mesh, self.before.pop())


def _switch(mesh: DeviceMesh, to_own: bool) -> bool:
    return _reseed(device_of(mesh), mesh.get_local_rank(), to_own)


def _reseed(device: torch.device, rank: int, to_own: bool) -> bool:
    """Returns whether the numbers were the rank's own."""
    if is_capturing(device):
        if to_own:
            cure = "in place of your own CUDA graph, use torch.compile(mode='reduce-overhead')"
            raise RuntimeError(_NO_GRAPH.format(cure))
        return False
    generator, shift = generators(device)[-1], (rank + 1) * _STRIDE
    mark, seed = divmod(generator.initial_seed(), _SEEDS)
    if to_own and mark != _OWN:
        if device.type == "cuda":
            shared = hash((seed, generator.get_offset()))
        else:
            shared = int(torch.randint(_SEEDS, (), device="cpu"))
        generator.manual_seed(_OWN * _SEEDS + (shared + shift) % _SEEDS)
    elif mark == _OWN and not to_own:
        generator.manual_seed((seed - shift) % _SEEDS)
    return mark == _OWN
