"""The part of a layer that says how it is cut, and takes its calls across the ranks."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from lineal.core import pieces
from lineal.core.formats import WHOLE, Scaling, require_float_tensor
from lineal.core.gate import Activation
from lineal.core.pattern import Pattern
from lineal.core.recipe import activation_scaling, weight_scaling
from lineal.nn import chain, functional
from lineal.nn.linear import QuantizedLayer
from lineal.nn.shared_input import SharedInput
from lineal.nn.sparse_weight import PackedWeight, packed
from lineal.nn.stage import input_scaling
from lineal.nn.weight import Weight
from lineal.parallel import borders, patterns, randomness, schedule, sharing
from lineal.parallel.choice import chosen_transport
from lineal.parallel.eager import eager
from lineal.parallel.functional import Exchange
from lineal.parallel.message import Layout
from lineal.parallel.replicas import device_of, local
from lineal.parallel.shards import chunk_sizes, span_of


class Sharding(NamedTuple):
    """The layer takes and returns plain tensors. Copies of a model share this."""

    kind: Literal["column", "row"]
    mesh: DeviceMesh
    shape: tuple[int, int]
    """Of the whole weight, as [N, K]."""
    sequence_dim: int | None
    whole_features: bool
    """A column layer gathers its output, or a row layer splits its input."""
    transport: str
    pattern: Pattern | None = None
    """That of this rank's part, if the layer is sparse."""

    def __deepcopy__(self, memo: object) -> "Sharding":
        return self

    @property
    def axis(self) -> int:
        """That of the [N, K] weight along which the ranks share it."""
        return 1 if self.kind == "row" else 0

    @property
    def device(self) -> torch.device:
        return device_of(self.mesh)

    def span(self) -> tuple[int, int]:
        """The start and the length of this rank's features."""
        return span_of(self.shape[self.axis], self.mesh.size(), self.mesh.get_local_rank())

    def local_shape(self) -> tuple[int, int]:
        (n, k), share = self.shape, self.span()[1]
        return (share, k) if self.kind == "column" else (n, share)

    def block_obstacle(self, block: tuple[int, int]) -> str | None:
        """Why the layer cannot be sparse with such blocks."""
        length, side = self.shape[self.axis], block[self.axis]
        share = chunk_sizes(length, self.mesh.size())[0]
        if share == length or share % side == 0:
            return None
        return (
            f"each rank would get {share} of its {length} features, which cuts its blocks of "
            f"{side}; use smaller blocks, or a mesh of another size"
        )

    def scale_obstacle(self, scaling: Scaling) -> str | None:
        """Why codes with such scales cannot be cut. Kernels count blocks from a part's start,
        and runs lie along the columns."""
        length, side = self.shape[self.axis], pieces.extent(scaling, self.axis)
        spans = [span_of(length, self.mesh.size(), rank) for rank in range(self.mesh.size())]
        if self.axis and any(scaling.cuts_run(start, start + n, length) for start, n in spans):
            bond = f"each {scaling.run} {scaling.bond}"
        elif side != WHOLE and any(0 < start % side > side - n for start, n in spans):
            bond = f"a scale for each {side}"
        else:
            return None
        return (
            f"each rank would get {spans[0][1]} of its {length} features, but it is frozen with "
            f"{bond}; use a mesh of another size, or call lineal.unfreeze, "
            "lineal.parallelize and then lineal.freeze"
        )

    def follow_checkpoint(
        self, layer: QuantizedLayer, key: str, weight: Tensor, sent: Pattern | None
    ) -> None:
        if not weight.is_meta:
            patterns.follow_checkpoint(layer, key, weight, sent)

    def local(
        self, layer: QuantizedLayer, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        if isinstance(weight, DTensor) and weight.device_mesh.ndim > 1:
            raise RuntimeError(
                "the weight is still sharded by fully_shard; call the module that was wrapped"
            )
        matrix = local(weight)
        if self.pattern is not None and not isinstance(matrix, PackedWeight):
            matrix = packed(matrix, self.pattern, layer._stores_transposed)
        return matrix, None if bias is None else local(bias)

    def mlp_obstacle(self, layers: Sequence[QuantizedLayer]) -> str | None:
        cuts: list[Any] = [layer._sharding for layer in layers]
        kinds = [cut and not cut.whole_features and cut.kind for cut in cuts]
        if kinds != ["column"] * (len(cuts) - 1) + ["row"]:
            return "its layers are not sharded by column, and the last by row"
        if any((cut.mesh, *cut[3:6]) != (self.mesh, *self[3:6]) for cut in cuts):
            return "its layers are sharded in different ways"
        return None

    def run(
        self,
        layers: Sequence[QuantizedLayer],
        x: Tensor,
        weights: Sequence[Weight],
        activation: Activation | None,
        shared: SharedInput | None,
    ) -> Tensor:
        if isinstance(x, DTensor):
            raise TypeError("x is a DTensor; this layer takes this rank's part, x.to_local()")
        require_float_tensor("x", x)
        cuts: list[Any] = [layer._sharding for layer in layers]
        weights = [cut._with_local_adapter(w) for cut, w in zip(cuts, weights, strict=True)]
        if self.sequence_dim is not None:
            call = layers[0], x, weights, activation
            if _drops(weights):
                return randomness.with_own_numbers(self.mesh, self._overlapped, *call)
            return self._overlapped(*call)
        group, last, bias = self.mesh.get_group().group_name, cuts[-1], None
        if self.kind == "column":
            x = sharing.shared(layers[0], x, (group,), lambda x: borders.sum_gradient(x, group))
        elif self.whole_features:
            x = borders.split(x, -1, group)
        if last.kind == "row":
            bias, weights[-1] = weights[-1].bias, weights[-1]._replace(bias=None)
        if last.kind == "row" and _drops(weights[-1:]):
            y = randomness.with_own_numbers(self.mesh, _multiply, x, weights, activation, shared)
        else:
            y = _multiply(x, weights, activation, shared)
        if last.kind == "row":
            y = borders.sum_terms(y, group)
            return y if bias is None else y + bias.to(y.dtype)
        return borders.join(y, -1, self.shape[0], group) if self.whole_features else y

    @eager
    def _overlapped(
        self, layer: QuantizedLayer, x: Tensor, weights: list[Weight], activation: Activation | None
    ) -> Tensor:
        dim: Any = self.sequence_dim
        exchange = Exchange(dim, self.mesh.get_group(), layer.recipe, None, self.transport)
        if self.kind == "row":
            return exchange.scatter(x, weights[0], "sum")
        key = (exchange, input_scaling(weights[:-1] or weights), chain.autocast_dtype(x))
        return sharing.shared(layer, x, key, exchange.gather).project(weights, activation)

    def _with_local_adapter(self, weight: Weight) -> Weight:
        """Every rank holds a whole adapter, uses a part of it, and gets a term of its gradient."""
        if weight.lora_a is None or weight.lora_b is None:
            return weight
        group, (start, length) = self.mesh.get_group().group_name, self.span()
        a, b = (borders.sum_gradient(local(half), group) for half in (weight.lora_a, weight.lora_b))
        if self.kind == "column":
            return weight._replace(lora_a=a, lora_b=b.narrow(0, start, length))
        return weight._replace(lora_a=a.narrow(1, start, length), lora_b=b)

    def describe(self, layer: QuantizedLayer) -> str:
        """What `explain` says of the path between the ranks. It is no collective."""
        kind, mesh = self.kind, self.mesh
        start = f"{kind}-parallel on {mesh.size()} ranks"
        if self.sequence_dim is None:
            when = "backward" if kind == "column" else "forward"
            also = " and all-gather" * self.whole_features
            return f"{start}: all-reduce in {when}{also} by torch.distributed, no overlap"
        transport = chosen_transport(mesh.get_group(), self.device, self.transport)
        exchange = "all-gather" if kind == "column" else "reduce-scatter"
        if transport is None:
            return f"{start}: {exchange}, by the transport that its first call chooses"
        overlap = "overlapped chunk by chunk" if transport.overlaps else "no overlap"
        if kind == "column" and layer._input_rule is not None:
            overlap = "no overlap"
        elif kind == "column" and layer.bias is None and self.pattern is None:
            recipe = layer.recipe
            layout = Layout(1, activation_scaling(recipe), layer.weight.dtype)
            if schedule.feeds_kernel(transport, layout, weight_scaling(recipe), recipe.accumulate):
                overlap = "overlapped inside one kernel"
        return f"{start}: {exchange} by {transport.name}, {overlap}"


def _multiply(
    x: Tensor, weights: Sequence[Weight], activation: Activation | None, shared: SharedInput | None
) -> Tensor:
    if activation is None:
        return functional.apply(x, weights[0], shared)
    return chain.run(x, weights, activation, shared)


def _drops(weights: Sequence[Weight]) -> bool:
    return any(weight.form.adapter and weight.form.adapter.dropout for weight in weights)
