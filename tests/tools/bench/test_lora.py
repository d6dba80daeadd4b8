import sys

import pytest

from lineal import ops
from lineal.tools.bench import lora, report
from lineal.tools.bench.checks import WrongResult


def test_the_suite_times_every_contender_and_counts_their_weights(bench, suites):
    pytest.importorskip("peft")
    cases = suites["lora"].measure(bench)

    matrices = 3 * 128 * 128 + 3 * 128 * 256
    for case in cases:
        entries = case["entries"]
        assert [entry["microseconds"] for entry in entries.values()] == [10] * 4
        saved = entries["bf16"]["bytes"] - entries[lora.FUSED]["bytes"]
        assert saved == matrices - 4 * (4 * 128 + 2 * 256)
    assert report.as_text("lora", cases).count("weight memory") == 2


def test_a_wrong_product_is_caught(bench, suites, monkeypatch):
    pytest.importorskip("peft")
    real = ops.matmul_nt
    monkeypatch.setattr(ops, "matmul_nt", lambda *arguments: real(*arguments).roll(1, 0))
    with pytest.raises(WrongResult, match="is wrong in LoRA step"):
        suites["lora"].measure(bench)


def test_without_peft_the_suite_says_so(bench, suites, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "peft" in report.as_text("lora", suites["lora"].measure(bench))
