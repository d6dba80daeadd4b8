import importlib
from pathlib import Path

import pytest
from tiny_model import save_tiny_model


@pytest.fixture
def figures(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    script, folder = importlib.import_module("measure_formats"), save_tiny_model(tmp_path)

    def run(measure, *recipes):
        script.main([measure, str(folder), "--sequences=2", "--length=24", "--recipes", *recipes])
        rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines()[2:]]
        assert [row[0].strip() for row in rows] == list(recipes)
        return [[float(cell) for cell in row[1:]] for row in rows]

    return run


def test_accuracy_is_against_the_unquantized_model(figures):
    none, fp8, int8 = figures("accuracy", "none", "fp8", "int8")
    assert none == [0, 0] and int8[0] <= fp8[0] and 0 < int8[1] < fp8[1] / 2


def test_a_scale_that_spans_the_tokens_widens_the_gap(figures):
    (none,), (by_tensor,) = figures("gap", "none", "fp8-tensor")
    assert none < by_tensor < 0.5
