"""Converted and frozen layers in a `state_dict`."""

import copy
import io

import pytest
import torch
from support import (
    BF16,
    E4M3,
    assert_all,
    assert_same_bits,
    every_format,
    mlp,
    ones,
    ones_layer,
    rounded,
    varied,
    varied_layer,
)
from torch import nn

import lineal


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def frozen_mlp(format="fp8", device="cpu"):
    return lineal.freeze(lineal.convert(mlp(device), format))


def as_codes(model):
    """The state as a quantized folder holds it."""
    state = model.state_dict()
    for key in [key for key in state if key.endswith("weight")]:
        state[key], state[key + "_scale"] = state[key].operand[:2]
    return state


@every_format
@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_that_was_left_alone_takes_the_values_of_codes(format, assign):
    source, model = frozen_mlp(format), lineal.convert(mlp("cpu"), format, skip="0")
    model = copy.deepcopy(lineal.freeze(lineal.convert(model, format, skip="0")))
    model.load_state_dict(as_codes(source), assign=assign)
    assert type(model[0].weight) is nn.Parameter
    assert_same_bits(model[0].weight.detach(), source[0].weight.clone())


@every_format
def test_state_passes_strictly_from_converted_to_plain_and_back(format, device):
    first, plain = lineal.convert(mlp(device), format), mlp(device)
    second, x = lineal.convert(mlp(device), format), varied(256, 128, device=device)
    plain.load_state_dict(first.state_dict())
    second.load_state_dict(plain.state_dict())
    assert_same_bits(second(x), first(x))


@every_format
@pytest.mark.parametrize("target", ["in place", "assign", "meta and assign", "meta and to_empty"])
def test_a_frozen_layer_round_trips(format, target, device):
    source = lineal.freeze(varied_layer(format, device, features=(250, 250)))
    start = "meta" if "meta" in target else device
    layer = lineal.freeze(lineal.Linear(250, 250, device=start, dtype=BF16, recipe=format))
    if "to_empty" in target:
        layer.to_empty(device=device)
    state = through_a_file(source.state_dict())
    layer.load_state_dict(state, assign="assign" in target)
    assert list(state) == ["weight", "bias"]
    assert (state["weight"].dtype, state["weight"].shape) == (BF16, (250, 250))
    x = varied(273, 250, device=device)
    assert_same_bits(layer.to(device)(x), source(x))


@every_format
@pytest.mark.parametrize("whole_model", [False, True])
def test_a_frozen_state_round_trips_through_safetensors(format, whole_model, tmp_path):
    safetensors, path = pytest.importorskip("safetensors.torch"), tmp_path / "model.safetensors"
    source, model, x = frozen_mlp(format), frozen_mlp(format), varied(16, 128, device="cpu")
    if whole_model:
        safetensors.save_model(source, path)
        safetensors.load_model(model, path)
    else:
        safetensors.save_file(source.state_dict(), path)
        model.load_state_dict(safetensors.load_file(path))
    assert_same_bits(model(x), source(x))


@every_format
def test_a_frozen_layer_quantizes_a_plain_weight_as_it_loads(format, device):
    layer = lineal.freeze(ones_layer(format, device))
    layer.load_state_dict({"weight": torch.full((128, 128), 2, dtype=BF16)})
    assert_all(layer(ones(16, 128, device=device)), 256)


@every_format
def test_a_converted_layer_dequantizes_a_frozen_weight_as_it_loads(format, device):
    source, layer = varied_layer(format, device), varied_layer(format, device)
    values = rounded(source.weight, format, "weight").float().to(BF16)
    layer.load_state_dict(lineal.freeze(source).state_dict())
    assert_same_bits(layer.weight, values)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("skip", [["2"], ["0", "2"]], ids=["partly converted", "plain"])
def test_a_plain_layer_takes_the_values_of_a_frozen_state(skip, assign):
    source, model, x = mlp("cpu"), mlp("cpu"), varied(16, 256, device="cpu")
    values = rounded(source[2].weight, "fp8", "weight").float().to(BF16)
    if skip == ["2"]:
        lineal.convert(model, skip=skip)
    state = through_a_file(lineal.freeze(lineal.convert(source)).state_dict())
    model.load_state_dict(state, assign=assign)
    assert_same_bits(model[2](x), nn.functional.linear(x, values, source[2].bias))
    model[2](x).sum().backward()
    if assign:
        with pytest.raises(RuntimeError, match="unfreeze"):
            torch.optim.SGD(model.parameters(), lr=0.01).step()
        lineal.unfreeze(lineal.convert(model))(varied(16, 128, device="cpu")).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    assert not torch.equal(model[2].weight, values)


@every_format
def test_codes_with_their_scale_load_as_they_are(format):
    source, model, x = frozen_mlp(format), frozen_mlp(format), varied(16, 128, device="cpu")
    model.load_state_dict(as_codes(source))
    assert_same_bits(model(x), source(x))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("2.weight_scale", None, r"2\.weight_scale is missing"),
        ("2.weight_scale", torch.ones(128), r"2\.weight_scale.*\(128,\).*\(128, 1\)"),
        ("2.weight_scale", torch.ones(128, 1, dtype=BF16), r"2\.weight_scale.*bfloat16"),
        ("2.weight_scale", torch.ones(1, 2), r"2\.weight_scale.*'fp8-block'"),
        ("2.weight", None, r"2\.weight is missing"),
        ("2.weight", torch.ones(128, 256), r"2\.weight is torch.float32"),
        ("2.weight", torch.ones(256, 128).to(E4M3), r"2\.weight.*\(256, 128\)"),
        ("2.weight", torch.ones(128, 256).to(torch.float8_e5m2), r"2\.weight.*e5m2"),
    ],
)
def test_a_damaged_fp8_weight_is_named_even_if_loading_is_not_strict(frozen, key, value, message):
    state = {**as_codes(frozen_mlp()), key: value}
    model = frozen_mlp() if frozen else lineal.convert(mlp("cpu"))
    before = model[2].weight.clone()
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict({k: v for k, v in state.items() if v is not None}, strict=False)
    assert_same_bits(model[2].weight.clone(), before)


def test_a_frozen_layer_names_a_plain_weight_of_the_wrong_shape():
    with pytest.raises(RuntimeError, match=r"0\.weight.*\[1, 128\].*\[256, 128\]"):
        frozen_mlp().load_state_dict({"0.weight": torch.ones(1, 128)}, strict=False)


def test_a_frozen_layer_reports_missing_and_unexpected_keys():
    state = {"bias": torch.ones(256), "extra": torch.ones(1)}
    result = lineal.freeze(varied_layer("fp8", "cpu")).load_state_dict(state, strict=False)
    assert result == (["weight"], ["extra"])


def test_loading_into_a_frozen_layer_on_meta_says_how():
    with pytest.raises(RuntimeError, match="assign=True"):
        frozen_mlp(device="meta").load_state_dict(frozen_mlp().state_dict())


def test_a_state_from_a_later_version_is_refused():
    state = as_codes(frozen_mlp())
    state._metadata["0"]["lineal_version"] = 1000
    with pytest.raises(RuntimeError, match=r"0\.weight.*upgrade lineal"):
        frozen_mlp().load_state_dict(state)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_hook_that_renames_keys_runs_before_the_weight_is_read(frozen):
    calls = []

    def rename(module, state, prefix, *_):
        calls.append(prefix)
        for key in [key for key in state if "kernel" in key]:
            state[key.replace("kernel", "weight")] = state.pop(key)

    state = as_codes(lineal.freeze(ones_layer("fp8", "cpu")))
    layer = lineal.convert(nn.Linear(128, 128, bias=False, dtype=BF16))
    layer.register_load_state_dict_pre_hook(rename)
    if frozen:
        lineal.freeze(layer)
    layer.load_state_dict({k.replace("weight", "kernel"): v for k, v in state.items()})
    assert calls == [""]
    assert_all(layer(ones(16, 128, device="cpu")), 128)
