"""A transformers model as a compressed-tensors folder, by `lineal.save` or `save_pretrained`."""

import copy
import sys
import warnings
import weakref
from collections import OrderedDict
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from lineal.checkpoint import architecture, compressed, contents, divisors, servers, stacks
from lineal.checkpoint.contents import Contents, Layers
from lineal.checkpoint.scheme import Scheme
from lineal.checkpoint.source import CONFIG, Source, read_json, write_json
from lineal.nn.file_codes import DIVISOR, PACKED
from lineal.nn.functional import is_sharded
from lineal.nn.module import is_frozen

_KEY = "quantization_config"


def write_model(
    folder: Path,
    model: Any,
    held: Contents,
    layers: Layers,
    dtype: torch.dtype | None,
    limit: int,
    with_companions: bool,
) -> None:
    twin = _stand_in(model)
    twin.save_pretrained(
        folder,
        state_dict=_untied(held.tensors, layers),
        max_shard_size=limit,
        # Scales cannot follow a weight that is split or permuted into its original form.
        save_original_format=not architecture.rearranges(twin, [f"{n}.weight" for n in layers]),
    )
    if not (folder / CONFIG).is_file():
        raise ValueError("transformers wrote nothing; call lineal.save on rank 0 alone")
    config = read_json(folder / CONFIG)
    if dtype is not None:
        for part in (config, *(config.get(name) or {} for name in model.config.sub_configs)):
            part["dtype"] = str(dtype).removeprefix("torch.")
    write_settings(folder, config, twin, layers, held.schemes)
    if with_companions:
        _copy_companions(model, folder)


def write_settings(
    folder: Path, config: dict[str, Any], model: Any, layers: Layers, schemes: dict[str, Scheme]
) -> None:
    """Write `config`, with the settings for the tensors that `folder` holds by now."""
    write_json(folder / CONFIG, config)
    with Source(str(folder)).weights() as weights:
        aliases = architecture.matrix_aliases(model, weights.headers)
        small = {key: weights.read(key) for key in weights.headers if key.endswith(DIVISOR)}
    settings = contents.settings_for(model, layers, schemes, aliases)
    write_json(folder / CONFIG, config | {_KEY: settings})
    _warn_of_readers(model, layers, schemes, small)


def _warn_of_readers(
    model: Any, layers: Layers, schemes: dict[str, Scheme], tensors: dict[str, Tensor]
) -> None:
    """`tensors` has at least the folder's divisors."""
    if reason := contents.private_reason(layers):
        faults = [f"only lineal.load opens this checkpoint: {reason}"]
    else:
        faults = servers.faults(model, layers, schemes) + divisors.faults(tensors)
        faults += [
            f"transformers cannot use this folder: it reads {name} only unquantized; open it with "
            "lineal.load or a server, or skip the experts"
            for name in contents.stacked_only(model, layers)[:1]
        ]
    for fault in faults:
        warnings.warn(fault, stacklevel=5)


class SavingQuantizer(HfQuantizer):
    """Makes a model's own `save_pretrained`, which `Trainer` calls, write frozen and sparse
    layers as they are held, in a folder that says so. Weights that train stay unquantized.

    Pickles name it, so it keeps its name and module.
    """

    is_trainable = True
    is_qat_trainable = True
    """Without adapters, what is not frozen still trains."""
    is_compileable = True

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> Any:
        layers = contents.named_layers(model)
        masters = {name for name, layer in layers.items() if not _is_served(layer)}
        if not any(map(contents.is_sparse, layers.values())):
            # Others can open this folder, and they know no recipe for an unquantized weight.
            layers, masters = {n: m for n, m in layers.items() if n not in masters}, set()
        # transformers drops its caller's, which Trainer may have gathered from the ranks.
        state = OrderedDict(sys._getframe(1).f_locals.get("state_dict") or model.state_dict())
        schemes = contents.schemes_of(layers)
        if layers and not model._hf_peft_config_loaded:
            tensors, schemes = _packed(model, state, layers, masters)
            state = OrderedDict(tensors)
            if not any(map(contents.is_sparse, layers.values())):
                _warn_of_readers(model, layers, schemes, tensors)
        if architecture.rearranges(model, [f"{name}.weight" for name in layers]):
            _set_during(state, model, "_weight_conversions", [])  # Scales could not follow.
        # The config is written next. Parts of a model share it, and weights may thaw later.
        settings = None
        if layers:
            aliases = _aliases_to_come(model, state)
            settings = contents.settings_for(
                model, layers, schemes, aliases, has_masters=bool(masters)
            )
        _set_during(state, model.config, _KEY, settings)
        return state, {}

    def is_serializable(self) -> bool:
        return True


def keep_savable(model: Any) -> None:
    if getattr(model, "hf_quantizer", None) is None:
        settings: Any = compressed.METHOD
        model.__dict__["hf_quantizer"] = SavingQuantizer(QuantizationConfigMixin(settings))


def _set_during(state: dict[str, Tensor], owner: object, name: str, value: object) -> None:
    """Set an attribute, or remove it for None, until `save_pretrained` lets go of `state`."""
    attributes = vars(owner)
    before = {name: attributes.pop(name)} if name in attributes else {}
    attributes.update({} if value is None else {name: value})
    weakref.finalize(state, lambda: (attributes.pop(name, None), attributes.update(before)))


def _aliases_to_come(model: Any, state: dict[str, Tensor]) -> list[tuple[str, str]]:
    """`save_pretrained` goes on to give the tensors their original names and forms."""
    hollow = {key: torch.empty(x.shape, device="meta") for key, x in state.items() if x.dim() < 4}
    stored = revert_weight_conversion(model, hollow).items()
    return architecture.matrix_aliases(model, {k.replace(PACKED, "weight"): x for k, x in stored})


def _is_served(layer: Any) -> bool:
    """Frozen, or left on the disk by `LinealConfig`."""
    weights = [weight for weight in layer._held().values() if weight is not None]
    return is_frozen(layer) or any(x.is_meta and not x.requires_grad for x in weights)


def _packed(
    model: PreTrainedModel, state: dict[str, Tensor], layers: Layers, masters: set[str]
) -> Contents:
    if any(map(is_sharded, state.values())):
        raise ValueError("the model is sharded; call lineal.save(model, folder) on every rank")
    for key in contents.weight_keys(layers):
        if key in state and state[key].is_meta:
            state[key] = load_offloaded_parameter(model, key)
    found = contents.entries(state, layers, masters)
    packed = {n: m for n, m in layers.items() if n not in masters or contents.is_sparse(m)}
    tensors, schemes = contents.stored_state(model, found, layers, masters)
    return Contents(_untied(tensors, packed), schemes)


def _untied(state: dict[str, Tensor], layers: Layers) -> dict[str, Tensor]:
    """transformers writes no tie that the model's class does not declare."""
    seen = set()
    for key, tensor in state.items():
        name = key.rpartition(".")[0]
        is_layers = name in layers or stacks.block_of(f"{name}.weight") in layers
        if is_layers and not key.endswith(".bias"):
            state[key] = tensor.clone() if tensor.data_ptr() in seen else tensor
            seen.add(tensor.data_ptr())
    return state


def _stand_in(model: Any) -> PreTrainedModel:
    """The same modules, not sharded and under a config that `save_pretrained` may change."""
    kind = next(kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))
    twin: Any = object.__new__(kind)
    vars(twin).update(vars(model), config=copy.deepcopy(model.config), hf_quantizer=None)
    architecture.drop_quantization(twin.config)
    vars(twin.config).pop("distributed_config", None)
    return twin


def _copy_companions(model: PreTrainedModel, folder: Path) -> None:
    # Later releases of transformers do not record the commit.
    name, commit = model.name_or_path, getattr(model.config, "_commit_hash", None)
    if not name:
        return
    # The name may have been a folder's, and the hub may have a stranger's model under it.
    if not Path(name, CONFIG).is_file() and not (commit := commit or _only_cached_commit(name)):
        warnings.warn(
            f"{name} is gone or its revision unknown, so no tokenizer is saved; pass tokenizer=",
            stacklevel=4,
        )
        return
    try:
        source = Source(name, commit)
    except OSError as error:
        warnings.warn(f"no tokenizer is saved, so pass tokenizer=: {error}", stacklevel=4)
    else:
        source.copy_companions(folder)


def _only_cached_commit(name: str) -> str | None:
    """The commit of this hub model that the machine has fetched, if there is just one."""
    try:
        folder = repo_folder_name(repo_id=name, repo_type="model")
    except HFValidationError:
        return None
    commits = list(Path(huggingface_hub.constants.HF_HUB_CACHE, folder).glob("snapshots/*"))
    return commits[0].name if len(commits) == 1 else None
