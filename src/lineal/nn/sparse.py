"""Layers that hold only the kept blocks of their weight, trainable or frozen."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lineal import ops, sparse_ops
from lineal.core.formats import E4M3, FLOAT_DTYPES, UNSCALED, Scaling
from lineal.core.operand import Operand, copy_operand, scale_of
from lineal.core.pattern import Pattern, SparseOperand, empty_sparse_operand
from lineal.core.recipe import Recipe, as_recipe, weight_scaling
from lineal.core.sparse_reference import to_blocks, to_matrix
from lineal.nn import functional, sparse_state, stale, state
from lineal.nn.blocks import covers, mask_of, pattern_on, require_block_fits
from lineal.nn.frozen import BUFFERS, FrozenLayer
from lineal.nn.linear import (
    QuantizedLayer,
    change_class,
    conv1d_base,
    make_quantized,
    require_microbatch_flag,
)
from lineal.nn.read_only import ReadOnlyWeight
from lineal.nn.sparse_state import BLOCKS, HEADER, KEYS, MASK, SCALE
from lineal.nn.sparse_weight import PackedWeight, is_packed, unpack, wrap


class SparseLayer(QuantizedLayer):
    """Holds the kept blocks of the [N, K] weight as the ordinary Parameter `weight_blocks`.

    The pattern's index is a buffer, so that data-parallel replicas take that of their first rank.
    """

    weight_blocks: nn.Parameter
    _pattern_index: Tensor
    _index_while_meta: Tensor
    _geometry: tuple[tuple[int, int], tuple[int, int]]

    def _pattern(self) -> Pattern:
        return Pattern(self._pattern_index, *self._geometry)

    def _known_pattern(self) -> Pattern:
        """The pattern with its values, even where the layer is on the meta device."""
        pattern = self._pattern()
        return pattern._replace(index=self._index_while_meta) if pattern.index.is_meta else pattern

    def _set_pattern(self, pattern: Pattern, device: torch.device) -> None:
        self.__dict__["_geometry"] = pattern.shape, pattern.block
        if device.type == "meta":
            self.__dict__["_index_while_meta"] = pattern.index.cpu()
        self.register_buffer("_pattern_index", pattern.index.to(device), persistent=False)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A packed tensor on the memory of `weight_blocks`, to which its gradient goes."""
        blocks, pattern = self.weight_blocks, self._pattern()
        matrix = wrap(blocks, pattern) if ops.is_direct(blocks) else to_matrix(blocks, pattern)
        return matrix.T if self._stores_transposed else matrix

    @property
    def weight_mask(self) -> Tensor:
        """True for each kept block. It is a copy."""
        return mask_of(self._known_pattern())

    @property
    def weight_header(self) -> Tensor:
        device = self._known_pattern().index.device
        return torch.tensor([state.FORMAT_VERSION, *self._geometry[0]], device=device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise AttributeError(
                "a sparse layer's weight cannot be replaced; use load_state_dict, or assign it "
                "before lineal.sparse.sparsify"
            )
        super().__setattr__(name, value)

    def _checked_recipe(self, recipe: Recipe) -> Recipe:
        require_block_fits(self._geometry[1], recipe)
        return super()._checked_recipe(recipe)

    def forward(self, input: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        require_microbatch_flag(is_first_microbatch)
        blocks, pattern, cached = self.weight_blocks, self._pattern(), None
        if self._weight_cache.begin_call(blocks, is_first_microbatch):
            cached = functools.partial(self._cached_blocks, blocks, pattern)
        return functional.sparse_linear(input, blocks, pattern, self.bias, self._recipe, cached)

    def _cached_blocks(
        self, blocks: Tensor, pattern: Pattern, scaling: Scaling, columnwise: bool
    ) -> functional.Weight:
        copies = self._weight_cache.copies(blocks, scaling, columnwise, pattern=pattern)
        return functional.Weight(*copies, blocks, pattern)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {describe(self._pattern())}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Kernels trust the index, so it outlives `to_empty` and `type`."""
        pattern, before = self._known_pattern(), self._pattern_index
        super()._apply(fn, recurse)
        if self._pattern_index is not before:
            self._set_pattern(pattern, self._pattern_index.device)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the mask, so that the layout of the index is no stored format."""
        stored, mask = dict(super().__getstate__()), self.weight_mask
        stored.pop("_index_while_meta", None)
        # The empty tensor keeps the device, which `map_location` may change.
        stored["_buffers"] = {**self._buffers, "_pattern_index": self._pattern_index.new_empty(0)}
        return {**stored, "_mask": (tuple(mask.shape), bytes(mask.flatten().tolist()))}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        super().__setstate__(stored)
        grid, flags = self.__dict__.pop("_mask")
        mask = torch.tensor(list(flags), dtype=torch.bool, device="cpu").view(grid)
        with torch.inference_mode(False):
            pattern = pattern_on(mask.device, mask, *self._geometry)
            self._set_pattern(pattern, self._pattern_index.device)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + HEADER] = self.weight_header
        destination[prefix + MASK] = self.weight_mask
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_weight(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], missing: list[str]
    ) -> None:
        """Take on the stored pattern, and leave torch the blocks to copy."""
        stored = self._take_stored(state_dict, prefix)
        if stored is None:
            missing += [prefix + HEADER, prefix + MASK]
            return
        blocks = self.weight_blocks
        values = (
            stored.data if stored.scale is None else sparse_ops.dequantize(stored, blocks.dtype)
        )
        assigns = metadata.get("assign_to_params_buffers")
        if values.shape != blocks.shape:
            if type(blocks) is not nn.Parameter:
                raise state.CheckpointError(
                    f"{prefix + BLOCKS} has shape {tuple(values.shape)} but the sharded layer has "
                    f"{tuple(blocks.shape)}; load the checkpoint before sharding"
                )
            refill(blocks, blocks.new_zeros(values.shape))
        self._load_pattern(stored.pattern, (values if assigns else blocks).device)
        state_dict[prefix + BLOCKS] = values

    def _load_pattern(self, pattern: Pattern, device: torch.device) -> None:
        """In place where that can be, so that captured CUDA graphs see it."""
        ours = self._pattern()
        fits = (ours.kept, ours.block, ours.index.device) == (pattern.kept, pattern.block, device)
        if fits and not ours.index.is_meta:
            ours.index.copy_(pattern.index)
        else:
            self._set_pattern(pattern, device)

    def _take_stored(self, state_dict: dict[str, Any], prefix: str) -> SparseOperand | None:
        """Remove this layer's weight from `state_dict`, in whichever form it has there."""
        if sparse_state.holds_sparse(state_dict, prefix):
            tensors = {prefix + key: state_dict.pop(prefix + key, None) for key in KEYS}
            return _read(tensors, prefix, self._geometry[0], self._recipe)
        key = prefix + "weight"
        if key not in state_dict:
            return None
        values, pattern = state_dict.pop(key), self._known_pattern()
        shape = pattern.shape[:: -1 if self._stores_transposed else 1]
        if getattr(values, "dtype", None) not in FLOAT_DTYPES or values.shape != shape:
            raise state.CheckpointError(
                f"{key} is {state._describe(values)}, but the layer needs unquantized floats of "
                f"shape {shape}"
            )
        if is_packed(values):
            values = to_matrix(*unpack(values, key))
        matrix = values.detach().T if self._stores_transposed else values.detach()
        pattern = pattern._replace(index=pattern.index.to(matrix.device))
        if not covers(pattern, matrix):
            raise state.CheckpointError(
                f"{key} is not zero in the blocks that this sparse layer lacks; load it before "
                "lineal.sparse.sparsify"
            )
        return SparseOperand(to_blocks(matrix, pattern), None, UNSCALED, pattern)


class FrozenSparseLayer(SparseLayer, FrozenLayer):
    """A sparse layer whose quantized blocks are the only copy, in a frozen layer's buffers."""

    def _operand(self) -> Operand:
        """The kept blocks and their scales, which mean nothing without the pattern."""
        scaling = weight_scaling(self._recipe)
        scale = self._scale_bits.view(scaling.scale_dtype)
        return Operand(self._weight_bytes.view(E4M3), scale, scaling)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The dense, dequantized weight, computed only if something reads its values."""
        operand, dtype = SparseOperand(*self._operand(), self._pattern()), self._weight_dtype

        def values() -> Tensor:
            return to_matrix(sparse_ops.dequantize(operand, dtype), operand.pattern).contiguous()

        if ops.is_direct(self._weight_bytes):
            like = torch.empty(self._weight_shape, dtype=dtype, device="meta")
            matrix: Tensor = ReadOnlyWeight(like, operand.data.device, values)
        else:
            matrix = values()
        return matrix.T if self._stores_transposed else matrix

    def forward(self, input: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        require_microbatch_flag(is_first_microbatch)
        weight, bias = functional.Weight(self._operand(), pattern=self._pattern()), self.bias
        functional.check_input(input, weight.rowwise.data, bias, self._weight_shape)
        return functional.apply(input, weight, bias, self._recipe)

    def _save_weight(self, destination: Any, prefix: str) -> None:
        operand = self._operand()
        destination[prefix + BLOCKS], destination[prefix + SCALE] = operand.data, operand.scale

    def _load_weight(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], missing: list[str]
    ) -> None:
        stored = self._take_stored(state_dict, prefix)
        if stored is None:
            missing += [prefix + key for key in KEYS]
            return
        assigns, ours = metadata.get("assign_to_params_buffers"), self._weight_bytes
        if ours.is_meta and not assigns:
            raise state.CheckpointError(
                f"{prefix + BLOCKS} would be lost in a layer on the meta device; pass "
                "assign=True, or call to_empty first"
            )
        if stored.scale is None:
            stored = sparse_ops.quantize(stored.data, stored.pattern, weight_scaling(self._recipe))
        device = (stored.data if assigns else ours).device
        if assigns or stored.data.shape != ours.shape:
            self._store(frozen_buffers(stored, device))
        else:
            copy_operand(self._operand(), Operand(*stored[:3]))
        self._load_pattern(stored.pattern, device)


def describe(pattern: Pattern) -> str:
    down, across = pattern.grid
    return f"{pattern.kept} of {down * across} blocks of {pattern.block[0]}x{pattern.block[1]}"


def layer_pattern(layer: nn.Module) -> Pattern | None:
    """The pattern of a sparse layer, or of a linear layer whose weight is a `PackedWeight`."""
    if isinstance(layer, SparseLayer):
        return layer._pattern()
    weight = layer._parameters.get("weight")
    return weight._pattern() if isinstance(weight, PackedWeight) else None


def refill(parameter: nn.Parameter, values: Tensor) -> nn.Parameter:
    """Give a Parameter values of another shape, so that optimizers go on holding it."""
    stale.note_reshaping(parameter)
    parameter.grad = None
    # Autograd remembers the old shape while an old graph lives, unless the dtype changes.
    parameter.data = values.new_empty(0, dtype=torch.float64)
    parameter.data = values
    return parameter


def make_sparse(layer: nn.Module, blocks: nn.Parameter, pattern: Pattern) -> None:
    """Make any linear layer a trainable sparse one, in place. It keeps its recipe and hooks."""
    _change(layer, SparseLayer, pattern, blocks.device)
    # The blocks come first, as the weight did: optimizer checkpoints go by position.
    layer._parameters = {BLOCKS: blocks, **layer._parameters}


def adopt_packed(layers: list[nn.Module]) -> None:
    """Make sparse layers of those whose weight is a packed or BSR tensor. Ties are kept."""
    weights = {layer: layer._parameters.get("weight") for layer in layers}
    adopted: dict[int, tuple[nn.Parameter, Pattern]] = {}
    for layer, weight in weights.items():
        if weight is not None and is_packed(weight):
            if id(weight) not in adopted:
                blocks, pattern = unpack(weight, "weight")
                parameter = nn.Parameter(blocks.detach().contiguous(), weight.requires_grad)
                adopted[id(weight)] = parameter, pattern._replace(index=pattern.index.clone())
                stale.note_replaced(weight)
            make_sparse(layer, *adopted[id(weight)])


def frozen_buffers(weight: SparseOperand, device: torch.device) -> tuple[Tensor, Tensor]:
    """The two buffers of a frozen layer. They are never inference tensors: backward saves them."""
    bits = torch.uint8 if weight.scaling.power_of_two else torch.int32
    with torch.inference_mode(False):
        data, scale = (
            part.to(device, copy=True, memory_format=torch.contiguous_format)
            for part in (weight.data.view(torch.uint8), scale_of(Operand(*weight[:3])).view(bits))
        )
    return data, scale


def make_frozen_sparse(
    layer: nn.Module, buffers: tuple[Tensor, Tensor], pattern: Pattern, dtype: torch.dtype
) -> None:
    """Make a converted layer a frozen sparse one, in place. `dtype` is that of its `.weight`."""
    _change(layer, FrozenSparseLayer, pattern, buffers[0].device)
    layer.__dict__.update(_weight_shape=torch.Size(pattern.shape), _weight_dtype=dtype)
    FrozenLayer._store(layer, buffers)  # type: ignore[arg-type]


def restore(
    layer: nn.Module,
    tensors: Mapping[str, Any],
    prefix: str,
    recipe: Recipe | str,
    device: torch.device,
) -> None:
    """Make any linear layer the sparse one that `tensors` hold under `prefix`, but for its bias.

    It is frozen if they are quantized. They are checked first, and the layer may be on meta.
    """
    recipe, (shape, dtype) = as_recipe(recipe), _shape_and_dtype(layer)
    stored = _read(tensors, prefix, shape, recipe)
    make_quantized(layer, recipe)
    if stored.scale is None:
        make_sparse(layer, nn.Parameter(stored.data.to(device, dtype, copy=True)), stored.pattern)
    else:
        make_frozen_sparse(layer, frozen_buffers(stored, device), stored.pattern, dtype)


def follow_checkpoint(
    layer: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
) -> None:
    """A hook by which a dense layer turns sparse when it is loaded with a sparse weight.

    Pickles name it, so it keeps its name and module.
    """
    if isinstance(layer, SparseLayer) or not sparse_state.holds_sparse(state_dict, prefix):
        return
    _, missing, _, errors = rest
    converted = isinstance(layer, QuantizedLayer)
    recipe = layer.recipe if isinstance(layer, QuantizedLayer) else as_recipe("none")
    shape, dtype = _shape_and_dtype(layer)
    try:
        stored = _read(state_dict, prefix, shape, recipe)
    except state.CheckpointError as error:
        errors.append(str(error))
        return
    if isinstance(layer, FrozenLayer):
        empty = empty_sparse_operand(stored.pattern, weight_scaling(recipe))
        buffers = frozen_buffers(empty, layer._weight_bytes.device)
        make_frozen_sparse(layer, buffers, stored.pattern, dtype)
    else:
        weight = layer.get_parameter("weight")
        make_sparse(layer, refill(weight, weight.new_zeros(stored.data.shape)), stored.pattern)
    if not converted:  # A converted layer's own, last hook is still to come.
        SparseLayer._load_weight(layer, state_dict, prefix, metadata, missing)  # type: ignore[arg-type]


def _shape_and_dtype(layer: Any) -> tuple[tuple[int, ...], torch.dtype]:
    weight = layer.weight
    return tuple(weight.shape)[:: -1 if conv1d_base(type(layer)) else 1], weight.dtype


def _read(
    tensors: Mapping[str, Any], prefix: str, shape: tuple[int, ...], recipe: Recipe
) -> SparseOperand:
    stored = sparse_state.read_operand(tensors, prefix, shape, weight_scaling(recipe))
    try:
        require_block_fits(stored.pattern.block, recipe)
    except ValueError as error:
        raise state.CheckpointError(f"{prefix + BLOCKS}: {error}") from error
    return stored


def _change(layer: Any, mixin: type, pattern: Pattern, device: torch.device) -> None:
    if not isinstance(layer, QuantizedLayer):
        make_quantized(layer, as_recipe("none"))
    layer._weight_cache.clear()
    for name in ("weight", BLOCKS):
        layer._parameters.pop(name, None)
    for name in BUFFERS:
        layer._buffers.pop(name, None)
    change_class(layer, mixin)
    layer._set_pattern(pattern, device)
