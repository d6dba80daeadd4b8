import importlib
import json
from pathlib import Path

import pytest

from lineal.tools.bench import (
    compiled,
    experts,
    integers,
    llama,
    lora,
    matmul,
    model,
    report,
    sparse,
    step,
)
from lineal.tools.bench.suites import SUITES
from lineal.tools.bench.tables import Table

pytest.importorskip("matplotlib")

ROOT = Path(__file__).parents[2]
README = "Before.\n<!-- report: headline -->\nstale\n<!-- /report -->\nAfter.\n"
PAGE = "docs/results/README.md"
TRAINING, PREFILL = (f"{work}, {llama.LLAMA}" for work in ("training step", "prefill"))


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("report")


def case(name, times, **more):
    entries = {
        key: {"status": "ok", "microseconds": t, "bytes": t, "peak_bytes": t}
        for key, t in times.items()
    }
    return {"name": name, "entries": entries | {"control": next(iter(entries.values()))}, **more}


def made_up_suites():
    """Round numbers, in which lineal wins some contests and loses others."""
    products = dict.fromkeys(matmul.ROWWISE, 10) | {"FBGEMM": 12, "_scaled_mm fast": 4, "lineal": 8}
    ours = {"bf16": 300, model.CONVERTED: 250, model.FUSED: 200}
    rivals = {compiled.TENSORWISE: 160}, {compiled.ROWWISE: 250}
    adapted = {"bf16": 400, lora.ADAPTED: 100, lora.FUSED: 200}
    curve = {sparse.DENSE: 10, sparse.DENSE_FP8: 6, sparse.ours("bf16", 64): 5}
    curve[sparse.ours("fp8", 64)] = 3
    point = {"work": sparse.FORWARD, "shape": [1, 2, 3], "sparsity": 0.5, "dense_kernel": []}
    mixture = {experts.THEIRS: 70, experts.COMPILED: 35, "lineal fp8": 20}
    int8 = {llama.FUSED: 200, integers.OURS: 160}
    return {
        "matmul": [case("1, 2, 3", products)],
        "model": [case(name, ours) for name in ("prefill", "decoding, Llama 3 8B, batch 1")],
        "compiled": [case(TRAINING, ours | rivals[0]), case(PREFILL, ours | rivals[1])],
        "int8": [case(TRAINING, int8), case("1, 2, 3", {integers.THEIRS: 2, integers.TUNED: 1})],
        "lora": [case(f"LoRA step, {llama.LLAMA}, bf16 adapters", adapted)],
        "sparse": [case("forward", curve, **point)],
        "step": [
            case(str(llama.QWEN2), ours | {"bf16": time}, work=work)
            for work, time in ((step.WALL, 240), (step.WORKING, 220))
        ],
        "experts": [
            case("Qwen", mixture, work=work, routing="uniform")
            for work in (experts.TRAINING, experts.FROZEN)
        ],
    }


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A README beside made-up measurements."""
    for name in SUITES.keys() - {"compiled", "model"}:
        tables = [Table(f"Table of {name}", ["a", "b"], [["1", "2"]])]
        monkeypatch.setitem(SUITES, name, SUITES[name]._replace(tables=lambda _, t=tables: t))
    results = tmp_path / "docs" / "results"
    results.mkdir(parents=True)
    (tmp_path / "README.md").write_text(README)
    bench = report.new_report({"name": "Test card", "kernels": "reference"})
    report.save(bench | {"suites": made_up_suites()}, results / "bench.json")
    sizes = dict.fromkeys(("blocks", "width", "steps", "microbatches", "sequences", "context"), 2)
    setup = {"version": 1, "settings": sizes, "text": {}, "device": "CPU", "versions": {}}
    run = {"validation_steps": [0, 1], "validation_loss": [5.0, 2.0]}
    runs = {"bf16": run, "fp8": run | {"validation_loss": [5.0, 2.01]}}
    for name in ("training.json", "experts.json"):
        (results / name).write_text(json.dumps(setup | {"runs": runs}))
    dense = run | {"mlp_weights": 1000, "milliseconds": {"forward": 1.0}}
    (results / "pruning.json").write_text(json.dumps(setup | {"runs": {"dense": dense}}))
    return tmp_path


def change_bench(checkout, change):
    path = checkout / "docs" / "results" / "bench.json"
    results = report.load(path)
    change(results["suites"])
    report.save(results, path)


def test_the_committed_docs_are_what_the_committed_measurements_give(script, capsys):
    assert script.main(["--check"]) == 0, capsys.readouterr().err


def written(script, checkout):
    """The rows of the README's table, the labels of the chart's bars, and the page."""
    chart = script.outdated(checkout)[checkout / "docs/results/speed.png"]
    assert script.main(["--root", str(checkout)]) == 0
    readme, page = ((checkout / name).read_text() for name in ("README.md", PAGE))
    rows = [line[2:-2].split(" | ") for line in readme.splitlines() if line.startswith("|")]
    return rows[2:], [text.get_text() for text in chart.draw(chart.data).axes[0].texts], page


def test_the_headline_and_the_chart_show_whole_steps_and_losses_like_wins(script, checkout):
    rows, bars, _ = written(script, checkout)

    assert rows[:8] == [
        [TRAINING, "bf16", "1.50x", "67%"],
        [TRAINING, compiled.TENSORWISE, "0.80x", "125%"],
        [f'"int8" {TRAINING}', llama.FUSED, "1.25x", "80%"],
        [f"training step, {llama.QWEN2}", "bf16", "1.20x", "83%"],
        [f"LoRA step, {llama.LLAMA}, bf16 adapters", "bf16", "2.00x", "50%"],
        [PREFILL, "bf16", "1.50x", "67%"],
        [PREFILL, compiled.ROWWISE, "1.25x", "80%"],
        ["decoding, Llama 3 8B, batch 1", "bf16", "1.50x", "67%"],
    ]
    assert [row[2] for row in rows[8:]] == ["3.50x", "1.75x", "3.50x", "1.25x", "0.50x"]
    assert bars == [
        *("1.50x", f"1.88x  {compiled.TENSORWISE}", "1.88x", "1.20x", "2.00x"),
        *("1.50x", f"1.20x  {compiled.ROWWISE}", "1.50x"),
    ]


def test_the_page_shows_the_suites_that_were_measured(script, checkout):
    change_bench(checkout, lambda s: s.update(parallel=[]))
    change_bench(checkout, lambda s: [s.pop(name) for name in ("int8", "matmul", "experts")])
    rows, bars, page = written(script, checkout)

    shown = {name for name in SUITES if f"\n## {name}\n" in page}
    assert shown == {"model", "compiled", "lora", "sparse", "step", "parallel"}
    assert "### Table of parallel" in page and len(rows) == len(bars) == 7
    assert "| fp8 | 2.0100 | +0.50 % |" in page and "| dense | 1,000 |" in page
    for name in ("speed.png", "sparse-speed.png", "training-loss.png"):
        assert f"]({name})" in page
        assert (checkout / "docs/results" / name).read_bytes().startswith(b"\x89PNG")


def test_files_are_rewritten_until_they_match_the_measurements(script, checkout):
    root = ["--root", str(checkout)]
    assert script.main([*root, "--check"]) == 1
    assert (checkout / "README.md").read_text() == README and not (checkout / PAGE).exists()
    assert script.main(root) == 0

    readme = (checkout / "README.md").read_text()
    assert (
        readme.startswith("Before.\n") and readme.endswith("\nAfter.\n") and "stale" not in readme
    )
    assert script.outdated(checkout) == {}

    (checkout / "README.md").write_text(readme.replace("0.80x", "1.80x"))
    assert list(script.outdated(checkout)) == [checkout / "README.md"]
    change_bench(checkout, lambda s: s["model"][1]["entries"]["bf16"].update(microseconds=1))
    assert {checkout / PAGE, checkout / "docs/results/speed.png"} <= set(script.outdated(checkout))


def test_a_peer_that_did_not_run_is_not_named_as_beaten(script, checkout):
    def remove_peers(suites):
        fault = {"status": "failed", "reason": "it crashed"}
        suites["matmul"][0]["entries"] |= {"FBGEMM": fault, "FBGEMM fast": fault}
        suites["compiled"][1]["entries"][compiled.ROWWISE] = fault

    change_bench(checkout, remove_peers)
    rows, bars, page = written(script, checkout)

    assert "FBGEMM" not in str(rows) and "rowwise" not in str(rows + bars)
    assert "torchao rowwise, compiled: failed (it crashed)" in page


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (
            lambda root: (root / "docs/results/training.json").unlink(),
            "train_transformer.py --json",
        ),
        (lambda root: (root / "README.md").write_text("No table.\n"), "needs one line"),
        (lambda root: (root / "README.md").write_text(README.replace("/", "")), "needs one line"),
        (lambda root: (root / "README.md").write_text(README[:34] + README), "needs one line"),
    ],
)
def test_what_is_missing_is_named_and_nothing_is_written(
    script, checkout, capsys, damage, complaint
):
    damage(checkout)
    before = {path: path.read_bytes() for path in checkout.rglob("*.*")}

    assert script.main(["--root", str(checkout)]) == 1
    assert complaint in capsys.readouterr().err
    assert {path: path.read_bytes() for path in checkout.rglob("*.*")} == before
