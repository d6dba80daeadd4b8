import pytest
import torch

from lineal import ops
from lineal.bench import matmul, mlp, quantize
from lineal.bench.checks import WrongResult, segment_check
from lineal.bench.contest import Bench
from lineal.bench.suites import SUITES


def timed(microseconds, **more):
    return {"status": "ok", "microseconds": microseconds, **more}


@pytest.mark.parametrize("name", ["matmul", "block", "quantize", "mlp"])
def test_each_suite_passes_its_checks_and_times_ours(bench, suites, name):
    cases = suites[name].measure(bench)

    for case in cases:
        ours = [entry for key, entry in case["entries"].items() if key.startswith("lineal")]
        assert ours and all(entry["microseconds"] == 10 for entry in ours)
        assert all(entry["status"] != "wrong" for entry in case["entries"].values())
    for table in suites[name].tables(cases):
        assert {len(row) for row in table.rows} == {len(table.header)}


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_the_real_timer_replays_and_checks_a_graph(suites):
    for case in suites["matmul"].measure(Bench(torch.device("cuda"), 2**15)):
        assert case["entries"]["lineal"]["microseconds"] > 0


@pytest.mark.parametrize("damage", [0.0, torch.nan])
@pytest.mark.parametrize("name", ["matmul", "block", "mlp", "memory"])
def test_a_dead_piece_of_one_row_is_caught(bench, suites, monkeypatch, name, damage):
    real = ops.matmul_nt

    def damaged(*arguments):
        product = real(*arguments)
        product[-1, -32:] = damage
        return product

    monkeypatch.setattr(ops, "matmul_nt", damaged)
    with pytest.raises(WrongResult):
        suites[name].measure(bench)


def test_a_wrong_weight_gradient_is_caught(bench, suites, monkeypatch):
    real = ops.matmul_nt

    def damaged(a, b, *rest):
        is_weight_gradient = a.data.shape[0] == 256
        return real(a, b, *rest) * (2 if is_weight_gradient else 1)

    monkeypatch.setattr(ops, "matmul_nt", damaged)
    with pytest.raises(WrongResult, match="gradient of gate_proj"):
        suites["mlp"].measure(bench)


def test_one_dead_tile_does_not_hide_in_a_long_row():
    expected = torch.ones(2, 14336)
    got = expected.clone()
    got[1, 256:384] = 0
    with pytest.raises(WrongResult, match=r"1 of 224 .* at \[1, 2\]"):
        segment_check({"y": expected})([got])


@pytest.mark.parametrize("part", ["data", "scale"])
def test_one_wrong_bit_of_a_quantizer_is_caught(bench, suites, monkeypatch, part):
    real = ops.quantize

    def damaged(*arguments, **options):
        rowwise, columnwise = real(*arguments, **options)
        if columnwise is not None:
            getattr(columnwise, part).view(torch.uint8)[-1, 0] ^= 1
        return rowwise, columnwise

    monkeypatch.setattr(ops, "quantize", damaged)
    with pytest.raises(WrongResult, match=f"1 of .* the columnwise {part}"):
        suites["quantize"].measure(bench)


@pytest.mark.parametrize(("factor", "status"), [(1.0, "ok"), (1.3, "wrong")])
def test_a_peers_quantizer_is_held_to_values_not_bits(bench, suites, monkeypatch, factor, status):
    def peer(x):
        scale = x.float().abs().amax(1) / 400
        return lambda: [(x / scale[:, None]).to(torch.float8_e4m3fn), scale * factor]

    monkeypatch.setattr(quantize.peers, "fbgemm_quantize", peer)
    (case,) = suites["quantize"].measure(bench)
    assert case["entries"]["FBGEMM rowwise"]["status"] == status


def test_bandwidth_counts_each_byte_once(bench, suites):
    (case,) = suites["quantize"].measure(bench)
    entries, elements = case["entries"], 128 * 256

    assert entries["lineal fp8, rowwise"]["bytes"] == 3 * elements + 4 * 128
    assert entries["lineal mxfp8, both copies"]["bytes"] == 4 * elements + 2 * elements // 32
    case["entries"] = {
        quantize.COPY: timed(100.0, bytes=300_000_000),
        "ours": timed(10.0, bytes=24_000_000),
    }
    assert quantize.tables([case])[0].rows[1] == ["ours", "10.0", "2.40", "80.0%"]


def test_a_matmul_is_compared_with_the_fastest_peer_of_its_own_precision():
    def case(scaled_mm, fbgemm):
        entries = {"_scaled_mm": scaled_mm, "FBGEMM": fbgemm, "lineal": timed(10.0)}
        entries |= {f"{name} fast": timed(1.0) for name in entries}
        return {"name": "shape", "entries": entries | {"bf16": timed(20.0), "control": timed(50.0)}}

    missing = {"status": "missing", "reason": "not installed"}
    cases = [case(timed(50.0), timed(5.0)), case(timed(80.0), missing)]
    precise, fast = matmul.rowwise_tables(cases)

    column = precise.header.index("vs best peer")
    assert [row[column] for row in precise.rows] == ["0.50x", "8.00x", "2.00x", "0.50x"]
    assert {row[column] for row in fast.rows} == {"1.00x"}
    assert [row[-1] for row in precise.rows[:2]] == ["1.00x", "1.60x"]
    partial_run = matmul.rowwise_tables([cases[0], case(missing, missing)])[0]
    assert [row[column] for row in partial_run.rows] == ["0.50x", "-", "-", "-"]


def test_one_tiny_block_forces_the_exact_path_but_a_zero_block_does_not(bench):
    x = bench.normal(4, 128)
    assert not mlp.forces_exact_path(x)
    x[2, 32:64] *= 2.0**-20
    assert mlp.forces_exact_path(x)
    x[2, 32:64] = 0
    assert not mlp.forces_exact_path(x)


@pytest.mark.parametrize(("forces", "word"), [(False, "force"), (True, "avoid")])
def test_data_that_takes_the_other_mxfp8_path_is_refused(bench, suites, monkeypatch, forces, word):
    monkeypatch.setattr(mlp, "forces_exact_path", lambda matrix: forces)
    with pytest.raises(RuntimeError, match=f"should {word} MXFP8's exact path"):
        suites["mlp"].measure(bench)


def test_memory_counts_data_and_scales(bench, suites):
    cases = suites["memory"].measure(bench)
    weight, saved = ({k: e["bytes"] for k, e in case["entries"].items()} for case in cases[:2])

    assert (weight["bf16"], weight["fp8"]) == (2 * 256 * 128, 256 * 128 + 4 * 256)
    assert (saved["bf16"], saved["mxfp8"]) == (2 * 128 * 128, 128 * 128 * 33 // 32)
    assert SUITES["memory"].tables(cases)[0].rows[0][-1] == "0.516"
