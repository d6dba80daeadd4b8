"""A model's tensors and settings as compressed-tensors has them."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from lineal.checkpoint import compressed
from lineal.checkpoint.scheme import scheme_of
from lineal.checkpoint.stored import scale_to_store
from lineal.core.operand import scale_of
from lineal.nn import selection
from lineal.nn.freezing import quantized
from lineal.nn.linear import QuantizedLayer, held_by, is_frozen
from lineal.nn.sparsity import BLOCKS, SCALE
from lineal.nn.stored import StoredWeight


def stored_state(model: nn.Module, layers: dict[str, QuantizedLayer]) -> dict[str, Tensor]:
    """The `state_dict`, with `layers` quantized whether they are frozen or not."""
    state, seen = dict(model.state_dict()), set()
    for name, layer in layers.items():
        for part, tensor in _quantized_parts(layer).items():
            is_alias = tensor.data_ptr() in seen  # safetensors holds none.
            seen.add(tensor.data_ptr())
            state[f"{name}.{part}"] = tensor.clone() if is_alias else tensor
        if scheme_of(layer).inputs is None:
            state.pop(f"{name}.input_scale", None)
    return state


def _quantized_parts(layer: QuantizedLayer) -> dict[str, Tensor]:
    weight: Any = held_by(layer)
    if layer.recipe.format == "none":
        return {}
    operand = weight.operand if isinstance(weight, StoredWeight) else quantized(layer, weight)
    # A GPU that holds the originals may have no room for a second model.
    data, scale = operand.data.cpu().contiguous(), scale_of(operand).cpu().contiguous()
    if layer._pattern is not None:
        return {BLOCKS: data, SCALE: scale}
    return {"weight": data, SCALE: scale_to_store(scale, operand.scaling)}


def settings_for(
    model: nn.Module, layers: dict[str, QuantizedLayer], aliases: Iterable[tuple[str, str]] = ()
) -> dict[str, Any]:
    """`aliases` pairs stored names of matrices with the model's: servers go by the former."""
    schemes = {name: scheme_of(layer) for name, layer in layers.items()}
    others = {name for names in selection.linears(model).values() for name in names} - set(layers)
    for stored, own in aliases:
        if own in layers:
            schemes[stored] = schemes[own]
        else:
            others.add(stored)
    return compressed.write(schemes, others, private_reason(layers) is not None)


def private_reason(layers: dict[str, QuantizedLayer]) -> str | None:
    """Why nothing but lineal can open a folder with these layers."""
    for name, layer in layers.items():
        if layer._pattern is not None:
            return f"compressed-tensors has no form for block-sparse layers, such as {name}"
        if layer._stores_transposed:
            return f"compressed-tensors has no form for Conv1D layers, such as {name}"
    return None


def named_layers(model: nn.Module, *, only_frozen: bool = False) -> dict[str, QuantizedLayer]:
    """The quantized layers, and the sparse ones that are not quantized."""
    return {
        name: layer
        for name, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, QuantizedLayer)
        and (
            layer._pattern is not None
            if layer.recipe.format == "none"
            else is_frozen(layer) or not only_frozen
        )
    }


class SavingQuantizer(HfQuantizer):
    """Makes a frozen model's own `save_pretrained`, which `Trainer` calls, write a folder that
    says what it holds. Without it, readers would take the FP8 bytes for the weights."""

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> Any:
        layers = named_layers(model, only_frozen=True)
        model.config.quantization_config = settings_for(model, layers)
        return stored_state(model, layers), {}

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_qat_trainable(self) -> bool:
        """Without adapters, what is not frozen still trains."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def keep_savable(model: PreTrainedModel) -> None:
    if getattr(model, "hf_quantizer", None) is None:
        settings: Any = compressed.METHOD
        model.__dict__["hf_quantizer"] = SavingQuantizer(QuantizationConfigMixin(settings))
