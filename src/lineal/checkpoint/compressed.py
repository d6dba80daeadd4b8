"""The `quantization_config` of compressed-tensors, read and written.

What that format cannot say stands under the key "lineal", which other readers pass over.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any

from lineal.checkpoint.scheme import Layout, Scheme, checked_limit, scheme_with
from lineal.checkpoint.servers import HEADS
from lineal.core.formats import E4M3, FORMATS, require_choice
from lineal.core.recipe import Recipe, weight_scaling
from lineal.core.versions import FOLDER_VERSION, FORMAT_VERSION, require_known_version
from lineal.nn.weight import InputRule

METHOD = "compressed-tensors"
PRIVATE_FORMAT = "needs-lineal-load"
"""Makes other readers refuse a folder whose tensors they would misread."""
_NOT_FOR_TRANSFORMERS = "experts_need_lineal_load_or_a_server"
"""transformers refuses a group with a key that it does not know, and servers pass over it."""

_MX: dict[str, Any] = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_BY_ROWS: dict[str, Any] = {"strategy": "group", "group_size": 128}
_WEIGHTS: dict[str, dict[str, Any]] = {
    "fp8": {"strategy": "channel"},
    "fp8-tensor": {"strategy": "tensor"},
    "fp8-block": {"strategy": "block", "block_structure": [128, 128]},
    "mxfp8": _MX,
    "mxfp8-ocp": _MX,
}
_INPUTS: dict[str, dict[str, Any]] = {
    "row": {"strategy": "token"},
    "tensor": {"strategy": "tensor"},
    "1x128": _BY_ROWS,
    "mx": _MX,
    "mx-ocp": _MX,
}
_E4M3 = {"type": "float", "num_bits": 8, "symmetric": True}
_E2M1 = _E4M3 | {"num_bits": 4}
_PACKED: dict[str, dict[str, Any]] = {
    "mxfp4": _MX,
    "nvfp4": {"strategy": "tensor_group", "group_size": 16},
}
_QUANTIZES_INPUTS = "fp8_inputs"
"""A note on 4-bit weights. Others have no FP8 inputs for them, and are told of none."""
_ROTATED = {"type": "lineal-rotated-int", "num_bits": 8, "symmetric": True}
"""No other reader knows this type. A `transform_config` would not do: transformers passes over it,
and those who apply it round the rotated inputs to 16 bits, and divide their amax by 127.5."""
_PLAIN_FORMATS = (
    *("float-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision"),
    *(f"{format}-pack-quantized" for format in _PACKED),
)


def read(settings: dict[str, Any]) -> Layout:
    notes = settings.get("lineal", {})
    require_known_version(notes.get("version", FORMAT_VERSION), 'its key "lineal"', FOLDER_VERSION)
    if settings.get("transform_config"):
        raise ValueError("transform_config asks for rotations, which lineal does not apply")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError("sparsity_config has a packed format; save the weights dense")
    by_target: dict[str, Scheme] = {}
    for name, group in settings["config_groups"].items():
        scheme = _read_group(f"config_groups.{name}", group, notes.get("groups", {}).get(name, {}))
        by_target |= dict.fromkeys(_checked_patterns(group["targets"]), scheme)
    formats = (*_PLAIN_FORMATS, PRIVATE_FORMAT)
    require_choice("format", settings.get("format", formats[0]), formats)
    ignored = _Patterns(_checked_patterns(settings.get("ignore") or []))
    targets = _Patterns(by_target)

    def scheme_for(names: set[str], kind: type) -> Scheme | None:
        target = None if ignored.first_match(names, kind) else targets.first_match(names, kind)
        return None if target is None else by_target[target]

    has_masters = bool(notes.get("masters"))
    return Layout(
        scheme_for,
        ("weight_scale",),
        is_exhaustive=not has_masters,
        has_masters=has_masters,
        tied={name: Recipe(**recipe) for name, recipe in notes.get("tied", {}).items()},
        kv_cache=settings.get("kv_cache_scheme"),
    )


def write(
    schemes: dict[str, Scheme],
    ignored: list[str],
    is_private: bool,
    has_masters: bool,
    tied: Mapping[str, Recipe],
    kv_cache: dict[str, Any] | None,
    version: int,
) -> dict[str, Any]:
    """The settings for layers of these names and schemes."""
    members: dict[Scheme, list[str]] = {}
    for name, scheme in schemes.items():
        members.setdefault(scheme, []).append(name)
    groups, notes = {}, {}
    for index, (scheme, names) in enumerate(members.items()):
        by_class = len(members) == 1 and not is_private
        heads = [name for name in names if name.endswith(HEADS)]
        group = _write_group(scheme) | {
            "targets": ["Linear", *heads] if by_class else sorted(names)
        }
        groups[f"group_{index}"] = group | ({"format": PRIVATE_FORMAT} if is_private else {})
        notes[f"group_{index}"] = {
            "format": scheme.recipe.format,
            "accumulate": scheme.recipe.accumulate,
            "activation_scale_ub": scheme.inputs.amax_limit if scheme.inputs else None,
            "quantize_weight_grad": scheme.recipe.quantize_weight_grad,
        }
        if scheme.scaling.is_packed:
            notes[f"group_{index}"][_QUANTIZES_INPUTS] = not scheme.recipe.weight_only
    formats = {group["format"] for group in groups.values()}
    own = {"version": version, "groups": notes, "masters": has_masters}
    return {
        "quant_method": METHOD,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": ignored,
        "kv_cache_scheme": kv_cache,
        "lineal": own | ({"tied": {n: asdict(r) for n, r in tied.items()}} if tied else {}),
    }


def for_servers_only(settings: dict[str, Any]) -> dict[str, Any]:
    groups = settings["config_groups"].items()
    marked = {name: group | {_NOT_FOR_TRANSFORMERS: True} for name, group in groups}
    return settings | {"config_groups": marked}


class _Patterns:
    """A name wins over a regular expression, and that over a class."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._literals = set(patterns)
        self._expressions = sorted(p for p in self._literals if p.startswith("re:"))

    def first_match(self, names: set[str], kind: type) -> str | None:
        matches = [
            *sorted(names & self._literals),
            *(p for p in self._expressions if any(re.match(p[3:], name) for name in names)),
            *sorted({base.__name__ for base in kind.__mro__} & self._literals),
        ]
        return matches[0] if matches else None


def _checked_patterns(patterns: Any) -> list[str]:
    if not isinstance(patterns, list):
        raise ValueError(f"targets and ignore must be lists, but one is {patterns!r}")
    for pattern in patterns:
        try:
            if pattern.startswith("re:"):
                re.compile(pattern[3:])
        except re.error as error:
            raise ValueError(f"{pattern!r} is no regular expression ({error})") from error
    return patterns


def _read_group(key: str, group: dict[str, Any], notes: dict[str, Any]) -> Scheme:
    if group.get("output_activations"):
        raise ValueError(f"{key}.output_activations is set, but lineal quantizes no outputs")
    weights, inputs = group.get("weights"), group.get("input_activations")
    if not weights:
        return Scheme(Recipe("none"))
    is_rotated = weights.get("type") == _ROTATED["type"]
    is_packed = weights.get("num_bits") == _E2M1["num_bits"]
    known = _PACKED if is_packed else _WEIGHTS | {"1x128": _BY_ROWS}
    format = "int8" if is_rotated else _lookup(f"{key}.weights", weights, known)
    by_rows = format == "1x128"
    recipe = Recipe(
        "fp8-block" if by_rows else format,
        notes.get("accumulate", "precise"),
        weight_only=not (inputs or notes.get(_QUANTIZES_INPUTS)),
        quantize_weight_grad=notes.get("quantize_weight_grad", True),
    )
    if is_rotated or is_packed:  # FP8 inputs stand in for 4-bit ones, and need no calibration.
        return Scheme(recipe)
    if _WEIGHTS.get(notes.get("format", "")) == _WEIGHTS[recipe.format]:
        recipe = replace(recipe, format=notes["format"])
    if not inputs:
        return Scheme(recipe, by_rows=by_rows)
    scaling = _lookup(f"{key}.input_activations", inputs, _INPUTS)
    usual = FORMATS[recipe.format].activation.name
    is_static, limit = not inputs.get("dynamic"), notes.get("activation_scale_ub")
    if is_static and scaling != "tensor":
        raise ValueError(f"{key}.input_activations is static, which needs the strategy 'tensor'")
    rule = InputRule(
        usual if _INPUTS[usual] == _INPUTS[scaling] else scaling,
        is_static,
        None if limit is None else checked_limit("activation_scale_ub", limit),
    )
    return scheme_with(recipe, rule)._replace(by_rows=by_rows)


def _lookup(key: str, arguments: dict[str, Any], known: dict[str, dict[str, Any]]) -> str:
    kind, bits = arguments.get("type", "int"), arguments.get("num_bits", 8)
    if (kind.lower(), bits) != ("float", 4 if known is _PACKED else 8) or not arguments.get(
        "symmetric", True
    ):
        raise ValueError(
            f"{key} is {'' if arguments.get('symmetric', True) else 'asymmetric '}{kind}{bits}, "
            "but lineal takes symmetric float8 only, or float4 in weights; use such a checkpoint, "
            "or an unquantized one"
        )
    if arguments.get("actorder") in (True, "group", "dynamic"):
        raise ValueError(f"{key}.actorder reorders the columns, which lineal does not undo")
    size, block = arguments.get("group_size"), arguments.get("block_structure")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    found = {
        "strategy": (arguments.get("strategy") or implied).lower(),
        "group_size": None if size == -1 else size,
        "block_structure": [int(n) for n in block.split("x")] if isinstance(block, str) else block,
        "scale_dtype": "torch.uint8" if "uint8" in str(arguments.get("scale_dtype")) else None,
    }
    found = {name: value for name, value in found.items() if value is not None}
    for name, wanted in known.items():
        if found == wanted:
            return name
    choices = ", ".join(dict.fromkeys(map(str, known.values())))
    raise ValueError(
        f"{key} is {kind}{bits} and has the scales {found}, but lineal takes {choices}"
    )


def _write_group(scheme: Scheme) -> dict[str, Any]:
    recipe = scheme.recipe
    if recipe.format == "none":
        return {"weights": None, "input_activations": None, "format": "dense"}
    if scheme.scaling.rotation:
        inputs = None if recipe.weight_only else _ROTATED | _INPUTS["row"] | {"dynamic": True}
        weights = _ROTATED | _WEIGHTS["fp8"] | {"dynamic": False}
        return {"weights": weights, "input_activations": inputs, "format": PRIVATE_FORMAT}
    if scheme.scaling.is_packed:
        weights = _E2M1 | {"scale_dtype": str(E4M3)} | _PACKED[recipe.format] | {"dynamic": False}
        packing = f"{recipe.format}-pack-quantized"
        return {"weights": weights, "input_activations": None, "format": packing}
    rule = scheme.inputs or InputRule(FORMATS[recipe.format].activation.name)
    inputs = _E4M3 | _INPUTS[rule.scaling] | {"dynamic": not rule.static}
    plain = "naive-quantized" if recipe.weight_only else "float-quantized"
    scales = _BY_ROWS if scheme.by_rows else _WEIGHTS[recipe.format]
    return {
        "weights": _E4M3 | scales | {"dynamic": False},
        "input_activations": None if recipe.weight_only else inputs,
        "output_activations": None,
        "format": "mxfp8-quantized" if weight_scaling(recipe).power_of_two else plain,
    }
