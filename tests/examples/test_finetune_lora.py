import runpy
from pathlib import Path

import pytest
from tiny_model import save_tiny_model

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_lora.py"


def test_adapters_lower_the_held_out_loss_and_the_merged_checkpoint_keeps_that(tmp_path):
    pytest.importorskip("peft")
    base, output = save_tiny_model(tmp_path / "base", num_hidden_layers=1), tmp_path / "tuned"
    options = ["--steps=40", "--sequences=32", "--length=16", "--learning-rate=5e-3"]
    losses = runpy.run_path(str(EXAMPLE))["main"](
        [f"--model={base}", f"--output={output}", *options]
    )

    assert losses["with adapters"] < 0.8 * losses["frozen"]
    assert losses["merged"] == pytest.approx(losses["with adapters"], rel=0.02)
    assert (output / "tokenizer.json").is_file()
