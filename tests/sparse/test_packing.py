"""`pack`, and what a plain nn.Linear does with its result or with torch's BSR."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from sparse_support import (
    BLOCK,
    SHAPE,
    blocks_of,
    linear_with,
    random_mask,
    sparse_layer,
    sparse_matrix,
)
from support import (
    BF16,
    LAYOUTS,
    assert_same_bits,
    assert_same_results,
    laid_out,
    randn,
    training_step,
)
from torch import nn
from torch.utils._pytree import tree_leaves

import lineal
from lineal.core.pattern import Pattern
from lineal.ops import operations
from lineal.sparse import PackedWeight, bsr_dense_mm, pack, sparsify

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* (beta state|implicitly disabled)")


@pytest.fixture
def mask():
    return random_mask(SHAPE, BLOCK)


@pytest.fixture
def matrix(device, mask):
    return sparse_matrix(SHAPE, BLOCK, device, mask=mask)


@pytest.fixture
def x(device):
    return randn(256, SHAPE[1], device=device)


def packed_linear(matrix, weight=None):
    layer = linear_with(matrix, bias=False)
    layer.weight = nn.Parameter(pack(matrix, BLOCK) if weight is None else weight)
    return layer


@pytest.mark.parametrize("block", [16, 128, (32, 64)], ids=str)
@pytest.mark.parametrize("shape", [(256, 384), (250, 170), (1, 1), (0, 64), (64, 0)], ids=str)
def test_packing_loses_nothing(device, shape, block):
    matrix = randn(*shape, device=device)
    matrix[:128, 128:] = 0
    assert_same_bits(pack(matrix, block).to_dense(), matrix)
    matrix[:1, -1:] = torch.nan  # A GPU's indexing keeps a NaN, but not its spare bits.
    torch.testing.assert_close(
        pack(matrix, block).to_dense(), matrix, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_packs(matrix, layout):
    view = laid_out(matrix, layout)
    assert_same_bits(pack(view).to_dense(), view.contiguous())


def test_only_blocks_that_are_not_zero_are_kept_unless_the_mask_keeps_more(matrix, mask):
    packed = pack(matrix)
    assert (packed.block, packed.mask.tolist()) == (BLOCK, mask.tolist())
    assert_same_bits(packed.values(), blocks_of(matrix, mask, BLOCK))
    assert len(pack(matrix, mask=torch.ones_like(mask)).values()) == mask.numel()


@pytest.mark.parametrize(("theirs", "ours"), [(64, 64), (32, 32), (8, 64)])
def test_bsr_goes_in_and_out_and_keeps_a_block_size_that_has_a_kernel(matrix, theirs, ours):
    packed = pack(matrix.to_sparse_bsr(theirs))
    assert packed.block == (ours, ours)
    assert_same_bits(packed.to_sparse_bsr().to_dense(), matrix)
    assert_same_bits(pack(packed, 16).to_dense(), matrix)


def test_bad_arguments_are_named(matrix, mask):
    for error, message, call in [
        (ValueError, r"block is 48.*\(16, 32, 64, 128\)", lambda: pack(matrix, 48)),
        (TypeError, "pass an integer", lambda: pack(matrix, 64.0)),
        (ValueError, "must be a matrix", lambda: pack(matrix[None])),
        (TypeError, "int32", lambda: pack(matrix.int())),
        (TypeError, "list", lambda: pack([[1.0]])),
        (ValueError, "meta", lambda: pack(matrix.to("meta"))),
        (TypeError, "torch.bool", lambda: pack(matrix, mask=mask.float())),
        (ValueError, r"one entry a block, \(4, 6\)", lambda: pack(matrix, mask=mask.T)),
        (ValueError, "never changes a value", lambda: pack(matrix, mask=~mask)),
        (ValueError, "needs whole blocks", lambda: pack(matrix[:250]).to_sparse_bsr()),
    ]:
        with pytest.raises(error, match=message):
            call()


def is_pattern(x):
    return isinstance(x, Pattern)


def test_a_plain_linear_runs_the_sparse_products_forward_and_backward(matrix, x, monkeypatch):
    ours = sparse_layer(matrix, BLOCK)
    ours.bias = None
    expected, calls = training_step(ours, x, ours.parameters()), []
    for name in ("_matmul_nt", "_weight_gradient"):
        real = getattr(operations, name)

        def spy(*args, name=name, real=real):
            calls.append((name, any(map(is_pattern, tree_leaves(args, is_pattern)))))
            return real(*args)

        monkeypatch.setattr(operations, name, spy)
    layer = packed_linear(matrix)
    y, dx, dw = training_step(layer, x, layer.parameters())
    assert type(layer) is nn.Linear and isinstance(dw, PackedWeight)
    assert calls == [("_matmul_nt", True)] * 2 + [("_weight_gradient", True)]
    assert_same_results([y, dx, dw.values()], expected)
    with torch.inference_mode():
        assert_same_bits(F.linear(input=x, weight=pack(matrix)), y)


@pytest.mark.parametrize("format", ["none", "fp8"])
@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)
def test_linear_and_convert_take_torchs_bsr(matrix, x, format, index):
    ours, source = sparse_layer(matrix, BLOCK, format), matrix.to_sparse_bsr(BLOCK)
    ours.bias = None
    expected = training_step(ours, x, ours.parameters())
    parts = source.crow_indices().to(index), source.col_indices().to(index), source.values()
    bsr = torch.sparse_bsr_tensor(*parts, SHAPE)

    layer = lineal.convert(packed_linear(matrix, bsr), format)
    assert_same_results(training_step(layer, x, layer.parameters()), expected)
    y = lineal.linear(x.requires_grad_(), bsr.requires_grad_(), recipe=format)
    dx, dw = torch.autograd.grad(y, [x, bsr], y)
    assert_same_results([y, dx, dw.values()], expected)


def test_a_packed_weight_converts_and_freezes(matrix, x):
    ours, layer = sparse_layer(matrix, BLOCK, "fp8"), lineal.convert(packed_linear(matrix))
    ours.bias = None
    assert_same_bits(layer(x), ours(x))
    assert_same_bits(lineal.freeze(layer)(x), ours(x))


@pytest.mark.parametrize(
    ("starts", "columns", "message"),
    [
        ([0, 1, 2], [0, 2], "column index 2"),
        ([0, 1, 2], [-1, 0], "column index -1"),
        ([0, 1, 2], [0, 2**32], "column index 4294967296"),
        ([0, 3, 2], [0, 1], "never fall"),
        ([1, 1, 2], [0, 1], "rise from 0"),
        ([0, 1, 3], [0, 1], "rise from 0"),
        ([0, 2, 2], [1, 1], "rise within each row"),
        ([0, 2, 2], [1, 0], "rise within each row"),
    ],
)
def test_bad_indices_are_refused_before_any_kernel_reads_them(device, starts, columns, message):
    parts = torch.tensor(starts), torch.tensor(columns), torch.ones(2, 16, 16)
    bsr = torch.sparse_bsr_tensor(*(x.to(device) for x in parts), (32, 32), check_invariants=False)
    x = torch.ones(32, 32, device=device)
    layer = packed_linear(x, bsr)
    for call in (
        lambda: pack(bsr),
        lambda: pack(bsr, 32),
        lambda: lineal.linear(x, bsr),
        lambda: bsr_dense_mm(bsr, x),
        lambda: lineal.convert(layer),
        lambda: sparsify(layer),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_indices_that_change_after_a_call_are_not_trusted(matrix, x):
    bsr = matrix.to_sparse_bsr(BLOCK)
    lineal.linear(x, bsr, recipe="none")
    bsr.col_indices()[0] = 99
    with pytest.raises(ValueError, match="column index 99"):
        lineal.linear(x, bsr, recipe="none")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1, "foreach": False}),
        (torch.optim.AdamW, {"foreach": False}),
        (torch.optim.AdamW, {"foreach": True}),
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.RMSprop, {"foreach": False}),
    ],
)
def test_optimizers_step_the_kept_blocks_and_keep_no_more(matrix, x, kind, options):
    layers = packed_linear(matrix), sparsify(linear_with(matrix, bias=False), BLOCK)
    for layer in layers:
        optimizer = kind(layer.parameters(), 1e-3, **options)
        for _ in range(2):
            layer(x).backward(x[:, : SHAPE[0]])
            nn.utils.clip_grad_value_(layer.parameters(), 5.0)
            optimizer.step()
        arrays = [a for state in optimizer.state.values() for a in state.values() if a.dim()]
        assert all(isinstance(a, PackedWeight) or a.dim() == 3 for a in arrays)
    assert not torch.equal(layers[0].weight.to_dense(), matrix)
    torch.testing.assert_close(layers[0].weight.values(), layers[1].weight_blocks)


def test_clipping_by_norm_sees_a_packed_gradient(matrix, x):
    layer = packed_linear(matrix)
    layer(x).sum().backward()
    before = layer.weight.grad.to_dense().float().norm()
    norm = nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
    assert norm.item() == pytest.approx(before.item(), 0.01)
    assert layer.weight.grad.values().float().norm().item() == pytest.approx(1, 0.02)


def test_other_operations_read_the_dense_matrix_and_absent_blocks_get_no_gradient(matrix, mask):
    weight = nn.Parameter(pack(matrix))
    for read in (lambda w: w + 1, lambda w: w.T[3], lambda w: w.exp(), lambda w: w * matrix):
        assert torch.equal(read(weight), read(matrix))
    (weight + 1).sum().backward()
    assert_same_bits(weight.grad.values(), torch.ones_like(blocks_of(matrix, mask, BLOCK)))


def test_a_dense_use_after_a_cast_still_gives_a_packed_gradient(matrix, x):
    layer = packed_linear(matrix)
    layer(x)
    layer.float().weight.exp().sum().backward()
    torch.testing.assert_close(layer.weight.grad.values(), layer.weight.values().exp())


def test_the_gradient_flows_back_through_pack(matrix, mask, x):
    dense, layer = matrix.clone().requires_grad_(), packed_linear(matrix)
    *_, dw = training_step(lambda x: F.linear(x, pack(dense)), x, [dense])
    assert_same_bits(dw, training_step(layer, x, layer.parameters())[-1].to_dense())


def test_a_write_reaches_the_kept_blocks_or_raises(matrix):
    weight = pack(matrix)
    weight.copy_(2 * matrix)
    with pytest.raises(ValueError, match="outside the kept blocks"):
        weight.copy_(matrix + 1)
    with pytest.raises(RuntimeError):
        weight[0] = 1
    with pytest.raises(RuntimeError, match="cannot be replaced"):
        weight.data = matrix
    assert_same_bits(weight.to_dense(), 2 * matrix)


def test_a_plain_linear_is_copied_saved_cast_and_moved(matrix, x, device):
    layer = packed_linear(matrix.cpu())
    layer(x.cpu())
    expected = training_step(layer.to(device), x, layer.parameters())
    layer.zero_grad()
    file, loaded = io.BytesIO(), packed_linear(matrix * 2)
    torch.save(layer.state_dict(), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in (loaded, copy.deepcopy(layer), layer.float().to(BF16)):
        y, dx, dw = training_step(other, x, other.parameters())
        assert_same_results([y, dx, dw.values()], [*expected[:2], expected[2].values()])


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_plain_linear_gives_the_eager_bits(matrix, x):
    layer = packed_linear(matrix)
    y, dx, dw = training_step(layer, x, layer.parameters())
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    got = training_step(compiled, x, layer.parameters())
    assert_same_results([*got[:2], got[2].values()], [y, dx, dw.values()])
