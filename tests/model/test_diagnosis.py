import copy
import math
import random
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import numpy
import pytest
import torch
from support import rounded
from tiny_model import VOCABULARY, tiny_model
from torch import nn
from torch.utils.checkpoint import checkpoint

import lineal

WIDTH = 64
GAINS = {"loud": 3.0, "middling": 2.0, "quiet": 1.0}


class Branches(nn.Module):
    """Each layer has the same error of its own, and another effect on the output."""

    def __init__(self, finish=sum):
        super().__init__()
        self.finish = finish
        for name in reversed(GAINS):
            self.add_module(name, nn.Linear(WIDTH, WIDTH, bias=False))

    def forward(self, x, *_):
        return self.finish([gain * getattr(self, name)(x) for name, gain in GAINS.items()])


@pytest.fixture
def x(device):
    return torch.randn(512, WIDTH).to(device)


@pytest.fixture
def tokens(device):
    return torch.randint(VOCABULARY, (2, 16)).to(device)


def converted(module, device, recipe="fp8"):
    return lineal.convert(module.to(device), recipe)


def shares(rows):
    return {row.name: row.share for row in rows}


def normalised(sizes):
    return {name: float(size / sum(sizes.values())) for name, size in sizes.items()}


def exact_errors(model, x):
    weights = {name: getattr(model, name).weight.detach().cpu() for name in GAINS}
    x = x.cpu()
    return {
        name: GAINS[name]
        * (rounded(x, "fp8") @ rounded(w, "fp8", "weight").T - x.double() @ w.double().T)
        for name, w in weights.items()
    }


def test_a_share_is_a_layers_part_of_the_error_in_the_output(device, x):
    model = converted(Branches(), device)
    rows = lineal.diagnose(model, x)

    exact = normalised({n: e.square().sum() for n, e in exact_errors(model, x).items()})
    assert [row.name for row in rows] == list(GAINS)
    assert shares(rows) == pytest.approx(exact, rel=0.15)
    assert repr(rows).splitlines()[2].split() == ["loud", f"{rows[0].share:.1%}"]
    assert lineal.diagnose(model, x=x) == rows


def test_logits_count_by_their_kl_divergence(device, x):
    model = Branches(lambda parts: {"logits": sum(parts)})
    # A change that all logits share moves no probability.
    model.loud.weight.data[:] = model.loud.weight.data[0].clone()
    log_p = model(x.cpu())["logits"].detach().double().log_softmax(-1)
    rows = lineal.diagnose(converted(model, device), x)

    errors = exact_errors(model, x)
    exact = {
        n: (log_p.exp() * (log_p - (log_p + e).log_softmax(-1))).sum() for n, e in errors.items()
    }
    assert shares(rows) == pytest.approx(normalised(exact), rel=0.15, abs=1e-3)
    assert rows[-1].name == "loud" and "KL divergence" in repr(rows)


@dataclass(slots=True)
class Result:
    value: torch.Tensor


@pytest.mark.parametrize(
    "wrap",
    [
        lambda y: (None, [y.argmax(), {"text": "a", 1: y}], y),
        Result,
        lambda y: SimpleNamespace(inner=torch.distributions.Normal(y, 1e3)),
        lambda y: torch.complex(y, y),
        lambda y: nn.functional.pad(y, (0, 1), value=-math.inf),
        lambda y: y.mul_(1e-4).half(),
    ],
)
def test_the_output_may_have_any_structure(device, x, wrap):
    rows = lineal.diagnose(converted(Branches(lambda parts: wrap(sum(parts))), device), x)
    assert [row.share for row in rows] == pytest.approx([9 / 14, 4 / 14, 1 / 14], rel=0.2)


def test_each_output_counts_by_its_relative_error(device, x):
    rows = lineal.diagnose(converted(Branches(tuple), device), x)
    assert [row.share for row in rows] == pytest.approx([1 / 3] * 3, rel=0.2)


def test_the_calls_of_one_layer_add_up(device, x):
    class Repeating(Branches):
        def forward(self, x):
            return sum(self.loud(x.roll(step, 1)) for step in range(3)) + self.quiet(x)

    rows = lineal.diagnose(converted(Repeating(), device), x)
    assert shares(rows) == pytest.approx({"loud": 0.75, "quiet": 0.25, "middling": 0}, rel=0.2)
    assert "never called" in rows[-1].note


def test_a_frozen_layer_answers_only_for_its_input_and_says_so(device, x):
    model = converted(Branches(), device)
    model.quiet.recipe = model.middling.recipe = lineal.Recipe(weight_only=True)
    lineal.freeze(model.loud), lineal.freeze(model.quiet)
    rows = lineal.diagnose(model, x)

    assert shares(rows) == pytest.approx({"loud": 9 / 13, "middling": 4 / 13, "quiet": 0}, rel=0.2)
    assert ["frozen" in row.note for row in rows] == [True, False, True]
    assert "none is ranked" in repr(lineal.diagnose(model.quiet, x))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_sparse_model_that_was_made_in_inference_mode_ranks_as_its_dense_twin(device, x, frozen):
    dense = Branches().to(device)
    dense.loud.weight.data[:16, :16] = 0
    change = lineal.freeze if frozen else lambda model: model
    with torch.inference_mode():
        sparse = nn.Sequential(nn.LayerNorm(WIDTH, device=device), copy.deepcopy(dense))
        change(lineal.sparse.sparsify(lineal.convert(sparse), 16))
        found = [row.share for row in lineal.diagnose(sparse, x.clone())]
        assert torch.is_inference_mode_enabled() and not torch.is_grad_enabled()
    twin = change(converted(nn.Sequential(nn.LayerNorm(WIDTH), dense), device))
    assert found == pytest.approx([row.share for row in lineal.diagnose(twin, x)], rel=0.02)


@pytest.mark.parametrize(
    "call",
    [
        lambda inner, x: checkpoint(inner, x, use_reentrant=True),
        lambda inner, x: checkpoint(inner, x, use_reentrant=False),
        lambda inner, x: torch.no_grad()(inner)(x),
        lambda inner, x: torch.compile(inner, backend="eager", fullgraph=True)(x),
    ],
    ids=["reentrant", "checkpoint", "no_grad", "compiled"],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_way_in_which_a_block_is_called_changes_nothing(device, tokens, call):
    class Caller(nn.Sequential):
        def forward(self, tokens, call):
            return call(self[1], self[0](tokens))

    inner = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(), nn.ReLU(True), Branches())
    model = converted(Caller(nn.Embedding(VOCABULARY, WIDTH), inner), device)
    expected = shares(lineal.diagnose(model, tokens, nn.Module.__call__))
    assert min(expected.values()) > 0
    assert shares(lineal.diagnose(model, tokens, call)) == pytest.approx(expected)


def test_torchs_encoder_is_ranked_in_eval_mode_with_padding(device, x):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True)
    model = converted(nn.TransformerEncoder(layer, 1), device).eval()
    padding = torch.arange(8, device=device) >= torch.tensor([[8], [5]], device=device)
    rows = lineal.diagnose(model, x[:16].view(2, 8, -1), src_key_padding_mask=padding)
    assert len(rows) == 2 and rows[1].share > 0.1 and torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_its_gradients_the_inputs_and_the_random_state_stay(device, x, fails):
    class Stateful(nn.Sequential):
        def forward(self, x, notes, lock):
            self.calls, self.seen = self.calls + 1, [*self.seen, random.random()]
            self.history.append(numpy.random.rand())
            notes.append(self.count.add_(1))
            y = super().forward(x.mul_(2))
            return y[len(y)] if fails and torch.is_grad_enabled() else y

    def state():
        generator = torch.cuda if x.is_cuda else torch
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
        return (
            [tensor.tolist() for tensor in (*tensors, x, model.count, generator.get_rng_state())],
            [(id(p), p.requires_grad, p._version) for p in (*model.parameters(), *model.buffers())],
            [
                (m.training, len(m._forward_hooks), len(m._forward_pre_hooks))
                for m in model.modules()
            ],
            (repr(model), model.calls, [*model.seen], [*model.history], [*notes], x.grad),
            (random.getstate(), numpy.random.get_state()[2]),
        )

    model = converted(Stateful(Branches(), nn.BatchNorm1d(WIDTH), nn.Dropout()), device)
    model.calls, model.seen, model.history, model.count, notes = 0, [], [], torch.zeros(1), []
    model[1](model[0](x)).square().sum().backward()
    pending, before = model[0](x).square().sum(), state()
    if fails:
        with pytest.raises(IndexError):
            lineal.diagnose(model, x, notes, threading.Lock())
    else:
        assert lineal.diagnose(model, x, notes, threading.Lock())[0].name == "0.loud"
    assert state() == before
    pending.backward()


def test_a_cache_is_neither_filled_nor_counted_as_output(device, tokens):
    model = converted(tiny_model(num_hidden_layers=1), device).model
    cache = model(tokens, use_cache=True).past_key_values
    keys = cache.layers[0].keys
    rows = lineal.diagnose(model, tokens[:, :4], None, None, cache, use_cache=True)

    assert cache.layers[0].keys is keys and cache.get_seq_length() == 16
    model.register_forward_hook(lambda _, args, output: output.last_hidden_state)
    assert lineal.diagnose(model, tokens[:, :4], None, None, cache, use_cache=True) == rows


def test_fused_and_adapted_layers_rank_as_the_plain_ones_and_stay_fused(device, tokens):
    peft = pytest.importorskip("peft")
    from lineal.integrations.peft import adapt

    adapters = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    plain = peft.get_peft_model(converted(tiny_model(num_hidden_layers=1), device), adapters)
    fused = lineal.fuse(adapt(copy.deepcopy(plain)))
    before, expected = lineal.explain(fused), shares(lineal.diagnose(plain, tokens))

    assert len(expected) == 7 and min(expected.values()) > 0
    assert shares(lineal.diagnose(fused, tokens)) == pytest.approx(expected, rel=0.1)
    assert lineal.explain(fused) == before


@pytest.mark.parametrize("frozen", [False, True])
def test_a_module_of_experts_is_one_row_whose_name_skip_takes(device, tokens, frozen):
    plain = tiny_model("mixtral", num_local_experts=4, num_hidden_layers=1).to(device)
    plain.model.layers[0].self_attn.o_proj.weight.data.zero_()
    model = lineal.convert(copy.deepcopy(plain))
    rows = lineal.diagnose(lineal.freeze(model) if frozen else model, tokens)

    assert len(rows) == 5 and (rows[0].name, rows[0].share) == ("model.layers.0.mlp.experts", 1)
    assert len(lineal.diagnose(lineal.convert(plain, skip=rows[0].name), tokens)) == 4


@pytest.mark.parametrize(
    ("damage", "name", "note"),
    [
        (lambda model, x: model[1].middling.weight.data[0].fill_(math.inf), "1.middling", "NaN"),
        (lambda model, x: model[0].bias.data.fill_(math.nan), "0", "NaN"),
        (lambda model, x: setattr(model[1], "finish", lambda parts: parts[0].sqrt()), "1", "NaN"),
        (lambda model, x: x[3].fill_(math.nan), "", "the batch has one"),
    ],
)
def test_the_first_module_with_a_nan_is_named(device, x, damage, name, note):
    model = converted(nn.Sequential(nn.LayerNorm(WIDTH), Branches(), nn.Linear(WIDTH, 8)), device)
    damage(model, x)
    first, *others = lineal.diagnose(model, x)
    assert (first.name, first.share) == (name, 1) and note in first.note
    assert {row.share for row in others} == {0}


def test_what_the_gradient_cannot_tell_is_said(device, x):
    model = converted(Branches(lambda y: (y[0].detach() + y[1], y[2].square().sqrt())), device)
    x[0] = 0
    notes = {row.name: row.note for row in lineal.diagnose(model, x)}
    assert "no gradient" in notes["loud"] and "left out" in notes["quiet"]
    assert notes["middling"] == ""


def test_what_cannot_be_diagnosed_is_refused_with_the_cure(device, x):
    with pytest.raises(ValueError, match=r"call lineal\.convert"):
        lineal.diagnose(Branches(), x)
    with pytest.raises(ValueError, match="returns scores or features"):
        lineal.diagnose(converted(Branches(lambda parts: sum(parts).argmax()), device), x)
    with pytest.raises(ValueError, match="run the model once"):
        lineal.diagnose(converted(nn.Sequential(Branches(), nn.LazyLinear(8)), device), x)
