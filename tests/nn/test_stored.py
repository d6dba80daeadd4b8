"""A frozen or sparse weight, as the rest of PyTorch and its libraries handle a Parameter."""

import copy
import io
from contextlib import nullcontext

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import BF16, assert_same_bits, assert_same_results, every_format, mlp, training_step
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.nn.parallel import DistributedDataParallel
from torch.optim import swa_utils
from torch.utils.flop_counter import FlopCounterMode
from weights_support import KINDS, build, inputs, plain

import lineal

every_kind = pytest.mark.parametrize("kind", KINDS)
frozen_or_not = pytest.mark.parametrize("frozen", [False, True])
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def assert_computes_like(model, expected):
    assert_same_bits(model(inputs()), expected(inputs()))


PUSHES = {
    "state_dict": lambda model, key, value: model.state_dict()[key].copy_(value),
    "parameter": lambda model, key, value: model.get_parameter(key).copy_(value),
    "data": lambda model, key, value: model.get_parameter(key).data.copy_(value),
    "slice": lambda model, key, value: model.get_parameter(key).__setitem__(slice(None), value),
    "foreach": lambda model, key, value: torch._foreach_copy_([model.get_parameter(key)], [value]),
}


@every_kind
@frozen_or_not
@pytest.mark.parametrize("push", PUSHES)
def test_a_pushed_weight_is_held_quantized(push, frozen, kind):
    trainer, server = build(kind, frozen=frozen), build(kind, seed=2)
    with torch.no_grad():
        for key, value in trainer.named_parameters():
            PUSHES[push](server, key, value)
    assert_computes_like(server, trainer)
    assert lineal.explain(server)[0].frozen


@frozen_or_not
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("way", ["state", "reversed", "data", "checkpoint", "buffers", "average"])
def test_a_push_brings_its_pattern(way, mode, frozen, tmp_path):
    source, model = build("sparse", frozen=frozen), build("sparse", seed=1, frozen=frozen)
    model = swa_utils.AveragedModel(model) if way == "average" else model
    theirs = source.state_dict()
    with mode():
        if way == "checkpoint":
            dcp.save(theirs, checkpoint_id=tmp_path)
            dcp.load(model.state_dict(), checkpoint_id=tmp_path)
        elif way == "buffers":
            for tensors in (nn.Module.parameters, nn.Module.buffers):
                torch._foreach_copy_([*tensors(model)], [*tensors(source)])
        elif way == "average":
            model.update_parameters(source)
        else:
            for key, ours in [*model.state_dict().items()][:: -1 if way == "reversed" else 1]:
                (ours.data if way == "data" else ours).copy_(theirs[key])
    assert_computes_like(model, source)
    assert_computes_like(copy.deepcopy(model), source)


@every_kind
def test_a_checkpoint_that_is_saved_in_the_background_has_the_values(kind, tmp_path):
    state = build(kind).state_dict()
    dcp.async_save(state, checkpoint_id=tmp_path).result()
    loaded = {key: torch.zeros(x.shape, dtype=x.dtype) for key, x in state.items()}
    dcp.load(loaded, checkpoint_id=tmp_path)
    assert all(torch.equal(loaded[key], x) for key, x in state.items())


def test_a_mask_with_another_count_of_blocks_names_load_state_dict():
    model = build("sparse")
    with pytest.raises(ValueError, match="load_state_dict"):
        model.state_dict()["0.weight_mask"].fill_(True)
    copy.deepcopy(model.state_dict())["0.weight_mask"].fill_(True)
    assert_computes_like(model, build("sparse"))


@frozen_or_not
@every_format
def test_a_dense_layer_takes_a_sparse_state(format, frozen):
    source, model = build("sparse", format, frozen=frozen), build("dense", format, seed=1)
    model.load_state_dict(source.state_dict())
    assert torch.equal(model[0].weight, build("sparse", format)[0].weight.to_dense())


@every_kind
@every_format
@pytest.mark.parametrize("frozen", [False, True])
def test_a_distributed_checkpoint_loads_in_place(frozen, format, kind, tmp_path):
    source, model = build(kind, format), build(kind, format, seed=2, frozen=frozen)
    dcp.save(source.state_dict(), checkpoint_id=tmp_path)
    dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    assert torch.equal(model[0].weight, source[0].weight)
    if frozen:
        assert_computes_like(model, source)


@every_kind
@pytest.mark.parametrize("format", ["fp8", "fp8-block"])
@frozen_or_not
def test_a_distributed_checkpoint_brings_its_pattern_and_is_rounded_once(
    frozen, format, kind, tmp_path
):
    source, model = build(kind, format, frozen=frozen), build(kind, format, seed=1)
    dcp.save(source.state_dict(), checkpoint_id=tmp_path)
    dcp.load(state := model.state_dict(), checkpoint_id=tmp_path)
    model.load_state_dict(state)
    assert_computes_like(model, source)


@every_kind
@every_format
def test_values_in_a_file_give_the_same_codes_again(format, kind):
    safetensors = pytest.importorskip("safetensors.torch")
    source, model = build(kind, format), build(kind, format, seed=1)
    model.load_state_dict(safetensors.load(safetensors.save(source.state_dict())))
    assert_computes_like(model, source)


@every_kind
@pytest.mark.parametrize("location", ["cpu", "meta"])
def test_a_state_opens_with_weights_only_on_any_device(location, kind):
    source, model, file = build(kind), build(kind, seed=1), io.BytesIO()
    torch.save(source.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), location, weights_only=True)
    assert {tensor.device.type for tensor in state.values()} == {location}
    assert file.tell() < 0.7 * sum(p.numel() * 2 for p in source.parameters())
    if location == "cpu":
        model.load_state_dict(state)
        assert_computes_like(model, source)


def broadcast_in_every_way(me):
    with pytest.raises(RuntimeError, match="copy_"):
        dist.recv(build()[0].weight.data, 1 - me.rank)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    for kind in KINDS:
        for frozen in (False, True):
            source = build(kind, frozen=frozen)
            fresh = lineal.convert(lineal.sparse.sparsify(plain(seed=1), 32))
            models = [build(kind, seed=1, frozen=frozen)]
            models += [lineal.freeze(fresh) if frozen else fresh] * (kind in ("dense", "sparse"))
            for model in models:
                state = get_model_state_dict(source) if me.rank == 0 else {}
                set_model_state_dict(model, state, options=options)
                assert_computes_like(model, source)
            model = build(kind, seed=2 * me.rank, frozen=frozen and me.rank > 0)
            for parameter in model.parameters():
                dist.broadcast(parameter.data, 0)
            assert_computes_like(model, source)
            for tensors in (nn.Module.buffers, lambda model: model.state_dict().values()):
                model = build(kind, seed=me.rank, frozen=frozen)
                for tensor in (*tensors(model), *model.parameters()):
                    dist.broadcast(tensor.data, 0)
                assert_computes_like(model, source)


@ranks.sharing(2)
def test_the_first_rank_can_broadcast_its_weights():
    ranks.run(broadcast_in_every_way, 2)


def replicate(me):
    for kind in KINDS:
        for format in ("fp8", "mxfp8"):
            first, model = build(kind, format), build(kind, format, seed=me.rank)
            wrapped = DistributedDataParallel(model, broadcast_buffers=format == "fp8")
            for _ in range(2):
                got = training_step(wrapped, inputs(), model.parameters())
                assert_same_results(got, training_step(first, inputs(), first.parameters()))
            assert sum(buffer.nbytes for buffer in model.buffers()) < 1000
    for frozen in (False, True):
        # A layer without a bias fills a bucket alone, which DDP then takes as a view.
        first, layer = (build("sparse", seed=seed, frozen=frozen)[0] for seed in (0, me.rank))
        first.bias = layer.bias = None
        DistributedDataParallel(nn.ModuleList([layer, nn.Linear(1, 1)]), broadcast_buffers=False)
        assert_computes_like(layer, first)
    layer = plain("sparse")[0]
    layer.weight.data[: 32 * me.rank] = 0
    with pytest.raises(ValueError, match="first rank") if me.rank > 0 else nullcontext():
        DistributedDataParallel(lineal.sparse.sparsify(layer, 32), init_sync=False)


@ranks.sharing(2)
def test_replicas_take_the_first_ranks_weights_once():
    ranks.run(replicate, 2)


@every_kind
@frozen_or_not
@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize(
    "average",
    [
        {},
        {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)},
        {"avg_fn": swa_utils.get_ema_avg_fn(0.5)},
    ],
    ids=["default", "swa", "ema", "ema one by one"],
)
def test_the_average_of_an_unchanged_model_is_that_model(average, use_buffers, frozen, kind):
    model = build(kind, frozen=frozen)
    averaged = swa_utils.AveragedModel(model, use_buffers=use_buffers, **average)
    for _ in range(3):
        averaged.update_parameters(model)
    assert_computes_like(averaged, model)


@every_kind
@frozen_or_not
@pytest.mark.parametrize("way", ["cpu", "disk", "device map"])
def test_accelerate_offloads_the_weights(way, frozen, kind, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, cpu = build(kind, frozen=frozen), torch.device("cpu")
    if way == "cpu":
        accelerate.cpu_offload(model, cpu)
    elif way == "disk":
        accelerate.disk_offload(model, tmp_path, cpu)
    else:
        places = {"0": "disk", "1": "cpu", "2": "cpu"}
        accelerate.dispatch_model(model, places, main_device="cpu", offload_dir=tmp_path)
    for _ in range(2):
        assert_computes_like(model, build(kind, frozen=frozen))
        assert all(parameter.is_meta for parameter in model[0].parameters())


def tied():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 100)).to(BF16)
    model[2].weight = model[0].weight
    return lineal.freeze(lineal.convert(model))


def test_tied_weights_stay_tied_and_can_be_offloaded():
    accelerate = pytest.importorskip("accelerate")
    model = copy.deepcopy(tied()).float().to(BF16)
    assert model[0].weight is model[2].weight
    assert_computes_like(accelerate.cpu_offload(model, torch.device("cpu")), tied())


@every_kind
def test_a_frozen_weight_that_requires_a_gradient_names_unfreeze(kind):
    model = build(kind).requires_grad_(True)
    with pytest.raises(RuntimeError, match="unfreeze"):
        model(inputs())
    with torch.no_grad():
        assert_computes_like(model, build(kind))


def test_trainer_names_unfreeze_and_then_trains_every_parameter(tmp_path):
    transformers = pytest.importorskip("transformers")
    from checkpoint_support import batch_for, frozen, tiny

    model = frozen(tiny()).requires_grad_(True)
    examples = [{key: value[0] for key, value in batch_for(model).items()}]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, learning_rate=0.1, use_cpu=True, save_strategy="no", report_to=[]
    )
    with pytest.raises((RuntimeError, ValueError), match="unfreeze"):
        transformers.Trainer(model, arguments, train_dataset=examples).train()
    before = [parameter.clone() for parameter in model.parameters()]
    transformers.Trainer(lineal.unfreeze(model), arguments, train_dataset=examples).train()
    assert not any(map(torch.equal, model.parameters(), before))


def test_a_cast_through_data_keeps_the_codes():
    model = build()
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    assert model[0].weight.dtype == torch.float32 and lineal.explain(model)[0].frozen
    assert_computes_like(model.to(BF16), build())


def test_a_module_that_peft_saves_whole_names_unfreeze_and_then_trains():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["0"], modules_to_save=["2"])
    model = peft.get_peft_model(build(), config)
    with pytest.raises(RuntimeError, match="modules_to_save, before get_peft_model"):
        model(inputs())
    base = build()
    lineal.unfreeze(base[2])
    cured = peft.get_peft_model(base, config)
    cured(inputs()).sum().backward()
    trained = [name for name, weight in cured.named_parameters() if weight.grad is not None]
    assert all("lora_" in name or "modules_to_save" in name for name in trained)
    assert base[2].modules_to_save["default"].weight.grad.any()
    saved = lineal.unfreeze(model.get_base_model()[2].modules_to_save["default"])
    model(inputs()).sum().backward()
    assert saved.weight.grad.any()


@frozen_or_not
@pytest.mark.parametrize("rows", [16, 256])
def test_parameters_and_operations_count_as_the_plain_models(rows, frozen, device):
    def counts(model):
        x = torch.ones(rows, 128, device=device, dtype=BF16, requires_grad=True)
        with FlopCounterMode(display=False) as counter:
            y = model(x)
            forward = counter.get_total_flops()
            y.sum().backward()
        return sum(p.numel() for p in model.parameters()), forward, counter.get_total_flops()

    model = lineal.convert(mlp(device))
    expected = counts(mlp(device).requires_grad_(not frozen))
    assert counts(lineal.freeze(model) if frozen else model) == expected


@pytest.mark.parametrize("kind", ["conv1d", "sparse"])
def test_a_compiled_model_can_still_be_cast_moved_and_filled(kind, fresh_compiler):
    model, expected = build(kind, seed=1), build(kind)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_computes_like(compiled, build(kind, seed=1))
    model.float().type(BF16).share_memory()
    assert_computes_like(compiled, build(kind, seed=1))
    assert (
        next(model.parameters()).is_shared() and next(model.parameters()).operand.data.is_shared()
    )
    model.to("meta").to_empty(device="cpu").load_state_dict(expected.state_dict())
    assert_computes_like(compiled, expected)


@every_kind
def test_a_model_that_was_changed_in_inference_mode_passes_gradients_later(kind):
    expected = build(kind)
    with torch.inference_mode():
        model = build(kind, seed=1).float().to(BF16)
        model.load_state_dict(expected.state_dict())
        assert_computes_like(model, expected)
    model.requires_grad_(False)
    assert_same_results(training_step(model, inputs(), []), training_step(expected, inputs(), []))


@every_kind
@frozen_or_not
def test_a_functional_call_uses_the_weights_that_it_is_given(frozen, kind):
    model, other = build(kind), build(kind, seed=2, frozen=frozen)
    y = torch.func.functional_call(model, dict(other.named_parameters()), (inputs(),))
    assert_same_bits(y, other(inputs()))
    assert_computes_like(model, build(kind))


@every_format
def test_sparsify_after_freeze_gives_what_freeze_after_sparsify_does(format):
    model = lineal.freeze(lineal.convert(plain("sparse"), format))
    lineal.sparse.sparsify(model, 32)
    assert lineal.explain(model)[0].blocks and lineal.explain(model)[0].frozen
    assert_computes_like(model, build("sparse", format))
