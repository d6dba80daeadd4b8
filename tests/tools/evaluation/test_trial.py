import copy
import gc
import json

import pytest
import torch
from tiny_model import VOCABULARY, save_tiny_model, tiny_model

import lineal
from lineal.nn.stored import StoredWeight
from lineal.tools.evaluation import layer_sizes, speed
from lineal.tools.evaluation.rendering import as_json, as_text
from lineal.tools.evaluation.report import evaluate
from lineal.tools.evaluation.trial import try_recipe


@pytest.fixture
def batch(device):
    return torch.randint(VOCABULARY, (2, 16)).to(device)


def timed_report(folder, device):
    options = {"tokens": 32, "sequence_length": 16, "speed_tokens": 48, "text_file": None}
    return evaluate(str(save_tiny_model(folder)), ["fp8"], device=device, timed=True, **options)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_trial_leaves_the_model_as_it_was(kind, batch, device):
    model = tiny_model(kind).to(device)
    before = copy.deepcopy(model)
    trial = try_recipe(model, "fp8", list(batch), batch, timed=True)
    assert trial.accuracy.kl_divergence > 0
    assert [type(m) for m in model.modules()] == [type(m) for m in before.modules()]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_trial_frees_its_quantized_weights_before_the_next(batch, device, request):
    def frozen_layers():
        return sum(issubclass(type(item), StoredWeight) for item in gc.get_objects())

    model = tiny_model().to(device)
    gc.collect()
    gc.disable()  # A cycle must not be saved by a collection that happens to come.
    request.addfinalizer(gc.enable)
    before = frozen_layers()
    try_recipe(model, "fp8", list(batch), batch, timed=True)
    assert frozen_layers() == before


def test_a_layer_that_never_ran_is_credited_with_no_kernel(batch, device):
    model = tiny_model()
    model.model.spare = torch.nn.Linear(8, 8)
    trial = try_recipe(model.to(device), "fp8", list(batch), batch, timed=False)
    assert "never called" in trial.left_alone["model.spare"]
    assert sum(trial.kernels["accuracy"].values()) == 14


def test_decoding_makes_every_token_that_it_counts(batch, device):
    models = tiny_model().to(device), tiny_model().to(device)
    # With these settings of its own, the model would stop at once.
    models[1].generation_config.eos_token_id = list(range(VOCABULARY))
    calls = []
    models[1].lm_head.register_forward_hook(lambda _, args, out: calls.append(out.shape[:2]))
    timing = speed.time_decode(models, batch)
    assert calls == [(1, 1)] * timing.tokens * (speed._WARM_UP_ROUNDS + speed._ROUNDS)


def test_timing_takes_turns_and_drops_the_warm_up(monkeypatch):
    order = []

    def clock(work, device):
        work()
        is_warm_up = len(order) <= 2 * speed._WARM_UP_ROUNDS
        return 1000 if is_warm_up else {"original": 6, "twin": 3}[order[-1]]

    monkeypatch.setattr(speed, "_seconds", clock)
    monkeypatch.setattr(speed, "_ROUNDS", 2)
    timing = speed._time_pair("", order.append, ("original", "twin"), 5, torch.device("cpu"))
    assert order == ["original", "twin", "twin", "original"] * 2
    assert (timing, timing.speedup) == ((5, 6, 3), 2)


@pytest.mark.parametrize(
    ("tokens", "shape", "too_small"),
    [
        (4096, (1536, 576), True),
        (4096, (4096, 4096), False),
        (1, (4096, 4096), True),
        (1, (28672, 4096), False),
    ],
)
def test_the_size_rule_counts_both_arithmetic_and_memory(tokens, shape, too_small):
    rows = lineal.explain(lineal.Linear(shape[1], shape[0], device="meta"))
    (estimate,) = layer_sizes.estimate_shapes(rows, tokens)
    assert (estimate.too_small, estimate.speedup) == (too_small, None)


def test_a_timed_report_gives_every_speed_as_measured(tmp_path, device):
    report = timed_report(tmp_path, device)
    (trial,) = json.loads(as_json(report))["recipes"]
    tokens = {workload: timing["tokens"] for workload, timing in trial["speed"].items()}
    assert tokens == {"prefill": 48, "decode": speed.DECODED_TOKENS, "training": 48}
    shapes = {(s["out_features"], s["in_features"]): s for s in trial["layer_shapes"]}
    assert shapes.keys() == {(64, 64), (96, 64), (64, 96)}
    assert all(shape["too_small"] == (shape["speedup"] <= 1) for shape in shapes.values())
    text = as_text(report)
    assert f"({trial['speed']['decode']['speedup']:.2f}x)" in text
    assert "as measured" in text
    assert "estimate" not in text


def test_a_training_step_that_does_not_fit_spares_the_other_figures(tmp_path, device, monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.Tensor, "backward", exhaust)
    report = timed_report(tmp_path, device)
    speeds = json.loads(as_json(report))["recipes"][0]["speed"]
    assert [workload for workload, timing in speeds.items() if timing is None] == ["training"]
    assert "smaller --speed-tokens" in as_text(report)


def test_json_stays_valid_when_a_recipe_gives_nan(tmp_path, device):
    report = timed_report(tmp_path, device)
    (trial,) = report.trials
    broken = trial._replace(accuracy=trial.accuracy._replace(kl_divergence=torch.nan))
    document = json.loads(as_json(report._replace(trials=[broken])))
    assert document["recipes"][0]["kl_divergence"] is None


def test_experts_are_measured_as_one_layer(batch, device):
    model = tiny_model("mixtral", num_local_experts=4, num_hidden_layers=1).to(device)
    trial = try_recipe(model, "fp8", list(batch), batch, timed=False)
    assert 0.02 < trial.accuracy.layer_errors["model.layers.0.mlp.experts"] < 0.1
    assert list(trial.left_alone) == ["model.layers.0.mlp.gate.weight", "lm_head"]
    assert trial.weight_bytes < 0.7 * 2 * model.num_parameters()
