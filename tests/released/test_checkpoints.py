"""The state_dicts, folders and reports that the first release wrote."""

import json
import re
from collections import Counter

import pytest
import torch
import torch.distributed.checkpoint as dcp
from released_support import (
    PLAN,
    STATES,
    V1,
    assert_as_released,
    command,
    finish_pruning,
    holed,
    mlp,
    observed,
    one_rank_mesh,
    pickled_again,
    prepared,
    pruning_run,
)
from safetensors.torch import load_file
from tiny_model import save_tiny_model
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.tensor import Replicate, distribute_tensor

import lineal

FROZEN = [name for name, (*_, frozen) in STATES.items() if frozen]
FOLDERS = sorted(path.name for path in (V1 / "folders").iterdir())


@pytest.fixture(params=["pt", "safetensors"])
def state_of(request):
    read = load_file if request.param == "safetensors" else torch.load
    return lambda name: read(V1 / f"states/{name}.{request.param}")


@pytest.mark.parametrize("name", STATES)
def test_a_state_dict_loads_into_a_fresh_model(name, state_of):
    build, *settings = STATES[name]
    model = prepared(build(2), *settings)
    model.load_state_dict(state_of(name))
    assert_as_released(observed(model), name)


@pytest.mark.parametrize("name", FROZEN)
def test_a_frozen_state_dict_loads_into_a_model_that_is_only_converted(name, state_of):
    build, recipe, sparse, _ = STATES[name]
    model = prepared(build(2), recipe, sparse)
    model.load_state_dict(state_of(name))
    assert_as_released(observed(model), f"{name}-unfrozen")


@pytest.mark.parametrize(("name", "sparse"), [("converted", False), ("sparse-fp8", True)])
def test_a_trainable_state_dict_loads_into_a_frozen_model(name, sparse, state_of):
    model = prepared(mlp(2), "fp8", sparse, frozen=True)
    model.load_state_dict(state_of(name))
    assert_as_released(observed(model), "frozen-sparse-fp8" if sparse else "frozen-fp8")


def test_a_calibrated_state_dict_brings_its_input_scales(state_of):
    block = lineal.load(V1 / "folders/static", "cpu").model.layers[0].mlp
    block.load_state_dict(state_of("calibrated"))
    assert_as_released(observed(block), "calibrated")


def test_the_full_tensors_of_a_parallel_sparse_model_load_on_one_device(state_of):
    model = prepared(holed(mlp(2)), "fp8", sparse=True)
    model.load_state_dict(state_of("parallel-sparse"))
    assert_as_released(observed(model), "sparse-fp8")


def test_the_full_tensors_of_a_parallel_sparse_model_load_into_a_parallel_one(state_of):
    with one_rank_mesh() as mesh:
        model = lineal.parallelize(prepared(holed(mlp(2)), "fp8", sparse=True), mesh, PLAN)
        placements = {name: p.placements for name, p in model.named_parameters()}
        model.load_state_dict(
            {
                key: distribute_tensor(tensor, mesh, placements.get(key, [Replicate()]))
                for key, tensor in state_of("parallel-sparse").items()
            }
        )
        assert_as_released(observed(model), "parallel-sparse")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_a_frozen_model_loads(tmp_path):
    dcp_to_torch_save(V1 / "distributed-frozen-fp8", tmp_path / "state.pt")
    model = prepared(mlp(2), "fp8", frozen=True)
    with pytest.raises(dcp.CheckpointException, match="dcp_to_torch_save"):
        dcp.load(model.state_dict(), checkpoint_id=V1 / "distributed-frozen-fp8", no_dist=True)
    model.load_state_dict(torch.load(tmp_path / "state.pt"))
    assert_as_released(observed(model), "frozen-fp8")


@pytest.mark.parametrize("name", ["midway", "finished"])
def test_a_resumed_pruning_run_ends_as_the_uninterrupted_one(name):
    state = torch.load(V1 / f"objects/pruner-{name}.pt")
    model, optimizer, pruner = pruning_run(2)
    pruner.load_state_dict(state["pruner"])
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    assert pruner.sparsity == state["sparsity"]
    finish_pruning(model, optimizer, pruner, state["steps_left"])
    assert_as_released(observed(model), "pruned")


@pytest.mark.filterwarnings("ignore:only lineal.load opens", "ignore:.*cannot use this folder")
@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_loads_and_can_be_stored_again(name, tmp_path):
    model = lineal.load(V1 / "folders" / name, "cpu")
    lineal.save(model, tmp_path / "again")
    for each in (model, pickled_again(lineal.load(tmp_path / "again", "cpu"))):
        assert_as_released(observed(each), f"folder-{name}")


def test_a_stored_benchmark_prints_every_figure_that_it_did():
    def figures(markdown):
        return Counter(re.findall(r"(?<=\| )\d[\d.]*", markdown))

    wanted = figures((V1 / "reports/bench.md").read_text(encoding="utf-8"))
    assert wanted
    assert wanted <= figures(command("bench", "--markdown", V1 / "reports/bench.json"))


def test_try_writes_every_field_that_its_format_version_had(tmp_path):
    """lineal never reads this JSON back, but users' scripts do."""

    def fields(value, path=""):
        if isinstance(value, dict):
            return {path}.union(*(fields(item, f"{path}.{key}") for key, item in value.items()))
        items = value if isinstance(value, list) else []
        return {path}.union(*(fields(item, path) for item in items))

    folder = save_tiny_model(tmp_path / "tiny", num_hidden_layers=1)
    new = json.loads(command("try", folder, "--device=cpu", "--tokens=32", "--json"))
    old = json.loads((V1 / "reports/try.json").read_text())
    assert new["version"] > old["version"] or fields(old) <= fields(new)
