"""That all ranks make the same call: in a ledger by default, or on request before each is sent."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._library.effects import EffectType
from torch.distributed._functional_collectives import _are_we_tracing

from lineal.collectives.groups import Peers, backends_of, peers_of
from lineal.collectives.ledger import FIRST_CALLS, Note, Verdict, ledger_of, require_same
from lineal.collectives.messages import padded

Kind = tuple[torch.dtype, bool, str]
"""A tensor's dtype, whether it is on the CPU, and words for what else the ranks must share."""
Call = tuple[str, tuple[Kind, ...], tuple[Sequence[int], ...], Sequence[int], Sequence[int]]
"""Its name, each tensor's kind and shape, and the lengths that go to and come from each rank.
A length of -1 in a shape may differ. It is a plain tuple, since every collective makes one."""

_enabled = False


@contextmanager
def check_agreement() -> Iterator[None]:
    """Before each collective, compare the ranks' calls, and raise on all of them if any differ.

    Every rank must enter this. It holds for all threads of the process.
    """
    global _enabled
    before, _enabled = _enabled, True
    try:
        yield
    finally:
        _enabled = before


def compare(peers: Peers, call: Call) -> None:
    """Within `check_agreement`, raise on every rank unless all give the same call."""
    if _enabled:
        # Lengths can be symbolic, so they are put into words only at run time.
        name, kinds, shapes, sent, expected = call
        dimensions = [len(shape) for shape in shapes]
        lengths = [length for shape in shapes for length in shape]
        labels = "\n".join([_label(*kind) for kind in kinds])
        _compare_now(peers.name, name, labels, dimensions, lengths, list(sent), list(expected))


def enter(peers: Peers, call: Call, *, waits: bool = False) -> Verdict | None:
    """Otherwise, note a call that is about to be sent.

    One of a group's first calls gets a verdict that must precede the use of its result, unless it
    `waits` for that here.
    """
    if _enabled:
        return None
    if torch.compiler.is_dynamo_compiling() or (
        torch._C._len_torch_dispatch_stack() and _are_we_tracing()
    ):
        return _close_ledger(peers.name)
    ledger = ledger_of(peers)
    if not ledger.is_open:
        return None
    name, kinds, shapes, sent, expected = call
    if ledger.calls >= FIRST_CALLS:
        ledger.add((name, kinds), shapes, sent, expected)
        return None
    text = _text(name, [_label(*kind) for kind in kinds], shapes)
    if waits:
        return ledger.post(Note(text))()
    size = sum(kind[0].itemsize * math.prod(s) for kind, s in zip(kinds, shapes, strict=True))
    return ledger.post(Note(text, sent, expected, size))


def gradient_words(x: torch.Tensor) -> str:
    """A difference does harm only if backward follows, so by default it is allowed."""
    return " requiring grad" if _enabled and x.requires_grad and torch.is_grad_enabled() else ""


def from_every_rank(value: Any, peers: Peers) -> list[Any]:
    """As JSON: torch's `all_gather_object` needs NumPy, and unpickles whatever arrives."""
    native, backends = torch.ops._c10d_functional, backends_of(peers.name)
    device = "cpu" if "cpu" in backends else next(iter(backends))

    def gathered(row: torch.Tensor) -> list[list[int]]:
        rows = native.all_gather_into_tensor(row.to(device), peers.size, peers.name)
        return native.wait_tensor(rows).tolist()

    text = torch.tensor([list(json.dumps(value).encode())], dtype=torch.uint8, device="cpu")
    (longest,) = max(gathered(torch.tensor([[text.numel()]], device="cpu")))
    return [json.loads(bytes(row).rstrip(b"\0")) for row in gathered(padded(text, 1, longest))]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _close_ledger(group: str) -> None:
    """A graph's calls go uncounted, and one rank may run a graph where another has none."""
    ledger_of(peers_of(group)).close()


@torch.library.custom_op("lineal::require_agreement", mutates_args=())
def _compare_now(
    group: str,
    call: str,
    labels: str,
    dimensions: list[int],
    lengths: list[int],
    sent: list[int],
    expected: list[int],
) -> None:
    remaining = iter(lengths)
    shapes = [[next(remaining) for _ in range(count)] for count in dimensions]
    own = Note(_text(call, labels.splitlines(), shapes), sent, expected)
    require_same([Note(*note) for note in from_every_rank(own, peers_of(group))])


_compare_now.register_fake(lambda *arguments: None)
# It has no result, so the compiler would delete it.
_compare_now.register_effect(EffectType.ORDERED)


def _label(dtype: torch.dtype, is_cpu: bool, words: str) -> str:
    return f"{'cpu' if is_cpu else 'gpu'} {dtype}{words}"


def _text(call: str, labels: Sequence[str], shapes: Sequence[Sequence[int]]) -> str:
    items = [
        f"{label} {list(shape)}".replace("-1", "*")
        for label, shape in zip(labels, shapes, strict=True)
    ]
    return f"{call} of {', '.join(items) or 'nothing'}"
