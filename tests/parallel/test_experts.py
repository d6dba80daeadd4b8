"""Experts on several ranks: under transformers' expert parallelism, and beside `parallelize`."""

import copy
import dataclasses
import os
from unittest import mock

import pytest
import ranks
import torch
from experts_support import error, experts_of, mixture, tokens_for
from parallel.blocks import line

import lineal
from lineal.nn.stored import StoredWeight

ATTENTION = {"*.[qkv]_proj": "column", "*.o_proj": "row"}


def even(kind="qwen3_moe"):
    """With a number of experts that two ranks can share."""
    count = "num_experts" if kind == "qwen3_moe" else "num_local_experts"
    return mixture(kind, dtype=torch.float32, **{count: 4})


def spread(me, folder):
    import transformers
    from transformers.distributed import DistributedConfig

    options = {"ep_size": me.size, "tp_plan": {}}
    if "ep_size" not in {field.name for field in dataclasses.fields(DistributedConfig)}:
        options = {"enable_expert_parallel": True}
    with (
        mock.patch.object(torch._C, "_get_accelerator", lambda: torch.device("cpu")),
        mock.patch.dict(os.environ, RANK=str(me.rank), LOCAL_RANK="0", WORLD_SIZE=str(me.size)),
    ):
        config = DistributedConfig(tp_size=me.size, **options)
        return transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "placements") else tensor


def assert_steps_alike(model, single, tolerance):
    """Ranks sum in another order, and may weigh an expert's result after it is quantized."""
    tokens = tokens_for(single)
    outputs = [each(tokens, labels=tokens) for each in (model, single)]
    assert error(*(output.logits for output in outputs)) < tolerance
    for output in outputs:
        output.loss.backward()
    for (name, ours), theirs in zip(model.named_parameters(), single.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        # In one process the router's gradient passes through the weights' columnwise copies.
        limit = 3 * tolerance if "experts" in name else 0.1
        assert ours.grad is None or error(whole(ours.grad), theirs.grad) < limit, name
    with torch.no_grad():
        assert error(model(tokens).logits, outputs[1].logits) < tolerance
    for each in (model, single):
        each.zero_grad()


def assert_quantizes_once(model):
    with lineal.reuse_weights(model):
        model(tokens_for(model))
        copies = [cache.rowwise for cache in experts_of(model)._caches().values()]
        model(tokens_for(model))
        for cache, before in zip(experts_of(model)._caches().values(), copies, strict=True):
            assert cache.rowwise is before is not None


def expert_parallel(me, kind, folder):
    model, single = spread(me, folder / "plain"), even(kind)
    for each in (model, single):
        lineal.convert(each, lineal.Recipe(weight_only=True), only="*.experts")
    assert_steps_alike(model, single, 1e-4)
    assert_quantizes_once(model)
    for each in (model, single):
        lineal.freeze(each)
    with mock.patch.object(StoredWeight, "_read", None):
        assert_steps_alike(model, single, 1e-4)
    assert len(experts_of(model).down_proj.to_local()) == 4 // me.size
    for each in (model, single):
        lineal.convert(each, "fp8", only="*.experts")
    assert_steps_alike(model, single, 0.03)
    assert sum(row.frozen for row in lineal.explain(model)) == 2

    lineal.save(model, folder / "saved")
    saved = experts_of(lineal.load(folder / "saved", "cpu")).down_proj
    assert torch.equal(saved, experts_of(single).down_proj)
    model.load_state_dict(single.state_dict())
    for each in (model, single):
        lineal.unfreeze(each)
        torch.optim.SGD(experts_of(each).parameters(), 0.1).step()
    assert torch.equal(whole(experts_of(model).down_proj), experts_of(single).down_proj)


@ranks.at_sizes(2)
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_experts_spread_by_transformers_compute_as_in_one_process(size, kind, tmp_path):
    even(kind).save_pretrained(tmp_path / "plain")
    ranks.run(expert_parallel, size, kind, tmp_path)


def adapted(me, folder):
    import peft

    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(lineal.convert(spread(me, folder)), config)
    with pytest.raises(ValueError, match="spread over ranks; leave them out"):
        model(tokens_for(model))


@ranks.at_sizes(2)
def test_adapters_on_spread_experts_are_an_error(size, tmp_path):
    pytest.importorskip("peft")
    even().save_pretrained(tmp_path)
    ranks.run(adapted, size, tmp_path)


def tensor_parallel(me, sequence_parallel):
    single = even()
    lineal.convert(single, lineal.Recipe(weight_only=True), only="*.experts")
    for is_frozen in (False, True):
        model = copy.deepcopy(lineal.freeze(single) if is_frozen else single)
        lineal.parallelize(model, line(me), ATTENTION, sequence_parallel=sequence_parallel)
        assert_steps_alike(model, single, 1e-4)
        if not is_frozen:
            assert_quantizes_once(model)
    assert isinstance(experts_of(model).down_proj.to_local(), StoredWeight)


@ranks.at_sizes(2)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_parallelize_leaves_every_rank_all_the_experts(size, sequence_parallel):
    pytest.importorskip("transformers")
    ranks.run(tensor_parallel, size, sequence_parallel)
