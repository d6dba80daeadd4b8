"""The public functions: they check their arguments, and then run an exchange."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from lineal.collectives import agreement
from lineal.collectives.groups import Group, peers_of, resolve_group
from lineal.core.formats import require_choice, require_float_tensor
from lineal.core.gate import Activation
from lineal.core.recipe import Recipe, as_recipe
from lineal.nn import chain
from lineal.nn.functional import any_weight
from lineal.nn.stage import check_weight
from lineal.nn.weight import Weight
from lineal.ops.tensors import QuantizedTensor
from lineal.parallel import borders, shards
from lineal.parallel.choice import transport_for
from lineal.parallel.eager import eager
from lineal.parallel.routes import Gather, Scatter
from lineal.parallel.schedule import Schedule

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
    prepared = [_checked_weight(x, weight, None, recipe) for weight in weights]
    gathered = Exchange(dim, group, recipe, sizes, transport).gather(x)
    return [gathered.project([weight]) for weight in prepared]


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
    prepared = _checked_weight(x, weight, bias, recipe)
    return Exchange(dim, group, recipe, sizes, transport).scatter(x, prepared, op)


class Gathered(NamedTuple):
    """A shard that the first projection gathers and the later ones reuse."""

    matrix: Tensor
    route: Gather
    cut: shards.Shards

    def project(self, weights: Sequence[Weight], activation: Activation | None = None) -> Tensor:
        """All tokens through one weight; or this rank's through an MLP that ends in a scatter."""
        schedule, cut = self.route.schedule, self.cut
        y = chain.run(self.matrix, weights, activation, None, (self.route, Scatter(schedule)))
        if activation is not None:
            return y.view(cut.shape(y.shape[1], schedule.transport.rank))
        return borders.reordered(y, cut.in_order, cut.by_rank).view(cut.shape(y.shape[1]))


class Exchange(NamedTuple):
    """The arguments on which all ranks must agree."""

    dim: int
    group: Group
    recipe: Recipe
    sizes: Sequence[int] | None
    transport: str

    def gather(self, x: Tensor) -> Gathered:
        dim, ranks, sizes = self.dim, resolve_group(self.group), self.sizes
        uneven = () if sizes is None else (dim, dim + x.dim())
        shape = tuple(-1 if axis in uneven else length for axis, length in enumerate(x.shape))
        self._compare("all_gather_linear", x, shape)
        cut = shards.of_shard(x, dim, sizes, ranks.rank(), ranks.size())
        route = Gather(Schedule(transport_for(ranks, x.device, self.transport), cut.rows))
        return Gathered(route.link(x), route, cut)

    def scatter(self, x: Tensor, weight: Weight, op: str) -> Tensor:
        dim, ranks, sizes = self.dim, resolve_group(self.group), self.sizes
        self._compare(f"linear_reduce_scatter by {op}", x, (*x.shape[:-1], weight.form.shape[0]))
        cut = shards.of_whole(x, dim, sizes, ranks.size())
        schedule = Schedule(transport_for(ranks, x.device, self.transport), cut.rows)
        route = Scatter(schedule, ranks.size() if op == "avg" else 1)
        matrix = borders.reordered(x.flatten(0, -2), cut.by_rank, cut.in_order)
        y = chain.run(matrix, [weight], None, None, (route,))
        return y.view(cut.shape(y.shape[1], ranks.rank()))

    def _compare(self, name: str, x: Tensor, shape: tuple[int, ...]) -> None:
        """Symmetric memory would not notice a difference."""
        name += f"(dim={self.dim}, sizes={self.sizes}, recipe={self.recipe})"
        kind = chain.autocast_dtype(x) or x.dtype, x.is_cpu, agreement.gradient_words(x)
        peers, call = peers_of(self.group), (name, (kind,), (shape,), (), ())
        agreement.compare(peers, call)
        agreement.enter(peers, call, waits=True)


def _checked_weight(x: Tensor, weight: AnyWeight, bias: Tensor | None, recipe: Recipe) -> Weight:
    """Every weight is checked before the first exchange starts."""
    for name, value in (("x", x), ("weight", weight), ("bias", bias)):
        if isinstance(value, DTensor):
            raise TypeError(f"{name} is a DTensor; pass this rank's part, {name}.to_local()")
    require_float_tensor("x", x)
    if x.dim() < 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; it needs rows to share, and features")
    prepared = any_weight(weight, bias, recipe)
    check_weight(x, prepared, chain.autocast_dtype(x) is not None)
    return prepared
