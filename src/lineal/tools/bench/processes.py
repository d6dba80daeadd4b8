"""Fresh processes, for work that must not share a CUDA context or a warm cache."""

import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore
from torch.multiprocessing.spawn import spawn

from lineal.collectives.agreement import from_every_rank
from lineal.collectives.groups import peers_of
from lineal.parallel.choice import SHARED_CARD
from lineal.tools.bench.checks import Check, WrongResult

_PEER_LIMIT = timedelta(minutes=2)
"""A peer may be late by as long as it takes to compile a kernel."""


def fresh_process() -> Executor:
    """It starts at the first job. An error arrives with its traceback, and a crash as an error."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def on_ranks(
    work: Callable[[torch.device], Any], ranks: int, device_type: str, seconds: float
) -> Any:
    """Run `work` in a process for each rank of a new default group, and give the first's result.

    Ranks take the visible GPUs in turn. After `seconds` they are killed.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, deadline = Path(name), time.monotonic() + seconds
        context = spawn(_serve, (work, ranks, device_type, folder), ranks, join=False)
        try:
            while not context.join(max(deadline - time.monotonic(), 0)):
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"the {ranks} ranks had not finished after {seconds:g} s")
        finally:
            for process in context.processes:
                process.kill()
        result, complaint = json.loads((folder / "outcome.json").read_text(encoding="utf-8"))
    if complaint is not None:
        raise WrongResult(complaint)
    return result


def on_all_ranks(check: Check) -> Check:
    """One rank's wrong result fails all, so that they go on together."""

    def shared(results: Any) -> None:
        complaint = ""
        try:
            check(results)
        except WrongResult as error:
            complaint = f"on rank {dist.get_rank()}, {error}"
        if any(complaints := from_every_rank(complaint, peers_of(None))):
            raise WrongResult(next(filter(None, complaints)))

    return shared


def _serve(
    rank: int, work: Callable[[torch.device], Any], ranks: int, device_type: str, folder: Path
) -> None:
    device, backend = torch.device(device_type), "gloo"
    if device_type == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if ranks <= torch.cuda.device_count():
            backend = "nccl"
        else:
            os.environ[SHARED_CARD] = "1"
    store = FileStore(str(folder / "store"), ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=_PEER_LIMIT)
    outcome: tuple[Any, str | None]
    try:
        outcome = work(device), None
    except WrongResult as error:
        outcome = None, str(error)
    if rank == 0:
        (folder / "outcome.json").write_text(json.dumps(outcome), encoding="utf-8")
    dist.destroy_process_group()
