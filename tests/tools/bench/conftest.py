from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from lineal.tools.bench import (
    async_matmul,
    batches,
    compiled,
    decode,
    experts,
    integers,
    llama,
    lora,
    matmul,
    memory,
    mlp,
    model,
    parallel,
    processes,
    quantize,
    shapes,
    sparse,
    startup,
    step,
    timing,
)
from lineal.tools.bench.contest import Bench
from lineal.tools.bench.suites import SUITES

SIZES = mlp.Sizes(width=128, hidden=256, tokens=128, few_tokens=4)
LLAMA = llama.Shape("Llama", "llama", 80, 128, 256, 2, 1, layers=2, sequences=2, length=16)
QWEN = llama.Shape("Qwen", "qwen3", 80, 128, 256, 2, 1, 1, 3, 11, (("head_dim", 64),))
STEP = step.Sizes(2, 128, 16, [QWEN], sparse.Sizes(128, 4, 256, [0.75]))
MOE = {"moe_intermediate_size": 128, "num_experts": 2, "num_experts_per_tok": 2}
MOE_MODEL = llama.Shape("Qwen", "qwen3_moe", 80, 128, 128, 2, 1, 1, 2, 16, tuple(MOE.items()))
EXPERTS = experts.Sizes([experts.Shape("Qwen", 128, 128, 4, 2)], 64, 4, MOE_MODEL, "eager")
TINY = {
    "shapes": partial(shapes.measure, shapes=[(3, 128, 256), (130, 144, 128)]),
    "decode": partial(decode.measure, layers=[(128, 256)]),
    "batches": partial(batches.measure, layers=[(256, 256)], tokens=(1, 24)),
    "model": partial(model.measure, sizes=model.Sizes(LLAMA, 8, (2,))),
    "compiled": partial(compiled.measure, shape=LLAMA, backend="eager"),
    "startup": partial(startup.measure, shape=LLAMA),
    "matmul": partial(matmul.measure_rowwise, shapes=[(128, 256, 512), (1, 128, 256)]),
    "block": partial(matmul.measure_block, shapes=[(128, 256, 512)]),
    "quantize": partial(quantize.measure, shapes=[(128, 256)]),
    "mlp": partial(mlp.measure, sizes=SIZES),
    "memory": partial(memory.measure, sizes=SIZES),
    "async": partial(async_matmul.measure, sizes=async_matmul.Sizes(64, 128, 256)),
    "parallel": partial(parallel.measure, sizes=async_matmul.Sizes(16, 128, 256), ranks=2),
    "sparse": partial(sparse.measure, sizes=sparse.Sizes(128, 4, 256, [0.75], [0.0])),
    "lora": partial(lora.measure, shape=LLAMA._replace(layers=1)),
    "int8": partial(integers.measure, model=LLAMA._replace(layers=1), shapes=[(32, 128, 256)]),
    "step": partial(step.measure, sizes=STEP),
    "experts": partial(experts.measure, sizes=EXPERTS),
}


@pytest.fixture
def bench():
    """The CPU, with a clock on which every call takes 10 microseconds."""
    torch.manual_seed(0)
    return Bench(torch.device("cpu"), 2**15, timer=lambda calls, check, graph: lambda: 10.0)


@pytest.fixture
def suites(monkeypatch):
    """The real suites, on tiny shapes."""
    monkeypatch.setattr(timing, "HOST_CALLS", 1)
    for name, suite in SUITES.items():
        monkeypatch.setitem(SUITES, name, suite._replace(measure=TINY[name]))
    return SUITES


@pytest.fixture
def no_processes(monkeypatch):
    """Threads stand in for worker processes, so that they see what a test has patched."""
    monkeypatch.setattr(processes, "fresh_process", partial(ThreadPoolExecutor, 1))
    monkeypatch.setattr(startup, "_set_up", lambda *arguments: None)
