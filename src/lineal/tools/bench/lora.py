"""The suite `lora`: a whole training step of peft's LoRA on a Llama, frozen and in bf16."""

import importlib
from collections.abc import Sequence
from typing import Any

from torch import nn

from lineal.tools.bench import llama, training
from lineal.tools.bench.changes import Change, converted, fuse_whole, unchanged
from lineal.tools.bench.contest import CONTROL, Bench, Case
from lineal.tools.bench.llama import LLAMA, PLAIN, Shape
from lineal.tools.bench.memory import held_bytes
from lineal.tools.bench.tables import Table, peak_memory, ratio_cell, row_name, speedup, time_cell

ADAPTED, FUSED = "bf16, adapt's passes", "lineal fp8, adapt, fused"
"""The first has the cheaper adapter too, so that a ratio to it shows what FP8 and fusion give."""
RANK = 16


def measure(bench: Bench, shape: Shape = LLAMA) -> list[Case]:
    try:
        importlib.import_module("peft")
    except ModuleNotFoundError as error:
        return [{"name": "", "entries": {PLAIN: {"status": "missing", "reason": str(error)}}}]
    return [step(bench, shape, autocast=autocast) for autocast in (False, True)]


def tables(cases: Sequence[Case]) -> list[Table]:
    timed = [
        Table(
            case["name"],
            ["layers", "µs", f"vs {PLAIN}", f"vs {ADAPTED}", "weight memory"],
            [
                [
                    row_name(case, name),
                    time_cell(entry),
                    *(ratio_cell(speedup(case, name, [peer])) for peer in (PLAIN, ADAPTED)),
                    f"{entry['bytes'] / first['bytes']:.3f}",
                ]
                for name, entry in case["entries"].items()
            ],
        )
        for case in cases
        if (first := next(iter(case["entries"].values())))["status"] == "ok"
    ]
    return [*timed, *peak_memory(cases)]


def step(bench: Bench, shape: Shape = LLAMA, *, autocast: bool = False) -> Case:
    """With `autocast` the adapters are in fp32, as peft makes them by default."""
    peft = importlib.import_module("peft")
    # By default one half of an adapter starts at zero, and the other's gradient with it.
    adapters = peft.LoraConfig(
        r=RANK, lora_alpha=RANK, target_modules="all-linear", init_lora_weights=False
    )
    plain = llama.build(shape, bench.device)
    model = peft.get_peft_model(plain, adapters, autocast_adapter_dtype=autocast)
    title = f"LoRA step, {shape}, {'fp32 adapters under autocast' if autocast else 'bf16 adapters'}"
    sides: dict[str, Change] = {PLAIN: unchanged, ADAPTED: _adapted, FUSED: _fused}
    tokens = llama.random_tokens(shape, bench.device)
    case, steps = training.contest(bench, title, model, tokens, sides, autocast=autocast)
    for name, entry in case["entries"].items():
        entry["bytes"] = held_bytes(steps[next(iter(steps)) if name == CONTROL else name].model)
    return case


def _adapted(model: nn.Module) -> Any:
    return importlib.import_module("lineal.integrations.peft").adapt(model)


def _fused(model: nn.Module) -> nn.Module:
    return fuse_whole(_adapted(converted(model, frozen=True)), loss=True)
