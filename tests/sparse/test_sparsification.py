"""`sparsify` on models, and how its layers are stored."""

import copy
import io
import pickle

import pytest
import torch
from sparse_support import (
    BLOCK,
    SHAPE,
    assert_unquantized_product,
    linear_with,
    random_mask,
    sparse_layer,
    sparse_matrix,
)
from support import BF16, assert_same_bits, assert_same_results, randn, training_step
from torch import nn

import lineal
from lineal import kernels
from lineal.kernels.gpu import Gpu
from lineal.sparse import pack, sparsify

FORMS = [("none", False), ("fp8", False), ("fp8", True), ("fp8-block", True), ("mxfp8", True)]
every_form = pytest.mark.parametrize(("format", "frozen"), FORMS)


@pytest.fixture
def matrix(device):
    return sparse_matrix(SHAPE, BLOCK, device)


@pytest.fixture
def x(device):
    return randn(256, SHAPE[1], device=device)


def prepared(layer, format, frozen):
    lineal.convert(sparsify(layer, BLOCK), format)
    return lineal.freeze(layer) if frozen else layer


def test_no_value_changes_and_layers_without_zero_blocks_stay_dense(matrix):
    layers = {"sparse": matrix, "dense": matrix + 100, "skipped": matrix}
    model = nn.ModuleDict({name: linear_with(values) for name, values in layers.items()})
    assert sparsify(model, skip="skipped") is model
    for name, values in layers.items():
        assert isinstance(model[name], nn.Linear) and torch.equal(model[name].weight, values)
    sparse, dense, skipped = lineal.explain(model)
    assert sparse.blocks == "12 of 24 blocks of 64x64" and sparse.blocks in repr(model)
    assert (dense.blocks, dense.note) == (None, "not packed: it has no zero block of 64x64")
    assert (skipped.blocks, skipped.note) == (None, "not packed: it matches skip=")


@pytest.mark.parametrize(("kept", "start"), [(0.95, "dense is faster here"), (0.25, "sparse")])
def test_explain_says_where_the_dense_kernel_runs(device, monkeypatch, kept, start):
    monkeypatch.setattr(kernels, "_gpu_or_none", lambda device: Gpu("hopper", 132))
    matrix = sparse_matrix(SHAPE, BLOCK, device, mask=random_mask(SHAPE, BLOCK, kept))
    (row,) = lineal.explain(sparse_layer(matrix, BLOCK))
    assert row.kernel.startswith(start) and row.blocks is not None


def test_ties_hooks_and_an_earlier_optimizer_are_kept(matrix, x):
    model, calls = nn.ModuleList([linear_with(matrix), linear_with(matrix)]), []
    model[1].weight = model[0].weight
    model[0].register_forward_hook(lambda *_: calls.append(1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    sparsify(model)
    assert type(model[0].weight_blocks) is nn.Parameter
    assert model[0].weight_blocks is model[1].weight_blocks
    model[0](x).sum().backward()
    optimizer.step()
    assert calls == [1]
    assert torch.equal(model[1].weight != matrix, matrix != 0)


def test_a_weight_tied_to_an_embedding_stays_dense(matrix):
    model = nn.Sequential(nn.Embedding(*SHAPE), linear_with(matrix))
    model[0].weight = model[1].weight
    assert lineal.explain(sparsify(model))[0].note == "not packed: its weight is tied to 0.weight"
    assert model[0].weight.shape == SHAPE


@pytest.mark.parametrize("fused", [False, True])
def test_an_optimizer_with_state_for_the_dense_weight_is_refused(matrix, x, fused):
    layer = linear_with(matrix)
    optimizer = torch.optim.AdamW(layer.parameters(), 0.0, fused=fused)
    layer(x).sum().backward()
    optimizer.step()
    sparsify(layer)
    with pytest.raises(RuntimeError, match="build a new optimizer"):
        optimizer.step()


def test_an_optimizer_that_holds_a_replaced_packed_weight_is_refused(matrix):
    layer = linear_with(matrix)
    layer.weight = nn.Parameter(pack(matrix))
    optimizer = torch.optim.SGD(layer.parameters())
    assert type(sparsify(layer).weight_blocks) is nn.Parameter
    with pytest.raises(RuntimeError, match="build a new optimizer"):
        optimizer.step()


def test_a_failure_changes_no_layer(matrix):
    model = nn.Sequential(linear_with(matrix), linear_with(matrix.double()))
    with pytest.raises(TypeError, match=r"weight of 1 is torch\.float64"):
        sparsify(model)
    assert type(model[0]) is nn.Linear


def test_transformers_conv1d_is_packed_by_its_outputs_and_inputs(device, x):
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    matrix, layer = sparse_matrix(SHAPE, (64, 128), device), conv1d(*SHAPE).to(device, BF16)
    layer.weight = nn.Parameter(matrix.T.contiguous())
    sparsify(layer, (64, 128))
    assert torch.equal(layer.weight, matrix.T)
    assert_unquantized_product(layer(x), x, matrix, layer.bias)


def test_modules_that_read_their_linears_weights_stay_right(device):
    dense = nn.TransformerEncoderLayer(64, 2, 128, 0.0, batch_first=True).to(device).eval()
    with torch.no_grad():
        dense.linear1.weight[:64] = dense.self_attn.out_proj.weight[:32] = 0
        model, x = sparsify(copy.deepcopy(dense), 32), torch.randn(2, 8, 64, device=device)
        assert model.linear1.weight_blocks.shape == (4, 32, 32)
        torch.testing.assert_close(model(x), dense(x), atol=1e-3, rtol=1e-3)


@every_form
def test_copies_pickles_and_casts_keep_the_bits(matrix, x, format, frozen):
    layer = prepared(linear_with(matrix), format, frozen)
    expected = training_step(layer, x, layer.parameters())
    copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    for other in (*copies, layer.cpu().type(torch.float32).to(x.device, BF16)):
        assert_same_results(training_step(other, x, other.parameters()), expected)


@every_form
@pytest.mark.parametrize("target", ["fresh", "other pattern", "meta"])
def test_a_safetensors_file_brings_its_pattern(matrix, x, tmp_path, format, frozen, target):
    files = pytest.importorskip("safetensors.torch")
    saved, device = prepared(linear_with(matrix), format, frozen), matrix.device
    files.save_file(saved.state_dict(), tmp_path / "layer.safetensors")
    tensors = files.load_file(tmp_path / "layer.safetensors", device=str(device))
    other = sparse_matrix(SHAPE, BLOCK, device, mask=random_mask(SHAPE, BLOCK, 0.2))
    layer = linear_with(
        {"fresh": matrix + 100, "other pattern": other}.get(target, matrix.to("meta"))
    )
    prepared(layer, format, frozen).load_state_dict(tensors, assign=target == "meta")
    assert_same_results(*(training_step(each, x, each.parameters()) for each in (layer, saved)))


def test_a_layer_that_was_only_sparsified_takes_a_sparse_checkpoint(matrix, x):
    saved, layer = sparsify(linear_with(matrix)), sparsify(linear_with(matrix + 100))
    layer.load_state_dict(saved.state_dict())
    assert_same_bits(layer(x), saved(x))


def test_the_pattern_outlives_the_meta_device(matrix, x):
    saved = sparse_layer(matrix, BLOCK)
    layer = copy.deepcopy(saved).to("meta").to_empty(device=x.device)
    layer.reset_parameters()
    assert torch.equal(layer.weight_mask, saved.weight_mask)
    assert_unquantized_product(layer(x), x, layer.weight.to_dense(), layer.bias)


def test_a_dense_checkpoint_loads_only_if_it_fits_the_pattern(matrix):
    layer = sparse_layer(matrix, BLOCK)
    layer.load_state_dict(linear_with(2 * matrix).state_dict())
    with pytest.raises(RuntimeError, match="weight is not zero in the blocks"):
        layer.load_state_dict(linear_with(matrix + 1).state_dict())
    assert torch.equal(layer.weight, 2 * matrix)


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("weight_header", lambda header: header + header.new_tensor([1, 0, 0])),
        ("weight_header", lambda header: header + header.new_tensor([0, 1, 0])),
        ("weight_header", lambda header: None),
        ("weight_mask", lambda mask: mask.T),
        ("weight_mask", torch.ones_like),
        ("weight_mask", lambda mask: mask.float()),
        ("weight_blocks", lambda blocks: blocks[1:]),
        ("weight_blocks", lambda blocks: blocks[:, :8]),
        ("weight_blocks", lambda blocks: blocks.float()),
        ("weight_scale", lambda scale: scale[1:]),
        ("weight_scale", lambda scale: None),
    ],
)
def test_a_damaged_checkpoint_is_named_and_changes_nothing(matrix, x, key, damage):
    layer = prepared(linear_with(matrix), "fp8", frozen=True)
    expected, state = layer(x), layer.state_dict()
    state["weight_blocks"], state["weight_scale"] = state["weight_blocks"].operand[:2]
    state[key] = damage(state[key])
    with pytest.raises(RuntimeError, match=key):
        layer.load_state_dict({k: v for k, v in state.items() if v is not None}, strict=False)
    assert_same_bits(layer(x), expected)


@pytest.mark.parametrize("place", ["here", "meta", "mapped to meta"])
def test_a_pickle_holds_the_mask_and_not_the_kernels_index(matrix, x, place):
    layer, file = sparse_layer(matrix, BLOCK), io.BytesIO()
    torch.save(copy.deepcopy(layer).to("meta") if place == "meta" else layer, file)
    assert bytes(layer._pattern.index.view(torch.uint8).tolist()) not in file.getvalue()
    file.seek(0)
    loaded = torch.load(file, "meta" if place == "mapped to meta" else None, weights_only=False)
    assert loaded.weight_mask.tolist() == layer.weight_mask.tolist()
    if place != "here":
        loaded.to_empty(device=x.device).load_state_dict(layer.state_dict())
    assert_same_bits(loaded(x), layer(x))
