"""Prune the MLPs of a small transformer while it trains, and compare it with two dense ones.

    python examples/prune_transformer.py --json pruning.json

The model and the text are those of train_transformer.py. The runs see the same batches:
"dense" is the model as it is, "pruned" loses 75 % of the blocks of its MLPs, and "narrow" has
dense MLPs with as many weights as "pruned" keeps. It prints their held-out loss and speed.
"""

import argparse
import copy
import dataclasses
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from train_transformer import (
    Settings,
    Transformer,
    describe,
    learning_rate_factor,
    loss_of,
    read_text,
    shuffled_steps,
    split_text,
    validate,
)

import lineal

RUNS = ("dense", "pruned", "narrow")
DEFAULTS = Settings(width=1024, microbatches=1, steps=400, validate_every=40)
PRUNING_START, PRUNING_END = 0.1, 0.6
"""As shares of the run. The rest of it trains the packed layers."""
TIMING_ROUNDS, TIMED_CALLS = 5, 5


@dataclasses.dataclass(frozen=True)
class Pruning:
    sparsity: float = 0.75
    block: int = 128
    regrow: float = 0.0
    seed: int = 0


def build(name: str, settings: Settings, pruning: Pruning, device: torch.device) -> Transformer:
    torch.manual_seed(pruning.seed)
    with device:
        model = Transformer(settings)
        if name == "narrow":
            for block in model.blocks:
                hidden = round(block.mlp[1].out_features * (1 - pruning.sparsity))
                block.mlp[1] = nn.Linear(settings.width, hidden, bias=False)
                block.mlp[3] = nn.Linear(hidden, settings.width, bias=False)
    return model


def make_pruner(
    model: nn.Module, optimizer: torch.optim.Optimizer, steps: int, pruning: Pruning
) -> lineal.sparse.Pruner:
    return lineal.sparse.Pruner(
        model,
        optimizer,
        pruning.sparsity,
        pruning.block,
        start=int(PRUNING_START * steps),
        end=round(PRUNING_END * steps),
        include="blocks.*.mlp",
        regrow=pruning.regrow,
    )


def train(
    model: nn.Module, settings: Settings, pruning: Pruning | None, steps: Tensor, held_out: Tensor
) -> dict[int, float]:
    """The held-out loss by step."""
    optimizer = torch.optim.AdamW(
        model.parameters(), settings.learning_rate, betas=(0.9, 0.95), fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: learning_rate_factor(step, settings.steps)
    )
    pruner = None if pruning is None else make_pruner(model, optimizer, settings.steps, pruning)
    losses = {0: validate(model, held_out)}
    for step, microbatches in enumerate(steps, 1):
        for windows in microbatches:
            (loss_of(model, windows) / settings.microbatches).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if pruner is not None:
            pruner.step()
            if step == round(PRUNING_END * settings.steps):
                pruner.finish()
        if step % settings.validate_every == 0 or step == settings.steps:
            losses[step] = validate(model, held_out)
            print(f"step {step}, loss {losses[step]:.4f}", file=sys.stderr)
    return losses


def workloads(model: Transformer, windows: Tensor) -> dict[str, Callable[[], object]]:
    """Inference has bf16 weights, and training has fp32 ones under autocast."""
    served, tokens = copy.deepcopy(model).bfloat16().requires_grad_(False), windows[:, :-1].long()
    width = served.head[1].in_features
    x = torch.randn(*tokens.shape, width, dtype=torch.bfloat16, device=tokens.device)
    return {
        "MLPs forward": lambda: [block.mlp(x) for block in served.blocks],
        "model forward": lambda: served(tokens),
        "forward and backward": lambda: torch.autograd.grad(
            loss_of(model, windows), list(model.parameters())
        ),
    }


def milliseconds(models: dict[str, Transformer], windows: Tensor) -> dict[str, dict[str, float]]:
    """Eager medians. The models take turns, since a GPU's clock drifts."""
    synchronize = torch.cuda.synchronize if windows.is_cuda else torch.cpu.synchronize

    def sample(work: Callable[[], object]) -> float:
        work()
        synchronize()
        started = time.perf_counter()
        for _ in range(TIMED_CALLS):
            work()
        synchronize()
        return 1e3 * (time.perf_counter() - started) / TIMED_CALLS

    works = {name: workloads(model, windows) for name, model in models.items()}
    times: dict[str, dict[str, float]] = {name: {} for name in models}
    for kind in works["dense"]:
        rounds = [[sample(works[name][kind]) for name in models] for _ in range(TIMING_ROUNDS)]
        for name, samples in zip(models, zip(*rounds, strict=True), strict=True):
            times[name][kind] = statistics.median(samples)
    return times


def summary(model: Transformer, losses: dict[int, float], tokens: int) -> dict[str, Any]:
    weights = (p for block in model.blocks for p in block.mlp.parameters() if p.dim() > 1)
    rows = lineal.explain(copy.deepcopy(model).bfloat16(), tokens=tokens)
    return {
        "mlp_weights": sum(weight.numel() for weight in weights),
        "sparse_layers": {row.name: f"{row.blocks}; {row.kernel}" for row in rows if row.blocks},
        "validation_steps": list(losses),
        "validation_loss": list(losses.values()),
    }


def table(runs: dict[str, dict[str, Any]]) -> str:
    dense = runs["dense"]["milliseconds"]
    rows = [["run", "MLP weights", "held-out loss", *dense], ["---", *["---:"] * (2 + len(dense))]]
    for name, run in runs.items():
        speeds = [f"{ms:.2f} ms ({dense[k] / ms:.2f}x)" for k, ms in run["milliseconds"].items()]
        rows.append([name, f"{run['mlp_weights']:,}", f"{run['validation_loss'][-1]:.4f}", *speeds])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    defaults = dataclasses.asdict(DEFAULTS), dataclasses.asdict(Pruning())
    for name, value in (defaults[0] | defaults[1]).items():
        option = "--" + name.replace("_", "-")
        parser.add_argument(option, type=type(value), default=value, help=f"default: {value}")
    arguments = parser.parse_args(argv)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU; pass --device cpu, with a much smaller model")
    path = arguments.json
    if path is not None and (path.is_dir() or not path.parent.is_dir()):
        parser.error(f"--json cannot write {path}; name a file in a folder that exists")
    device, text = torch.device(arguments.device), read_text()
    try:
        settings = Settings(**{name: getattr(arguments, name) for name in defaults[0]})
        pruning = Pruning(**{name: getattr(arguments, name) for name in defaults[1]})
        training, held_out = split_text(text, settings, device)
        # A trial, so that bad settings fail before any training.
        trial = build("pruned", settings, pruning, device)
        make_pruner(trial, torch.optim.SGD(trial.parameters()), settings.steps, pruning)
    except ValueError as error:
        parser.error(str(error))

    steps, models, runs = shuffled_steps(training, settings, pruning.seed), {}, {}
    for name in RUNS:
        started = time.monotonic()
        models[name] = model = build(name, settings, pruning, device)
        losses = train(model, settings, pruning if name == "pruned" else None, steps, held_out)
        runs[name] = summary(model, losses, settings.sequences * settings.context)
        print(f"{name}: trained in {time.monotonic() - started:.1f} s", file=sys.stderr)
    for name, times in milliseconds(models, held_out[0]).items():
        runs[name]["milliseconds"] = times
    if path is not None:
        results = describe(settings, text, device) | {"pruning": dataclasses.asdict(pruning)}
        path.write_text(json.dumps(results | {"runs": runs}, indent=1) + "\n", encoding="utf-8")
    print(table(runs))


if __name__ == "__main__":
    main()
