"""`load`. safetensors and transformers are imported on first use."""

import os
from typing import Any

import torch
from torch import nn

from lineal import checkpoint
from lineal.model.conversion import hook_bypassed_layers
from lineal.model.freezing import freeze
from lineal.nn.linear import QuantizedLayer


def load(
    name: str | os.PathLike[str],
    device: torch.device | str | None = None,
    *,
    into: nn.Module | None = None,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """Open an FP8 checkpoint as a frozen model, in eval mode.

    It reads what `save` writes and the layouts "compressed-tensors", "fp8" and "fbgemm_fp8", and
    keeps their bytes.

    Args:
        name: a folder, or a model's name on the Hugging Face hub.
        device: where the model goes; by default where `into` is, or else the CPU.
        into: a plain module of the stored one's shape, which may be on the meta device. It is
            converted, frozen, filled and returned, or stays as it is after an error. Without it,
            transformers builds the model.
        dtype: of activations and unquantized weights; by default that of `into`, or else the
            checkpoint's. A module on the meta device takes the checkpoint's.
        revision: a branch, tag or commit on the hub.
        trust_remote_code: run the model code that comes with the checkpoint.
    """
    checkpoint.require_package("safetensors", "lineal.load")
    from lineal.checkpoint.loading import load_model

    with torch.inference_mode(False):
        model = load_model(os.fspath(name), into, device, dtype, revision, trust_remote_code)
        hook_bypassed_layers(model)
        if any(isinstance(module, QuantizedLayer) for module in model.modules()):
            freeze(model)
    return model.eval()
