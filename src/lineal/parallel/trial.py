"""Whether a model's code computes the same from a rank's shares as from whole tensors.

Two rehearsals show that, and which replicated modules get only a term of their gradient, and which
draw random numbers for a share. The ranks exchange nothing until both have ended, so none can hang.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from lineal.collectives.agreement import from_every_rank
from lineal.collectives.groups import peers_of
from lineal.parallel.arguments import samples
from lineal.parallel.randomness import Draws
from lineal.parallel.rehearsal import Note, Rehearsal
from lineal.parallel.replicas import LocalView, owner_of
from lineal.parallel.sketches import BINS, gathered, sketch

_TOLERANCES = {torch.float32: 0.01, torch.bfloat16: 0.06}
"""Code may round to 16 bits inside. The second dtype is for kernels that take nothing wider."""
_WHOLE_FEATURES = "use 'column-gather' and 'row-split' there"


class Trial:
    def __init__(self, model: nn.Module, mesh: DeviceMesh, sequence_dim: int | None) -> None:
        self.model, self.mesh, self.sequence_dim = model, mesh, sequence_dim
        self.names = {module: name or "the model" for name, module in model.named_modules()}
        self.draws = any(m.training and isinstance(m, nn.Dropout) for m in self.names)

    def run(self, call: Any) -> None:
        """Raise on every rank, or settle the model's modules."""
        try:
            whole, part = self._rehearse(call)
        except Exception as error:
            self._first_fault(0, str(error) or repr(error))
            raise
        wrong = (
            (turn, self._fault(note, note not in whole.notes))
            for turn, (note, got) in enumerate(part.notes.items(), 1)
            if note not in whole.notes or not _fits(got, whole.notes[note], note.shape, part.dtype)
        )
        if fault := self._first_fault(*next(wrong, (0, ""))):
            raise ValueError(fault)
        if torch.is_grad_enabled() and part.parameters:
            self._settle(whole, part)

    def _first_fault(self, turn: int, fault: str) -> str:
        """Of those that the ranks found. A later one may be only its effect."""
        found = from_every_rank((turn, fault), peers_of(self.mesh))
        return next((text for _, text in sorted(found) if text), "")

    def _rehearse(self, call: Any) -> tuple[Rehearsal, Rehearsal]:
        sample, whole = self._first_that_runs(call)
        is_calm = whole.has_drawn

        def run(other: Rehearsal | None, **options: bool) -> Rehearsal:
            rehearsal = Rehearsal(self.mesh, whole.dtype, other)
            try:
                return rehearsal.run(self.model, sample(), **options)
            except (RuntimeError, IndexError, AssertionError) as error:
                place = self.names[(rehearsal.running or [self.model])[-1]]
                raise ValueError(
                    f"{place} needs whole tensors but got one rank's share; {self._cures()}. "
                    f"It raised {error!r}"
                ) from error

        if whole.has_drawn:
            self.draws = True
            with torch.no_grad():
                ours, theirs = (run(other, listens=True).draws for other in (whole, None))
            self._give_numbers({m: not any(s in theirs[m] for s in ours[m]) for m in ours})
            whole = run(None, is_calm=True)
        return whole, run(whole, is_calm=is_calm)

    def _give_numbers(self, are_own: dict[nn.Module, bool]) -> None:
        """A switch ends a compiled graph, so there is none until some module draws for a share."""
        earlier = [draws for module in self.names if (draws := owner_of(module, Draws))]
        if any(are_own.values()) or any(draws.are_own for draws in earlier):
            for module, is_own in are_own.items():
                Draws.of(module, self.mesh).are_own[module.training] = is_own

    def _first_that_runs(self, call: Any) -> tuple[Callable[[], Any], Rehearsal]:
        dim = -2 if self.sequence_dim is None else self.sequence_dim
        for sample, dtype in itertools.product(samples(call, dim, self.mesh.size()), _TOLERANCES):
            try:
                return sample, Rehearsal(self.mesh, dtype, None).run(self.model, sample())
            except Exception as error:
                reason = f"{type(error).__name__}: {error}"
        raise ValueError(
            f"{type(self.model).__name__} must run on this input with whole tensors and without "
            "your hooks, so that its plan can be checked; if its code fits only a rank's share, "
            "divide its head counts after parallelize, or shard it with torch's "
            f"parallelize_module and lineal.parallel's styles. It raised {reason}"
        )

    def _fault(self, note: Note, is_misshapen: bool) -> str:
        cures = self._cures()
        if is_misshapen:
            cause = f"would have the shape {list(note.shape)}, which is only a rank's share"
            if note.place.startswith("output"):
                cures = f"do not ask for hidden states or attention weights, or {cures}"
        elif note.is_gradient:
            cause = (
                "would get only a part of its gradient, as when a tensor that all ranks hold "
                "whole acts on a rank's features"
            )
        else:
            cause = (
                "would differ from the unsharded model's: the code before it mixes or splits "
                "features or tokens, of which a rank has only its share"
            )
        return f"with this plan {note.place} {cause}; {cures}"

    def _cures(self) -> str:
        if self.sequence_dim is None:
            return f"leave its layers out of the plan, or {_WHOLE_FEATURES}"
        return (
            "parallelize without sequence parallelism, or if it is attention, give it a head_dim "
            "and put its layers into the plan"
        )

    def _settle(self, whole: Rehearsal, part: Rehearsal) -> None:
        """Every rank has all the ranks' gradients here, and so decides alike."""
        nothing = torch.zeros(BINS, dtype=torch.float64, device=part.device)
        rows = [
            torch.stack([nothing if x.grad is None else sketch(x.grad) for _, x in run.parameters])
            for run in (whole, part)
        ]
        every = gathered(torch.stack(rows), self.mesh.get_group(), part.device).cpu()
        ways = {module: {False, True} for module in part.called}
        for index, (module, x) in enumerate(part.parameters):
            wanted, terms = every[0, 0, index], every[:, 1, index]
            results = {False: terms, True: terms.sum(0)}
            fitting = {way for way, got in results.items() if _fits(got, wanted, x.shape, x.dtype)}
            ways[module] = ways.get(module, fitting) & fitting
        for module in (module for module in self.names if module in part.called):
            view = owner_of(module, LocalView)
            if view is not None and view.sums_gradients is None and ways[module]:
                view.sums_gradients = min(ways[module])
            if bool(view and view.sums_gradients) not in ways[module]:
                cure = _WHOLE_FEATURES
                if view is not None and ways[module]:
                    cure = f"plan it as {'per-head' if True in ways[module] else 'replicate'!r}"
                raise ValueError(
                    f"with this plan the Parameters of {self.names[module]} would not get the "
                    f"unsharded model's gradients; {cure}"
                )


def _fits(got: Tensor, wanted: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    """Elements are near 1, so a tensor that is far smaller may be all rounding error."""
    size = wanted.norm() + 0.1 * torch.Size(shape).numel() ** 0.5
    return bool(((got - wanted).norm(dim=-1) <= _TOLERANCES[dtype] * size).all())
