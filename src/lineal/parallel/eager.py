"""Exchanges use streams and keep state between calls, which the compiler cannot trace."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    """`torch.compiler.disable`, with the function's type kept."""
    return torch.compiler.disable(function)
