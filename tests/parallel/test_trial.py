"""A model's first call gives one process's result or an error, whatever its code does."""

import copy

import pytest
import ranks
import torch
import torch.nn.functional as F
from parallel.blocks import EXACT, PLAN, Stack, assert_agree, gradients, line, tokens, twins
from parallel.routes import counting
from torch import nn
from torch.utils.checkpoint import checkpoint

import lineal
from lineal.parallel.rehearsal import Rehearsal

PAIR = {"up": "column", "down": "row"}
WHOLE = {"up": "column-gather", "down": "row-split"}


class Mlp(nn.Module):
    """`body` is its forward."""

    def __init__(self, body, hidden=96, **more):
        super().__init__()
        self.up, self.down, self.body = nn.Linear(64, 96), nn.Linear(hidden, 64), body
        for name, value in more.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.body(self, x)


class MHA(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)


def sharded(me, plain, plan, **options):
    return lineal.parallelize(copy.deepcopy(plain), line(me), plan, **options)


def assert_trains_alike(model, plain, function=None):
    x, weights = tokens(), tokens()
    for each in (function or model, plain):
        (each(x.clone().requires_grad_()) * weights).sum().backward()
    assert_agree(gradients(model), gradients(plain), 100 * EXACT)


def gated():
    return Mlp(lambda m, x: m.down(m.gate(x).sigmoid() * m.up(x)), gate=nn.Linear(64, 1))


def mixed_features(me):
    differs, partial_gradient = "input of down would differ", "only a part of its gradient"
    for plain, complaint in (
        (Mlp(lambda m, x: m.down(torch.mul(*m.up(x).chunk(2, -1))), 48), differs),
        (Mlp(lambda m, x: m.down(m.up(x).softmax(-1))), differs),
        (Mlp(lambda m, x: m.down(F.normalize(h := m.up(x), dim=-1) * h.size(-1) ** 0.5)), differs),
        (Mlp(lambda m, x: m.down(m.up(x) * x[..., :1])), partial_gradient),
        (gated(), partial_gradient),
    ):
        model = sharded(me, plain, PAIR)
        for _ in range(2):
            with pytest.raises(ValueError, match=f"{complaint}.*use 'column-gather'"):
                model(tokens().requires_grad_())
        assert_trains_alike(sharded(me, plain, WHOLE), plain)

    plain, x = gated(), tokens()
    with torch.no_grad():
        assert_agree({"y": sharded(me, plain, PAIR)(x)}, {"y": plain(x)}, EXACT)


@ranks.at_sizes(2)
def test_code_that_needs_all_the_features_is_an_error_whose_cure_works(size):
    ranks.run(mixed_features, size)


def mixed_tokens(me):
    for mixer in (MHA(), nn.Conv1d(12, 12, 1), nn.BatchNorm1d(12)):
        model = Stack()
        model.blocks[1].norm = nn.Sequential(nn.Dropout(), mixer)
        lineal.parallelize(model, line(me), PLAN, sequence_parallel=True)
        with pytest.raises(ValueError, match="without sequence parallelism"):
            model(tokens())

    class Between(Stack):
        def forward(self, x):
            return self.blocks[1](self.blocks[0](x).cumsum(1))

    with pytest.raises(ValueError, match=r"input of blocks\.1\.gate would differ"):
        sharded(me, Between(), PLAN, sequence_parallel=True)(tokens())


@ranks.at_sizes(2)
def test_code_that_mixes_tokens_is_refused_a_share_of_them(size):
    ranks.run(mixed_tokens, size)


def flattened(me):
    plain = Mlp(lambda m, x: m.down(m.up(x.flatten(0, 1)).relu()).view(x.shape))
    assert_trains_alike(sharded(me, plain, PAIR, sequence_parallel=True), plain)
    plain.body = lambda m, x: m.down(m.up(x.flatten(0, 1)).cumsum(0)).view(x.shape)
    with pytest.raises(ValueError, match="input of down would differ"):
        sharded(me, plain, PAIR, sequence_parallel=True)(tokens())


@ranks.at_sizes(2)
def test_flattened_sequences_are_taken_unless_their_order_matters(size):
    ranks.run(flattened, size)


def one_rank_fails(me):
    """The last rank has 32 of the 65 features, and the first has 33."""
    model = Mlp(lambda m, x: m.down((h := m.up(x)) + 0 * h[..., 32].unsqueeze(-1)), 65)
    model.up = nn.Linear(64, 65)
    with pytest.raises(ValueError, match="index 32 is out of bounds"):
        sharded(me, model, PAIR)(tokens())


@ranks.at_sizes(2)
def test_what_fails_on_one_rank_is_an_error_on_all(size):
    ranks.run(one_rank_fails, size)


def learnt_activation():
    return Mlp(lambda m, x: m.norm(m.down(m.act(m.up(x)))), act=nn.PReLU(), norm=nn.LayerNorm(64))


def between(me):
    frozen, reentrant = learnt_activation(), learnt_activation()
    frozen.up.requires_grad_(False)
    reentrant.body = lambda m, x: m.norm(m.down(checkpoint(m.act, m.up(x), use_reentrant=True)))
    # A zero would hide from a trial with the model's own values what the scale acts on.
    scaled = Mlp(lambda m, x: m.down(m.up(x) * m.scale.exp()), scale=nn.Parameter(torch.zeros(1)))
    for plain in (frozen, reentrant, scaled):
        model = sharded(me, plain, PAIR)
        with torch.inference_mode():
            model(tokens())
        assert_trains_alike(model, plain)

    for role, cure in ({"act": "replicate"}, "per-head"), ({"norm": "per-head"}, "replicate"):
        with pytest.raises(ValueError, match=f"plan it as '{cure}'"):
            sharded(me, frozen, PAIR | role)(tokens())
    with pytest.raises(ValueError, match="call the model and not its forward"):
        sharded(me, frozen, PAIR).forward(tokens())


@ranks.at_sizes(2)
def test_a_module_that_is_fed_a_ranks_features_gets_its_whole_gradient(size):
    ranks.run(between, size)


def compiled_first(me):
    options = {"backend": "aot_eager", "fullgraph": True}
    for compiled in (
        lambda model: model.compile(**options) or model,
        lambda model: torch.compile(lambda x: model(x=x + 0), **options),
    ):
        torch.compiler.reset()
        plain = learnt_activation()
        model = sharded(me, plain, PAIR)
        assert_trains_alike(model, plain, function := compiled(model))
        with pytest.raises(ValueError, match="need the same batch"):
            function((tokens() + me.rank).requires_grad_())
        with pytest.raises(Exception, match="only a part of its gradient"):
            compiled(sharded(me, gated(), PAIR))(tokens().requires_grad_())
    torch.compiler.reset()


@ranks.at_sizes(2)
def test_a_model_that_is_compiled_before_any_call_is_checked_too(size):
    ranks.run(compiled_first, size)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.heads = nn.Linear(64, 64), nn.Linear(64, 64), 4

    def forward(self, x):
        h = self.up(x).unflatten(-1, (self.heads, 16))
        return self.down(h.softmax(-1).flatten(-2))


def divided_heads(me):
    plain = Heads()
    model = sharded(me, plain, PAIR)
    model.heads //= me.size
    assert_trains_alike(model, plain)
    with pytest.raises(ValueError, match="divide its head counts after parallelize"):
        plain.heads //= me.size
        sharded(me, plain, PAIR)(tokens())


@ranks.at_sizes(2)
def test_a_count_of_heads_may_be_divided_by_the_ranks(size):
    ranks.run(divided_heads, size)


def traceless(me):
    from tiny_model import tiny_model
    from transformers import DynamicCache

    plain, model = twins(tiny_model(num_attention_heads=4, vocab_size=2**14 + 1))
    lineal.parallelize(model, line(me))
    text, calls, cache = torch.randint(256, (3, 40)), [], DynamicCache()
    for module in model.modules():
        module.register_forward_hook(lambda module, *_: calls.append(module))
    torch.manual_seed(me.rank)
    state = torch.get_rng_state()
    with counting(Rehearsal, "cross") as borders:
        first = model(text[:, :39], past_key_values=cache).logits
        assert {call.args[2].shape[:2] for call in borders.call_args_list} == {(2, 8)}
    assert len(calls) == len(set(calls))
    assert cache.get_seq_length() == 39
    assert torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in model.parameters())
    with torch.no_grad():  # Another kind of call, with a rank's heads in the cache.
        last = model(text[:, 39:], past_key_values=cache).logits
        with counting(Rehearsal, "run") as runs:
            model(text[:, 39:], past_key_values=cache)
    assert not runs.called
    assert_agree({"y": torch.cat([first, last], 1)}, {"y": plain(text).logits}, 10 * EXACT)


@ranks.at_sizes(2)
def test_a_trial_takes_a_few_tokens_once_and_leaves_no_trace(size):
    pytest.importorskip("transformers")
    ranks.run(traceless, size)


def parts_alone(me):
    model = sharded(
        me, nn.ModuleDict({"blocks": nn.ModuleList([gated()])}), {"*.up": "column", "*.down": "row"}
    )
    with pytest.raises(ValueError, match="only a part of its gradient"):
        model.blocks[0](tokens().requires_grad_())


@ranks.at_sizes(2)
def test_a_block_that_is_called_alone_has_its_own_trial(size):
    ranks.run(parts_alone, size)
