from types import SimpleNamespace
from unittest import mock

import pytest
import ranks
import torch
from parallel.routes import taking

from lineal.core import (
    grouped_reference,
    loss_reference,
    norm_reference,
    reference,
    rotary_reference,
)
from lineal.core.operand import Operand
from lineal.tools.cli.check_command import check, check_ranks
from lineal.tools.cli.main import main
from lineal.tools.selftest import exchanges
from lineal.tools.selftest.catalogue import PROBES

CPU = torch.device("cpu")


def backend(spoil=lambda written: None):
    """The reference under the kernels' names. `spoil` gets a tensor that each call has written."""

    def spoiling(function, written):
        return lambda *arguments: (function(*arguments), spoil(written(arguments)))

    def async_matmul_nt(a, b, out, *rest):
        reference.matmul_nt(a, b, None, out, rest[-1])

    def gated_matmul_nt(gate, up, activation, accumulate):
        wide = [torch.empty_like(gate.out) for _ in range(2)]
        for part, out in zip((gate, up), wide, strict=True):
            reference.matmul_nt(*part[:3], out, accumulate)
        gate.out.copy_(*reference.gated(*wide, None, activation))

    def first_copy(given):
        return next(copy for copy in given if type(copy) is Operand).data

    grouped = SimpleNamespace(
        route=grouped_reference.route,
        tabulate=grouped_reference.tabulate,
        combine=spoiling(grouped_reference.combine, lambda given: given[3]),
        quantize_rows=spoiling(grouped_reference.quantize_rows, first_copy),
        quantize_stack=spoiling(grouped_reference.quantize_stack, first_copy),
        transpose_stack=spoiling(grouped_reference.transpose_stack, lambda given: given[2].data),
        grouped_matmul_nt=spoiling(grouped_reference.grouped_matmul_nt, lambda given: given[4]),
        segmented_matmul_nt=spoiling(grouped_reference.segmented_matmul_nt, lambda given: given[3]),
        by_slot=grouped_reference.by_slot,
        finish=grouped_reference.finish,
    )
    return SimpleNamespace(
        grouped=grouped,
        quantize=spoiling(reference.quantize, lambda given: given[1].data),
        dequantize=reference.dequantize,
        transpose=spoiling(reference.transpose, lambda given: given[1].data),
        quantize_gated=spoiling(
            reference.quantize_gated, lambda given: first_copy(given[1][-1][::-1])
        ),
        write_gated=reference.write_gated,
        quantize_normed=spoiling(norm_reference.quantize_normed, lambda given: given[9].data),
        write_norm_gradients=spoiling(
            norm_reference.write_norm_gradients, lambda given: given[6][1]
        ),
        quantize_normed_columns=spoiling(norm_reference.quantize_normed_columns, first_copy),
        cross_entropy=spoiling(loss_reference.cross_entropy, lambda given: given[0]),
        gated_matmul_nt=spoiling(gated_matmul_nt, lambda given: given[0].out),
        rotate=rotary_reference.rotate,
        rotate_back=spoiling(rotary_reference.rotate_back, lambda given: given[6][1]),
        sum_in_order=spoiling(reference.sum_in_order, lambda given: given[1]),
        linear_in_one_launch=lambda *given: False,
        matmul_nt=spoiling(reference.matmul_nt, lambda given: given[3]),
        joined_matmul_nt=spoiling(reference.joined_matmul_nt, lambda given: given[0][-1].out),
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


def exchanges_pass(me):
    with (
        taking("signalled", me),
        mock.patch.object(exchanges, "symmetric_obstacle", lambda _: None),
    ):
        assert exchanges.run_probes(me.device) == [True] * 6
    real = exchanges.all_gather_linear
    first = []

    def stale_on_one_rank(*given, **named):
        first.append(real(*given, **named))
        return first[0 if me.rank == 1 else -1]

    with (
        mock.patch.object(exchanges, "all_gather_linear", stale_on_one_rank),
        mock.patch("lineal.parallel.randomness.follow_first_rank"),
    ):
        assert exchanges.run_probes(me.device) == [True, False, False, False]


@ranks.at_sizes(2)
def test_right_exchanges_pass_and_a_stale_result_on_one_rank_fails_on_all(size):
    ranks.run(exchanges_pass, size)


def test_ranks_that_do_not_finish_in_time_are_a_failure(monkeypatch, capsys):
    monkeypatch.setattr("lineal.tools.cli.check_command._RANKS_SECONDS", 0.01)
    assert check_ranks(2, CPU) == 1
    assert "FAILED  the next check: the 2 ranks had not finished" in capsys.readouterr().out


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["check"]) == 1
    assert "needs an NVIDIA GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_command_names_the_gpu_and_passes(monkeypatch, capfd):
    # The kernels' own tests run all the probes, spread over the workers.
    monkeypatch.setattr("lineal.tools.cli.check_command.PROBES", PROBES[:1])
    assert main(["check", "--ranks", "2"]) == 0
    out = capfd.readouterr().out
    assert torch.cuda.get_device_name() in out
    assert "ok      the last in a CUDA graph" in out or torch.cuda.device_count() > 1
