"""`Pruner`: gradual block pruning during training."""

import weakref
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from lineal.core.blocks import Block, block_grid, checked_block, pattern_on, to_blocks
from lineal.core.versions import described
from lineal.nn import selection
from lineal.nn.linear import conv1d_base
from lineal.nn.module import require_module
from lineal.nn.sparsity import pattern_of
from lineal.sparse.sparsification import matrix_of, pack_layers, require_packable, unpackable

STATE_VERSION = 1
DEFAULT_UPDATES = 20


@dataclass(frozen=True)
class _Schedule:
    sparsity: float
    start: int
    end: int
    every: int
    regrow: float

    def __post_init__(self) -> None:
        for name in ("sparsity", "regrow"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int | float):
                raise TypeError(f"{name} is a {type(value).__name__}; pass a float")
            if not 0 <= value < 1:
                raise ValueError(f"{name} is {value}; pass a share from 0 up to, but not, 1")
        _require_count("every", self.every, 1)

    def is_due(self, step: int) -> bool:
        is_regular = self.start < step < self.end and (step - self.start) % self.every == 0
        return is_regular or step == self.end

    def remaining(self, step: int) -> float:
        return 1 - min(max(step - self.start, 0) / (self.end - self.start), 1)

    def sparsity_at(self, step: int) -> float:
        """Cubic: most blocks go early, while many are redundant and training can recover."""
        return self.sparsity * (1 - self.remaining(step) ** 3)


class _Target:
    """One weight that is being pruned. It stays dense, with zeros in its pruned blocks."""

    hook: RemovableHandle

    def __init__(self, layers: list[nn.Module], block: tuple[int, int]) -> None:
        self.layers, self.block = layers, block
        self.weight = layers[0].get_parameter("weight")
        self.shape = matrix_of(layers[0]).shape
        self.kept = torch.ones_like(self.scores(self.weight), dtype=torch.bool)
        self.pruned_elements = torch.zeros_like(self.weight, dtype=torch.bool)
        self.hidden: Tensor | None = None
        """In a step that ends with regrowth, the sum of the gradients before they were zeroed."""

    def scores(self, like_weight: Tensor) -> Tensor:
        blocks = block_grid(matrix_of(self.layers[0], like_weight), self.block)
        return torch.linalg.vector_norm(blocks, dim=(2, 3), dtype=torch.float32)

    def chosen(self, sparsity: float, regrow: float) -> Tensor:
        """The largest kept blocks, with the weakest traded for pruned ones of large gradient."""
        total = self.kept.numel()
        count, alive = min(max(total - round(sparsity * total), 1), total), int(self.kept.sum())
        gradients = None if self.hidden is None else self.scores(self.hidden)
        # A loss scaler's overflow says nothing about any block.
        if gradients is None or not 0 < gradients.max() < torch.inf:
            return _largest(self.scores(self.weight), self.kept, count)
        traded = min(round(regrow * count), total - alive)
        regrown = _largest(gradients, ~self.kept, traded)
        return regrown | _largest(self.scores(self.weight), self.kept, count - traded)

    def set_mask(self, kept: Tensor) -> None:
        self.kept = kept.to(self.weight.device)
        rows = (~self.kept).repeat_interleave(self.block[0], 0)[: self.shape[0]]
        pruned = rows.repeat_interleave(self.block[1], 1)[:, : self.shape[1]]
        # In place, since a CUDA graph of the backward pass may read it.
        matrix_of(self.layers[0], self.pruned_elements).copy_(pruned)

    def zero_pruned(self, like_weight: Tensor) -> None:
        """Once `sparsify` or a later Pruner has packed the weight, nothing is left to hold."""
        if like_weight.shape == self.pruned_elements.shape:
            self.pruned_elements = self.pruned_elements.to(like_weight.device)
            like_weight.detach().masked_fill_(self.pruned_elements, 0)

    def hide_gradient(self, weight: Tensor) -> None:
        """As soon as it arrives, so that clipping sees the norm that the packed layer will have."""
        if weight.grad is not None and weight.shape == self.pruned_elements.shape:
            if self.hidden is not None:
                self.hidden += weight.grad.detach()
            self.zero_pruned(weight.grad)

    def is_elementwise(self, state: object) -> bool:
        return isinstance(state, Tensor) and state.shape == self.weight.shape

    def packed(self, state: Tensor) -> Tensor | None:
        """State for each element, or as Adafactor's for each row or column, in the kept blocks."""
        sides: dict[Any, tuple[int, int]] = {self.weight.shape: self.block}
        if not conv1d_base(type(self.layers[0])):
            rows, columns = self.shape
            sides = {(rows, 1): (self.block[0], 1), (1, columns): (1, self.block[1])} | sides
        if state.shape not in sides:
            return None
        pattern = pattern_on(state.device, self.kept, self.shape, self.block)
        blocks = to_blocks(matrix_of(self.layers[0], state.expand_as(self.weight)), pattern)
        return blocks[:, : sides[state.shape][0], : sides[state.shape][1]].contiguous()


class Pruner:
    """Prunes blocks of linear layers gradually during training, and ends in packed layers.

    Call `step()` after each optimizer step, and `finish()` once `end` steps are done. Until then
    the weights stay dense, and their pruned blocks and those blocks' optimizer state stay zero.

    Args:
        sparsity: the share of each layer's blocks that is gone at step `end`.
        start, end: the steps between which the sparsity rises.
        every: the steps between two prunings. By default there are about 20.
        include: globs of the modules to prune. By default all linear layers that can be packed,
            but for those that `convert` leaves alone, such as heads and routers.
        skip: globs of modules to leave as they are. `skip` wins over `include`.
        regrow: the share of kept blocks that a pruning trades for pruned ones of large
            gradient, which restart from zero. It falls to nothing at `end`.
        group: the data-parallel ranks, which all prune as their first does. By default that of
            a DistributedDataParallel `model`, else every rank.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        sparsity: float,
        block: Block = 64,
        *,
        start: int = 0,
        end: int,
        every: int | None = None,
        include: selection.Globs | None = None,
        skip: selection.Globs = (),
        regrow: float = 0.0,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        require_module(model)
        optimizer = _state_owner(optimizer)
        _require_count("start", start, 0)
        _require_count("end", end, start + 1)
        every = max((end - start) // DEFAULT_UPDATES, 1) if every is None else every
        self._schedule = _Schedule(sparsity, start, end, every, regrow)
        self._model, self._optimizer, self._block = model, optimizer, checked_block(block)
        self._group, self._steps, self._finished = group, 0, False
        if isinstance(model, DistributedDataParallel):
            self._group, model = group or model.process_group, model.module
        self._targets = _targets(model, optimizer, self._block, include, skip)
        self._hooks = [
            optimizer.register_step_pre_hook(self._before_optimizer_step),
            optimizer.register_step_post_hook(self._after_optimizer_step),
        ]
        for target in self._targets.values():
            target.hook = target.weight.register_post_accumulate_grad_hook(target.hide_gradient)
            weakref.finalize(self, target.hook.remove)
        _unfinished().add(self)

    @property
    def sparsity(self) -> float:
        """The share of the chosen layers' blocks that is pruned now."""
        masks = [target.kept for target in self._targets.values()]
        return 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)

    def step(self) -> None:
        """Count one optimizer step, and prune if it is time. All ranks must call it."""
        self._steps += 1
        if self._schedule.is_due(self._steps):
            for target in self._targets.values():
                self._prune(target, self._chosen(target))
        self._prepare_regrowth()

    def finish(self) -> nn.Module:
        """Pack the layers and their optimizer state, and return the model. Training can go on."""
        if self._steps < self._schedule.end:
            raise ValueError(
                f"only {self._steps} of end={self._schedule.end} steps are done, so the layers "
                "are not pruned yet; call step() after each optimizer step"
            )
        if self._finished:
            return self._model
        for name, target in self._targets.items():
            for layer in target.layers:
                require_packable(layer, name or "the layer", self._block)
        for name, target in self._targets.items():
            self._pack_optimizer_state(name, target)
            target.hook.remove()
            del target.pruned_elements
        masks = {layer: t.kept for t in self._targets.values() for layer in t.layers}
        pack_layers(self._model, masks, self._block)
        for hook in self._hooks:
            hook.remove()
        _unfinished().discard(self)
        self._finished = True
        return self._model

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "settings": self._settings(),
            "steps": self._steps,
            "finished": self._finished,
            "masks": {name: target.kept.clone() for name, target in self._targets.items()},
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume. Load this before the model and the optimizer: it packs what was packed."""
        masks = self._checked_masks(state_dict)
        self._steps = state_dict["steps"]
        for name, target in self._targets.items():
            self._prune(target, masks[name].clone())
        self._prepare_regrowth()
        if state_dict["finished"]:
            self.finish()

    def _settings(self) -> dict[str, Any]:
        return asdict(self._schedule) | {"block": list(self._block)}

    def _checked_masks(self, state_dict: Mapping[str, Any]) -> Mapping[str, Tensor]:
        if self._finished:
            raise ValueError("this Pruner has packed its layers; resume with a fresh model and one")
        ours = self.state_dict()
        if state_dict.get("version") != STATE_VERSION or state_dict.keys() != ours.keys():
            raise ValueError(
                f"the state has version {state_dict.get('version')} and keys {list(state_dict)}, "
                f"but this lineal reads version {STATE_VERSION}; pass a Pruner's state_dict()"
            )
        if state_dict["settings"] != ours["settings"]:
            raise ValueError(
                f"the state was saved with {state_dict['settings']}, but this Pruner has "
                f"{ours['settings']}; build it with the same arguments"
            )
        _require_count("the state's steps", state_dict["steps"], 0)
        masks = state_dict["masks"]
        for name in masks.keys() | ours["masks"].keys():
            found, needed = (_describe_mask(side.get(name)) for side in (masks, ours["masks"]))
            if found != needed:
                raise ValueError(
                    f"for the layer {name!r} the state has {found}, but this Pruner has {needed}; "
                    "build it on the same model, with the same include= and skip="
                )
        return masks

    def _prune(self, target: _Target, kept: Tensor) -> None:
        target.set_mask(kept)
        target.zero_pruned(target.weight)
        for state in self._optimizer.state.get(target.weight, {}).values():
            if target.is_elementwise(state):
                target.zero_pruned(state)

    def _chosen(self, target: _Target) -> Tensor:
        schedule, has_ranks = self._schedule, dist.is_available() and dist.is_initialized()
        if has_ranks and target.hidden is not None:
            dist.all_reduce(target.hidden, group=self._group)
        regrow = schedule.regrow * schedule.remaining(self._steps)
        kept = target.chosen(schedule.sparsity_at(self._steps), regrow).to(torch.uint8)
        if has_ranks:
            dist.broadcast(kept, group=self._group, group_src=0)
        return kept.bool()

    def _prepare_regrowth(self) -> None:
        regrows = self._schedule.regrow > 0 and self._schedule.is_due(self._steps + 1)
        for target in self._targets.values():
            target.hidden = torch.zeros_like(target.weight) if regrows else None

    def _before_optimizer_step(self, *_: object) -> None:
        """For gradients that did not come from backward, or were changed since."""
        for target in self._targets.values():
            target.hide_gradient(target.weight)

    def _after_optimizer_step(self, *_: object) -> None:
        """A zero gradient does not hold a block still under closures or matrix-wise updates."""
        for target in self._targets.values():
            target.zero_pruned(target.weight)

    def _pack_optimizer_state(self, name: str, target: _Target) -> None:
        states = self._optimizer.state.get(target.weight, {})
        arrays = [key for key, x in states.items() if isinstance(x, Tensor) and x.dim() > 0]
        packed = {key: target.packed(states[key]) for key in arrays}
        states.update({key: array for key, array in packed.items() if array is not None})
        if any(array is None for array in packed.values()):
            # Not yet an error, since a run that ends here must be able to save its model.
            refusal = partial(_refuse_dense_state, name, target.weight, states)
            self._optimizer.register_step_pre_hook(refusal)


@cache
def _unfinished() -> "weakref.WeakSet[Pruner]":
    """A Pruner lets go of the gradients of a weight once another optimizer trains that."""
    pruners: weakref.WeakSet[Pruner] = weakref.WeakSet()

    def release(optimizer: Any, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        owner = getattr(optimizer, "optimizer", optimizer)
        for pruner in [each for each in pruners if each._optimizer not in (optimizer, owner)]:
            held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
            for target in pruner._targets.values():
                if id(target.weight) in held:
                    target.hook.remove()

    register_optimizer_step_pre_hook(release)
    return pruners


def _refuse_dense_state(name: str, weight: Tensor, state: object, optimizer: Any, *_: Any) -> None:
    if optimizer.state.get(weight) is state:
        raise RuntimeError(
            f"this optimizer's state for {name!r} is not for each element, so finish() could not "
            "pack it; build a new optimizer, or call optimizer.state.clear() to start it anew"
        )


def _state_owner(optimizer: object) -> torch.optim.Optimizer:
    """The optimizer itself, or the one inside a wrapper such as accelerate's."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}; pass a torch Optimizer")
    if hasattr(optimizer, "consolidate_state_dict"):
        raise TypeError(
            f"{type(optimizer).__name__} shards its state, which cannot be pruned or packed; "
            "prune with a plain optimizer"
        )
    inner = getattr(optimizer, "optimizer", None)
    return _state_owner(inner) if isinstance(inner, torch.optim.Optimizer) else optimizer


def _targets(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    block: tuple[int, int],
    include: selection.Globs | None,
    skip: selection.Globs,
) -> dict[str, _Target]:
    layers = selection.linears(model)
    if include is None:
        wanted = layers.keys() - selection.sensitive(model).keys()
    else:
        wanted = selection.matching(layers, include, "include")
    wanted -= selection.skipped(model, skip)
    left = unpackable(model, [layer for layer in layers if layer in wanted])
    trained = {id(p) for group in optimizer.param_groups for p in group["params"]}
    sharing: dict[int, list[nn.Module]] = {}
    for layer in (layer for layer in layers if layer in wanted):
        name = layers[layer][0] or "the layer"
        if layer in left and include is None:
            continue
        if layer in left or pattern_of(layer) is not None:
            reason = left.get(layer, "it is packed already")
            raise ValueError(f"{name} cannot be pruned: {reason}; name it in skip=")
        require_packable(layer, name, block)
        weight = layer.get_parameter("weight")
        if id(weight) not in trained or not weight.requires_grad:
            raise ValueError(
                f"the optimizer does not train the weight of {name}, so it could not recover from "
                "pruning; train it, or name it in skip="
            )
        sharing.setdefault(id(weight), []).append(layer)
    if not sharing:
        raise ValueError("the model has no linear layer to prune; name some in include=")
    return {layers[group[0]][0]: _Target(group, block) for group in sharing.values()}


def _largest(scores: Tensor, among: Tensor, count: int) -> Tensor:
    """The mask of the `count` largest scores among those marked. Ties go to the first."""
    ranked = scores.nan_to_num(torch.inf).masked_fill(~among, -1).flatten()
    ranks = ranked.argsort(descending=True, stable=True).argsort()
    return (ranks < count).view(scores.shape)


def _describe_mask(mask: object) -> str:
    return f"a mask that is {described(mask)}" if isinstance(mask, Tensor) else "no mask"


def _require_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a number of steps")
    if value < least:
        raise ValueError(f"{name} is {value}; pass at least {least}")
