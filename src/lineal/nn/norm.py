"""RMSNorm in one kernel, which also quantizes its result for the layers that will read it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from lineal import ops
from lineal.core.formats import UNSCALED, Scaling
from lineal.kernels import replay
from lineal.kernels.tape import Tensors
from lineal.nn.chain import autocast_dtype, unchecked_apply
from lineal.nn.hooks import is_ordinary
from lineal.nn.shared_input import copies_of, shared_by


class Norm(NamedTuple):
    """What a module was verified to compute."""

    weight: str
    """The name of its parameter."""
    eps: float
    form: str

    def obstacle(self, module: nn.Module) -> str | None:
        if self._weight(module) is None:
            return f"its {self.weight} is computed from other tensors"
        return None

    def run(self, module: nn.Module, x: Tensor) -> Tensor | None:
        """The module's result, or None if this call needs its own forward."""
        weight = self._weight(module)
        if weight is None or not self._takes(x, weight):
            return None
        shared, work = shared_by(module, x), _Work(self.eps, self.form)
        if shared is not None and shared.scaling.rows == 1 and ops.is_direct(x, weight):
            work = _Work(self.eps, self.form, shared.scaling, shared.columnwise)
        copies: list[Any] = []
        if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
            out = (_RmsNorm.apply if replay.is_watched() else _apply)(x, weight, work, copies)
        elif work.scaling != UNSCALED and torch.is_inference_mode_enabled():
            # Only an ordinary tensor counts its writes, which is how a copy is known to be fresh.
            with torch.inference_mode(False):
                out, _, *copies = replay.run(_normed, work, [x, weight])
        else:
            out, _, *copies = replay.run(_normed, work, [x, weight])
        if shared is not None and copies:
            shared.offer(out, copies)
        return out

    def _weight(self, module: nn.Module) -> Tensor | None:
        """Wrappers that shard a model put the tensor to use among the plain attributes."""
        if self.weight in module._parameters or self.weight in module.__dict__:
            return getattr(module, self.weight)
        return None

    def _takes(self, x: Tensor, weight: Tensor) -> bool:
        """The module's own forward keeps the strides of `x`, and promotes mixed dtypes."""
        return (
            is_ordinary(weight)
            and weight.shape == x.shape[-1:]
            and weight.shape[0] <= ops.WIDEST_NORM
            and weight.dtype == x.dtype
            and weight.device == x.device
            and x.is_contiguous()
            and not self._may_be_widened(x)
            and forward_ad._current_level < 0
            and not torch._C._are_functorch_transforms_active()
        )

    def _may_be_widened(self, x: Tensor) -> bool:
        """Whether autocast makes torch's own norm return fp32 depends on its version."""
        is_torch_s = self.form == "round-last" and x.dtype != torch.float32
        return is_torch_s and autocast_dtype(x) is not None


class _Work(NamedTuple):
    eps: float
    form: str
    scaling: Scaling = UNSCALED
    columnwise: bool = False


def _normed(work: _Work, tensors: list[Tensor]) -> Tensors:
    """The result and each row's inverse RMS. Then any copies, as `SharedInput` holds them."""
    out, inverse_rms, *rowwise = ops.rms_norm(tensors[0], tensors[1], *work[:3])
    if not rowwise:
        return out, inverse_rms
    return out, inverse_rms, *rowwise, *copies_of((work.scaling, False, work.columnwise), [out])[2:]


class _RmsNorm(torch.autograd.Function):
    """Saves its input and one number a row, where the step-by-step norm saves fp32 copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, work: _Work, copies: list[Any]) -> Any:
        out, inverse_rms, *made = replay.run(_normed, work, [x, weight])
        ctx.save_for_backward(x, weight, inverse_rms)
        ctx.eps, ctx.form = work[:2]
        if made:
            copies += made
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse_rms = ctx.saved_tensors
        needs, is_eager = ctx.needs_input_grad[:2], not torch.compiler.is_compiling()
        is_differentiated = is_eager and torch.is_grad_enabled()
        if x.is_cuda and is_eager and not is_differentiated:
            gain = 1 + weight if ctx.form == "one-plus" else weight
            arguments = dy.contiguous(), x, weight.shape, inverse_rms, gain, needs
            return *torch.ops.aten._fused_rms_norm_backward.default(*arguments), None, None
        rows, outer = (each.reshape(-1, x.shape[-1]).float() for each in (x, dy))
        inverse_rms = inverse_rms.view(-1, 1)
        if is_differentiated:
            inverse_rms = torch.rsqrt(rows.pow(2).mean(-1, keepdim=True) + ctx.eps)
        normalised = rows * inverse_rms
        scaled = outer * (1 + weight.float() if ctx.form == "one-plus" else weight.float())
        dx = (scaled - normalised * (scaled * normalised).mean(-1, keepdim=True)) * inverse_rms
        return (
            dx.contiguous().view(x.shape).to(x.dtype) if needs[0] else None,
            (outer * normalised).sum(0).to(weight.dtype) if needs[1] else None,
            None,
            None,
        )


_apply = unchecked_apply(_RmsNorm)
