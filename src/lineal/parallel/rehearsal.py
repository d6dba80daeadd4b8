"""One run of a model's code that sends nothing, needs none of its weights and leaves no trace.

Parameters are noise. A sharded layer notes what it gets and returns noise, in forward and in
backward. So one rank can run the code around the layers with whole tensors, and with its shares.
"""

import copy
import math
import random
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode

from lineal.core.recipe import as_recipe
from lineal.nn.cache import WeightCache
from lineal.nn.experts_layer import QuantizedExperts
from lineal.nn.hooks import base_of
from lineal.nn.linear import QuantizedLayer
from lineal.parallel import randomness, sharing
from lineal.parallel.arguments import mapped, tensors_in
from lineal.parallel.replicas import device_of
from lineal.parallel.sequence import Stretch
from lineal.parallel.shards import of_whole, span_of
from lineal.parallel.sketches import noise, sketch

SIZES = "_lineal_sizes"
"""The attribute with a module's integers from before the user divided its heads by the ranks."""
_LARGE = 2**20
"""Larger Parameters share their memory, and get no gradient."""
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

Shape = tuple[int, ...]


class Note(NamedTuple):
    """Which tensor a sketch is of."""

    place: str
    is_gradient: bool
    shape: Shape


class Rehearsal:
    """`whole` is the unsharded run, if this is the one with a rank's shares."""

    def __init__(self, mesh: DeviceMesh, dtype: torch.dtype, whole: "Rehearsal | None") -> None:
        self.mesh, self.device, self.dtype, self.whole = mesh, device_of(mesh), dtype, whole
        self.notes: dict[Note, Any] = defaultdict(float)
        """Of this rank's share of each tensor, in the order of their use."""
        self.parameters: list[tuple[nn.Module, Tensor]] = []
        self.draws: dict[nn.Module, list[Any]] = defaultdict(list)
        """The shapes for which each module's own forward drew random numbers."""
        self.called: set[nn.Module] = set()
        self.outputs: list[Shape] = []
        self.has_drawn = False
        self.running: list[nn.Module] = []
        self._order: Tensor | None = None
        self._large: dict[Shape, Tensor] = {}

    def run(
        self, model: nn.Module, call: Any, *, is_calm: bool = False, listens: bool = False
    ) -> "Rehearsal":
        """`is_calm` turns dropout off, and `listens` fills `draws`."""
        with self._disguised(model, is_calm), self._seeded():
            args, kwargs = mapped(self._input, call)
            before = self._states()
            with _Listener(self) if listens else ExitStack():
                outputs = [y for y in tensors_in(model(*args, **kwargs)) if y.is_floating_point()]
            self.has_drawn = not torch.equal(before, self._states())
            self.outputs = [y.shape for y in outputs]
            terms = [self._output(index, y) for index, y in enumerate(outputs)]
            torch.autograd.backward([term for term in terms if term.requires_grad])
        self._large.clear()
        return self

    def share(self, x: Tensor, dim: int | None) -> Tensor:
        if dim is None:
            return x
        return x.narrow(dim, *span_of(x.shape[dim], self.mesh.size(), self.mesh.get_local_rank()))

    def note(self, place: str, is_gradient: bool, x: Tensor, dim: int | None = None) -> None:
        x = x if self.whole else self.share(x, dim)
        self.notes[Note(place, is_gradient, tuple(x.shape))] += sketch(x)

    def made_up(self, name: str, shape: Shape, dim: int | None = None) -> Tensor:
        """Its scale grows along tokens and features, so that no share's mean is the whole's."""
        x = noise(math.prod(shape), name, self.device).view(shape)
        for axis in range(len(shape)):
            ramp = torch.linspace(0.6, 1.4, shape[axis], device=self.device)
            x *= ramp.view(-1, *[1] * (len(shape) - 1 - axis))
        x = self.share(x, dim) if self.whole else x
        return x.to(self.dtype, memory_format=torch.contiguous_format)

    def cross(self, name: str, x: Tensor, features: Shape, dims: tuple[Any, Any]) -> Tensor:
        """A border between ranks. Each side has a whole width, and perhaps a split dimension."""
        x = x.shard if isinstance(x, sharing.WholeInput) else x
        tokens = list(x.shape)
        if self.whole and dims[0] not in (None, -1):
            tokens[dims[0]] *= self.mesh.size()
        shapes = [(*tokens[:-1], width) for width in features]
        order = self._order if x.dim() == 2 and {*dims} - {None, -1} else None
        # Code may flatten sequences. Their tokens are then gathered rank by rank.
        is_flat = order is not None and len(order) == len(x)
        anchor = torch.ones((), requires_grad=True)
        y = _Border.apply(x[order] if is_flat else x, anchor, self, name, shapes, dims)
        return y[order.argsort()] if is_flat else y  # type: ignore[union-attr]

    def _split(self, name: str, dim: int, x: Tensor) -> Tensor:
        if not self.whole:
            rows = torch.arange(x[..., 0].numel(), device=x.device).view(*x.shape[:-1], 1)
            self._order = of_whole(x, dim, None, self.mesh.size()).by_rank(rows).flatten()
        return self.cross(name, x, x.shape[-1:] * 2, (None, dim))

    def _join(self, name: str, dim: int, x: Tensor) -> Tensor:
        return self.cross(f"what follows {name}", x, x.shape[-1:] * 2, (dim, None))

    def _input(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if not x.requires_grad:
            return self._cast(x)
        leaf = self._cast(x).requires_grad_()
        leaf.register_hook(partial(self.note, "the input", True))
        return leaf.clone()

    def _output(self, index: int, y: Tensor) -> Tensor:
        """A plan may end in a column layer, and leave each rank its features."""
        place, shape = f"output {index}", (self.whole or self).outputs[index]
        self.note(place, False, y)
        if not self.whole and y.dim() and self.share(y, -1).shape != y.shape:
            self.note(place, False, y, -1)
        if y.shape[:-1] != shape[:-1]:
            return y.detach()
        return (y * self.made_up(place, shape, None if y.shape == shape else -1).to(y.device)).sum()

    def _cast(self, x: Tensor) -> Tensor:
        return x.detach().to(self.dtype if x.is_floating_point() else x.dtype, copy=True)

    def _parameter(self, owner: nn.Module, name: str, shape: Shape) -> Tensor:
        scale = shape[-1] ** -0.5 if len(shape) > 1 and shape[-1] else 0.3
        if math.prod(shape) <= _LARGE:
            x = (self.made_up(name, shape) * scale + (len(shape) < 2)).requires_grad_()
            self.parameters.append((owner, x))
            return x
        if shape not in self._large:
            line = (noise(sum(shape), "large", self.device) * scale).to(self.dtype)
            x = line.as_strided(shape, [1] * len(shape))
            self._large[shape] = x.contiguous() if len(shape) > 2 else x  # For experts' kernels.
        return self._large[shape]

    @contextmanager
    def _disguised(self, model: nn.Module, is_calm: bool) -> Iterator[None]:
        """Each module has other attributes for a while, so all references to it still hold."""
        own = {module: vars(module) for module in model.modules()}
        others = {m: self._attributes(name or "the model", m) for name, m in model.named_modules()}
        try:
            for module, attributes in others.items():
                object.__setattr__(module, "__dict__", attributes)
                # A batch norm mixes tokens only while it trains.
                module.training &= not is_calm or hasattr(module, "running_mean")
                module.register_forward_pre_hook(self._enter, prepend=True)
                module.register_forward_hook(self._leave)
            yield
        finally:
            for module, attributes in own.items():
                object.__setattr__(module, "__dict__", attributes)

    def _attributes(self, name: str, module: nn.Module) -> dict[str, Any]:
        def copied(x: Any) -> Any:
            if type(x) is Tensor:
                return self._cast(x)
            return copy.copy(x) if type(x) in (list, set, dict, OrderedDict) else x

        found = {key: copied(value) for key, value in vars(module).items()}
        for key in ("_compiled_call_impl", "_fusion"):
            found.pop(key, None)
        for key, size in found.get(SIZES, {}).items():
            if (
                not self.whole
                and type(found.get(key)) is int
                and found[key] * self.mesh.size() == size
            ):
                found[key] = size
        for key in _HOOKS:
            hooks = {number: self._hook(name, hook) for number, hook in found[key].items()}
            found[key] = OrderedDict((number, hook) for number, hook in hooks.items() if hook)
        found["_buffers"] = {key: copied(x) for key, x in module._buffers.items()}
        held, cut = found["_parameters"], getattr(base_of(module), "_sharding", None)
        if cut is not None:
            features = None if cut.whole_features else -1
            dims = (
                (features, cut.sequence_dim) if cut.kind == "row" else (cut.sequence_dim, features)
            )
            found["forward"] = lambda input, *_, **__: self.cross(
                name, input, cut.shape[::-1], dims
            )
        if isinstance(module, QuantizedExperts):
            caches = {key: WeightCache() for key in module._caches()}
            found.update(_recipe=as_recipe("none"), _weight_caches=caches)
        if isinstance(module, QuantizedLayer):
            found.update(_recipe=as_recipe("none"), _weight_cache=WeightCache())
            found.update(_pattern=None, _input_rule=None)
            held = {"weight": module.weight, "bias": module.bias}
        found["_parameters"] = dict(held)
        for key, x in held.items():
            if x is not None and cut is not None:
                value = torch.zeros((), dtype=self.dtype, device=self.device).expand(x.shape)
            elif x is not None and x.is_floating_point():
                value = self._parameter(module, f"{name}.{key}", tuple(x.shape))
            else:
                continue
            found["_parameters"][key] = value
        if isinstance(module, nn.Embedding) and module.weight.numel() > _LARGE:
            gain = self._parameter(module, name, (module.embedding_dim,))
            found["_forward_hooks"][-1] = lambda module, args, y: y * gain
        return found

    def _hook(self, name: str, hook: Any) -> Callable[..., Any] | None:
        """Of the user's hooks none runs. transformers collects some of its outputs with its own."""
        if isinstance(stretch := getattr(hook, "__self__", None), Stretch):
            cross = self._split if hook.__name__ == "enter" else self._join
            return partial(hook, cross=partial(cross, name, stretch.dim))
        function = getattr(hook, "func", hook)
        home = getattr(function, "__module__", None) or ""
        is_ours = self.whole and home == sharing.__name__
        return hook if is_ours or home.startswith("transformers.") else None

    def _enter(self, module: nn.Module, args: Any) -> None:
        self.running.append(module)
        self.called.add(module)

    def _leave(self, *_: Any) -> None:
        self.running.pop()

    def _states(self) -> Tensor:
        return torch.cat([each.get_state() for each in randomness.generators(self.device)])

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            random.seed(0)
            for generator in randomness.generators(self.device):
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(0)
            yield


class _Border(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, _: Tensor, run: Rehearsal, name: str, shapes: Any, dims: Any
    ) -> Tensor:
        """The second argument gives the result a gradient, whether or not `x` needs one."""
        ctx.how = run, name, shapes, dims
        run.note(f"the input of {name}", False, x, dims[0])
        return run.made_up(name, shapes[1], dims[1]).clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        run, name, shapes, dims = ctx.how
        run.note(f"the output of {name}", True, dy, dims[1])
        return run.made_up(f"into {name}", shapes[0], dims[0]), None, None, None, None, None


class _Listener(TorchFunctionMode):
    def __init__(self, run: Rehearsal) -> None:
        super().__init__()
        self.run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = self.run._states()
        result = func(*args, **(kwargs or {}))
        if not torch.equal(before, self.run._states()):
            self.run.draws[self.run.running[-1]].append([y.shape for y in tensors_in(result)])
        return result
