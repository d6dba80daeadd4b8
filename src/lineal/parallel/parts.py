"""Between a column and a row layer a rank has only a part of the features.

A replicated tensor that is used there gets only a part of its gradient, unless the ranks sum it.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from lineal.parallel.eager import in_graph

_PART = "_lineal_part"


class _Position(threading.local):
    def __init__(self) -> None:
        # A graph of torch 2.11 loses its writes to a thread-local object's own attributes.
        self.now = {"is_between": False}


_position = _Position()


def begin(y: Tensor) -> Tensor:
    """`y` is a column layer's output."""
    _position.now["is_between"] = True
    return mark(y)


def end(*_: Any) -> None:
    _position.now["is_between"] = False


def is_between() -> bool:
    """Whether a column layer has run and no row layer since. Recomputation has its own order."""
    return _position.now["is_between"] and not _is_in_backward()


@in_graph
def mark(y: Tensor) -> Tensor:
    """What lies behind `y` takes care of a partial gradient."""
    if y.grad_fn is not None:
        y.grad_fn.metadata[_PART] = True  # type: ignore[index]
    return y


def come_from_a_part(tensors: Sequence[Tensor]) -> bool:
    """Whether torch's own operators lead here from a marked tensor. Exchanges are Functions."""
    nodes = _behind(tensors, lambda node: isinstance(node, BackwardCFunction))
    return any(_PART in node.metadata for node in nodes)


def require_summed(name: str, x: Tensor) -> None:
    """The gradient of the input of the row layer `name` must reach only marked tensors."""
    # A compiled graph does not show which of its inputs feed which output.
    for node in _behind([x], lambda node: node.name() == "CompiledFunctionBackward"):
        leaf = getattr(node, "variable", None)
        # Reentrant checkpointing recomputes from leaves that stand for any tensor.
        if leaf is not None and (isinstance(leaf, nn.Parameter) or not _is_in_backward()):
            raise ValueError(
                f"the input of {name} also depends on a tensor that all ranks hold whole, which "
                "would get only one rank's part of its gradient; if that is a Parameter, plan its "
                "module as 'per-head', and otherwise use 'column-gather' and 'row-split' here"
            )


def _behind(tensors: Sequence[Tensor], is_opaque: Callable[[Any], bool]) -> Iterator[Any]:
    """Autograd's nodes that lead to `tensors`, as far back as a marked or an opaque one."""
    nodes: list[Any] = [x.grad_fn for x in tensors if x.grad_fn is not None]
    seen = set(nodes)
    while nodes:
        yield (node := nodes.pop())
        if _PART not in node.metadata and not is_opaque(node):
            found = {before for before, _ in node.next_functions if before is not None} - seen
            seen |= found
            nodes += found


def _is_in_backward() -> bool:
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1
