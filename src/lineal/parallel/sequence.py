"""The stretch of a model in which each rank holds only its share of the tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from lineal.parallel import borders
from lineal.parallel.eager import eager
from lineal.parallel.sharing import first_argument, with_first_argument

Cross = Callable[[Tensor], Tensor] | None


class Stretch(NamedTuple):
    """Hooks that split the first block's input and join the last block's output.

    A rehearsal gives them a `cross` in place of that.
    """

    mesh: DeviceMesh
    dim: int

    def enclose(self, first: nn.Module, last: nn.Module) -> None:
        first.register_forward_pre_hook(self.enter, with_kwargs=True)
        last.register_forward_hook(self.leave)

    @eager
    def enter(
        self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], cross: Cross = None
    ) -> Any:
        x, ranks = first_argument(block, args, kwargs), self.mesh.size()
        if not -x.dim() <= self.dim < x.dim() - 1 or x.shape[self.dim] % ranks:
            raise ValueError(
                f"the hidden states have shape {tuple(x.shape)}, but sequence parallelism needs "
                f"a multiple of {ranks} along dimension {self.dim}; pad the sequences, or "
                "parallelize without it"
            )
        shard = cross(x) if cross else borders.split(x, self.dim, self.mesh.get_group().group_name)
        return with_first_argument(block, args, kwargs, shard)

    @eager
    def leave(self, block: nn.Module, _: Any, output: Any, cross: Cross = None) -> Any:
        x = output[0] if type(output) is tuple else output
        if not isinstance(x, Tensor):
            raise TypeError(
                f"{type(block).__name__} returned a {type(output).__name__}, but sequence "
                "parallelism needs the hidden states, alone or first in a tuple"
            )
        length = x.shape[self.dim] * self.mesh.size()
        whole = (
            cross(x)
            if cross
            else borders.join(x, self.dim, length, self.mesh.get_group().group_name)
        )
        return (whole, *output[1:]) if type(output) is tuple else whole


def blocks_around(model: nn.Module, name: str) -> nn.ModuleList | None:
    """The outermost list of blocks above the module of this name."""
    parts = name.split(".")
    for length in range(len(parts) - 1):
        module = model.get_submodule(".".join(parts[:length]))
        if isinstance(module, nn.ModuleList):
            return module
    return None
