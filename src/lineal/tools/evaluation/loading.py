"""Load a causal language model without running its code or unpickling anything."""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import HFValidationError
from torch import nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from lineal.checkpoint.architecture import loading


def quieten_transformers() -> None:
    """What its warnings about loading say, the checks here raise as errors."""
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def load_config(name: str) -> PreTrainedConfig:
    """The configuration of a hub model or folder, if it is one that can be evaluated."""
    path = Path(name)
    if path.exists() and not (path / "config.json").is_file():
        raise ValueError(f"{name} is not a folder with a config.json; pass the model's folder")
    with loading("configuration", name):
        settings = _config_settings(name)
        if "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING:
            raise ValueError("it needs the repository's own code, which lineal never runs")
        config: PreTrainedConfig = transformers.AutoConfig.from_pretrained(
            name, trust_remote_code=False
        )
    if not _is_causal(config):
        raise ValueError(
            f"{name} is a {config.model_type!r} model, not a causal language model; "
            "pass a decoder, such as a Llama or GPT-2"
        )
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{name} is already quantized; pass the model that it was made from")
    return config


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    with loading("tokenizer", name):
        tokenizer: PreTrainedTokenizerBase = transformers.AutoTokenizer.from_pretrained(
            name, trust_remote_code=False
        )
    # Without its files, transformers builds a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ValueError(f"{name} has no tokenizer; save one beside the weights")
    return tokenizer


def load_model(name: str, config: PreTrainedConfig, device: torch.device) -> nn.Module:
    """The model in eval mode: in 16 bits on a GPU, and in float32, which is faster, on the CPU."""
    half = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    with loading("weights", name):
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            dtype=half if device.type == "cuda" else torch.float32,
            trust_remote_code=False,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    model, outcome = loaded
    misshapen = [key for key, *_ in outcome["mismatched_keys"]]
    for keys, fault in ((outcome["missing_keys"], "missing"), (misshapen, "of the wrong shape")):
        if keys:
            raise ValueError(
                f"{name} has weights {fault} ({len(keys)}, such as {min(keys)}), which would be "
                "random; pass a whole checkpoint that fits its config.json"
            )
    return model.to(device).eval()


def _config_settings(name: str) -> dict[str, Any]:
    try:
        return PreTrainedConfig.get_config_dict(name)[0]
    except (OSError, HFValidationError) as error:
        if Path(name).exists():
            raise
        raise OSError(
            "it is no folder, and no model that the Hugging Face hub gave; check the name, "
            "the connection and, for a gated model, `hf auth login`"
        ) from error


def _is_causal(config: PreTrainedConfig) -> bool:
    """transformers would load BERT as a causal model, which then sees the tokens it predicts."""
    kind = type(config)
    is_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )
    is_listed = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return is_listed and not is_encoder and not config.is_encoder_decoder
