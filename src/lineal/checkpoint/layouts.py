"""Read a `quantization_config` of any of the writers that lineal knows."""

from pathlib import Path
from typing import Any

from lineal.checkpoint import compressed
from lineal.checkpoint.scheme import Layout, Scheme, checked_limit, scheme_with
from lineal.core.formats import require_choice
from lineal.core.recipe import Recipe
from lineal.core.versions import CheckpointError
from lineal.nn.weight import InputRule

_FBGEMM_DEFAULT_LIMIT = 1200.0
_STATIC = InputRule("tensor", True)
_BLOCKS = {(128, 128): "fp8-block", (1, 32): "mxfp8", (): "fp8-tensor"}
_MODELOPT = {
    "FP8": Scheme(Recipe("fp8-tensor"), _STATIC),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(Recipe("fp8")),
    "MXFP8": Scheme(Recipe("mxfp8")),
    "NVFP4": Scheme(Recipe("nvfp4")),
    "W4A16_NVFP4": Scheme(Recipe("nvfp4", weight_only=True)),
    "MXFP4": Scheme(Recipe("mxfp4")),
    "W4A8_MXFP4_FP8": Scheme(Recipe("mxfp4")),
}
_FP8_CACHE = {
    "type": "float",
    "num_bits": 8,
    "strategy": "tensor",
    "symmetric": True,
    "dynamic": False,
}


def read_layout(settings: Any, file: Path) -> Layout:
    if not settings:
        raise CheckpointError(
            f"{file} has no quantization_config. Quantize a plain model with `lineal quantize`, "
            "and write a frozen one with lineal.save"
        )
    try:
        method = settings.get("quant_method", "modelopt" if "quant_algo" in settings else None)
        require_choice("quant_method", method, tuple(_READERS))
        return _READERS[method](settings)
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        cause = error if isinstance(error, ValueError) else f"it is malformed ({error!r})"
        raise CheckpointError(f"cannot use the quantization_config of {file}: {cause}") from error


def _fine_grained(settings: dict[str, Any]) -> Layout:
    """Its list of skipped modules has no fixed syntax, so the stored dtypes decide."""
    usual = [1, 32] if settings["quant_method"] == "mxfp8" else [128, 128]
    block = tuple(settings.get("weight_block_size", usual) or ())
    if block not in _BLOCKS:
        raise ValueError(
            f"weight_block_size is {list(block)}, but lineal takes [128, 128], [1, 32] or null"
        )
    require_choice("fmt", settings.get("fmt", "e4m3"), ("e4m3",))
    activations = settings.get("activation_scheme", "dynamic").lower()
    require_choice("activation_scheme", activations, ("dynamic", "static"))
    rule = _STATIC if activations == "static" else None
    scheme = scheme_with(Recipe(_BLOCKS[block]), rule)
    return Layout(
        lambda *_: scheme,
        ("weight_scale_inv", "weight_scale", "scale"),
        ("activation_scale", "input_scale"),
        # Without a block size, transformers means its usual one, and AutoFP8 none.
        by_tensor=None if "weight_block_size" in settings else Scheme(Recipe("fp8-tensor"), rule),
        kv_cache=_FP8_CACHE if settings.get("kv_cache_scheme") else None,
    )


def _modelopt(settings: dict[str, Any]) -> Layout:
    settings = settings.get("quantization", settings)
    algorithm = str(settings.get("quant_algo")).upper()
    require_choice("quant_algo", algorithm, tuple(_MODELOPT))
    cache = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    is_fp8 = cache.get("num_bits") == 8 if isinstance(cache, dict) else cache == "FP8"
    scheme = _MODELOPT[algorithm]
    return Layout(lambda *_: scheme, ("weight_scale",), kv_cache=_FP8_CACHE if is_fp8 else None)


def _mxfp4(settings: dict[str, Any]) -> Layout:
    """That of gpt-oss, whose inputs are not quantized."""
    scheme = Scheme(Recipe("mxfp4", weight_only=True))
    return Layout(lambda *_: scheme, ("scales",))


def _fbgemm(settings: dict[str, Any]) -> Layout:
    limit = settings.get("activation_scale_ub", _FBGEMM_DEFAULT_LIMIT)
    rule = InputRule("row", amax_limit=checked_limit("activation_scale_ub", limit))
    scheme = scheme_with(Recipe("fp8"), rule)
    return Layout(lambda *_: scheme, ("weight_scale",))


_READERS = {
    compressed.METHOD: compressed.read,
    "fp8": _fine_grained,
    "mxfp8": _fine_grained,
    "mxfp4": _mxfp4,
    "fbgemm_fp8": _fbgemm,
    "modelopt": _modelopt,
}
