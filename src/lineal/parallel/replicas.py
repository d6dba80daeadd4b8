"""Parameters that every rank holds whole.

They are DTensors too, because optimizers and gradient clipping refuse a mixture of DTensors and
plain tensors. While their module runs, it sees plain tensors.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard, distribute_tensor
from torch.utils._pytree import tree_leaves

from lineal import collectives
from lineal.nn import stale
from lineal.nn.stored import StoredWeight
from lineal.parallel import borders, parts
from lineal.parallel.eager import in_graph
from lineal.parallel.shards import span_of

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

    def __init__(self, name: str, module: nn.Module, sums_gradients: bool | None) -> None:
        self.label = name
        self.names = [key for key, value in module._parameters.items() if value is not None]
        self.sums_gradients = sums_gradients
        """Each rank feeds the module only some tokens or heads. None until a call has shown it."""
        self.ran_between = False
        self.hidden: list[dict[str, Any]] = []
        module.register_forward_pre_hook(self.show, with_kwargs=True)
        module.register_forward_hook(self.restore, always_call=True, prepend=True)

    def show(self, module: nn.Module, *inputs: Any) -> None:
        self.restore(module)  # An interrupt skips the second hook.
        values, sums = {name: getattr(module, name) for name in self.names}, self.sums_gradients
        if sums is None:
            sums = self._settle(values, [x for x in tree_leaves(inputs) if isinstance(x, Tensor)])
        shown: dict[str, Any] = {}
        for name, value in values.items():
            if isinstance(value, DTensor):
                shown[name] = local(value)
                if sums and value.requires_grad:
                    group = value.device_mesh.get_group().group_name
                    shown[name] = parts.mark(borders.sum_gradient(shown[name], group))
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
        self.show(module, args)
        try:
            return forward(*args)
        finally:
            self.restore(module)

    def _settle(self, values: dict[str, Any], inputs: list[Tensor]) -> bool:
        """Plans leave out modules between a column and a row layer, such as a learnt activation."""
        is_between = self.ran_between or parts.is_between()
        trains = any(getattr(value, "requires_grad", False) for value in values.values())
        if torch.compiler.is_compiling():
            if trains and is_between and torch.is_grad_enabled():
                _require_part(self.label, *inputs)
            return is_between
        self.ran_between = is_between
        if trains and torch.is_grad_enabled():
            if is_between:
                _require_part(self.label, *inputs)
            self.sums_gradients = parts.come_from_a_part(inputs)
        return bool(self.sums_gradients)


def view_of(module: nn.Module) -> LocalView | None:
    owners = [getattr(hook, "__self__", None) for hook in module._forward_pre_hooks.values()]
    return next((owner for owner in owners if isinstance(owner, LocalView)), None)


def _replace(module: nn.Module, name: str, value: Any) -> Any:
    """Returns what was there. DDP keeps DTensors among the instance's own attributes."""
    home = module.__dict__ if name in module.__dict__ else module._parameters
    before, home[name] = home[name], value
    return before


@in_graph
def _require_part(label: str, *inputs: Tensor) -> Tensor:
    """A graph takes only calls that return a tensor."""
    if not parts.come_from_a_part(inputs):
        raise ValueError(
            f"{label} runs between a column and a row layer, and autograd does not show "
            "what it is fed; plan it as 'per-head' if that is this rank's features, or else "
            "as 'replicate'"
        )
    return inputs[0].detach()
