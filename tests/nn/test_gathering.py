"""Frozen models under FSDP2."""

import copy

import pytest
import ranks
import torch
import torch.distributed.checkpoint as dcp
from support import BF16, FORMATS, assert_same_bits, assert_same_results, held_bytes, training_step
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from weights_support import KINDS, Mixture, build, inputs, plain

import lineal
from lineal.nn import freezing
from lineal.nn.weight import InputRule


def sharded(model, me, **options):
    mesh = init_device_mesh("cpu", (me.size,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def assert_computes_like(model, expected, times=1):
    results = training_step(expected, inputs(), [])
    for _ in range(times):
        assert_same_results(training_step(model, inputs(), []), results)


def keep_values(me, kind):
    for format in FORMATS:
        whole = build(kind, format)
        model = sharded(copy.deepcopy(whole), me)
        assert_computes_like(model, whole, times=2)
        for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
            assert torch.equal(ours.full_tensor(), theirs), format


def keep_a_narrow_layer(me):
    for format in FORMATS:
        torch.manual_seed(0)
        whole = nn.Sequential(nn.Linear(100, 2), nn.Linear(2, 40)).to(BF16)
        lineal.freeze(lineal.convert(whole, format))
        assert_computes_like(sharded(copy.deepcopy(whole), me), whole)
    whole = lineal.freeze(lineal.convert(nn.Sequential(Mixture(2))))
    assert_computes_like(sharded(copy.deepcopy(whole), me), whole)


@ranks.sharing(3)
def test_a_shard_may_be_empty_or_smaller_than_its_scales():
    ranks.run(keep_a_narrow_layer, 3)


@ranks.at_sizes(1, 2, 3)
@pytest.mark.parametrize("kind", ["dense", "conv1d", "sparse"])
def test_sharding_keeps_every_value_and_every_bit_of_the_results(size, kind):
    ranks.run(keep_values, size, kind)


@ranks.sharing(3)
def test_uneven_shards_of_experts_keep_them_too():
    ranks.run(keep_values, 3, "experts")


def shares(me):
    found = []
    for format in FORMATS:
        whole = lineal.freeze(lineal.Linear(512, 512, False, dtype=BF16, recipe=format))
        model = fully_shard(nn.Sequential(whole), mesh=init_device_mesh("cpu", (me.size,)))
        training_step(model, torch.ones(4, 512, dtype=BF16), [])
        (parameter,) = model._get_fsdp_state()._fsdp_param_group.fsdp_params
        copies = [whole.weight.to_local(), parameter._unsharded_param]
        found.append(held_bytes([part for x in copies for part in x.operand[:2]]) / 512**2)
    return found


@ranks.at_sizes(2, 3)
def test_each_rank_holds_its_share_of_the_codes(size):
    assert all(1 <= share * size <= 1.06 for found in ranks.run(shares, size) for share in found)


def follow_policies(me):
    for kind in KINDS:
        whole = build(kind, "fp8-block", dtype=torch.float32)
        policy = MixedPrecisionPolicy(BF16, torch.float32)
        model = sharded(copy.deepcopy(whole), me, mp_policy=policy)
        assert_computes_like(model, whole.to(BF16))
        offload = CPUOffloadPolicy(pin_memory=False)
        assert_computes_like(sharded(copy.deepcopy(whole), me, offload_policy=offload), whole)
        model = sharded(copy.deepcopy(whole), me, reshard_after_forward=False)
        assert_computes_like(model, whole)
    whole = build("sparse", "fp8-block")
    freezing.calibrate(whole[0], InputRule("tensor", static=True), torch.tensor([0.01]))
    assert_computes_like(sharded(copy.deepcopy(whole), me), whole)
    for kind in ("dense", "experts"):
        with pytest.raises(TypeError, match="call unfreeze before"):
            lineal.unfreeze(sharded(build(kind), me)[0])
    with pytest.raises(ValueError, match=r"Shard\(0\)"):
        sharded(build(), me, shard_placement_fn=lambda p: Shard(p.dim() - 1))


@ranks.sharing(2)
def test_policies_placements_and_calibrated_inputs_are_followed():
    ranks.run(follow_policies, 2)


def load_in_every_way(me, kind, folder):
    for format in ("fp8", "fp8-block"):
        source = build(kind, format)
        model = sharded(build(kind, format, seed=1).to("meta"), me).to_empty(device="cpu")
        model.load_state_dict(source.state_dict())
        assert_computes_like(model, source)

        other = sharded(build(kind, format, seed=1).to("meta"), me)
        other.load_state_dict(source.state_dict(), assign=True)
        assert_computes_like(other, source)

        other = sharded(build(kind, format, seed=1), me)
        other(inputs())
        other.reshard()
        other.load_state_dict(model.state_dict())
        assert_computes_like(other, source)

        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        other = sharded(build(kind, format, seed=1), me)
        set_model_state_dict(other, state if me.rank == 0 else {}, options=options)
        assert_computes_like(other, source)

        dcp.save(get_model_state_dict(model), checkpoint_id=folder / format)
        other = sharded(build(kind, format, seed=1), me)
        dcp.load(state := get_model_state_dict(other), checkpoint_id=folder / format)
        set_model_state_dict(other, state)
        assert_computes_like(other, source)


@ranks.sharing(3)
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", KINDS)
def test_a_sharded_state_loads_exactly_by_every_route_and_on_one_process(kind, tmp_path):
    ranks.run(load_in_every_way, 3, kind, tmp_path)
    for format in ("fp8", "fp8-block"):
        model = build(kind, format, seed=1)
        dcp.load(state := model.state_dict(), checkpoint_id=tmp_path / format)
        model.load_state_dict(state)
        assert_computes_like(model, build(kind, format))


def serve_a_trainer(me, folder):
    for kind in KINDS:
        for format in ("fp8", "fp8-tensor"):
            trainer = sharded(build(kind, format, frozen=False), me)
            for server in (build(kind, format, seed=1), sharded(build(kind, format, seed=1), me)):
                server.load_state_dict(trainer.state_dict())
                assert_computes_like(server, build(kind, format))
            dcp.save(trainer.state_dict(), checkpoint_id=folder / kind / format)
            server = sharded(build(kind, format, seed=1), me)
            dcp.load(state := server.state_dict(), checkpoint_id=folder / kind / format)
            server.load_state_dict(state)
            assert_computes_like(server, build(kind, format))

    def normed(seed):
        return nn.Sequential(*plain("dense", seed), nn.LayerNorm(40, dtype=BF16))

    server = lineal.freeze(lineal.convert(normed(1)))
    server.load_state_dict(sharded(normed(0), me).state_dict())
    assert_same_bits(server(inputs()), lineal.convert(normed(0))(inputs()))
    server = sharded(lineal.freeze(lineal.convert(normed(1))), me)
    with torch.no_grad():
        server(inputs())  # The root stays gathered.
    server.load_state_dict(sharded(normed(0), me).state_dict())
    assert_same_bits(server(inputs()), lineal.convert(normed(0))(inputs()))


@ranks.sharing(3)
def test_a_frozen_model_takes_the_state_of_a_sharded_trainer(tmp_path):
    ranks.run(serve_a_trainer, 3, tmp_path)


def negate_while_reusing(me, kind):
    model, whole = sharded(build(kind, frozen=False), me), build(kind, frozen=False)
    with lineal.reuse_weights(model), torch.no_grad():
        model(inputs())
        model.reshard()
        for parameter in (*model.parameters(), *whole.parameters()):
            parameter.neg_()
        assert_same_bits(model(inputs()), whole(inputs()))


@ranks.sharing(2)
@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_a_write_to_a_shard_is_seen_inside_reuse_weights(kind):
    ranks.run(negate_while_reusing, 2, kind)


def generate_and_adapt(me):
    import peft
    from checkpoint_support import batch_for, frozen, tiny

    from lineal.integrations.peft import adapt

    def results(shards):
        config = peft.LoraConfig(
            r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False
        )
        model = adapt(peft.get_peft_model(frozen(tiny()), config, autocast_adapter_dtype=False))
        inner, batch = model.get_base_model(), batch_for(model)
        for module in (*inner.model.layers, inner) if shards else ():
            fully_shard(module, mesh=init_device_mesh("cpu", (me.size,)))
        inner(**batch).loss.backward()
        gradients = [p.grad for p in model.parameters() if p.requires_grad]
        tokens = inner.generate(batch["input_ids"], max_new_tokens=3, do_sample=False)
        return [tokens, *(g.full_tensor() if shards else g for g in gradients)]

    for ours, theirs in zip(results(True), results(False), strict=True):
        assert torch.equal(ours, theirs)


@ranks.sharing(2)
def test_a_sharded_language_model_generates_and_trains_adapters():
    pytest.importorskip("peft")
    ranks.run(generate_and_adapt, 2)
