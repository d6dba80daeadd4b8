"""Model folders in and out. safetensors and transformers are imported on first use."""

import importlib.util
import sys

from torch import nn


def keep_savable(model: nn.Module) -> None:
    """Have the `save_pretrained` of each transformers model in `model` record its layers."""
    for module in filter(is_pretrained, model.modules()):
        from lineal.checkpoint import export

        export.keep_savable(module)


def is_pretrained(module: nn.Module) -> bool:
    """Whether this is a transformers model, without importing that package for any other."""
    transformers = sys.modules.get("transformers")
    if transformers is None or not hasattr(module, "save_pretrained"):
        return False
    is_supported = transformers.__version__.startswith("5.")
    return is_supported and isinstance(module, transformers.PreTrainedModel)


def require_package(package: str, work: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(f'{work} needs {package}; install it, or the "try" extra')
