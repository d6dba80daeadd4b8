"""The differentiable linear function: three matmuls on quantized operands."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from lineal import ops, sparse_ops
from lineal.core.formats import UNSCALED, Scaling, require_float_tensor
from lineal.core.operand import Copies, Operand, plain, present
from lineal.core.pattern import Pattern, SparseOperand
from lineal.core.recipe import Recipe, activation_scaling, as_recipe, weight_scaling
from lineal.nn import packed, sparse_weight
from lineal.nn.blocks import require_block_fits
from lineal.nn.shared_input import SharedInput
from lineal.tensors import QuantizedTensor, check_product, rowwise_operand


class Weight(NamedTuple):
    """The forms of a weight that one call can use."""

    rowwise: Operand
    columnwise: Operand | None = None
    original: Tensor | None = None
    """Gets the gradient, and gives the columnwise copy in backward. None if frozen."""
    pattern: Pattern | None = None
    """Where there is one, the other fields hold the kept blocks in place of matrices."""


def linear(
    x: Tensor,
    weight: Tensor | QuantizedTensor,
    bias: Tensor | None = None,
    *,
    recipe: Recipe | str = "fp8",
) -> Tensor:
    """`x @ weight.T + bias` by `recipe`, with gradients for every plain tensor.

    A quantized weight is used in its own format; the recipe then applies to the activations.
    A block-sparse one, from `sparse.pack` or torch's BSR, runs the sparse kernels.
    """
    recipe = as_recipe(recipe)
    if not isinstance(weight, QuantizedTensor):
        return dense_linear(x, weight, bias, recipe)
    rowwise = rowwise_operand(weight, "weight")
    check_input(x, rowwise.data, bias, weight.shape)
    columnwise = None if weight.columnwise is None else rowwise_operand(weight.T, "weight.T")
    return apply(x, Weight(rowwise, columnwise), bias, recipe)


def dense_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: Recipe,
    cached: Callable[[Scaling, bool], Weight] | None = None,
    shared: SharedInput | None = None,
) -> Tensor:
    """`linear` for an unquantized weight. `cached(scaling, columnwise)` may supply its copies."""
    if sparse_weight.is_packed(weight):
        return sparse_linear(x, *sparse_weight.unpack(weight, "weight"), bias, recipe)
    scaling = weight_scaling(recipe)
    if scaling == UNSCALED:
        return F.linear(x, weight, bias)
    if _is_sharded(weight):
        from lineal.nn import sharded  # It imports torch.distributed.

        return sharded.linear(x, weight, bias, functools.partial(dense_linear, recipe=recipe))
    require_float_tensor("weight", weight)
    check_input(x, weight, bias, weight.shape)
    _require_same_dtype(x, weight)
    if cached is not None:
        copies = cached(scaling, x.requires_grad and torch.is_grad_enabled())
    else:
        copies = Weight(ops.quantize_one(weight, scaling), None, weight)
    return apply(x, copies, bias, recipe, shared)


def sparse_linear(
    x: Tensor,
    blocks: Tensor,
    pattern: Pattern,
    bias: Tensor | None,
    recipe: Recipe,
    cached: Callable[[Scaling, bool], Weight] | None = None,
) -> Tensor:
    """`linear` for the unquantized kept blocks of a weight."""
    if _is_sharded(blocks):
        raise TypeError(
            "the kept blocks are a DTensor; shard a sparse layer with lineal.parallelize, and "
            "under fully_shard call the module that was wrapped"
        )
    scaling = weight_scaling(recipe)
    require_float_tensor("weight", blocks)
    check_input(x, blocks, bias, torch.Size(pattern.shape))
    _require_same_dtype(x, blocks)
    if scaling == UNSCALED:
        return apply(x, Weight(plain(blocks.detach()), None, blocks, pattern), bias, recipe)
    require_block_fits(pattern.block, recipe)
    if cached is not None:
        return apply(x, cached(scaling, x.requires_grad and torch.is_grad_enabled()), bias, recipe)
    rowwise = sparse_ops.quantize_copy(blocks, pattern, scaling)
    return apply(x, Weight(rowwise, None, blocks, pattern), bias, recipe)


def _packed_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not isinstance(weight, sparse_weight.PackedWeight):
        return F.linear(input, weight, bias)
    return linear(input, weight, bias, recipe="none")


sparse_weight.FUNCTIONS[F.linear] = _packed_linear


def _is_sharded(weight: Tensor) -> bool:
    """Whether this is a DTensor, without the import of that class."""
    return hasattr(weight, "placements")


def _require_same_dtype(x: Tensor, weight: Tensor) -> None:
    if x.dtype != weight.dtype and _autocast_dtype(x) is None:
        raise TypeError(
            f"x is {x.dtype} but weight is {weight.dtype}; cast one of them, or use torch.autocast"
        )


def check_input(x: Tensor, weight: Tensor, bias: Tensor | None, shape: torch.Size) -> None:
    if isinstance(x, Tensor) and x.is_nested:
        x = x.values() if x.layout == torch.jagged else x.unbind()[0]
    require_float_tensor("x", x)
    if x.dim() == 0:
        raise ValueError("x has no feature dimension; pass x.reshape(1)")
    check_product(x, weight, bias, names=("x", "weight"), right_shape=shape)


def apply(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    recipe: Recipe,
    shared: SharedInput | None = None,
) -> Tensor:
    """The layer's computation on checked arguments. `shared` may have the copies of `x`."""
    if x.is_nested:
        return _map_nested(x, lambda rows: apply(rows, weight, bias, recipe))
    dtype = _autocast_dtype(x) or x.dtype
    is_matrix = x.dim() == 2
    rows = x if is_matrix else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    scaling = activation_scaling(recipe, sparse=weight.pattern is not None)
    copies = None
    if shared is not None:
        saves = recipe.quantize_weight_grad and _needs_autograd(weight.original)
        copies = shared.take(x, rows, scaling, columnwise=saves)
    if _needs_autograd(x, weight.original, bias):
        columnwise = weight.columnwise or (None, None)
        y = _QuantizedLinear.apply(
            *(rows, weight.original, bias),
            *(weight.rowwise.data, weight.rowwise.scale, columnwise[0], columnwise[1]),
            *(weight.rowwise.scaling, recipe, dtype, weight.pattern, copies),
        )
    elif copies is None and weight.pattern is None:
        rows = _as_computed(rows, scaling, dtype)
        y = ops.linear(rows, scaling, weight.rowwise, bias, dtype, recipe.accumulate)
    else:
        x_rows, _ = copies or ops.quantize(_as_computed(rows, scaling, dtype), scaling)
        y = _product(
            present(x_rows), weight.rowwise, weight.pattern, bias, dtype, recipe.accumulate
        )
    # The view is made outside the Function, so that users may change the result in place.
    return y if is_matrix else y.view(*x.shape[:-1], y.shape[1])


def _product(
    a: Operand,
    weight: Operand,
    pattern: Pattern | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    accumulate: str,
) -> Tensor:
    if pattern is None:
        return ops.matmul_nt(a, weight, bias, dtype, accumulate)
    return sparse_ops.matmul_nt(a, SparseOperand(*weight, pattern), bias, dtype, accumulate)


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = "cuda" if x.is_cuda else x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def _as_computed(x: Tensor, scaling: Scaling, dtype: torch.dtype) -> Tensor:
    """Autocast applies to what stays unquantized; the quantizer reads any dtype directly."""
    return x.to(dtype) if scaling == UNSCALED else x


def _needs_autograd(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    # Under forward-mode autograd the Function raises, where skipping it would drop the tangent.
    return forward_ad._current_level >= 0


def _map_nested(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    if x.layout == torch.jagged:
        jagged: Any = x
        return torch.nested.nested_tensor_from_jagged(
            function(x.values()), jagged.offsets(), jagged.lengths(), jagged._ragged_idx
        )
    parts = x.unbind()
    rows = [part.reshape(-1, part.shape[-1]) for part in parts]
    results = function(torch.cat(rows)).split([len(part) for part in rows])
    return torch.nested.as_nested_tensor(
        [y.view(*part.shape[:-1], y.shape[1]) for y, part in zip(results, parts, strict=True)]
    )


class _QuantizedLinear(torch.autograd.Function):
    """y = x @ W.T, dx = dy @ W and dW = dy.T @ x, each as a matmul_nt of suitable copies.

    Backward keeps x as its columnwise copy alone. It quantizes W's columnwise copy anew, which
    saves its memory and lets FSDP free the weight between the passes.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        weight_data: Tensor,
        weight_scale: Tensor | None,
        transposed_data: Tensor | None,
        transposed_scale: Tensor | None,
        weight_scaling: Scaling,
        recipe: Recipe,
        dtype: torch.dtype,
        pattern: Pattern | None,
        copies: Copies | None,
    ) -> Tensor:
        needs_dx, needs_dw = ctx.needs_input_grad[:2]
        scaling = activation_scaling(recipe, sparse=pattern is not None)
        saves_quantized = needs_dw and recipe.quantize_weight_grad
        ctx.packed = saves_quantized and torch.compiler.is_compiling() and scaling != UNSCALED
        if ctx.packed:
            ctx.features = x.shape[1]
            x_rows, x_columns = packed.quantize(x, scaling, rowwise=True)
        else:
            x_rows, x_columns = copies or ops.quantize(
                _as_computed(x, scaling, dtype), scaling, columnwise=saves_quantized
            )
        if needs_dw and not saves_quantized:
            x_columns = plain(x.to(dtype).T)

        ctx.recipe, ctx.pattern = recipe, pattern
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in (x, weight, bias)]
        rowwise, columnwise = Operand(weight_data, weight_scale, weight_scaling), None
        if transposed_data is not None:
            columnwise = Operand(transposed_data, transposed_scale, weight_scaling)
        ctx.kept, for_dx = keep_weight(Weight(rowwise, columnwise, weight, pattern), needs_dx)
        for_dw = (None, None) if x_columns is None else (x_columns.data, x_columns.scale)
        ctx.save_for_backward(*for_dx, *for_dw)
        return _product(present(x_rows), rowwise, pattern, bias, dtype, recipe.accumulate)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        needs_dx, needs_dw, needs_db = ctx.needs_input_grad[:3]
        weight_data, weight_scale, x_data, x_scale = ctx.saved_tensors
        pattern, accumulate = ctx.pattern, ctx.recipe.accumulate
        scaling = activation_scaling(ctx.recipe, sparse=pattern is not None)
        quantized_dw = x_scale is not None
        dx = dw = db = dy_rows = dy_columns = None
        if ctx.packed:
            dy_rows, dy_columns = packed.quantize(dy, scaling, rowwise=needs_dx)
        elif needs_dx or quantized_dw:
            dy_rows, dy_columns = ops.quantize(
                dy, scaling, rowwise=needs_dx, columnwise=quantized_dw
            )
        if needs_dx:
            transposed = ctx.kept.transposed(weight_data, weight_scale)
            turned = None if pattern is None else pattern.T
            dx = _product(present(dy_rows), transposed, turned, None, ctx.dtypes[0], accumulate)
        if quantized_dw:
            left, right = present(dy_columns), Operand(x_data, x_scale, scaling)
            if ctx.packed:
                shape = (dy.shape[1], ctx.features, dy.shape[0])
                dw = packed.matmul_nt(left, right, shape, ctx.dtypes[1], accumulate, pattern)
            else:
                dw = _weight_gradient(left, right, pattern, ctx.dtypes[1], accumulate)
        elif needs_dw:
            dw = _weight_gradient(plain(dy.T), plain(x_data), pattern, dy.dtype, accumulate)
        if needs_db:
            db = dy.sum(0, dtype=torch.promote_types(dy.dtype, ctx.dtypes[2]))
        return dx, dw, db, None, None, None, None, None, None, None, None, None


def _weight_gradient(
    dy: Operand, x: Operand, pattern: Pattern | None, dtype: torch.dtype, accumulate: str
) -> Tensor:
    if pattern is None:
        return ops.matmul_nt(dy, x, None, dtype, accumulate)
    return sparse_ops.sampled_matmul_nt(dy, x, pattern, dtype, accumulate)


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError(
            "a sparse or quantized linear has no second derivative; drop create_graph=True, "
            "or leave this layer unconverted"
        )


class KeptWeight(NamedTuple):
    """How backward gets a weight's columnwise copy from the two tensors that were saved."""

    saved: Literal["original", "rowwise", "columnwise"]
    scaling: Scaling
    pattern: Pattern | None
    cached: Operand | None

    def transposed(self, data: Tensor, scale: Tensor | None) -> Operand:
        if self.cached is not None:
            return self.cached
        if self.pattern is not None:
            if self.saved != "original":
                stored = SparseOperand(data, scale, self.scaling, self.pattern)
                data = sparse_ops.dequantize(stored, torch.bfloat16)
            return sparse_ops.quantize_copy(data, self.pattern, self.scaling, columnwise=True)
        if self.saved == "original":
            return ops.quantize_one(data, self.scaling, columnwise=True)
        operand = Operand(data, scale, self.scaling)
        return operand if self.saved == "columnwise" else ops.transpose(operand)


def keep_weight(
    weight: Weight, needs_dx: bool
) -> tuple[KeptWeight, tuple[Tensor | None, Tensor | None]]:
    """What a Function puts in its context for the input's gradient, and the tensors it saves."""
    rowwise, columnwise, original, pattern = weight
    kept = KeptWeight("original", rowwise.scaling, pattern, None)
    if not needs_dx:
        return kept, (None, None)
    if original is None and columnwise is None:
        return kept._replace(saved="rowwise"), (rowwise.data, rowwise.scale)
    if original is None and columnwise is not None:
        return kept._replace(saved="columnwise"), (columnwise.data, columnwise.scale)
    if original is not None and columnwise is not None:
        # Checkpointing may recompute after the cache has gone, and must find the same saved
        # tensors. So the cached copy stays outside them, and an untracked alias stands in.
        return kept._replace(cached=columnwise), (original.data, None)
    return kept, (original, None)
