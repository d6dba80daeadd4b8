"""peft's LoRA on a sharded model, beside peft's own layers in one process."""

import copy
from unittest import mock

import pytest
import ranks
import torch
from parallel.blocks import (
    EXACT,
    PLAN,
    WIDTH,
    Stack,
    assert_agree,
    step,
    tokens,
    twins,
    values,
    whole,
)
from parallel.routes import counting
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import lineal
from lineal.nn import chain
from lineal.parallel import schedule

peft = pytest.importorskip("peft")
WEIGHT_ONLY = lineal.Recipe("fp8-tensor", weight_only=True)
"""Each share of a uniform weight has its largest code, so backward too rounds as in one process."""


def named_line(me):
    """peft would give adapters a rank's shape on a dimension of this name."""
    return init_device_mesh("cpu", (me.size,), mesh_dim_names=("tp",))


def config(targets=("gate", "up", "down"), **options):
    return peft.LoraConfig(r=4, target_modules=list(targets), init_lora_weights=False, **options)


def with_lora(model, seed=0, **options):
    torch.manual_seed(seed)
    return peft.get_peft_model(model, config(**options))


def both_orders(me, base, shard, **options):
    """The other ranks draw other adapters."""
    yield with_lora(shard(copy.deepcopy(base)), me.rank, **options)
    yield shard(with_lora(copy.deepcopy(base), me.rank, **options))


def drop_negatives(x, share, *_):
    """A mask that does not depend on how the ranks share `x`."""
    return x * (x > 0) / (1 - share), x > 0


def trained(me, sequence_parallel, is_frozen):
    mesh, x, base = named_line(me), tokens(), Stack()
    if is_frozen:
        lineal.fuse(lineal.freeze(lineal.convert(base, WEIGHT_ONLY)))
    options = {"lora_dropout": 0.25, "modules_to_save": ["head", "norm"]}

    def shard(model):
        plan = PLAN | {"head": "column-gather"}
        return lineal.parallelize(model, mesh, plan, sequence_parallel=sequence_parallel)

    with (
        mock.patch.object(torch, "native_dropout", drop_negatives),
        mock.patch.object(nn.functional, "dropout", lambda *args: drop_negatives(*args)[0]),
    ):
        for model in both_orders(me, base, shard, **options):
            alone = with_lora(copy.deepcopy(base), **options)
            optimizers = [
                torch.optim.SGD(m.parameters(), 1.0, foreach=True) for m in (alone, model)
            ]
            for _ in range(2):
                assert_agree(step(model, x), step(alone, x), 10 * EXACT)
                for each, optimizer in zip((alone, model), optimizers, strict=True):
                    nn.utils.clip_grad_norm_(each.parameters(), 0.1)
                    optimizer.step()


@ranks.at_sizes(2)
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_adapters_train_as_in_one_process_in_either_order(size, sequence_parallel, is_frozen):
    ranks.run(trained, size, sequence_parallel, is_frozen)


class Mlp(nn.Module):
    """It has no list of blocks, so its own hooks split the tokens. `mix` stays whole."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.down = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.mix(self.down(nn.functional.silu(self.gate(x)) * self.up(x)))


def fused_and_replicated(me):
    mesh, x, base = named_line(me), tokens(), Mlp()
    plan, targets = {"gate": "column", "up": "column", "down": "row"}, ("gate", "up", "down", "mix")
    for sequence_parallel in (False, True):

        def shard(model, sequence_parallel=sequence_parallel):
            return lineal.parallelize(model, mesh, plan, sequence_parallel=sequence_parallel)

        for model in both_orders(me, base, shard, targets=targets):
            alone = with_lora(copy.deepcopy(base), targets=targets)
            for each, seed in ((alone, 5), (model, 5 + me.rank)):
                torch.manual_seed(seed)
                each.add_adapter("second", config(targets))
                each.base_model.set_adapter(["default", "second"])
            assert_agree(step(model, x), step(alone, x), 10 * EXACT)


@ranks.at_sizes(2)
def test_a_second_adapter_and_one_on_a_replicated_layer_get_whole_gradients(size):
    ranks.run(fused_and_replicated, size)


def language_model(me, folder):
    from tiny_model import tiny_model

    mesh, text = named_line(me), torch.randint(256, (2, 8))
    base = lineal.convert(tiny_model(num_attention_heads=4), "none")
    targets = ("q_proj", "o_proj", "gate_proj", "up_proj", "down_proj")

    def results(model):
        output = model(text, labels=text)
        output.loss.backward()
        trained = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
        return {"y": output.logits} | {name: whole(x) for name, x in trained.items()}

    expected = results(with_lora(copy.deepcopy(base), targets=targets))
    for sequence_parallel in (True, False):

        def shard(model, sequence_parallel=sequence_parallel):
            return lineal.parallelize(model, mesh, sequence_parallel=sequence_parallel)

        for model in both_orders(me, lineal.fuse(copy.deepcopy(base)), shard, targets=targets):
            with (
                counting(chain, "run") as chains,
                counting(schedule.Schedule, "gather_and_multiply") as sent,
            ):
                assert_agree(results(model), expected, 10 * EXACT)
            assert [len(call.args[1]) for call in chains.call_args_list].count(3) == 2
            # For each of two blocks, attention and the MLP gather once in each direction.
            assert sent.call_count == 8 * sequence_parallel

    model.save_pretrained(folder / str(me.rank), is_main_process=True)
    torch.distributed.barrier()
    for fresh in (copy.deepcopy(base), shard(copy.deepcopy(base))):
        loaded = peft.PeftModel.from_pretrained(fresh, folder / "0")
        assert_agree({"y": loaded(text).logits}, {"y": expected["y"]}, 10 * EXACT)


@ranks.at_sizes(2)
def test_a_fused_language_model_follows_its_plan_and_saves_whole_adapters(size, tmp_path):
    ranks.run(language_model, size, tmp_path)


def merged(me):
    mesh, x = named_line(me), tokens()
    for is_frozen, safe_merge in ((False, False), (False, True), (True, False)):
        base = lineal.freeze(lineal.convert(Stack(), WEIGHT_ONLY)) if is_frozen else Stack()
        targets = ("gate", "up", "down", "head")
        alone, model = twins(base)
        alone = with_lora(alone, targets=targets)
        model = with_lora(lineal.parallelize(model, mesh, PLAN), targets=targets)
        expected, tolerance = {"y": alone(x)}, 0.05 if is_frozen else EXACT
        if not is_frozen:
            model.merge_adapter(safe_merge=safe_merge)
            assert_agree({"y": model(x)}, expected, EXACT)
            model.unmerge_adapter()
        model = model.merge_and_unload(safe_merge=safe_merge)
        assert values(model).keys() == values(Stack()).keys()
        assert_agree({"y": model(x)}, expected, tolerance)


@ranks.at_sizes(2)
def test_adapters_merge_into_each_ranks_share(size):
    ranks.run(merged, size)


def refusals(me):
    mesh = named_line(me)
    with pytest.raises(TypeError, match="only LoRA on linear layers"):
        ia3 = peft.IA3Config(target_modules=["up"], feedforward_modules=[])
        peft.get_peft_model(lineal.parallelize(Stack(), mesh, PLAN), ia3)
    with pytest.raises(ValueError, match="such as DoRA; use plain LoRA"):
        lineal.parallelize(with_lora(Stack(), use_dora=True), mesh, PLAN)(tokens())
    with pytest.raises(ValueError, match="such as DoRA; use plain LoRA"):
        with_lora(lineal.parallelize(Stack(), mesh, PLAN), use_dora=True)


@ranks.at_sizes(2)
def test_adapters_that_cannot_follow_the_shards_are_refused(size):
    ranks.run(refusals, size)
