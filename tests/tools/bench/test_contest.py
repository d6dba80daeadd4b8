import gc
import importlib
from dataclasses import replace

import pytest
import torch

from lineal.tools.bench.checks import WrongResult, bits_check
from lineal.tools.bench.contest import CONTROL, ROUNDS, Contender

RIGHT = torch.arange(4.0)


def contender(name, *makers, ours=False):
    calls = [lambda make=make: [make()] for make in makers or [RIGHT.clone]]
    return Contender(name, lambda: calls, bits_check({"the result": RIGHT}), ours=ours)


def test_the_order_turns_and_the_first_round_is_dropped(bench):
    order, names = [], iter("abc")

    def timer(calls, check, graph):
        name = next(names)

        def sample():
            order.append(name)
            return 1000.0 if len(order) <= 4 else float(len(order))

        return sample

    case = replace(bench, timer=timer).contest("case", [contender(name) for name in "abc"])

    rounds = [order[start : start + 4] for start in range(0, len(order), 4)]
    assert all(sorted(turn) == ["a", "a", "b", "c"] for turn in rounds)
    assert {turn.index("b") for turn in rounds} == {0, 1, 2, 3}
    assert {turn.index("b") < turn.index("c") for turn in rounds} == {True, False}
    assert list(case["entries"]) == ["a", "b", "c", CONTROL]
    for entry in case["entries"].values():
        samples = sorted(entry["samples"])
        assert len(samples) == ROUNDS and samples[-1] < 1000
        assert samples[ROUNDS // 2 - 1] <= entry["microseconds"] <= samples[ROUNDS // 2]
    assert case["entries"][CONTROL]["samples"] != case["entries"]["a"]["samples"]


def test_a_peer_that_is_missing_fails_or_is_wrong_is_reported_and_not_timed(bench):
    entries = bench.contest(
        "case",
        [
            contender("missing", lambda: importlib.import_module("no_such_peer")),
            contender("failed", lambda: RIGHT.view(3)),
            contender("wrong", lambda: RIGHT + 1),
            contender("ours", ours=True),
        ],
    )["entries"]

    assert entries.pop("ours")["microseconds"] == 10
    assert [entry["status"] for entry in entries.values()] == ["missing", "failed", "wrong"]
    assert all(set(entry) == {"status", "reason"} for entry in entries.values())


def test_our_wrong_result_on_any_copy_of_the_inputs_aborts(bench):
    ours = contender("ours", RIGHT.clone, lambda: RIGHT.clamp_max(2), ours=True)
    with pytest.raises(WrongResult, match=r"ours is wrong in case: 1 of 4 .* at \[3\]"):
        bench.contest("case", [ours])


def test_our_crash_is_not_recorded_as_a_peers_would_be(bench):
    with pytest.raises(RuntimeError, match="shape"):
        bench.contest("case", [contender("ours", lambda: RIGHT.view(3), ours=True)])


def test_the_copies_of_the_inputs_outgrow_the_cache(bench):
    assert bench.copies_past_cache(100) * 100 > 2 * bench.cache_bytes
    assert bench.copies_past_cache(10 * bench.cache_bytes) == 1


def test_only_the_named_contenders_are_prepared(bench):
    unprepared = Contender("a", None, None, ours=True)
    case = replace(bench, only=["b"]).contest("case", [unprepared, contender("b")])
    assert list(case["entries"]) == ["b", CONTROL]


def test_a_peak_counts_what_a_side_keeps_and_a_call_needs_but_no_other_side(bench, monkeypatch):
    card = {"held": 1000, "peak": 0}

    def use(size, kept=0):
        card.update(peak=max(card["peak"], card["held"] + size), held=card["held"] + kept)
        return [RIGHT]

    def side(name, kept, needed):
        def prepare():
            use(500, kept)
            return [lambda: use(needed)]

        return Contender(name, prepare, lambda results: None, ours=True)

    monkeypatch.setattr(gc, "collect", lambda: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: card["held"])
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: card["peak"])
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: card.update(peak=0))
    sides = [side("a", 100, 30), side("b", 50, 7)]
    case = replace(bench, device=torch.device("cuda")).contest("case", sides, weigh=True)
    assert [case["entries"][name]["peak_bytes"] for name in "ab"] == [130, 57]
