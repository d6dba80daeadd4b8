"""A gated MLP as one unit: the activation and its gradient are computed inside the quantizers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lineal import fused_ops, ops
from lineal.core import fused_reference
from lineal.core.formats import Scaling
from lineal.core.operand import Copies, Operand, present
from lineal.core.recipe import Recipe, activation_scaling, weight_scaling
from lineal.nn import decoding, functional, fused_packed, packed
from lineal.nn.frozen import FrozenLayer
from lineal.nn.functional import Weight
from lineal.nn.fused_checks import has_global_hooks, is_eager_decoding, is_ordinary, layer_obstacle
from lineal.nn.shared_input import shared_by


class GatedMlp(NamedTuple):
    """A module was verified to compute `down(activation(gate(x)) * up(x))` with these children."""

    gate: str
    up: str
    down: str
    activation: str

    def obstacle(self, module: nn.Module) -> str | None:
        """Why the children, as they are now, cannot run as one unit."""
        if has_global_hooks():
            return "a hook is registered for all modules"
        for name in (self.gate, self.up, self.down):
            layer = module._modules.get(name)
            reason = (
                "is gone" if layer is None else layer_obstacle(layer) or _weight_obstacle(layer)
            )
            if reason is not None:
                return f"{name} {reason}"
        gate, up, down = self._layers(module)
        if not gate._recipe == up._recipe == down._recipe:
            return "its layers have different recipes"
        return None

    def leaves_to_children(self, module: nn.Module, x: Tensor) -> bool:
        """Whether this is eager decoding, for which each layer has a shorter way of its own."""
        is_decoding = is_eager_decoding(x) or (
            is_eager_decoding(x, decoding.MOST_ROWS) and self._caches_two_launches(module, x)
        )
        return is_decoding and not (
            torch.is_grad_enabled()
            and (x.requires_grad or any(p.requires_grad for p in module.parameters()))
        )

    def run(self, module: nn.Module, x: Tensor) -> Tensor | None:
        """The module's result, or None if this call needs its own forward."""
        if self.obstacle(module) is not None:
            return None
        layers = self._layers(module)
        if not _fits(layers, x):
            return None
        recipe, dtype = layers[0]._recipe, functional._autocast_dtype(x) or x.dtype
        rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
        biases = [layer.bias for layer in layers]
        needs_dx = x.requires_grad and torch.is_grad_enabled()
        gate, up = _weight(layers[0], needs_dx), _weight(layers[1], needs_dx)
        needs_dh = functional._needs_autograd(x, gate.original, up.original, *biases[:2])
        down = _weight(layers[2], needs_dh)

        copies, shared = None, shared_by(layers[0])
        if shared is not None:
            columnwise = functional._needs_autograd(gate.original, up.original)
            copies = shared.take(x, rows, activation_scaling(recipe), columnwise, readers=2)
        call = _Call(recipe, self.activation, dtype)
        if needs_dh or functional._needs_autograd(down.original, biases[2]):
            weights = [weight._replace(original=None) for weight in (gate, up, down)]
            y = _GatedMlp.apply(
                rows, gate.original, up.original, down.original, *biases, weights, copies, call
            )
        else:
            x_rows = ops.quantize_one(rows, call.scaling) if copies is None else present(copies[0])
            h_rows, _ = fused_ops.quantize_gated(
                call.product(x_rows, gate, biases[0]),
                call.product(x_rows, up, biases[1]),
                *(self.activation, call.scaling, False),
            )
            y = call.product(present(h_rows), down, biases[2])
        # The view is made outside the Function, so that users may change the result in place.
        return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])

    def _caches_two_launches(self, module: nn.Module, x: Tensor) -> bool:
        gate = module._modules.get(self.gate)
        return (
            isinstance(gate, FrozenLayer)
            and activation_scaling(gate._recipe).rows == 1
            and functional._autocast_dtype(x) is None
        )

    def _layers(self, module: nn.Module) -> tuple[Any, Any, Any]:
        children = module._modules
        return children[self.gate], children[self.up], children[self.down]


def _weight_obstacle(layer: Any) -> str | None:
    if "parametrizations" in layer._modules:
        return "is parametrized"
    if isinstance(layer, FrozenLayer):
        return None
    if not is_ordinary(layer.weight):
        return f"has a weight that is no plain matrix but a {type(layer.weight).__name__}"
    if layer.weight.requires_grad and not layer._recipe.quantize_weight_grad:
        return "needs its unquantized input for the weight gradient"
    return None


def _fits(layers: tuple[Any, ...], x: Tensor) -> bool:
    """Whether the shapes and dtypes are the usual ones. The layers themselves explain the rest."""
    shapes, casts = [], functional._autocast_dtype(x) is not None
    for layer in layers:
        if isinstance(layer, FrozenLayer):
            weight, shape = layer._weight_bytes, layer._weight_shape
        else:
            weight = layer._matrix()
            shape = weight.shape
            if weight.dtype != x.dtype and not casts:
                return False
        bias = layer.bias
        if len(shape) != 2 or 0 in shape or weight.device != x.device:
            return False
        if bias is not None and not (
            is_ordinary(bias) and bias.shape == shape[:1] and bias.device == x.device
        ):
            return False
        shapes.append(shape)
    return shapes[0] == shapes[1] == (shapes[2][1], x.shape[-1])


def _weight(layer: Any, needs_dx: bool) -> Weight:
    if isinstance(layer, FrozenLayer):
        return Weight(layer._operand())
    weight, matrix, scaling = layer.weight, layer._matrix(), weight_scaling(layer._recipe)
    if layer._weight_cache.begin_call(weight, None):
        return layer._cached_weight(weight, matrix, scaling, needs_dx)
    return Weight(ops.quantize_one(matrix, scaling), None, matrix)


class _Call(NamedTuple):
    recipe: Recipe
    activation: str
    dtype: torch.dtype

    @property
    def scaling(self) -> Scaling:
        return activation_scaling(self.recipe)

    def product(self, rows: Operand, weight: Weight, bias: Tensor | None) -> Tensor:
        return ops.matmul_nt(rows, weight.rowwise, bias, self.dtype, self.recipe.accumulate)


_GATE, _UP, _DOWN = range(3)


class _GatedMlp(torch.autograd.Function):
    """Gives what the three layers' own Functions would, with the activation between them.

    Of the wide tensors it saves `gate`, `up` and the columnwise copy of their gated product.
    Neither that product nor the gradients of `gate` and `up` are ever written unquantized.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate_weight: Tensor | None,
        up_weight: Tensor | None,
        down_weight: Tensor | None,
        gate_bias: Tensor | None,
        up_bias: Tensor | None,
        down_bias: Tensor | None,
        weights: list[Weight],
        copies: Copies | None,
        call: _Call,
    ) -> Tensor:
        originals, biases = (gate_weight, up_weight, down_weight), (gate_bias, up_bias, down_bias)
        needs_dx, needs_dw, _, needs_dh = _needs(ctx)
        ctx.call, ctx.packed = call, torch.compiler.is_compiling()
        x_rows, x_columns = copies or _quantize(ctx, x, True, needs_dw[_GATE] or needs_dw[_UP])
        gate = call.product(present(x_rows), weights[_GATE], gate_bias)
        up = call.product(present(x_rows), weights[_UP], up_bias)
        if ctx.packed and needs_dw[_DOWN]:
            h_rows, h_columns = fused_packed.quantize_gated(gate, up, call.activation, call.scaling)
        else:
            h_rows, h_columns = fused_ops.quantize_gated(
                gate, up, call.activation, call.scaling, needs_dw[_DOWN]
            )

        kept = [
            functional.keep_weight(weight._replace(original=original), needed)
            for weight, original, needed in zip(
                weights, originals, (needs_dx, needs_dx, needs_dh), strict=True
            )
        ]
        ctx.kept = [how for how, _ in kept]
        ctx.dtypes = [None if t is None else t.dtype for t in (x, *originals, *biases)]
        ctx.features = x.shape[1], gate.shape[1]
        ctx.save_for_backward(
            *((gate, up) if needs_dh else (None, None)),
            *((None, None) if x_columns is None else x_columns[:2]),
            *((None, None) if h_columns is None else h_columns[:2]),
            *[tensor for _, tensors in kept for tensor in tensors],
        )
        return call.product(present(h_rows), weights[_DOWN], down_bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        functional.refuse_second_derivative()
        needs_dx, needs_dw, needs_db, needs_dh = _needs(ctx)
        gate, up, x_data, x_scale, h_data, h_scale, *weights = ctx.saved_tensors
        call, (width, hidden), tokens = ctx.call, ctx.features, dy.shape[0]
        accumulate = call.recipe.accumulate

        def input_gradient(layer: int, of_output: Copies, dtype: torch.dtype) -> Tensor:
            weight = ctx.kept[layer].transposed(weights[2 * layer], weights[2 * layer + 1])
            return ops.matmul_nt(present(of_output[0]), weight, None, dtype, accumulate)

        def weight_gradient(layer: int, of_output: Copies) -> Tensor | None:
            if not needs_dw[layer]:
                return None
            data, scale = (h_data, h_scale) if layer == _DOWN else (x_data, x_scale)
            left, right = present(of_output[1]), Operand(data, scale, call.scaling)
            if not ctx.packed:
                return ops.matmul_nt(left, right, None, ctx.dtypes[1 + layer], accumulate)
            shape = (dy.shape[1], hidden, tokens) if layer == _DOWN else (hidden, width, tokens)
            return packed.matmul_nt(left, right, shape, ctx.dtypes[1 + layer], accumulate)

        def bias_gradient(layer: int, of_output: Tensor) -> Tensor | None:
            if not needs_db[layer]:
                return None
            dtype = torch.promote_types(of_output.dtype, ctx.dtypes[4 + layer])
            return of_output.sum(0, dtype=dtype)

        of_y = _quantize(ctx, dy, needs_dh, needs_dw[_DOWN])
        dx = dw_gate = dw_up = db_gate = db_up = None
        if needs_dh:
            dh = input_gradient(_DOWN, of_y, call.dtype)
            wanted = needs_dx, needs_dw[_GATE] or needs_dw[_UP]
            if needs_db[_GATE] or needs_db[_UP]:
                # A bias sums the unquantized gradient.
                d_gate, d_up = fused_reference.gated_gradients(dh, gate, up, call.activation)
                db_gate, db_up = bias_gradient(_GATE, d_gate), bias_gradient(_UP, d_up)
                of_gate, of_up = _quantize(ctx, d_gate, *wanted), _quantize(ctx, d_up, *wanted)
                del d_gate, d_up
            else:
                of_gate, of_up = _quantize_gradients(ctx, dh, gate, up, *wanted)
            del dh
            if needs_dx:
                dx = input_gradient(_GATE, of_gate, ctx.dtypes[0])
                dx += input_gradient(_UP, of_up, ctx.dtypes[0])
            dw_gate, dw_up = weight_gradient(_GATE, of_gate), weight_gradient(_UP, of_up)
            del of_gate, of_up
        dw_down, db_down = weight_gradient(_DOWN, of_y), bias_gradient(_DOWN, dy)
        return dx, dw_gate, dw_up, dw_down, db_gate, db_up, db_down, None, None, None


def _needs(ctx: Any) -> tuple[bool, tuple[bool, ...], tuple[bool, ...], bool]:
    """The gradients to give: of x, of each weight, of each bias, and of the gated product."""
    needs = ctx.needs_input_grad
    dx, dw, db = needs[0], needs[1:4], needs[4:7]
    return dx, dw, db, dx or dw[_GATE] or dw[_UP] or db[_GATE] or db[_UP]


def _quantize(ctx: Any, x: Tensor, rowwise: bool, columnwise: bool) -> Copies:
    if ctx.packed and columnwise:
        return packed.quantize(x, ctx.call.scaling, rowwise)
    if rowwise or columnwise:
        return ops.quantize(x, ctx.call.scaling, rowwise=rowwise, columnwise=columnwise)
    return None, None


def _quantize_gradients(
    ctx: Any, dh: Tensor, gate: Tensor, up: Tensor, rowwise: bool, columnwise: bool
) -> tuple[Copies, Copies]:
    arguments = dh, gate, up, ctx.call.activation, ctx.call.scaling, rowwise
    if ctx.packed and columnwise:
        return fused_packed.quantize_gated_gradients(*arguments)
    return fused_ops.quantize_gated_gradients(*arguments, columnwise)
