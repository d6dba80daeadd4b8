"""Layers under `torch.compile(fullgraph=True)`, and the other tracers."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    FORMATS,
    assert_all,
    assert_same_bits,
    assert_same_copies,
    assert_same_results,
    every_format,
    mlp,
    ones,
    ones_layer,
    training_step,
    varied,
    varied_layer,
)
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import lineal
from lineal import Recipe

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def assert_trains_alike(function, model, x):
    results = training_step(function, x, model.parameters())
    assert_same_results(results, training_step(model, x, model.parameters()))


@pytest.mark.parametrize(
    "recipe",
    [*FORMATS, Recipe(weight_only=True), Recipe(quantize_weight_grad=False)],
    ids=str,
)
@pytest.mark.parametrize("frozen", [False, True], ids=["trainable", "frozen"])
def test_one_graph_trains_on_every_token_count_with_the_bits_of_eager(recipe, frozen, device):
    layer, counter = varied_layer(recipe, device), CompileCounterWithBackend("aot_eager")
    function = compiled(lineal.freeze(layer) if frozen else layer, counter, dynamic=True)
    for rows in (273, 16, 17, 256):
        assert_trains_alike(function, layer, varied(rows, 128, device=device))
    assert counter.frame_count == 1


@every_format
def test_one_graph_serves_every_batch_and_length_of_a_ragged_layer(format, device):
    layer = lineal.freeze(varied_layer(format, device, features=(250, 250)))
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(layer, counter, dynamic=True)
    with torch.inference_mode():
        for leading in ((3, 91), (5, 3), (2, 125)):
            x = torch.randn(*leading, 250).to(device, BF16)
            assert_same_bits(function(x), layer(x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("frozen", [False, True], ids=["trainable", "frozen"])
def test_inductor_gives_the_bits_of_eager_in_every_format(frozen, device):
    layers = [
        lineal.Linear(250, 250, bias=False, device=device, dtype=BF16, recipe=format)
        for format in FORMATS[:4]
    ]
    model = nn.Sequential(*layers[:2], nn.ReLU(), *layers[2:])
    counter = CompileCounterWithBackend("inductor")
    function = compiled(lineal.freeze(model) if frozen else model, counter, dynamic=True)
    # Probing the CPU's vector units takes a minute, and a cached graph could hide a fault.
    options = {
        "cpp.vec_isa_ok": False,
        "cpp_cache_precompile_headers": False,
        "fx_graph_cache": False,
    }
    with torch._inductor.config.patch(options):
        for rows in (273, 17, 256):
            assert_trains_alike(function, model, varied(rows, 250, device=device))
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_inductor_s_cuda_graphs_see_a_new_weight(device):
    layer, x = ones_layer("mxfp8", device), ones(256, 128, device=device)
    function = compiled(layer, "inductor", mode="reduce-overhead")
    with torch.no_grad():
        for value in (1, 2, 4, 8):
            layer.weight.data.fill_(value)
            assert_all(function(x), 128 * value)


def test_layers_of_one_recipe_share_a_graph(device):
    counter, x = CompileCounterWithBackend("aot_eager"), varied(256, 128, device=device)
    function = compiled(lambda layer, x: layer(x), counter)
    for _ in range(3):
        layer = varied_layer(Recipe("fp8"), device)
        assert_same_bits(function(layer, x), layer(x))
    assert counter.frame_count == 1


def test_a_change_of_recipe_or_a_freeze_reaches_a_compiled_layer(device):
    layer, x = varied_layer("fp8", device), varied(256, 128, device=device)
    function = compiled(layer)
    assert_trains_alike(function, layer, x)
    layer.recipe = "mxfp8"
    assert_trains_alike(function, layer, x)
    assert_trains_alike(function, lineal.freeze(layer), x)


def test_a_compiled_layer_never_uses_a_stale_weight(device):
    layer, x = ones_layer("fp8", device), ones(16, 128, device=device)
    function = compiled(layer)
    with lineal.reuse_weights(layer):
        for value, flag in zip((1, 2, 4), (True, False, None), strict=True):
            layer.weight.data.fill_(value)
            assert_all(function(x, is_first_microbatch=flag), 128 * value)


def test_a_compiled_refresh_reaches_the_eager_calls_after_it(device):
    layer, x = ones_layer("fp8", device), ones(16, 128, device=device)
    function = compiled(layer)
    for value in (1, 2, 4):
        layer.weight.data.fill_(value)
        function(x, is_first_microbatch=True)
        assert_all(layer(x, is_first_microbatch=False), 128 * value)


def test_autocast_compiles(device):
    layer = varied_layer("fp8", device, dtype=torch.float32)
    forward = torch.autocast(device.type, BF16)
    x = varied(256, 128, device=device, dtype=torch.float32)
    results = training_step(forward(compiled(layer)), x, layer.parameters())
    assert_same_results(results, training_step(forward(layer), x, layer.parameters()))


def test_checkpointing_compiles(device):
    model = lineal.convert(mlp(device), "mxfp8")
    function = compiled(lambda x: checkpoint(model, x, use_reentrant=False))
    assert_trains_alike(function, model, varied(256, 128, device=device))


@every_format
def test_a_frozen_weight_can_be_read_in_a_graph(format, device):
    layer, x = lineal.freeze(varied_layer(format, device)), varied(16, 128, device=device)

    def read(x):
        return F.linear(x.to(layer.weight.dtype), layer.weight)

    assert_same_bits(compiled(read)(x), read(x))


def test_a_frozen_weight_read_outside_a_compiled_function_is_right_inside_it(device):
    # Without fullgraph: the compiler cannot take it as an input, and runs that call eagerly.
    function = torch.compile(lambda x, weight: F.linear(x, weight), backend="aot_eager")
    x = varied(16, 128, device=device)
    for _ in range(2):
        layer = lineal.freeze(varied_layer("fp8", device))
        assert_same_bits(function(x, layer.weight), F.linear(x, layer.weight))


@every_format
def test_the_tensor_interface_compiles(format, device):
    def work(x, weight, reused):
        a = lineal.quantize(x, format)
        lineal.quantize(weight, format, role="weight", columnwise=True, out=reused)
        return lineal.matmul_nt(a, reused), a.dequantize()

    x, weight = varied(256, 128, device=device), varied(256, 128, device=device)
    ours, eager = (lineal.quantize(-weight, format, role="weight") for _ in range(2))
    assert_same_results(compiled(work)(x, weight, ours), work(x, weight, eager))
    assert_same_copies(ours, eager)


@pytest.mark.parametrize(
    ("format", "mode"), list(zip(FORMATS, itertools.cycle(["real", "fake", "symbolic"])))
)
def test_make_fx_records_forward_and_backward(format, mode, device):
    def step(x, weight):
        y = lineal.linear(x, weight, recipe=format)
        return y, *torch.autograd.grad(y, (x, weight), y.detach())

    def inputs():
        return [varied(256, 128, device=device).requires_grad_() for _ in range(2)]

    graph, fresh = make_fx(step, tracing_mode=mode)(*inputs()), inputs()
    targets = [node.target for node in graph.graph.nodes]
    assert targets.count(torch.ops.lineal.matmul_nt.default) == 2
    assert targets.count(torch.ops.lineal.weight_gradient.default) == 1
    assert_same_results(graph(*fresh), step(*fresh))


@pytest.mark.parametrize("frozen", [False, True], ids=["trainable", "frozen"])
def test_export_keeps_the_token_count_open(frozen, device):
    model = lineal.convert(mlp(device), "mxfp8")
    if frozen:
        lineal.freeze(model)
    example, shapes = varied(16, 128, device=device), [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(model, (example,), dynamic_shapes=shapes)
    x = varied(256, 128, device=device)
    with torch.no_grad():
        assert_same_bits(program.module()(x), model(x))
