"""The suite `shapes`: the precise rowwise matmul on shapes that are drawn, not chosen."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from lineal.tools.bench import matmul
from lineal.tools.bench.contest import Bench, Case
from lineal.tools.bench.matmul import Shape
from lineal.tools.bench.tables import Table

SEED = 0
COUNT = 40
MOST_TOKENS = 16384
SHARDS = (1, 8)
_KEY_VALUE_HEADS = 8


class Model(NamedTuple):
    width: int
    hidden: int
    heads: int
    head_width: int = 128


MODELS = {
    "Llama 3.2 1B": Model(2048, 8192, 32, 64),
    "Llama 3.2 3B": Model(3072, 8192, 24),
    "Llama 3 8B, Mistral 7B": Model(4096, 14336, 32),
    "Llama 3 70B": Model(8192, 28672, 64),
    "Qwen3 4B": Model(2560, 9728, 32),
    "Qwen3 8B": Model(4096, 12288, 32),
    "Qwen2.5 32B": Model(5120, 27648, 40),
    "Qwen2.5 72B": Model(8192, 29568, 64),
    "Mistral NeMo": Model(5120, 14336, 32),
    "Mistral Small 3": Model(5120, 32768, 32),
}


def layers(shards: int) -> list[tuple[int, int]]:
    """N and K of one rank's part of each projection, alone and merged with its neighbours."""
    found = set()
    for model in MODELS.values():
        queries = model.heads * model.head_width // shards
        keys, hidden = _KEY_VALUE_HEADS * model.head_width // shards, model.hidden // shards
        found |= {(n, model.width) for n in (queries, keys, queries + 2 * keys, hidden, 2 * hidden)}
        found |= {(model.width, k) for k in (queries, hidden)}
    return sorted(found)


def draw() -> list[Shape]:
    """One token count from each equal slice of the logarithmic range, with a layer for it."""
    # Of Python's generator, only random() is promised to stay the same in every version.
    uniform = random.Random(SEED).random
    shapes: list[Shape] = []
    while len(shapes) < COUNT:
        tokens = round(MOST_TOKENS ** ((len(shapes) + uniform()) / COUNT))
        choices = layers(SHARDS[len(shapes) % len(SHARDS)])
        shape = (tokens, *choices[int(uniform() * len(choices))])
        if shape not in (*shapes, *matmul.SHAPES):
            shapes.append(shape)
    return shapes


def measure(bench: Bench, shapes: Sequence[Shape] | None = None) -> list[Case]:
    products = {name: matmul.ROWWISE[name] for name in (*matmul.PRECISE_PEERS, "lineal")}
    return [matmul.measure_shape(bench, shape, "fp8", products) for shape in shapes or draw()]


def tables(cases: Sequence[Case]) -> list[Table]:
    title = "Rowwise FP8 matmul on drawn shapes, precise accumulation"
    peers = matmul.PRECISE_PEERS
    return [matmul.table(title, cases, [*peers, "lineal"], {"vs best peer": peers})]
