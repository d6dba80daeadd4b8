"""Add the cause and the cure to torch's errors in a model whose code does not fit its plan."""

import re
import sys
import traceback
from typing import Any

from torch import nn

_MIXED = "mixed torch.Tensor and DTensor"
_SHAPES = re.compile(r"size of tensor|sizes of tensors|\bshapes?\b", re.IGNORECASE)


def name_cure(sequence_parallel: bool, model: nn.Module, _: Any, output: Any) -> None:
    """A forward hook that runs on failure too. torch would drop a new error, so it edits this."""
    if output is not None:
        return
    _, error, frames = sys.exc_info()
    if type(error) is not RuntimeError:
        return
    names = {id(module): name for name, module in model.named_modules()}
    callers = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(frames)]
    if callers[:1] != [id(model)]:
        return  # The call succeeded, while its caller was handling another error.
    place = next(names[caller] for caller in reversed(callers) if caller in names) or "the model"
    if _MIXED in str(error):
        advice = (
            f"{place} uses a Parameter outside a call of the module that holds it, and "
            "lineal.parallelize has made that a DTensor; shard this model's other layers with "
            "torch's parallelize_module and lineal.parallel's ColumnParallel and RowParallel, "
            "which leave the rest plain"
        )
    elif _SHAPES.search(str(error)):
        share = "heads, features or tokens" if sequence_parallel else "heads or features"
        first_cure = "parallelize without sequence parallelism, or " * sequence_parallel
        advice = (
            f"if the unsharded model takes this input, then {place} needs whole tensors but got "
            f"one rank's {share}; {first_cure}leave its layers out of the plan"
        )
    else:
        return
    error.args = (f"{advice}. torch says: {error}",)
