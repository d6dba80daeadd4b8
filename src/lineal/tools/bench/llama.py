"""transformers' Llama without embedding and head, and the work that the suites give it."""

import importlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lineal.tools.bench.checks import SEGMENT, Check, require_all, require_shape
from lineal.tools.bench.contest import Bench

OUTPUT_ERROR = 0.3
"""Through 8 layers FP8 differs from bf16 by about 0.1, and a dead piece by 1."""
GRADIENT_ERROR = 0.5
"""The same figures for gradients are up to 0.22, and 1."""
ROUNDS = 5
"""For a training step or a prefill, each of which is hundreds of launches already."""


class Sizes(NamedTuple):
    """The defaults are those of Llama 3 8B, with a quarter of its layers."""

    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    key_value_heads: int = 8
    layers: int = 8
    sequences: int = 4
    length: int = 2048
    cached_tokens: int = 128
    batches: tuple[int, ...] = (1, 16)

    def __str__(self) -> str:
        return f"{self.sequences} x {self.length} tokens"


SIZES = Sizes()


def decoder(sizes: Sizes, device: torch.device) -> Any:
    """transformers' Llama in bf16, with random weights and no head."""
    transformers = import_transformers()
    config = transformers.LlamaConfig(
        vocab_size=4,
        hidden_size=sizes.width,
        intermediate_size=sizes.hidden,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.key_value_heads,
        max_position_embeddings=max(sizes.length, sizes.cached_tokens + 1),
        initializer_range=sizes.width**-0.5,
    )
    with device:
        return transformers.AutoModel.from_config(config, dtype=torch.bfloat16)


def build(sizes: Sizes, device: torch.device) -> Any:
    """Each layer keeps the size of its input, so that the output depends on all of them."""
    model = decoder(sizes, device)
    model.embed_tokens.requires_grad_(False)
    for layer in model.layers:
        nn.init.normal_(layer.mlp.down_proj.weight, std=sizes.hidden**-0.5)
    return model


def training_step(model: nn.Module, x: Tensor, dy: Tensor) -> list[Tensor]:
    """The output and every gradient. No optimizer runs."""
    x = x.detach().requires_grad_()
    y = model(inputs_embeds=x, use_cache=False).last_hidden_state
    return [y.detach(), *torch.autograd.grad(y, [x, *_trained(model).values()], dy)]


def training_check(model: nn.Module, x: Tensor, dy: Tensor) -> Check:
    names = [f"the gradient of {name}" for name in ("x", *_trained(model))]
    return close_to(dict(zip(["the output", *names], training_step(model, x, dy), strict=True)))


@torch.no_grad()
def prefill(model: nn.Module, x: Tensor, *, cache: bool) -> list[Tensor]:
    return [model(inputs_embeds=x, use_cache=cache).last_hidden_state]


def filled_cache(bench: Bench, model: Any, sizes: Sizes, batch: int) -> Any:
    """A static cache of random keys and values, with room for one more token."""
    cache = import_transformers().StaticCache(model.config, max_cache_len=sizes.cached_tokens)
    shape = (batch, sizes.key_value_heads, sizes.cached_tokens - 1, sizes.width // sizes.heads)
    for index in range(sizes.layers):
        cache.update(bench.normal(*shape), bench.normal(*shape), index)
    return cache


@torch.no_grad()
def decode_step(model: nn.Module, x: Tensor, cache: Any) -> list[Tensor]:
    """One token for each sequence. The cache then steps back, so that every call is the same."""
    y = model(inputs_embeds=x, past_key_values=cache, use_cache=True).last_hidden_state
    torch._foreach_sub_([layer.cumulative_length for layer in cache.layers], 1)
    return [y]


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
    pieces = values.reshape(-1, rows, values.shape[-1] // SEGMENT, SEGMENT)
    return pieces.square().sum(3).sum(1).sqrt()


def _trained(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def import_transformers() -> Any:
    try:
        return importlib.import_module("transformers")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this suite needs transformers ({error}); run pip install '.[try]' in lineal's source"
        ) from error
