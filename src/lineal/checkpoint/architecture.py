"""The transformers class of a folder, and which of its tensors each stored key fills."""

import copy
import json
import re
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from lineal.checkpoint import extras, stacks
from lineal.checkpoint.matching import Match, Target, missing_error, plain_name, require_plain
from lineal.checkpoint.source import CONFIG, GENERATION, Source, Weights, copy_json, read_json
from lineal.core.versions import CheckpointError
from lineal.nn.sparsity import HEADER


@contextmanager
def loading(part: str, name: object, settings: Mapping[str, Any] = {}) -> Iterator[None]:
    """One kind of error for the many that transformers raises about a bad file."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n\n")[0]
        if not isinstance(error, ValueError | OSError | ImportError):
            cause = f"{type(error).__name__}: {cause}{_suspects(error, settings)}"
        raise ValueError(f"cannot load the {part} of {name}: {cause}") from error


def _suspects(error: Exception, settings: Mapping[str, Any]) -> str:
    """transformers checks few settings, but the line that failed names those that it used."""
    parts = [settings, *(part for part in settings.values() if isinstance(part, dict))]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        used = set(re.findall(r"(?:self|config)\.(\w+)", frame.line or ""))
        used |= {"torch_dtype"} if "dtype" in used else set()
        if found := {key: part[key] for part in parts for key in part if key in used}:
            return f"; check {json.dumps(found, ensure_ascii=False)[1:-1]}"
    return ""


class _Deferred:
    """Like a slice of a safetensors file, it is read when transformers indexes it."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self._read = read

    def __getitem__(self, index: Any) -> Tensor:
        return self._read()[index]


def configuration(source: Source, trust_remote_code: bool) -> PreTrainedConfig:
    """That of the unquantized model."""
    settings = source.settings
    has_code = "auto_map" in settings
    with loading("configuration", source.config_file, settings):
        is_known = settings.get("model_type") in transformers.CONFIG_MAPPING
        if has_code and not is_known and not trust_remote_code:
            raise ValueError(
                "it needs its own code; read that, then pass trust_remote_code=True to "
                "lineal.load, or --trust-remote-code to `lineal quantize`"
            )
        with tempfile.TemporaryDirectory() as clean:
            copy_json(source.config_file, Path(clean, CONFIG))
            config: PreTrainedConfig = transformers.AutoConfig.from_pretrained(
                source.folder if has_code and trust_remote_code else clean,
                trust_remote_code=trust_remote_code,
            )
    config.name_or_path = str(source.folder)
    drop_quantization(config)
    return config


def skeleton(source: Source, trust_remote_code: bool) -> PreTrainedModel:
    """The unquantized model on the meta device, where it takes no memory."""
    name, config = source.class_name(), configuration(source, trust_remote_code)
    with loading("configuration", source.config_file, source.settings):
        own_code = {
            auto_class: reference
            for auto_class, reference in (source.settings.get("auto_map") or {}).items()
            if str(reference).endswith(f".{name}")
        }
        if trust_remote_code and own_code:
            auto_class = next(iter(own_code))
            model_class: Any = get_class_from_dynamic_module(own_code[auto_class], source.folder)
            model_class.register_for_auto_class(auto_class)
        else:
            model_class = getattr(transformers, name, None)
        if not (isinstance(model_class, type) and issubclass(model_class, PreTrainedModel)):
            raise ValueError(f'transformers has no model {name!r}; correct "architectures"')
        with torch.device("meta"):
            return model_class(config)


def targets(
    model: PreTrainedModel,
    keys: Iterable[str],
    rules: Any = None,
    own: dict[str, Any] | None = None,
) -> dict[str, Target]:
    """Where transformers puts each stored key. Keys that the model has no use for are left out.

    The `rules` note whether they were used. `own` stands in for the `state_dict`.
    """
    rules = get_model_conversion_mapping(model) if rules is None else rules
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    own, prefix = dict(own or model.state_dict()), model.base_model_prefix
    own |= {k.replace(HEADER, "weight"): v for k, v in own.items() if k.endswith(f".{HEADER}")}
    found, parts = {}, _parts(converters)
    for stored in sorted(keys, key=dot_natural_key):  # Some rules depend on the order.
        key, pattern = rename_source_key(stored, renamings, converters, prefix, own)
        if key not in own and stored in own:
            key, pattern = stored, None
        if key in own:
            found[stored] = Target(key) if pattern is None else Target(key, True, parts[pattern])
    return found


def _parts(rules: Iterable[Any]) -> dict[str, int | None]:
    """`Target.part` for each pattern by which these rules take a stored key."""
    return {
        pattern: index if all(map(_only_stacks, rule.operations)) else None
        for rule in rules
        for index, pattern in enumerate(rule.source_patterns)
    }


def _only_stacks(step: Any) -> bool:
    if isinstance(step, Transpose):
        return step.check_dims and {step.dim0, step.dim1} == {1, 2}
    return (type(step), getattr(step, "dim", None)) in ((MergeModulelist, 0), (Concatenate, 1))


def matrix_names(model: Any, modules: Iterable[str]) -> dict[str, stacks.Names]:
    """For those of these experts that transformers reads one by one, the names that it expects."""
    rules = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightConverter)]
    rules = [rule for rule in rules if all(map(_only_stacks, rule.operations))]
    return {
        module: names
        for module in modules
        for names in stacks.NAMES
        for rule in rules
        if rule.rename_source_key(f"{module}.0.{names[2]}.weight")[1] is not None
    }


def plain_targets(model: PreTrainedModel, weights: Weights) -> dict[str, Target]:
    """The same for a folder that must hold the unquantized weights of just this model."""
    if weights.sparse_layers():
        raise CheckpointError(f"{weights.folder} holds sparse layers; open it with lineal.load")
    found = targets(model, weights.headers)
    require_plain(model, weights, found)
    left = unfilled(model, {target.key for target in found.values()})
    # Of the parts of a tensor that is split on loading, only the first is among the targets.
    split = {target.key.rsplit(".", 2)[0] for target in found.values() if target.rearranged}
    if missing := {key for key in left if key.rsplit(".", 2)[0] not in split}:
        raise missing_error(weights, missing)
    extras.require_spare(model, weights.source.name, weights.headers.keys() - found.keys(), found)
    return found


def matrix_aliases(model: PreTrainedModel, stored: Mapping[str, Any]) -> list[tuple[str, str]]:
    """For each weight matrix among these tensors or headers, its module's name in the files and
    in the model."""
    keys = [key for key, x in stored.items() if key.endswith(".weight") and len(x.shape) == 2]
    keys += [key.replace(HEADER, "weight") for key in stored if key.endswith(f".{HEADER}")]
    own = {plain_name(key): tensor for key, tensor in model.state_dict().items()}
    found = stacks.with_matrices(model, {*stored, *keys}, partial(targets, model, own=own))
    return [
        (key.rpartition(".")[0], (found[key].key if key in found else key).rpartition(".")[0])
        for key in keys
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
    for key, layer in found.layers.items():
        # One element passes for the whole weight, and would show if it were ever used.
        shape = like.get_parameter(key).shape
        state[layer.weight] = torch.full((), torch.nan, dtype=dtype, device="cpu").expand(shape)
    config = copy.deepcopy(like.config)
    drop_quantization(config)
    generation = generation_config(like, source)
    with loading("weights", source.name, source.settings):
        loaded: Any = type(like).from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            generation_config=generation,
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
    # It has seen no single matrices of experts, and would not save them as such.
    targets(like, weights.model_keys(), rules := get_model_conversion_mapping(like))
    model._weight_conversions = [rule for rule in rules if rule.was_used()]
    model.name_or_path = model.config.name_or_path = source.name
    model.config._commit_hash = source.commit
    return model


def drop_quantization(config: Any) -> None:
    for part in (config, getattr(config, "text_config", None)):
        if hasattr(part, "quantization_config"):
            delattr(part, "quantization_config")


def generation_config(model: PreTrainedModel, source: Source) -> GenerationConfig | None:
    file = source.folder / GENERATION
    if not model.can_generate():
        return None
    if not file.is_file():
        return model.generation_config
    settings = read_json(file)
    with loading("settings", file, settings):
        return type(model.generation_config).from_dict(settings)
