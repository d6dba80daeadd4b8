import os
import subprocess
import sys
from pathlib import Path

import pytest

import lineal
from lineal.tools.cli import try_command
from lineal.tools.cli.main import COMMANDS, main


def fail_with(monkeypatch, error):
    def run(arguments):
        raise error

    monkeypatch.setattr(try_command, "run", run)


def test_a_reader_that_leaves_early_gets_no_error():
    read, write = os.pipe()
    os.close(read)
    results = Path(__file__).parents[3] / "docs/results/bench.json"
    command = [sys.executable, "-m", "lineal", "bench", "--markdown", str(results)]
    done = subprocess.run(command, stdout=write, stderr=subprocess.PIPE, text=True)
    os.close(write)
    assert done.returncode == 141
    assert "pipe" not in done.stderr


def test_help_works_with_torch_alone():
    script = (
        "import runpy, sys\n"
        "sys.modules.update(dict.fromkeys(['transformers', 'tqdm', 'triton', 'torchao']))\n"
        "runpy.run_module('lineal', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "{" + ",".join(COMMANDS) + "}" in done.stdout


def test_the_version_is_the_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"lineal {lineal.__version__}\n"


@pytest.mark.parametrize("argv", [[], ["nonsense"], ["try", "--nonsense"]])
def test_a_wrong_command_line_shows_the_usage(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "usage: lineal" in capsys.readouterr().err


def test_an_error_is_one_line_on_stderr(monkeypatch, capsys):
    fail_with(monkeypatch, ValueError("what came;\nwhat to do"))
    assert main(["try"]) == 1
    assert capsys.readouterr() == ("", "lineal try: error: what came; what to do\n")


def test_a_traceback_is_there_on_request(monkeypatch):
    fail_with(monkeypatch, ValueError("what came"))
    with pytest.raises(ValueError, match="what came"):
        main(["try", "--traceback"])


def test_a_fault_of_ours_keeps_its_traceback(monkeypatch):
    fail_with(monkeypatch, KeyError("fault"))
    with pytest.raises(KeyError):
        main(["try"])


def test_an_interrupt_ends_quietly_with_the_shells_status(monkeypatch, capsys):
    fail_with(monkeypatch, KeyboardInterrupt())
    assert main(["try"]) == 130
    assert capsys.readouterr() == ("", "")
