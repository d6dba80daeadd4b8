"""The suites on a whole Llama: model, compiled and startup."""

import os
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lineal import ops
from lineal.tools.bench import compiled, llama, model, peers, processes, startup
from lineal.tools.bench.checks import WrongResult
from lineal.tools.bench.contest import Bench

pytest.importorskip("transformers")


@pytest.fixture
def sizes(suites):
    return suites["model"].measure.keywords["sizes"]


def test_the_model_is_prefilled_and_decoded_three_ways(bench, suites):
    (speed,) = model.tables(suites["model"].measure(bench))

    assert speed.header[1:] == [
        "prefill into a cache, Llama, 2 x 16 tokens",
        "decoding, Llama, batch 2",
    ]
    assert [row[0] for row in speed.rows[:3]] == [model.PLAIN, model.CONVERTED, model.FUSED]
    assert speed.rows[2][1:] == ["0.01 (1.00x)"] * 2


@pytest.mark.gpu
def test_decoding_replays_in_a_graph_and_a_steps_peak_counts_the_optimizer(sizes, device):
    torch.set_deterministic_debug_mode("default")
    bench = Bench(device, 2**15, only=[model.PLAIN, model.FUSED])
    step, decoding = compiled.training_step(bench, sizes.shape), model.decoding(bench, 2, sizes)

    weights = 2 * 2 * (3 * 128 * 128 + 3 * 128 * 256)
    peaks = {name: entry["peak_bytes"] for name, entry in step["entries"].items()}
    assert min(peaks.values()) > 4 * weights, peaks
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

    called, plain = set(), llama.build(sizes.shape, bench.device).eval()
    cache, x = model.filled_cache(plain, bench.normal(2, 2, 2, 1, 7, 64)), torch.tensor([[3], [5]])
    with Record():
        first, _ = model.decode_step(plain, x, cache)

    assert "index_copy_" in called and not called & {"_local_scalar_dense", "lift_fresh", "nonzero"}
    assert torch.equal(model.decode_step(plain, x, cache)[0], first)
    cache.layers[0].values[:, :, 0] += 1
    assert not torch.equal(model.decode_step(plain, x, cache)[0], first)


@pytest.fixture
def liger(monkeypatch):
    """It needs a GPU. Like the real one, this replaces a name for every later model."""
    from transformers.models.llama import modeling_llama

    def apply(**options):
        monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", None)

    stand_in = SimpleNamespace(apply_liger_kernel_to_llama=apply)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", stand_in)


def test_each_peer_is_compiled_once_for_all_its_layers_and_leaves_transformers_as_it_was(
    bench, sizes, liger, fresh_compiler, monkeypatch
):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for conversion in ("torchao_training", "torchao_inference"):
        monkeypatch.setattr(peers, conversion, lambda decoder, *_: decoder)
    cases = compiled.measure(bench, sizes.shape, backend)

    assert len(graphs) == 2
    assert [row[:2] for row in compiled.tables(cases)[0].rows[1:4]] == [
        [model.FUSED, "0.01 (1.00x)"],
        [compiled.TENSORWISE, "0.01 (1.00x)"],
        [compiled.ROWWISE, "-"],
    ]
    assert all(e["status"] == "ok" for case in cases for e in case["entries"].values())


def test_without_liger_its_stack_is_missing_and_not_timed_in_part(bench, sizes, monkeypatch):
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", None)
    entries = compiled.training_step(bench, sizes.shape)["entries"]
    assert [entry["status"] for entry in entries.values()] == ["ok", "ok", "missing", "ok"]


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
