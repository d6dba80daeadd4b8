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
from torch.distributed.tensor import DTensor, Placement, distribute_tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from lineal.parallel import borders, parts
from lineal.parallel.eager import eager

_REPLACED = "_lineal_sharded"
_CHECKPOINT = "_gradient_checkpointing_func"
"""Later releases of transformers recompute a block through this, and so without its hooks."""


def distributed(
    parameter: Tensor, mesh: DeviceMesh, placement: Placement, source: int | None = 0
) -> nn.Parameter:
    """With the values that the rank `source` has, or each rank's own if that is None."""
    values = distribute_tensor(parameter.detach(), mesh, [placement], src_data_rank=source)
    retire(parameter)
    return nn.Parameter(values, parameter.requires_grad)


def retire(parameter: Tensor) -> None:
    """An optimizer that holds a replaced Parameter would train nothing, and say nothing."""
    parameter.__dict__[_REPLACED], parameter.grad = True, None
    _watch_optimizers()


@functools.cache
def _watch_optimizers() -> None:
    def refuse_retired(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        for group in optimizer.param_groups:
            if any(_REPLACED in p.__dict__ and p.grad is None for p in group["params"]):
                raise RuntimeError(
                    "this optimizer holds parameters from before the model was sharded; make it "
                    "after parallelize"
                )

    register_optimizer_step_pre_hook(refuse_retired)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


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

    @eager
    def show(self, module: nn.Module, *inputs: Any) -> None:
        self.restore(module)  # An interrupt skips the second hook.
        if self.sums_gradients is None:
            self._settle(module, inputs)
        shown: dict[str, Any] = {}
        for name in self.names:
            value = getattr(module, name)
            if isinstance(value, DTensor):
                shown[name] = value.to_local()
                if self.sums_gradients:
                    group = value.device_mesh.get_group()
                    shown[name] = parts.mark(borders.sum_gradient(shown[name], group))
        if _CHECKPOINT in module.__dict__:
            checkpoint = module.__dict__[_CHECKPOINT]
            shown[_CHECKPOINT] = lambda forward, *args, **kwargs: checkpoint(
                functools.partial(self._run, module, forward), *args, **kwargs
            )
        # The instance's own attributes come before its parameters. DDP keeps DTensors there.
        self.hidden.append({name: module.__dict__.get(name) for name in shown})
        module.__dict__.update(shown)

    @eager
    def restore(self, module: nn.Module, *_: Any) -> None:
        for name, before in (self.hidden.pop() if self.hidden else {}).items():
            if before is None:
                del module.__dict__[name]
            else:
                module.__dict__[name] = before

    def _run(self, module: nn.Module, forward: Callable[..., Any], *args: Any) -> Any:
        self.show(module, args)
        try:
            return forward(*args)
        finally:
            self.restore(module)

    def _settle(self, module: nn.Module, inputs: Any) -> None:
        """Plans leave out modules between a column and a row layer, such as a learnt activation."""
        self.ran_between |= parts.is_between()
        trains = any(getattr(getattr(module, n), "requires_grad", False) for n in self.names)
        if not trains or not torch.is_grad_enabled():
            return
        nodes = [x.grad_fn for x in tree_leaves(inputs) if isinstance(x, Tensor) and x.grad_fn]
        is_part = parts.come_from_a_part(nodes)
        if self.ran_between and not is_part:
            raise ValueError(
                f"{self.label} runs between a column and a row layer, and autograd does not show "
                "what it is fed; plan it as 'per-head' if that is this rank's features, or else "
                "as 'replicate'"
            )
        self.sums_gradients = is_part
