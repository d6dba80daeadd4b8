"""The harness of rank processes reports every failure, and leaves no process behind."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import ranks
import torch.distributed as dist


def process_id(me):
    return os.getpid()


def fail_on_rank_one(me):
    if me.rank == 1:
        raise KeyError("the cause")
    dist.barrier()


def sleep(me):
    time.sleep(600)


def is_running(pid):
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return False
    return state not in "ZX"


@pytest.mark.parametrize(
    ("function", "limit", "message"),
    [(fail_on_rank_one, 60, "(?s)rank 1 raised.*the cause"), (sleep, 0.1, "rank 0 gave no answer")],
)
def test_a_rank_that_fails_or_hangs_is_reported_and_all_are_ended(function, limit, message):
    with ranks.Pool(2) as pool:
        pids = pool.run(process_id)
        with pytest.raises(ranks.RankError, match=message):
            pool.run(function, limit=limit)
        assert not pool.is_open
        assert not any(is_running(pid) for pid in pids)


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs /proc")
def test_busy_ranks_end_when_the_test_process_is_killed():
    script = """
import os, threading, ranks, test_ranks
pool = ranks.Pool(2)
print(*pool.run(test_ranks.process_id), flush=True)
threading.Timer(0.5, os._exit, [0]).start()
pool.run(test_ranks.sleep)
"""
    # The output ends only once every process that holds it has gone.
    finished = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parent,
        stdout=subprocess.PIPE,
        check=True,
        timeout=200,
    )
    pids = [int(pid) for pid in finished.stdout.split()]
    assert len(pids) == 2
    assert not any(is_running(pid) for pid in pids)
