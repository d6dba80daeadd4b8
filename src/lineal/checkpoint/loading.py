"""`lineal.load`. transformers fills all that is not quantized, and lineal the rest."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from lineal import ops
from lineal.checkpoint import architecture
from lineal.checkpoint.architecture import Target
from lineal.checkpoint.errors import loading
from lineal.checkpoint.export import keep_savable
from lineal.checkpoint.layouts import read_layout
from lineal.checkpoint.placeholder import fill, placeholder
from lineal.checkpoint.scheme import Layout, Scheme
from lineal.checkpoint.source import Source, Weights
from lineal.checkpoint.stored import StoredLayer, is_quantized, stored_layer
from lineal.core.formats import require_float_dtype
from lineal.core.recipe import as_recipe
from lineal.core.versions import CheckpointError
from lineal.nn import freezing, selection, sparse_state, sparsity
from lineal.nn.linear import QuantizedLayer

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class _Deferred:
    """Like a slice of a safetensors file, it is read when transformers indexes it."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self._read = read

    def __getitem__(self, index: Any) -> Tensor:
        return self._read()[index]


def load_model(
    name: str,
    device: torch.device | str | None,
    dtype: torch.dtype | None,
    revision: str | None,
    trust_remote_code: bool,
) -> PreTrainedModel:
    device = _checked_device(device)
    source = Source(name, revision, trust_remote_code)
    settings = architecture.quantization_settings(source)
    layout = read_layout(settings, source.config_file)
    skeleton = architecture.skeleton(source, trust_remote_code)
    with source.weights() as weights, torch.inference_mode(False):
        dtype = dtype or _stored_dtype(skeleton, weights)
        require_float_dtype("dtype", dtype)
        targets = architecture.targets(skeleton, weights)
        kept, widened = _quantized_layers(skeleton, weights, targets, layout)
        _warn_of_losses(name, settings, [layer for layer in widened if layer.weight in targets])

        state: dict[str, Any] = {k: _Deferred(partial(weights.read, k)) for k in weights.headers}
        for key in (key for layer in (*kept.values(), *widened) for key in layer.all_keys()):
            del state[key]
        packed = _sparse_layers(skeleton, weights, targets)
        for key in (f"{stored}.{part}" for stored in packed.values() for part in sparsity.KEYS):
            state.pop(key, None)
        _require_plain(skeleton, weights, {key: targets[key] for key in state if key in targets})
        for layer in widened:
            state[layer.weight] = _Deferred(partial(_dequantized, layer, weights, dtype))
        for key in [layer.weight for layer in kept.values()] + [
            f"{n}.weight" for n in packed.values()
        ]:
            state[key] = placeholder(skeleton.get_parameter(targets[key].key).shape, dtype, "cpu")

        model = _from_state(skeleton, state, dtype, source)
        for module, layer in kept.items():
            _fill(model.get_submodule(module), layer, weights, device)
        for module, stored in packed.items():
            scheme = layout.scheme_for({module, stored}, nn.Linear)
            _fill_sparse(model.get_submodule(module), stored, scheme, weights, device)
    for linear in selection.linears(model):
        if not isinstance(linear, QuantizedLayer):
            linear.__dict__[selection.NOTE] = "it was not loaded as FP8"
    keep_savable(model)
    freezing.take_sharded_states(model)
    return nn.Module.to(model, device)


def _checked_device(name: torch.device | str | None) -> torch.device:
    """Fail now, not after the download."""
    try:
        return torch.empty(0, device=name or "cpu").device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"torch cannot use the device {name!r} here: {error}") from error


def _stored_dtype(model: PreTrainedModel, weights: Weights) -> torch.dtype:
    if isinstance(model.config.dtype, torch.dtype):
        return model.config.dtype
    found = (header.dtype for key, header in weights.headers.items() if key.endswith(".weight"))
    return _DTYPES[next((dtype for dtype in found if dtype in _DTYPES), "BF16")]


def _quantized_layers(
    model: PreTrainedModel, weights: Weights, targets: dict[str, Target], layout: Layout
) -> tuple[dict[str, StoredLayer], list[StoredLayer]]:
    """The layers that stay FP8, by module name, and those that no frozen layer can hold."""
    linears, obstacles = selection.linears(model), selection.obstacles(model)
    tied = architecture.tied_keys(model)
    kept, widened = {}, []
    for key in weights.headers:
        name, _, part = key.rpartition(".")
        if part != "weight" or key not in targets:
            continue
        own_name, module = _module_of(model, targets[key])
        scheme = layout.scheme_for({name, own_name}, nn.Linear if module is None else type(module))
        if scheme is not None and scheme.recipe.format == "none":
            scheme = None
        is_promised = layout.is_exhaustive and scheme is not None and module in linears
        if not is_promised and not is_quantized(weights, name, layout):
            continue
        if scheme is None:
            raise CheckpointError(
                f"{weights.where(key)} is quantized, but config.json ignores it or has no group "
                "for it; the two files do not belong together"
            )
        layer = stored_layer(weights, name, scheme, layout)
        is_shared = targets[key].key in tied and targets[key].key not in model.all_tied_weights_keys
        if module is None or module not in linears or module in obstacles or is_shared:
            widened.append(layer)
        else:
            architecture.require_shape(weights, key, architecture.matrix_shape(module))
            kept[own_name] = layer
    return kept, widened


def _sparse_layers(
    model: PreTrainedModel, weights: Weights, targets: dict[str, Target]
) -> dict[str, str]:
    """The stored name of each sparse layer, by its module's name."""
    linears, found = selection.linears(model), {}
    for stored in weights.sparse_layers():
        target = targets.get(f"{stored}.weight")
        name, module = ("", None) if target is None else _module_of(model, target)
        if module not in linears or f"{stored}.weight" in weights.headers:
            raise CheckpointError(
                f"{weights.paths[0].parent} holds sparse blocks for {stored}, which is no linear "
                "layer of config.json or has a dense weight too; the files do not belong together"
            )
        found[name] = stored
    return found


def _module_of(model: nn.Module, target: Target) -> tuple[str, nn.Module | None]:
    name = target.key.rpartition(".")[0]
    return name, None if target.rearranged else model.get_submodule(name)


def _require_plain(model: nn.Module, weights: Weights, targets: dict[str, Target]) -> None:
    """transformers would cast bytes that it does not understand, and say nothing."""
    own = model.state_dict()
    for key, target in targets.items():
        dtype = weights.headers[key].dtype
        if own[target.key].is_floating_point() and dtype not in (*_DTYPES, "F64"):
            raise CheckpointError(
                f"{weights.where(key)} is {dtype}, in a layout that lineal does not know; it "
                "reads F8_E4M3 matrices that are named weight"
            )
        if not target.rearranged:
            architecture.require_shape(weights, key, tuple(own[target.key].shape))


def _warn_of_losses(name: str, settings: dict[str, Any], widened: list[StoredLayer]) -> None:
    if widened:
        warnings.warn(
            f"{len(widened)} FP8 weights of {name}, such as {widened[0].weight}, belong to fused "
            "experts or other modules that cannot be frozen. They are dequantized, and take at "
            "least twice their stored size",
            stacklevel=4,
        )
    if settings.get("kv_cache_scheme"):
        warnings.warn(
            f"{name} has a kv_cache_scheme, but the cache stays unquantized and its scales are "
            "dropped",
            stacklevel=4,
        )


def _dequantized(layer: StoredLayer, weights: Weights, dtype: torch.dtype) -> Tensor:
    return ops.dequantize(layer.read_weight(weights), dtype)


def _from_state(
    skeleton: PreTrainedModel, state: dict[str, Any], dtype: torch.dtype, source: Source
) -> PreTrainedModel:
    with loading("weights", source.name):
        loaded: Any = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,
            state_dict=state,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            generation_config=_generation_config(skeleton, source),
        )
    model, outcome = loaded
    if outcome["missing_keys"]:
        raise architecture.missing_error(source.folder, set(outcome["missing_keys"]))
    if outcome["mismatched_keys"]:
        key, found, needed = min(outcome["mismatched_keys"])
        raise CheckpointError(
            f"the safetensors of {source.folder} give {key} the shape {tuple(found)}, but the "
            f"model of config.json needs {tuple(needed)}; pass a whole checkpoint"
        )
    if unused := outcome["unexpected_keys"]:
        warnings.warn(
            f"the model of {source.config_file} has no use for {len(unused)} stored tensors, such "
            f"as {min(unused)}",
            stacklevel=4,
        )
    model.name_or_path = model.config.name_or_path = source.name
    model.config._commit_hash = source.commit
    return model


def _generation_config(model: PreTrainedModel, source: Source) -> GenerationConfig | None:
    if not model.can_generate():
        return None
    if (source.folder / "generation_config.json").is_file():
        return GenerationConfig.from_pretrained(source.folder)
    return model.generation_config


def _fill(module: nn.Module, layer: StoredLayer, weights: Weights, device: torch.device) -> None:
    frozen = fill(module, layer.scheme.recipe, layer.read_weight(weights))
    freezing.calibrate(frozen, layer.scheme.inputs, layer.read_input_scale(weights))
    frozen.to(device)


def _fill_sparse(
    module: nn.Module, name: str, scheme: Scheme | None, weights: Weights, device: torch.device
) -> None:
    keys = [key for part in sparsity.KEYS if (key := f"{name}.{part}") in weights.headers]
    tensors = {key: weights.read(key) for key in keys}
    try:
        recipe, shape = (
            scheme.recipe if scheme else as_recipe("none"),
            architecture.matrix_shape(module),
        )
        fill(module, recipe, sparse_state.read_operand(tensors, f"{name}.", shape, recipe)).to(
            device
        )
    except CheckpointError as error:
        raise CheckpointError(f"cannot load {weights.headers[keys[0]].file}: {error}") from error
