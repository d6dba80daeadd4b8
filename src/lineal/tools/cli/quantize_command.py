"""Write a model as a quantized checkpoint in the compressed-tensors layout, one shard at a time.

It reads safetensors weights only, and needs no GPU.
"""

import argparse
import sys
import warnings
from collections import Counter
from pathlib import Path

from lineal.core.formats import FORMATS, require_choice
from lineal.core.recipe import Recipe
from lineal.model.explanation import explain
from lineal.tools.cli.try_command import quiet_transformers

_RECIPES = tuple(name for name in FORMATS if name != "none")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a model's Hugging Face name or folder")
    parser.add_argument("destination", metavar="DST", help="the folder to write")
    parser.add_argument(
        "--recipe",
        default="fp8",
        metavar="R",
        help=f"one of {', '.join(_RECIPES)} (default: %(default)s)",
    )
    parser.add_argument("--weight-only", action="store_true", help="leave activations unquantized")
    for option, purpose in (
        ("--skip", "modules to leave unquantized"),
        ("--include", "a head or router to quantize too"),
    ):
        parser.add_argument(
            option, action="append", default=[], metavar="GLOB", help=f"{purpose}; may be repeated"
        )
    parser.add_argument("--force", action="store_true", help="replace the model in DST")
    parser.add_argument("--revision", help="a branch, tag or commit of SRC on the hub")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the model code that comes with SRC"
    )


def run(arguments: argparse.Namespace) -> int:
    require_choice("recipe", arguments.recipe, _RECIPES)
    recipe = Recipe(arguments.recipe, weight_only=arguments.weight_only)
    with quiet_transformers():
        from lineal.tools.streaming import quantize_folder

        with warnings.catch_warnings(record=True) as caught:
            model = quantize_folder(
                arguments.source,
                arguments.destination,
                recipe,
                skip=arguments.skip,
                include=arguments.include,
                force=arguments.force,
                revision=arguments.revision,
                trust_remote_code=arguments.trust_remote_code,
            )
    for warning in caught:
        print(f"lineal quantize: warning: {warning.message}", file=sys.stderr)
    rows = explain(model)
    left = Counter(row.note.partition(";")[0] for row in rows if row.recipe is None)
    size = sum(path.stat().st_size for path in Path(arguments.destination).glob("*.safetensors"))
    print(
        f"Wrote {arguments.destination} ({size / 2**20:.1f} MiB): "
        f"{len(rows) - left.total()} of {len(rows)} layers in {recipe}."
    )
    for reason, count in left.items():
        print(f"Left alone ({count}): {reason}")
    return 0
