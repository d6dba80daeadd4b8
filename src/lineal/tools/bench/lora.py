"""The suite `lora`: a peft LoRA step on a Llama decoder layer, frozen and in bf16."""

import importlib
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lineal.model.conversion import convert
from lineal.model.explanation import explain
from lineal.model.freezing import freeze
from lineal.model.fusion.modules import fuse
from lineal.tools.bench import llama
from lineal.tools.bench.checks import SEGMENT, Check, require_all
from lineal.tools.bench.contest import CONTROL, Bench, Case, Contender
from lineal.tools.bench.memory import _storage_bytes
from lineal.tools.bench.tables import Table, ratio_cell, speedup, time_cell

PEFT, ADAPTED = "bf16", "bf16, adapt's passes"
"""The second has the cheaper adapter too, so that a ratio to it shows what FP8 alone gives."""
LAYER_ERROR = 0.4
"""Through a whole decoder layer FP8 differs from bf16 by about 0.12, and a dead tile by 1."""
_ADAPTERS = {"bf16 adapters": False, "fp32 adapters under autocast": True}


class Sizes(NamedTuple):
    """The defaults are those of Llama-3-8B."""

    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    key_value_heads: int = 8
    sequences: int = 4
    length: int = 2048
    rank: int = 16


SIZES = Sizes()


def measure(bench: Bench, sizes: Sizes = SIZES) -> list[Case]:
    try:
        model = _with_adapters(sizes, bench.device)
    except ModuleNotFoundError as error:
        return [{"name": "", "entries": {PEFT: {"status": "missing", "reason": str(error)}}}]
    x, dy = (bench.normal(sizes.sequences, sizes.length, sizes.width) for _ in range(2))
    models = _contenders(model)
    cases = []
    for adapters, autocast in _ADAPTERS.items():
        for weight in (weight for model in models.values() for weight in _trained(model)):
            weight.data = weight.data.to(torch.float32 if autocast else torch.bfloat16)
        steps = {name: partial(_step, model, x, dy, autocast) for name, model in models.items()}
        check = _close_to(steps[PEFT]())
        contenders = [
            Contender(
                name,
                partial(list, [step]),
                check,
                ours=name != PEFT,
                graph=False,
                bytes=_storage_bytes([*models[name].parameters(), *models[name].buffers()]),
            )
            for name, step in steps.items()
        ]
        cases.append(bench.contest(f"{x.shape[:2].numel()} tokens, eager, {adapters}", contenders))
    return cases


def tables(cases: Sequence[Case]) -> list[Table]:
    return [
        Table(
            f"LoRA on a Llama decoder layer, forward and backward: {case['name']}",
            ["layers", "µs", f"vs {PEFT}", f"vs {ADAPTED}", "weight memory"],
            [
                [
                    f"{PEFT} ({CONTROL})" if name == CONTROL else name,
                    time_cell(entry),
                    *(ratio_cell(speedup(case, name, [peer])) for peer in (PEFT, ADAPTED)),
                    f"{entry['bytes'] / case['entries'][PEFT]['bytes']:.3f}",
                ]
                for name, entry in case["entries"].items()
            ],
        )
        for case in cases
        if case["entries"][PEFT]["status"] == "ok"
    ]


def _with_adapters(sizes: Sizes, device: torch.device) -> Any:
    """One decoder layer, with an adapter on each of its seven linear layers."""
    peft = importlib.import_module("peft")
    one_layer = llama.Sizes(*sizes[:4], layers=1, length=sizes.length, cached_tokens=0)
    model = llama.decoder(one_layer, device)
    model.norm, model.config.use_cache = nn.Identity(), False
    # By default one half of an adapter starts at zero, and the other's gradient with it.
    adapters = peft.LoraConfig(
        r=sizes.rank, lora_alpha=sizes.rank, target_modules="all-linear", init_lora_weights=False
    )
    return peft.get_peft_model(model, adapters)


def _contenders(model: Any) -> dict[str, nn.Module]:
    integration = importlib.import_module("lineal.integrations.peft")
    adapted = integration.adapt(deepcopy(model))
    frozen = freeze(convert(deepcopy(model), "fp8"))
    fused = fuse(integration.adapt(deepcopy(frozen)))
    if any(explain(fused).norms.values()):
        raise RuntimeError(
            f"a norm is not fused, so the time would be mislabelled:\n{explain(fused)}"
        )
    return {
        PEFT: model,
        ADAPTED: adapted,
        "lineal fp8": frozen,
        "lineal fp8, adapt": integration.adapt(deepcopy(frozen)),
        "lineal fp8, adapt, fused": fused,
    }


def _trained(model: nn.Module) -> list[Tensor]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def _step(model: nn.Module, x: Tensor, dy: Tensor, autocast: bool) -> list[Tensor]:
    """The output, the input's gradient as for a layer amid others, and the adapters' gradients."""
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        y = model(inputs_embeds=x).last_hidden_state
    return [y.detach(), *torch.autograd.grad(y, [x, *_trained(model)], dy)]


def _close_to(expected: Sequence[Tensor]) -> Check:
    """Activations are compared in short pieces, and an adapter's gradient as a whole."""

    def check(results: Sequence[Tensor]) -> None:
        for index, (got, want) in enumerate(zip(results, expected, strict=True)):
            shape = (-1, SEGMENT) if want.dim() == 3 else (1, -1)
            error, size = (x.reshape(shape).norm(dim=1) for x in (got.float() - want, want.float()))
            require_all(
                error <= LAYER_ERROR * size,
                f"pieces of result {index} differ from bf16 by more than {LAYER_ERROR:.0%}",
            )

    return check
