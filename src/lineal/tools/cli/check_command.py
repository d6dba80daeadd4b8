"""Test every kernel on this GPU against the reference, and the exchanges between all visible GPUs.

The first run compiles the kernels, which takes about a minute.
"""

import argparse
from collections.abc import Sequence
from types import ModuleType

import torch
from torch.multiprocessing.spawn import ProcessException

from lineal import kernels
from lineal.tools.bench import report
from lineal.tools.bench.processes import on_ranks
from lineal.tools.selftest.catalogue import PROBES
from lineal.tools.selftest.exchanges import run_probes
from lineal.tools.selftest.probes import Probe

_RANKS_SECONDS = 180


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ranks",
        type=int,
        metavar="N",
        help="processes for the exchanges, or 1 to leave those out (default: one for each GPU)",
    )


def run(arguments: argparse.Namespace) -> int:
    device = torch.device("cuda")
    backend = kernels.backend(device) if torch.cuda.is_available() else None
    if backend is None:
        raise ValueError(
            "check needs an NVIDIA GPU of compute capability 8.0 or later, and torch "
            f"{torch.__version__} finds none; on other devices lineal runs its reference"
        )
    print(report.heading(report.new_report(report.describe_gpu(device))), flush=True)
    ranks = torch.cuda.device_count() if arguments.ranks is None else arguments.ranks
    return check(PROBES, backend, device) or (check_ranks(ranks, device) if ranks > 1 else 0)


def check_ranks(ranks: int, device: torch.device) -> int:
    """The same for the exchanges. A hang or a crash is a finding too."""
    try:
        passed = on_ranks(run_probes, ranks, device.type, _RANKS_SECONDS)
    except (TimeoutError, ProcessException) as error:
        print(f"FAILED  the next check: {str(error).strip().splitlines()[-1]}")
        passed = [False]
    if all(passed):
        print(f"All {len(passed)} checks of {ranks} ranks passed.")
    else:
        print(
            "Do not trust tensor parallelism on this machine. NCCL_P2P_DISABLE=1 keeps GPUs out "
            "of each other's memory, which you can check the same way."
        )
    return int(not all(passed))


def check(probes: Sequence[Probe], backend: ModuleType, device: torch.device) -> int:
    """Print a line for each probe, and return the exit status."""
    failures = 0
    for probe in probes:
        try:
            probe.launch(backend, device)()
        except Exception as error:  # A kernel that does not compile is a finding too.
            failures += 1
            reason = " ".join(f"{type(error).__name__}: {error}".split())
            print(f"FAILED  {probe}: {reason}", flush=True)
        else:
            print(f"ok      {probe}", flush=True)
    if failures:
        print(
            f"{failures} of {len(probes)} checks failed; do not trust lineal on this machine. "
            "LINEAL_KERNELS=portable selects simpler kernels, which you can check the same way."
        )
    else:
        print(f"All {len(probes)} checks passed.")
    return int(failures > 0)
