import copy
import itertools

import pytest
import ranks
import torch
import transformers
from checkpoint_support import LAYER, batch_for, frozen, frozen_names, logits, relative_error, tiny
from fusion_support import Mlp, notes
from support import (
    BF16,
    assert_same_bits,
    assert_same_results,
    assert_within,
    every_format,
    held_bytes,
    rounded,
    training_step,
    varied,
    varied_layer,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import lineal
from lineal.integrations.transformers import LinealConfig
from lineal.tools.cli.main import main

peft = pytest.importorskip("peft")
adapt = pytest.importorskip("lineal.integrations.peft").adapt


def with_lora(model, targets="all-linear", *, wide=False, **options):
    """Both halves are random. `wide` keeps the adapters in fp32, as peft does by default."""
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    torch.manual_seed(0)
    return peft.get_peft_model(model, config, autocast_adapter_dtype=wide)


def lora_layer(device, recipe="fp8", **options):
    base = lineal.freeze(torch.nn.Sequential(varied_layer(recipe, device)))
    return with_lora(base, ["0"], **options)


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


@pytest.mark.parametrize("adapted", [False, True], ids=["peft", "adapt"])
@pytest.mark.parametrize("wide", [False, True], ids=["bf16", "autocast"])
def test_a_step_has_the_float64_output_and_gradients(adapted, wide, device):
    model = lora_layer(device, wide=wide)
    layer = (adapt(model) if adapted else model).base_model.model[0]
    x, dy = varied(256, 128, device=device), varied(256, 256, device=device)
    step = torch.autocast(device.type, BF16, enabled=wide)(layer.forward)
    results = training_step(step, x.view(2, 128, 128), trained(layer), dy.view(2, 128, 256))

    (data, scale, *_), scaling = layer.base_layer.weight.operand, layer.scaling["default"]
    weight = data.double() * scale
    columns = rounded(layer.base_layer.weight.T.clone(), "fp8", "weight")
    a, b = (half.detach().to(BF16).double() for half in trained(layer))
    operands = [x.double(), rounded(x, "fp8"), dy.double(), rounded(dy, "fp8"), weight, columns]
    operands += [layer.base_layer.bias.double(), a, b * scaling]

    def formulas(x, x8, dy, dy8, weight, columns, bias, a, b):
        y, dx = x8 @ weight.T + bias + x @ a.T @ b.T, dy8 @ columns.T + dy @ b @ a
        return y, dx, (dy @ b).T @ x, dy.T @ (x @ a.T) * scaling

    sizes = formulas(*(operand.abs() for operand in operands))
    for got, exact, size in zip(results, formulas(*operands), sizes, strict=True):
        assert_within(got.flatten(0, -2), exact, size * 2.0**-8)
        assert relative_error(got.flatten(0, -2), exact) < 0.01


@pytest.mark.parametrize("needs_dx", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_adapt_agrees_with_peft_on_two_adapters(dropout, needs_dx):
    plain = lora_layer("cpu", lora_dropout=dropout)
    plain.add_adapter("second", copy.deepcopy(plain.peft_config["default"]))
    plain.base_model.set_adapter(["default", "second"])
    plain.to(BF16).train()
    x, results = varied(16, 128, device="cpu").requires_grad_(needs_dx), []
    for model in (adapt(copy.deepcopy(plain)), plain):
        torch.manual_seed(0)
        y = model(x)
        results.append([y, *torch.autograd.grad(y.square().sum(), trained(model) + [x] * needs_dx)])
    assert len(results[0]) == 5 + needs_dx
    assert all(relative_error(*pair) < 0.02 for pair in zip(*results, strict=True))


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}])
def test_what_adapt_cannot_shorten_keeps_pefts_bits(options):
    plain, x = lora_layer("cpu", **options), varied(16, 128, device="cpu")
    models = adapt(copy.deepcopy(plain)), plain
    assert_same_results(*(training_step(model, x, trained(model)) for model in models))


BASES = {
    "plain": lambda model: model,
    "converted": lineal.convert,
    "frozen": frozen,
    "weight only": lambda model: frozen(model, lineal.Recipe(weight_only=True)),
}


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("options", [{}, {"wide": True}, {"lora_dropout": 0.25}], ids=str)
def test_adapt_gives_pefts_results_on_any_base(base, options, device, monkeypatch):
    plain = with_lora(
        BASES[base](Mlp().to(device, BF16)), ["gate", "up", "down"], **options
    ).train()
    ours, x = adapt(copy.deepcopy(plain)), varied(256, 128, device=device)
    if base != "plain":
        lineal.fuse(ours)
        assert notes(ours)["base_model.model.down.base_layer"] == "down of a fused silu MLP"
    # Both draw their masks from the same operator.
    dropout = lambda x, p, *_: torch.native_dropout(x, p, True)[0]  # noqa: E731
    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
    results = []
    for model in (ours, plain):
        torch.manual_seed(0)
        results.append(training_step(model, x, trained(model)))
    assert len(results[0]) == 8
    for got, expected in zip(*results, strict=True):
        assert got.dtype == expected.dtype
        assert relative_error(got, expected) < (0.01 if base in ("plain", "weight only") else 0.06)


def test_a_base_that_is_not_frozen_trains_and_merges_beside_its_adapter():
    model = adapt(with_lora(torch.nn.Sequential(varied_layer("fp8", "cpu")), ["0"], wide=True))
    layer, x = model.base_model.model[0], varied(16, 128, device="cpu")
    weight = layer.base_layer.weight.requires_grad_()
    dy = varied(16, 256, device="cpu")
    assert_same_bits(*(training_step(m, x, [weight], dy)[2] for m in (model, layer.base_layer)))
    total = (weight.detach() + layer.get_delta_weight("default").detach()).to(BF16)
    assert relative_error(model.merge_and_unload()[0].weight, total) < 2.0**-8


def test_hooks_see_what_they_would_without_adapt():
    model, x, seen = adapt(lora_layer("cpu")), varied(16, 128, device="cpu"), []
    layer = model.base_model.model[0]
    for module in (layer.base_layer, layer.lora_A["default"], layer.lora_B["default"]):
        with module.register_forward_hook(lambda _, inputs, y: seen.append(y)):
            model(x)
    assert len(seen) == 3
    with model.disable_adapter():
        assert_same_bits(seen[0], model(x))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_loaded_model_learns_while_its_weights_stay_the_same_bytes(
    checkpointing, tmp_path, device
):
    lineal.save(frozen(tiny()), tmp_path / "base")
    base = lineal.load(tmp_path / "base", device)
    layers = [base.get_submodule(name) for name in frozen_names(base)]
    codes = [layer.weight.operand.data.clone() for layer in layers]
    if checkpointing:
        base.gradient_checkpointing_enable()
    config = peft.LoraConfig(target_modules="all-linear")
    model = adapt(peft.get_peft_model(base, config, autocast_adapter_dtype=False)).train()
    optimizer, losses = torch.optim.Adam(trained(model), 1e-2), []
    for _ in range(8):
        optimizer.zero_grad()
        loss = model(**batch_for(base)).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    assert losses[-1] < 0.8 * losses[0]
    held = [part for layer in layers for part in layer.weight.operand[:2]]
    assert held_bytes(held) < 1.05 * sum(x.numel() for x in codes)
    assert_same_results(held[::2], codes)
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(
        lineal.load(tmp_path / "base", device), tmp_path / "adapter", autocast_adapter_dtype=False
    )
    assert_same_bits(logits(adapt(again)), logits(model.eval()))


@every_format
def test_merging_requantizes_the_sum_in_place(format, device):
    model = adapt(lora_layer(device, format, wide=True))
    layer = model.base_model.model[0]
    base, address = layer.base_layer, layer.base_layer.state_dict()["weight"].data_ptr()
    total = copy.deepcopy(base).float().weight + layer.get_delta_weight("default").detach()

    assert model.merge_and_unload()[0] is base
    assert base.state_dict()["weight"].data_ptr() == address
    assert_same_bits(base.float().weight.clone(), rounded(total, format, "weight").float())


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:only lineal.load")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_merged_model_is_saved_and_keeps_what_the_adapter_learnt(kind, tmp_path):
    model = adapt(with_lora(frozen(tiny(kind)), wide=True))
    expected = logits(model)
    with pytest.raises(ValueError, match="merge them first"):
        lineal.save(model, tmp_path)
    lineal.save(model.merge_and_unload(), tmp_path)
    error = relative_error(logits(lineal.load(tmp_path)), expected)
    assert error < 0.15 and error < 0.25 * relative_error(logits(tiny(kind)), expected)


def exact(weight):
    return weight.detach().dequantize(torch.float32).double()


def with_small_update(base, share, targets=("0",)):
    """The model, and for each frozen layer its values and an update of `share` of their norm."""
    model, wanted = with_lora(base, list(targets), wide=True), {}
    for layer in (m for m in model.modules() if isinstance(m, peft.tuners.lora.Linear)):
        before, update = exact(layer.base_layer.weight), layer.get_delta_weight("default").detach()
        factor = float(share * before.norm() / update.norm())
        layer.scaling["default"] *= factor
        wanted[layer.base_layer] = before, update.double() * factor
    return model, wanted


def assert_kept(after, before, update, within=0.02):
    """What rounding adds is also less than what quantizing a weight costs, which is 2.7 %."""
    assert abs(((after - before) * update).sum() / update.square().sum() - 1) < within
    assert relative_error(after, before + update) < 0.027


def frozen_layer(format, device="cpu"):
    torch.manual_seed(0)
    layer = torch.nn.Linear(100, 128, device=device, dtype=BF16)
    torch.nn.init.normal_(layer.weight)
    return frozen(torch.nn.Sequential(layer), format)


@every_format
@pytest.mark.parametrize("share", [0.007, 0.0005])
def test_every_way_to_merge_keeps_a_small_update_and_draws_the_same(format, share, device):
    results = []
    for prepare, safe_merge in itertools.product((adapt, lambda m: m), (False, True)):
        model, wanted = with_small_update(frozen_layer(format, device), share)
        state = torch.manual_seed(len(results)).get_state()
        layer = prepare(model).merge_and_unload(safe_merge=safe_merge)[0]
        assert torch.equal(torch.get_rng_state(), state)
        results.append(exact(layer.weight))
        assert_kept(results[-1], *wanted[layer])
        assert torch.equal(results[-1], results[0])


@every_format
@pytest.mark.parametrize("prepare", [adapt, copy.deepcopy])
def test_a_merge_after_unfreeze_keeps_a_small_update_too(format, prepare, device):
    model, wanted = with_small_update(frozen_layer(format, device), 0.007)
    merged = lineal.freeze(prepare(lineal.unfreeze(model)).merge_and_unload())
    assert_kept(exact(merged[0].weight), *wanted.popitem()[1], within=0.1)


def test_a_merge_changes_only_what_the_update_does():
    model, wanted = with_small_update(frozen_layer("fp8"), 0.007)
    layer = model.base_model.model[0]
    layer.lora_B["default"].weight.data[64:] = 0
    assert torch.equal(
        exact(model.merge_and_unload()[0].weight)[64:], wanted[layer.base_layer][0][64:]
    )


def merge_shards(me, format):
    base = frozen(
        torch.nn.Sequential(*(torch.nn.Linear(128, 128, dtype=BF16) for _ in "012")), format
    )
    for weight in base.parameters():
        torch.distributed.broadcast(weight.detach(), 0)
    mesh, results = init_device_mesh("cpu", (me.size,)), []
    for shard in ("tensor", "fsdp", "fsdp, adapted"):
        model, wanted = with_small_update(copy.deepcopy(base), 0.007, "012")
        torch.manual_seed(me.rank)
        if shard == "tensor":
            lineal.parallelize(model, mesh, {"0": "column", "1": "row"})
        else:
            fully_shard(adapt(model) if "adapted" in shard else model, mesh=mesh)
        model.merge_adapter()
        if shard != "tensor":
            model.unshard()
        for layer, expected in wanted.items():
            after = layer.weight.detach()
            after = after.float().full_tensor() if isinstance(after, DTensor) else exact(after)
            assert_kept(after.double(), *expected)
            results.append(after)
    return results


@ranks.at_sizes(2)
@pytest.mark.parametrize("format", ["fp8", "fp8-tensor", "fp8-block"])
def test_a_sharded_merge_keeps_a_small_update_and_the_ranks_agree(format, size):
    assert_same_results(*ranks.run(merge_shards, size, format))


METHODS = {
    "lora": peft.LoraConfig(target_modules=["0"], init_lora_weights=False),
    "dora": peft.LoraConfig(target_modules=["0"], init_lora_weights=False, use_dora=True),
    "ia3": peft.IA3Config(target_modules=["0"], feedforward_modules=[], init_ia3_weights=False),
    "oft": peft.OFTConfig(target_modules=["0"], init_weights=False, oft_block_size=4),
    "loha": peft.LoHaConfig(target_modules=["0"], init_weights=False),
}


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_any_method_merges_into_a_frozen_weight_but_cannot_undo_that(method, safe_merge):
    model = peft.get_peft_model(frozen_layer("fp8").float(), METHODS[method])
    plain, layer = lineal.unfreeze(copy.deepcopy(model)), model.base_model.model[0]
    plain.base_model.model[0].base_layer.recipe = "none"
    before = exact(layer.base_layer.weight)
    update = plain.merge_and_unload()[0].weight.detach().double() - before
    model.merge_adapter(safe_merge=safe_merge)
    after = exact(layer.base_layer.weight)
    assert ((after - before) * update).sum() / update.square().sum() == pytest.approx(1, abs=0.02)
    assert relative_error(after, before + update) < 0.04
    with pytest.raises(RuntimeError, match="cannot be undone"):
        model.unmerge_adapter()
    assert layer.merged


def test_adapt_needs_an_adapter_and_takes_more_later():
    with pytest.raises(ValueError, match="no LoRA layer"):
        adapt(tiny())
    model = adapt(with_lora(frozen(tiny())))
    model.add_adapter("second", peft.LoraConfig(target_modules="all-linear"))
    assert sum(".second." in name for name, _ in model.named_parameters()) == 14


@pytest.mark.parametrize("safe_merge", [False, True])
def test_reuse_weights_follows_a_merge_and_its_undoing(safe_merge):
    model = adapt(with_lora(torch.nn.Sequential(varied_layer("fp8", "cpu")), ["0"]))
    x = varied(16, 128, device="cpu")
    with lineal.reuse_weights(model):
        model(x)
        for change in (lambda: model.merge_adapter(safe_merge=safe_merge), model.unmerge_adapter):
            change()
            assert_same_bits(model(x), copy.deepcopy(model)(x))


def test_a_sparse_layer_takes_an_adapter_but_no_merge():
    model = tiny()
    model.get_submodule(LAYER).weight.data[:64] = 0
    plain = with_lora(frozen(lineal.sparse.sparsify(model)), ["q_proj", "up_proj"])
    model = adapt(copy.deepcopy(plain))
    for each in (model, plain):
        each(**batch_for(each)).loss.backward()
    for ours, theirs in zip(trained(model), trained(plain), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 0.1
    with pytest.raises(ValueError, match="block-sparse"):
        plain.merge_and_unload()
    model, expected = copy.deepcopy(model), logits(model)
    for merge in (model.merge_and_unload, model.merge_adapter):
        with pytest.raises(ValueError, match="block-sparse"):
            merge()
        assert_same_bits(logits(model), expected)


def test_what_peft_trains_is_neither_packed_nor_frozen():
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["up_proj"])
    model = peft.get_peft_model(lineal.convert(tiny()), config)
    before = [weight.shape for weight in trained(model)]
    frozen(lineal.sparse.sparsify(model))
    assert len(frozen_names(model)) == 7 and [w.shape for w in trained(model)] == before


@pytest.mark.parametrize("route", ["freeze", "LinealConfig", "quantize"])
@pytest.mark.parametrize(
    ("task", "kind", "head"),
    [
        ("SEQ_CLS", "SequenceClassification", "score"),
        ("TOKEN_CLS", "TokenClassification", "score"),
        ("QUESTION_ANS", "QuestionAnswering", "qa_outputs"),
    ],
)
def test_the_head_of_each_task_trains_on_a_frozen_model(task, kind, head, route, tmp_path):
    base = getattr(transformers, f"LlamaFor{kind}")(tiny().config).to(BF16)
    base.save_pretrained(tmp_path / "plain")
    if route == "freeze":
        frozen(base)
    elif route == "LinealConfig":
        base = type(base).from_pretrained(tmp_path / "plain", quantization_config=LinealConfig())
    else:
        assert main(["quantize", str(tmp_path / "plain"), str(tmp_path / "out")]) == 0
        base = lineal.load(tmp_path / "out")
    assert len(frozen_names(base)) == 7
    model = with_lora(base, ["q_proj"], task_type=task)
    model(batch_for(base)["input_ids"])[0].sum().backward()
    assert base.get_submodule(head).modules_to_save["default"].weight.grad.any()
