"""The ways to name a group of ranks."""

import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import _resolve_process_group

Group = ProcessGroup | str | DeviceMesh | tuple[DeviceMesh, int | str] | None


def resolve_group(group: Group = None) -> ProcessGroup:
    """The ProcessGroup that `group` stands for. None is the default group."""
    if group is None:
        return dist.group.WORLD
    if isinstance(group, str):
        return _resolve_process_group(group)
    if isinstance(group, DeviceMesh):
        return group.get_group()
    if isinstance(group, tuple):
        return group[0].get_group(group[1])
    return group
