import copy
import gc
import json

import pytest
import torch
from tiny_model import VOCABULARY, save_tiny_model, tiny_model

import lineal
from lineal.nn.stored import StoredWeight
from lineal.tools.evaluation import break_even, layer_sizes, speed
from lineal.tools.evaluation.rendering import as_json, as_text
from lineal.tools.evaluation.report import evaluate
from lineal.tools.evaluation.trial import try_recipe


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(speed, "_ROUNDS", 1)
    monkeypatch.setattr(speed, "DECODED_TOKENS", 4)
    monkeypatch.setattr(break_even, "_BATCH_FACTORS", (2,))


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
        (1, (1024, 1024), True),
        (65536, (576, 576), True),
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
    assert "This is an estimate" not in text


def test_a_model_that_gains_nothing_is_told_from_what_size_and_how_that_is_known(
    tmp_path, device, monkeypatch
):
    def time_pair(label, work, pair, tokens, device):
        return speed.Timing(tokens, {"prefill": tokens / 60, "training step": 0.5}.get(label, 2), 1)

    monkeypatch.setattr(speed, "_time_pair", time_pair)
    finding = as_text(timed_report(tmp_path, device)).split("this model is ")[1].splitlines()

    assert finding[:3] == [
        "too small to gain speed in training or prefill at 48 tokens",
        "  measured here: no gain in training up to 96 tokens a batch",
        "  measured here: a gain in prefill from 96 tokens a batch",
    ]
    assert finding[3].startswith(
        "  estimated for an H100: a gain in the frozen layers from a width"
    )


def test_a_gain_or_a_full_card_ends_the_search_for_a_larger_batch(batch):
    assert break_even.measure("prefill", speed.Timing(32, 2, 1), None, batch) == []
    (found,) = break_even.measure("prefill", speed.Timing(32, 1, 2), lambda _: None, batch)
    assert (found.gains_from, found.tried_up_to) == (None, 32)


def test_the_estimated_width_is_the_first_at_which_a_model_is_large_enough():
    def estimate(width):
        return break_even.estimate([(4 * width, width), (width, 4 * width)], 4096, 1, width)

    wider, _ = estimate(256)
    assert estimate(wider.gains_from) == [] and estimate(wider.gains_from - 128) != []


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
    shares = {row.name: row.share for row in trial.diagnosis}
    assert len(shares) == 5 and shares["model.layers.0.mlp.experts"] > 0
    assert list(trial.left_alone) == ["model.layers.0.mlp.gate.weight", "lm_head"]
    assert trial.weight_bytes < 0.7 * 2 * model.num_parameters()
