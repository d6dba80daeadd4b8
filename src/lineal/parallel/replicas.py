"""Parameters that every rank holds whole.

They are DTensors too, because optimizers and gradient clipping refuse a mixture of DTensors and
plain tensors. While their module runs, it sees plain tensors.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard, distribute_tensor

from lineal import collectives
from lineal.nn import stale
from lineal.nn.stored import StoredWeight
from lineal.parallel import borders
from lineal.parallel.shards import span_of

Owner = TypeVar("Owner")

_CHECKPOINT = "_gradient_checkpointing_func"
"""Later releases of transformers recompute a block through this, and so without its hooks."""


def distributed(
    parameter: Tensor, mesh: DeviceMesh, placement: Placement, source: int | None = 0
) -> nn.Parameter:
    """With the values that the rank `source` has, or each rank's own if that is None."""
    values = parameter.detach()
    if isinstance(values, StoredWeight):
        values = _with_codes(values, mesh, placement, source)
    else:
        values = distribute_tensor(values, mesh, [placement], src_data_rank=source)
    stale.note_replaced(parameter, "parallelize")
    return nn.Parameter(values, parameter.requires_grad)


def _with_codes(
    weight: StoredWeight, mesh: DeviceMesh, placement: Placement, source: int | None
) -> DTensor:
    """torch would send a frozen weight's values. This keeps its codes and scales."""
    own = weight
    if not weight.is_meta and source is not None:
        data, scale = (from_source(x, source, mesh) for x in (weight._data, weight._scale))
        own = weight.like(weight.operand._replace(data=data, scale=scale))
    if isinstance(placement, Shard):
        start, length = span_of(weight.shape[placement.dim], mesh.size(), mesh.get_local_rank())
        own = own.cut(placement.dim, start, start + length)
    own = own.copied(None if weight.is_meta else device_of(mesh))
    return DTensor.from_local(own, mesh, [placement], shape=weight.shape, stride=weight.stride())


def from_source(tensor: Tensor, source: int | None, mesh: DeviceMesh) -> Tensor:
    tensor = tensor.to(device_of(mesh))
    if source is None:
        return tensor
    return collectives.wait(collectives.broadcast(tensor, source, mesh))


def device_of(mesh: DeviceMesh) -> torch.device:
    if mesh.device_type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device(mesh.device_type)


def local(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    return tensor.to_local() if tensor.requires_grad else tensor._local_tensor


class LocalView:
    """The pair of hooks that shows a module the local tensors of its parameters."""

    awaits_trial = False
    """The module is beside a column layer, so it may well be fed a rank's features."""

    def __init__(self, name: str, module: nn.Module, sums_gradients: bool | None) -> None:
        self.label = name
        self.names = [key for key, value in module._parameters.items() if value is not None]
        self.sums_gradients = sums_gradients
        """Each rank feeds the module only some tokens or heads. None until a trial has shown it."""
        self.hidden: list[dict[str, Any]] = []
        module.register_forward_pre_hook(self.show)
        module.register_forward_hook(self.restore, always_call=True, prepend=True)

    def show(self, module: nn.Module, *_: Any) -> None:
        self.restore(module)  # An interrupt skips the second hook.
        values, sums = {name: getattr(module, name) for name in self.names}, self.sums_gradients
        is_open = sums is None and self.awaits_trial and torch.is_grad_enabled()
        if is_open and any(value.requires_grad for value in values.values()):
            raise ValueError(
                f"{self.label} did not run when the plan was checked, so its gradient is in doubt; "
                "call the model and not its forward, or plan this module as 'per-head' if it is "
                "fed a rank's features, and else as 'replicate'"
            )
        shown: dict[str, Any] = {}
        for name, value in values.items():
            if isinstance(value, DTensor):
                shown[name] = local(value)
                if sums and value.requires_grad:
                    group = value.device_mesh.get_group().group_name
                    shown[name] = borders.sum_gradient(shown[name], group)
        if _CHECKPOINT in module.__dict__:
            checkpoint = module.__dict__[_CHECKPOINT]
            shown[_CHECKPOINT] = lambda forward, *args, **kwargs: checkpoint(
                functools.partial(self._run, module, forward), *args, **kwargs
            )
        self.hidden.append({name: _replace(module, name, value) for name, value in shown.items()})

    def restore(self, module: nn.Module, *_: Any) -> None:
        for name, before in (self.hidden.pop() if self.hidden else {}).items():
            _replace(module, name, before)

    def _run(self, module: nn.Module, forward: Callable[..., Any], *args: Any) -> Any:
        self.show(module)
        try:
            return forward(*args)
        finally:
            self.restore(module)


def owner_of(module: nn.Module, kind: type[Owner]) -> Owner | None:
    """The object of this class whose method is a hook of the module."""
    owners = [getattr(hook, "__self__", None) for hook in module._forward_pre_hooks.values()]
    return next((owner for owner in owners if isinstance(owner, kind)), None)


def is_distributed(module: nn.Module) -> bool:
    """Whether lineal has sharded or replicated the module's own Parameters."""
    return "_sharding" in vars(module) or owner_of(module, LocalView) is not None


def _replace(module: nn.Module, name: str, value: Any) -> Any:
    """Returns what was there. DDP keeps DTensors among the instance's own attributes."""
    home = module.__dict__ if name in module.__dict__ else module._parameters
    before, home[name] = home[name], value
    return before
