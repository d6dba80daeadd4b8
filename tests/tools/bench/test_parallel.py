from unittest import mock

import pytest
import ranks
import torch

from lineal.tools.bench import parallel
from lineal.tools.bench.async_matmul import Sizes
from lineal.tools.bench.checks import WrongResult


def test_the_suite_starts_its_ranks_and_times_both_exchanges(bench, suites, monkeypatch):
    for name, value in ranks.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    cases = suites["parallel"].measure(bench)

    assert [case["name"].partition(",")[0] for case in cases] == [
        "All-gather and matmul on 2 ranks",
        "Matmul and reduce-scatter on 2 ranks",
    ]
    for case, table in zip(cases, parallel.tables(cases), strict=True):
        for name in (parallel.SERIAL, "lineal bf16", "lineal fp8"):
            assert case["entries"][name]["microseconds"] > 0
        assert table.rows[0][2] == "1.00x"


def one_is_wrong(me):
    real = parallel.all_gather_linear
    damaged = mock.patch.object(
        parallel, "all_gather_linear", lambda *a, **k: [real(*a, **k)[0] * (1 - me.rank)]
    )
    with damaged, pytest.raises(WrongResult, match=r"lineal bf16 is wrong .* on rank 1"):
        parallel.measure_on_rank(me.device, Sizes(16, 128, 256))


@ranks.at_sizes(2)
def test_a_wrong_result_on_one_rank_stops_all(size):
    ranks.run(one_is_wrong, size)


def test_with_one_gpu_the_error_says_how_to_start_it(bench, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ValueError, match="run `lineal bench parallel` without torchrun"):
        parallel.measure(bench)
