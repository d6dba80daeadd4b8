"""Parse the command line, run one command, and turn its errors into one line each."""

import argparse
import importlib
import os
import sys
from collections.abc import Iterable, Sequence

import torch

from lineal import __version__

COMMANDS = ("try", "quantize", "bench", "check")
"""Each has a module `<name>_command` with a docstring, `add_arguments` and `run`."""

_USER_ERRORS = (ValueError, OSError, ModuleNotFoundError, torch.OutOfMemoryError)
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # A command does not pay for the imports of the others.
    commands = words[:1] if words and words[0] in COMMANDS else COMMANDS
    arguments = _parser(commands).parse_args(words)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has enough. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except _USER_ERRORS as error:
        if arguments.traceback:
            raise
        message = " ".join(str(error).split())
        print(f"lineal {arguments.command}: error: {message}", file=sys.stderr)
        return 1
    return status


def _parser(commands: Iterable[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lineal", description="FP8, MXFP8 and INT8 linear layers for PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"lineal {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, title="commands")
    for name in commands:
        module = importlib.import_module(f"lineal.tools.cli.{name}_command")
        summary = (module.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.add_argument(
            "--traceback", action="store_true", help="show where an error came from"
        )
        subparser.set_defaults(run=module.run)
    return parser
