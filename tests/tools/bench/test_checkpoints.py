import sys
from pathlib import Path

import pytest
import torch

from lineal.tools.bench import checkpoints

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_the_peak_counts_memory_that_was_freed_again():
    if "VmHWM" not in Path("/proc/self/status").read_text():
        pytest.skip("this kernel keeps no peak")
    size = 2**28
    assert checkpoints._peak_of(lambda: torch.ones(size, dtype=torch.uint8)) > 0.9 * size


def test_each_step_runs_and_gets_a_row(monkeypatch, capsys):
    monkeypatch.setattr(checkpoints, "_in_new_process", lambda work, *arguments: work(*arguments))
    monkeypatch.setattr(checkpoints, "_status_bytes", {"VmRSS": 2**20, "VmHWM": 2**23}.get)
    checkpoints.main(["--layers", "1", "--width", "256", "--shard-size", "1MB"])
    quantize, load = (line.split()[-6:-2] for line in capsys.readouterr().out.splitlines()[-2:])
    assert (quantize, load) == (["1", "3", "1", "7"], ["1", "2", "1", "7"])
