"""The public functions: they check their arguments, and then run an exchange."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lineal import ops, sparse_ops
from lineal.collectives import agreement
from lineal.collectives.groups import Group, peers_of, resolve_group
from lineal.core.formats import UNSCALED, require_choice, require_float_tensor
from lineal.core.pattern import Pattern
from lineal.core.recipe import Recipe, as_recipe, weight_scaling
from lineal.nn.blocks import require_block_fits
from lineal.nn.functional import _autocast_dtype, _require_same_dtype
from lineal.nn.sparse_weight import is_packed, unpack
from lineal.parallel import shards
from lineal.parallel.autograd import Exchange, Gathered, project_and_scatter
from lineal.parallel.choice import transport_for
from lineal.parallel.eager import eager
from lineal.parallel.weights import LocalWeight
from lineal.tensors import QuantizedTensor, check_product, rowwise_operand

AnyWeight = Tensor | QuantizedTensor


@eager
def all_gather_linear(
    x: Tensor,
    weights: Sequence[AnyWeight],
    dim: int = 0,
    group: Group = None,
    *,
    recipe: Recipe | str = "none",
    sizes: Sequence[int] | None = None,
    transport: str = "auto",
) -> list[Tensor]:
    """Gather the ranks' `x` along `dim`, once, and apply each of this rank's weights [N, K].

    Each shard is quantized by `recipe` before it is sent. A weight may be dense, quantized or
    block-sparse. The gradient of `x` is summed over the ranks.

    Args:
        sizes: each rank's length along `dim`. None means equal lengths.
        transport: "auto", "distributed" or "symmetric"; the same on all ranks.
    """
    recipe = as_recipe(recipe)
    if not isinstance(weights, list | tuple):
        raise TypeError(f"weights is a {type(weights).__name__}; pass a list, such as [weight]")
    if not weights:
        raise ValueError("weights is empty; to gather alone, use lineal.collectives.all_gather")
    prepared = [local_weight(x, weight, None, recipe) for weight in weights]
    sparse = any(weight.is_sparse for weight in prepared)
    gathered = gather(x, dim, group, recipe, sizes, transport, sparse)
    return [gathered.project(weight, None) for weight in prepared]


@eager
def linear_reduce_scatter(
    x: Tensor,
    weight: AnyWeight,
    bias: Tensor | None = None,
    dim: int = 0,
    op: str = "sum",
    group: Group = None,
    *,
    recipe: Recipe | str = "none",
    sizes: Sequence[int] | None = None,
    transport: str = "auto",
) -> Tensor:
    """This rank's shard, along `dim`, of the ranks' summed `x @ weight.T`, plus `bias`.

    The sum is taken in fp32 and in rank order. All ranks pass the same `bias`: it is added once,
    and its gradient is summed over the ranks.

    Args:
        op: "sum" or "avg".
        sizes: each rank's length along `dim`. None means equal lengths.
        transport: "auto", "distributed" or "symmetric"; the same on all ranks.
    """
    recipe = as_recipe(recipe)
    require_choice("op", op, ("sum", "avg"))
    prepared = local_weight(x, weight, bias, recipe)
    return scatter(x, prepared, bias, dim, op, group, recipe, sizes, transport)


def gather(
    x: Tensor,
    dim: int,
    group: Group,
    recipe: Recipe,
    sizes: Sequence[int] | None,
    transport: str,
    sparse: bool,
) -> Gathered:
    ranks = resolve_group(group)
    if agreement.is_checking():
        uneven = () if sizes is None else (dim, dim + x.dim())
        shape = [-1 if axis in uneven else length for axis, length in enumerate(x.shape)]
        _compare(ranks, f"all_gather_linear({dim=}, {sizes=}, recipe={recipe})", x, shape)
    cut = shards.of_shard(x, dim, sizes, ranks.rank(), ranks.size())
    route = transport_for(ranks, x.device, transport)
    return Gathered(x, Exchange(route, cut, recipe, compute_dtype(x), sparse))


def scatter(
    x: Tensor,
    weight: LocalWeight,
    bias: Tensor | None,
    dim: int,
    op: str,
    group: Group,
    recipe: Recipe,
    sizes: Sequence[int] | None,
    transport: str,
) -> Tensor:
    ranks = resolve_group(group)
    if agreement.is_checking():
        call = f"linear_reduce_scatter({dim=}, {op=}, {sizes=}, recipe={recipe})"
        _compare(ranks, call, x, [*x.shape[:-1], weight.shape[0]])
    cut = shards.of_whole(x, dim, sizes, ranks.size())
    route = transport_for(ranks, x.device, transport)
    exchange = Exchange(route, cut, recipe, compute_dtype(x), weight.is_sparse)
    return project_and_scatter(x, weight, bias, exchange, ranks.size() if op == "avg" else 1)


def _compare(group: Group, call: str, x: Tensor, shape: Sequence[int]) -> None:
    """Symmetric memory would not notice a difference. A gradient is an exchange too."""
    label = f"{compute_dtype(x)}" + " requiring grad" * (
        x.requires_grad and torch.is_grad_enabled()
    )
    agreement.require_agreement(peers_of(group), call, [label], [shape])


def compute_dtype(x: Tensor) -> torch.dtype:
    return _autocast_dtype(x) or x.dtype


def local_weight(x: Tensor, weight: AnyWeight, bias: Tensor | None, recipe: Recipe) -> LocalWeight:
    """Check a product, and quantize its weight unless that is done."""
    if isinstance(weight, QuantizedTensor):
        rowwise = rowwise_operand(weight, "weight")
        check_operands(x, rowwise.data, bias, weight.shape)
        columnwise = None if weight.columnwise is None else rowwise_operand(weight.T, "weight.T")
        return LocalWeight(rowwise, None, columnwise)
    if is_packed(weight):
        return local_blocks(x, *unpack(weight, "weight"), bias, recipe)
    require_float_tensor("weight", weight)
    check_operands(x, weight, bias, weight.shape)
    _require_same_dtype(x, weight)
    scaling = weight_scaling(recipe)
    if scaling == UNSCALED:
        weight = weight.to(compute_dtype(x))
    return LocalWeight(ops.quantize_one(weight.detach(), scaling), weight)


def local_blocks(
    x: Tensor, blocks: Tensor, pattern: Pattern, bias: Tensor | None, recipe: Recipe
) -> LocalWeight:
    """`local_weight` for the kept blocks of a sparse weight."""
    require_float_tensor("weight", blocks)
    check_operands(x, blocks, bias, torch.Size(pattern.shape))
    _require_same_dtype(x, blocks)
    require_block_fits(pattern.block, recipe)
    scaling = weight_scaling(recipe)
    if scaling == UNSCALED:
        blocks = blocks.to(compute_dtype(x))
    return LocalWeight(sparse_ops.quantize(blocks.detach(), pattern, scaling), blocks)


def check_operands(x: Tensor, weight: Tensor, bias: Tensor | None, shape: torch.Size) -> None:
    for name, value in (("x", x), ("weight", weight), ("bias", bias)):
        if isinstance(value, DTensor):
            raise TypeError(f"{name} is a DTensor; pass this rank's part, {name}.to_local()")
    require_float_tensor("x", x)
    if x.dim() < 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; it needs rows to share, and features")
    check_product(x, weight, bias, names=("x", "weight"), right_shape=shape)
