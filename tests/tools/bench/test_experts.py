import pytest

from lineal.ops import grouped
from lineal.tools.bench import experts
from lineal.tools.bench.checks import WrongResult

pytest.importorskip("transformers")


def test_the_suite_passes_its_checks_and_fills_its_tables(bench, suites, fresh_compiler):
    cases = suites["experts"].measure(bench)
    tables = experts.tables(cases)

    assert all(entry["status"] != "wrong" for case in cases for entry in case["entries"].values())
    assert len(tables) == 9
    assert all({len(row) for row in table.rows} == {len(table.header)} for table in tables)
    assert ["lineal fp8", "0.01 (1.00x)"] in tables[1].rows
    shares = {name: float(share) for name, _, share in tables[6].rows}
    assert shares["lineal fp8"] < 0.5 * shares[experts.THEIRS]


@pytest.mark.parametrize("product", ["grouped_matmul_nt", "segmented_matmul_nt"])
def test_a_dead_expert_is_caught(bench, suites, monkeypatch, product, fresh_compiler):
    real = getattr(grouped, product)

    def damaged(*arguments):
        result = real(*arguments)
        result[0] = 0
        return result

    monkeypatch.setattr(grouped, product, damaged)
    with pytest.raises(WrongResult):
        suites["experts"].measure(bench)
