"""The suite `memory`: the bytes that a layer holds when frozen, and saves for backward."""

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor, nn

from lineal.model.conversion import convert
from lineal.model.freezing import freeze
from lineal.nn.stored import codes_in
from lineal.tools.bench.checks import segment_check
from lineal.tools.bench.contest import Bench, Case, Entry
from lineal.tools.bench.mlp import MEASURED_FORMATS, SIZES, Sizes
from lineal.tools.bench.tables import Table


def measure(bench: Bench, sizes: Sizes = SIZES) -> list[Case]:
    return [
        *_measure(bench, sizes.width, sizes.hidden, sizes.tokens),
        *_measure(bench, sizes.hidden, sizes.width, sizes.tokens),
    ]


def tables(cases: Sequence[Case]) -> list[Table]:
    ours = [name for name in cases[0]["entries"] if name != "bf16"]
    rows = []
    for case in cases:
        size = {name: entry["bytes"] for name, entry in case["entries"].items()}
        shares = [f"{size[name] / size['bf16']:.3f}" for name in ours]
        rows.append([case["name"], f"{size['bf16'] / 2**20:.1f}", *shares])
    return [Table("Memory of one layer, as a share of bf16", ["what", "bf16 MiB", *ours], rows)]


def _measure(bench: Bench, inputs: int, outputs: int, tokens: int) -> list[Case]:
    bench.progress(f"{inputs} to {outputs}")
    plain = nn.Linear(inputs, outputs, bias=False, device=bench.device, dtype=torch.bfloat16)
    x = bench.normal(tokens, inputs).requires_grad_()
    expected, saved_bytes = forward_saving(partial(plain, x), plain)
    check = segment_check({"the output": expected})
    held, saved = {"bf16": held_bytes(plain)}, {"bf16": saved_bytes}
    for format in MEASURED_FORMATS:
        layer = convert(deepcopy(plain), format)
        y, saved[format] = forward_saving(partial(layer, x), layer)
        check([y])
        check([freeze(layer)(x.detach())])
        held[format] = held_bytes(layer)
    return [
        _case(f"frozen weight, {inputs} to {outputs}", held),
        _case(f"saved for backward, {tokens} x {inputs}", saved),
    ]


def forward_saving(forward: Callable[[], Tensor], layer: nn.Module) -> tuple[Tensor, int]:
    """The output, and the bytes that autograd keeps alive beyond the layer's own."""
    saved: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        y = forward()
    return y.detach(), _storage_bytes([*saved, *layer.parameters()]) - held_bytes(layer)


def held_bytes(layer: nn.Module) -> int:
    return _storage_bytes([*layer.parameters(), *layer.buffers()])


def _storage_bytes(tensors: Iterable[Tensor]) -> int:
    """Whole storages, each once: a view keeps all of its base alive."""
    storages = [part.untyped_storage() for tensor in tensors for part in _parts(tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _parts(tensor: Tensor) -> list[Tensor]:
    codes = codes_in(tensor)
    return [tensor] if codes is None else [getattr(codes, n) for n in codes.__tensor_flatten__()[0]]


def _case(name: str, sizes: dict[str, int]) -> Case:
    entries = {key: Entry(status="ok", bytes=size) for key, size in sizes.items()}
    return {"name": name, "entries": entries}
