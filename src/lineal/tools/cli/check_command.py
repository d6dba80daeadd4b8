"""Test every kernel on this GPU against the reference.

The first run compiles them, which takes about a minute.
"""

import argparse
from collections.abc import Sequence
from types import ModuleType

import torch

from lineal import kernels
from lineal.tools.bench import report
from lineal.tools.selftest.catalogue import PROBES
from lineal.tools.selftest.probes import Probe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none: CUDA_VISIBLE_DEVICES picks the GPU."""


def run(arguments: argparse.Namespace) -> int:
    device = torch.device("cuda")
    backend = kernels.backend(device) if torch.cuda.is_available() else None
    if backend is None:
        raise ValueError(
            "check needs an NVIDIA GPU of compute capability 8.0 or later, and torch "
            f"{torch.__version__} finds none; on other devices lineal runs its reference"
        )
    print(report.heading(report.new_report(report.describe_gpu(device))), flush=True)
    return check(PROBES, backend, device)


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
