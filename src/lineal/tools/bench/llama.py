"""transformers' Llama and its like with random weights, and how they are held to bf16's results."""

import importlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lineal.tools.bench.checks import SEGMENT, Check, require_all, require_shape

PLAIN, CONVERTED, FUSED = "bf16", "lineal fp8", "lineal fp8, fused"
OUTPUT_ERROR = 0.3
"""Through 8 layers FP8 differs from bf16 by about 0.1, and a dead piece by 1."""
GRADIENT_ERROR = 0.5
"""The same figures for gradients are up to 0.22, and 1."""
ROUNDS = 5
"""For a training step or a prefill, each of which is hundreds of launches already."""


class Shape(NamedTuple):
    name: str
    architecture: str
    vocabulary: int
    width: int
    hidden: int
    heads: int
    key_value_heads: int
    layers: int
    sequences: int
    length: int = 2048
    extras: tuple[tuple[str, Any], ...] = ()
    """Other entries of the config."""

    def __str__(self) -> str:
        return f"{self.name}, {self.sequences} x {self.length} tokens"


# A quarter of the layers and of the vocabulary, so that every part keeps its share of the time.
LLAMA = Shape("Llama 3 8B", "llama", 32064, 4096, 14336, 32, 8, layers=8, sequences=4)
QWEN2 = Shape("Qwen2.5 1.5B", "qwen2", 38000, 1536, 8960, 12, 2, layers=7, sequences=2)
QWEN3 = Shape(
    *("Qwen3 4B", "qwen3", 37984, 2560, 9728, 32, 8),
    layers=9,
    sequences=3,
    length=1531,
    extras=(("head_dim", 128),),
)


def build(shape: Shape, device: torch.device) -> Any:
    """A causal language model in bf16. Each layer keeps the size of its input, so that the output
    depends on all of them."""
    transformers = import_transformers()
    config = transformers.AutoConfig.for_model(
        shape.architecture,
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_value_heads,
        initializer_range=shape.width**-0.5,
        use_cache=False,
        **dict(shape.extras),
    )
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    nn.init.normal_(model.get_input_embeddings().weight)
    for name, weight in model.named_parameters():
        if "down_proj" in name:
            nn.init.normal_(weight, std=shape.hidden**-0.5)
    return model.train()


def random_tokens(shape: Shape, device: torch.device) -> Tensor:
    return torch.randint(shape.vocabulary, (shape.sequences, shape.length), device=device)


def close_to(expected: dict[str, Tensor]) -> Check:
    """Holds each tile of a weight's gradient, and each piece of any other row, close to bf16's."""

    def check(results: Sequence[Tensor]) -> None:
        for got, (name, want) in zip(results, expected.items(), strict=True):
            require_shape(name, got, want)
            limit = GRADIENT_ERROR if "gradient" in name else OUTPUT_ERROR
            require_all(
                piece_norms(got.float() - want) <= limit * piece_norms(want.float()),
                f"pieces of {name} differ from bf16 by more than {limit:.0%}",
            )

    return check


def piece_norms(values: Tensor) -> Tensor:
    rows = math.gcd(len(values), SEGMENT) if values.dim() == 2 else 1
    columns = values.shape[-1] if values.shape[-1] % SEGMENT else SEGMENT
    pieces = values.reshape(-1, rows, values.shape[-1] // columns, columns)
    return pieces.square().sum(3).sum(1).sqrt()


def trained(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def import_transformers() -> Any:
    try:
        return importlib.import_module("transformers")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this suite needs transformers ({error}); run pip install '.[try]' in lineal's source"
        ) from error
