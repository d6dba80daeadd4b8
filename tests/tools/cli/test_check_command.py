from types import SimpleNamespace

import pytest
import torch

from lineal.core import reference
from lineal.tools.cli.check_command import check
from lineal.tools.cli.main import main
from lineal.tools.selftest.catalogue import PROBES

CPU = torch.device("cpu")


def backend(spoil=lambda written: None):
    """The reference under the kernels' names. `spoil` gets a tensor that each call has written."""

    def spoiling(function, written):
        return lambda *arguments: (function(*arguments), spoil(written(arguments)))

    def async_matmul_nt(a, b, out, *rest):
        reference.matmul_nt(a, b, None, out, rest[-1])

    return SimpleNamespace(
        quantize=spoiling(reference.quantize, lambda given: given[1].data),
        dequantize=reference.dequantize,
        transpose=spoiling(reference.transpose, lambda given: given[1].data),
        quantize_gated=spoiling(reference.quantize_gated, lambda given: given[4][-1][1].data),
        write_gated=reference.write_gated,
        quantize_normed=spoiling(reference.quantize_normed, lambda given: given[6].data),
        sum_in_order=spoiling(reference.sum_in_order, lambda given: given[1]),
        linear_in_one_launch=lambda *given: False,
        matmul_nt=spoiling(reference.matmul_nt, lambda given: given[3]),
        async_matmul_nt=spoiling(async_matmul_nt, lambda given: given[2]),
        sampled_matmul_nt=spoiling(reference.sampled_matmul_nt, lambda given: given[3]),
    )


def test_right_kernels_pass(capsys):
    assert check(PROBES, backend(), CPU) == 0
    assert capsys.readouterr().out.endswith(f"All {len(PROBES)} checks passed.\n")


def test_one_wrong_element_fails_every_probe(capsys):
    def spoil(written):
        first = written[(0,) * (written.dim() - 1)][:1]
        first.copy_(torch.where(first.float() > 0, -100.0, 100.0))

    assert check(PROBES, backend(spoil), CPU) == 1
    lines = capsys.readouterr().out.splitlines()
    assert all(line.startswith("FAILED") and "WrongResult" in line for line in lines[:-1]), lines
    assert lines[-1].startswith(f"{len(PROBES)} of {len(PROBES)} checks failed")


def test_a_kernel_that_raises_is_reported_and_the_rest_still_run(capsys):
    broken = backend()
    broken.quantize = None
    assert check([PROBES[0], PROBES[-1]], broken, CPU) == 1
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[:2]] == [
        "FAILED",
        "ok",
    ]


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["check"]) == 1
    assert "needs an NVIDIA GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_command_names_the_gpu_and_passes(monkeypatch, capsys):
    # The kernels' own tests run all the probes, spread over the workers.
    monkeypatch.setattr("lineal.tools.cli.check_command.PROBES", PROBES[:1])
    assert main(["check"]) == 0
    assert torch.cuda.get_device_name() in capsys.readouterr().out
