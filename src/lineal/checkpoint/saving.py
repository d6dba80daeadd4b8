"""`lineal.save`."""

import copy
import warnings
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from lineal.checkpoint import architecture, export
from lineal.checkpoint.source import CONFIG, Source, only_cached_commit, read_json, write_json
from lineal.checkpoint.staging import staged
from lineal.checkpoint.stored import is_finite
from lineal.nn import selection
from lineal.nn.freezing import require_changeable
from lineal.nn.linear import QuantizedLayer, is_frozen, require_module
from lineal.nn.sparse_weight import is_packed


def save_model(
    model: nn.Module, folder: str, tokenizer: Any, force: bool, max_shard_size: int | str
) -> None:
    model = _checked_model(model)
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer is a {type(tokenizer).__name__}; pass a tokenizer or processor")
    layers = _layers_to_quantize(model)
    with staged(folder, force) as stage:
        state = export.stored_state(model, layers)
        _require_finite(state, layers)
        _stand_in(model).save_pretrained(
            stage,
            state_dict=state,
            max_shard_size=max_shard_size,
            # Scales cannot follow a weight that is split or permuted into its original form.
            save_original_format=not architecture.rearranges(
                model, [f"{name}.weight" for name in layers]
            ),
        )
        if not (stage / CONFIG).is_file():
            raise ValueError("transformers wrote nothing; call lineal.save on rank 0 alone")
        with Source(str(stage)).weights() as weights:
            aliases = architecture.matrix_aliases(model, weights)
        write_settings(stage, read_json(stage / CONFIG), model, layers, aliases)
        if tokenizer is not None:
            tokenizer.save_pretrained(stage)
        else:
            _copy_companions(model, stage)


def write_settings(
    folder: Path,
    config: dict[str, Any],
    model: nn.Module,
    layers: dict[str, QuantizedLayer],
    aliases: list[tuple[str, str]],
) -> None:
    settings = export.settings_for(model, layers, aliases)
    write_json(folder / CONFIG, config | {"quantization_config": settings})
    if reason := export.private_reason(layers):
        warnings.warn(f"only lineal.load opens this checkpoint: {reason}", stacklevel=4)


def _checked_model(model: nn.Module) -> PreTrainedModel:
    require_module(model)
    if any(hasattr(module, "peft_config") for module in model.modules()):
        raise ValueError(
            "the model has adapters; save them with its save_pretrained, or merge them first "
            "(lineal.integrations.peft.adapt, then merge_and_unload)"
        )
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model is a {type(model).__name__}, but lineal.save takes transformers models; "
            "write any other with safetensors.torch.save_file(model.state_dict(), path)"
        )
    if not isinstance(getattr(model, "hf_quantizer", None), export.SavingQuantizer | None):
        raise ValueError("another library quantized the model; open it with lineal.load")
    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta:
            raise ValueError(f"{key} is on the meta device; load the whole model before saving")
        if isinstance(tensor, DTensor):
            raise ValueError(
                f"{key} is sharded; gather the full state_dict into an unsharded model, and save "
                "that on one rank"
            )
    return model


def _layers_to_quantize(model: nn.Module) -> dict[str, QuantizedLayer]:
    layers = export.named_layers(model)
    trainable = {name: m for name, m in layers.items() if not is_frozen(m)}
    for layer, names in selection.linears(model).items():
        if is_packed(layer._parameters.get("weight")):
            raise ValueError(
                f"the weight of {names[0]} is a sparse tensor; make it a sparse layer with "
                "lineal.sparse.sparsify(model) first"
            )
    for name, layer in trainable.items():
        require_changeable(name, layer, "save")
    tied = selection.tied_elsewhere(model, set(trainable.values()))
    for name in [name for name, layer in trainable.items() if layer in tied]:
        warnings.warn(
            f"{name} is saved unquantized: its weight is tied to {tied[layers.pop(name)]}",
            stacklevel=4,
        )
    if not layers:
        raise ValueError("the model has no quantized layer; call lineal.convert(model) first")
    return layers


def _require_finite(state: dict[str, Any], layers: dict[str, QuantizedLayer]) -> None:
    for name in layers:
        scale = state.get(f"{name}.weight_scale")
        if scale is not None and not is_finite(scale):
            raise ValueError(f"{name}.weight holds NaN or infinity; save an earlier state")


def _stand_in(model: PreTrainedModel) -> PreTrainedModel:
    """The same modules under a config of their own, which `save_pretrained` may change."""
    twin = copy.copy(model)
    twin.__dict__.update(config=copy.deepcopy(model.config), hf_quantizer=None)
    twin.config.__dict__.pop("quantization_config", None)
    return twin


def _copy_companions(model: PreTrainedModel, folder: Path) -> None:
    # Later releases of transformers do not record the commit.
    name, commit = model.name_or_path, getattr(model.config, "_commit_hash", None)
    if not name:
        return
    # The name may have been a folder's, and the hub may have a stranger's model under it.
    if not Path(name, CONFIG).is_file() and not (commit := commit or only_cached_commit(name)):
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
