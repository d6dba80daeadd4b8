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
    pruned,
    relative_error,
    tensors_in,
    tiny,
)
from support import BF16, assert_same_bits

import lineal
from lineal.integrations.transformers import LinealConfig

pytestmark = pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")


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
@pytest.mark.filterwarnings("ignore:only lineal.load opens")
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
    model = load(tmp_path, quantization_config=LinealConfig(include="score", initialize="score"))
    assert len(frozen_names(model)) == 7 and model.score.weight.requires_grad
    assert lineal.explain(model)[-1].note == "not frozen: the checkpoint has no weight for it"


def test_a_tensor_that_the_class_makes_fp32_is_not_rounded(tmp_path):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "vocab_size": 8, "num_experts": 4}
    counts = {"num_hidden_layers": 1, "num_dense_layers": 0, "num_attention_heads": 8}
    config = transformers.Lfm2MoeConfig(layer_types=["full_attention"], **sizes, **counts)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    bias = model.model.layers[0].feed_forward.expert_bias.uniform_()
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=LinealConfig())
    assert_same_bits(loaded.model.layers[0].feed_forward.expert_bias, bias)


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


@pytest.mark.parametrize("recipe", ["none", "fp8"])
def test_trainer_saves_and_resumes_a_sparse_model_with_its_unquantized_blocks(recipe, tmp_path):
    first, cpu = lineal.convert(pruned(), recipe), torch.device("cpu")
    second = lineal.convert(lineal.sparse.sparsify(tiny(), 128), recipe)
    before = loss_of(first)
    trainer_for(first, tmp_path, cpu, save_strategy="steps", save_steps=2).train()
    second.load_state_dict(tensors_in(tmp_path / "checkpoint-4"), strict=False)
    trainer_for(second, tmp_path, cpu).train(str(tmp_path / "checkpoint-2"))

    assert tensors_in(tmp_path / "checkpoint-2")[f"{WEIGHT}_blocks"].dtype == BF16
    assert loss_of(second) == pytest.approx(loss_of(first), rel=1e-3) and loss_of(first) < before
    assert_same_bits(logits(lineal.load(tmp_path / "checkpoint-4")), logits(first))


def test_a_model_that_was_frozen_while_loading_saves_plain_weights_once_unfrozen(tmp_path):
    tiny().save_pretrained(tmp_path / "plain")
    load = transformers.LlamaForCausalLM.from_pretrained
    model = lineal.unfreeze(load(tmp_path / "plain", quantization_config=LinealConfig()))
    model.save_pretrained(tmp_path / "thawed")
    assert_same_bits(load(tmp_path / "thawed").get_parameter(WEIGHT), model.get_parameter(WEIGHT))


def offloaded(folder, main, layers):
    """A model whose decoder layers go to these places."""
    pytest.importorskip("accelerate")
    tiny(num_hidden_layers=len(layers)).save_pretrained(folder / "plain")
    places = dict.fromkeys(
        ("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), main
    )
    places |= {f"model.layers.{index}": place for index, place in enumerate(layers)}
    return transformers.LlamaForCausalLM.from_pretrained(
        folder / "plain",
        quantization_config=LinealConfig(),
        device_map=places,
        offload_folder=folder / "offloaded",
    )


def test_a_device_map_offloads_to_the_disk(tmp_path):
    model = offloaded(tmp_path, "cpu", ["disk", "cpu"])
    expected = logits(frozen(tiny(num_hidden_layers=2)))
    model.save_pretrained(tmp_path / "saved")

    assert_same_bits(logits(model), expected)
    assert all(p.is_meta for p in model.model.layers[0].parameters())
    assert len(frozen_names(model)) == 7
    assert_same_bits(logits(lineal.load(tmp_path / "saved")), expected)


def test_a_device_map_keeps_codes_in_the_memory_that_it_offloads_to(tmp_path, monkeypatch):
    """accelerate offloads to the CPU only beside a GPU, so its own hooks are attached by hand."""
    accelerate = pytest.importorskip("accelerate")

    def dispatch(model, device_map, **_):
        accelerate.cpu_offload(model.model.layers[0], torch.device("cpu"))
        model.hf_device_map = device_map

    monkeypatch.setattr("transformers.integrations.accelerate.dispatch_model", dispatch)
    assert_offloads_codes(offloaded(tmp_path, torch.device("cpu"), ["cpu"]), tmp_path, "cpu", 1)


@pytest.mark.gpu
def test_a_device_map_offloads_from_a_gpu_to_the_cpu_and_the_disk(tmp_path):
    assert_offloads_codes(offloaded(tmp_path, 0, ["cpu", "disk", 0]), tmp_path, "cuda", 3)


def assert_offloads_codes(model, folder, device, layers):
    expected, layer = frozen(tiny(num_hidden_layers=layers).to(device)), model.model.layers[0]
    batch = batch_for(expected)
    with torch.no_grad():
        for _ in range(2):
            assert_same_bits(model(**batch).logits, logits(expected))
    kept = layer.mlp.up_proj._hf_hook.weights_map["weight"].operand.data
    assert all(p.is_meta for p in layer.parameters()) and kept.is_cpu and kept.itemsize == 1
    model.save_pretrained(folder / "saved")
    assert_same_bits(logits(lineal.load(folder / "saved", device)), logits(expected))
