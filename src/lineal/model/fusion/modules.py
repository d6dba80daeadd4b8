"""`fuse`, and the class that it gives to a module."""

import functools
import warnings
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

from lineal.core.versions import FORMAT_VERSION, require_known_version
from lineal.model.conversion import Model
from lineal.model.fusion.block import Block, find_block
from lineal.model.fusion.groups import Group, find_groups, members
from lineal.model.fusion.loss import WANTED, LanguageModel, language_model, want_losses
from lineal.model.fusion.rotary import Rotary, find_rotary
from lineal.model.fusion.siblings import Siblings, find_siblings
from lineal.model.fusion.tracing import PLAIN_FORWARD, plain_forward
from lineal.model.fusion.units import CHUNK_METHODS, Verified, verify
from lineal.nn.module import quantized_layers
from lineal.nn.shared_input import Scope

NOTE = "_lineal_fusion_note"
"""The attribute in which a module keeps why it is no unit, for `explain`."""


class Fusion(NamedTuple):
    """What was found in one module. It names the children, so it holds for copies too."""

    verified: Verified | None = None
    groups: tuple[Group, ...] = ()
    block: Block | None = None
    siblings: Siblings | None = None
    rotary: Rotary | None = None
    loss: LanguageModel | None = None

    def run(self, module: nn.Module, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A call of the module, whose own `forward` does whatever no part takes over."""
        verified, groups, block, siblings, rotary, loss = self
        is_whole = verified is not None and verified.method == "forward"
        if is_whole and (y := verified.run(module, args, kwargs)) is not None:  # type: ignore[union-attr]
            return y
        is_eager = not torch.compiler.is_compiling()
        if rotary is not None and is_eager:
            forward = rotary.in_place_of(forward)
        if siblings is not None and is_eager:
            forward = functools.partial(siblings.run, forward)
        if loss is not None:
            forward = functools.partial(loss.run, forward)
        if not ((groups or block) and is_eager):
            return forward(module, *args, **kwargs)
        with Scope(functools.partial(members, module, groups)):
            y = None if block is None else block.run(module, args, kwargs)
            return forward(module, *args, **kwargs) if y is None else y


def fuse(model: Model, *, loss: bool = False) -> Model:
    """Fuse the MLPs, norms, residuals, rotary embeddings and shared inputs of a converted model.

    It changes the model in place, and returns it. Only what a trace shows to be the same function
    is fused. Parameters, hooks and the `state_dict` stay, and `lineal.explain` lists the result.

    With `loss`, a language model's call with labels computes its head and its cross entropy
    together, and makes no logits. The model need not be converted for that.
    """
    has_losses = want_losses(model, loss)
    if not has_losses:
        quantized_layers(model, "fuse")
    for module in model.modules():
        if isinstance(module, FusedModule) and not module._is_as_traced():
            module.__class__ = module._plain_class  # type: ignore[assignment]
    # Children come first, since a parent's proof may rest on their classes.
    for module in reversed([*model.modules()]):
        fusion, note = _examine(module)
        module.__dict__.pop(NOTE, None)
        if note is not None:
            module.__dict__[NOTE] = note
        if fusion != Fusion() and not isinstance(module, FusedModule):
            plain_class: type = type(module)
            module.__class__ = _fused_class(plain_class)
        if isinstance(module, FusedModule):
            module._fusion = fusion
    if not has_losses and all(
        vars(x).get("_fusion", Fusion()) == Fusion() for x in model.modules()
    ):
        warnings.warn("fuse changed no module; print(lineal.explain(model)) says why", stacklevel=2)
    return model


def _examine(module: nn.Module) -> tuple[Fusion, str | None]:
    verified = find_block(module) or verify(module)
    if "forward" in module.__dict__:
        obstacle = "its forward was replaced, as by a device_map's hooks; fuse before that"
    elif parametrize.is_parametrized(module):
        obstacle = "it is parametrized"
    elif isinstance(verified, Block):
        return Fusion(None, find_groups(module), block=verified), None
    elif isinstance(verified, Verified):
        return Fusion(verified, find_groups(module)), None
    else:
        loss = language_model(module) if WANTED in module.__dict__ else None
        rotary = found if isinstance(found := find_rotary(module), Rotary) else None
        groups = find_groups(module)
        return Fusion(None, groups, None, find_siblings(module, groups), rotary, loss), verified
    return Fusion(), None if verified is None else obstacle


class FusedModule(nn.Module):
    """A base of every class that `fuse` makes."""

    _fusion = Fusion()
    _plain_class: type[nn.Module]

    def _is_as_traced(self) -> bool:
        """Whether its class still has the forward that `fuse` saw."""
        return self._plain_class.forward is plain_forward(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The class has no importable name, so a pickle rebuilds it."""
        if "_plain_class" not in type(self).__dict__:
            return super().__reduce_ex__(protocol)  # type: ignore[return-value]
        attributes = {key: item for key, item in self.__getstate__().items() if key != "_fusion"}
        return _new_module, (self._plain_class, FORMAT_VERSION), attributes

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """No proof is stored: the class's code may be another by the time a pickle is loaded."""
        super().__setstate__(attributes)
        self._fusion, _ = _examine(self)


def _fused_class(plain_class: Any) -> type[FusedModule]:
    return _class_for(plain_class, plain_class.forward)


@functools.cache
def _class_for(plain_class: Any, traced: Any) -> type[FusedModule]:
    """The subclass keeps the name and the forward's signature, by which libraries know modules."""

    @functools.wraps(traced, updated=())
    def forward(self: FusedModule, *args: Any, **kwargs: Any) -> Any:
        if plain_class.forward is not traced:
            return plain_class.forward(self, *args, **kwargs)
        return self._fusion.run(self, traced, args, kwargs)

    setattr(forward, PLAIN_FORWARD, traced)
    # transformers finds a model's source, and decides how to save it, by its class's module.
    home = plain_class.__module__ if hasattr(plain_class, "config_class") else __name__
    attributes = {"__module__": home, "forward": forward, "_plain_class": plain_class}
    attributes["_fused_forward"] = forward  # A base class may wrap the other.
    for name in CHUNK_METHODS:
        if hasattr(plain_class, name):
            attributes[name] = _chunk_method(plain_class, name)
    return type(plain_class.__name__, (FusedModule, plain_class), attributes)


def _chunk_method(plain_class: type, name: str) -> Any:
    @functools.wraps(getattr(plain_class, name), updated=())
    def method(self: FusedModule, *args: Any, **kwargs: Any) -> Any:
        verified = self._fusion.verified
        y = verified.run(self, args, kwargs) if verified and verified.method == name else None
        return getattr(plain_class, name)(self, *args, **kwargs) if y is None else y

    return method


def _new_module(plain_class: type, version: int) -> Any:
    """Pickles name this function, so it keeps its name, module and arguments."""
    require_known_version(version, "this pickled module")
    return object.__new__(_fused_class(plain_class))
