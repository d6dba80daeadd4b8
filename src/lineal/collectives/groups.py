"""The ways to name a group of ranks, and what a collective needs to know of one."""

import weakref
from datetime import timedelta
from typing import NamedTuple, cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _resolve_process_group
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import GroupName

Group = ProcessGroup | str | DeviceMesh | tuple[DeviceMesh, int | str] | None


class Peers(NamedTuple):
    """A group as plain constants, which the compiler can carry into backward."""

    name: str
    rank: int
    size: int


_peers: "weakref.WeakKeyDictionary[ProcessGroup, Peers]" = weakref.WeakKeyDictionary()


def resolve_group(group: Group = None) -> ProcessGroup:
    """The ProcessGroup for a ProcessGroup, its name, a 1-D DeviceMesh or (mesh, dimension).

    None is the default group.
    """
    if not dist.is_initialized():
        raise ValueError("there is no process group; call torch.distributed.init_process_group")
    if group is None:
        return cast(ProcessGroup, dist.group.WORLD)
    if isinstance(group, ProcessGroup):
        return group
    if isinstance(group, str):
        return named_group(group)
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"group is a mesh of {group.ndim} dimensions; pass (mesh, dimension) to choose one"
            )
        return _along(group, 0)
    if isinstance(group, tuple) and len(group) == 2 and isinstance(group[0], DeviceMesh):
        return _along(*group)
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not in the group; only its members may make the call")
    raise TypeError(
        f"group is a {type(group).__name__}; pass a ProcessGroup, its name, a DeviceMesh, "
        "(mesh, dimension) or None"
    )


def peers_of(group: Group) -> Peers:
    if not torch.compiler.is_dynamo_compiling():
        found = resolve_group(group)
        return _peers.get(found) or _peers.setdefault(
            found, Peers(found.group_name, found.rank(), found.size())
        )
    name = group if isinstance(group, str) else resolve_group(group).group_name
    return Peers(name, *_rank_and_size(name))


def backends_of(name: str) -> dict[str, str]:
    """The group's backend for each type of device."""
    return dict(pair.split(":") for pair in dist.get_backend_config(named_group(name)).split(","))


def timeout_of(group: ProcessGroup) -> timedelta:
    """How late a peer may be for a collective."""
    return group._get_backend(group._device_types[0]).options._timeout


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def travels_by_host(name: str, device_type: str) -> bool:
    """Whether such tensors must be copied to the CPU: gloo's functional ops crash on others."""
    backends = backends_of(name)
    staged = device_type != "cpu" and backends.get(device_type) == "gloo"
    needed = "cpu" if staged else device_type
    if needed != "meta" and needed not in backends:
        raise ValueError(
            f"x is on {device_type}, but the group has no backend for {needed}, only {backends}; "
            "move x, or make the group with such a backend"
        )
    return staged


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _rank_and_size(name: str) -> tuple[int, int]:
    group = named_group(name)
    return group.rank(), group.size()


def named_group(name: str) -> ProcessGroup:
    try:
        return _resolve_process_group(GroupName(name))
    except RuntimeError:
        raise ValueError(
            f"this rank is in no process group named {name!r}; pass a group's group_name"
        ) from None


def _along(mesh: DeviceMesh, dimension: int | str) -> ProcessGroup:
    names = mesh.mesh_dim_names or ()
    if isinstance(dimension, str) and dimension in names:
        dimension = names.index(dimension)
    if not isinstance(dimension, int) or not -mesh.ndim <= dimension < mesh.ndim:
        raise ValueError(
            f"the mesh has no dimension {dimension!r}; use one of {(*range(mesh.ndim), *names)}"
        )
    if mesh.get_coordinate() is None:
        raise ValueError("this rank is not in the mesh; only its members may make the call")
    return mesh.get_group(dimension % mesh.ndim)
