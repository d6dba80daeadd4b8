"""Weights that are DTensors, as torch's own parallel styles and FSDP2 make them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from lineal.nn.codes import Codes

LocalLinear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def linear(x: Tensor, weight: Any, bias: Tensor | None, multiply: LocalLinear) -> Tensor:
    """Bring `x` to where the DTensor `weight` lies, and `multiply` the local tensors."""
    mesh = weight.device_mesh
    if not isinstance(x, DTensor) or not isinstance(bias, DTensor | None):
        raise TypeError(
            "weight is a DTensor, so x and bias must be too; use a parallel style, and under "
            "fully_shard call the module that was wrapped"
        )
    if x.device_mesh != mesh:
        raise ValueError(f"x is on {x.device_mesh} but weight is on {mesh}; use one mesh")
    rules = [
        _rule(*pair, x.dim() - 1) for pair in zip(x.placements, weight.placements, strict=True)
    ]
    x_at, x_grad, weight_grad, bias_at, bias_grad, y_at = zip(*rules, strict=True)
    local_bias = None
    if bias is not None:
        local_bias = bias.redistribute(mesh, bias_at).to_local(grad_placements=bias_grad)
        if any(mesh.get_local_rank(axis) for axis, at in enumerate(y_at) if at.is_partial()):
            # The first rank's term has the bias. The others add zero, and get the same gradient.
            local_bias = local_bias - local_bias.detach()
    y = multiply(
        x.redistribute(mesh, x_at).to_local(grad_placements=x_grad),
        weight.to_local(grad_placements=weight_grad),
        local_bias,
    )
    shape = torch.Size((*x.shape[:-1], weight.shape[0]))
    stride = torch._prims_common.make_contiguous_strides_for(shape)
    return DTensor.from_local(y, mesh, y_at, shape=shape, stride=stride)


def placed_like(ours: Tensor, theirs: Tensor) -> Tensor:
    """`theirs` in a form that `ours` can copy. Gathering it is a collective."""
    if isinstance(theirs, DTensor):
        if isinstance(ours, DTensor) and ours.device_mesh == theirs.device_mesh:
            return theirs
        theirs = theirs.full_tensor()
    if not isinstance(ours, DTensor) or ours.shape != theirs.shape:
        return theirs
    mesh, placements, part = ours.device_mesh, ours.placements, theirs.detach()
    if not isinstance(part, Codes) or not _is_one_piece(ours):
        return distribute_tensor(part, mesh, placements, src_data_rank=None)
    # That would clone the part, which gives its values.
    for dim, span in enumerate(own_ranges(ours)):
        part = part.narrow(dim, span.start, span.stop - span.start)
    return DTensor.from_local(part, mesh, placements, shape=ours.shape, stride=ours.stride())


def _is_one_piece(weight: Any) -> bool:
    """transformers gives a rank its rows of gate and then those of up, by a last strided cut."""
    last_cuts = {at.dim: at for at in weight.placements if hasattr(at, "dim")}
    return not any(hasattr(at, "split_factor") for at in last_cuts.values())


def own_ranges(weight: Any) -> list[slice]:
    """Where this rank's shard lies in the whole, if it is one piece."""
    layout = weight.shape, weight.device_mesh, weight.placements
    lengths, starts = compute_local_shape_and_global_offset(*layout)
    return [slice(start, start + n) for start, n in zip(starts, lengths, strict=True)]


def whole_values(weight: Tensor) -> Tensor | None:
    """The values to quantize, or None for codes that can pass as they are. A collective."""
    if not isinstance(weight, DTensor):
        return None if isinstance(weight, Codes) else weight
    mesh, local = weight.device_mesh, weight._local_tensor
    if isinstance(local, Codes):
        is_written = torch.tensor(int(local._remembered is not None), device=mesh.device_type)
        if not DTensor.from_local(is_written, mesh, [Partial()] * mesh.ndim).full_tensor():
            return None
        layout: dict[str, Any] = {"shape": weight.shape, "stride": weight.stride()}
        weight = DTensor.from_local(local.unrounded(), mesh, weight.placements, **layout)
    return weight.full_tensor()


@contextmanager
def as_in_a_call(weight: Any, keeps_last: bool) -> Iterator[Tensor]:
    """Gather `weight` to change it in place, but for tensor parallelism's axis if `keeps_last`."""
    *outer, last = weight.placements
    placements = [*(Replicate() for _ in outer), last if keeps_last else Replicate()]
    gathered = weight.detach().redistribute(placements=placements)
    yield gathered._local_tensor
    weight._local_tensor.copy_(gathered.redistribute(placements=weight.placements)._local_tensor)


def _rule(x: Placement, weight: Placement, last: int) -> tuple[Placement, ...]:
    """For one mesh axis: where x, its gradient, the weight's gradient, the bias, its gradient
    and the output lie."""
    whole, terms = Replicate(), Partial()
    if weight == Shard(0):
        return whole, terms, weight, weight, weight, Shard(last)
    if weight == Shard(1):
        return Shard(last), Shard(last), weight, whole, whole, terms
    if weight != whole:
        raise ValueError(f"weight is placed as {weight}; use Shard(0), Shard(1) or Replicate()")
    if type(x) is Shard and x.dim not in (last, -1):
        return x, x, terms, whole, terms, x
    return (whole,) * 6
