"""The transformers class of a folder, and which of its tensors each stored key fills."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from lineal.checkpoint.errors import loading
from lineal.checkpoint.source import Source, Weights, read_json
from lineal.core.versions import CheckpointError
from lineal.nn.linear import conv1d_base
from lineal.nn.sparsity import HEADER


class Target(NamedTuple):
    key: str
    """In the model's own `state_dict`."""
    rearranged: bool
    """transformers splits, stacks or permutes the tensor on its way there."""


def quantization_settings(source: Source) -> Any:
    """Models of several parts may keep theirs in the text model's settings."""
    settings = read_json(source.config_file)
    text = settings.get("text_config")
    nested = text.get("quantization_config") if isinstance(text, dict) else None
    return settings.get("quantization_config") or nested


def skeleton(source: Source, trust_remote_code: bool) -> PreTrainedModel:
    """The unquantized model on the meta device, where it takes no memory."""
    settings, folder = read_json(source.config_file), str(source.folder)
    names = settings.get("architectures")
    if not isinstance(names, list) or not names or not isinstance(names[0], str):
        raise CheckpointError(f'{source.config_file} has no "architectures"; add the class there')
    own_code = _own_code(settings, names[0])
    is_known = settings.get("model_type") in transformers.CONFIG_MAPPING
    if "auto_map" in settings and not is_known and not trust_remote_code:
        raise CheckpointError(
            f"{source.name} needs the code that comes with it; read that, then pass "
            "trust_remote_code=True (--trust-remote-code)"
        )
    with loading("configuration", str(source.config_file)):
        config = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=trust_remote_code
        )
        if trust_remote_code and own_code:
            model_class: Any = get_class_from_dynamic_module(own_code, folder)
            model_class.register_for_auto_class(_auto_class(settings, own_code))
        else:
            model_class = getattr(transformers, names[0], None)
        if not (isinstance(model_class, type) and issubclass(model_class, PreTrainedModel)):
            raise ValueError(f'transformers has no model {names[0]!r}; correct "architectures"')
        for part in (config, getattr(config, "text_config", None)):
            if hasattr(part, "quantization_config"):
                delattr(part, "quantization_config")
        with torch.device("meta"):
            return model_class(copy.deepcopy(config))


def targets(model: PreTrainedModel, weights: Weights) -> dict[str, Target]:
    """Where transformers puts each stored key. Keys that the model has no use for are left out."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    own, prefix = dict(model.state_dict()), model.base_model_prefix
    own |= {k.replace(HEADER, "weight"): v for k, v in own.items() if k.endswith(f".{HEADER}")}
    found = {}
    for stored in (*weights.headers, *_sparse_keys(weights)):
        key, pattern = rename_source_key(stored, renamings, converters, prefix, own)
        if key not in own and stored in own:
            key, pattern = stored, None
        if key in own:
            found[stored] = Target(key, pattern is not None)
    return found


def matrix_aliases(model: PreTrainedModel, weights: Weights) -> list[tuple[str, str]]:
    """For each stored weight matrix, its module's name in the files and in the model."""
    found = targets(model, weights)
    dense = [k for k, h in weights.headers.items() if k.endswith(".weight") and len(h.shape) == 2]
    return [
        (key.rpartition(".")[0], (found[key].key if key in found else key).rpartition(".")[0])
        for key in (*dense, *_sparse_keys(weights))
    ]


def rearranges(model: PreTrainedModel, keys: list[str]) -> bool:
    """Whether saving under the original names would split, stack or permute one of `keys`."""
    rules = get_model_conversion_mapping(model)
    reverses = [rule.reverse_transform() for rule in rules if isinstance(rule, WeightConverter)]
    return any(rule.rename_source_key(key)[1] is not None for rule in reverses for key in keys)


def tied_keys(model: PreTrainedModel) -> set[str]:
    return {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}


def with_ties(model: PreTrainedModel, keys: set[str]) -> set[str]:
    """`keys`, and those that are tied to one of them."""
    filled = set(keys)
    for _ in range(2):  # Either end of a tie may be the stored one.
        for pair in model.all_tied_weights_keys.items():
            filled |= set(pair) if filled.intersection(pair) else set()
    return filled


def matrix_shape(layer: nn.Module) -> tuple[int, ...]:
    """[N, K] of a linear layer that is not frozen."""
    shape = tuple(layer.get_parameter("weight").shape)
    return shape[::-1] if conv1d_base(type(layer)) else shape


def require_shape(weights: Weights, key: str, shape: tuple[int, ...]) -> None:
    if weights.headers[key].shape != shape:
        raise CheckpointError(
            f"{weights.where(key)} has shape {weights.headers[key].shape}, but the model of "
            f"config.json needs {shape}; the two files do not belong together"
        )


def missing_error(folder: Path, keys: set[str]) -> CheckpointError:
    named = ", ".join(sorted(keys)[:3])
    others = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
    return CheckpointError(
        f"the safetensors of {folder} lack {named}{others}, which would be random; "
        "pass a whole checkpoint"
    )


def _sparse_keys(weights: Weights) -> list[str]:
    return [f"{name}.weight" for name in weights.sparse_layers()]


def _own_code(settings: dict[str, Any], class_name: str) -> str | None:
    references = (settings.get("auto_map") or {}).values()
    return next((r for r in references if str(r).endswith(f".{class_name}")), None)


def _auto_class(settings: dict[str, Any], reference: str) -> str:
    return next(name for name, other in settings["auto_map"].items() if other == reference)
