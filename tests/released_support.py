"""The models behind the samples in `released/`, and how their behaviour is recorded and compared.

Pickles name the classes here, and the records depend on `numbers`, `_record` and the builders,
so add to this module but change none of those. It uses only lineal's public interface.
"""

import base64
import functools
import hashlib
import io
import json
import math
import os
import runpy
import sys
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from transformers.pytorch_utils import Conv1D

import lineal

V1 = Path(__file__).parent / "released" / "v1"
BF16 = torch.bfloat16
FORMATS = ("fp8", "fp8-tensor", "fp8-block", "mxfp8", "mxfp8-ocp")
MODES = ("trainable", "float32", "frozen", "weight-only", "plain-weight-grad", "autocast")
PLAN = {"0": "column", "2": "row"}
PARALLEL = "parallel-torch-" + ".".join(torch.__version__.split(".")[:2])


class Tagged(nn.Linear):
    """A user's subclass that `convert` takes, since it has no forward of its own."""

    tag = None


class Doubled(lineal.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


class GatedMlp(nn.Module):
    def __init__(self, width=32, hidden=40):
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    """Has each thing that `fuse` finds: a norm, layers that share an input, and a gated MLP."""

    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(32, eps=1e-6)
        self.q, self.k, self.mlp = nn.Linear(32, 32), nn.Linear(32, 32), GatedMlp()

    def forward(self, x):
        normed = self.norm(x)
        return self.mlp(x + self.q(normed) * self.k(normed))


def numbers(*shape, seed=0, dtype=BF16):
    """Values of varied size, from integer arithmetic: torch's generators may change."""
    state = torch.arange(math.prod(shape)) + 1_000_003 * (seed + 1)
    for _ in range(3):
        state = ((state ^ (state >> 15)) * 1_103_515_245 + 12_345) % 2**31
    values = ((state >> 8) % 8191 - 4095) / (4096 << ((state >> 24) % 4))
    return values.view(shape).to(dtype)


@torch.no_grad()
def filled(model, seed=1, dtype=BF16):
    """Buffers keep their dtype, as they do when transformers loads a model."""
    for index, (name, parameter) in enumerate(sorted(model.named_parameters())):
        values = numbers(*parameter.shape, seed=100 * seed + index, dtype=torch.float32) / 2
        parameter.data = (values + 1 if "norm" in name or "ln_" in name else values).to(dtype)
    return model


def mlp(seed=1, dtype=BF16):
    return filled(nn.Sequential(nn.Linear(100, 40), nn.ReLU(), nn.Linear(40, 8)), seed, dtype)


def wide(seed=1):
    """Four blocks of 128x128, three of them cut by an edge."""
    return filled(nn.Sequential(nn.Linear(250, 136)), seed)


def conv1d(seed=1):
    return filled(nn.Sequential(Conv1D(40, 100), nn.ReLU(), Conv1D(8, 40)), seed)


def llama():
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        tie_word_embeddings=True,
    )
    return filled(transformers.AutoModelForCausalLM.from_config(config, dtype=BF16))


@torch.no_grad()
def holed(model, name="0", block=(32, 32)):
    """Keep one in three of the blocks of a layer's weight."""
    weight = model.get_submodule(name).weight
    down, across = (torch.arange(n) // side for n, side in zip(weight.shape, block, strict=True))
    weight[(down[:, None] + across) % 3 != 0] = 0
    return model


def prepared(model, recipe=None, sparse=False, frozen=False):
    if sparse:
        lineal.sparse.sparsify(model, 32)
    if recipe is not None:
        lineal.convert(model, recipe)
    return lineal.freeze(model) if frozen else model


STATES = {
    "converted": (mlp, "fp8", False, False),
    **{f"frozen-{f}": (wide if f == "fp8-block" else mlp, f, False, True) for f in FORMATS},
    "frozen-conv1d": (conv1d, "fp8", False, True),
    "sparse": (mlp, None, True, False),
    "sparse-fp8": (mlp, "fp8", True, False),
    "frozen-sparse-fp8": (mlp, "fp8", True, True),
    "frozen-sparse-fp8-block": (wide, "fp8-block", True, True),
    "frozen-sparse-mxfp8": (mlp, "mxfp8", True, True),
    "frozen-sparse-conv1d": (conv1d, "fp8", True, True),
}
"""For each sample: its builder, and the arguments of `prepared`."""


def pruning_run(seed):
    model = lineal.convert(mlp(seed))
    optimizer = torch.optim.SGD(model.parameters(), lr=2**-6, momentum=0.5)
    pruner = lineal.sparse.Pruner(model, optimizer, sparsity=0.75, block=16, end=4, every=1)
    return model, optimizer, pruner


@torch.no_grad()
def step(model, optimizer):
    """Given gradients and powers of two as factors keep the update the same on every machine."""
    for parameter in model.parameters():
        parameter.grad = numbers(*parameter.shape, seed=7, dtype=parameter.dtype)
    optimizer.step()
    optimizer.zero_grad()


def finish_pruning(model, optimizer, pruner, steps_left):
    for _ in range(steps_left):
        step(model, optimizer)
        pruner.step()
    if steps_left:
        pruner.finish()
    step(model, optimizer)
    return model


@contextmanager
def one_rank_mesh():
    with mock.patch.dict(
        os.environ, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo"
    ):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield init_device_mesh("cpu", (1,))
    finally:
        dist.destroy_process_group()


def command(*arguments):
    """What the `lineal` command prints."""
    with (
        mock.patch.object(sys, "argv", ["lineal", *map(str, arguments)]),
        redirect_stdout(io.StringIO()) as output,
    ):
        try:
            runpy.run_module("lineal", run_name="__main__")
        except SystemExit as end:
            assert not end.code
    return output.getvalue()


def pickled_again(thing):
    buffer = io.BytesIO()
    torch.save(thing, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def unpickled(path):
    return torch.load(V1 / path, weights_only=False)


def reassembled(name):
    """A Llama of the installed transformers, around the pickled parts that lineal had changed."""
    model, parts = llama(), unpickled(f"transformers/{name}.pt")
    for key, module in parts["modules"].items():
        model.set_submodule(key, module)
    vars(model).update(parts["attributes"])
    if parts["quantization_config"] is not None:
        model.config.quantization_config = parts["quantization_config"]
    return model


def _plain(tensor):
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.to_dense()


def digest(tensor):
    """For values that no matmul made. Adding zero makes -0 and 0 alike."""
    values = (_plain(tensor).float() + 0).contiguous().numpy().tobytes()
    return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(values).hexdigest()[:16]}"


def _record(tensor, check, count):
    """At most `count` elements, spread over the whole tensor and including its last."""
    flat = _plain(tensor).flatten()
    if len(flat) > count:
        flat = flat[torch.arange(count) * (len(flat) - 1) // (count - 1)]
    data = base64.b64encode(flat.contiguous().view(torch.uint8).numpy().tobytes()).decode()
    return f"{check} {str(tensor.dtype)[6:]} {'x'.join(map(str, tensor.shape))} {data}"


def passes(module, x, check="rounding", count=32, autocast=False, parameters=True):
    """The output and the gradients of one call."""
    module.zero_grad()
    x.requires_grad_(x.is_floating_point())
    with torch.autocast("cpu", BF16, enabled=autocast):
        y = module(x)
    y = getattr(y, "logits", y)
    y.backward(numbers(*y.shape, seed=3, dtype=y.dtype))
    tensors = {"y": y, "dx": x.grad}
    if parameters:
        tensors |= {f"d {name}": p.grad for name, p in module.named_parameters()}
    module.zero_grad()
    return {key: _record(t, check, count) for key, t in tensors.items() if t is not None}


def described(rows):
    """The fields of `explain`, without their wording."""
    fields = ("format", "accumulate", "weight_only", "quantize_weight_grad")
    texts = ("kernel", "note", "blocks", "exchange", "fusion")
    return {
        **{
            f"explain {row.name}": [
                list(row.shape),
                row.recipe and [getattr(row.recipe, field) for field in fields],
                row.frozen,
                [text for text in texts if getattr(row, text)],
            ]
            for row in rows
        },
        **{f"norm {name} is fused": why is None for name, why in rows.norms.items()},
    }


def observed(model):
    """Each layer is called alone, since there one rounding cannot grow into a step of FP8."""
    rows, modules = lineal.explain(model), dict(model.named_modules())
    layers = [(row, modules[row.name]) for row in rows if row.name in modules]
    is_language_model = hasattr(model, "get_input_embeddings")
    x = torch.arange(16)[None] * 5 % 16
    if not is_language_model:
        x = numbers(2, 10, layers[0][0].shape[1], dtype=layers[0][1].weight.dtype)
    whole = passes(model, x, "model", 64, parameters=not is_language_model)
    found = described(rows) | {f"model {key}": value for key, value in whole.items()}
    found["trainable"] = sorted(name for name, p in model.named_parameters() if p.requires_grad)
    for row, layer in layers:
        if row.exchange:
            continue
        found[f"{row.name} weight"] = digest(layer.weight)
        if row.blocks and hasattr(layer, "weight_mask"):
            found[f"{row.name} mask"] = digest(layer.weight_mask)
        if row.recipe is not None:
            x = numbers(5, row.shape[1], dtype=layer.weight.dtype)
            found |= {f"{row.name} {key}": value for key, value in passes(layer, x).items()}
    return found


def observed_quantized(tensor):
    found = {
        "members": [list(tensor.shape), str(tensor.dtype), tensor.format, tensor.role],
        "values": digest(tensor.dequantize()),
    }
    for name, copy, matrix in (
        ("rowwise", tensor.rowwise, tensor),
        ("columnwise", tensor.columnwise, tensor.T),
    ):
        if copy is not None:
            found[name] = [digest(part) for part in (copy.data, copy.scale) if part is not None]
            other = lineal.quantize(numbers(4, matrix.shape[-1]), tensor.format)
            found[f"{name} product"] = _record(lineal.matmul_nt(matrix, other), "rounding", 32)
    return found


def observed_packed(weight):
    y = lineal.linear(numbers(5, weight.shape[1]), weight, recipe="fp8")
    return {
        "members": [list(weight.block), weight.requires_grad, isinstance(weight, nn.Parameter)],
        "tensors": [digest(part) for part in (weight.mask, weight.values(), weight.to_dense())],
        "y": _record(y, "rounding", 64),
    }


def dense_bits(format, mode):
    """Every dimension has more than one block of 128, and ends inside one."""
    dtype = torch.float32 if mode in ("float32", "autocast") else BF16
    recipe = lineal.Recipe(
        format, weight_only=mode == "weight-only", quantize_weight_grad=mode != "plain-weight-grad"
    )
    layer = prepared(filled(nn.Linear(250, 136), 1, dtype), recipe, frozen=mode == "frozen")
    x = numbers(2, 70, 250, dtype=dtype)
    return passes(layer, x, count=192, autocast=mode == "autocast")


def fused_bits(format, frozen):
    model = lineal.fuse(prepared(filled(GatedMlp(64, 136)), format, frozen=frozen))
    return passes(model, numbers(70, 64), "chain", 128)


def calibrated_bits(folder):
    layer = lineal.load(folder, "cpu").model.layers[0].mlp.down_proj
    return passes(layer, numbers(40, 64), count=256)


@functools.cache
def expected(name):
    return json.loads((V1 / "expected" / f"{name}.json").read_text())


def assert_as_released(found, name):
    wanted = expected(name)
    assert found.keys() == wanted.keys(), f"{name} differs in {found.keys() ^ wanted.keys()}"
    for key, value in wanted.items():
        if isinstance(value, str) and value.startswith(("rounding ", "chain ", "model ")):
            _assert_close(found[key], value, f"{key} of {name}")
        else:
            assert found[key] == value, f"{key} of {name} is {found[key]}, not {value}"


def _assert_close(found, wanted, what):
    """CPUs sum in different orders. That moves one matmul's result by at most one rounding, and
    seldom. In a chain of layers it can move an FP8 value, and attention differs more still."""
    (*kind, ours), (*their_kind, theirs) = found.split(), wanted.split()
    assert kind == their_kind, f"{what} is {kind}, not {their_kind}"
    check, dtype = kind[0], getattr(torch, kind[1])
    a, b = (
        torch.frombuffer(bytearray(base64.b64decode(data)), dtype=dtype).double()
        for data in (ours, theirs)
    )
    error, noise = (a - b).abs(), 2e-6 * b.abs().max()
    if check == "rounding":
        assert (error <= torch.finfo(dtype).eps * b.abs() + noise).all(), f"{what}: {error.max()}"
    else:
        assert error.norm() <= (0.02 if check == "chain" else 0.1) * b.norm(), what
    if check != "model":
        moved = int((error > noise).sum())
        allowed = 1 + len(b) // (10 if check == "chain" else 50)
        assert moved <= allowed, f"{what}: {moved} of {len(b)} elements differ"
