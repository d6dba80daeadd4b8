"""Where a folder has the matrices of a stack of experts: in 3-D tensors, or one by one."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from lineal.checkpoint.matching import Target, plain_name, require_shape
from lineal.checkpoint.source import E2M1, Weights
from lineal.core.versions import CheckpointError
from lineal.nn import selection
from lineal.nn.experts_layer import stack_names

Names = tuple[str, str, str]
"""Those of an expert's gate, up and down matrix."""
NAMES: tuple[Names, ...] = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("fc1", "fc3", "fc2"),
)
"""The first are for a model that transformers knows only with stacks, as servers read them."""
_MATRIX = re.compile(r"(.+)\.(\d+)\.(\w+)\.weight")


class Stack(NamedTuple):
    """The stored tensors of one Parameter of experts."""

    shape: tuple[int, int, int]
    """[E, N, K]"""
    groups: list[list[str]]
    """The keys of each expert, or of all at once. The rows of gate come before those of up."""
    is_turned: bool
    """The stored matrices are [K, N]."""
    has_halves: bool
    """Gate and up are the two halves of each matrix."""

    @property
    def piece_shape(self) -> tuple[int, int, int]:
        """The experts, rows and columns that each key holds."""
        experts, rows, columns = self.shape
        return experts // len(self.groups), rows // len(self.groups[0]), columns


def shape_of(module: Any, stack: str) -> tuple[int, int, int]:
    """[E, N, K] of one of a module's stacks."""
    experts, rows, columns = getattr(module, stack).shape
    return (experts, columns, rows) if module.is_transposed else (experts, rows, columns)


def parts_of(module: Any, stack: str, names: Names = NAMES[0]) -> tuple[str, ...]:
    """The matrices of each expert in a stack. Interleaved gate and up stay one."""
    if stack != "gate_up_proj":
        return names[2:] if stack == "down_proj" else names[1:2]
    return names[:2] if module.is_concatenated else (stack,)


def block_of(key: str) -> str | None:
    """The stored name of the experts to which this single matrix belongs."""
    found = _MATRIX.fullmatch(key)
    return found and found[1]


def with_matrices(
    model: nn.Module, keys: Iterable[str], place: Callable[[Iterable[str]], dict[str, Target]]
) -> dict[str, Target]:
    """What `place` gives for `keys`, and targets for single matrices that it knows only stacked."""
    targets = place(keys)
    left = [found for key in keys if key not in targets and (found := _MATRIX.fullmatch(key))]
    blocks = place({f"{found[1]}.down_proj" for found in left}) if left else {}
    experts = {plain_name(n): m for m, names in selection.experts(model).items() for n in names}
    for found in left:
        target = blocks.get(f"{found[1]}.down_proj")
        if target is None or (name := target.key.rpartition(".")[0]) not in experts:
            continue
        for stack in stack_names(experts[name]):
            if found[3] in (parts := parts_of(experts[name], stack)):
                targets[found[0]] = Target(f"{name}.{stack}", True, parts.index(found[3]))
    return targets


def sources(targets: Mapping[str, Target]) -> dict[str, dict[str, Target]]:
    """For each of a model's keys, the stored ones that fill it."""
    found: dict[str, dict[str, Target]] = {}
    for key, target in targets.items():
        found.setdefault(target.key, {})[key] = target
    return found


def find(weights: Weights, module: Any, stack: str, targets: Mapping[str, Target]) -> Stack | None:
    """From the `targets` that fill it. None if there are none, or transformers permutes them."""
    if not targets or any(target.part is None for target in targets.values()):
        return None
    keys = sorted(targets, key=lambda key: targets[key].part or 0)
    shape, first = shape_of(module, stack), weights.headers[keys[0]].shape
    parts = parts_of(module, stack)
    if block_of(keys[0]) is not None and len(first) != 3:
        found = Stack(shape, _by_expert(weights, keys, shape[0], parts), False, len(parts) == 2)
        needed: tuple[int, ...] = found.piece_shape[1:]
    else:
        # A rule of transformers may transpose a lone tensor, if it does not fit as it is.
        is_misfit = len(keys) == 1 and first != getattr(module, stack).shape
        is_turned = module.is_transposed != (is_misfit and targets[keys[0]].rearranged)
        is_turned &= weights.headers[keys[0]].dtype != E2M1  # They are packed along their rows.
        found = Stack(shape, [keys], is_turned, len(parts) == 2)
        experts, rows, columns = found.piece_shape
        needed = (experts, columns, rows) if is_turned else (experts, rows, columns)
    for key in keys:
        require_shape(weights, key, needed)
    return found


def _by_expert(
    weights: Weights, keys: list[str], experts: int, parts: Sequence[str]
) -> list[list[str]]:
    groups: dict[int, list[str]] = {index: [] for index in range(experts)}
    for key in keys:
        found = _MATRIX.fullmatch(key)
        groups.setdefault(int(found[2]) if found else -1, []).append(key)
    for index, group in groups.items():
        if len(group) != (needed := len(parts) * (0 <= index < experts)):
            raise CheckpointError(
                f"{weights.folder} holds {len(group)} matrices like {keys[0]} for expert {index}, "
                f"but the model of {weights.config} needs {needed}; pass a whole checkpoint of it"
            )
    return list(groups.values())
