from functools import partial

import pytest
import ranks
import torch
from parallel.blocks import (
    EXACT,
    PLAN,
    QUANTIZED,
    Stack,
    assert_agree,
    gradients,
    line,
    step,
    tokens,
    twins,
)
from parallel.routes import counting
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

import lineal
from lineal.parallel import ColumnParallel, RowParallel, schedule

both_ways = pytest.mark.parametrize("sequence_parallel", [False, True])


def trained(me, sequence_parallel):
    (plain, model), x = twins(Stack()), tokens()
    if me.rank:
        nn.init.zeros_(model.blocks[0].up.weight)
        nn.init.zeros_(model.head.weight)
    model.head.register_buffer("drawn", torch.tensor([me.rank + 1]))
    assert lineal.parallelize(model, line(me), PLAN, sequence_parallel=sequence_parallel) is model
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    assert model.head.drawn == 1

    optimizers = [torch.optim.SGD(m.parameters(), 1.0, 0.9, foreach=True) for m in (plain, model)]
    for _ in range(2):
        assert_agree(step(model, x), step(plain, x), EXACT)
        for each, optimizer in zip((plain, model), optimizers, strict=True):
            nn.utils.clip_grad_norm_(each.parameters(), 0.1)
            optimizer.step()


@ranks.every_size
@both_ways
def test_a_sharded_model_trains_as_the_first_ranks_would_alone(size, sequence_parallel):
    ranks.run(trained, size, sequence_parallel)


def either_order(me, sequence_parallel):
    def shard(model):
        plan = PLAN | {"head": "column-gather"}
        return lineal.parallelize(model, line(me), plan, sequence_parallel=sequence_parallel)

    (first, second), x = twins(Stack()), tokens()
    expected = step(first, x)
    first, second = shard(lineal.convert(first, "mxfp8")), lineal.convert(shard(second), "mxfp8")

    for model in (first, second):
        assert [row.recipe.format for row in lineal.explain(model)] == ["mxfp8"] * 6 + ["none"]
    got = step(first, x)
    assert_agree(got, step(second, x), 0)
    assert_agree(got, expected, QUANTIZED)
    assert (got["y"] - expected["y"]).norm() > 1e-3 * expected["y"].norm()


@ranks.at_sizes(2)
@both_ways
def test_convert_works_before_or_after_and_spares_the_head(size, sequence_parallel):
    ranks.run(either_order, size, sequence_parallel)


def language_model(me, kind, sequence_parallel, tied):
    from tiny_model import tiny_model

    plain, model = twins(tiny_model(kind, num_attention_heads=4, tie_word_embeddings=tied))
    lineal.parallelize(model, line(me), sequence_parallel=sequence_parallel)
    text = torch.randint(256, (2, 8))

    def results(model):
        output = model(text, labels=text)
        output.loss.backward()
        return {"logits": output.logits.detach()} | gradients(model)

    with counting(schedule.Schedule, "_outgoing") as gathers:
        assert_agree(results(model), results(plain), 10 * EXACT)
    # For each of two blocks, attention and the MLP gather once in each direction.
    assert gathers.call_count == 8 * sequence_parallel
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    if sequence_parallel:
        with pytest.raises(ValueError, match="pad the sequences"):
            model(text[:, :7])
        with pytest.raises(ValueError, match="do not ask for hidden states"):
            model(text, output_hidden_states=True)
    else:
        options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 256}
        for options["cache_implementation"] in ("static", None):
            assert torch.equal(model.generate(text, **options), plain.generate(text, **options))


@ranks.at_sizes(2)
@both_ways
@pytest.mark.parametrize(("kind", "tied"), [("llama", False), ("qwen3", True)])
def test_a_transformers_model_follows_its_own_plan(size, kind, tied, sequence_parallel):
    pytest.importorskip("transformers")
    ranks.run(language_model, size, kind, sequence_parallel, tied)


def bad_attention(me):
    from tiny_model import tiny_model

    with pytest.raises(ValueError, match="1 heads, which 2 ranks cannot share"):
        lineal.parallelize(tiny_model(num_key_value_heads=1), line(me))
    plan = {"*.gate_proj": "column", "*.up_proj": "column", "*.down_proj": "row"}
    text = torch.randint(256, (2, 8))
    with pytest.raises(ValueError, match="self_attn needs whole tensors"):
        lineal.parallelize(tiny_model(), line(me), plan, sequence_parallel=True)(text)
    plan = {"*.mlp.c_fc": "column", "*.mlp.c_proj": "row"}
    with pytest.raises(ValueError, match="put its layers into the plan"):
        lineal.parallelize(tiny_model("gpt2"), line(me), plan, sequence_parallel=True)(text)
    plan = {"*.gate_up_proj": "column", "*.down_proj": "row"}
    with pytest.raises(ValueError, match=r"all the features of .*gate_up_proj"):
        lineal.parallelize(tiny_model("phi3", pad_token_id=0), line(me), plan)


@ranks.at_sizes(2)
def test_attention_that_would_be_cut_wrongly_is_refused(size):
    pytest.importorskip("transformers")
    ranks.run(bad_attention, size)


def head_alone(me):
    model = Stack()
    model.tp_plan = {"head": "colwise_gather_output"}  # As gpt-oss has it.
    with pytest.warns(UserWarning, match="shards only head, so every rank holds"):
        lineal.parallelize(model, line(me))


@ranks.at_sizes(2)
def test_an_own_plan_that_leaves_the_blocks_whole_says_so(size):
    ranks.run(head_alone, size)


def misfits(me):
    from tiny_model import tiny_model

    text = torch.randint(256, (2, 8))
    mlp = {"*.gate_proj": "column", "*.up_proj": "column", "*.down_proj": "row"}

    def by_styles(model):
        for block in model.model.layers:
            styles = {"gate_proj": ColumnParallel(), "up_proj": ColumnParallel()}
            parallelize_module(block.feed_forward, line(me), styles | {"down_proj": RowParallel()})

    shard = partial(lineal.parallelize, mesh=line(me))
    jamba = {"num_experts": 1, "use_mamba_kernels": False, "attn_layer_offset": 1}
    gemma = {"head_dim": 16, "global_head_dim": 16, "vocab_size_per_layer_input": 257}
    attention = {"*.[qkv]_proj": "column", "*.o_proj": "row"}
    # Only some releases of transformers have the experts in Mixtral's own plan.
    experts = {"layers.*.mlp.experts.gate_up_proj": "packed_colwise"}
    for model, fails, complaint, cure in (
        (
            tiny_model("mixtral", num_local_experts=2, base_model_tp_plan=experts),
            shard,
            r"own tp_plan makes .*experts.*; pass a plan",
            partial(shard, plan=attention),
        ),
        (
            tiny_model("jamba", **jamba),
            partial(shard, plan=mlp),
            r"layers\.0\.mamba uses a Parameter outside .* parallelize_module",
            by_styles,
        ),
        (
            tiny_model("doge"),
            shard,
            r"layers\.0\.self_attn needs whole tensors .*; leave its layers out",
            partial(shard, plan=mlp),
        ),
        (
            tiny_model("gemma4_text", **gemma),
            partial(shard, sequence_parallel=True),
            r"layers\.0 needs whole tensors .* without sequence parallelism",
            shard,
        ),
    ):
        broken, cured = twins(model)
        with pytest.raises((RuntimeError, ValueError), match=complaint):
            fails(broken)(text)
        cured, plain = twins(cured)
        cure(cured)
        results = []
        for each in (cured, plain):
            output = each(text, labels=text)
            output.loss.backward()
            results.append({"logits": output.logits.detach()} | gradients(each))
        assert_agree(*results, 100 * EXACT)


@ranks.at_sizes(2)
def test_code_that_does_not_fit_its_plan_is_named_with_a_cure_that_works(size):
    pytest.importorskip("transformers")
    ranks.run(misfits, size)


def unrelated_errors(me):
    def fail(*_):
        raise RuntimeError("the disk is full")

    model = lineal.parallelize(Stack(), line(me), PLAN)
    model.head.register_forward_pre_hook(fail)
    with pytest.raises(RuntimeError, match=r"^the disk is full$"):
        model(tokens())


@ranks.at_sizes(2)
def test_an_error_that_sharding_cannot_cause_stays_as_it_is(size):
    ranks.run(unrelated_errors, size)


def block_with_a_parameter(me):
    from transformers.modeling_layers import GradientCheckpointingLayer

    class Block(GradientCheckpointingLayer):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(64, 96), nn.Linear(96, 64)
            self.scale = nn.Parameter(torch.rand(64))

        def forward(self, x):
            return x + self.scale * self.down(self.up(x).relu())

    for reentrant in (False, True):
        (plain, model), x = twins(nn.Sequential(Block())), tokens().requires_grad_()
        lineal.parallelize(model, line(me), {"0.up": "column", "0.down": "row"})
        model[0].gradient_checkpointing = True
        model[0]._gradient_checkpointing_func = partial(checkpoint, use_reentrant=reentrant)
        for each in (plain, model):
            each(x).square().sum().backward()
        assert_agree(gradients(model), gradients(plain), 10 * EXACT)
        assert isinstance(model[0].scale, DTensor)


@ranks.at_sizes(2)
def test_transformers_can_checkpoint_a_block_that_has_a_parameter_of_its_own(size):
    pytest.importorskip("transformers")
    ranks.run(block_with_a_parameter, size)


def refusals(me):
    model, mesh = Stack(), line(me)
    model.blocks[1].gate.weight = model.blocks[0].gate.weight
    for arguments, error, message in (
        ({"mesh": None}, TypeError, "pass a DeviceMesh"),
        ({"plan": None}, ValueError, "has no tp_plan"),
        ({"plan": ["*.up"]}, TypeError, "pass a dict"),
        ({"plan": {"up": "column"}}, ValueError, "matches no module"),
        ({"plan": {"*.up": "colwise"}}, ValueError, "use one of 'column'"),
        ({"plan": {"*.up": "column", "*p": "row"}}, ValueError, "both 'column' and 'row'"),
        ({"plan": {"head": "replicate"}}, ValueError, "shards no layer"),
        ({"plan": {"*.up": "column", "*.norm": "row"}}, TypeError, "only linear layers"),
        ({"plan": PLAN}, ValueError, "is tied"),
        ({"sequence_parallel": True}, ValueError, "needs 'column' and 'row'"),
        ({"transport": "nvlink"}, ValueError, "unknown transport"),
    ):
        with pytest.raises(error, match=message):
            lineal.parallelize(
                **{"model": model, "mesh": mesh, "plan": {"*.up": "column"}} | arguments
            )
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())


@ranks.at_sizes(2)
def test_a_bad_plan_is_named_and_changes_nothing(size):
    ranks.run(refusals, size)


def early_optimizer(me):
    model = Stack()
    optimizer = torch.optim.SGD(model.parameters())
    step(lineal.parallelize(model, line(me), PLAN), tokens())
    with pytest.raises(RuntimeError, match="new optimizer after parallelize"):
        optimizer.step()


@ranks.at_sizes(2)
def test_an_optimizer_from_before_the_sharding_is_stopped(size):
    ranks.run(early_optimizer, size)


def from_meta(me):
    plain, x = Stack(), tokens()
    with torch.device("meta"):
        model = Stack()
    lineal.parallelize(model, line(me), PLAN, sequence_parallel=True).to_empty(device="cpu")
    source = lineal.parallelize(twins(plain)[1], line(me), PLAN)
    model.load_state_dict(source.state_dict())
    assert_agree(step(model, x), step(plain, x), EXACT)


@ranks.at_sizes(2)
def test_a_model_on_the_meta_device_can_be_sharded_and_then_loaded(size):
    ranks.run(from_meta, size)


def compiled(me):
    model, x = lineal.convert(Stack()), tokens()
    lineal.parallelize(model, line(me), PLAN, sequence_parallel=True)
    expected = step(model, x)
    model.compile(backend="aot_eager")
    assert_agree(step(model, x), expected, EXACT)
    torch.compiler.reset()


@ranks.at_sizes(2)
def test_the_compiler_takes_the_code_around_the_layers(size):
    ranks.run(compiled, size)


def with_fuse(me):
    model, x = lineal.convert(Stack()), tokens()
    (first, second), third = twins(model), twins(model)[1]
    for block in lineal.fuse(first).blocks:
        block.__class__ = block._plain_class  # Its norm stays fused, for its last bits.
    for each in (first, second, lineal.fuse(third)):
        lineal.parallelize(each, line(me), PLAN, sequence_parallel=True)
    lineal.fuse(second)
    for each in (second, third):
        assert_agree(step(each, x), step(first, x), 0)


@ranks.at_sizes(2)
def test_fuse_never_bypasses_an_exchange(size):
    ranks.run(with_fuse, size)
