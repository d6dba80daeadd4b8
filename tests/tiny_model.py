"""Tiny random language models, built offline. As a script, it saves one to the folder given."""

import sys

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

START = 256
VOCABULARY = 257
POSITIONS = 160


def byte_tokenizer(adds_start=True):
    """One token a byte."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>"]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if adds_start:
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", START)]
        )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")


def tiny_model(kind="llama", **overrides):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": POSITIONS,
        "bos_token_id": START,
        "eos_token_id": START,
        # Large enough that the layers decide the predictions.
        "initializer_range": 0.1,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings | overrides)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save_tiny_model(folder, kind="llama", **overrides):
    tiny_model(kind, **overrides).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


if __name__ == "__main__":
    save_tiny_model(sys.argv[1])
