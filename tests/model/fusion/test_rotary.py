"""Which rotary embeddings `fuse` takes, and that they stay those of the model as it is now."""

import copy
import functools
import pickle

import pytest
import rotary_support
import torch
from fusion_support import NORMS, RoundFirst, assert_alike
from rotary_support import (
    Attention,
    attention_twins,
    count_rotations,
    inputs,
    rotary_lines,
    swapped,
    whole,
)
from support import BF16
from torch import nn
from torch.utils.checkpoint import checkpoint

from lineal.core.norm_reference import RMS_FORMS

FUSED = "1 of 1 rotary embeddings fused"
WITH_NORMS = f"{FUSED}, 1 with the norms of queries and keys"
pytestmark = pytest.mark.filterwarnings("ignore:fuse changed no module")


def step(model, x, *tables):
    x = x.detach().requires_grad_()
    y = model(x, *tables)
    return [y, *torch.autograd.grad(y, [x, *model.parameters()], x.detach().to(y.dtype))]


def assert_turns_alike(fused, plain, given):
    got, expected = fused.turned(*given), plain.turned(*given)
    assert_alike(got, expected)
    assert [x.stride() for x in got] == [x.stride() for x in expected]


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("whole", 16),
        ("sine_first", 16),
        ("in_part", 8),
        ("narrowed", 16),
        ("adjacent_in_fp32", 16),
        ("adjacent_by_pairs", 16),
    ],
)
def test_it_gives_the_bits_dtypes_and_strides_of_the_function(name, columns, device, monkeypatch):
    monkeypatch.setattr(rotary_support, "embed", getattr(rotary_support, name))
    (fused, plain), seen = attention_twins(Attention(), device), count_rotations(monkeypatch)
    x, cos, sin = inputs(device, columns, batch=1)
    assert_turns_alike(fused, plain, (x, cos, sin))
    assert_turns_alike(fused, plain, (x, cos.float() * 1.1, sin.float() * 1.1))
    assert_alike(step(fused, x, cos, sin), step(plain, x, cos, sin))
    assert (seen, rotary_lines(fused)) == (["none"] * 3, [FUSED])


@pytest.mark.parametrize("form", RMS_FORMS)
@pytest.mark.parametrize("autocast", [False, True])
def test_the_norms_run_in_its_kernel(form, autocast, device, monkeypatch):
    dtype = torch.float32 if autocast else BF16
    fused, plain = attention_twins(Attention(norm=NORMS[form]), device, dtype)
    given, seen = inputs(device, dtype=dtype), count_rotations(monkeypatch)
    with torch.autocast(device.type, BF16, enabled=autocast):
        assert_turns_alike(fused, plain, given)
        assert_alike(step(fused, *given), step(plain, *given), exact=False)
    assert seen == ["none" if autocast and form == "round-last" else form] * 2
    assert rotary_lines(fused) == [WITH_NORMS]


def clamped(q, k, cos, sin):
    return whole(q.clamp(max=1e4), k, cos, sin)


def cut_short(q, k, cos, sin):
    return whole(q[..., :4096], k, cos, sin)


def skips_long_ones(q, k, cos, sin):
    return (q, k) if q.shape[2] > 4096 else whole(q, k, cos, sin)


def skips_fp16(q, k, cos, sin):
    return (q, k) if q.dtype is torch.float16 else whole(q, k, cos, sin)


def takes_the_table_s_dtype(q, k, cos, sin):
    first, second = whole(q, k, cos, sin)
    return first.to(cos.dtype), second.to(cos.dtype)


CALLS = []


def counts_its_calls(q, k, cos, sin):
    CALLS.append(q)
    return whole(q, k, cos, sin)


def rope(q, k, cos, sin):
    raise NotImplementedError


class Named(Attention):
    def forward(self, x, cos, sin):
        return rope(self.q(x), self.k(x), cos, sin)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (clamped, "is not exactly a known rotary embedding"),
        (cut_short, "is not exactly a known rotary embedding"),
        (skips_fp16, "is not exactly a known rotary embedding"),
        (takes_the_table_s_dtype, "is not exactly a known rotary embedding"),
        (skips_long_ones, "depends on a tensor's values or shape"),
        (counts_its_calls, "depends on CALLS"),
    ],
)
def test_any_other_function_is_left_alone(function, reason, device, monkeypatch):
    monkeypatch.setitem(globals(), "rope", function)
    count, line = rotary_lines(attention_twins(Named(), device)[0])
    assert count == "0 of 1 rotary embeddings fused"
    assert line.startswith(f"the rotary embedding is not fused in (root): rope {reason}")


class Reread(Attention):
    def forward(self, x, cos, sin, attends=False):
        q = self.q_norm(self.q(x).unflatten(-1, (-1, 16))).transpose(1, 2)
        k = self.k_norm(self.k(x).view(2, 5, -1, 16)).transpose(1, 2)
        before = q
        q, k = whole(q, k, cos, sin)
        return q + before, k


class Kept(Attention):
    def forward(self, x, cos, sin, attends=False):
        q = self.q_norm(self.q(x).view(2, 5, -1, 16)).transpose(1, 2)
        k = self.k_norm(self.k(x).view(2, 5, -1, 16)).transpose(1, 2)
        turned, k = whole(q, k, cos, sin)
        return turned + q, k


class Overwritten(Attention):
    def forward(self, x, cos, sin, attends=False):
        raw = self.q(x).view(2, 5, -1, 16).clone()
        q = self.q_norm(raw).transpose(1, 2)
        k = self.k_norm(self.k(x).view(2, 5, -1, 16)).transpose(1, 2)
        raw[0] = 0
        q, k = whole(q, k, cos, sin)
        return q, k


class Optional(Attention):
    def forward(self, x, cos, sin, attends=False):
        q = self.q_norm(self.q(x).view(2, 5, -1, 16)).transpose(1, 2)
        k = self.k_norm(self.k(x).view(2, 5, -1, 16)).transpose(1, 2)
        if cos is not None:
            q, k = whole(q, k, cos, sin)
        return q, k


@pytest.mark.parametrize("kind", [Reread, Kept, Overwritten, Optional])
def test_norms_do_not_wait_where_that_could_show(kind, device, monkeypatch):
    (fused, plain), seen = (
        attention_twins(kind(norm=RoundFirst), device),
        count_rotations(monkeypatch),
    )
    assert_turns_alike(fused, plain, inputs(device))
    assert seen == ["none"]
    assert rotary_lines(fused)[1].endswith("their results do not go straight to the embedding")


def hook(model):
    model.k_norm.register_forward_hook(lambda module, given, y: y * 2)


def other_eps(model):
    model.q_norm.eps = 1.0


def other_norm(model):
    model.q_norm = nn.Tanh()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (hook, "k_norm has a hook"),
        (other_eps, "q_norm runs its own forward"),
        (other_norm, "q_norm is not fused"),
    ],
)
def test_a_changed_norm_runs_apart(change, reason, device, monkeypatch):
    fused, plain = attention_twins(Attention(norm=RoundFirst), device)
    change(fused), change(plain)
    seen = count_rotations(monkeypatch)
    assert_turns_alike(fused, plain, inputs(device))
    apart = f"the norms run apart from the rotary embedding in (root): {reason}"
    assert (seen, rotary_lines(fused)) == (["none"], [FUSED, apart])


@pytest.mark.parametrize(
    ("norm", "reason"),
    [
        (RoundFirst, "they differ in form or eps"),
        (nn.LayerNorm, "q_norm is not an RMSNorm with a weight"),
        (functools.partial(nn.RMSNorm, elementwise_affine=False), "RMSNorm with a weight"),
    ],
)
def test_other_norms_run_apart(norm, reason, device):
    model = Attention(norm=norm)
    other_eps(model)
    fused, plain = attention_twins(model, device)
    assert_turns_alike(fused, plain, inputs(device))
    assert rotary_lines(fused)[1].endswith(reason)


@pytest.mark.parametrize(
    ("name", "value"),
    [("embed", rotary_support.adjacent_in_fp32), ("swapped", lambda x: -swapped(x))],
)
def test_it_follows_a_global_that_is_bound_anew(name, value, device, monkeypatch):
    fused, plain = attention_twins(Attention(norm=RoundFirst), device)
    monkeypatch.setattr(rotary_support, name, value)
    assert_turns_alike(fused, plain, inputs(device))
    assert rotary_lines(fused)[1].endswith(f"{name} has changed; call lineal.fuse again")


def test_it_follows_code_that_is_reloaded(device, monkeypatch):
    fused, _ = attention_twins(Attention(), device)
    monkeypatch.setattr(Attention.forward, "__code__", (lambda *given: "new").__code__)
    assert fused(*inputs(device)) == "new"
    assert rotary_lines(fused)[1].endswith("has other code now; call lineal.fuse again")


def test_a_forward_is_not_copied_from_a_file_that_has_changed(device, tmp_path):
    text = "def forward(self, q, k, cos, sin):\n    return rope(q, k, cos, sin)\n"
    (path := tmp_path / "edited.py").write_text(text.replace("rope(q, k", "rope(k, q"))
    exec(compile(text, path, "exec"), names := {"rope": whole})
    fused, _ = attention_twins(
        type("Edited", (Attention,), {"forward": names["forward"]})(), device
    )
    assert rotary_lines(fused)[1].endswith("cannot be read, or has changed")


def doubled(forward):
    @functools.wraps(forward)
    def wrapper(*given, **named):
        return [x * 2 for x in forward(*given, **named)]

    return wrapper


class Decorated(Attention):
    @doubled
    def forward(self, x, cos, sin, *, attends=False, size=16):
        super().extra_repr()
        q, k = (layer(x).view(2, 5, -1, size).transpose(1, 2) for layer in (self.q, self.k))
        return whole(q, k, cos, sin)


def test_decorators_defaults_and_closures_stay_in_effect(device, monkeypatch):
    (fused, plain), seen = attention_twins(Decorated(), device), count_rotations(monkeypatch)
    assert_turns_alike(fused, plain, inputs(device))
    assert seen == ["none"]


def test_only_the_given_model_and_its_copies_are_fused(device, monkeypatch):
    before = dict(vars(rotary_support)), dict(vars(Attention))
    fused, plain = attention_twins(Attention(norm=RoundFirst), device)
    assert before == (vars(rotary_support), vars(Attention))
    seen = count_rotations(monkeypatch)
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert_turns_alike(twin, plain, inputs(device))
    assert (seen, rotary_lines(plain)) == (["round-first"] * 2, [])


def test_tables_get_their_gradients_from_the_model_s_own_code(device):
    x, cos, sin = inputs(device)
    found = [
        torch.autograd.grad(model(x, cos.requires_grad_(), sin).sum(), cos)
        for model in attention_twins(Attention(norm=RoundFirst), device)
    ]
    assert_alike(*found)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_gradients(reentrant, device):
    (fused, _), (x, *tables) = attention_twins(Attention(norm=RoundFirst), device), inputs(device)
    y = checkpoint(fused, x.requires_grad_(), *tables, use_reentrant=reentrant)
    y.backward(x.detach())
    assert_alike([y, x.grad, *(p.grad for p in fused.parameters())], step(fused, x, *tables))


def tiny(kind, **settings):
    pytest.importorskip("transformers")
    from tiny_model import tiny_model

    model = tiny_model(kind, num_hidden_layers=1, pad_token_id=0, **settings)
    for name, weight in model.named_parameters():
        if "norm" in name:
            nn.init.uniform_(weight, 0.5, 1.5)
    return model


@pytest.mark.parametrize(
    ("kind", "settings", "form"),
    [
        ("qwen3", {"head_dim": 32}, "round-first"),
        ("gemma3_text", {"head_dim": 32}, "one-plus"),
        ("phi3", {"partial_rotary_factor": 0.5}, "none"),
        ("glm", {"head_dim": 32}, "none"),
        ("ernie4_5", {"head_dim": 32}, "none"),
        ("gpt_oss", {"head_dim": 32, "num_local_experts": 2, "num_experts_per_tok": 1}, "none"),
    ],
)
def test_transformers_models_decode_alike(kind, settings, form, device, monkeypatch):
    models, seen = attention_twins(tiny(kind, **settings), device), count_rotations(monkeypatch)
    tokens, logits = torch.randint(1, 256, (2, 7)).to(device), []
    greedy = {"min_new_tokens": 2, "max_new_tokens": 2, "do_sample": False}
    for model in models:
        with torch.inference_mode():
            made = model.generate(
                tokens, **greedy, output_logits=True, return_dict_in_generate=True
            )
        logits.append(made.logits)
    assert_alike(*logits)
    assert seen == [form] * 2


def test_a_kernel_from_the_hub_keeps_its_place(device, monkeypatch):
    models = attention_twins(tiny("llama"), device)
    for model in models:
        wrappers = vars(model.model.layers[0].self_attn).get("_kernel_funcs")
        if not wrappers:
            pytest.skip("this transformers keeps no kernels for each module")
        (wrapper,) = wrappers.values()
        wrapper.forward = (lambda self, q, k, cos, sin: (q, -k)).__get__(wrapper)
    tokens = torch.randint(1, 256, (2, 7)).to(device)
    assert_alike(*(model(tokens).logits for model in models))
    assert rotary_lines(models[0])[1].endswith("has a hook, or a kernel from the hub")
