"""The transformers class of a folder, and which of its tensors each stored key fills."""

import copy
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from lineal.checkpoint.matching import Match, Target, missing_error
from lineal.checkpoint.source import Source, Weights
from lineal.core.versions import CheckpointError
from lineal.nn.sparsity import HEADER

_BAD_FILE_ERRORS = (OSError, ValueError, KeyError, TypeError, SafetensorError, StrictDataclassError)


@contextmanager
def loading(part: str, name: str) -> Iterator[None]:
    """One kind of error for the many that transformers raises about a bad file."""
    try:
        yield
    except _BAD_FILE_ERRORS as error:
        cause = str(error).strip().partition("\n\n")[0]
        raise ValueError(f"cannot load the {part} of {name}: {cause}") from error


class _Deferred:
    """Like a slice of a safetensors file, it is read when transformers indexes it."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self._read = read

    def __getitem__(self, index: Any) -> Tensor:
        return self._read()[index]


def skeleton(source: Source, trust_remote_code: bool) -> PreTrainedModel:
    """The unquantized model on the meta device, where it takes no memory."""
    settings, folder, name = source.settings, str(source.folder), source.class_name()
    own_code = {
        auto_class: reference
        for auto_class, reference in (settings.get("auto_map") or {}).items()
        if str(reference).endswith(f".{name}")
    }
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
            auto_class = next(iter(own_code))
            model_class: Any = get_class_from_dynamic_module(own_code[auto_class], folder)
            model_class.register_for_auto_class(auto_class)
        else:
            model_class = getattr(transformers, name, None)
        if not (isinstance(model_class, type) and issubclass(model_class, PreTrainedModel)):
            raise ValueError(f'transformers has no model {name!r}; correct "architectures"')
        drop_quantization(config)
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
    for stored in weights.model_keys():
        key, pattern = rename_source_key(stored, renamings, converters, prefix, own)
        if key not in own and stored in own:
            key, pattern = stored, None
        if key in own:
            found[stored] = Target(key, pattern is not None)
    return found


def matrix_aliases(model: PreTrainedModel, weights: Weights) -> list[tuple[str, str]]:
    """For each stored weight matrix, its module's name in the files and in the model."""
    found = targets(model, weights)
    others = {key for key, header in weights.headers.items() if len(header.shape) != 2}
    return [
        (key.rpartition(".")[0], (found[key].key if key in found else key).rpartition(".")[0])
        for key in weights.model_keys()
        if key.endswith(".weight") and key not in others
    ]


def rearranges(model: PreTrainedModel, keys: list[str]) -> bool:
    """Whether saving under the original names would split, stack or permute one of `keys`."""
    rules = get_model_conversion_mapping(model)
    reverses = [rule.reverse_transform() for rule in rules if isinstance(rule, WeightConverter)]
    return any(rule.rename_source_key(key)[1] is not None for rule in reverses for key in keys)


def tied_keys(model: PreTrainedModel) -> set[str]:
    return {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}


def unfilled(model: PreTrainedModel, keys: set[str]) -> set[str]:
    """The keys that the model needs, and gets neither from `keys` nor through a tie."""
    filled, optional = set(keys), model._keys_to_ignore_on_load_missing or ()
    for _ in range(2):  # Either end of a tie may be the stored one.
        for pair in model.all_tied_weights_keys.items():
            filled |= set(pair) if filled.intersection(pair) else set()
    left = model.state_dict().keys() - filled
    return {k for k in left if not any(re.search(p, k) for p in optional)}


def built(like: PreTrainedModel, weights: Weights, found: Match, dtype: torch.dtype) -> Any:
    """A new model with the stored tensors. The weights of the found layers are yet to be filled."""
    source = weights.source
    state: dict[str, Any] = {key: _Deferred(read) for key, read in found.reads.items()}
    for name, layer in found.layers.items():
        # One element passes for the whole weight, and would show if it were ever used.
        shape = like.get_parameter(f"{name}.weight").shape
        state[layer.weight] = torch.full((), torch.nan, dtype=dtype, device="cpu").expand(shape)
    config = copy.deepcopy(like.config)
    drop_quantization(config)
    with loading("weights", source.name):
        loaded: Any = type(like).from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            generation_config=_generation_config(like, source),
        )
    model, outcome = loaded
    if outcome["missing_keys"]:
        raise missing_error(weights, outcome["missing_keys"])
    if outcome["mismatched_keys"]:
        key, shape, needed = min(outcome["mismatched_keys"])
        raise CheckpointError(
            f"the safetensors of {source.folder} give {key} the shape {tuple(shape)}, but the "
            f"model of config.json needs {tuple(needed)}; pass a whole checkpoint"
        )
    if unused := outcome["unexpected_keys"]:
        warnings.warn(
            f"the model of {source.config_file} has no use for {len(unused)} stored tensors, such "
            f"as {min(unused)}",
            stacklevel=3,
        )
    model.name_or_path = model.config.name_or_path = source.name
    model.config._commit_hash = source.commit
    return model


def drop_quantization(config: Any) -> None:
    for part in (config, getattr(config, "text_config", None)):
        if hasattr(part, "quantization_config"):
            delattr(part, "quantization_config")


def _generation_config(model: PreTrainedModel, source: Source) -> GenerationConfig | None:
    if not model.can_generate():
        return None
    if (source.folder / "generation_config.json").is_file():
        return GenerationConfig.from_pretrained(source.folder)
    return model.generation_config
