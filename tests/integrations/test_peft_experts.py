"""peft's adapters on experts, which stay apart from the weights until they are merged."""

import copy
import pickle
import statistics

import pytest
import ranks
import torch
from experts_support import error, experts_of, mixture, routed, stacks, tokens_for
from support import assert_same_bits, training_step
from torch import nn
from torch.distributed.fsdp import fully_shard

import lineal
from lineal.nn.stored import StoredWeight

peft = pytest.importorskip("peft")
adapt = pytest.importorskip("lineal.integrations.peft").adapt

STACKS = ("gate_up_proj", "down_proj")
both_layouts = pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
both_states = pytest.mark.parametrize(
    "state", [lambda m: m, lineal.freeze], ids=["master", "frozen"]
)


class Block(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, *call):
        return self.experts(*call)


def config(targets=STACKS, r=4, alpha=0.2):
    """The update is about 0.7 % of the weight."""
    return peft.LoraConfig(
        r=r,
        lora_alpha=alpha,
        target_modules=[],
        target_parameters=[*targets],
        init_lora_weights=False,
    )


def tuned(module, *settings):
    torch.manual_seed(0)
    return peft.get_peft_model(module, config(*settings))


def block(kind="qwen3_moe", device="cpu", **sizes):
    return Block(stacks(kind, device, dtype=torch.float32, **sizes))


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def effect(model, call):
    with torch.no_grad(), model.disable_adapter():
        without = model(*call)
    return model(*call).detach() - without


@both_layouts
@both_states
@pytest.mark.parametrize("peft_first", [False, True])
def test_a_small_update_and_its_gradients_are_pefts_own(kind, state, peft_first, device):
    plain, recipe = block(kind, device), lineal.Recipe(weight_only=True)
    call, model = routed(plain.experts), copy.deepcopy(plain)
    model = state(lineal.convert(tuned(model) if peft_first else model, recipe))
    model, plain = model if peft_first else tuned(model), tuned(plain).double()
    exact = call[0].double(), call[1], call[2].double()
    assert error(effect(model, call), effect(plain, exact)) < 0.08
    dy = torch.randn_like(call[0])
    ours = training_step(lambda x: model(x, *call[1:]), call[0], trained(model), dy)
    theirs = training_step(lambda x: plain(x, *exact[1:]), exact[0], trained(plain), dy.double())
    assert len(ours) == 6 and all(error(*pair) < 0.1 for pair in zip(ours, theirs, strict=True))


def test_several_adapters_add_up_and_no_call_reads_the_weights(device, monkeypatch):
    models = block(device=device), lineal.freeze(lineal.convert(block(device=device)))
    call, effects = routed(models[0].experts), []
    monkeypatch.setattr(StoredWeight, "_read", None)
    for model in map(tuned, models, [STACKS] * 2, [4] * 2, [8] * 2):
        model.add_adapter("second", config(r=2, alpha=2))
        model.base_model.set_adapter(["default", "second"])
        effects.append(effect(model, call))
    assert error(*effects) < 0.1
    for twin in (pickle.loads(pickle.dumps(model)), adapt(copy.deepcopy(model))):
        assert_same_bits(twin(*call), model(*call))


def test_an_adapted_layer_compiles_as_one_graph():
    model = lineal.freeze(lineal.convert(block()))
    call, model = routed(model.experts), tuned(model)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_same_bits(compiled(*call), model(*call))


def test_experts_that_were_converted_behind_their_adapter_name_the_cure():
    model = block()
    experts, model = model.experts, tuned(model)
    lineal.convert(experts)
    with pytest.raises(RuntimeError, match="contains the adapters"):
        model(*routed(experts))
    lineal.convert(model)(*routed(experts))


def updates_of(model):
    wrappers = [m for m in model.modules() if hasattr(m, "parameter_name")]
    return {m.parameter_name: m.get_delta_weight("default").detach() for m in wrappers}


def assert_kept(after, before, update):
    assert 0.95 < ((after - before) * update).sum() / update.square().sum() < 1.05
    assert error(after, before + update) < 0.03


@both_layouts
@pytest.mark.parametrize("format", ["fp8", "fp8-block", "mxfp8"])
@pytest.mark.parametrize("thaws", [False, True])
def test_a_merge_keeps_a_small_update(kind, format, thaws, device):
    model = lineal.freeze(lineal.convert(block(kind, device, width=128, inner=128), format))
    before = {name: getattr(model.experts, name).clone() for name in STACKS}
    model = tuned(lineal.unfreeze(model) if thaws else model)
    updates = updates_of(model)
    experts = lineal.freeze(model.merge_and_unload(safe_merge=thaws)).experts
    for name in STACKS:
        assert_kept(getattr(experts, name).clone(), before[name], updates[name])


def test_only_a_merge_into_trainable_experts_can_be_undone():
    model = lineal.convert(block())
    call, weight = routed(model.experts), model.experts.down_proj
    model, before = tuned(model, STACKS, 4, 8), weight.clone()
    with lineal.reuse_weights(model):
        expected = model(*call)
        model.merge_adapter()
        assert error(model(*call), expected) < 0.1
    model.unmerge_adapter()
    assert error(weight, before) < 1e-6
    lineal.freeze(model).merge_adapter()
    with pytest.raises(RuntimeError, match="cannot be undone"):
        model.unmerge_adapter()
    assert model.base_model.model.experts.merged


def test_a_safe_merge_of_a_broken_adapter_changes_nothing():
    model = tuned(lineal.freeze(lineal.convert(block())), ["down_proj"])
    wrapper = model.base_model.model.experts
    wrapper.lora_B["default"].weight.data[0, -1], before = torch.nan, wrapper.get_param().clone()
    with pytest.raises(ValueError, match="not finite"):
        model.merge_adapter(safe_merge=True)
    assert_same_bits(wrapper.get_param().clone(), before)


@both_states
def test_a_linear_layers_weight_may_be_a_target_too(state, device):
    plain = nn.Sequential(nn.Linear(128, 128, device=device))
    model = tuned(state(lineal.convert(copy.deepcopy(plain))), ["0.weight"])
    call = [torch.randn(8, 128, device=device)]
    assert error(effect(model, call), effect(tuned(plain, ["0.weight"]), call)) < 1e-3


def test_adapters_for_modules_of_old_reach_the_experts_and_load_into_any_base(tmp_path):
    names = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    model = lineal.fuse(lineal.freeze(lineal.convert(mixture())))
    model = adapt(peft.get_peft_model(model, peft.LoraConfig(target_modules=names)))
    tokens, optimizer, losses = tokens_for(model), torch.optim.Adam(trained(model), 0.01), []
    for _ in range(3):
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] and experts_of(model.get_base_model()).lora_B.default.weight.any()
    model.save_pretrained(tmp_path)
    frozen, plain = (
        peft.PeftModel.from_pretrained(base, tmp_path, torch_device="cpu")
        for base in (lineal.fuse(lineal.freeze(lineal.convert(mixture()))), mixture())
    )
    assert_same_bits(adapt(frozen)(tokens).logits, model(tokens).logits)
    # FP8 sends a few tokens to other experts, and which depends on the CPU.
    rows = zip(*(each(tokens).logits.flatten(0, 1) for each in (plain, model)), strict=True)
    assert statistics.median(error(*pair) for pair in rows) < 0.1


def sharded(me, kind):
    model = lineal.freeze(lineal.convert(block(kind)))
    call, model = routed(model.experts), tuned(model)
    whole, mesh = copy.deepcopy(model), torch.distributed.init_device_mesh("cpu", (me.size,))
    fully_shard(model, mesh=mesh, reshard_after_forward=True)
    for each in (model, whole):
        each(*call).square().sum().backward()
    for ours, theirs in zip(trained(model), trained(whole), strict=True):
        assert_same_bits(ours.grad.full_tensor(), theirs.grad)
    for each in (model, whole):
        each.merge_adapter()
    assert_same_bits(model(*call), whole(*call))


@ranks.at_sizes(2)
@both_layouts
def test_sharded_experts_train_and_merge_as_whole_ones(size, kind):
    ranks.run(sharded, size, kind)
