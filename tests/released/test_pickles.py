"""Whole models and other objects that the first release pickled."""

import pytest
import torch
from released_support import (
    PARALLEL,
    V1,
    Doubled,
    Tagged,
    assert_as_released,
    described,
    digest,
    expected,
    numbers,
    observed,
    observed_packed,
    observed_quantized,
    one_rank_mesh,
    pickled_again,
    reassembled,
    step,
    unpickled,
)

import lineal
from lineal.integrations.transformers import LinealConfig


def names(pattern):
    found = sorted(path.stem for path in V1.glob(pattern))
    assert found, f"no sample matches {pattern}"
    return found


@pytest.mark.parametrize("name", names("pickles/*.pt"))
def test_a_pickled_model_computes_as_it_did_and_pickles_again(name):
    model = unpickled(f"pickles/{name}.pt")
    assert_as_released(observed(model), name)
    again = pickled_again(model)
    again.load_state_dict(model.state_dict())
    assert_as_released(observed(again), name)


@pytest.mark.skipif(not (V1 / PARALLEL).exists(), reason="a mesh opens only in its own torch")
@pytest.mark.parametrize("name", ["parallel", "parallel-sparse", "parallel-block"])
def test_a_pickled_parallel_model_runs_on_a_new_mesh(name):
    with one_rank_mesh():
        model = unpickled(f"{PARALLEL}/{name}.pt")
        assert_as_released(observed(model), name)
        assert_as_released(observed(pickled_again(model)), name)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", names("meta/*.pt"))
def test_a_model_pickled_on_the_meta_device_takes_its_weights(name, assign):
    model = pickled_again(unpickled(f"meta/{name}.pt"))
    if not assign:
        model.to_empty(device="cpu")
    model.load_state_dict(torch.load(V1 / f"states/{name}.pt"), assign=assign)
    assert_as_released(observed(model), name)


@pytest.mark.parametrize("name", names("pickles/*subclasses.pt"))
def test_a_users_subclass_keeps_its_type_and_attributes(name):
    first, second = unpickled(f"pickles/{name}.pt")
    assert isinstance(first, Tagged) and first.tag == "mine"
    assert isinstance(second, Doubled)


@pytest.mark.parametrize(
    ("name", "state"), [("awaits-sparse", "sparse"), ("frozen-awaits-sparse", "frozen-sparse-fp8")]
)
def test_a_layer_that_sparsify_left_dense_still_takes_a_sparse_checkpoint(name, state):
    model = unpickled(f"pickles/{name}.pt")
    model.load_state_dict(torch.load(V1 / f"states/{state}.pt"))
    assert_as_released(observed(model), state)


def test_tied_frozen_weights_stay_tied():
    model = unpickled("pickles/frozen-tied.pt")
    model[0].load_state_dict({"weight": numbers(40, 40)}, strict=False)
    assert digest(model[2].weight) == digest(model[0].weight) != expected("frozen-tied")["0 weight"]


@pytest.mark.parametrize("name", ["fused", "frozen-fused"])
def test_a_fused_model_is_as_fused_as_fuse_makes_it(name):
    model = unpickled(f"pickles/{name}.pt")
    fusions = [row.fusion for row in lineal.explain(model)]
    assert fusions == [row.fusion for row in lineal.explain(lineal.fuse(model))]


def test_an_encoder_layer_does_not_bypass_its_converted_layers():
    model, x = unpickled("pickles/encoder-layer.pt"), numbers(2, 10, 16, dtype=torch.float32)
    with torch.no_grad():
        served = model(x)
    assert (served - model(x)).abs().median() < 1e-5


@pytest.mark.parametrize("name", names("transformers/*.pt"))
@pytest.mark.filterwarnings("ignore:.*cannot use this folder")
def test_a_frozen_transformers_model_computes_and_saves_a_quantized_folder(name, tmp_path):
    model, tokens = pickled_again(reassembled(name)), torch.arange(16)[None]
    assert_as_released(observed(model), name)
    model.save_pretrained(tmp_path)
    # A tied head is converted but not frozen, so the folder leaves it unquantized.
    assert torch.equal(lineal.load(tmp_path, "cpu").model(tokens)[0], model.model(tokens)[0])


def test_adapters_still_merge_into_their_frozen_layers():
    assert_as_released(observed(unpickled("pickles/lora.pt").merge_and_unload()), "lora-merged")


def test_a_pickled_optimizer_goes_on_training_its_sparse_model():
    model, optimizer = unpickled("objects/sparse-with-optimizer.pt")
    step(model, optimizer)
    assert_as_released(observed(model), "sparse-with-optimizer")


@pytest.mark.parametrize("name", names("tensors/quantized-*.pt"))
def test_a_quantized_tensor_keeps_its_copies_and_multiplies(name):
    tensor = unpickled(f"tensors/{name}.pt")
    for each in (tensor, pickled_again(tensor)):
        assert isinstance(each, lineal.QuantizedTensor)
        assert_as_released(observed_quantized(each), name)


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("name", names("tensors/packed*.pt"))
def test_a_packed_weight_keeps_its_blocks_and_multiplies(name, weights_only):
    weight = torch.load(V1 / f"tensors/{name}.pt", weights_only=weights_only)
    for each in (weight, pickled_again(weight)):
        assert isinstance(each, lineal.sparse.PackedWeight)
        assert_as_released(observed_packed(each), name)


def test_a_frozen_layers_weight_opens_as_its_values():
    weight = torch.load(V1 / "tensors/frozen-weight.pt", weights_only=True)
    assert digest(weight) == expected("frozen-fp8")["0 weight"]


def test_recipes_keep_their_fields():
    changed = lineal.Recipe(
        "mxfp8", accumulate="fast", weight_only=True, quantize_weight_grad=False
    )
    assert pickled_again(unpickled("objects/recipes.pt")) == [lineal.Recipe("fp8"), changed]


def test_a_lineal_config_keeps_its_settings():
    config = pickled_again(unpickled("objects/lineal-config.pt"))
    assert isinstance(config, LinealConfig)
    assert config.to_dict() == LinealConfig("mxfp8", skip="*.down_proj").to_dict()


def test_an_explanation_keeps_its_rows_and_prints():
    rows = pickled_again(unpickled("objects/explanation.pt"))
    wanted = {k: v for k, v in expected("fused").items() if k.startswith(("explain ", "norm "))}
    assert described(rows) == wanted
    assert "mlp.down" in str(rows)
