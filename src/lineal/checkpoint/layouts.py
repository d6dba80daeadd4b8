"""Read a `quantization_config` of any of the writers that lineal knows."""

from pathlib import Path
from typing import Any

from lineal.checkpoint import compressed
from lineal.checkpoint.scheme import Layout, checked_limit, scheme_with
from lineal.core.formats import require_choice
from lineal.core.recipe import Recipe
from lineal.core.versions import CheckpointError
from lineal.nn.weight import InputRule

_FBGEMM_DEFAULT_LIMIT = 1200.0


def read_layout(settings: Any, file: Path) -> Layout:
    if not settings:
        raise CheckpointError(
            f"{file} has no quantization_config. Quantize a plain model with `lineal quantize`, "
            "and write a frozen one with lineal.save"
        )
    try:
        require_choice("quant_method", settings.get("quant_method"), tuple(_READERS))
        return _READERS[settings["quant_method"]](settings)
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        cause = error if isinstance(error, ValueError) else f"it is malformed ({error!r})"
        raise CheckpointError(f"cannot use the quantization_config of {file}: {cause}") from error


def _fine_grained(settings: dict[str, Any]) -> Layout:
    """Its list of skipped modules has no fixed syntax, so the stored dtypes decide."""
    block = settings.get("weight_block_size", [128, 128])
    if block not in (None, [128, 128]):
        raise ValueError(f"weight_block_size is {block}, but lineal takes [128, 128] or null")
    require_choice("fmt", settings.get("fmt", "e4m3"), ("e4m3",))
    activations = settings.get("activation_scheme", "dynamic").lower()
    require_choice("activation_scheme", activations, ("dynamic", "static"))
    recipe = Recipe("fp8-block" if block else "fp8-tensor")
    scheme = scheme_with(recipe, InputRule("tensor", True) if activations == "static" else None)
    return Layout(lambda *_: scheme, ("weight_scale_inv", "scale"), "activation_scale")


def _fbgemm(settings: dict[str, Any]) -> Layout:
    limit = settings.get("activation_scale_ub", _FBGEMM_DEFAULT_LIMIT)
    rule = InputRule("row", amax_limit=checked_limit("activation_scale_ub", limit))
    scheme = scheme_with(Recipe("fp8"), rule)
    return Layout(lambda *_: scheme, ("weight_scale",))


_READERS = {compressed.METHOD: compressed.read, "fp8": _fine_grained, "fbgemm_fp8": _fbgemm}
