"""Peak memory of `lineal quantize` and `lineal.load` on the CPU. It needs Linux with glibc.

    python -m lineal.tools.bench.checkpoints

Each step runs in a new process. Its figure is the peak resident size, less the resident size
after the imports; pages of mapped files count.
"""

import argparse
import contextlib
import ctypes
import gc
import importlib
import io
import multiprocessing
import re
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from lineal.core.table import format_table
from lineal.model.loading import load
from lineal.tools.bench.checks import WrongResult

_IMPORTS = (
    "transformers.models.llama.modeling_llama",
    "lineal.tools.streaming",
    "lineal.tools.cli.main",
)
_HEADER = ("work", "layers", "read, MiB", "largest shard", "peak", "peak / shard", "peak / read")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 40])
    parser.add_argument("--width", type=int, default=1024, help="a multiple of 64")
    parser.add_argument("--shard-size", default="100MB")
    arguments = parser.parse_args(argv)
    rows = []
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory() as scratch:
            plain, quantized = Path(scratch, "plain"), Path(scratch, "quantized")
            _in_new_process(_write_model, plain, layers, arguments.width, arguments.shard_size)
            peak = _in_new_process(_peak_of, _quantize, plain, quantized)
            rows.append(_row("lineal quantize", layers, plain, peak))
            peak = _in_new_process(_peak_of, _load, quantized)
            rows.append(_row("lineal.load", layers, quantized, peak))
    print(format_table(_HEADER, sorted(rows, key=lambda row: row[0]), right=range(1, len(_HEADER))))


def _row(work: str, layers: int, folder: Path, peak: int) -> list[str]:
    shards = [path.stat().st_size for path in folder.glob("*.safetensors")]
    sizes = (f"{size / 2**20:.0f}" for size in (sum(shards), max(shards), peak))
    return [work, str(layers), *sizes, f"{peak / max(shards):.2f}", f"{peak / sum(shards):.2f}"]


def _in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _write_model(folder: Path, layers: int, width: int, shard_size: str) -> None:
    """A random model with the proportions of Llama-3-8B's layers."""
    transformers = importlib.import_module("transformers")
    config = transformers.LlamaConfig(
        vocab_size=4 * width,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=2,
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Drawing every weight anew would take longer than the work that is measured.
    values = torch.randn(config.vocab_size * width, dtype=torch.bfloat16)
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.copy_(values[: weight.numel()].view(weight.shape))
    model.save_pretrained(folder, max_shard_size=shard_size)


def _quantize(source: Path, destination: Path) -> None:
    command = importlib.import_module("lineal.tools.cli.main").main
    with contextlib.redirect_stdout(io.StringIO()):
        command(["quantize", "--traceback", str(source), str(destination)])


def _load(folder: Path) -> None:
    """Reads every tensor, so that none can stay behind in a file."""
    for key, tensor in load(folder).state_dict().items():
        held = tensor.operand.data if hasattr(tensor, "operand") else tensor
        if not held.view(torch.uint8).max():
            raise WrongResult(f"{key} was loaded as zeros")


def _peak_of(work: Callable[..., None], *arguments: Path) -> int:
    for name in _IMPORTS:
        importlib.import_module(name)
    # What the imports have freed would otherwise serve the work without being counted.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = _status_bytes("VmRSS")
    work(*arguments)
    return _status_bytes("VmHWM") - before


def _status_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


if __name__ == "__main__":
    main()
