"""`ColumnParallel` and `RowParallel`, for torch's `parallelize_module`."""

from typing import Any, Literal

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ParallelStyle

from lineal.core.formats import require_choice
from lineal.nn import selection
from lineal.nn.linear import conv1d_base, held_by, make_quantized
from lineal.nn.sparse_weight import is_packed
from lineal.nn.stored import codes_in
from lineal.parallel import patterns
from lineal.parallel.choice import TRANSPORTS, transport_for
from lineal.parallel.replicas import distributed, from_source
from lineal.parallel.sharding import Sharding


class Style(ParallelStyle):
    _kind: Literal["column", "row"]

    def __init__(self, sequence_dim: int | None, whole_features: bool, transport: str) -> None:
        require_choice("transport", transport, TRANSPORTS)
        if sequence_dim is not None and type(sequence_dim) is not int:
            raise TypeError(f"sequence_dim is {sequence_dim!r}; pass an integer or None")
        if sequence_dim == -1:
            raise ValueError("sequence_dim is -1, which holds the features; pass an earlier one")
        if sequence_dim is not None and whole_features:
            raise ValueError(
                "a layer that gathers its output or splits its input cannot be sequence-parallel; "
                "parallelize without sequence parallelism"
            )
        self._sequence_dim, self._whole_features = sequence_dim, whole_features
        self._transport = transport

    def _checked(self, name: str, layer: Any, mesh: DeviceMesh) -> Sharding:
        """How `layer` will be cut. It raises if it cannot be, and changes nothing."""
        require_line(mesh)
        is_transposed = conv1d_base(type(layer)) is not None
        if not isinstance(layer, nn.Linear) and not is_transposed:
            kind = type(layer).__name__
            raise TypeError(f"{name} is a {kind}; only linear layers can be sharded")
        obstacle, weight = selection.obstacles(layer).get(layer), held_by(layer)
        if any(isinstance(parameter, DTensor) for parameter in layer.parameters()):
            obstacle = "it is sharded already; parallelize once, and before fully_shard"
        elif weight is None:
            obstacle = obstacle or "its weight is computed from other tensors"
        elif is_packed(weight):
            obstacle = "its weight is a sparse tensor; call lineal.sparse.sparsify first"
        shape = layer.weight.shape[:: -1 if is_transposed else 1]
        options = self._sequence_dim, self._whole_features, self._transport
        sharding = Sharding(self._kind, mesh, tuple(shape), *options)
        if (pattern := vars(layer).get("_pattern")) is not None:
            obstacle = obstacle or sharding.block_obstacle(pattern.block)
        if (codes := codes_in(weight)) is not None:
            obstacle = obstacle or sharding.scale_obstacle(codes._scaling)
        if obstacle is not None:
            raise ValueError(f"{name} cannot be sharded: {obstacle}")
        return sharding

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        sharding, source = self._checked("the module", module, device_mesh), self.src_data_rank
        if self._sequence_dim is not None:
            transport_for(device_mesh.get_group(), sharding.device, self._transport)
        layer = make_quantized(module)
        whole = layer._pattern
        mask = None if whole is None else patterns.unpack_in_place(layer, source, device_mesh)
        placement = Shard(sharding.axis ^ layer._stores_transposed)
        layer.weight = distributed(layer.weight, device_mesh, placement, source)
        if layer.bias is not None:
            bias_placement = Replicate() if sharding.axis else Shard(0)
            layer.bias = distributed(layer.bias, device_mesh, bias_placement, source)
        if "input_scale" in layer._buffers and not layer.input_scale.is_meta:
            layer.input_scale = from_source(layer.input_scale, source, device_mesh)
        layer._sharding = sharding
        if whole is not None and mask is not None:
            patterns.set_pattern(layer, patterns.share_of(layer, mask, whole.block))
        return layer


class ColumnParallel(Style):
    """Give each rank some of a linear layer's output features.

    Args:
        sequence_dim: the input is sharded equally along this dimension, and is gathered during
            the matmul. With None, every rank has the whole input.
        gather_output: return all the features on every rank.
        transport: as in `all_gather_linear`.
    """

    _kind = "column"

    def __init__(
        self,
        *,
        sequence_dim: int | None = None,
        gather_output: bool = False,
        transport: str = "auto",
    ) -> None:
        super().__init__(sequence_dim, gather_output, transport)


class RowParallel(Style):
    """Give each rank some of a linear layer's input features, and sum the ranks' outputs.

    Args:
        sequence_dim: the output is scattered equally along this dimension during the matmul.
            With None, every rank gets the whole output.
        split_input: take all the features on every rank.
        transport: as in `linear_reduce_scatter`.
    """

    _kind = "row"

    def __init__(
        self, *, sequence_dim: int | None = None, split_input: bool = False, transport: str = "auto"
    ) -> None:
        super().__init__(sequence_dim, split_input, transport)


def require_line(mesh: object) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh is a {type(mesh).__name__}; pass a DeviceMesh")
    if mesh.ndim != 1:
        raise ValueError(f"mesh has {mesh.ndim} dimensions; pass one of them, such as mesh['tp']")
