"""Run a function on several real processes, which form a gloo group on the loopback interface.

    def sums(me, start):                      # at module level; `me` has rank, size and device
        return all_reduce(torch.tensor(start + me.rank, device=me.device)).item()

    @ranks.every_size
    def test_sums(size):
        assert ranks.run(sums, size, 0) == [sum(range(size))] * size

The group is torch's default one. Processes are shared between tests, so a function leaves no
collective unmatched and no setting changed. After a failure they are replaced.
"""

import atexit
import contextlib
import gc
import importlib.util
import io
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import shutil
import sys
import tempfile
import threading
import time
import traceback
import types
from datetime import timedelta
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

SIZES = (2, 3, 4)
TIME_LIMIT = 240.0
"""Seconds for one call, which may have to compile on a busy machine."""
GRACE = 3.0
"""Seconds for the other ranks to answer once one has failed. They may be waiting for it."""

ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
}
PRELOADED = ["pytest", "lineal", "torch._dynamo", "torch.distributed.tensor"]
PRELOADED_IF_IN_USE = ["transformers.modeling_utils", "peft"]


def sharing(size, device="cpu"):
    """The mark with which `--dist loadgroup` keeps a pool's tests in one worker."""
    return pytest.mark.xdist_group(f"ranks-{size}-{torch.device(device).type}")


def at_sizes(*sizes):
    """Parametrize a test's `size`."""
    return pytest.mark.parametrize("size", [pytest.param(n, marks=sharing(n)) for n in sizes])


every_size = at_sizes(*SIZES)


def on_one_gpu(test):
    """Mark a test that calls `run(function, 2, device="cuda")`."""
    return pytest.mark.gpu(sharing(2, "cuda")(test))


class Rank(NamedTuple):
    rank: int
    size: int
    device: torch.device


class RankError(Exception):
    """A rank raised, died or gave no answer in time."""


class Pool:
    """Processes of one's own, for a test that harms them: `with Pool(2) as pool: ...`.

    With `device="cuda"` every rank uses cuda:0. gloo gives up on a peer after `timeout` seconds.
    NCCL refuses two ranks on one card, so `backend="nccl"` is for a size of 1.
    """

    def __init__(self, size, device="cpu", timeout=TIME_LIMIT, backend="gloo"):
        on_gpu = torch.device(device).type == "cuda"
        device = torch.device("cuda:0" if on_gpu else "cpu")
        context = multiprocessing.get_context("spawn") if on_gpu else _forking_context()
        self._folder = tempfile.TemporaryDirectory(prefix="ranks-")
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (Rank(rank, size, device), theirs, self._folder.name, timeout, backend)
            process = context.Process(target=_serve, args=arguments)
            with mock.patch.dict(os.environ, ENVIRONMENT):
                process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        # Registered last, so it runs before multiprocessing waits for its children.
        atexit.register(self.close)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    @property
    def is_open(self):
        return bool(self._processes)

    def run(self, function, *args, limit=TIME_LIMIT, **kwargs):
        """Each rank's result of `function(me, *args, **kwargs)`, with tensors on the CPU."""
        outcomes = self.outcomes(function, *args, limit=limit, grace=GRACE, **kwargs)
        failures = [str(outcome) for outcome in outcomes if isinstance(outcome, RankError)]
        if failures:
            raise RankError("\n".join(failures))
        return outcomes

    def outcomes(self, function, *args, limit=TIME_LIMIT, grace=TIME_LIMIT, **kwargs):
        """As `run`, but a rank that failed gives a RankError in place of its result."""
        module = function.__module__
        request = (module, sys.modules[module].__file__, _dumps((function, args, kwargs)))
        healthy = False
        try:
            for pipe in self._pipes:
                # A rank that has died is reported with the others' outcomes.
                with contextlib.suppress(ConnectionError):
                    pipe.send(request)
            outcomes = self._collect(limit, grace)
            healthy = not any(isinstance(outcome, RankError) for outcome in outcomes)
            return outcomes
        finally:
            if not healthy:
                self.close()

    def _collect(self, limit, grace):
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        outcomes = [RankError(f"rank {rank} gave no answer in time") for rank in waiting.values()]
        deadline = time.monotonic() + limit
        while waiting and (left := deadline - time.monotonic()) > 0:
            for pipe in multiprocessing.connection.wait(list(waiting), left):
                rank = waiting.pop(pipe)
                try:
                    outcomes[rank] = _loads(pipe.recv_bytes(), map_location="cpu")
                except (EOFError, ConnectionError):
                    self._processes[rank].join(GRACE)
                    code = self._processes[rank].exitcode
                    outcomes[rank] = RankError(f"rank {rank} died with exit code {code}")
                if isinstance(outcomes[rank], RankError):
                    deadline = min(deadline, time.monotonic() + grace)
        return outcomes

    def close(self):
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        self._pipes, self._processes = [], []
        self._folder.cleanup()
        atexit.unregister(self.close)


_shared = {}


def run(function, size, /, *args, device="cpu", **kwargs):
    """`Pool.run` on the shared processes of this size and device."""
    key = (size, torch.device(device).type)
    if key not in _shared or not _shared[key].is_open:
        _shared[key] = Pool(size, device)
    return _shared[key].run(function, *args, **kwargs)


def _forking_context():
    """CPU ranks are forked from one process that has imported torch and sees no GPU."""
    context = multiprocessing.get_context("forkserver")
    in_use = [name for name in PRELOADED_IF_IN_USE if name in sys.modules]
    context.set_forkserver_preload(PRELOADED + in_use)
    with mock.patch.dict(os.environ, ENVIRONMENT, CUDA_VISIBLE_DEVICES=""):
        multiprocessing.forkserver.ensure_running()
    return context


def _die_with_parent(folder):
    """A test process that is killed closes no pool, and a busy rank would not notice."""
    multiprocessing.parent_process().join()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _serve(me, pipe, folder, timeout, backend):
    gc.freeze()  # A collection would walk, and so copy, all that the fork inherited.
    watchdog = threading.Thread(target=_die_with_parent, args=(folder,), daemon=True)
    watchdog.start()
    if me.device.type == "cuda":
        torch.cuda.set_device(me.device)
    dist.init_process_group(
        backend,
        store=dist.FileStore(os.path.join(folder, "store"), me.size),
        rank=me.rank,
        world_size=me.size,
        timeout=timedelta(seconds=timeout),
    )
    while True:
        try:
            module, path, call = pipe.recv()
        except (EOFError, ConnectionError):
            return watchdog.join(GRACE)
        try:
            _import(module, path)
            function, args, kwargs = _loads(call)
            torch.manual_seed(0)
            torch.set_deterministic_debug_mode("warn")
            torch.utils.deterministic.fill_uninitialized_memory = True
            answer = _dumps(function(me, *args, **kwargs))
        except (Exception, pytest.fail.Exception):
            answer = _dumps(RankError(f"rank {me.rank} raised:\n{traceback.format_exc()}"))
        pipe.send_bytes(answer)


def _import(name, path):
    """pytest gives test modules names under which `import` cannot find them."""
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(spec)
        root = name.partition(".")[0]
        sys.modules[name] = module
        sys.modules.setdefault(root, types.ModuleType(root))
        spec.loader.exec_module(module)


def _dumps(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _loads(data, **options):
    return torch.load(io.BytesIO(data), weights_only=False, **options)
