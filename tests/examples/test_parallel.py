import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import ranks

pytest.importorskip("transformers")
EXAMPLE = Path(__file__).parents[2] / "examples" / "tensor_parallel_llama.py"


def test_torchrun_trains_a_sharded_llama_whose_losses_match_one_process(device):
    if device.type == "cuda":
        pytest.skip("it runs on the CPU, and takes too long for a GPU's run of the tests")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = ["--device=cpu", "--width=96", "--steps=12", "--tolerance=0.005"]
    done = subprocess.run(
        [*launcher, *loopback, EXAMPLE, *options],
        env=os.environ | ranks.ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=300,
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert len(re.findall(r"fp8 .*-parallel on 2 ranks: .* overlapped", done.stdout)) == 14
    losses = re.findall(r"^ +\d+ +([\d.]+) +([\d.]+)$", done.stdout, re.MULTILINE)
    sharded, alone = ([float(loss) for loss in column] for column in zip(*losses, strict=True))
    assert len(sharded) == 12 and sharded[-1] < 0.85 * sharded[0]
    assert sharded == pytest.approx(alone, rel=0.005)


def test_losses_that_part_fail_the_run_and_a_plain_start_is_explained(capsys):
    example = runpy.run_path(str(EXAMPLE))
    for last in (1.1, float("nan")):
        assert not example["compare"]([2.0, last], [2.0, 1.0], 0.02)
    with pytest.raises(SystemExit):
        example["main"]([])
    assert "start it with torchrun" in capsys.readouterr().err
