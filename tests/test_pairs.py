"""Every pair of features works, in each order that makes sense. The guide shows this table."""

import itertools
from pathlib import Path

import pytest
import ranks
import torch
from fusion_support import HIDDEN, WIDTH, Block
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import lineal
from lineal.nn import freezing
from lineal.nn.linear import QuantizedLayer
from lineal.nn.weight import InputRule

peft = pytest.importorskip("peft")
adapt = pytest.importorskip("lineal.integrations.peft").adapt

WEIGHTS = ("trainable", "frozen", "`weight_only`", "calibrated")
"""A layer is one of these, and can have any of the others."""
SPARSE, PARALLEL, OVERLAPPED, FSDP, LORA, FUSED, COMPILED = OTHERS = (
    *("sparse", "tensor-parallel", "sequence-parallel", "FSDP2", "LoRA", "fused", "compiled"),
)
PLAN = {"*.[qkv]": "column", "*.o": "row", "*.gate": "column", "*.up": "column", "*.down": "row"}
BEFORE_FSDP = ("frozen", "calibrated", SPARSE, PARALLEL, OVERLAPPED, LORA)
"""They replace or add Parameters, and `fully_shard` manages those that it was given."""


def pairs():
    """Each row with each column to its right. Sequence parallelism is tensor parallelism."""
    found = [*itertools.product(WEIGHTS, OTHERS), *itertools.combinations(OTHERS, 2)]
    return [pair for pair in found if pair != (PARALLEL, OVERLAPPED)]


def orders(pair):
    if COMPILED in pair:
        return [pair]
    if FSDP in pair and set(pair) & set(BEFORE_FSDP):
        return [tuple(sorted(pair, key=FSDP.__eq__))]
    return [pair, pair[::-1]]


def cell(pair):
    if pair not in pairs():
        return ""
    if COMPILED in pair:
        return "between graphs" if OVERLAPPED in pair else "`fullgraph`"
    return "any order" if len(orders(pair)) == 2 else "FSDP2 last"


def table():
    rows = [["", *OTHERS], ["---"] * (1 + len(OTHERS))]
    rows += [[row, *(cell((row, column)) for column in OTHERS)] for row in WEIGHTS + OTHERS[:-1]]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plain_model():
    torch.manual_seed(0)
    model = nn.Sequential(Block())
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                grid = torch.ones(layer.out_features // 32, layer.in_features // 32)
                kept = grid.cumsum(0).add(grid.cumsum(1)).remainder(2)
                layer.weight.mul_(torch.kron(kept, torch.full((32, 32), 2.0)))
    return model


def with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules=["k", "o", "up", "down"], init_lora_weights=False)
    return peft.inject_adapter_in_model(config, model)


def calibrated(model):
    for layer in lineal.freeze(model).modules():
        if isinstance(layer, QuantizedLayer):
            freezing.calibrate(layer, InputRule("tensor", True), torch.full((1,), 0.05))
    return model


def built(order):
    """The converted model with these features."""
    shape = (1, 2) if FSDP in order and {PARALLEL, OVERLAPPED} & set(order) else (2,)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[-len(shape) :])
    steps = {
        "trainable": lambda m: lineal.unfreeze(lineal.convert(m)),
        "frozen": lineal.freeze,
        "`weight_only`": lambda m: lineal.convert(m, lineal.Recipe(weight_only=True)),
        "calibrated": calibrated,
        SPARSE: lambda m: lineal.sparse.sparsify(m, 32, skip=["*.lora_?"] * has_adapters(m)),
        PARALLEL: lambda m: lineal.parallelize(m, mesh["tp"], PLAN),
        OVERLAPPED: lambda m: lineal.parallelize(m, mesh["tp"], PLAN, sequence_parallel=True),
        FSDP: lambda m: fully_shard(m, mesh=mesh[mesh.mesh_dim_names[0]]),
        LORA: lambda m: adapt(with_lora(m)),
        FUSED: lineal.fuse,
        COMPILED: lambda m: m,
    }
    model = lineal.convert(plain_model())
    for feature in order:
        model = steps[feature](model)
    return model


def has_adapters(model):
    return any("lora" in name for name, _ in model.named_modules())


def step(model, function, x):
    """The output, and by name the whole gradient of x and of each Parameter that has one."""
    x = x.clone().requires_grad_()
    y = function(x)
    y.square().sum().backward()
    found = {"y": y.detach(), "dx": x.grad}
    for name, parameter in model.named_parameters():
        name, gradient = name.replace("._orig_mod", ""), parameter.grad
        if name.endswith("weight_blocks") and gradient is not None:
            name = name.removesuffix("_blocks")
        if gradient is not None:
            found[name] = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
    return found


def as_compared(name, exact, got, order):
    """A sparse layer has gradients only in its kept blocks, which are half of them."""
    if SPARSE not in order or exact.dim() != 2 or not name.endswith("weight") or "lora" in name:
        return exact
    blocks = exact.unflatten(1, (-1, 32)).unflatten(0, (-1, 32)).transpose(1, 2)
    kept = (torch.arange(len(blocks))[:, None] + torch.arange(blocks.shape[1])) % 2 == 1
    if got.dim() == 3:
        return blocks[kept]
    return (blocks * kept[..., None, None]).transpose(1, 2).reshape(exact.shape)


def held_bytes(tensor):
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.untyped_storage().nbytes()
    parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return sum(held_bytes(part) for part in parts if isinstance(part, torch.Tensor))


def check(order):
    model, x = built(order), torch.randn(2, 40, WIDTH)
    is_frozen = bool({"frozen", "calibrated"} & set(order))
    rows = [row for row in lineal.explain(model) if "lora" not in row.name]
    assert len(rows) == 7
    for row in rows:
        assert (row.frozen, row.recipe.weight_only) == (is_frozen, "`weight_only`" in order)
        assert ("stored scale" in row.note) == ("calibrated" in order)
        assert (row.blocks is not None) == (SPARSE in order)
        assert (row.exchange is not None) == bool({PARALLEL, OVERLAPPED} & set(order))
    assert (rows[-1].fusion == "down of a fused silu MLP") == (FUSED in order)

    share = (0.25 if is_frozen else 1) / (2 if SPARSE in order else 1)
    share /= 2 if {PARALLEL, OVERLAPPED, FSDP} & set(order) else 1
    weight = next(model[0].mlp.gate.parameters())
    assert held_bytes(weight) < 1.15 * share * 4 * HIDDEN * WIDTH

    function = model
    if COMPILED in order:
        torch.compiler.reset()
        options = {"backend": "aot_eager", "fullgraph": OVERLAPPED not in order}
        if FSDP in order:  # Its own hooks run outside any graph.
            model[0] = torch.compile(model[0], **options)
        else:
            function = torch.compile(model, **options)
    exact = with_lora(plain_model()) if LORA in order else plain_model()
    for layer in exact.modules():
        if isinstance(layer, nn.Linear) and is_frozen and 4 not in layer.weight.shape:
            layer.weight.requires_grad_(False)
    expected, got = step(exact.double(), exact, x.double()), step(model, function, x)
    assert got.keys() == expected.keys()
    for name, value in got.items():
        reference = as_compared(name, expected[name], value, order)
        assert (value.double() - reference).norm() < 0.12 * reference.norm(), name
    if not {PARALLEL, OVERLAPPED} & set(order):
        # These change how the same numbers are made, so the model without them gives the same.
        simple = built([feature for feature in order if feature not in (FSDP, FUSED, COMPILED)])
        for name, value in step(simple, simple, x).items():
            assert (got[name] - value).norm() <= 0.02 * value.norm(), name


def walk(me, pair):
    for order in orders(pair):
        try:
            check(order)
        except Exception as error:
            raise AssertionError(f"in the order {order}") from error


@ranks.sharing(2)
@pytest.mark.parametrize("pair", pairs(), ids=" and ".join)
def test_a_pair_is_in_effect_and_trains_as_the_plain_model_does_in_float64(pair):
    ranks.run(walk, 2, pair)


def refusals(me):
    for late in ("frozen", SPARSE, PARALLEL):
        with pytest.raises((TypeError, ValueError), match="before"):
            built([FSDP, late])
    torch.compiler.reset()
    whole = torch.compile(built([OVERLAPPED]), backend="eager", fullgraph=True)
    with pytest.raises(Exception, match="overlap"):
        whole(torch.randn(2, 40, WIDTH))


@ranks.sharing(2)
def test_what_the_table_rules_out_is_an_error_with_the_reason():
    ranks.run(refusals, 2)


def test_the_guide_shows_this_table():
    guide = Path(__file__).parents[1] / "docs" / "guide.md"
    assert table() in guide.read_text(encoding="utf-8"), f"put this into {guide}:\n{table()}"
