"""A gated MLP as one chain: the activation and its gradient are computed inside the quantizers."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from lineal.nn import chain
from lineal.nn.functional import is_sharded
from lineal.nn.hooks import base_of, has_global_hooks, layer_obstacle
from lineal.nn.shared_input import shared_by


class GatedMlp(NamedTuple):
    """A module was verified to compute `down(activation(gate(x)) * up(x))` with these children."""

    gate: str
    up: str
    down: str
    activation: str

    def obstacle(self, module: nn.Module) -> str | None:
        """Why the children, as they are now, cannot run as one unit."""
        if has_global_hooks():
            return "a hook is registered for all modules"
        layers = []
        for name in self[:3]:
            child = module._modules.get(name)
            reason = "is gone" if child is None else layer_obstacle(child)
            if reason is not None:
                return f"{name} {reason}"
            layers.append(base_of(child))
        gate, up, down = layers
        if gate._recipe is not up._recipe and gate._recipe != up._recipe:
            return f"{self.gate} and {self.up} have different recipes"
        sharding = gate._sharding or up._sharding or down._sharding
        return None if sharding is None else sharding.mlp_obstacle(layers)

    def run(self, module: nn.Module, x: Tensor, residual: Tensor | None = None) -> Tensor | None:
        """The module's result plus `residual`, or None if this call needs its own forward."""
        if self.obstacle(module) is not None:
            return None
        children: Any = module._modules
        gate, up, down = children[self.gate], children[self.up], children[self.down]
        weights = gate._weight(x), up._weight(x), down._weight(None)
        # The module's own forward broadcasts, and torch's parallel styles move the input.
        is_moved = is_sharded(weights[0].master) or is_sharded(weights[1].master)
        if (
            is_moved
            or is_sharded(weights[2].master)
            or weights[0].form.shape != weights[1].form.shape
        ):
            return None
        shared, sharding = shared_by(gate, x), base_of(gate)._sharding
        if sharding is None:
            y = chain.run(x, weights, self.activation, shared)
            return y if residual is None else residual + y
        layers = [base_of(child) for child in (gate, up, down)]
        y = sharding.run(layers, x, weights, self.activation, shared)
        return y if residual is None else residual + y
