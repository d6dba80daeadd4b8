"""Model folders in and out. safetensors and transformers are imported on first use."""

import importlib.util
import os
import sys
from typing import Any

import torch
from torch import nn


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
        force: replace the checkpoint that is in `folder`.
        max_shard_size: in bytes, or as text such as "2GB".
    """
    require_package("safetensors", "lineal.save")
    from lineal.checkpoint.saving import save_model

    save_model(model, os.fspath(folder), dtype, tokenizer, force, max_shard_size)


def keep_savable(model: nn.Module) -> None:
    """Have the `save_pretrained` of each transformers model in `model` record its layers."""
    for module in filter(is_pretrained, model.modules()):
        from lineal.checkpoint import export

        export.keep_savable(module)


def is_pretrained(module: nn.Module) -> bool:
    """Whether this is a transformers model, without importing that package for any other."""
    transformers = sys.modules.get("transformers")
    if transformers is None or not hasattr(module, "save_pretrained"):
        return False
    is_supported = transformers.__version__.startswith("5.")
    return is_supported and isinstance(module, transformers.PreTrainedModel)


def require_package(package: str, work: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(f'{work} needs {package}; install it, or the "try" extra')
