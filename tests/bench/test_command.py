import json

import pytest
import torch

from lineal import ops
from lineal.bench import report
from lineal.bench.suites import SUITES
from lineal.cli import bench_command
from lineal.cli.main import main

HARDWARE = {"name": "Test card", "kernels": "reference", "cache_bytes": 2**15}


@pytest.fixture
def pretend_gpu(monkeypatch, bench, suites):
    """The command as it runs on a GPU, but with tiny suites on the CPU."""
    monkeypatch.setattr(bench_command, "_require_gpu", lambda: None)
    monkeypatch.setattr(report, "describe_gpu", lambda device: HARDWARE)
    monkeypatch.setattr(bench_command, "Bench", lambda *arguments, **options: bench)


def test_a_run_prints_tables_and_its_json_renders_as_markdown(pretend_gpu, tmp_path, capsys):
    path = tmp_path / "results.json"
    assert main(["bench", "--json", str(path)]) == 0
    printed = capsys.readouterr()
    assert "geometric mean" in printed.out and "suite mlp" not in printed.out
    assert "suite mlp" in printed.err

    stored = json.loads(path.read_text())
    assert (stored["version"], stored["hardware"]) == (report.VERSION, HARDWARE)
    assert stored["versions"]["torch"] == torch.__version__
    assert list(stored["suites"]) == [name for name, suite in SUITES.items() if suite.by_default]

    assert main(["bench", "mlp", "--markdown", str(path)]) == 0
    markdown = capsys.readouterr().out
    assert markdown.startswith("Test card") and "geometric mean" not in markdown
    assert "| lineal mxfp8, exact path | 10.0 | 1.00x |" in markdown


def test_a_wrong_result_fails_the_run_and_keeps_the_finished_suites(
    pretend_gpu, monkeypatch, tmp_path, capsys
):
    real, path = ops.matmul_nt, tmp_path / "results.json"
    monkeypatch.setattr(ops, "matmul_nt", lambda *arguments: -real(*arguments))

    assert main(["bench", "quantize", "block", "--json", str(path)]) == 1
    assert "lineal is wrong in 128, 256, 512" in capsys.readouterr().err
    assert list(report.load(path)["suites"]) == ["quantize"]


def test_without_a_gpu_the_error_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench"]) == 1
    assert "needs a CUDA GPU" in capsys.readouterr().err


def test_bad_arguments_are_refused_before_any_work(pretend_gpu, tmp_path, capsys):
    assert main(["bench", "memory", "gemm"]) == 1
    assert main(["bench", "--json", str(tmp_path / "absent" / "results.json")]) == 1
    printed = capsys.readouterr()
    assert "unknown suite 'gemm'" in printed.err and "a folder that exists" in printed.err
    assert printed.out == ""


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("M, N, K", "is not JSON"),
        ("[1]", "holds no results"),
        ('{"kind": "lineal bench", "version": 99}', "format version 99"),
    ],
)
def test_a_foreign_file_is_not_rendered(tmp_path, capsys, content, complaint):
    path = tmp_path / "results.json"
    path.write_text(content)
    assert main(["bench", "--markdown", str(path)]) == 1
    assert complaint in capsys.readouterr().err
