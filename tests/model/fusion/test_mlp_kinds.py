"""MLPs with a merged gate, with none, and with layers that lie deeper or have modules after."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from fusion_support import (
    HIDDEN,
    WIDTH,
    Mlp,
    assert_alike,
    assert_near,
    assert_trains_alike,
    count_calls,
    inputs,
    notes,
    step,
    twins,
)
from support import BF16, assert_same_bits, rounded
from torch import nn

import lineal


class Merged(nn.Module):
    def __init__(self, hidden=HIDDEN, bias=False):
        super().__init__()
        self.down, self.both = nn.Linear(hidden, WIDTH, bias), nn.Linear(WIDTH, 2 * hidden, bias)

    def forward(self, x):
        gate, up = self.both(x).chunk(2, dim=-1)
        return self.down(up * F.silu(gate))


class UpFirst(Merged):
    def forward(self, x):
        up, gate = self.both(x).chunk(2, dim=-1)
        return self.down(up * F.silu(gate))


def plain(*middle, after=()):
    up, down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
    return nn.Sequential(up, *(middle or [nn.GELU()]), down, *after)


class Opening(Mlp):
    def __init__(self):
        super().__init__()
        del self.down

    def forward(self, x):
        return self.act(self.gate(x)) * self.up(x)


class PostNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.opening, self.down, self.norm = Opening(), nn.Linear(HIDDEN, WIDTH), nn.RMSNorm(WIDTH)

    def forward(self, x):
        return self.feed_forward_chunk(x.flip(0))

    def feed_forward_chunk(self, x):
        return self.norm(x + self.down(self.opening(x)))


KINDS = {
    "merged": Merged,
    "merged, ragged, with biases": lambda: Merged(131, True),
    "plain": plain,
    "plain, with dropout after": lambda: plain(after=[nn.Dropout(0.5)]),
    "plain, with a norm before": lambda: nn.Sequential(nn.LayerNorm(WIDTH), *plain()),
    "in a method, with a residual and a norm": PostNorm,
}


def seeded(model):
    return lambda x: (torch.manual_seed(0), model(x))[1]


@pytest.mark.parametrize("format", ["fp8", "fp8-block"])
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_fused_and_trains_as_its_layers_do(kind, format, device, monkeypatch):
    (fused, twin), x = twins(KINDS[kind](), device, format), inputs(device).view(2, -1, WIDTH)
    assert all("of a fused" in note for note in notes(fused).values())
    expected, counts = step(twin, x, seeded(twin)), count_calls(monkeypatch)
    got = step(fused, x, seeded(fused))
    assert (counts["gated"], counts["gradients"], counts["written"]) == (1, 1, 0)
    assert_alike(got[0], expected[0])
    assert_alike(got, expected, exact="norm" not in kind)


@pytest.mark.parametrize("kind", ["merged", "plain"])
def test_it_follows_the_documented_numerics_in_float64(kind, device):
    (fused, _), x = twins(KINDS[kind](), device), inputs(device)
    down, up = (fused.down, fused.both) if kind == "merged" else (fused[2], fused[0])

    def product(a, layer):
        y = rounded(a, "fp8") @ rounded(layer.weight, "fp8").T
        return (y if layer.bias is None else y + layer.bias).to(BF16).double()

    wide = product(x, up)
    if kind == "merged":
        hidden = F.silu(wide[:, :HIDDEN]).to(BF16) * wide[:, HIDDEN:]
    else:
        hidden = F.gelu(wide)
    assert_near(fused(x), product(hidden.to(BF16), down).to(BF16), 0.01)


@pytest.mark.parametrize(
    "model", [UpFirst, lambda: plain(nn.ReLU()), lambda: plain(nn.GELU(), nn.Dropout(0.5))]
)
def test_a_near_miss_keeps_its_own_forward(model, device):
    fused, twin = twins(nn.Sequential(model(), nn.RMSNorm(WIDTH)), device)
    assert all(note.startswith("not fused as an MLP") for note in notes(fused).values())
    x = inputs(device)
    assert_same_bits(seeded(fused[0])(x), seeded(twin[0])(x))


def negate(*arguments):
    return -arguments[-1]


CHANGES = {
    "opening has a hook": lambda model, _: model.opening.register_forward_hook(negate),
    "opening.up has a hook": lambda model, _: model.opening.up.register_forward_hook(negate),
    "forward has changed": lambda _, patch: patch.setattr(Opening, "forward", lambda m, x: m.up(x)),
    "feed_forward_chunk has changed": lambda _, patch: patch.setattr(
        PostNorm, "feed_forward_chunk", negate
    ),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_below_the_module_takes_effect(reason, device, monkeypatch):
    (fused, twin), x = twins(PostNorm(), device), inputs(device)
    for model in (fused, twin):
        CHANGES[reason](model, monkeypatch)
    assert reason in notes(fused)["down"]
    assert_alike(fused(x), twin(x))


def test_a_module_after_it_is_really_called(device):
    (fused, twin), x = twins(PostNorm(), device), inputs(device)
    fused.norm.register_forward_hook(negate)
    assert "of a fused" in notes(fused)["down"]
    assert_alike(fused(x), -twin(x))


def test_a_sequence_may_be_sliced_extended_and_pickled(device):
    (fused, twin), x = twins(plain(), device), inputs(device)
    assert_same_bits(fused[:2](x), twin[:2](x))
    assert notes(pickle.loads(pickle.dumps(fused))) == notes(fused)
    assert_trains_alike(fused.append(nn.Tanh()), twin.append(nn.Tanh()), x)


def test_adapters_run_inside_it(device):
    peft = pytest.importorskip("peft")
    adapt, models = pytest.importorskip("lineal.integrations.peft").adapt, []
    for model in twins(nn.Sequential(Merged(), plain()), device, frozen=True):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        models.append(adapt(peft.get_peft_model(model, config)))
    assert sum("of a fused" in str(note) for note in notes(models[0]).values()) == 4
    assert_trains_alike(*models, inputs(device), exact=False)


@pytest.mark.usefixtures("fresh_compiler")
def test_it_compiles_as_one_graph(device):
    (fused, _), x = twins(nn.Sequential(PostNorm(), Merged(), plain()), device), inputs(device)
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    assert_alike(step(fused, x, compiled), step(fused, x), exact=False)


def published(kind):
    """A block of that library's, and the layers that are its MLP."""
    if kind == "diffusers":
        attention = pytest.importorskip("diffusers.models.attention")
        return attention.BasicTransformerBlock(WIDTH, 2, 64, activation_fn="gelu-approximate"), "ff"
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    sizes |= {"intermediate_size": HIDDEN, "num_key_value_heads": 2, "image_size": 32}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    return model, {"bert": "0.output", "distilbert": "ffn"}.get(kind, "mlp")


@pytest.mark.parametrize("kind", ["phi3", "glm4", "gpt2", "bert", "distilbert", "vit", "diffusers"])
def test_the_mlps_and_norms_of_published_models_are_fused(kind, device):
    model, part = published(kind)
    fused, twin = twins(model.eval(), device)
    found = [note for name, note in notes(fused).items() if part in name]
    if not found:
        pytest.skip("this transformers has the MLP in two modules, within a longer forward")
    assert all("of a fused" in note for note in found)
    assert set(lineal.explain(fused).norms.values()) == {None}
    x = torch.randint(64, (2, 40), device=device)
    if kind in ("vit", "diffusers"):
        x = torch.randn((8, 3, 32, 32) if kind == "vit" else (2, 40, WIDTH)).to(device, BF16)
    # GPT-2's own GELU rounds after each of its steps.
    assert_alike(fused(x)[0], twin(x)[0], exact=kind != "gpt2")
