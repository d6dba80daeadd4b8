"""The `.weight` of a frozen layer."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import (
    BF16,
    assert_same_bits,
    assert_same_results,
    every_format,
    rounded,
    training_step,
    varied,
    varied_layer,
)
from torch import nn

import lineal
from lineal import ops

both_modes = pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])


def frozen_and_values(format, device):
    layer = varied_layer(format, device)
    values = rounded(layer.weight, format, "weight").float().to(BF16)
    return lineal.freeze(layer), values


@every_format
@both_modes
def test_the_weight_keeps_its_shape_dtype_and_device_and_has_right_values(format, mode, device):
    layer, values = frozen_and_values(format, device)
    with mode():
        weight = layer.weight
        assert (weight.shape, weight.dtype, weight.device) == ((256, 128), BF16, device)
        assert_same_bits(weight.clone(), values)


READS = {
    "linear": lambda w: F.linear(torch.ones_like(w), w),
    "matmul": lambda w: w.T @ w,
    "embedding": lambda w: F.embedding(torch.arange(3, device=w.device), w),
    "cast": lambda w: w.float(),
    "same dtype": lambda w: w.to(w.dtype) + 1,
    "cpu": lambda w: w.cpu(),
    "data": lambda w: w.data * 2,
    "detach": lambda w: w.detach().sum(),
    "slices": lambda w: w[3:][2:, ::2].contiguous(),
    "index": lambda w: w[[5, 1]],
    "chunks": lambda w: torch.cat(w.chunk(2)[::-1]),
    "reshape": lambda w: w.T.reshape(-1, 64),
    "view": lambda w: w.view(2, -1).unbind()[1],
    "bits": lambda w: w.view(torch.int16),
    "source of a copy": lambda w: torch.empty_like(w).copy_(w),
    "item": lambda w: torch.tensor(w[1, 2].item()),
    "tolist": lambda w: torch.tensor(w[0].tolist()),
    "numpy": lambda w: torch.from_numpy(w.float().cpu().numpy()),
    "repr": lambda w: torch.tensor(list(repr(w.data).encode())),
    "format": lambda w: torch.tensor(list(f"{w[0, 0]:.3f}".encode())),
    "deepcopy": copy.deepcopy,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "new Parameter": lambda w: nn.Parameter(w.clone()),
    "quantize": lambda w: lineal.quantize(w).dequantize(),
}


@both_modes
@pytest.mark.parametrize("read", READS)
def test_code_that_reads_the_weight_gets_its_values(read, mode, device):
    layer, values = frozen_and_values("fp8", device)
    with mode():
        assert_same_bits(READS[read](layer.weight).clone(), READS[read](values))


def test_gradients_flow_past_code_that_reads_the_weight(device):
    (layer, values), x = frozen_and_values("fp8", device), varied(16, 128, device=device)
    results = training_step(lambda x: F.linear(x, layer.weight), x, [])
    assert_same_results(results, training_step(lambda x: F.linear(x, values), x, []))


@both_modes
def test_reading_its_shape_or_dtype_dequantizes_nothing(mode, monkeypatch):
    layer, _ = frozen_and_values("fp8", "cpu")
    monkeypatch.delattr(ops, "dequantize")
    with mode():
        weight = layer.weight.T
        assert (weight.shape, weight.dtype, weight.is_cpu) == ((128, 256), BF16, True)


REFUSED = {
    "in place": (lambda w: w.add_(2**-12), "unfreeze"),
    "new data": (lambda w: setattr(w, "data", w + 2**-12), "unfreeze"),
    "out": (lambda w: torch.add(w, 2**-12, out=w), "unfreeze"),
    "foreach": (lambda w: torch._foreach_add_([w], 2**-12), "unfreeze"),
    "item": (lambda w: w.__setitem__(0, 1), "read-only"),
    "view": (lambda w: w.T[3].zero_(), "read-only"),
    "reshape": (lambda w: w.reshape(-1).zero_(), "read-only"),
    "columns": (lambda w: w[:, :64].add_(2**-12), "unfreeze"),
}


@both_modes
@pytest.mark.parametrize("write", REFUSED)
def test_a_write_raises_rather_than_being_lost(write, mode):
    layer, values = frozen_and_values("fp8", "cpu")
    with mode(), pytest.raises(RuntimeError, match=REFUSED[write][1]):
        REFUSED[write][0](layer.weight)
    assert_same_bits(layer.weight.clone(), values)


WRITES = {
    "doubling": lambda w: w.mul_(2),
    "negating": lambda w: w.neg_(),
    "data": lambda w: w.data.zero_(),
    "rows": lambda w: w.chunk(2)[1].zero_(),
    "foreach": lambda w: torch._foreach_zero_([w]),
    "init": lambda w: nn.init.constant_(w, 0.875),
}


@both_modes
@pytest.mark.parametrize("write", WRITES)
def test_a_write_that_loses_nothing_is_made(write, mode):
    layer, values = frozen_and_values("fp8", "cpu")
    with mode():
        WRITES[write](layer.weight)
        WRITES[write](values)
    assert torch.equal(layer.weight, values)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_views_of_a_conv1d_weight_have_its_values(mode, device):
    layer = pytest.importorskip("transformers.pytorch_utils").Conv1D(256, 128).to(device, BF16)
    values = rounded(layer.weight.T, "fp8", "weight").float().to(BF16).T
    weight = lineal.freeze(lineal.convert(layer)).weight
    with mode():
        for view in (lambda w: w.T, lambda w: w[8:40], lambda w: w[:, 32:], lambda w: w.T[3]):
            assert_same_bits(view(weight).clone(), view(values))
        assert_same_bits(torch.cat(weight.split(32, 1), 1), values)


@every_format
def test_a_range_that_begins_inside_a_block_of_scales_is_read_and_written(format, device):
    layer, values = frozen_and_values(format, device)
    part = layer.weight[100:200, 20:70]
    assert_same_bits(part.clone(), values[100:200, 20:70])
    part.zero_()
    values[100:200, 20:70] = 0
    assert not layer.weight[100:200, 20:70].any()
    assert (layer.weight - values).abs().max() <= values.abs().max() / 16


def test_turning_its_gradient_off_is_allowed():
    weight = frozen_and_values("fp8", "cpu")[0].weight
    weight.requires_grad = False
    assert not weight.requires_grad_(False).requires_grad_(requires_grad=False).requires_grad


def test_no_kernel_is_handed_a_view_without_memory():
    with pytest.raises(RuntimeError, match="clone"):
        frozen_and_values("fp8", "cpu")[0].weight.T.data_ptr()


def test_other_libraries_get_a_copy_that_they_cannot_take_for_the_weight():
    weight = lineal.freeze(lineal.Linear(32, 32)).weight.detach()
    with pytest.raises(BufferError, match="clone"):
        torch.from_dlpack(weight)
    assert torch.equal(torch.from_dlpack(weight, copy=True), weight)
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[:] = 0
    with pytest.raises(RuntimeError, match="the weight's copy_"):
        weight.untyped_storage().copy_(weight.clone().untyped_storage())
