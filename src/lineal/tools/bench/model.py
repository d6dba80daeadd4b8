"""The suite `model`: prefill and decoding of a frozen Llama, with embedding and head."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lineal.tools.bench import llama
from lineal.tools.bench.changes import Change, converted, unchanged
from lineal.tools.bench.contest import ROUNDS, Bench, Case, Contender
from lineal.tools.bench.llama import CONVERTED, FUSED, LLAMA, PLAIN, Shape
from lineal.tools.bench.tables import Table, peak_memory, side_by_side
from lineal.tools.bench.timing import Call

SIDES: dict[str, Change] = {
    PLAIN: unchanged,
    CONVERTED: partial(converted, frozen=True),
    FUSED: partial(converted, fused=True, frozen=True),
}
DECODING = "decoding"


class Sizes(NamedTuple):
    shape: Shape = LLAMA
    cached_tokens: int = 128
    batches: tuple[int, ...] = (1, 16)


SIZES = Sizes()


def measure(bench: Bench, sizes: Sizes = SIZES) -> list[Case]:
    return [
        prefill(bench, sizes.shape, SIDES, cache=True),
        *(decoding(bench, batch, sizes) for batch in sizes.batches),
    ]


def tables(cases: Sequence[Case]) -> list[Table]:
    return [side_by_side("Llama: ms (speed against bf16)", cases, PLAIN, 1000), *peak_memory(cases)]


def prefill(
    bench: Bench,
    shape: Shape,
    ours: Mapping[str, Change],
    peers: Mapping[str, Change] = {},
    *,
    cache: bool,
) -> Case:
    tokens = llama.random_tokens(shape, bench.device)

    def work(model: nn.Module) -> Call:
        return partial(_predict, model, tokens, use_cache=cache)

    title = f"prefill{' into a cache' * cache}, {shape}"
    return _contest(bench, title, shape, work, ours, peers, graph=False)


def decoding(bench: Bench, batch: int, sizes: Sizes = SIZES) -> Case:
    shape = sizes.shape
    token = llama.random_tokens(shape._replace(sequences=batch, length=1), bench.device)
    size = (batch, shape.key_value_heads, sizes.cached_tokens - 1, shape.width // shape.heads)
    past = bench.normal(shape.layers, 2, *size)

    def work(model: nn.Module) -> Call:
        return partial(decode_step, model, token, filled_cache(model, past))

    title = f"{DECODING}, {shape.name}, batch {batch}"
    return _contest(bench, title, shape, work, SIDES, {}, graph=True)


def _contest(
    bench: Bench,
    title: str,
    shape: Shape,
    work: Callable[[nn.Module], Call],
    ours: Mapping[str, Change],
    peers: Mapping[str, Change],
    *,
    graph: bool,
) -> Case:
    plain = llama.build(shape, bench.device).eval()
    check = llama.close_to(dict(zip(("the output", "the logits"), work(plain)(), strict=True)))

    def prepare(change: Change) -> list[Call]:
        return [work(change(deepcopy(plain)))]

    contenders = [
        Contender(name, partial(prepare, change), check, name in ours, graph)
        for name, change in {**ours, **peers}.items()
    ]
    return bench.contest(title, contenders, ROUNDS if graph else llama.ROUNDS, weigh=True)


@torch.no_grad()
def _predict(model: Any, tokens: Tensor, **options: Any) -> list[Tensor]:
    """The logits of the next token, and the hidden states so that every position is checked."""
    hidden = model.model(tokens, **options).last_hidden_state
    return [hidden, model.lm_head(hidden[:, -1:])]


def filled_cache(model: Any, past: Tensor) -> Any:
    """A static cache of each layer's keys and values in `past`, with room for one more token."""
    cache = llama.import_transformers().StaticCache(model.config, max_cache_len=past.shape[-2] + 1)
    for index, (keys, values) in enumerate(past):
        cache.update(keys, values, index)
    return cache


def decode_step(model: nn.Module, token: Tensor, cache: Any) -> list[Tensor]:
    """One token for each sequence. The cache then steps back, so that every call is the same."""
    results = _predict(model, token, past_key_values=cache, use_cache=True)
    torch._foreach_sub_([layer.cumulative_length for layer in cache.layers], 1)
    return results
