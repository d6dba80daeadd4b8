"""Whole mixture-of-experts models from transformers."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import ranks
import torch
from experts_support import KINDS, error, experts_of, mixture, output, stacks, tokens_for
from support import assert_same_bits, assert_same_results, held_bytes
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import lineal
from lineal.tools.evaluation.layer_sizes import estimate_shapes, measure_shapes
from lineal.tools.evaluation.trial import try_recipe

every_kind = pytest.mark.parametrize("kind", KINDS)
EXPERTS = "model.layers.0.mlp.experts"


def step(model):
    """The logits, and the gradient of each Parameter that trains."""
    model.zero_grad()
    tokens = tokens_for(model)
    result = model(tokens, labels=tokens, use_cache=False)
    result.loss.backward()
    return [result.logits.detach(), *(p.grad for p in model.parameters() if p.requires_grad)]


def stack_rows(model):
    return [row for row in lineal.explain(model) if len(row.shape) == 3]


@every_kind
def test_a_model_trains_is_fused_and_generates_frozen(kind, device):
    # Only the experts are converted, so that the routing is that of the plain model.
    model = lineal.convert(mixture(kind, device, dtype=torch.float32), only="*.experts")
    errors = list(map(error, step(model), step(mixture(kind, device, dtype=torch.float32))))
    assert errors[0] > 0.01 and max(errors) < 0.15, errors
    expected = step(lineal.convert(model))
    assert max(map(error, step(lineal.fuse(model)), expected)) < 0.05
    assert any(row.fusion for row in lineal.explain(model))
    tokens = model.generate(tokens_for(model), max_new_tokens=3)
    assert torch.equal(lineal.freeze(model).generate(tokens_for(model), max_new_tokens=3), tokens)
    assert [row.frozen for row in stack_rows(model)] == [True, True]


def test_a_model_with_the_same_config_stays_plain_and_no_switch_undoes_convert(device):
    model = mixture(device=device)
    other = copy.deepcopy(model, {id(model.config): model.config})
    plain = output(experts_of(other))
    converted = output(experts_of(lineal.convert(model)))
    assert_same_bits(output(experts_of(other)), plain)
    model.set_experts_implementation("batched_mm")
    assert_same_bits(output(experts_of(model)), converted)
    assert not torch.equal(converted, plain)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_checkpointing_keeps_the_bits(kind, reentrant, device):
    model = lineal.convert(mixture(kind, device))
    expected = step(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with lineal.reuse_weights(model):
        for _ in range(2):
            assert_same_results(step(model), expected)


@pytest.mark.parametrize(("kind", "frozen"), [("qwen3_moe", False), ("gpt_oss", True)])
def test_experts_compile_into_one_graph(kind, frozen, device, fresh_compiler):
    experts = lineal.convert(stacks(kind, device))
    expected = output(lineal.freeze(experts) if frozen else experts)
    experts.compile(backend="aot_eager", fullgraph=True)
    assert_same_bits(output(experts), expected)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_a_model_with_a_frozen_part_saves_its_values(kind, tmp_path):
    model = mixture(kind)
    lineal.freeze(lineal.convert(model.model))
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert_same_results(loaded.parameters(), [p.clone() for p in model.parameters()])


def test_trainer_trains_the_experts(tmp_path):
    transformers = pytest.importorskip("transformers")
    model = lineal.convert(mixture())
    examples = [{"input_ids": tokens, "labels": tokens} for tokens in tokens_for(model)]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, learning_rate=0.1, use_cpu=True, save_strategy="no", report_to=[]
    )
    before = [parameter.clone() for parameter in model.parameters()]
    transformers.Trainer(model, arguments, train_dataset=examples).train()
    assert not any(map(torch.equal, model.parameters(), before))


def test_explain_lists_each_stack_and_ends_with_the_share_that_is_converted():
    model = lineal.convert(mixture("gpt_oss", inner=32), only="*.experts")
    assert [(row.name, row.shape, row.recipe.format) for row in stack_rows(model)] == [
        (f"{EXPERTS}.gate_up_proj", (5, 64, 128), "fp8"),
        (f"{EXPERTS}.down_proj", (5, 128, 32), "fp8"),
    ]
    share = 5 * 96 * 128 / model.num_parameters()
    assert str(lineal.explain(model)).endswith(f"converted, with {share:.1%} of the parameters")


@pytest.mark.parametrize("setting", [{"num_experts_per_tok": [2, 3]}, {"top_k_experts": 3}])
def test_explain_plans_for_all_the_experts_of_a_token(setting):
    experts = lineal.convert(stacks())
    experts.config = mock.Mock(spec=[], **setting)
    with mock.patch("lineal.kernels.describe_grouped_matmul", return_value="") as describe:
        lineal.explain(experts, tokens=10)
    assert describe.call_args.args[0] == (30, 5, 80, 72)


def test_a_trial_says_whether_experts_are_too_small(device):
    model = mixture(device=device, inner=32)
    trial = try_recipe(model, "fp8", tokens_for(model)[:1], tokens_for(model), timed=False)
    assert (64, 128, [EXPERTS], True, None, 5) in trial.shapes


def test_experts_are_timed_beside_their_original(device, monkeypatch):
    monkeypatch.setattr("lineal.tools.evaluation.speed._LAYER_CALLS", 1)
    pair = stacks("gpt_oss", device), lineal.freeze(lineal.convert(stacks("gpt_oss", device)))
    (shape,) = measure_shapes([replace(lineal.explain(pair[1])[0], name="")], 4, 2, pair)
    assert shape.experts == 5 and shape.too_small == (shape.speedup <= 1)


@pytest.mark.parametrize(("tokens", "too_small"), [(1, True), (16, False)])
def test_the_size_rule_counts_the_experts_that_are_read(tokens, too_small):
    row = mock.Mock(shape=(128, 512, 1024))
    assert estimate_shapes([row], tokens, 8)[0].too_small == too_small


def with_own_forward(model):
    plain = type(experts_of(model))
    experts_of(model).__class__ = type("Mine", (plain,), {"forward": lambda self, x, *_: x})
    return lineal.convert(model)


def kept_in_fp32(model):
    model._keep_in_fp32_modules = ["experts.down_proj"]
    return lineal.convert(model)


LEFT = {
    "fp8-tensor": lambda model: lineal.convert(model, "fp8-tensor"),
    "skip=": lambda model: lineal.convert(model, skip="*.experts.down_proj"),
    "only=": lambda model: lineal.convert(model, only="*.self_attn"),
    "its own forward": with_own_forward,
    "in fp32": kept_in_fp32,
    "no sparse kernel": lambda model: lineal.convert(
        lineal.sparse.sparsify(model), skip="*.experts"
    ),
}


@pytest.mark.parametrize("reason", LEFT)
def test_experts_that_are_left_alone_say_why(reason):
    model = lineal.freeze(LEFT[reason](mixture()))
    assert [(row.recipe, reason in row.note) for row in stack_rows(model)] == [(None, True)] * 2
    assert type(experts_of(model).down_proj) is torch.nn.Parameter
    step(model)


def shard(me):
    """The part of the frozen experts' codes that this rank holds."""
    mesh = init_device_mesh("cpu", (me.size,))
    for frozen in (False, True):
        whole = lineal.convert(mixture(num_experts=6), "fp8-block")
        model = copy.deepcopy(lineal.freeze(whole) if frozen else whole)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        logits, *gradients = step(model)
        assert_same_results([logits, *(x.full_tensor() for x in gradients)], step(whole))
    shards = [stack.to_local() for stack in experts_of(model).parameters()]
    size = sum(stack.numel() for stack in experts_of(whole).parameters())
    return held_bytes([part for x in shards for part in x.operand[:2]]) / size


@ranks.sharing(2)
def test_fsdp_keeps_the_bits_and_gives_each_rank_its_share_of_the_experts():
    assert ranks.run(shard, 2) == [pytest.approx(0.5, rel=0.01)] * 2


def cut_within_matrices(me):
    mesh, whole = init_device_mesh("cpu", (me.size,)), lineal.convert(stacks(dtype=torch.float32))
    lineal.freeze(whole)
    # As transformers' tensor parallelism cuts gate and up.
    part, cut = (
        lineal.convert(stacks(seed=1, dtype=torch.float32)),
        _StridedShard(1, split_factor=2),
    )
    part.gate_up_proj = torch.nn.Parameter(distribute_tensor(part.gate_up_proj.data, mesh, [cut]))
    lineal.freeze(part).load_state_dict(whole.state_dict())
    wanted = whole.gate_up_proj.clone().unflatten(1, (2, me.size, -1))[:, :, me.rank].flatten(1, 2)
    assert error(part.gate_up_proj.to_local(), wanted) < 1e-6

    part = copy.deepcopy(lineal.unfreeze(whole))
    fully_shard(part, mesh=mesh, shard_placement_fn=lambda _: Shard(2))
    for each in (whole, part):
        torch.optim.SGD(each.parameters(), 0.0).step()
    assert_same_results([stack.full_tensor() for stack in part.parameters()], whole.parameters())


@ranks.sharing(2)
def test_experts_that_are_cut_within_their_matrices_load_and_thaw():
    ranks.run(cut_within_matrices, 2)
