import importlib
import json
import re
import shutil
from pathlib import Path

import pytest

from lineal.tools.bench import (
    compiled,
    decode,
    experts,
    llama,
    lora,
    matmul,
    model,
    quantize,
    report,
    sparse,
    startup,
    step,
)
from lineal.tools.bench.suites import SUITES
from lineal.tools.bench.tables import Table

pytest.importorskip("matplotlib")

ROOT = Path(__file__).parents[2]
README = "Before.\n<!-- report: headline -->\nstale\n<!-- /report -->\nAfter.\n"
CHART = "<!-- report: speed -->\n<!-- /report -->\n"
SUMMARISED = ("matmul", "shapes", "mlp", "decode", "model", "compiled", "startup", "step")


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
    layer = {"bf16": 10} | {f"lineal {recipe}": 5 for recipe in decode.RECIPES}
    layer["lineal mxfp8"] = 20
    steps = [f"{work}, {llama.LLAMA}" for work in ("training step", "prefill")]
    curve = {sparse.DENSE: 10, sparse.DENSE_FP8: 6, sparse.ours("bf16", 64): 5}
    curve[sparse.ours("fp8", 64)] = 3
    point = {"work": sparse.FORWARD, "shape": [1, 2, 3], "sparsity": 0.5, "dense_kernel": []}
    pruned = {"work": sparse.TRAINING, "shape": [1, 2, 3], "dense_kernel": []}
    mixture = {experts.THEIRS: 70, experts.COMPILED: 35, "lineal fp8": 20}
    whole_steps = [
        case("small", {step.TORCH_LAYER: 40, step.OUR_LAYER: 100}, work=step.LAYER),
        *(
            case(str(shape), ours | {"bf16": 240}, work=work)
            for work in (step.WALL, step.WORKING)
            for shape in step.SIZES.models
        ),
        *(
            case("sparse", {sparse.DENSE: 30, step.SPARSE: 10}, sparsity=sparsity, **pruned)
            for sparsity in step.SIZES.sparse_layer.sparsities
        ),
    ]
    return {name: [] for name, suite in SUITES.items() if suite.by_default} | {
        "matmul": [case("1, 2, 3", products)],
        "shapes": [case("1, 2, 3", products), case("4, 5, 6", products | {"lineal": 32})],
        "mlp": [case(f"work {index}", ours) for index in range(4)],
        "decode": [
            case(quantize.COPY, {quantize.COPY: 10}),
            *(case(f"1, 2, 3{kind}", layer) for kind in (decode._GRAPH, decode._HOST)),
        ],
        "model": [case(name, ours) for name in ("prefill", "decoding, Llama 3 8B, batch 1")],
        "compiled": [case(name, ours | rival) for name, rival in zip(steps, rivals, strict=True)],
        "lora": [case(f"LoRA step, {llama.LLAMA}, bf16 adapters", adapted)],
        "startup": [case("first step", {startup.COLD: 21e6, startup.WARM: 1e6})],
        "sparse": [case("forward", curve, **point)],
        "step": whole_steps,
        "experts": [
            case("Qwen", mixture, work=work, routing="uniform")
            for work in (experts.TRAINING, experts.FROZEN)
        ],
    }


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """The real benchmarks page beside made-up measurements."""
    for name in SUITES.keys() - set(SUMMARISED):
        tables = [Table(f"Table of {name}", ["a", "b"], [["1", "2"]])]
        monkeypatch.setitem(SUITES, name, SUITES[name]._replace(tables=lambda _, t=tables: t))
    results = tmp_path / "docs" / "results"
    results.mkdir(parents=True)
    shutil.copy(ROOT / "docs" / "benchmarks.md", results.parent)
    (tmp_path / "README.md").write_text(README + CHART)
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


def test_regions_are_rewritten_with_losses_like_wins_and_then_stay(script, checkout):
    root = ["--root", str(checkout)]
    assert script.main([*root, "--check"]) == 1
    assert (checkout / "README.md").read_text() == README + CHART
    assert script.main(root) == 0

    readme, page = ((checkout / name).read_text() for name in ("README.md", "docs/benchmarks.md"))
    assert readme.startswith("Before.\n") and "\nAfter.\n" in readme and "stale" not in readme
    assert f"| {compiled.TENSORWISE} | 0.80x | 1.25 of it |" in readme
    assert f"| {compiled.ROWWISE} | 1.25x |" in readme and "| bf16 | 1.50x | 0.67 of it |" in readme
    assert lora.ADAPTED not in readme and "| bf16 | - | 1.90x | not measured |" in page
    assert "| transformers | 3.50x |" in readme and "| transformers, compiled | 1.75x |" in readme
    assert "](docs/speed.png)" in readme and "](speed.png)" in page
    assert (checkout / "docs" / "speed.png").read_bytes().startswith(b"\x89PNG")
    assert "| fp8 | 2.0100 | +0.50 % |" in page and "| dense | 1,000 |" in page
    assert re.findall(r"\| (\S+)[ a-z]* \| \S+[ a-z]* \| (met|\*\*missed\*\*) \|", page) == [
        (value, "met" if met else "**missed**")
        for value, met in [
            *[("0.80x", False), ("1.25", False), ("1.50x", False), *[("1.20x", False)] * 2],
            *[("2.00x", True), ("1.25x", True), ("1.50x", False)],
            *[("1.25x", True), ("0.50x", False), ("0.40x", False), ("0.50x", False)],
            *[("0.62x", False), ("0.31x", False)],
            *[("1.50x", True), ("1.50x", False), ("1.50x", True), ("1.50x", False)],
            ("0.50x", False),
            *[("21.00", False), ("1.00", True), ("2.50", False)],
            *[("3.00x", True), ("3.00x", False)],
        ]
    ]
    assert script.outdated(checkout) == {}

    (checkout / "README.md").write_text(readme.replace("0.80x", "1.80x"))
    assert list(script.outdated(checkout)) == [checkout / "README.md"]
    change_bench(checkout, lambda s: s["model"][1]["entries"]["bf16"].update(microseconds=1))
    assert {"README.md", "benchmarks.md", "speed.png"} <= {
        path.name for path in script.outdated(checkout)
    }


def test_a_peer_that_did_not_run_is_not_named_as_beaten(script, checkout):
    def remove_peers(suites):
        fault = {"status": "failed", "reason": "it crashed"}
        suites["matmul"][0]["entries"] |= {"FBGEMM": fault, "FBGEMM fast": fault}
        suites["compiled"][1]["entries"][compiled.ROWWISE] = fault

    change_bench(checkout, remove_peers)
    regions = script.regions(checkout / "docs" / "results")

    assert "FBGEMM" not in regions["headline"] and "rowwise" not in regions["headline"]
    assert "torchao rowwise, compiled: failed (it crashed)" in regions["compiled"]
    panel = regions["speed"].draw(regions["speed"].data).axes[0]
    labels = [text.get_text() for text in panel.texts]
    assert labels == [
        "1.50x",
        f"1.88x  {compiled.TENSORWISE}",
        *["1.20x"] * 3,
        "2.00x",
        *["1.50x"] * 2,
    ]


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (
            lambda root: (root / "docs/results/training.json").unlink(),
            "train_transformer.py --json",
        ),
        (lambda root: change_bench(root, lambda s: s.pop("model")), "`lineal bench model --json"),
        (lambda root: change_bench(root, lambda s: s.update(parallel=[])), "shows parallel"),
        (lambda root: (root / "README.md").write_text(CHART), "no page shows headline"),
        (lambda root: (root / "README.md").write_text(README.replace("headline", "x")), "'x'"),
        (lambda root: (root / "README.md").write_text(README.replace("/", "") + CHART), "broken"),
        (lambda root: (root / "README.md").write_text(CHART[:23] + README), "broken region"),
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
