"""Parameters that every rank holds whole.

They are DTensors too, because optimizers and gradient clipping refuse a mixture of DTensors and
plain tensors. While their module runs, it sees plain tensors.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, distribute_tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from lineal.parallel import borders
from lineal.parallel.eager import eager

_REPLACED, _PART = "_lineal_sharded", "_lineal_part"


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


def mark_as_part(y: Tensor) -> Tensor:
    """`y` has only this rank's features."""
    if y.grad_fn is not None:
        y.grad_fn.metadata[_PART] = True  # type: ignore[index]
    return y


def _come_from_a_part(nodes: list[Any]) -> bool:
    """Whether torch's own operators lead here from a marked tensor. Exchanges are Functions."""
    seen = set(nodes)
    while nodes:
        node = nodes.pop()
        if _PART in node.metadata:
            return True
        if not isinstance(node, BackwardCFunction):
            earlier = {before for before, _ in node.next_functions if before is not None} - seen
            seen |= earlier
            nodes += earlier
    return False


class LocalView:
    """The pair of hooks that shows a module the local tensors of its parameters."""

    def __init__(self, module: nn.Module, sums_gradients: bool) -> None:
        self.names = [name for name, value in module._parameters.items() if value is not None]
        self.sums_gradients = sums_gradients
        """Each rank feeds the module only some of the tokens, or some of the heads."""
        self.is_settled = sums_gradients
        self.hidden: list[dict[str, Tensor | None]] = []
        module.register_forward_pre_hook(self.show, with_kwargs=True)
        module.register_forward_hook(self.restore, always_call=True, prepend=True)

    @eager
    def show(self, module: nn.Module, *inputs: Any) -> None:
        self.restore(module)  # An interrupt skips the second hook.
        if not self.is_settled and torch.is_grad_enabled():
            # Plans leave out modules between a column and a row layer, such as a learnt activation.
            nodes = [x.grad_fn for x in tree_leaves(inputs) if isinstance(x, Tensor) and x.grad_fn]
            self.is_settled, self.sums_gradients = bool(nodes), _come_from_a_part(nodes)
        # The instance's own attributes come before its parameters. DDP keeps DTensors there.
        hidden: dict[str, Tensor | None] = {}
        self.hidden.append(hidden)
        for name in self.names:
            value = getattr(module, name)
            if isinstance(value, DTensor):
                plain = value.to_local()
                if self.sums_gradients:
                    plain = borders.sum_gradient(plain, value.device_mesh.get_group())
                hidden[name], module.__dict__[name] = module.__dict__.get(name), plain

    @eager
    def restore(self, module: nn.Module, *_: Any) -> None:
        for name, before in (self.hidden.pop() if self.hidden else {}).items():
            if before is None:
                del module.__dict__[name]
            else:
                module.__dict__[name] = before
