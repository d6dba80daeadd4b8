"""Prove that a function of q, k, cos and sin is a rotary embedding: its trace is a formula's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lineal.core.formats import FLOAT_DTYPES
from lineal.model.fusion.outside import Read, Unwatchable, note_reads
from lineal.model.fusion.tracing import Symbol, Trace
from lineal.nn.rotary import Formula

_Turn = Callable[[Tensor, Tensor, Tensor], Tensor]


def _halves(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)


def _chunks(x: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


def _neighbours(x: Tensor) -> Tensor:
    return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)


def _summed(partners: Callable[[Tensor], Tensor], x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos + partners(x) * sin


def _by_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = torch.chunk(x, 2, dim=-1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)


def _widened_last(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x.float() * cos + _neighbours(x).float() * sin


_PARTS: tuple[dict[str, Any], ...] = ({}, {"partial": True})
_CASTS: tuple[dict[str, Any], ...] = ({}, {"narrows": True}, {"narrows": True, "widens": True})
_KNOWN: tuple[tuple[Formula, _Turn], ...] = (
    *(
        (Formula(**pairs, **part, **cast), partial(_summed, partners))
        for partners, pairs in (
            (_halves, {}),
            (_neighbours, {"adjacent": True}),
            (_neighbours, {"adjacent": True, "tables": "first half"}),
            (_chunks, {}),
        )
        for cast in _CASTS
        for part in _PARTS
    ),
    (Formula(tables="pairs"), _by_pairs),
    (Formula(adjacent=True, tables="first half", narrows=True, widens=True), _widened_last),
)


def _embedded(formula: Formula, turn: _Turn, own_dtypes: bool, *inputs: Tensor) -> list[Tensor]:
    """Without `own_dtypes`, k goes back to the dtype of q. No call with two dtypes is fused."""
    q, k, *tables = inputs
    tables = [table.unsqueeze(1) for table in tables]
    if formula.tables == "first half":
        tables = [x[..., : x.shape[-1] // 2].repeat_interleave(2, dim=-1) for x in tables]
    results = []
    for given in (q, k):
        x = given.float() if formula.widens and turn is not _widened_last else given
        if formula.partial:
            width = tables[0].shape[-1]
            x = torch.cat((turn(x[..., :width], *tables), x[..., width:]), dim=-1)
        else:
            x = turn(x, *tables)
        results.append(x.to((given if own_dtypes else q).dtype) if formula.narrows else x)
    return results


class _SlicingTrace(Trace):
    """It can compare two indexings, which a plain trace takes to differ."""

    def apply(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        if function is Tensor.__getitem__ and type(arguments[1]) is tuple:
            function, arguments = "index", (arguments[0], *map(_spelled, arguments[1]))
        return super().apply(function, arguments, keywords)


def _spelled(index: Any) -> Any:
    if type(index) is slice:
        start = index.start if type(index.start) is Symbol else index.start or None
        return "slice", start, index.stop, index.step
    return "..." if index is ... else index


def verify_rotation(function: Any) -> tuple[Formula, tuple[Read, ...]] | str:
    """What `function` computes, and the globals on which that rests. Or why it is unknown."""
    try:
        note_reads(function, "its own code", object, {})  # Only a pure function is run.
    except Unwatchable as error:
        return f"depends on {error}, which cannot be watched"

    class Caller(nn.Module):
        def forward(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
            return function(q, k, cos, sin)

    # An unknown dtype shows whose dtype a cast takes, and the known ones any branch on it.
    known = [(*each, own_dtypes) for each in _KNOWN for own_dtypes in {True, not each[0].narrows}]
    dtypes: tuple[Any, ...] = (None, *FLOAT_DTYPES)
    for dtype in dtypes:
        trace = _SlicingTrace(Caller(), lambda _: False, dtype)
        if trace.failure is not None:
            return trace.failure
        inputs = trace.inputs.values()
        match = next((x for x in known if trace.equals(partial(_embedded, *x, *inputs))), None)
        if match is None:
            return "is not exactly a known rotary embedding"
        known = [match]
    formula = known[0][0]
    return formula._replace(keeps_order=_keeps_order(function, formula)), (*trace.reads.values(),)


def _keeps_order(function: Any, formula: Formula) -> bool:
    """A sum takes the strides of its first term, and a trace does not say which that is."""
    x = torch.zeros(2, 3, 2, 4, device="cpu").transpose(1, 2)
    table = torch.zeros(2, 3, 2 if formula.tables == "pairs" else 4, device="cpu")
    return function(x, x, table, table)[0].stride() == x.stride()
