"""`fuse(model, loss=True)` against the same model without it."""

import copy
import gc
import pickle
import weakref
from collections import namedtuple
from contextlib import nullcontext
from dataclasses import make_dataclass

import pytest
import ranks
import torch
import torch.nn.functional as F
from fusion_support import notes
from parallel.blocks import gradients, line
from support import BF16
from torch import nn
from torch.distributed.fsdp import fully_shard

import lineal

transformers = pytest.importorskip("transformers")
from tiny_model import tiny_model  # noqa: E402

FUSED = "fused with the loss"


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


class Speller(nn.Module):
    """A language model of the user's own, whose `tail` takes logits and labels to a loss."""

    def __init__(self, tail=cross_entropy):
        super().__init__()
        self.embedding, self.lm_head = nn.Embedding(48, 32), nn.Linear(32, 48)
        self.tail, self.calls = tail, 0

    def forward(self, tokens, labels=None):
        self.calls += 1
        logits = self.lm_head(self.embedding(tokens))
        return logits if labels is None else (self.tail(logits, labels), logits)


class Heir(Speller):
    def forward(self, tokens, labels=None):
        return super().forward(tokens, labels)


def twins(model, device):
    plain = copy.deepcopy(model.to(device))
    return lineal.fuse(model, loss=True), plain


def batch(device, length=12):
    tokens = torch.randint(48, (2, length)).to(device)
    return tokens, tokens.masked_fill(tokens % 5 == 0, -100)


def assert_trains_alike(fused, plain, tokens, labels, tolerance=1e-4, **options):
    """Returns the fused model's output."""
    results = []
    for model in (plain, fused):
        model.zero_grad()
        torch.manual_seed(1)
        output = model(tokens, labels=labels, **options)
        output[0].backward()
        results.append({"loss": output[0], **gradients(model)})
    assert results[0].keys() == results[1].keys()
    for name, theirs in results[0].items():
        ours = results[1][name]
        assert ours.dtype == theirs.dtype
        assert (ours - theirs).float().norm() <= tolerance * theirs.float().norm() + 1e-7, name
    return output


def assert_no_logits(output):
    with pytest.raises(RuntimeError, match=r"never made.*without labels.*loss=False"):
        output[1].argmax(-1)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", {"final_logit_softcapping": 2.0, "head_dim": 32}),
        ("granite", {"logits_scaling": 3.0}),
        ("cohere", {"logit_scale": 0.3}),
        ("mixtral", {"num_local_experts": 2, "output_router_logits": True}),
    ],
)
def test_a_model_trains_as_before_with_what_it_does_to_its_logits(kind, settings, device):
    fused, plain = twins(tiny_model(kind, num_hidden_layers=1, **settings), device)
    tokens, labels = batch(device, 300 if kind == "gemma2" else 12)
    output = assert_trains_alike(fused, plain, tokens, labels)
    assert notes(fused)["lm_head"] == FUSED
    with pytest.raises(RuntimeError, match="never made"):
        output.logits.sum()
    torch.testing.assert_close(fused(tokens).logits, plain(tokens).logits, rtol=1e-4, atol=1e-4)


def test_the_options_of_a_call_keep_their_meaning(device):
    fused, plain = twins(tiny_model(num_hidden_layers=1), device)
    tokens, labels = batch(device)
    for given, options in [
        (labels, {"num_items_in_batch": torch.tensor(100), "return_dict": False}),
        (labels, {"shift_labels": labels.flip(1)}),
        (labels[:, -4:], {"logits_to_keep": 4}),
        (tokens, {"ignore_index": int(tokens[0, 3])}),
    ]:
        assert_no_logits(assert_trains_alike(fused, plain, tokens, given, **options))
    for model in (fused, plain):
        model.loss_function = lambda logits, labels, **_: 2 * cross_entropy(logits, labels)
    assert_no_logits(assert_trains_alike(fused, plain, tokens, labels))


def masked(logits, labels):
    view = logits.flatten(0, 1)
    halved = logits / 2
    logits[..., 0] = -3
    return F.cross_entropy(view, labels.flatten()) + cross_entropy(halved, labels)


def with_accuracy(logits, labels):
    with torch.no_grad():
        accuracy = (logits.float().argmax(-1) == labels).sum()
    return cross_entropy(logits, labels) + accuracy


@pytest.mark.parametrize(
    ("tail", "use"),
    [
        (lambda z, y: cross_entropy(z[..., :-1, :].contiguous(), y[:, 1:]), None),
        (lambda z, y: cross_entropy(3 * F.tanh(z.to(z.device)[:, 2:] / -2), y[:, 2:]), None),
        (lambda z, y: cross_entropy(z, y, reduction="none").square().sum(), None),
        (lambda z, y: cross_entropy(z, y) + cross_entropy(z * 2, y, reduction="sum"), None),
        (lambda z, y: cross_entropy(z.tanh().tanh(), y), "tanh"),
        (lambda z, y: cross_entropy(z.to(BF16).float(), y), "to"),
        (lambda z, y: cross_entropy(z[..., :32], y.clamp_max(31)), "__getitem__"),
        (lambda z, y: F.cross_entropy(z.view(-1, 32), y.new_zeros(36)), "view"),
        (lambda z, y: cross_entropy(y[..., None].sin() * z, y), "mul"),
        (lambda z, y: cross_entropy(z, y, label_smoothing=0.1), "cross_entropy"),
        (lambda z, y: cross_entropy(z, y) + z.logsumexp(-1).mean(), "logsumexp"),
        (masked, "__setitem__"),
        (with_accuracy, "float"),
    ],
)
def test_any_use_of_the_logits_is_right_and_explain_names_one_that_made_them(tail, use, device):
    fused, plain = twins(Speller(tail), device)
    tokens, labels = batch(device)
    with pytest.warns(UserWarning, match="is not fused with the loss") if use else nullcontext():
        output = assert_trains_alike(fused, plain, tokens, labels)
    if use is None:
        assert_no_logits(output)
        assert notes(fused)["lm_head"] == FUSED
    else:
        assert torch.equal(output[1], plain(tokens, labels)[1])
        assert notes(fused)["lm_head"].endswith(f"passed its logits to {use.strip('_')}")


def test_logits_that_no_loss_took_are_returned(device):
    fused, plain = twins(Speller(lambda *_: 0), device)
    tokens, labels = batch(device)
    assert torch.equal(fused(tokens, labels)[1], plain(tokens))
    assert notes(fused)["lm_head"].endswith("took no cross entropy of its logits")


def test_a_change_of_the_heads_input_before_the_loss_is_an_error(device):
    class Scribbler(Speller):
        def forward(self, tokens, labels):
            hidden = self.embedding(tokens)
            logits = self.lm_head(hidden)
            hidden += 1
            return cross_entropy(logits, labels)

    with pytest.raises(RuntimeError, match="changed its head's input in place"):
        twins(Scribbler(), device)[0](*batch(device))


def test_the_forward_sees_and_changes_the_model_itself(device):
    fused, _ = twins(Heir(), device)
    assert_no_logits(fused(*batch(device)))
    assert fused.calls == 1


def test_a_forward_that_asks_for_the_class_of_its_head_keeps_the_head(device):
    class Curious(Speller):
        def forward(self, tokens, labels):
            output = super().forward(tokens, labels)
            return output if type(self.lm_head) is nn.Linear else None

    with pytest.warns(UserWarning, match="asks for its own class or the head's"):
        assert_trains_alike(*twins(Curious(), device), *batch(device))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_gets_the_logits_of_its_call_whenever_it_reads_them(mode, device):
    fused, plain = twins(Speller(), device)
    tokens, labels = batch(device)
    with mode(), torch.autocast(device.type, BF16):
        (loss, logits), expected = fused(tokens, labels), plain(tokens, labels)
    fused.lm_head.weight.data.zero_()
    wide = logits.float()
    assert (wide.shape, wide.dtype, logits._logits._real) == ((2, 12, 48), torch.float32, None)
    torch.testing.assert_close(loss, expected[0], rtol=1e-2, atol=0)
    assert torch.equal(logits.clone(), expected[1])
    with mode():
        logits.zero_()
    assert wide.tolist() == expected[1].tolist()


@pytest.mark.parametrize("make", [namedtuple, make_dataclass])
def test_evaluation_finds_its_logits_in_other_containers(make, device):
    class Boxing(Speller):
        def forward(self, tokens, labels):
            return make("Output", ["loss", "logits"])(*super().forward(tokens, labels))

    tokens, labels = batch(device)
    with torch.no_grad():
        got, expected = (model(tokens, labels).logits for model in twins(Boxing(), device))
    assert torch.is_tensor(got) and torch.equal(got, expected)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_converted_head_computes_by_its_recipe(frozen, device):
    model = lineal.convert(Speller(), include="lm_head")
    fused, plain = twins(lineal.freeze(model) if frozen else model, device)
    with lineal.reuse_weights(fused):
        assert_no_logits(assert_trains_alike(fused, plain, *batch(device), 5e-3))


def test_a_hook_on_the_head_sees_its_logits(device):
    fused, plain = twins(Speller(), device)
    for model in (plain, fused):
        handle = model.lm_head.register_forward_hook(lambda module, x, logits: logits.sin())
    assert_trains_alike(fused, plain, *batch(device))
    with pytest.warns(UserWarning, match="lm_head is not fused with the loss: it has a hook"):
        lineal.fuse(fused, loss=True)
    handle.remove()
    assert notes(fused)["lm_head"] == FUSED


def test_copies_keep_it_and_another_fuse_undoes_it(device):
    fused, plain = twins(Speller(), device)
    tokens, labels = batch(device)
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert_no_logits(assert_trains_alike(twin, plain, tokens, labels))
    lineal.fuse(fused, loss=False)
    assert torch.equal(fused(tokens, labels)[1], plain(tokens))


def test_a_call_leaves_nothing_for_the_garbage_collector(device):
    fused, hidden = twins(Speller(), device)[0], []
    fused.embedding.register_forward_hook(lambda module, x, y: hidden.append(weakref.ref(y)))
    gc.disable()
    try:
        for records in (True, False):
            with torch.set_grad_enabled(records):
                fused(*batch(device))
        assert [reference() for reference in hidden] == [None, None]
    finally:
        gc.enable()


def test_a_model_without_a_head_or_labels_is_refused():
    with pytest.raises(ValueError, match=r"call lineal\.linear_cross_entropy"):
        lineal.fuse(lineal.Linear(16, 16), loss=True)
    with pytest.raises(TypeError, match="pass True or False"):
        lineal.fuse(Speller(), loss="yes")


def capped(logits, labels):
    logits = (torch.tanh(logits / 2.0) * 2.0).float()
    return F.cross_entropy(logits.view(-1, 48), labels.view(-1).to(logits.device))


def test_it_compiles_to_one_graph(device, fresh_compiler):
    fused, plain = twins(Speller(capped), device)
    fused.compile(backend="aot_eager", fullgraph=True)
    assert_no_logits(assert_trains_alike(fused, plain, *batch(device)))
    fused, plain = twins(Heir(), device)
    fused.compile(backend="eager", fullgraph=True)
    assert_trains_alike(fused, plain, *batch(device))
    assert "not when compiled" in notes(fused)["lm_head"]


@pytest.mark.parametrize("length", [12, 300])
def test_peft_trains_an_adapter_on_the_head_or_a_copy_of_it(length, device):
    peft = pytest.importorskip("peft")
    from lineal.integrations.peft import adapt

    tokens, labels = batch(device, length)
    for settings in (
        {"target_modules": ["lm_head"], "lora_dropout": 0.2 * (device.type == "cpu")},
        {"target_modules": ["embedding"], "modules_to_save": ["lm_head"]},
    ):
        config = peft.LoraConfig(init_lora_weights=False, **settings)
        fused = peft.get_peft_model(twins(Speller(), device)[0], config)
        plain = copy.deepcopy(fused)
        lineal.fuse(plain, loss=False)
        if "modules_to_save" in settings:
            for model in (fused, plain):
                model.lm_head.modules_to_save.default.weight.data *= 2
        else:
            assert "peft.adapt" in notes(fused)["base_model.model.lm_head.base_layer"]
            adapt(fused)
        assert_no_logits(assert_trains_alike(fused, plain, tokens, labels))
        assert FUSED in notes(fused).values()
        with fused.disable_adapter(), plain.disable_adapter():
            torch.testing.assert_close(fused(tokens, labels)[0], plain(tokens, labels)[0])


@pytest.mark.parametrize("bf16", [False, True])
def test_trainer_trains_evaluates_and_saves_as_before(bf16, device, tmp_path):
    pytest.importorskip("accelerate")
    tokens, labels = batch("cpu")
    rows = [{"input_ids": x, "labels": y, "unused": 0} for x, y in zip(tokens, labels, strict=True)]
    results = []
    for model in twins(tiny_model(num_hidden_layers=1), device):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=1,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            dataloader_pin_memory=False,
            bf16=bf16,
            use_cpu=device.type == "cpu",
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=rows,
            compute_metrics=lambda seen: {"spread": seen.predictions.std()},
        )
        loss, metrics = trainer.train().training_loss, trainer.evaluate(rows)
        saved = (tmp_path / "checkpoint-1" / "config.json").read_text()
        assert trainer.model_accepts_loss_kwargs
        assert not model.is_custom_code()
        results.append(([loss, metrics["eval_loss"], metrics["eval_spread"]], saved))
    assert results[0] == (pytest.approx(results[1][0], 1e-2 if bf16 else 1e-4), results[1][1])


def sharded(me):
    for tied, length in ((False, 12), (False, 300), (True, 12)):
        torch.manual_seed(0)
        models = twins(Speller(), me.device)
        for model in models:
            if tied:
                model.lm_head.weight = model.embedding.weight
            parts = [model.embedding, model.lm_head] if tied else model.lm_head
            fully_shard(parts, mesh=line(me), reshard_after_forward=True)
            fully_shard(model, mesh=line(me))
        torch.manual_seed(me.rank)
        tokens, labels = batch(me.device, length)
        assert_no_logits(assert_trains_alike(*models, tokens, labels))
        with torch.no_grad():
            assert torch.equal(*(model(tokens, labels)[1] for model in models))

    torch.manual_seed(0)
    models = twins(Speller(), me.device)
    for model in models:
        lineal.parallelize(model, line(me), {"lm_head": "column-gather"})
    assert_trains_alike(*models, *batch(me.device))
    assert "tensor-parallel" in notes(models[0])["lm_head"]


@ranks.at_sizes(2)
def test_a_sharded_head_gives_the_same_loss(size):
    ranks.run(sharded, size)
