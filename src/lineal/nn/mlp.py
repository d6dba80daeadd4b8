"""An MLP as one chain: the activation and its gradient are computed inside the quantizers."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from lineal.core.gate import Activation
from lineal.nn import chain
from lineal.nn.functional import is_sharded
from lineal.nn.hooks import base_of, has_global_hooks, is_ordinary, layer_obstacle
from lineal.nn.shared_input import shared_by
from lineal.nn.weight import Weight

Path = tuple[str, ...]
"""The names that lead from a module to one below it."""
INPUT: Path = ()


class Mlp(NamedTuple):
    """What a module was verified to compute with these children.

    | layers | function |
    |---|---|
    | gate, up, down | `down(activation(gate(x)) * up(x))` |
    | gate_up, down; merged | the same, where gate and up are the halves of one output |
    | up, down | `down(activation(up(x)))` |
    """

    layers: tuple[Path, ...]
    activation: Activation
    before: tuple[Path, ...] = ()
    """The modules that take the input in turn, such as a norm."""
    after: tuple[Path, ...] = ()
    """The same for the result. `INPUT` stands for adding the module's input."""

    @property
    def roles(self) -> tuple[str, ...]:
        if len(self.layers) == 3:
            return "gate", "up", "down"
        return "gate and up" if self.activation.merged else "up", "down"

    def obstacle(self, module: nn.Module) -> str | None:
        """Why the children, as they are now, cannot run as one unit."""
        if has_global_hooks():
            return "a hook is registered for all modules"
        layers, sharding = [], None
        for path in self.layers:
            child = descendant(module, path)
            reason = "is gone" if child is None else layer_obstacle(child)
            if reason is not None:
                return f"{'.'.join(path)} {reason}"
            layers.append(base_of(child))
            sharding = sharding or layers[-1]._sharding
        for path in self.before + self.after:
            if descendant(module, path) is None:
                return f"{'.'.join(path)} is gone"
        gate, up = layers[0]._recipe, layers[-2]._recipe
        if gate is not up and gate != up:
            return f"{' and '.join(map('.'.join, self.layers[:2]))} have different recipes"
        return None if sharding is None else sharding.mlp_obstacle(layers)

    def run(self, module: nn.Module, x: Tensor, residual: Tensor | None = None) -> Tensor | None:
        """The module's result plus `residual`, or None if this call needs its own forward."""
        # A sum keeps other strides of its first term, and the proof does not say which is first.
        if self.obstacle(module) is not None or (INPUT in self.after and not x.is_contiguous()):
            return None
        children = [descendant(module, path) for path in self.layers]
        known = None if self.before else x
        weights = [*[child._weight(known) for child in children[:-1]], children[-1]._weight(None)]
        # The module's own forward broadcasts, and torch's parallel styles move the input.
        shape, down = weights[0].form.shape, weights[-1]
        if (
            is_sharded(weights[0].master)
            or is_sharded(weights[-2].master)
            or is_sharded(down.master)
            or shape != weights[-2].form.shape
            or (self.activation.merged and shape[0] % 2)
        ):
            return None
        given = x
        for path in self.before:
            x = descendant(module, path)(x)
        shared, sharding = shared_by(children[0], x), base_of(children[0])._sharding
        if sharding is not None:
            y = sharding.run([*map(base_of, children)], x, weights, self.activation, shared)
        elif residual is not None and not self.after and _can_add(residual, x, down):
            return chain.run(x, weights, self.activation, shared, None, residual)
        else:
            y = chain.run(x, weights, self.activation, shared)
        for path in self.after:
            y = y + given if path == INPUT else descendant(module, path)(y)
        return y if residual is None else residual + y


def descendant(module: nn.Module, path: Path) -> Any:
    """Or None if it is gone."""
    found: Any = module
    for name in path:
        found = None if found is None else found._modules.get(name)
    return found


def _can_add(residual: Tensor, x: Tensor, down: Weight) -> bool:
    """Whether the matmul can. An adapter's small update must not be rounded with the residual."""
    return (
        is_ordinary(residual)
        and down.form.adapter is None
        and residual.shape == (*x.shape[:-1], down.form.shape[0])
        and residual.dtype == (chain.autocast_dtype(x) or x.dtype)
        and residual.device == x.device
        and residual.is_contiguous()
    )
