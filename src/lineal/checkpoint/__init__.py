"""Model folders in and out. transformers and safetensors are imported on first use."""

import importlib.util
import os
import sys
from typing import Any

import torch
from torch import nn


def load(
    name: str | os.PathLike[str],
    device: torch.device | str | None = None,
    *,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """Open an FP8 checkpoint as a frozen transformers model, in eval mode.

    It reads the layouts "compressed-tensors", "fp8" and "fbgemm_fp8", and keeps their bytes.

    Args:
        name: a folder, or a model's name on the Hugging Face hub.
        device: where the model goes; the CPU by default.
        dtype: of activations and unquantized weights; the checkpoint's by default.
        revision: a branch, tag or commit on the hub.
        trust_remote_code: run the model code that comes with the checkpoint.
    """
    _require_packages("lineal.load")
    from lineal.checkpoint.loading import load_model

    return load_model(os.fspath(name), device, dtype, revision, trust_remote_code)


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    force: bool = False,
    max_shard_size: int | str = "5GB",
) -> None:
    """Write a converted or frozen transformers model as a compressed-tensors folder.

    The model does not change, and neither does `folder` unless the whole save succeeds.

    Args:
        tokenizer: a tokenizer or processor; by default, the one that came with the model.
        force: replace the checkpoint that is in `folder`.
        max_shard_size: in bytes, or as text such as "2GB".
    """
    _require_packages("lineal.save")
    from lineal.checkpoint.saving import save_model

    save_model(model, os.fspath(folder), tokenizer, force, max_shard_size)


def keep_savable(model: nn.Module) -> None:
    """Have the `save_pretrained` of each transformers model in `model` record its quantization."""
    savable = [module for module in model.modules() if hasattr(module, "save_pretrained")]
    transformers = sys.modules.get("transformers")
    if savable and transformers is not None and transformers.__version__.startswith("5."):
        from lineal.checkpoint import export

        for module in savable:
            if isinstance(module, transformers.PreTrainedModel):
                export.keep_savable(module)


def _require_packages(function: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ModuleNotFoundError(f'{function} needs transformers; install the "try" extra')
