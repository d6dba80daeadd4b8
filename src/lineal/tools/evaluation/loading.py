"""Load a causal language model without running its code or unpickling anything."""

import copy
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, RemoteEntryNotFoundError
from torch import nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from lineal.checkpoint import architecture
from lineal.checkpoint.architecture import loading
from lineal.checkpoint.matching import Match
from lineal.checkpoint.source import CONFIG, INDEX, MODELOPT, Source


class ModelFiles(Source):
    """The settings and weights alone, by name, so that offline it needs no more than
    `from_pretrained` has left in the cache."""

    def _download(self, patterns: list[str]) -> Path:
        fetch = partial(hf_hub_download, self.name, revision=self._revision)
        folder = Path(fetch(CONFIG)).parent
        for name in patterns:
            is_shard = name.endswith(".safetensors")
            if is_shard or name in (INDEX, MODELOPT):
                # Only the hub can say that a shard does not exist.
                with suppress(RemoteEntryNotFoundError if is_shard else EntryNotFoundError):
                    fetch(name)
        return folder


def quieten_transformers() -> None:
    """What its warnings about loading say, the checks here raise as errors."""
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def load_config(source: Source) -> PreTrainedConfig:
    """The configuration, if the model is one that can be evaluated."""
    source.require_unquantized()
    config = architecture.configuration(source, trust_remote_code=False)
    if not _is_causal(config):
        raise ValueError(
            f"{source.name} is a {config.model_type!r} model, not a causal language model; "
            "pass a decoder, such as a Llama or GPT-2"
        )
    return config


def load_tokenizer(name: str, config: PreTrainedConfig) -> PreTrainedTokenizerBase:
    with loading("tokenizer", name):
        tokenizer: PreTrainedTokenizerBase = transformers.AutoTokenizer.from_pretrained(
            name, config=config, trust_remote_code=False
        )
    # Without its files, transformers builds a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ValueError(f"{name} has no tokenizer; save one beside the weights")
    return tokenizer


def load_model(source: Source, config: PreTrainedConfig, device: torch.device) -> nn.Module:
    """The model in eval mode: in 16 bits on a GPU, and in float32, which is faster, on the CPU."""
    half = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    dtype = half if device.type == "cuda" else torch.float32
    with loading("configuration", source.config_file, source.settings), torch.device("meta"):
        like = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), trust_remote_code=False
        )
    with source.weights() as weights:
        reads = {k: partial(weights.read, k) for k in architecture.plain_targets(like, weights)}
        model = architecture.built(like, weights, Match({}, {**reads}), dtype)
    return model.to(device).eval()


def _is_causal(config: PreTrainedConfig) -> bool:
    """transformers would load BERT as a causal model, which then sees the tokens it predicts."""
    kind = type(config)
    is_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )
    is_listed = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return is_listed and not is_encoder and not config.is_encoder_decoder
