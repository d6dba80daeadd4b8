"""Measure what each recipe costs in accuracy, and gains in memory and speed, on a language model.

It runs no code from the model's repository, and reads safetensors weights only.
"""

import argparse
import contextlib
import importlib.util
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from lineal.core.formats import FORMATS, require_choice

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DEFAULT_RECIPES = ("fp8", "int8")
_EXTRA_PACKAGES = ("transformers", "safetensors", "tqdm")
_NOISY_LOGGERS = ("torchao", "torch.utils._pytree")
"""transformers imports torchao if it is installed, which warns of things that lineal never uses."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        default=DEFAULT_MODEL,
        metavar="MODEL",
        help="a causal language model's Hugging Face name or folder (default: %(default)s)",
    )
    parser.add_argument(
        "--recipe",
        action="extend",
        nargs="+",
        metavar="R",
        help=f"one or more of {', '.join(FORMATS)} (default: {' '.join(_DEFAULT_RECIPES)})",
    )
    parser.add_argument(
        "--skip",
        action="extend",
        nargs="+",
        default=[],
        metavar="GLOB",
        help="modules to leave unquantized, such as the worst layers of an earlier run",
    )
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="a UTF-8 or UTF-16 text to evaluate on (default: Python's language reference)",
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is a GPU)")
    parser.add_argument(
        "--tokens",
        type=int,
        default=2048,
        metavar="N",
        help="evaluate on at most this many tokens of the text (default: %(default)s)",
    )
    parser.add_argument(
        "--sequence-length",
        type=int,
        metavar="N",
        help="tokens in each sequence (default: 512, or the model's limit if that is lower)",
    )
    parser.add_argument(
        "--speed-tokens",
        type=int,
        default=4096,
        metavar="N",
        help="tokens in a prefill or training step, for the speed figures (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, which lists every layer")


def run(arguments: argparse.Namespace) -> int:
    recipes = list(dict.fromkeys(arguments.recipe or _DEFAULT_RECIPES))
    for recipe in recipes:
        require_choice("recipe", recipe, tuple(FORMATS))
    device = _device(arguments.device)
    with quiet_transformers():
        from lineal.tools.evaluation import rendering
        from lineal.tools.evaluation.report import evaluate

        report = evaluate(
            arguments.model,
            recipes,
            text_file=arguments.text,
            device=device,
            tokens=arguments.tokens,
            sequence_length=arguments.sequence_length,
            speed_tokens=arguments.speed_tokens,
            timed=device.type == "cuda",
            skip=arguments.skip,
        )
    print(rendering.as_json(report) if arguments.json else rendering.as_text(report))
    return 0


def _device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if name not in available:
        raise ValueError(f"torch has no device {name!r} here; use {' or '.join(available)}")
    return torch.device(name)


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Import transformers, and keep whatever a library prints out of the command's output."""
    _require_extra()
    for name in _NOISY_LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)
    with contextlib.redirect_stdout(sys.stderr):
        from lineal.tools.evaluation.loading import quieten_transformers

        quieten_transformers()
        yield


def _require_extra() -> None:
    missing = [name for name in _EXTRA_PACKAGES if importlib.util.find_spec(name) is None]
    if missing:
        raise ModuleNotFoundError(
            f'this command needs {", ".join(missing)}; install lineal with its "try" extra, as '
            "with pip install '.[try]' in its source folder"
        )
