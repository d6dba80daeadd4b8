import dataclasses
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.autograd import DeviceType

import lineal
from lineal.tools.bench import report, sparse, step, timing, training
from lineal.tools.bench.checks import WrongResult
from lineal.tools.bench.contest import Bench


def double_weight_gradients(model):
    for weight in model.parameters():
        weight.register_hook(lambda gradient: 2 * gradient)
    return model


def test_the_suite_passes_its_checks_and_fills_its_tables(bench, suites):
    pytest.importorskip("transformers")
    layer, wall, working, pruned = step.tables(suites["step"].measure(bench))

    assert layer.rows[:2] == [[step.TORCH_LAYER, "5.0"], [step.OUR_LAYER, "5.0 (1.00x)"]]
    for table in (wall, working):
        assert table.header[1:] == ["Qwen, 3 x 11 tokens"]
        assert table.rows[1] == [step.FUSED, "0.01 (1.00x)"]
    assert pruned.rows == [["75%", "10.0", "10.0", "1.00x", "1.00x"]]


@pytest.mark.parametrize(
    ("owner", "function", "side"),
    [
        (lineal, "Linear", step.OUR_LAYER),
        (sparse, "sparsify", step.SPARSE),
        (lineal, "fuse", step.FUSED),
    ],
)
def test_a_wrong_gradient_is_caught(bench, suites, monkeypatch, owner, function, side):
    pytest.importorskip("transformers")
    real = getattr(owner, function)
    monkeypatch.setattr(owner, function, lambda *a, **k: double_weight_gradients(real(*a, **k)))
    with pytest.raises(WrongResult, match=f"{side} is wrong .* gradient"):
        suites["step"].measure(bench)


def test_a_wrong_loss_with_right_gradients_is_caught(bench, suites, monkeypatch):
    def lowered(model):
        model.register_forward_hook(lambda _, args, out: SimpleNamespace(loss=out.loss - 1))
        return model

    pytest.importorskip("transformers")
    monkeypatch.setattr(training, "fused", lowered)
    with pytest.raises(WrongResult, match="the first loss is"):
        suites["step"].measure(bench)


def test_a_model_that_goes_astray_while_it_is_timed_is_caught(bench, suites):
    def timer(calls, check, graph):
        def sample():
            if isinstance(calls[0], training.Step):
                calls[0].model.lm_head.weight.data.fill_(torch.nan)
            return 10.0

        return sample

    pytest.importorskip("transformers")
    with pytest.raises(WrongResult, match="the loss is nan"):
        suites["int8"].measure(dataclasses.replace(bench, timer=timer))


def test_steps_that_ruin_the_weights_are_caught(bench, suites, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(training, "LEARNING_RATE", torch.inf)
    with pytest.raises(WrongResult, match="the loss is nan"):
        suites["step"].measure(bench)


def test_without_transformers_the_suite_says_so_and_times_the_layers(bench, suites, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    text = report.as_text("step", suites["step"].measure(bench))

    assert "bf16: missing (this suite needs transformers" in text
    assert step.OUR_LAYER in text and step.SPARSE in text and "whole training step" not in text


def test_working_time_adds_up_what_ran_on_the_device(monkeypatch):
    def event(device, nanoseconds, annotation=False):
        return SimpleNamespace(
            device_type=lambda: device,
            duration_ns=lambda: nanoseconds,
            is_user_annotation=lambda: annotation,
        )

    cuda, profile = DeviceType.CUDA, Mock()
    events = [event(DeviceType.CPU, 9000), event(cuda, 9000, annotation=True)]
    profile.profiler.kineto_results.events = lambda: events
    monkeypatch.setattr(torch.profiler, "profile", lambda activities: nullcontext(profile))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)

    with pytest.raises(RuntimeError, match="saw no kernel"):
        timing.working_timer([list], None, False)
    events += [event(cuda, 1000), event(cuda, 2500)]
    assert timing.working_timer([list], None, False)() == 3.5


@pytest.mark.gpu
def test_the_gpu_works_for_a_part_of_the_wall_time(suites, device):
    pytest.importorskip("transformers")
    torch.set_deterministic_debug_mode("default")
    cases = suites["step"].measure(Bench(device, 2**15))

    wall, working = (
        step.cases_of(cases, work)[0]["entries"][step.FUSED]["microseconds"]
        for work in (step.WALL, step.WORKING)
    )
    assert 0 < working < wall
