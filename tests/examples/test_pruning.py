import importlib
import json
from pathlib import Path

import pytest
import torch

TINY = [
    *("--device", "cuda" if torch.cuda.is_available() else "cpu"),
    *("--blocks=1", "--width=128", "--context=32", "--sequences=8", "--steps=40", "--block=32"),
    *("--learning-rate=3e-3", "--validate-every=10", "--validation-batches=2"),
]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    module = importlib.import_module("prune_transformer")
    monkeypatch.setattr(module, "TIMING_ROUNDS", 1)
    return module


@pytest.mark.usefixtures("quick_cpu_matmuls")
def test_the_pruned_model_learns_and_has_the_weights_of_the_narrow_one(example, tmp_path, capsys):
    path = tmp_path / "pruning.json"
    example.main([*TINY, "--json", str(path)])
    runs = json.loads(path.read_text())["runs"]
    dense, pruned, narrow = (runs[name] for name in ("dense", "pruned", "narrow"))

    assert dense["mlp_weights"] == 4 * pruned["mlp_weights"] == 4 * narrow["mlp_weights"]
    assert list(pruned["sparse_layers"]) == ["blocks.0.mlp.1", "blocks.0.mlp.3"]
    assert all(text.startswith("16 of 64 blocks") for text in pruned["sparse_layers"].values())
    assert pruned["validation_loss"][0] == dense["validation_loss"][0]
    printed = capsys.readouterr().out
    for name, run in runs.items():
        assert run["validation_loss"][-1] < 0.6 * run["validation_loss"][0], name
        assert f"| {name} | {run['mlp_weights']:,} | {run['validation_loss'][-1]:.4f} |" in printed


@pytest.mark.parametrize(
    ("option", "message"), [("--sparsity=1", "sparsity is 1.0"), ("--block=48", "block is 48")]
)
def test_bad_settings_fail_before_any_training(example, capsys, option, message):
    with pytest.raises(SystemExit):
        example.main([*TINY, option])
    printed = capsys.readouterr().err
    assert message in printed and "loss" not in printed
