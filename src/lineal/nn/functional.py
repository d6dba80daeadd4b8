"""`linear`, for every kind of weight that a user can hold."""

import functools

import torch.nn.functional as F
from torch import Tensor

from lineal.core.formats import UNSCALED, require_float_tensor
from lineal.core.recipe import Recipe, as_recipe
from lineal.nn import chain
from lineal.nn.shared_input import SharedInput
from lineal.nn.sparse_weight import is_packed, unpack
from lineal.nn.weight import Form, Weight, weight_of
from lineal.ops.tensors import QuantizedTensor, rowwise_operand


def linear(
    x: Tensor,
    weight: Tensor | QuantizedTensor,
    bias: Tensor | None = None,
    *,
    recipe: Recipe | str = "fp8",
) -> Tensor:
    """`x @ weight.T + bias` by `recipe`, with gradients for every plain tensor.

    A quantized or frozen weight is used in its own format; the recipe then applies to the
    activations. A block-sparse one, from `sparse.pack` or torch's BSR, runs the sparse kernels.
    """
    return apply(x, any_weight(weight, bias, as_recipe(recipe)))


def any_weight(weight: Tensor | QuantizedTensor, bias: Tensor | None, recipe: Recipe) -> Weight:
    if bias is not None and not isinstance(bias, Tensor):
        require_float_tensor("bias", bias)
    if isinstance(weight, QuantizedTensor):
        rowwise = rowwise_operand(weight, "weight")
        columnwise = None if weight.columnwise is None else rowwise_operand(weight.T, "weight.T")
        empty = Weight(Form(recipe, rowwise.scaling, weight.shape), None, bias)
        return empty.with_copies(rowwise, columnwise if empty.turns_master else None)
    if is_packed(weight):
        blocks, pattern = unpack(weight, "weight")
        return weight_of(blocks, bias, recipe, pattern)
    if not isinstance(weight, Tensor) or recipe.format != "none":
        require_float_tensor("weight", weight)
    return weight_of(weight, bias, recipe)


def apply(x: Tensor, weight: Weight, shared: SharedInput | None = None) -> Tensor:
    master = weight.master
    if master is not None:
        form = weight.form
        if form.scaling is UNSCALED and form.block is None and form.adapter is None:
            return F.linear(x, master, weight.bias)
        if is_sharded(master):
            return _sharded_linear(x, master, weight)
    return chain.run(x, (weight,), None, shared)


def is_sharded(tensor: Tensor | None) -> bool:
    """Whether this is a DTensor, without the slow import of that class."""
    return hasattr(tensor, "placements")


def _sharded_linear(x: Tensor, master: Tensor, weight: Weight) -> Tensor:
    if weight.kept is not None:
        raise TypeError(
            "the kept blocks are a DTensor; shard a sparse layer with lineal.parallelize, and "
            "under fully_shard call the module that was wrapped"
        )
    from lineal.nn import sharded

    local_linear = functools.partial(linear, recipe=weight.form.recipe)
    return sharded.linear(x, master, weight.bias, local_linear)
