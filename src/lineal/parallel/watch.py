"""What comes before a call of a sharded model: its trial, and keeping the ranks in step."""

import contextvars
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import variables
from torch._dynamo.comptime import comptime
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._guards import active_fake_mode
from torch._library.effects import EffectType
from torch.distributed.device_mesh import DeviceMesh

from lineal.collectives.groups import resolve_group
from lineal.parallel import randomness
from lineal.parallel.arguments import tensors_in
from lineal.parallel.eager import eager
from lineal.parallel.inputs import Comparisons
from lineal.parallel.rehearsal import SIZES
from lineal.parallel.replicas import device_of
from lineal.parallel.sequence import blocks_around
from lineal.parallel.trial import Trial

_NO_CALL = 1000
"""Deeper than any module."""


class Watch:
    """Hooks on a model and on its parts down to the blocks. They check the outermost call."""

    changes = 0
    """Counts the adapters that sharded models have got, each of which calls for a new trial."""

    def __init__(self, model: nn.Module, mesh: DeviceMesh, sequence_dim: int | None) -> None:
        self.mesh, self.sequence_dim, self.depth = mesh, sequence_dim, _NO_CALL
        self.tried: dict[tuple[Any, ...], bool] = {}
        """For each kind of call that has passed its trial, whether it draws random numbers."""
        self.draws: bool | None = None
        """That of the latest call."""
        entries = {"": 0}
        for name, layer in model.named_modules():
            if name and "_sharding" in vars(layer):
                path, blocks = name.split("."), blocks_around(model, name)
                parent = model.get_submodule(".".join(path[:-1]))
                vars(parent)[SIZES] = {k: v for k, v in vars(parent).items() if type(v) is int}
                for depth in range(1, len(path) if blocks or sequence_dim is None else 0):
                    module = model.get_submodule(above := ".".join(path[:depth]))
                    is_block = blocks is not None and module in list(blocks)
                    if module is not blocks and (not is_block or sequence_dim is None):
                        entries[above] = depth
                    if is_block:
                        break
        for name, depth in entries.items():
            module = model.get_submodule(name)
            module.register_forward_pre_hook(partial(self.enter, depth), with_kwargs=True)
            module.register_forward_hook(partial(self.leave, depth), always_call=True)
        randomness.Draws(model, mesh)  # A hook that is added during a call misses that call.
        if hasattr(model, "generation_config"):
            vars(model)["generate"] = partial(self.generate, model.generate)

    def generate(self, generate: Any, *args: Any, **kwargs: Any) -> Any:
        """Ranks that sampled other tokens would mix them, and then await one that has stopped."""
        group, device = self.mesh.get_group(), device_of(self.mesh)
        Comparisons.count(group, device, (args, kwargs), is_new=True)
        randomness.follow_first_rank(group, device)
        return generate(*args, **kwargs)

    def enter(self, depth: int, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if self.depth < depth:
            return
        if torch.compiler.is_dynamo_compiling():
            comptime(_try_while_tracing)
            tensors = [x.detach() for x in tensors_in((args, kwargs))]
            _keep_in_step(
                self.mesh.get_group().group_name, self.mesh.device_type, tensors, self.draws
            )
        else:
            self._check(depth, module, args, kwargs)
        self.depth = depth

    def leave(self, depth: int, *_: Any) -> None:
        if self.depth == depth:
            self.depth = _NO_CALL

    @eager
    def _check(self, depth: int, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        is_recomputed = depth and torch._C._current_graph_task_id() != -1
        device = device_of(self.mesh)
        if not (is_recomputed or randomness.is_capturing(device) or active_fake_mode()):
            if not self._try(depth, module, args, kwargs):
                Comparisons.count(self.mesh.get_group(), device, (args, kwargs))
            if self.draws:
                randomness.follow_first_rank(self.mesh.get_group(), device)

    def _try(self, depth: int, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether this is a new kind of call, which has now had its trial."""
        # A reentrant checkpoint runs a block without gradients at first.
        trains = torch.is_grad_enabled() or bool(depth and module.training)
        given = [
            (key, getattr(x, "requires_grad", None))
            for key, x in (*enumerate(args), *kwargs.items())
            if x is not None and x is not False
        ]
        kind = (id(module), module.training, trains, Watch.changes, *given)
        is_new = kind not in self.tried
        if is_new:
            trial, device = Trial(module, self.mesh, self.sequence_dim), device_of(self.mesh)
            if device.type == "cuda":
                torch.cuda.synchronize()
            # A new thread has no autocast, inference mode, dispatch mode, checkpoint or compiler.
            with ThreadPoolExecutor(1) as thread:
                work = partial(
                    _run, trial, device, torch.get_default_device(), trains, (args, kwargs)
                )
                thread.submit(contextvars.copy_context().run, work).result()
            self.tried[kind] = trial.draws
        self.draws = self.tried[kind]
        return is_new

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"tried": {}, "draws": None, "depth": _NO_CALL}


def is_watched(module: Any) -> bool:
    hooks = getattr(module, "_forward_pre_hooks", {}).values()
    return any(
        getattr(getattr(hook, "func", None), "__func__", None) is Watch.enter for hook in hooks
    )


# `Module.compile` would make a graph of the hook alone. Inside another frame it is still traced.
skip_code(Watch.enter.__code__)


def _run(
    trial: Trial, device: torch.device, default: torch.device, trains: bool, call: Any
) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    Comparisons.count(trial.mesh.get_group(), device, call, is_new=True)
    with (
        default,
        torch.set_grad_enabled(trains),
        torch.autograd.set_multithreading_enabled(False),
        torch.compiler.set_stance("force_eager"),
    ):
        trial.run(call)


def _try_while_tracing(context: Any) -> None:
    """The compiler calls this from `enter`, before it has seen any of the model."""

    def real(traced: Any) -> Any:
        traced = traced.realize()
        if traced.is_tensor():
            return traced.get_real_value()
        if isinstance(traced, SymNodeVariable):
            return traced.sym_num.node.hint
        if isinstance(traced, variables.ConstDictVariable):
            return {real(key.vt): real(x) for key, x in traced.items.items()}
        if type(traced) in (variables.TupleVariable, variables.ListVariable):
            return traced.python_type()(map(real, traced.items))
        return traced.value if hasattr(traced, "value") else traced.as_python_constant()

    watch, *call = (
        real(context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker())
        for name in ("self", "depth", "module", "args", "kwargs")
    )
    watch._try(*call)


@torch.library.custom_op("lineal::keep_in_step", mutates_args=())
def _keep_in_step(group: str, device_type: str, tensors: list[Tensor], draws: bool) -> None:
    """What is left to do in each call of a graph."""
    device = torch.device(torch.cuda.current_device() if device_type == "cuda" else device_type)
    if not randomness.is_capturing(device):
        Comparisons.count(resolve_group(group), device, tensors)
        if draws:
            randomness.follow_first_rank(resolve_group(group), device)


_keep_in_step.register_fake(lambda *arguments: None)
# It has no result, so the compiler would delete it.
_keep_in_step.register_effect(EffectType.ORDERED)
