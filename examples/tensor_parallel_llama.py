"""Train a small Hugging Face Llama with tensor parallelism and FP8, beside one process.

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel_llama.py

It takes one GPU for each process if there are that many, and CPUs otherwise. The first rank also
trains an unsharded copy on the same batches, and the run fails if their losses part.
"""

import argparse
import copy
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import LlamaConfig, LlamaForCausalLM

import lineal

HEADS = 24
"""2, 3, 4, 6 and 8 ranks can share them."""
SEQUENCES, CONTEXT = 8, 48


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--recipe", default="fp8", help="a format, or none (default: fp8)")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--width", type=int, default=384, help=f"a multiple of {2 * HEADS}")
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument("--transport", default="auto", choices=["auto", "distributed", "symmetric"])
    parser.add_argument(
        "--tolerance", type=float, default=0.02, help="of each step's loss (default: 0.02)"
    )
    arguments = parser.parse_args(argv)
    if "RANK" not in os.environ:
        parser.error("start it with torchrun --standalone --nproc-per-node 2")
    if arguments.steps < 1 or arguments.width < 1 or arguments.width % (2 * HEADS):
        parser.error(f"--steps must be positive, and --width a positive multiple of {2 * HEADS}")
    return arguments


def join_ranks(device_type: str | None) -> torch.device:
    gpus = torch.cuda.device_count()
    has_own_gpu = gpus >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(device_type or ("cuda" if has_own_gpu else "cpu"))
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % max(gpus, 1))
        torch.cuda.set_device(device)
    # NCCL refuses ranks that share a GPU.
    dist.init_process_group("nccl" if device.type == "cuda" and has_own_gpu else "gloo")
    return device


def llama(width: int) -> nn.Module:
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        max_position_embeddings=CONTEXT,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def batches(steps: int) -> Tensor:
    """Windows of the bytes of a module of the standard library. Every rank draws the same."""
    text = torch.tensor(list(Path(argparse.__file__).read_bytes()))
    starts = torch.randint(len(text) - CONTEXT, (steps, SEQUENCES, 1))
    return text[starts + torch.arange(CONTEXT)]


def train(model: nn.Module, data: Tensor) -> list[float]:
    """The same loop serves a sharded model and a whole one."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)
    losses = []
    for text in data:
        with torch.autocast(text.device.type, torch.bfloat16, enabled=text.is_cuda):
            loss = model(text, labels=text).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def compare(sharded: list[float], alone: list[float], tolerance: float) -> bool:
    print("step  sharded  one process")
    for step, (ours, theirs) in enumerate(zip(sharded, alone, strict=True)):
        print(f"{step:4}  {ours:7.4f}  {theirs:11.4f}")
    largest = (torch.tensor(sharded) / torch.tensor(alone) - 1).abs().max().item()
    matches = largest <= tolerance
    print(f"The losses {'match' if matches else 'part'}: they differ by at most {largest:.3%}.")
    return matches


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    device = join_ranks(arguments.device)
    is_first = dist.get_rank() == 0
    torch.manual_seed(0)
    data = batches(arguments.steps).to(device)
    model = lineal.convert(llama(arguments.width).to(device), arguments.recipe)
    alone = copy.deepcopy(model) if is_first else None

    # init_device_mesh would add NCCL to a gloo group.
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
    lineal.parallelize(model, mesh, sequence_parallel=True, transport=arguments.transport)
    if is_first:
        print(lineal.explain(model, tokens=SEQUENCES * CONTEXT))
    losses = train(model, data)
    lineal.parallel.check_signals()
    dist.destroy_process_group()
    return 0 if alone is None or compare(losses, train(alone, data), arguments.tolerance) else 1


if __name__ == "__main__":
    sys.exit(main())
