"""Who asks: the last resort for a library that bypasses torch's operators, and has no hook."""

import sys
from typing import Any

FSDP = "torch.distributed.fsdp"
STAGER = "torch.distributed.checkpoint._state_dict_stager"


def is_called_by(package: str | tuple[str, ...], depth: int = 1) -> bool:
    """Whether one of the caller's `depth` nearest callers is in `package`."""
    frame: Any = sys._getframe(1)
    while depth and (frame := frame.f_back):
        if frame.f_globals.get("__name__", "").startswith(package):
            return True
        depth -= 1
    return False


def merging_layer() -> Any:
    """The layer of peft's whose `merge` is running, or None."""
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        layer = frame.f_locals.get("self") if frame.f_code.co_name == "merge" else None
        if hasattr(type(layer), "adapter_layer_names"):
            return layer
    return None


def is_in_plain_save() -> bool:
    """Whether the caller's `state_dict` goes to a `save_pretrained` that lineal has not wrapped."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name.endswith("state_dict"):
        frame = frame.f_back
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return frame.f_code.co_name == "save_pretrained" and package in ("transformers", "diffusers")
