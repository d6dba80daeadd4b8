"""`from_pretrained(..., quantization_config=LinealConfig(...))`, which freezes as it loads."""

import copy
import sys
from dataclasses import asdict
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.integrations.accelerate import get_device
from transformers.modeling_utils import load_state_dict
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from lineal.checkpoint import architecture, extras
from lineal.checkpoint.contents import named_layers, weight_keys
from lineal.checkpoint.export import SavingQuantizer
from lineal.checkpoint.matching import Target, holds_values, some_of
from lineal.core.formats import require_float_dtype
from lineal.core.recipe import Recipe, as_recipe, weight_scaling
from lineal.model.conversion import convert
from lineal.nn import freezing
from lineal.nn.selection import NOTE, Globs, as_list
from lineal.nn.state import as_codes

__all__ = ["LinealConfig"]

_METHOD = "lineal"


@register_quantization_config(_METHOD)
class LinealConfig(QuantizationConfigMixin):
    """Gives what `lineal.freeze(lineal.convert(model, recipe, skip=..., include=...))` would,
    with one unquantized weight or stack of experts in memory at a time.

    A tensor that the checkpoint lacks is an error, unless `initialize` has a glob for its module
    or one above it, such as a new head.
    """

    def __init__(
        self,
        recipe: Recipe | str = "fp8",
        *,
        skip: Globs = (),
        include: Globs = (),
        initialize: Globs = (),
    ) -> None:
        self.quant_method: Any = _METHOD
        self.recipe = asdict(as_recipe(recipe))
        if self.recipe["format"] == "none":
            raise ValueError('the recipe "none" quantizes nothing; leave quantization_config away')
        self.skip, self.include = as_list(skip), as_list(include)
        self.initialize = as_list(initialize)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """The inverse of `to_dict`, which names the method and spells out the recipe."""
        settings = {key: value for key, value in config_dict.items() if key != "quant_method"}
        if isinstance(settings.get("recipe"), dict):
            settings["recipe"] = Recipe(**settings["recipe"])
        return super().from_dict(settings, *args, **kwargs)


@register_quantizer(_METHOD)
class LinealQuantizer(SavingQuantizer):
    quantization_config: LinealConfig
    _unchecked: tuple[PreTrainedModel, dict[str, Tensor]] | None = None

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        if self.pre_quantized:
            raise ValueError(
                'config.json names the method "lineal", which no checkpoint is stored in; '
                "write the model with lineal.save, and open it with lineal.load"
            )
        self._device_map = kwargs.get("device_map")
        self._weights_only = kwargs.get("weights_only", True)

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        require_float_dtype("dtype", dtype)
        return dtype

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("LinealConfig cannot shard; load without, then use lineal.parallelize")
        config = self.quantization_config
        convert(model, Recipe(**config.recipe), skip=config.skip, include=config.include)
        tied = architecture.tied_keys(model)
        layers = weight_keys(named_layers(model))
        for key, layer in layers.items():
            reason = "its weight is tied" if key in tied else "the checkpoint has no weight for it"
            layer.__dict__[NOTE] = f"not frozen: {reason}"
        self._layers = {key: layer for key, layer in layers.items() if key not in tied}
        self._shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        self._faults: list[str] = []
        self._taken: set[str] = set()
        self._wider: set[str] = set()
        # transformers casts what it reads before a quantizer sees it, and drops what has no place.
        stored = dict(sys._getframe(2).f_locals.get("state_dict") or {})
        for file in kwargs.get("checkpoint_files") or ():
            with architecture.loading("weights", file):
                stored |= load_state_dict(file, "meta", self._weights_only)
        self._unchecked = model, stored

    def update_weight_conversions(self, weight_conversions: Any, *args: Any, **kwargs: Any) -> Any:
        """Only here does a quantizer learn where the stored tensors go."""
        if self._unchecked is not None:
            (model, stored), self._unchecked = self._unchecked, None
            own, targets = model.state_dict(), _plain_targets(model, stored, weight_conversions)
            for key, (place, rearranged, _) in targets.items():
                is_wider = holds_values(own[place]) and own[place].dtype != model.dtype
                if is_wider and not rearranged and place not in self._layers:
                    self._wider.add(place)
                    self.take(place, stored[key])
        return weight_conversions

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        if param_name not in self._layers:
            return param.element_size()
        return 1 / weight_scaling(self._layers[param_name].recipe).elements_in(1)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        """Tensors pass through `take`, since transformers checks no shape beside a quantizer. But
        it would cast one that the model keeps in a dtype of its own, such as a router's bias."""
        return param_name not in self._wider

    def get_quantize_ops(self) -> ConversionOps:
        return _Take(self)

    def take(self, key: str, tensor: Tensor) -> Tensor:
        """What transformers puts in the model in the place of a stored tensor."""
        self._taken.add(key)
        shape = self._shapes.get(key, tensor.shape)
        if tensor.shape != shape:
            self._faults.append(f"{key} has shape {tuple(tensor.shape)}, not {tuple(shape)}")
            return tensor
        if key not in self._layers:
            return tensor
        layer = self._layers[key]
        if get_device(self._device_map or {"": "cpu"}, key) == "disk":
            # accelerate reads the checkpoint's own file for each call, which then quantizes it.
            layer.__dict__[NOTE] = "not frozen: its weight stays on the disk"
            layer.get_parameter(key.rpartition(".")[2]).requires_grad_(False)
            return tensor
        layer.__dict__.pop(NOTE, None)
        with torch.inference_mode(False):
            return nn.Parameter(as_codes(layer, tensor).copied(), requires_grad=False)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> Any:
        if self._faults:
            raise ValueError(f"{model.name_or_path} does not fit its config: {self._faults[0]}")
        globs = self.quantization_config.initialize
        missing = [
            key
            for key in architecture.unfilled(model, self._taken)
            if not any(fnmatchcase(f"{key}.", f"{glob}.*") for glob in globs)
        ]
        if missing:
            raise ValueError(
                f"{model.name_or_path} lacks {some_of(missing)}, which would be random; pass a "
                "whole checkpoint, or name a new module in LinealConfig(initialize=...)"
            )
        freezing.take_sharded_states(model)
        # The model keeps this object, which must not keep its layers alive.
        self._layers = {}
        return model


def _plain_targets(model: Any, stored: dict[str, Tensor], rules: Any) -> dict[str, Target]:
    name, own = str(model.name_or_path), model.state_dict()
    targets = architecture.targets(model, stored, copy.deepcopy(rules))
    for key, target in targets.items():
        if holds_values(own[target.key]) and not holds_values(stored[key]):
            raise ValueError(
                f"{name} is already quantized, as {key} is {stored[key].dtype}; open it with "
                "lineal.load, or pass the model that it was made from"
            )
    extras.require_spare(model, name, stored.keys() - targets.keys(), targets)
    return targets


class _Take(ConversionOps):
    def __init__(self, quantizer: LinealQuantizer) -> None:
        self._quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {
            key: self._quantizer.take(key, value[0] if isinstance(value, list) else value)
            for key, value in input_dict.items()
        }
