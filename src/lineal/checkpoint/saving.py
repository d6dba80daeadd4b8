"""`lineal.save`."""

import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lineal.checkpoint import contents, is_pretrained, require_package
from lineal.checkpoint.contents import Contents, Layers
from lineal.checkpoint.matching import dtype_in
from lineal.checkpoint.source import (
    MANIFEST,
    SINGLE_FILE,
    is_folded,
    rooted,
    write_json,
    write_shards,
)
from lineal.checkpoint.staging import require_writable, staged
from lineal.core.formats import E4M3, require_float_dtype
from lineal.nn import selection
from lineal.nn.freezing import require_changeable
from lineal.nn.functional import is_sharded
from lineal.nn.module import is_frozen, require_module
from lineal.nn.sparse_weight import is_packed


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    tokenizer: Any = None,
    force: bool = False,
    max_shard_size: int | str = "5GB",
) -> None:
    """Write a converted or frozen module as a folder that `load` opens.

    That of a transformers model is in the layout of compressed-tensors. If the module is sharded,
    every rank calls this. The module does not change, and neither does `folder` unless the whole
    save succeeds.

    Args:
        dtype: of the stored model. Codes still come from the weights as they are.
        tokenizer: a tokenizer or processor; by default, the one that came with the model.
        force: replace the model that is in `folder`. Its other files stay.
        max_shard_size: in bytes, or as text such as "2GB".
    """
    require_package("safetensors", "lineal.save")
    model = _unwrapped(model)
    state, together, writes = model.state_dict(keep_vars=True), nullcontext, True
    if any(map(is_sharded, state.values())):
        from lineal.checkpoint.ranks import together  # type: ignore[assignment]

        writes = torch.distributed.get_rank() == 0
    with together():
        _require_savable(model, state, dtype, tokenizer)
        layers, masters = _chosen_layers(model)
        limit = _in_bytes(max_shard_size)
        if writes:
            require_writable(Path(folder).resolve(), force)
    found = contents.entries(state, layers, masters)
    with together():
        try:
            held = contents.stored_state(model, found if writes else (), layers, masters, dtype)
        finally:
            deque(found, maxlen=0)  # Every rank goes through every gather.
        if not writes:
            return
        with staged(folder, force) as stage:
            if is_pretrained(model):
                from lineal.checkpoint import export

                export.write_model(stage, model, held, layers, dtype, limit, tokenizer is None)
            else:
                _write_module(stage, model, held, layers, masters, dtype, limit)
            if tokenizer is not None:
                tokenizer.save_pretrained(stage)


def _unwrapped(model: nn.Module) -> nn.Module:
    require_module(model)
    if any("_fsdp_wrapped_module" in module._modules for module in model.modules()):
        raise TypeError("the model is under FullyShardedDataParallel; shard it with fully_shard")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrapped(model.module)
    compiled = model._modules.get("_orig_mod")
    return rooted(model) if compiled is None else _unwrapped(compiled)


def _require_savable(model: nn.Module, state: dict[str, Any], dtype: Any, tokenizer: Any) -> None:
    if dtype is not None:
        require_float_dtype("dtype", dtype)
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer is a {type(tokenizer).__name__}; pass a tokenizer or processor")
    if any(hasattr(module, "peft_config") for module in model.modules()):
        raise ValueError(
            "the model has adapters; save them with its save_pretrained, or merge them first "
            "(lineal.integrations.peft.adapt, then merge_and_unload)"
        )
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and not type(quantizer).__module__.startswith("lineal."):
        raise ValueError("another library quantized the model; open it with lineal.load")
    for key, tensor in state.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{key} is a {type(tensor).__name__}, but safetensors holds tensors")
        if tensor.is_meta:
            raise ValueError(f"{key} is on the meta device; load the whole model before saving")
        if is_packed(tensor):
            raise ValueError(
                f"{key} is a sparse tensor; make it a sparse layer with "
                "lineal.sparse.sparsify(model) first"
            )


def _chosen_layers(model: nn.Module) -> tuple[Layers, set[str]]:
    """The layers that the folder lists, and those of them that it holds unquantized."""
    layers = contents.named_layers(model)
    trainable = {name: m for name, m in layers.items() if not is_frozen(m)}
    for name, layer in trainable.items():
        if not any(map(is_sharded, layer._held().values())):
            require_changeable(name, layer, "save")
    tied = selection.tied_elsewhere(model, set(trainable.values()))
    masters = {name for name, layer in trainable.items() if layer in tied}
    if is_pretrained(model):  # compressed-tensors has no form for these.
        layers, masters = {n: m for n, m in layers.items() if n not in masters}, set()
    if not layers:
        raise ValueError("the model has no quantized layer; call lineal.convert(model) first")
    return layers, masters


def _in_bytes(size: int | str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*) *(?:([KMGT])B)?", str(size).strip().upper())
    if found is None:
        raise ValueError(f'max_shard_size is {size!r}; pass a number of bytes, or text like "2GB"')
    return int(float(found[1]) * 1000 ** " KMGT".index(found[2] or " "))


def _write_module(
    folder: Path,
    model: Any,
    held: Contents,
    layers: Layers,
    masters: set[str],
    dtype: torch.dtype | None,
    limit: int,
) -> None:
    state, schemes = held
    firsts = {id(tensor): key for key, tensor in reversed(state.items())}
    ties = {key: first for key, tensor in state.items() if (first := firsts[id(tensor)]) != key}
    write_shards(folder, _shards({k: t for k, t in state.items() if k not in ties}, limit))
    weights = {name: weight for name, m in layers.items() for weight in m._held().values()}
    dtypes = {name: dtype_in(model, name, weight, dtype) for name, weight in weights.items()}
    settings = contents.settings_for(
        model, layers, schemes, is_private=True, has_masters=bool(masters)
    )
    manifest = {
        "version": settings["lineal"]["version"],
        "quantization_config": settings,
        "layer_dtypes": {name: str(kind).removeprefix("torch.") for name, kind in dtypes.items()},
        "ties": ties,
    }
    write_json(folder / MANIFEST, manifest)
    if hasattr(model, "save_config"):  # diffusers builds the module from it.
        model.save_config(folder)


def _shards(state: dict[str, Tensor], limit: int) -> Iterator[tuple[str, dict[str, Tensor]]]:
    shards: list[list[str]] = [[]]
    size = 0
    for key, tensor in state.items():
        size += tensor.nbytes
        if shards[-1] and size > limit:
            shards.append([])
            size = tensor.nbytes
        shards[-1].append(key)
    for index, keys in enumerate(shards, 1):
        tensors, seen = {}, set()
        for key in keys:
            tensor = state[key].cpu().contiguous()
            tensor = tensor[None] if is_folded(key, tensor.dtype == E4M3, state) else tensor
            # safetensors holds no two views of one memory.
            memory = tensor.untyped_storage().data_ptr()
            tensors[key] = tensor.clone() if memory in seen else tensor
            seen.add(memory)
        name = f"model-{index:05}-of-{len(shards):05}.safetensors"
        yield name if len(shards) > 1 else SINGLE_FILE, tensors
