import importlib
from pathlib import Path

import pytest

from lineal import ops
from lineal.tools.bench import report, sparse
from lineal.tools.bench.checks import WrongResult

OURS = sparse.ours("bf16", 128)


def curve(times, dense_kernel=()):
    """Forward cases in which dense takes 100 microseconds and ours `times[sparsity]`."""
    return [
        {
            "name": "forward",
            "entries": {
                name: {"status": "ok", "microseconds": microseconds}
                for name, microseconds in ((sparse.DENSE, 100.0), (OURS, time))
            },
            "work": sparse.FORWARD,
            "shape": [1, 2, 3],
            "sparsity": sparsity,
            "dense_kernel": [OURS] * (sparsity in dense_kernel),
        }
        for sparsity, time in times.items()
    ]


def test_the_suite_passes_its_checks_and_fills_its_tables(bench, suites):
    cases = suites["sparse"].measure(bench)
    forward, _, training, captured, decoding, memory = tables = sparse.tables(cases)

    for table in tables:
        assert {len(row) for row in table.rows} == {len(table.header)}
    rows = {row[0]: row[1:-1] for row in forward.rows}
    for name in (sparse.DENSE_FP8, sparse.ours("fp8", 128), sparse.ours("bf16", 16)):
        assert rows[name] == ["1.00x"] * 2
    assert sparse.bsr(16) in rows
    for table in (training, captured, decoding):
        assert table.rows[-1][:2] == [OURS, "1.00x"]
    assert [float(row[1]) for row in memory.rows] == pytest.approx([0.25] * 3, rel=0.01)


@pytest.mark.parametrize("function", ["matmul_nt", "weight_gradient"])
def test_a_dead_piece_of_a_sparse_product_is_caught(bench, suites, monkeypatch, function):
    real = getattr(ops, function)

    def damaged(*arguments):
        product = real(*arguments)
        product[-1, -32:] = 0
        return product

    monkeypatch.setattr(ops, function, damaged)
    with pytest.raises(WrongResult):
        suites["sparse"].measure(bench)


def test_a_time_of_the_dense_kernel_is_marked(bench, suites, monkeypatch):
    def describe(tokens, pattern, *rest):
        return "dense is faster here" if pattern.density == 1 else "sparse"

    monkeypatch.setattr(sparse, "describe_sparse_matmul", describe)
    forward = sparse.tables(suites["sparse"].measure(bench))[0]
    rows = {row[0]: row[1:-1] for row in forward.rows}
    assert (rows[OURS], rows[sparse.DENSE_FP8]) == (["1.00x*", "1.00x"], ["1.00x", "1.00x"])
    assert "* a dense kernel ran" in forward.title


@pytest.mark.parametrize(
    ("times", "dense_kernel", "expected"),
    [
        ({0.25: 150, 0.75: 50, 0.9: 20}, (), 0.5),
        ({0.25: 105, 0.5: 90, 0.75: 40}, (0.25,), 0.45),
        ({0.25: 105, 0.5: 90, 0.75: 89}, (0.25,), 0.5),
        ({0.25: 105, 0.5: 90}, (0.25,), 0.5),
        ({0.25: 90, 0.5: 110, 0.75: 90}, (), 0.625),
        ({0.5: 60, 0.75: 30}, (), 0.5),
        ({0.5: 90, 0.75: 110}, (), None),
    ],
)
def test_break_even_follows_the_sparse_kernel_and_stays_between_the_measurements(
    times, dense_kernel, expected
):
    found = sparse.break_even(curve(times, dense_kernel), OURS, sparse.DENSE)
    assert found == pytest.approx(expected)


def test_the_plot_shows_the_measurements_and_break_even(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "scripts")
    plot, results = importlib.import_module("plot_sparse"), report.new_report({"name": "a GPU"})
    path, output = tmp_path / "results.json", tmp_path / "plot.svg"
    report.save(results, path)
    with pytest.raises(SystemExit):
        plot.main([str(path), "--output", str(output)])
    assert "no suite 'sparse'" in capsys.readouterr().err

    results["suites"]["sparse"] = curve({0.25: 200, 0.75: 50})
    report.save(results, path)
    plot.main([str(path), "--output", str(output)])
    assert f"{OURS}: faster from 58%" in output.read_text()
    assert plot.draw(results).axes[0].lines[0].get_xydata().tolist() == [[25, 0.5], [75, 2]]
