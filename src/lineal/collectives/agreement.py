"""The opt-in check that all ranks make the same call."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._library.effects import EffectType

from lineal.collectives.groups import Peers, backends_of, peers_of
from lineal.collectives.messages import padded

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


def is_checking() -> bool:
    return _enabled


def require_agreement(
    peers: Peers,
    call: str,
    labels: Sequence[str],
    shapes: Sequence[Sequence[int]],
    sent: Sequence[int] = (),
    expected: Sequence[int] = (),
) -> None:
    """Raise on every rank unless all give the same call, labels and shapes.

    `sent` has the length that goes to each rank, and `expected` the one that should come from it.
    A length of -1 in a shape is one that may differ.
    """
    # Lengths can be symbolic, so they are put into words only at run time.
    dimensions = [len(shape) for shape in shapes]
    lengths = [length for shape in shapes for length in shape]
    _compare(peers.name, call, "\n".join(labels), dimensions, lengths, list(sent), list(expected))


@torch.library.custom_op("lineal::require_agreement", mutates_args=())
def _compare(
    group: str,
    call: str,
    labels: str,
    dimensions: list[int],
    lengths: list[int],
    sent: list[int],
    expected: list[int],
) -> None:
    words = ("*" if length < 0 else str(length) for length in lengths)
    shapes = [", ".join(next(words) for _ in range(count)) for count in dimensions]
    pairs = zip(labels.splitlines(), shapes, strict=True)
    text = f"{call} of " + (", ".join(f"{label} [{shape}]" for label, shape in pairs) or "nothing")
    calls = _from_every_rank((text, sent, expected), peers_of(group))
    if any(other != text for other, _, _ in calls):
        _disagree([f"rank {rank}: {other}" for rank, (other, _, _) in enumerate(calls)])
    counts = {len(lengths) for _, sends, awaits in calls for lengths in (sends, awaits)}
    if counts not in ({0}, {len(calls)}) or any(
        length != calls[receiver][2][sender]
        for sender, (_, sends, _) in enumerate(calls)
        for receiver, length in enumerate(sends)
    ):
        _disagree(_lengths(calls))


_compare.register_fake(lambda *arguments: None)
# It has no result, so the compiler would delete it.
_compare.register_effect(EffectType.ORDERED)


def _from_every_rank(value: Any, peers: Peers) -> list[Any]:
    """As JSON: torch's `all_gather_object` needs NumPy, and unpickles whatever arrives."""
    native, backends = torch.ops._c10d_functional, backends_of(peers.name)
    device = "cpu" if "cpu" in backends else next(iter(backends))

    def gathered(row: torch.Tensor) -> list[list[int]]:
        rows = native.all_gather_into_tensor(row.to(device), peers.size, peers.name)
        return native.wait_tensor(rows).tolist()

    text = torch.tensor([list(json.dumps(value).encode())], dtype=torch.uint8, device="cpu")
    (longest,) = max(gathered(torch.tensor([[text.numel()]], device="cpu")))
    return [json.loads(bytes(row).rstrip(b"\0")) for row in gathered(padded(text, 1, longest))]


def _lengths(calls: Sequence[tuple[str, list[int], list[int]]]) -> list[str]:
    return [
        f"rank {rank}: {text} sends {sent or 'equal lengths'} and expects {expected or 'the same'}"
        for rank, (text, sent, expected) in enumerate(calls)
    ]


def _disagree(lines: Sequence[str]) -> None:
    raise ValueError("\n  ".join(["the ranks disagree; make their calls match:", *lines]))
