"""A model's forward with labels, in which its head puts off the logits for the loss to fuse."""

import dis
import functools
import inspect
import warnings
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lineal.core.loss_reference import Objective
from lineal.core.recipe import as_recipe
from lineal.model.fusion.logits import Form, LazyTensor, Logits
from lineal.nn import functional
from lineal.nn.chain import autocast_dtype
from lineal.nn.hooks import Wrapper, base_of, has_global_hooks, is_ordinary, own_forward
from lineal.nn.linear import QuantizedLayer
from lineal.nn.loss import cross_entropy
from lineal.nn.module import require_module
from lineal.nn.weight import Weight, weight_of

WANTED = "_lineal_fuses_loss"
"""The attribute that marks a model whose loss is to be fused. Copies and pickles keep it."""
_LAST_CALL = "_lineal_loss_note"
_FUSED = "fused with the loss"
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class LanguageModel(NamedTuple):
    """A module whose forward takes labels, and that has a head among its children."""

    head: str
    labels: int | None
    """Their place among the forward's arguments, if they need no name."""
    asks_for_class: bool
    """Whether the forward would tell a `_StandIn` from the model or the head."""
    calls_super: bool
    """The compiler cannot follow that on a `_StandIn`."""

    def note(self, model: nn.Module) -> str:
        reason = "the model's forward was replaced; fuse before that" if _bypasses(model) else None
        reason = self.obstacle(model) or reason or model.__dict__.get(_LAST_CALL)
        if reason is not None:
            return f"not {_FUSED}: {reason}"
        return _FUSED + ", but not when compiled, since the model calls super()" * self.calls_super

    def layer(self, model: nn.Module) -> nn.Module:
        last = _route(model._modules[self.head])[-1]
        return getattr(last, "base_layer", last)

    def obstacle(self, model: nn.Module) -> str | None:
        """Why the head, as it is now, must make its logits."""
        if self.asks_for_class:
            return "the model's forward asks for its own class or the head's"
        route = _route(model._modules.get(self.head))
        layer: Any = base_of(route[-1])
        if not isinstance(layer, nn.Linear) or own_forward(layer):
            if hasattr(layer, "lora_A"):
                return "it has adapters; call lineal.integrations.peft.adapt"
            return f"it is a {type(layer).__name__}, and no plain linear layer"
        weight = layer._parameters.get("weight", layer.__dict__.get("weight"))
        is_ours = isinstance(layer, QuantizedLayer)
        if has_global_hooks() or not all(map(_is_called_plainly, route)):
            return "it has a hook, or another forward"
        if isinstance(route[-1], Wrapper) and (reason := route[-1].obstacle()) is not None:
            return f"it {reason}"
        if is_ours and layer._sharding is not None:
            return "it is tensor-parallel; plan it as 'replicate'"
        if is_ours and layer._input_rule is not None:
            return "its inputs are calibrated"
        if not (is_ours or is_ordinary(weight) or functional.is_sharded(weight)):
            return "its weight is no plain tensor of 16 or 32 bits"
        return None

    def run(self, forward: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """`forward(model, ...)`. Only its own `self` has the other head, so threads may share."""
        is_placed = self.labels is not None and self.labels < len(args)
        labels = args[self.labels or 0] if is_placed else kwargs.get("labels")
        if labels is None or not self._can_defer(model) or self.obstacle(model) is not None:
            return forward(model, *args, **kwargs)
        head: Any = model._modules[self.head]
        calls: list[_HeadCall] = []
        records = torch.is_grad_enabled()

        def put_off(*inputs: Any, **named: Any) -> Any:
            is_usual = len(inputs) == 1 and not named and torch.is_grad_enabled() == records
            if not (is_usual and is_ordinary(inputs[0])):
                return head(*inputs, **named)
            calls.append(_HeadCall(head, inputs[0]))
            return Logits(calls[-1], Form(inputs[0], calls[-1].dtype))

        stand_in = _StandIn(model, model, {self.head: _StandIn(head, put_off, {})})
        output = forward(stand_in, *args, **kwargs)
        reasons = [call.close() for call in calls] or ["did not call it on one plain tensor"]
        if not torch.compiler.is_compiling():
            reason = next(filter(None, reasons), None)
            note = reason and f"the last call with labels {reason}"
            if note and _LAST_CALL not in model.__dict__:
                warnings.warn(f"{self.head} is not {_FUSED}: {note}", stacklevel=2)
            model.__dict__[_LAST_CALL] = note
        return _for_caller(output)

    def _can_defer(self, model: nn.Module) -> bool:
        """A graph cannot return a `LazyTensor`, and DataParallel gathers all outputs."""
        if torch.compiler.is_compiling():
            return torch.is_grad_enabled() and not self.calls_super
        is_transformed = torch._C._are_functorch_transforms_active()
        return not is_transformed and "_is_replica" not in model.__dict__


def want_losses(model: nn.Module, loss: bool) -> bool:
    """Mark or unmark the language models in `model`. Say whether any is or was marked."""
    require_module(model)
    if not isinstance(loss, bool):
        raise TypeError(f"loss is {loss!r}; pass True or False")
    if not loss:
        return any([module.__dict__.pop(WANTED, False) for module in model.modules()])
    found = {m: unit for m in model.modules() if (unit := language_model(m)) is not None}
    if not found:
        raise ValueError(
            "no module takes `labels` and has a child that is its `lm_head` or its "
            "get_output_embeddings(); drop loss=True, and call lineal.linear_cross_entropy"
        )
    for module, unit in found.items():
        module.__dict__[WANTED] = True
        module.__dict__.pop(_LAST_CALL, None)
        if not (note := unit.note(module)).startswith(_FUSED):
            warnings.warn(f"{unit.head} is {note}", stacklevel=3)
    return True


def language_model(module: Any) -> LanguageModel | None:
    arguments = inspect.signature(type(module).forward).parameters
    if "labels" not in arguments:
        return None
    is_transformers = hasattr(type(module), "get_output_embeddings")
    head = module.get_output_embeddings() if is_transformers else module._modules.get("lm_head")
    name = next((name for name, child in module.named_children() if child is head), None)
    if name is None:
        return None
    is_placed = arguments["labels"].kind is not inspect.Parameter.KEYWORD_ONLY
    place = list(arguments).index("labels") - 1 if is_placed else None
    bases = [base for base in type(module).__mro__ if base is not nn.Module]
    forwards = [vars(base)["forward"] for base in bases if "forward" in vars(base)]
    codes = [f.__code__ for f in map(inspect.unwrap, forwards) if hasattr(f, "__code__")]
    asks = any(_asks_for_class(code, name) for code in codes)
    return LanguageModel(name, place, asks, "super" in codes[0].co_names)


def _asks_for_class(code: CodeType, head: str) -> bool:
    steps = list(dis.get_instructions(code))
    return any(
        (call.argval in ("type", "isinstance") and subject.argval == "self")
        and (following.opname != "LOAD_ATTR" or following.argval == head)
        for call, subject, following in zip(steps, steps[1:], steps[2:], strict=False)
    )


def _bypasses(model: nn.Module) -> bool:
    """accelerate wraps the forward that the model has at that time."""
    if "forward" not in model.__dict__:
        return False
    forward = type(model).forward
    inner = inspect.unwrap(model.forward, stop=lambda f: getattr(f, "__func__", f) is forward)
    return getattr(inner, "__func__", inner) is not forward


def _route(head: Any) -> list[Any]:
    """The modules that a call of the head enters. peft's `modules_to_save` adds one."""
    if type(head).__name__ not in ("ModulesToSaveWrapper", "FSDPModulesToSaveWrapper"):
        return [head]
    names, copies = head.active_adapters, head.modules_to_save
    is_active = names and not head.disable_adapters and all(name in copies for name in names)
    return [head, copies[names[0]] if is_active else head.original_module]


def _hooks(module: nn.Module) -> list[Any]:
    return [hook for kind in _HOOKS for hook in getattr(module, kind).values()]


def _is_called_plainly(module: nn.Module) -> bool:
    """FSDP2's hooks do not care what a module returns."""
    return "forward" not in module.__dict__ and all(
        getattr(hook, "__module__", "").startswith("torch.distributed.fsdp.")
        for hook in _hooks(module)
    )


def _inside(route: list[Any], work: Callable[[Tensor], Any], x: Tensor) -> Any:
    """Run `work` in place of the modules' forwards, so that FSDP2 gathers and frees around it."""
    if not route:
        return work(x)
    module, inner = route[0], functools.partial(_inside, route[1:], work)
    if not _hooks(module):
        return inner(x)
    module.__dict__["forward"] = inner
    try:
        return module(x)
    finally:
        del module.__dict__["forward"]


class _StandIn:
    """`module`, but with another call and some other attributes."""

    _parts: tuple[Any, ...] = (None, None, {})

    def __init__(self, module: Any, call: Any, attributes: dict[str, Any]) -> None:
        object.__setattr__(self, "_parts", (module, call, attributes))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`super` goes by this. The compiler also makes instances that have no parts."""
        return _StandIn if self._parts[0] is None else type(self._parts[0])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._parts[1](*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        module, _, attributes = self._parts
        return attributes[name] if name in attributes else getattr(module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._parts[0], name, value)


class _HeadCall:
    """The `Origin` of some logits."""

    def __init__(self, head: nn.Module, x: Tensor) -> None:
        self._route, self._x, self._version = _route(head), x, _version_of(x)
        self._modes = autocast_dtype(x), torch.is_grad_enabled()
        self.classes, self.dtype = base_of(self._route[-1]).out_features, self._modes[0] or x.dtype
        self._head: Callable[[], Tensor] | None = functools.partial(head, x)
        self._logits: list[Logits] = []
        self._is_open, self._has_loss = True, False
        self._made_for: str | None = None

    @property
    def is_lost(self) -> bool:
        return self._head is None

    def defers(self) -> bool:
        is_as_called = torch.is_grad_enabled() == self._modes[1]
        return self._is_open and self._made_for is None and is_as_called

    def adopt(self, logits: Logits) -> None:
        if self._is_open:
            self._logits.append(logits)

    def values(self, logits: Logits, use: str) -> Any:
        if logits._real is not None:
            return logits._real
        if self._head is None:
            raise RuntimeError(
                "the logits were never made, because lineal.fuse(model, loss=True) fused the head "
                "with the loss; call the model without labels or under torch.no_grad(), or undo "
                "that with lineal.fuse(model, loss=False)"
            )
        self._made_for = use
        # All at once and in order, since one may be a view of another and be written to.
        for each in self._logits or [logits]:
            each._real = self._as_called(functools.partial(each._made, self._head))
        return logits._real

    def loss(self, x: Tensor, target: Tensor, objective: Objective, reduction: str) -> Tensor:
        losses: list[Tensor] = []

        def work(rows: Tensor) -> Tensor:
            weight = _weight_of(self._route[-1], rows)
            losses.append(cross_entropy(rows, weight, target, objective, reduction))
            if not self._modes[1]:
                self._keep(weight, rows.dtype)
            return losses[0]

        self._as_called(functools.partial(_inside, self._route, work, x))
        self._has_loss = True
        return losses[0]  # As it was before FSDP2's cast of outputs.

    def close(self) -> str | None:
        """End the model's call, and say why it has made the logits, if it has."""
        use = self._made_for
        if use is None and not self._has_loss:
            self.values(self._logits[0], "")
        self._is_open, self._logits, self._version = False, [], None
        if self._modes[1]:
            self._head = None
        if use is not None:
            return f"passed its logits to {use.strip('_')}"
        return None if self._has_loss else "took no cross entropy of its logits"

    def _keep(self, weight: Weight, dtype: torch.dtype) -> None:
        """Evaluation may read the logits later, when the weights have changed or been freed."""
        copy = Weight(weight.form, *[None if x is None else x.clone() for x in weight[1:]])
        self._head = functools.partial(functional.apply, self._x.to(dtype, copy=True), copy)

    def _as_called(self, work: Callable[[], Any]) -> Any:
        x, (autocast, records) = self._x, self._modes
        if self._version is not None and self._version != _version_of(x):
            raise RuntimeError(
                "the model changed its head's input in place before it used the logits; change a "
                "clone instead, or call lineal.fuse(model, loss=False)"
            )
        if self._modes == (autocast_dtype(x), torch.is_grad_enabled()):
            return work()
        casts = torch.autocast(x.device.type, autocast, enabled=autocast is not None)
        with casts, torch.set_grad_enabled(records):
            return work()


def _version_of(x: Tensor) -> int | None:
    return None if torch.compiler.is_compiling() or x.is_inference() else x._version


def _weight_of(layer: Any, x: Tensor) -> Weight:
    if isinstance(layer, (QuantizedLayer, Wrapper)):
        return layer._weight(x)
    return weight_of(layer.weight, layer.bias, as_recipe("none"))


def _for_caller(output: Any) -> Any:
    """Real logits where they were made, and a `LazyTensor` where they still can be."""
    if isinstance(output, Logits):
        if output._real is not None:
            return output._real
        return output if torch.is_grad_enabled() else LazyTensor(output)
    if type(output) in (tuple, list) or hasattr(output, "_make"):
        return getattr(output, "_make", type(output))([_for_caller(each) for each in output])
    if isinstance(output, dict):
        for key in [key for key, value in output.items() if isinstance(value, Logits)]:
            output[key] = _for_caller(output[key])
    elif hasattr(output, "__dataclass_fields__"):
        for name in output.__dataclass_fields__:
            object.__setattr__(output, name, _for_caller(getattr(output, name)))
    return output
