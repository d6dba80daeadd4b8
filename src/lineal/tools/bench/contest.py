"""The method: check each contender, then time them all in turn, with a control for noise."""

import gc
import math
import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

import torch
from torch import Tensor

from lineal.tools.bench.checks import Check, WrongResult
from lineal.tools.bench.timing import Call, Sampler, Timer, cuda_timer, no_timer

CONTROL = "control"
"""The first contender once more. Its distance from the first shows how far to trust a ratio."""
ROUNDS = 10
_LONGEST_REASON = 300


class Entry(TypedDict, total=False):
    """What became of one contender. Only "ok" comes with figures, and the others with a reason."""

    status: Literal["ok", "missing", "failed", "wrong"]
    reason: str
    microseconds: float
    samples: list[float]
    bytes: int
    peak_bytes: int
    """The most that it holds during a call, with all that it keeps between calls."""


class Case(TypedDict):
    name: str
    entries: dict[str, Entry]


@dataclass(frozen=True)
class Contender:
    name: str
    prepare: Callable[[], Sequence[Call]]
    """Imports and builds what is needed, and gives one call for each copy of the inputs."""
    check: Check
    ours: bool = False
    graph: bool = True
    bytes: int | None = None
    """The least traffic that the work needs, where bandwidth is the measure."""


@dataclass(frozen=True)
class Bench:
    """Where and how the suites run."""

    device: torch.device
    cache_bytes: int
    timer: Timer = cuda_timer
    progress: Callable[[str], None] = lambda message: None
    only: Collection[str] = ()
    """If it names contenders, the others are left out."""

    @property
    def timed(self) -> bool:
        """False if the run only checks, and throws its times away."""
        return self.timer is not no_timer

    def normal(self, *shape: int) -> Tensor:
        """Random data: constant data draws less power, and so runs at a higher clock."""
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def copies_past_cache(self, input_bytes: int) -> int:
        """How many copies of the inputs to take in turn, so that none is found in the cache."""
        return math.ceil(2.5 * self.cache_bytes / input_bytes)

    def contest(
        self, name: str, contenders: Sequence[Contender], rounds: int = ROUNDS, weigh: bool = False
    ) -> Case:
        """A fault of ours raises; a peer's is recorded in place of its time.

        `weigh` measures peak memory on a GPU, for contenders that make all they hold in `prepare`.
        """
        self.progress(name)
        contenders = [each for each in contenders if not self.only or each.name in self.only]
        entries: dict[str, Entry] = {}
        samplers: dict[str, Sampler] = {}
        for contender in contenders:
            try:
                samplers[contender.name], entries[contender.name] = self._enter(contender, weigh)
            except Exception as error:
                if not contender.ours:
                    entries[contender.name] = _peer_fault(error)
                elif isinstance(error, WrongResult):
                    raise WrongResult(f"{contender.name} is wrong in {name}: {error}") from error
                else:
                    raise
        if contenders and contenders[0].name in samplers:
            samplers[CONTROL] = samplers[contenders[0].name]
            entries[CONTROL] = entries[contenders[0].name].copy()
        for key, samples in _alternate(samplers, rounds).items():
            entries[key]["microseconds"] = statistics.median(samples)
            entries[key]["samples"] = [round(sample, 2) for sample in samples]
        return {"name": name, "entries": entries}

    def _enter(self, contender: Contender, weigh: bool) -> tuple[Sampler, Entry]:
        entry: Entry = {"status": "ok"}
        if contender.bytes is not None:
            entry["bytes"] = contender.bytes
        weigh = weigh and self.device.type == "cuda"
        held_by_others = _held_bytes() if weigh else 0
        calls = contender.prepare()
        for call in calls:
            contender.check(call())
        if weigh:
            entry["peak_bytes"] = _peak_bytes(calls[0]) - held_by_others
        return self.timer(calls, contender.check, contender.graph), entry


def _held_bytes() -> int:
    """Garbage that is freed later would lower a peak, and finalizers make more."""
    while gc.collect():
        pass
    return torch.cuda.memory_allocated()


def _peak_bytes(call: Call) -> int:
    gc.collect()  # What preparing it has left, such as the weights before they were frozen.
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated()


def _alternate(samplers: dict[str, Sampler], rounds: int) -> dict[str, list[float]]:
    """A GPU's clock depends on what just ran, so the order both rotates and reverses."""
    names = list(samplers)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(1 + rounds):
        shift = turn * len(names) // (1 + rounds)
        order = names[shift:] + names[:shift]
        for name in reversed(order) if turn % 2 else order:
            samples[name].append(samplers[name]())
    return {name: taken[1:] for name, taken in samples.items()}


def _peer_fault(error: Exception) -> Entry:
    message = str(error).strip().partition("\n")[0][:_LONGEST_REASON]
    if isinstance(error, WrongResult):
        return {"status": "wrong", "reason": message}
    if isinstance(error, ModuleNotFoundError):
        return {"status": "missing", "reason": message}
    return {"status": "failed", "reason": f"{type(error).__name__}: {message}"}
