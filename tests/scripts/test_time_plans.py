import importlib
from pathlib import Path

import pytest
import torch

from lineal.core import reference
from lineal.kernels.gpu import Gpu
from lineal.tools.bench.contest import Bench

pytest.importorskip("triton")


@pytest.mark.parametrize("recipe", ["mxfp4", "fp8+weight_only"])
def test_every_plan_is_timed_unless_its_result_is_wrong(recipe, monkeypatch):
    def run(a, b, bias, out, plan, gpu):
        reference.matmul_nt(a, b, bias, out, "precise")
        out[-1, -1] += 100 * plan.splits

    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    script = importlib.import_module("time_plans")
    monkeypatch.setattr(script, "gpu_for", lambda x: Gpu("hopper", 132))
    monkeypatch.setattr(script.matmul, "run", run)
    bench = Bench(torch.device("cpu"), 2**12, lambda *_: lambda: 10.0)

    line = script.line_of(script.measure(bench, recipe, 40, 128, 256))
    assert "streamed 1.00x" in line and "streamed, twins 1.00x" in line
    assert "in halves wrong: 1 of 5120 elements" in line
