"""What sparse layers compute, in every recipe."""

import copy

import pytest
import torch
from sparse_support import (
    BLOCK,
    SHAPE,
    assert_unquantized_product,
    check_step,
    linear_with,
    random_mask,
    sparse_layer,
    sparse_matrix,
)
from support import (
    BF16,
    FORMATS,
    assert_layer_product,
    assert_same_bits,
    assert_same_results,
    every_format,
    every_kernel,
    held_bytes,
    laid_out,
    randn,
    rounded,
    training_step,
)
from torch.utils.checkpoint import checkpoint

import lineal
from lineal import Recipe, ops
from lineal.sparse import sparsify


@pytest.mark.parametrize("format", ["none", *FORMATS])
def test_every_format_trains_as_its_dense_matrix_would(device, format):
    check_step(device, format)


@pytest.mark.parametrize(
    "recipe",
    [Recipe(weight_only=True), Recipe(quantize_weight_grad=False), Recipe(accumulate="exact")],
    ids=str,
)
def test_the_options_of_a_recipe_apply(device, recipe):
    check_step(device, recipe)


@pytest.mark.parametrize("format", ["none", "fp8", "mxfp8"])
def test_edges_may_cut_a_block(device, format):
    check_step(device, format, shape=(250, 170), rows=17)


@pytest.mark.parametrize("format", ["none", "fp8"])
class TestEmptyParts:
    @every_kernel
    def test_empty_block_rows_and_columns(self, device, format, rows):
        mask = torch.ones(4, 6, dtype=torch.bool)
        mask[0] = mask[3] = mask[:, 0] = mask[:, 4] = False
        check_step(device, format, mask=mask, rows=rows)

    def test_no_block_at_all(self, device, format):
        check_step(device, format, mask=torch.zeros(4, 6, dtype=torch.bool))

    @pytest.mark.parametrize("rows", [0, 1])
    def test_no_token_or_one(self, device, format, rows):
        check_step(device, format, rows=rows)


@pytest.fixture
def matrix(device):
    return sparse_matrix(SHAPE, BLOCK, device)


@pytest.fixture
def x(device):
    return randn(256, SHAPE[1], device=device)


@pytest.mark.parametrize("layout", ["transposed", "sliced", "stepped", "expanded", "offset"])
def test_the_layout_of_x_changes_no_bit(matrix, x, layout):
    layer, view = sparse_layer(matrix, BLOCK), laid_out(x, layout)
    assert_same_results(
        training_step(layer, view, layer.parameters()),
        training_step(layer, view.contiguous(), layer.parameters()),
    )


@pytest.mark.parametrize("leading", [(), (2, 4, 32)], ids=str)
def test_x_may_have_any_leading_dimensions(matrix, device, leading):
    layer, x = sparse_layer(matrix, BLOCK), randn(*leading, SHAPE[1], device=device)
    y = layer(x)
    assert y.shape == (*leading, SHAPE[0])
    assert_unquantized_product(y, x, matrix, layer.bias)


@pytest.mark.parametrize("format", ["none", "fp8"])
def test_autocast_computes_in_bf16_and_gives_fp32_gradients(matrix, x, device, format):
    master, narrow = (
        sparse_layer(matrix.float(), BLOCK, format),
        sparse_layer(matrix, BLOCK, format),
    )
    master.bias = narrow.bias = None
    with torch.autocast(device.type, BF16):
        y, dx, dw = training_step(master, x.float(), master.parameters())
    assert (y.dtype, dx.dtype, dw.dtype) == (BF16, torch.float32, torch.float32)
    expected = training_step(narrow, x, narrow.parameters())
    torch.testing.assert_close([y, dx.to(BF16), dw.to(BF16)], expected)


@every_format
def test_sparsify_and_convert_commute_and_freezing_keeps_the_bits(matrix, x, format):
    first = linear_with(matrix)
    second = sparsify(lineal.convert(copy.deepcopy(first), format), BLOCK)
    lineal.convert(sparsify(first, BLOCK), format)
    y, *gradients = training_step(first, x, first.parameters())
    assert_same_results(training_step(second, x, second.parameters()), [y, *gradients])

    lineal.freeze(first)
    assert [name for name, p in first.named_parameters() if p.requires_grad] == ["bias"]
    frozen_y, dx, _ = training_step(first, x, first.parameters())
    assert_same_bits(frozen_y, y)
    values = rounded(matrix, format, "weight").to(torch.float32).to(BF16)
    assert torch.equal(first.weight, values)
    assert_layer_product(dx, y, values.T, first.recipe)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp8-ocp"])
def test_mxfp8_refuses_blocks_of_16_in_any_order_and_changes_nothing(matrix, x, format):
    refusal = pytest.raises(ValueError, match=r"16x64.*\(32, 64, 128\)")
    packed, converted = sparse_layer(matrix, (16, 64)), lineal.convert(linear_with(matrix), format)
    with refusal:
        lineal.convert(packed, format)
    with refusal:
        packed.recipe = format
    with refusal:
        sparsify(converted, (16, 64))
    with refusal:
        lineal.linear(x, lineal.sparse.pack(matrix, (16, 64)), recipe=format)
    assert packed.recipe.format == "none" and converted.weight.shape == SHAPE


def test_reuse_quantizes_each_copy_once_and_sees_an_optimizer_step(matrix, x, monkeypatch):
    layer = sparse_layer(matrix, BLOCK, "fp8")
    expected = training_step(layer, x, layer.parameters())
    calls, real = [], ops.quantize

    def spy(x, scaling, **options):
        copies = real(x, scaling, **options)
        calls.extend(copy for copy in copies if copy and copy.pattern)
        return copies

    monkeypatch.setattr(ops, "quantize", spy)
    monkeypatch.setattr(ops.operations, "quantize", spy)
    with lineal.reuse_weights(layer):
        for _ in range(3):
            assert_same_results(training_step(layer, x, layer.parameters()), expected)
        assert len(calls) == 2
        torch.optim.AdamW(layer.parameters(), 0.1, fused=True).step()
        inside = layer(x)
    assert_same_bits(inside, layer(x))
    assert not torch.equal(inside, expected[0])


def test_reuse_sees_a_write_through_the_weight(matrix, x):
    layer = sparse_layer(matrix, BLOCK, "fp8")
    with lineal.reuse_weights(layer), torch.no_grad():
        before = layer(x)
        layer.weight.mul_(2)
        inside = layer(x)
    assert_same_bits(inside, layer(x))
    assert not torch.equal(inside, before)


def test_backward_refuses_a_weight_that_was_written_since_forward(matrix, x):
    layer = sparse_layer(matrix, BLOCK, "none")
    packed = torch.nn.Parameter(lineal.sparse.pack(matrix, BLOCK))
    x = x.detach().requires_grad_()
    for y, weight in ((layer(x), layer.weight), (torch.nn.functional.linear(x, packed), packed)):
        with torch.no_grad():
            weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_no_bit(matrix, x, reentrant):
    layer = sparse_layer(matrix, BLOCK, "fp8")
    assert_same_results(
        training_step(
            lambda x: checkpoint(layer, x, use_reentrant=reentrant), x, layer.parameters()
        ),
        training_step(layer, x, layer.parameters()),
    )


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("format", "frozen", "backend"),
    [
        ("none", False, "aot_eager"),
        ("fp8", False, "inductor"),
        ("mxfp8", False, "aot_eager"),
        ("fp8-block", True, "aot_eager"),
    ],
)
def test_a_compiled_layer_gives_the_eager_bits_at_any_length(matrix, x, format, frozen, backend):
    layer = sparse_layer(matrix, BLOCK, format)
    layer.bias = None
    if frozen:
        lineal.freeze(layer)
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for rows in (256, 200) if backend == "aot_eager" else (256,):
        assert_same_results(
            training_step(compiled, x[:rows], layer.parameters()),
            training_step(layer, x[:rows], layer.parameters()),
        )


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["none", "fp8"])
def test_a_captured_step_sees_new_weights(matrix, x, format):
    layer, stream = sparse_layer(matrix, BLOCK, format), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        training_step(layer, x, layer.parameters())
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        captured = training_step(layer, x, layer.parameters())
    other = sparse_layer(sparse_matrix(SHAPE, BLOCK, x.device), BLOCK, format)
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert_same_results(captured, training_step(other, x, other.parameters()))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["none", "fp8"])
def test_a_step_never_waits_for_the_device(matrix, x, format):
    layer, bsr = sparse_layer(matrix, BLOCK, format), matrix.to_sparse_bsr(BLOCK)

    def step():
        lineal.linear(x, bsr, recipe=format)
        return training_step(layer, x, layer.parameters())

    expected = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_results(results, expected)


@pytest.mark.parametrize(("block", "frozen_excess"), [(BLOCK, 0.05), ((16, 16), 0.12)])
def test_weight_gradient_and_optimizer_memory_shrink_with_the_kept_blocks(
    device, block, frozen_excess
):
    shape = (1024, 1024)
    matrix = sparse_matrix(shape, block, device, mask=random_mask(shape, block, kept=0.25))
    layer = sparsify(linear_with(matrix, bias=False), block)
    optimizer = torch.optim.AdamW(layer.parameters())
    layer(randn(256, 1024, device=device)).sum().backward()
    optimizer.step()
    blocks, ideal = layer.weight_blocks, matrix.nbytes / 4
    assert ideal <= held_bytes([blocks, *layer.buffers()]) <= 1.05 * ideal
    assert held_bytes([blocks.grad]) == ideal
    assert held_bytes(optimizer.state[blocks].values()) <= 1.05 * 2 * ideal
    frozen = lineal.freeze(lineal.convert(layer))
    assert held_bytes(frozen.buffers()) <= (1 + frozen_excess) * ideal / 2


def test_wrong_input_is_named(matrix, x):
    layer = sparse_layer(matrix, BLOCK)
    with pytest.raises(ValueError, match="weight has 384 columns but x has 100"):
        layer(x[:, :100])
    with pytest.raises(TypeError, match="cast one of them"):
        layer(x.float())
    with pytest.raises(AttributeError, match="cannot be replaced"):
        layer.weight = torch.nn.Parameter(matrix)
