"""Fine-tune a language model with LoRA on frozen FP8 weights, then merge, save and reopen it.

    python examples/finetune_lora.py --output tuned

The text is Python's language reference. Its last tenth is held out, and gives the losses printed.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

import lineal
from lineal.integrations.peft import adapt
from lineal.integrations.transformers import LinealConfig


@torch.no_grad()
def held_out_loss(model: Any, windows: Tensor) -> float:
    return float(model.eval()(windows, labels=windows).loss)


def train(model: Any, windows: Tensor, arguments: argparse.Namespace) -> None:
    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(adapters, arguments.learning_rate)
    model.train()
    for step in range(1, arguments.steps + 1):
        batch = windows[torch.randint(len(windows), (arguments.sequences,))]
        # peft keeps the adapters in fp32, and autocast runs their matmuls in bf16.
        with torch.autocast(batch.device.type, torch.bfloat16):
            loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"step {step}: training loss {loss.item():.3f}", flush=True)


def main(argv: list[str] | None = None) -> dict[str, float]:
    arguments = parse(argv)
    torch.manual_seed(0)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer.encode("\n".join(topics.values()), verbose=False))
    windows = tokens.unfold(0, arguments.length, arguments.length).to(arguments.device)
    training, rest = windows.tensor_split([len(windows) * 9 // 10])
    held_out = rest[:: max(len(rest) // arguments.sequences, 1)]

    # For a checkpoint that is in FP8 already, this is lineal.load(name, device).
    base = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model,
        dtype=torch.bfloat16,
        device_map=arguments.device,
        quantization_config=LinealConfig(arguments.recipe),
    )
    losses = {"frozen": held_out_loss(base, held_out)}
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model: Any = adapt(peft.get_peft_model(base, config))
    train(model, training, arguments)
    losses["with adapters"] = held_out_loss(model, held_out)

    lineal.save(model.merge_and_unload(), arguments.output)
    losses["merged"] = held_out_loss(lineal.load(arguments.output, arguments.device), held_out)
    for name, loss in losses.items():
        print(f"held-out loss, {name}: {loss:.3f}")
    return losses


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, required=True, help="a new folder for the result")
    parser.add_argument("--recipe", default="fp8")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--sequences", type=int, default=8)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    arguments = parser.parse_args(argv)
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists; name a new folder")
    return arguments


if __name__ == "__main__":
    main()
