"""NVFP4 layers that a server makes one layer of, to which it applies just one of their divisors."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from lineal.checkpoint.servers import FUSED, SERVERS
from lineal.core.formats import E4M3
from lineal.nn.file_codes import DIVISOR


def shared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A folder's tensors, where such neighbours have one divisor if that changes no value."""
    for names in _neighbours(tensors):
        least = torch.stack([tensors[f"{name}.{DIVISOR}"] for name in names]).amin(0)
        changes = dict[str, Tensor]()
        for name in names:
            old, ratio = (
                tensors[f"{name}.weight_scale"].float(),
                least / tensors[f"{name}.{DIVISOR}"],
            )
            new = (old * ratio).to(E4M3)
            if ratio.frexp().mantissa != 0.5 or not torch.equal(new.float() / ratio, old):
                break
            changes |= {f"{name}.weight_scale": new, f"{name}.{DIVISOR}": least.clone()}
        else:
            tensors |= changes
    return tensors


def faults(tensors: Mapping[str, Tensor]) -> list[str]:
    """As `servers.faults`, from a folder's divisors."""
    return [
        f"{SERVERS} cannot use this folder: they make one layer of {' and '.join(names)}, whose "
        'scales for the tensor differ; skip them, or use the recipe "mxfp4"'
        for names in _neighbours(tensors)
        if len({tensors[f"{name}.{DIVISOR}"].item() for name in names}) > 1
    ][:1]


def _neighbours(keys: Iterable[str]) -> list[list[str]]:
    groups: dict[object, list[str]] = {}
    for name in (key.removesuffix(f".{DIVISOR}") for key in keys if key.endswith(f".{DIVISOR}")):
        parent, _, part = name.rpartition(".")
        parts = next((parts for parts in FUSED if part in parts), part)
        groups.setdefault((parent, parts), []).append(name)
    return [names for names in groups.values() if len(names) > 1]
