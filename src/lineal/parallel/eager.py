"""Where the compiler stops, and what it takes as one call."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    return torch.compiler.disable(
        function,
        reason="lineal's overlapped exchanges use streams and keep state between calls, which no "
        "graph can hold; compile without fullgraph=True, or parallelize without sequence "
        "parallelism",
    )


def in_graph(function: Function) -> Function:
    """Dynamo sees one call. The stage after it runs the function, with autograd's graph."""
    return torch.compiler.allow_in_graph(function)
