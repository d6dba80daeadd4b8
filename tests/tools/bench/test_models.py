"""The suites on a whole Llama: model, compiled and startup."""

import os
import sys
import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lineal import ops
from lineal.tools.bench import compiled, llama, model, processes, startup
from lineal.tools.bench.checks import WrongResult
from lineal.tools.bench.contest import Bench

pytest.importorskip("transformers")


@pytest.fixture
def sizes(suites):
    return suites["model"].measure.keywords["sizes"]


def test_the_model_is_trained_prefilled_and_decoded_three_ways(bench, suites):
    speed, _ = model.tables(suites["model"].measure(bench))

    assert speed.header[1:] == [
        "training step, 2 x 16 tokens",
        "prefill, 2 x 16 tokens",
        "decoding, batch 2",
    ]
    assert [row[0] for row in speed.rows[:3]] == [model.PLAIN, model.CONVERTED, model.FUSED]
    assert speed.rows[2][1:] == ["0.01 (1.00x)"] * 3


@pytest.mark.gpu
def test_decoding_replays_in_a_graph_and_peak_memory_counts_weights_and_gradients(suites, device):
    torch.set_deterministic_debug_mode("default")
    training, _, decoding = suites["model"].measure(Bench(device, 2**15))

    weights = 2 * 2 * (3 * 128 * 128 + 3 * 128 * 256)
    peaks = {name: training["entries"][name]["bytes"] for name in model._changes(False)}
    assert min(peaks.values()) > 2 * weights, peaks
    assert decoding["entries"][model.FUSED]["microseconds"] > 0


@pytest.mark.parametrize("name", ["model", "compiled", "startup"])
def test_a_wrong_product_in_the_model_is_caught(bench, suites, no_processes, monkeypatch, name):
    real = ops.matmul_nt
    monkeypatch.setattr(compiled, "_compile_layers", lambda *arguments: None)
    monkeypatch.setattr(ops, "matmul_nt", lambda *arguments: real(*arguments).roll(1, 0))
    with pytest.raises(WrongResult):
        suites[name].measure(bench)


def test_one_dead_tile_of_a_weight_gradient_is_caught():
    want = torch.randn(512, 1024)
    got = want.clone()
    got[128:256, 512:640] = 0
    with pytest.raises(WrongResult, match=r"1 of 32 .* at \[1, 4\]"):
        llama.close_to({"the gradient of w": want})([got])


def test_a_decoding_step_repeats_itself_and_never_waits_for_the_device(bench, sizes):
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            called.add(op.__name__.partition(".")[0])
            return op(*arguments, **(options or {}))

    called, plain = set(), llama.build(sizes, bench.device).eval()
    cache, x = llama.filled_cache(bench, plain, sizes, 2), bench.normal(2, 1, sizes.width)
    with Record():
        (first,) = llama.decode_step(plain, x, cache)

    assert "index_copy_" in called and not called & {"_local_scalar_dense", "lift_fresh", "nonzero"}
    assert torch.equal(llama.decode_step(plain, x, cache)[0], first)
    cache.layers[0].values[:, :, 0] += 1
    assert not torch.equal(llama.decode_step(plain, x, cache)[0], first)


def test_each_compiled_contender_is_compiled_once_for_all_its_layers(bench, sizes, fresh_compiler):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    cases = compiled.measure(bench, sizes, backend)

    timed = [
        name
        for case in cases
        for name, entry in case["entries"].items()
        if name.endswith("compiled") and entry["status"] == "ok"
    ]
    assert timed.count(compiled.COMPILED) == 2 and len(timed) <= len(graphs) <= 7
    assert all(case["entries"][model.FUSED]["status"] == "ok" for case in cases)
    assert all(e["status"] != "wrong" for case in cases for e in case["entries"].values())
    assert {len(row) for row in compiled.tables(cases)[0].rows} == {3}


def test_startup_gives_each_step_its_own_worker_and_all_one_empty_cache(
    bench, suites, no_processes, monkeypatch
):
    set_ups = []

    def set_up(sizes, device, cache):
        set_ups.append((threading.get_ident(), cache, os.listdir(cache)))

    monkeypatch.setattr(startup, "_set_up", set_up)
    (case,) = suites["startup"].measure(bench)

    workers, caches, contents = zip(*set_ups, strict=True)
    assert (len(set(workers)), len(set(caches)), contents) == (3, 1, ([], [], []))
    assert list(case["entries"]) == [startup.PLAIN, startup.COLD, startup.WARM]
    assert all(entry["microseconds"] > 0 for entry in case["entries"].values())


def test_a_fresh_process_inherits_no_module():
    with processes.fresh_process() as worker:
        assert "transformers" not in worker.submit(eval, "[*__import__('sys').modules]").result()


def test_without_transformers_the_error_names_the_cure(bench, suites, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match=r"\.\[try\]"):
        suites["model"].measure(bench)
