"""`ColumnParallel` and `RowParallel`, for torch's `parallelize_module`."""

from typing import Literal

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ParallelStyle

from lineal.core.formats import require_choice
from lineal.nn import selection
from lineal.nn.linear import conv1d_base, held_by, make_quantized
from lineal.nn.sparse_weight import is_packed
from lineal.parallel import sparsity
from lineal.parallel.choice import TRANSPORTS, transport_for
from lineal.parallel.replicas import distributed
from lineal.parallel.sharding import Sharding, device_of
from lineal.parallel.sharing import COLUMN_MARK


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

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        require_line(device_mesh)
        is_column, device = self._kind == "column", device_of(device_mesh)
        require_shardable("the module", module, is_column, device_mesh.size())
        if self._sequence_dim is not None:
            transport_for(device_mesh.get_group(), device, self._transport)
        layer, pattern = make_quantized(module), None
        if layer._pattern is not None:
            axis = 0 if is_column else 1
            pattern = sparsity.cut(module, axis, device_mesh, device, self.src_data_rank)
            sparsity.unpack_in_place(module)
        rows, columns = layer.weight.shape[:: -1 if layer._stores_transposed else 1]
        placement = Shard(0 if is_column != layer._stores_transposed else 1)
        layer.weight = distributed(layer.weight, device_mesh, placement, self.src_data_rank)
        if layer.bias is not None:
            bias_placement = Shard(0) if is_column else Replicate()
            layer.bias = distributed(layer.bias, device_mesh, bias_placement, self.src_data_rank)
        layer.__dict__[COLUMN_MARK] = is_column
        layer._sharding = Sharding(
            kind=self._kind,
            mesh=device_mesh,
            shape=(rows, columns),
            sequence_dim=self._sequence_dim,
            whole_features=self._whole_features,
            transport=self._transport,
            pattern=pattern,
        )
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


def require_shardable(name: str, module: nn.Module, is_column: bool, ranks: int) -> None:
    if not isinstance(module, nn.Linear) and not conv1d_base(type(module)):
        raise TypeError(f"{name} is a {type(module).__name__}; only linear layers can be sharded")
    obstacle = selection.obstacles(module).get(module)
    if any(isinstance(parameter, DTensor) for parameter in module.parameters()):
        obstacle = "it is sharded already; parallelize once, and before fully_shard"
    elif vars(module).get("_pattern") is not None:
        obstacle = sparsity.cut_obstacle(module, 0 if is_column else 1, ranks)
    elif is_packed(module.weight):
        obstacle = "its weight is a sparse tensor; call lineal.sparse.sparsify on the model first"
    elif held_by(module) is None:
        obstacle = "its weight is computed from other tensors"
    if obstacle is not None:
        raise ValueError(f"{name} cannot be sharded: {obstacle}")
