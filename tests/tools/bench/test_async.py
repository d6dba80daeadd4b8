import pytest
import torch

from lineal.parallel import signalled
from lineal.tools.bench import async_matmul, async_model, report
from lineal.tools.bench.checks import WrongResult


def timed(microseconds, **more):
    return {"status": "ok", "microseconds": microseconds, **more}


def test_the_suite_has_the_four_targets_and_marks_its_model(bench, suites):
    cases = suites["async"].measure(bench)
    tables = suites["async"].tables(cases)

    assert all(case["entries"]["lineal async"]["microseconds"] == 10 for case in cases[:3])
    assert {e["status"] for case in cases for e in case["entries"].values()} <= {"ok", "failed"}
    assert tables[3].rows[1] == ["fp8", "0.0", f"{(128 + 16) / 256:.3f}"]
    assert "MODEL" in tables[-1].title and len(tables[-1].rows) == 6
    assert all(len(row) == len(table.header) for table in tables for row in table.rows)
    assert "_async_input_mm: failed" in report.as_text("async", cases)
    # Seven peers' 8 rows of 128 bf16 values come in; so do their 8 rows of the output.
    assert [cases[i]["entries"]["cuBLAS"]["bytes"] for i in (6, 9)] == [7 * 8 * 256] * 2


def test_a_matmul_that_reads_a_chunk_that_never_came_is_caught(bench, suites, monkeypatch):
    chunk = torch.Tensor.chunk
    monkeypatch.setattr(
        torch.Tensor, "chunk", lambda x, n: [*chunk(x, n)[:-1], chunk(x, n)[-1].clone()]
    )
    with pytest.raises(WrongResult, match=r"lineal async is wrong in .* fed by"):
        suites["async"].measure(bench)


def test_a_wrong_signalled_product_is_caught(bench, suites, monkeypatch):
    monkeypatch.setattr(signalled, "multiply", lambda a, b, out, *rest: out.zero_())
    with pytest.raises(WrongResult, match="lineal async is wrong"):
        suites["async"].measure(bench)


def test_the_fed_matmul_is_held_against_the_longer_of_its_halves():
    entries = {"copy alone": timed(100), "cuBLAS": timed(80), "lineal async": timed(115)}
    table = async_matmul._fed_table({"name": "fed", "entries": entries})
    assert table.rows[-1] == ["lineal async", "115.0", "1.15x"]


def test_the_model_hides_a_short_transfer_but_not_a_long_one():
    link = async_model.LINK_BYTES_PER_MICROSECOND
    entries = {
        "cuBLAS": timed(400, bytes=600 * link),
        "bf16 matmul": timed(400, bytes=600 * link),
        "bf16 serial": timed(0),
        "fp8 matmul": timed(240, bytes=100 * link),
        "fp8 serial": timed(10),
    }
    model = async_model.tables([{"name": "case", "entries": entries}] * 6)[1]
    assert model.rows[0] == ["case", "1000", "800", "1.25x", "250", "4.00x"]
    assert model.rows[2][2] == "650"
