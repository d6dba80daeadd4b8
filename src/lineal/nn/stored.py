"""`StoredWeight`: codes and their scales, which the rest of PyTorch sees as a Parameter."""

from typing import Any

import torch
from torch import Tensor, nn

from lineal.core.blocks import mask_of, pattern_on
from lineal.core.formats import Scaling
from lineal.core.operand import Operand
from lineal.core.pattern import Pattern
from lineal.core.versions import PICKLE_VERSION, require_known_version
from lineal.nn.callers import STAGER, is_called_by, merging_layer
from lineal.nn.code_operators import on_codes
from lineal.nn.codes import ROUNDED_AWAY, as_bytes, own_pattern, owned
from lineal.nn.computed import as_leaf
from lineal.nn.gathering import Shardable


class StoredWeight(Shardable):
    """It is dequantized when it is read, and quantizes in `copy_`. Moving it, cutting it and
    saving it keep its codes."""

    _shortcut = staticmethod(on_codes)

    @staticmethod
    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """Libraries make a Parameter by calling the class of the one that they replace."""
        return nn.Parameter(data, requires_grad)

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        """Plain values may only move or cast the weight, as `p.data = p.data.float()` does."""
        if not isinstance(other, StoredWeight):
            if merging_layer() is not None:
                return self._write(other)
            if not torch.equal(self.dequantize().to(other), other):
                if is_called_by("diffusers.hooks"):
                    raise RuntimeError(
                        "diffusers cannot offload a frozen weight to disk; leave out "
                        "offload_to_disk_path, or use accelerate.disk_offload"
                    )
                raise RuntimeError(ROUNDED_AWAY.format("assigning to .data"))
            other = self.copied(other.device, other.dtype)
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.__dict__.update({k: v for k, v in other.__dict__.items() if k != "_is_param"})

    def data_ptr(self) -> int:
        """safetensors gets the values. Others use this to find ties, and get an address that
        tells weights apart but that no kernel can read."""
        if is_called_by("safetensors"):
            return self._snapshot().copy_(self.dequantize()).data_ptr()
        if is_called_by(STAGER):
            return 0
        return self._data.data_ptr() and self._data.data_ptr() | 1 << 62

    def new_empty(self, *args: Any, **kwargs: Any) -> Tensor:
        """`async_save` takes this for its copy of a tensor at address 0, and sets its fields."""
        if is_called_by(STAGER):
            return self.copied("cpu")
        return super().new_empty(*args, **kwargs)

    def untyped_storage(self) -> Any:
        if is_called_by("safetensors"):
            return self._snapshot().untyped_storage()
        return super().untyped_storage()

    def _snapshot(self) -> Tensor:
        if "_room" not in self.__dict__:
            self._room = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        return self._room

    def share_memory_(self) -> Any:
        self._data.share_memory_()
        self._scale.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self._data.is_shared()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return as_leaf(self.copied(), self.requires_grad, isinstance(self, nn.Parameter))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        data, _, scaling, pattern = self.operand
        blocks = pattern and (pickled_mask(pattern), pattern.shape, pattern.block)
        form = tuple(scaling), blocks, tuple(self.shape), self.dtype, self._transposed
        flags = self.requires_grad, isinstance(self, nn.Parameter)
        return _rebuild, (PICKLE_VERSION, as_bytes(data), as_bytes(self._scale), *form, *flags)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = ["_data", "_scale", "_index"][: 2 + (self._index is not None)]
        return names, (self._scaling, self._geometry, self.dtype, self._transposed)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], form: Any, shape: Any, _: Any) -> Tensor:
        scaling, geometry, dtype, transposed = form
        pattern = None if geometry is None else Pattern(inner["_index"], *geometry)
        operand = Operand(inner["_data"], inner["_scale"], scaling, pattern)
        return StoredWeight.wrap(operand, shape, dtype, transposed)


def stored(
    operand: Operand,
    dtype: torch.dtype,
    transposed: bool = False,
    experts: int | None = None,
    columns: int | None = None,
) -> StoredWeight:
    """`operand` as a tensor on the same memory; with `experts`, as a stack of so many matrices.
    `columns` are those of a dense matrix, whose codes may be padded."""
    *stack, rows, width = operand.data.shape
    columns = width if columns is None or operand.pattern is not None else columns
    if experts is not None:
        stack, rows = [experts], rows // max(experts, 1)
    shape = (*stack, columns, rows) if transposed else (*stack, rows, columns)
    return StoredWeight.wrap(operand, shape, dtype, transposed)


def frozen(operand: Operand, dtype: torch.dtype, transposed: bool = False) -> nn.Parameter:
    """The Parameter of a frozen layer, with memory of its own."""
    with torch.inference_mode(False):
        return nn.Parameter(stored(owned(operand), dtype, transposed), requires_grad=False)


def codes_in(tensor: Tensor | None) -> StoredWeight | None:
    """The stored weight that a tensor is, or that it holds as its shard or its kept blocks."""
    for inner in ("_local_tensor", "_blocks"):
        tensor = getattr(tensor, inner, tensor)
    return tensor if isinstance(tensor, StoredWeight) else None


def pickled_mask(pattern: Pattern) -> tuple[tuple[int, ...], bytes]:
    """So the layout of the index is no stored format, and no `map_location` loses the pattern."""
    return pattern.grid, bytes(mask_of(pattern).flatten().tolist())


def unpickled_pattern(pickled: Any, shape: tuple[int, int], block: tuple[int, int]) -> Pattern:
    mask = torch.tensor(list(pickled[1]), dtype=torch.bool, device="cpu").view(pickled[0])
    return pattern_on(mask.device, mask, shape, block)


def _rebuild(
    version: int,
    data: Tensor,
    scale: Tensor,
    fields: tuple[Any, ...],
    blocks: Any,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    transposed: bool,
    *flags: bool,
) -> Tensor:
    """Pickles name this function, so it keeps its name, module and arguments."""
    require_known_version(version, "this pickled weight", PICKLE_VERSION)
    scaling = Scaling(*fields)
    pattern = blocks and own_pattern(data.device, unpickled_pattern(*blocks))
    operand = Operand(data.view(scaling.dtype), scale.view(scaling.scale_dtype), scaling, pattern)
    operand = owned(operand) if data.is_inference() else operand
    return as_leaf(StoredWeight.wrap(operand, shape, dtype, transposed), *flags)


torch.serialization.add_safe_globals([_rebuild])
