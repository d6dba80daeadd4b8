"""Layers whose quantized weight is the only copy."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lineal import ops
from lineal.core.formats import E4M3, FLOAT_DTYPES, require_float_dtype
from lineal.core.operand import Operand, copy_operand, padded_length, scale_of
from lineal.core.recipe import Recipe, weight_scaling
from lineal.nn import decoding, functional, state
from lineal.nn.linear import QuantizedLayer, change_class, require_microbatch_flag
from lineal.nn.read_only import ReadOnlyWeight
from lineal.nn.shared_input import shared_by

BUFFERS = ("_weight_bytes", "_scale_bits")


class FrozenLayer(QuantizedLayer):
    """Holds the weight's bytes and scales as integer buffers, which casts leave alone and every
    backend of torch.distributed can send. Rows are padded so that each starts aligned."""

    _weight_bytes: Tensor
    _scale_bits: Tensor
    _weight_shape: torch.Size
    _weight_dtype: torch.dtype

    def _operand(self) -> Operand:
        scaling = weight_scaling(self._recipe)
        data = self._weight_bytes.view(E4M3)
        if data.shape[1] != self._weight_shape[1]:
            data = data[:, : self._weight_shape[1]]
        return Operand(data, self._scale_bits.view(scaling.scale_dtype), scaling)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The dequantized weight, computed only if something reads its values."""
        operand, dtype = self._operand(), self._weight_dtype
        if ops.is_direct(self._weight_bytes):
            like = torch.empty(self._weight_shape, dtype=dtype, device="meta")
            matrix: Tensor = ReadOnlyWeight(
                like, operand.data.device, lambda: ops.dequantize(operand, dtype)
            )
        else:
            matrix = ops.dequantize(operand, dtype)
        return matrix.T if self._stores_transposed else matrix

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise AttributeError(
                "a frozen layer's weight cannot be replaced; use load_state_dict, or assign it "
                "before lineal.freeze"
            )
        super().__setattr__(name, value)

    def _checked_recipe(self, recipe: Recipe) -> Recipe:
        if recipe.format != self._recipe.format:
            raise ValueError(
                f"a layer frozen as {self._recipe.format!r} cannot become {recipe.format!r}; "
                "convert the model from its original weights"
            )
        return recipe

    def forward(self, input: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        require_microbatch_flag(is_first_microbatch)
        # Module.__getattr__ would take a microsecond for each buffer.
        buffers: dict[str, Any] = self._buffers
        tensors = (input, buffers["_weight_bytes"], buffers["_scale_bits"], self.bias)
        key = decoding.key_of(*tensors, self._weight_shape, self._recipe)
        y = None if key is None else decoding.repeat(key, *tensors)
        if y is None:
            operand, bias = self._operand(), tensors[-1]
            functional.check_input(input, operand.data, bias, self._weight_shape)
            weight = functional.Weight(operand)
            y = functional.apply(input, weight, bias, self._recipe, shared_by(self))
            if key is not None:
                decoding.remember(key, input, operand, bias, self._recipe)
        return y

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = [getattr(self, name) for name in BUFFERS]
        dtype = fn(torch.empty(0, dtype=self._weight_dtype, device=before[0].device)).dtype
        require_float_dtype("the dtype for a frozen layer", dtype)
        super()._apply(fn, recurse)
        self._weight_dtype = dtype
        for name, old in zip(BUFFERS, before, strict=True):
            new = getattr(self, name)
            if new.dtype != old.dtype:  # Module.type casts integers too.
                setattr(self, name, old.to(new.device))
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._save_weight(destination, prefix)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _save_weight(self, destination: Any, prefix: str) -> None:
        state.put_operand(destination, prefix, self._operand())

    def _load_weight(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], missing: list[str]
    ) -> None:
        """Write in place, so that captured CUDA graphs see the new weight."""
        key, scaling = prefix + "weight", weight_scaling(self._recipe)
        if state.holds_quantized(state_dict, prefix):
            stored = state.take_operand(state_dict, prefix, metadata, self._weight_shape, scaling)
        elif key in state_dict:
            stored = ops.quantize_one(self._checked_matrix(key, state_dict.pop(key)), scaling)
        else:
            missing += [key, key + "_scale"]
            return
        if metadata.get("assign_to_params_buffers"):
            self._store(pack(stored))
        elif self._weight_bytes.is_meta and not stored.data.is_meta:
            raise state.CheckpointError(
                f"{key} would be lost in a layer on the meta device; pass assign=True, or call "
                "to_empty first"
            )
        else:
            copy_operand(self._operand(), stored)

    def _checked_matrix(self, key: str, values: Any) -> Tensor:
        shape = self._weight_shape[:: -1 if self._stores_transposed else 1]
        if not isinstance(values, Tensor) or values.dtype not in FLOAT_DTYPES:
            found = values.dtype if isinstance(values, Tensor) else type(values).__name__
            raise state.CheckpointError(f"{key} is {found}; cast it to bfloat16 or float32")
        if values.shape != shape:
            raise state.CheckpointError(
                f"{key} has shape {tuple(values.shape)} but the layer needs {tuple(shape)}"
            )
        if not self._weight_bytes.is_meta:
            values = values.to(self._weight_bytes.device)
        return values.T if self._stores_transposed else values

    def _store(self, buffers: tuple[Tensor, Tensor]) -> None:
        for name, buffer in zip(BUFFERS, buffers, strict=True):
            self.register_buffer(name, buffer, persistent=False)


def pack(weight: Operand) -> tuple[Tensor, Tensor]:
    """The two buffers of a frozen layer. They are never inference tensors: backward saves them."""
    rows, columns = weight.data.shape
    scale = scale_of(weight)
    with torch.inference_mode(False):
        data = torch.zeros(rows, padded_length(columns), dtype=torch.uint8, device=scale.device)
        data[:, :columns] = weight.data.view(torch.uint8)
        bits = scale.view(torch.uint8 if weight.scaling.power_of_two else torch.int32)
        return data, bits.clone(memory_format=torch.contiguous_format)


def make_frozen(layer: QuantizedLayer, buffers: tuple[Tensor, Tensor]) -> None:
    matrix = layer._matrix()
    layer.__dict__.update(_weight_shape=matrix.shape, _weight_dtype=matrix.dtype)
    layer._weight_cache.clear()
    del layer._parameters["weight"]
    change_class(layer, FrozenLayer)
    FrozenLayer._store(layer, buffers)  # type: ignore[arg-type]
