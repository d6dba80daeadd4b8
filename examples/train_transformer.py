"""Train one small byte-level transformer in bf16 and in each recipe, and record its losses.

    python examples/train_transformer.py --json curves.json
    python examples/plot_training.py curves.json --output curves.png

The text is the source of Python's standard library. Every run has fp32 master weights under
bf16 autocast. The recipes start from the weights of the run "bf16" and see its batches, so they
differ from it by quantization alone; "bf16-seed1" shows what a change of seed does.
With `--experts 8` each MLP is a mixture of experts.
"""

import argparse
import contextlib
import dataclasses
import hashlib
import json
import math
import platform
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lineal

FORMAT_VERSION = 1
RECIPES = ("fp8", "fp8-tensor", "fp8-block", "mxfp8", "mxfp8-ocp", "int8")
RUNS: dict[str, tuple[str | None, int]] = {
    "bf16": (None, 0),
    "bf16-seed1": (None, 1),
    **{recipe: (recipe, 0) for recipe in RECIPES},
}
"""The recipe and the seed of each run."""

HEAD_WIDTH = 64
RECENT_BYTES = 4
EXPERTS_A_TOKEN = 2
LEFT_OUT = {"site-packages", "dist-packages", "test", "encodings"}
"""Third-party code, tests that only some builds ship, and generated tables."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """By default a run reads the text about once, so it cannot overfit."""

    blocks: int = 4
    width: int = 512
    experts: int = 1
    context: int = 128
    sequences: int = 128
    microbatches: int = 2
    steps: int = 320
    learning_rate: float = 1e-3
    validate_every: int = 20
    validation_batches: int = 8

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if not 0 < value < math.inf:
                raise ValueError(f"{name} is {value}; pass a positive number")
        if self.width % HEAD_WIDTH:
            raise ValueError(f"width is {self.width}; pass a multiple of {HEAD_WIDTH}")


class Mixture(nn.Module):
    """Gated experts behind a router. Without a recipe, plain PyTorch computes them all."""

    recipe: str | None = None

    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.norm, self.router = nn.LayerNorm(width), nn.Linear(width, experts, bias=False)
        spread = (3 * width) ** -0.5
        self.gate_up = nn.Parameter(torch.randn(experts, 2 * width, width) * spread)
        self.down = nn.Parameter(torch.randn(experts, width, width) * spread)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(0, 1)
        logits = self.router(tokens).float()
        chosen, index = logits.topk(EXPERTS_A_TOKEN)
        weights = chosen.softmax(1)
        if self.recipe is not None:
            y = lineal.experts(tokens, self.gate_up, self.down, index, weights, recipe=self.recipe)
            return y.view_as(x)
        gate, up = torch.einsum("th,eih->tei", tokens, self.gate_up).chunk(2, 2)
        shares = torch.zeros_like(logits).scatter(1, index, weights).to(up.dtype)
        hidden = F.silu(gate) * up * shares[..., None]
        return torch.einsum("tei,ehi->th", hidden, self.down).view_as(x)


class Block(nn.Module):
    mlp: nn.Module

    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        if experts > 1:
            self.mlp = Mixture(width, experts)
            return
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, -1, HEAD_WIDTH)).unbind(2)
        q, k = (torch.addcmul(part * cos, part.flip(3), sin) for part in (q, k))
        heads = F.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True
        )
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class Transformer(nn.Module):
    """Each position starts from its last few bytes, so a short run need not learn to find them."""

    cos: Tensor
    sin: Tensor

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, settings.width // RECENT_BYTES)
        self.blocks = nn.ModuleList(
            Block(settings.width, settings.experts) for _ in range(settings.blocks)
        )
        self.head = nn.Sequential(nn.LayerNorm(settings.width), nn.Linear(settings.width, 256))
        # Rotary positions, which pair each feature of a head with its mirror image.
        rates = torch.logspace(0, -4, HEAD_WIDTH // 2)
        angles = torch.arange(settings.context)[:, None, None] * torch.cat([-rates, rates.flip(0)])
        self.register_buffer("cos", angles.cos().bfloat16(), persistent=False)
        self.register_buffer("sin", angles.sin().bfloat16(), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        recent = F.pad(tokens, (RECENT_BYTES - 1, 0)).unfold(1, RECENT_BYTES, 1)
        x = self.embedding(recent).flatten(2)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        logits: Tensor = self.head(x)
        return logits


def read_text() -> bytes:
    root = Path(sysconfig.get_path("stdlib"))
    packages = [path for path in root.iterdir() if path.is_dir() and path.name not in LEFT_OUT]
    files = [*root.glob("*.py"), *(file for path in packages for file in path.rglob("*.py"))]
    return b"".join(file.read_bytes() for file in sorted(files))


def split_text(text: bytes, settings: Settings, device: torch.device) -> tuple[Tensor, Tensor]:
    """Disjoint windows of bytes: the rows for training, and the batches for validation."""
    length, held_out = settings.context + 1, settings.validation_batches * settings.sequences
    if len(text) < 2 * held_out * length:
        raise ValueError(
            f"the text has {len(text)} bytes, and validation would take over half of them; "
            "lower --validation-batches, --sequences or --context"
        )
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, length, length)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    windows = windows[order].to(device)
    return windows[held_out:], windows[:held_out].view(-1, settings.sequences, length)


def shuffled_steps(windows: Tensor, settings: Settings, seed: int) -> Tensor:
    """[step, microbatch, sequence, byte]. No window repeats until all have been seen."""
    shape = (settings.steps, settings.microbatches, settings.sequences)
    count, generator = math.prod(shape), torch.Generator().manual_seed(seed)
    epochs = math.ceil(count / len(windows))
    order = torch.cat([torch.randperm(len(windows), generator=generator) for _ in range(epochs)])
    return windows[order[:count].view(shape).to(windows.device)]


def loss_of(model: nn.Module, windows: Tensor) -> Tensor:
    tokens = windows.long()
    with torch.autocast(tokens.device.type, torch.bfloat16):
        logits = model(tokens[:, :-1])
    return F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


@torch.no_grad()
def validate(model: nn.Module, batches: Tensor) -> float:
    loss = torch.stack([loss_of(model, batch) for batch in batches]).mean().item()
    if not math.isfinite(loss):
        raise FloatingPointError(f"the validation loss is {loss}; lower --learning-rate")
    return loss


def learning_rate_factor(step: int, steps: int) -> float:
    """Up over the first tenth, then down to zero, which takes the noise out of the last loss."""
    progress = (step + 0.5) / steps
    return min(progress / 0.1, (1 - progress) / 0.9)


def train(name: str, settings: Settings, training: Tensor, validation: Tensor) -> dict[str, Any]:
    recipe, seed = RUNS[name]
    torch.manual_seed(seed)
    model = Transformer(settings).to(training.device)
    if recipe is not None:
        lineal.fuse(lineal.convert(model.blocks, recipe))
        for module in model.modules():
            if isinstance(module, Mixture):
                module.recipe = recipe
    optimizer = torch.optim.AdamW(
        model.parameters(), settings.learning_rate, betas=(0.9, 0.95), fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: learning_rate_factor(step, settings.steps)
    )

    training_losses = torch.zeros(settings.steps, device=training.device)
    validation_losses = {}
    for step, microbatches in enumerate(shuffled_steps(training, settings, seed)):
        # Each weight is quantized once for the validation and all the microbatches of a step.
        with contextlib.nullcontext() if recipe is None else lineal.reuse_weights(model):
            if step % settings.validate_every == 0:
                validation_losses[step] = validate(model, validation)
                print(f"{name}: step {step}, loss {validation_losses[step]:.4f}", file=sys.stderr)
            for windows in microbatches:
                loss = loss_of(model, windows) / settings.microbatches
                loss.backward()
                training_losses[step] += loss.detach()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    validation_losses[settings.steps] = validate(model, validation)
    return {
        "recipe": recipe,
        "seed": seed,
        "training_loss": [round(loss, 5) for loss in training_losses.tolist()],
        "validation_steps": list(validation_losses),
        "validation_loss": list(validation_losses.values()),
    }


def describe(settings: Settings, text: bytes, device: torch.device) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "settings": dataclasses.asdict(settings),
        "text": {"bytes": len(text), "sha256": hashlib.sha256(text).hexdigest()},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "versions": {
            "lineal": lineal.__version__,
            "torch": torch.__version__,
            "Python": platform.python_version(),
        },
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", type=Path, required=True, help="written after every run")
    parser.add_argument("--runs", nargs="+", choices=RUNS, help="default: all that the model takes")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    defaults = dataclasses.asdict(Settings())
    for name, value in defaults.items():
        option = "--" + name.replace("_", "-")
        parser.add_argument(option, type=type(value), default=value, help=f"default: {value}")
    arguments = parser.parse_args(argv)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU; pass --device cpu, with a much smaller model")
    if arguments.json.is_dir() or not arguments.json.parent.is_dir():
        parser.error(f"--json cannot write {arguments.json}; name a file in a folder that exists")
    device, text = torch.device(arguments.device), read_text()
    try:
        settings = Settings(**{name: getattr(arguments, name) for name in defaults})
        training, validation = split_text(text, settings, device)
    except ValueError as error:
        parser.error(str(error))

    results: dict[str, Any] = describe(settings, text, device) | {"runs": {}}
    usual = [name for name in RUNS if settings.experts == 1 or name != "fp8-tensor"]
    for name in arguments.runs or usual:
        started = time.monotonic()
        results["runs"][name] = run = train(name, settings, training, validation)
        arguments.json.write_text(json.dumps(results) + "\n", encoding="utf-8")
        loss, seconds = run["validation_loss"][-1], time.monotonic() - started
        print(f"{name}: final validation loss {loss:.4f} after {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
