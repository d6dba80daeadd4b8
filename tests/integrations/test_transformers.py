import copy

import pytest
import torch
import transformers
from checkpoint_support import (
    FAMILIES,
    WEIGHT,
    batch_for,
    editing_tensors,
    frozen,
    frozen_names,
    logits,
    relative_error,
    tiny,
)
from support import assert_same_bits

import lineal
from lineal.integrations.transformers import LinealConfig


def trainer_for(model, folder, device, **options):
    pytest.importorskip("accelerate")
    batch = {key: value.cpu() for key, value in batch_for(model, 2).items()}
    rows = [{key: value[index] for key, value in batch.items()} for index in range(2)]
    settings = {"max_steps": 4, "per_device_train_batch_size": 2, "save_strategy": "no"} | options
    arguments = transformers.TrainingArguments(
        folder, learning_rate=1e-3, use_cpu=device.type == "cpu", disable_tqdm=True, **settings
    )
    return transformers.Trainer(model, arguments, train_dataset=rows)


@torch.no_grad()
def loss_of(model):
    return model.eval()(**batch_for(model, 2)).loss.item()


def test_the_config_survives_its_dict():
    config = LinealConfig(lineal.Recipe("mxfp8", weight_only=True), skip="*.mlp")
    assert LinealConfig.from_dict(config.to_dict()).to_dict() == config.to_dict()


@pytest.mark.parametrize("kind", FAMILIES)
def test_from_pretrained_gives_the_frozen_model_and_saves_it(kind, tmp_path):
    model = tiny(kind)
    model.save_pretrained(tmp_path / "plain")
    original = logits(model)
    loaded = type(model).from_pretrained(tmp_path / "plain", quantization_config=LinealConfig())
    loaded.save_pretrained(tmp_path / "quantized")

    assert frozen_names(loaded) == frozen_names(frozen(model))
    assert 0 < relative_error(logits(loaded), original) < 0.15
    assert_same_bits(logits(loaded), logits(model))
    assert_same_bits(logits(lineal.load(tmp_path / "quantized")), logits(model))


def test_from_pretrained_takes_a_recipe_globs_and_a_device(tmp_path, device):
    pytest.importorskip("accelerate")
    model, config = tiny(), LinealConfig("mxfp8", skip="*.self_attn")
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=config, device_map=device)
    assert_same_bits(logits(loaded), logits(frozen(model.to(device), "mxfp8", skip="*.self_attn")))


def test_from_pretrained_refuses_a_misshapen_weight(tmp_path):
    tiny().save_pretrained(tmp_path)
    with editing_tensors(tmp_path) as tensors:
        tensors[WEIGHT] = torch.ones(128, 256)
    with pytest.raises(ValueError, match=f"{WEIGHT} has shape"):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=LinealConfig())


@pytest.mark.parametrize("key", [WEIGHT, "model.norm.weight"])
def test_from_pretrained_leaves_no_weight_random(key, tmp_path):
    tiny().save_pretrained(tmp_path)
    with editing_tensors(tmp_path) as tensors:
        del tensors[key]
    with pytest.raises(ValueError, match=f"lacks {key}, which would be random"):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=LinealConfig())


def test_from_pretrained_makes_a_new_head_only_if_asked_and_leaves_it_trainable(tmp_path):
    tiny().save_pretrained(tmp_path)
    load = transformers.LlamaForSequenceClassification.from_pretrained
    with pytest.raises(ValueError, match=r"lacks score\.weight.*initialize="):
        load(tmp_path, quantization_config=LinealConfig())
    model = load(tmp_path, quantization_config=LinealConfig(initialize="score"))
    assert len(frozen_names(model)) == 7 and model.score.weight.requires_grad
    assert lineal.explain(model)[-1].note == "not frozen: the checkpoint has no weight for it"


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", "t5", "mixtral"])
def test_generate_gives_the_same_scores_converted_and_frozen(kind):
    converted = lineal.convert(tiny(kind))
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (
        model.generate(torch.tensor([[5, 6, 7]]), **options).logits
        for model in (lineal.freeze(copy.deepcopy(converted)), converted)
    )
    assert len(ours) == 3
    assert_same_bits(torch.cat(ours), torch.cat(theirs))


@pytest.mark.parametrize("kind", FAMILIES)
def test_trainer_lowers_the_loss_of_a_converted_model_as_of_the_plain_one(kind, tmp_path):
    plain, converted = tiny(kind), lineal.convert(tiny(kind))
    before = loss_of(plain)
    for model in (plain, converted):
        trainer_for(model, tmp_path, torch.device("cpu")).train()
    assert before - loss_of(converted) == pytest.approx(before - loss_of(plain), rel=0.1)
    assert loss_of(converted) < 0.95 * before


def test_trainer_saves_and_resumes_a_frozen_model(tmp_path, device):
    first, second = (frozen(tiny().to(device), "mxfp8") for _ in range(2))
    before = loss_of(first)
    trainer_for(first, tmp_path, device, save_strategy="steps", save_steps=2).train()
    trainer_for(second, tmp_path, device).train(str(tmp_path / "checkpoint-2"))

    assert loss_of(second) == pytest.approx(loss_of(first), rel=1e-3) and loss_of(first) < before
    assert_same_bits(logits(lineal.load(tmp_path / "checkpoint-4", device)), logits(first))
