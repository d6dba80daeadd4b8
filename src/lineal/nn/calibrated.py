"""Frozen layers whose checkpoint says how to quantize their input."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lineal import ops
from lineal.core.formats import SCALINGS, Scaling
from lineal.core.operand import Operand, present
from lineal.core.recipe import Recipe, activation_scaling
from lineal.nn import functional, state
from lineal.nn.frozen import FrozenLayer
from lineal.nn.linear import change_class, require_microbatch_flag


class InputRule(NamedTuple):
    """How an input is quantized, where that differs from the recipe's way."""

    scaling: str
    static: bool = False
    """The scale is the layer's stored `input_scale`."""
    amax_limit: float | None = None

    def __str__(self) -> str:
        if self.static:
            return "inputs by a stored scale"
        limit = "" if self.amax_limit is None else f", amax at most {self.amax_limit:g}"
        return f"inputs scaled by {self.scaling}{limit}"


class CalibratedLayer(FrozenLayer):
    """The rule covers the forward pass alone: gradients have a range of their own."""

    _input_rule: InputRule
    _input_scale_bits: Tensor

    def _input_scale(self) -> Tensor:
        return self._input_scale_bits.view(torch.float32)

    def forward(self, input: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        if self._recipe.weight_only:
            return super().forward(input, is_first_microbatch)
        require_microbatch_flag(is_first_microbatch)
        weight, bias = self._operand(), self.bias
        functional.check_input(input, weight.data, bias, self._weight_shape)
        if input.is_nested:
            return functional._map_nested(input, self.forward)
        dtype = functional._autocast_dtype(input) or input.dtype
        rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
        quantized = self._quantized(rows.detach())
        if functional._needs_autograd(input, bias):
            y = _Product.apply(rows, bias, *quantized, *weight, self._recipe, dtype)
        else:
            y = ops.matmul_nt(quantized, weight, bias, dtype, self._recipe.accumulate)
        return y if input.dim() == 2 else y.view(*input.shape[:-1], y.shape[1])

    def _quantized(self, rows: Tensor) -> Operand:
        rule = self._input_rule
        if rule.static:
            return ops.quantize_static(rows, self._input_scale())
        return present(ops.quantize(rows, SCALINGS[rule.scaling], amax_limit=rule.amax_limit)[0])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._input_rule}"

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        before = self._buffers.get("_input_scale_bits")
        super()._apply(fn, recurse)
        if before is not None and self._input_scale_bits.dtype != before.dtype:
            self._input_scale_bits = before.to(self._weight_bytes.device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._input_rule.static:
            destination[prefix + "input_scale"] = self._input_scale()

    def _load_weight(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], missing: list[str]
    ) -> None:
        """High-precision weights come without an `input_scale`, and leave it as it is."""
        key, scale = prefix + "input_scale", None
        if self._input_rule.static and key in state_dict:
            scale = checked_input_scale(key, state_dict.pop(key))
        elif self._input_rule.static and state.holds_quantized(state_dict, prefix):
            missing.append(key)
        super()._load_weight(state_dict, prefix, metadata, missing)
        if scale is not None and metadata.get("assign_to_params_buffers"):
            self._store_input_scale(scale)
        elif scale is not None:
            self._input_scale().copy_(scale)

    def _store_input_scale(self, scale: Tensor) -> None:
        with torch.inference_mode(False):
            bits = scale.to(self._weight_bytes.device, copy=True).view(torch.int32)
        self.register_buffer("_input_scale_bits", bits, persistent=False)


def checked_input_scale(key: str, scale: object) -> Tensor:
    """`scale` as fp32 of shape [1]."""
    if not isinstance(scale, Tensor) or scale.numel() != 1 or not scale.is_floating_point():
        raise state.CheckpointError(
            f"{key} is {state._describe(scale)}, but it must be one floating-point number"
        )
    scale = scale.detach().float().reshape(1)
    if not scale.is_meta and not torch.finfo(torch.float32).tiny <= scale.item() < math.inf:
        raise state.CheckpointError(
            f"{key} is {scale.item()}, but a scale is positive and finite; calibrate it again"
        )
    return scale


def make_calibrated(layer: FrozenLayer, rule: InputRule, input_scale: Tensor | None) -> None:
    change_class(layer, CalibratedLayer)
    layer.__dict__["_input_rule"] = rule
    if input_scale is not None:
        CalibratedLayer._store_input_scale(layer, input_scale)  # type: ignore[arg-type]


class _Product(torch.autograd.Function):
    """The product of an input that is quantized already; its gradient goes to the original."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        x_data: Tensor,
        x_scale: Tensor,
        x_scaling: Scaling,
        data: Tensor,
        scale: Tensor,
        scaling: Scaling,
        recipe: Recipe,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.save_for_backward(data, scale)
        ctx.scaling, ctx.recipe = scaling, recipe
        ctx.dtypes = x.dtype, None if bias is None else bias.dtype
        left, right = Operand(x_data, x_scale, x_scaling), Operand(data, scale, scaling)
        return ops.matmul_nt(left, right, bias, dtype, recipe.accumulate)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError("a frozen linear has no second derivative; drop create_graph=True")
        dx = db = None
        if ctx.needs_input_grad[0]:
            data, scale = ctx.saved_tensors
            left = ops.quantize_one(dy, activation_scaling(ctx.recipe))
            right = ops.transpose(Operand(data, scale, ctx.scaling))
            dx = ops.matmul_nt(left, right, None, ctx.dtypes[0], ctx.recipe.accumulate)
        if ctx.needs_input_grad[1]:
            db = dy.sum(0, dtype=torch.promote_types(dy.dtype, ctx.dtypes[1]))
        return dx, db, None, None, None, None, None, None, None, None
