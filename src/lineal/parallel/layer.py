"""The linear layer of which each rank holds a part."""

import functools
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from lineal.core.formats import UNSCALED, Scaling, require_float_tensor
from lineal.core.pattern import Pattern
from lineal.core.recipe import Recipe, activation_scaling, weight_scaling
from lineal.nn import functional as one_rank
from lineal.nn.blocks import require_block_fits
from lineal.nn.linear import QuantizedLayer, require_microbatch_flag
from lineal.parallel import borders, functional, parts, schedule, sharing
from lineal.parallel.choice import chosen_transport
from lineal.parallel.eager import eager
from lineal.parallel.message import Layout
from lineal.parallel.replicas import local
from lineal.parallel.shards import chunk_sizes
from lineal.parallel.sparsity import Sparsity, kept_blocks, require_covered
from lineal.parallel.weights import LocalWeight


class Sharding(NamedTuple):
    """How a layer is cut. Copies of a model share it."""

    kind: Literal["column", "row"]
    mesh: DeviceMesh
    shape: tuple[int, int]
    """Of the whole weight, as [N, K]."""
    sequence_dim: int | None
    whole_features: bool
    """A column layer gathers its output, or a row layer splits its input."""
    transport: str
    sparsity: Sparsity | None

    def __deepcopy__(self, memo: object) -> "Sharding":
        return self


class ParallelLayer(QuantizedLayer):
    """Takes and returns plain tensors. Until `convert` reaches it, its recipe is "none"."""

    _sharding: Sharding
    _is_parallel = True
    _seen_version = -1

    @eager
    def forward(self, input: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        require_microbatch_flag(is_first_microbatch)
        if isinstance(input, DTensor):
            raise TypeError("x is a DTensor; this layer takes this rank's part, x.to_local()")
        require_float_tensor("x", input)
        forward = self._column if self._sharding.kind == "column" else self._row
        return forward(input, is_first_microbatch)

    def _column(self, x: Tensor, is_first_microbatch: bool | None) -> Tensor:
        _, mesh, shape, dim, whole_features, transport, _ = self._sharding
        group, recipe = mesh.get_group(), self._recipe
        bias = None if self.bias is None else local(self.bias)
        if dim is None:
            x = sharing.shared(self, x, (group,), lambda x: borders.sum_gradient(x, group))
            y = self._local_linear(x, bias, is_first_microbatch)
            return borders.join(y, -1, shape[0], group) if whole_features else parts.begin(y)
        weight = self._local_weight(x, bias, is_first_microbatch)
        scaling = activation_scaling(recipe, sparse=weight.is_sparse)
        gathered = sharing.shared(
            self,
            x,
            (group, dim, recipe, scaling, transport, functional.compute_dtype(x)),
            lambda x: functional.gather(x, dim, group, recipe, None, transport, weight.is_sparse),
        )
        return gathered.project(weight, bias)

    def _row(self, x: Tensor, is_first_microbatch: bool | None) -> Tensor:
        _, mesh, _, dim, whole_features, transport, _ = self._sharding
        group, bias = mesh.get_group(), None if self.bias is None else local(self.bias)
        if dim is None:
            parts.end()
            x = borders.split(x, -1, group) if whole_features else x
            y = borders.sum_terms(self._local_linear(x, None, is_first_microbatch), group)
            return y if bias is None else y + bias.to(y.dtype)
        weight = self._local_weight(x, bias, is_first_microbatch)
        return functional.scatter(x, weight, bias, dim, "sum", group, self._recipe, None, transport)

    def _local_matrix(self) -> Tensor:
        weight = self.weight
        if isinstance(weight, DTensor) and weight.device_mesh.ndim > 1:
            raise RuntimeError(
                "the weight is still sharded by fully_shard; call the module that was wrapped"
            )
        return local(weight).T if self._stores_transposed else local(weight)

    def _local_pattern(self) -> Pattern | None:
        sparsity = self._sharding.sparsity
        return None if sparsity is None else sparsity.pattern

    def _local_shape(self) -> tuple[int, int]:
        kind, mesh, (n, k), *_ = self._sharding
        share = chunk_sizes(n if kind == "column" else k, mesh.size())[mesh.get_local_rank()]
        return (share, k) if kind == "column" else (n, share)

    def _local_linear(self, x: Tensor, bias: Tensor | None, flag: bool | None) -> Tensor:
        matrix, pattern = self._local_matrix(), self._local_pattern()
        if pattern is not None:
            blocks = kept_blocks(matrix, pattern)
            return one_rank.sparse_linear(x, blocks, pattern, bias, self._recipe)
        cached = functools.partial(self._cached, matrix) if self._reuses(flag) else None
        return one_rank.dense_linear(x, matrix, bias, self._recipe, cached)

    def _local_weight(self, x: Tensor, bias: Tensor | None, flag: bool | None) -> LocalWeight:
        matrix, scaling = self._local_matrix(), weight_scaling(self._recipe)
        pattern = self._local_pattern()
        if pattern is not None:
            blocks = kept_blocks(matrix, pattern)
            return functional.local_blocks(x, blocks, pattern, bias, self._recipe)
        if not self._reuses(flag) or scaling == UNSCALED:
            return functional.local_weight(x, matrix, bias, self._recipe)
        functional.check_operands(x, matrix, bias, matrix.shape)
        one_rank._require_same_dtype(x, matrix)
        copies = self._cached(matrix, scaling, torch.is_grad_enabled())
        return LocalWeight(copies.rowwise, matrix, copies.columnwise)

    def _stored(self) -> Tensor:
        """The local weight as one object for all calls, by which the cache knows it."""
        return getattr(self.weight, "_local_tensor", self.weight)

    def _reuses(self, is_first_microbatch: bool | None) -> bool:
        # An in-place operation on a DTensor leaves the version of its local tensor as it was.
        version = -1 if self.weight.is_inference() else self.weight._version
        if version != self._seen_version:
            self.__dict__["_seen_version"] = version
            self._weight_cache.clear()
        return self._weight_cache.begin_call(self._stored(), is_first_microbatch)

    def _cached(self, matrix: Tensor, scaling: Scaling, columnwise: bool) -> one_rank.Weight:
        return self._cached_weight(self._stored(), matrix, scaling, columnwise)

    def _checked_recipe(self, recipe: Recipe) -> Recipe:
        pattern = self._local_pattern()
        if pattern is not None:
            require_block_fits(pattern.block, recipe)
        return recipe

    def _load_weight(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_weight(state_dict, prefix, *rest)
        key, sparsity = prefix + "weight", self._sharding.sparsity
        if sparsity is not None and isinstance(state_dict.get(key), Tensor):
            require_covered(key, state_dict[key], sparsity, self._stores_transposed)

    def _exchange_note(self) -> str:
        """What `explain` says of the path between the ranks. It is no collective."""
        kind, mesh, _, dim, whole_features, requested, sparsity = self._sharding
        start = f"{kind}-parallel on {mesh.size()} ranks"
        if dim is None:
            when = "backward" if kind == "column" else "forward"
            also = " and all-gather" * whole_features
            return f"{start}: all-reduce in {when}{also} by torch.distributed, no overlap"
        transport = chosen_transport(mesh.get_group(), device_of(mesh), requested)
        exchange = "all-gather" if kind == "column" else "reduce-scatter"
        if transport is None:
            return f"{start}: {exchange}, by the transport that its first call chooses"
        overlap = "overlapped chunk by chunk" if transport.overlaps else "no overlap"
        if kind == "column" and self.bias is None and sparsity is None:
            recipe = self._recipe
            layout = Layout(1, activation_scaling(recipe), self.weight.dtype)
            if schedule.feeds_kernel(transport, layout, weight_scaling(recipe), recipe.accumulate):
                overlap = "overlapped inside one kernel"
        return f"{start}: {exchange} by {transport.name}, {overlap}"


def device_of(mesh: DeviceMesh) -> torch.device:
    if mesh.device_type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device(mesh.device_type)
