import importlib.util
import json
from pathlib import Path

import pytest
import torch

from lineal.core.formats import FORMATS


def load_example(name):
    path = Path(__file__).parents[2] / "examples" / f"{name}.py"
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


training = load_example("train_transformer")
TINY = [
    *("--device", "cuda" if torch.cuda.is_available() else "cpu"),
    *("--blocks=1", "--width=128", "--context=32", "--sequences=8", "--steps=40"),
    *("--learning-rate=3e-3", "--validate-every=10", "--validation-batches=4"),
]


@pytest.fixture
def plotting():
    pytest.importorskip("matplotlib")
    return load_example("plot_training")


def write_curves(path, losses, **changes):
    runs = {
        name: {"validation_steps": [0, 1, 2], "validation_loss": [5.5, 3.0, loss]}
        for name, loss in losses.items()
    }
    results = training.describe(training.Settings(), b"text", torch.device("cpu"))
    path.write_text(json.dumps(results | {"runs": runs} | changes))
    return str(path)


@pytest.mark.usefixtures("quick_cpu_matmuls")
def test_the_loss_falls_and_every_recipe_tracks_bf16(tmp_path):
    path = tmp_path / "curves.json"
    training.main([*TINY, "--json", str(path)])
    runs = json.loads(path.read_text())["runs"]
    baseline = runs["bf16"]["validation_loss"]

    assert set(runs) == {"bf16", "bf16-seed1", *FORMATS} - {"none", "mxfp4", "nvfp4"}
    for name, run in runs.items():
        assert run["validation_steps"] == [0, 10, 20, 30, 40]
        assert run["validation_loss"][-1] < 0.6 * run["validation_loss"][0], name
    for recipe in training.RECIPES:
        assert runs[recipe]["validation_loss"] == pytest.approx(baseline, rel=0.01), recipe
    # A run that dropped its recipe or its seed would repeat another's curve.
    assert len({tuple(run["training_loss"]) for run in runs.values()}) == len(runs)


@pytest.mark.usefixtures("quick_cpu_matmuls")
def test_a_mixture_of_experts_tracks_bf16_too(tmp_path):
    path = tmp_path / "curves.json"
    training.main(
        [
            *TINY,
            "--experts=3",
            "--steps=10",
            "--sequences=2",
            "--runs",
            "bf16",
            "fp8",
            "--json",
            str(path),
        ]
    )
    plain, ours = (run["validation_loss"] for run in json.loads(path.read_text())["runs"].values())

    assert ours[-1] < 0.8 * ours[0]
    assert ours == pytest.approx(plain, rel=0.01) and ours != plain


def test_the_model_cannot_see_the_byte_that_it_predicts():
    model = training.Transformer(training.Settings(blocks=1, width=64, context=16))
    tokens = torch.arange(16).repeat(2, 1)
    tokens[1, 9:] += 100
    with torch.autocast("cpu", torch.bfloat16):
        first, second = model(tokens)
    torch.testing.assert_close(first[:9], second[:9])
    assert not torch.allclose(first[9], second[9], atol=0.05)


def test_no_window_is_both_trained_and_validated_on_or_seen_twice_in_an_epoch():
    settings = training.Settings(context=3, sequences=2, steps=12, validation_batches=8)
    windows, validation = training.split_text(bytes(range(256)), settings, torch.device("cpu"))
    steps = training.shuffled_steps(windows, settings, seed=0)
    assert sorted([*steps.flatten().tolist(), *validation.flatten().tolist()]) == list(range(256))


@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        ("--width=100", "a multiple of 64"),
        ("--steps=0", "a positive number"),
        ("--validation-batches=1000000", "over half"),
    ],
)
def test_bad_settings_are_refused(tmp_path, capsys, option, complaint):
    with pytest.raises(SystemExit):
        training.main([*TINY, option, "--json", str(tmp_path / "curves.json")])
    assert complaint in capsys.readouterr().err


def test_runs_from_several_files_make_one_plot(plotting, tmp_path, capsys):
    files = [
        write_curves(tmp_path / "a.json", {"fp8": 2.01}),
        write_curves(tmp_path / "b.json", {"bf16": 2.0, "bf16-seed1": 1.98}),
    ]
    plotting.main([*files, "--output", str(tmp_path / "curves.png")])

    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    table = capsys.readouterr().out
    assert "| fp8 | 2.0100 | +0.50 % |" in table and "| bf16-seed1 | 1.9800 | -1.00 % |" in table


@pytest.mark.parametrize(
    ("run", "changes", "complaint"),
    [
        ("bf16", {"settings": {}}, "differ in settings"),
        ("bf16", {"text": {}}, "differ in settings or text"),
        ("bf16", {"version": 2}, "format version 1"),
        ("fp8", {}, "repeats the runs"),
        ("mxfp8", {}, "no file has the run 'bf16'"),
    ],
)
def test_files_that_do_not_fit_together_are_refused(plotting, tmp_path, run, changes, complaint):
    first, second = tmp_path / "a.json", tmp_path / "b.json"
    write_curves(first, {"fp8": 2.0})
    write_curves(second, {run: 2.0}, **changes)
    with pytest.raises(ValueError, match=complaint):
        plotting.load_runs([first, second])
