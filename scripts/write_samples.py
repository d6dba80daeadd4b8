"""Write samples of everything that users store with lineal, and a record of how each behaves.

Run it on the release whose formats it pins, never on later code, and under the oldest supported
torch and transformers, whose pickles the newer ones open. Written samples are never rewritten.

    export PYTHONPATH=RELEASE/src:tests
    python scripts/write_samples.py tests/released/v1 --bench RELEASE/docs/results/bench.json

A pickled DeviceMesh opens only in the torch that wrote it, so run it again with `--parallel`
under each other torch that the tests use.
"""

import argparse
import json
import os
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import released_support as samples
import torch
import torch.distributed.checkpoint as dcp
import transformers
from released_support import BF16, FORMATS, filled, holed, llama, mlp, numbers, observed, prepared
from safetensors.torch import save_file
from tiny_model import save_tiny_model
from torch import Tensor, nn

import lineal
from lineal import Recipe
from lineal.integrations.peft import adapt
from lineal.integrations.transformers import LinealConfig

UP = "model.layers.0.mlp.up_proj"


def record(name: str, found: dict[str, Any]) -> None:
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in found.items())
    Path(f"expected/{name}.json").write_text(f"{{\n{lines}\n}}\n")


def write_state(name: str, state: dict[str, Tensor]) -> None:
    torch.save(state, f"states/{name}.pt")
    save_file({key: tensor.clone() for key, tensor in state.items()}, f"states/{name}.safetensors")


def write_pickle(name: str, model: nn.Module) -> None:
    record(name, observed(model))
    torch.save(model, f"pickles/{name}.pt")


def write_states() -> None:
    for name, (build, recipe, sparse, frozen) in samples.STATES.items():
        model = prepared(holed(build()) if sparse else build(), recipe, sparse, frozen)
        write_state(name, model.state_dict())
        write_pickle(name, model)
        if frozen:
            unfrozen = prepared(build(2), recipe, sparse)
            unfrozen.load_state_dict(model.state_dict())
            record(f"{name}-unfrozen", observed(unfrozen))
    model = prepared(mlp(), "fp8", frozen=True)
    dcp.save(model.state_dict(), checkpoint_id="distributed-frozen-fp8", no_dist=True)


def plain_models() -> Iterator[tuple[str, nn.Module]]:
    recipe = Recipe("mxfp8", accumulate="exact", quantize_weight_grad=False)
    yield "linear", filled(lineal.Linear(100, 8, bias=False, recipe=recipe), dtype=torch.float32)
    yield "frozen-linear", lineal.freeze(filled(lineal.Linear(100, 8), dtype=torch.float16))
    yield "converted-conv1d", prepared(samples.conv1d(), "fp8-block")
    yield "sparse-conv1d", prepared(holed(samples.conv1d()), "fp8", sparse=True)
    yield "partly-converted", lineal.convert(mlp(), "none", skip="2")
    yield "weight-only", prepared(mlp(), Recipe(weight_only=True))
    yield "frozen-weight-only", prepared(mlp(), Recipe(weight_only=True), frozen=True)
    yield "awaits-sparse", prepared(mlp(2), sparse=True)
    yield "frozen-awaits-sparse", prepared(mlp(2), "fp8", sparse=True, frozen=True)

    packed = holed(mlp())
    packed[0].weight = nn.Parameter(lineal.sparse.pack(packed[0].weight.detach(), 32))
    yield "packed-parameter", packed

    subclasses = filled(nn.Sequential(samples.Tagged(100, 40), samples.Doubled(40, 8)))
    subclasses[0].tag = "mine"
    yield "subclasses", prepared(holed(subclasses), "fp8")
    yield "sparse-subclasses", prepared(subclasses, sparse=True)
    subclasses = filled(nn.Sequential(samples.Tagged(100, 40), samples.Doubled(40, 8)))
    subclasses[0].tag = "mine"
    yield "frozen-subclasses", prepared(subclasses, "fp8", frozen=True)

    tied = filled(nn.Sequential(nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 40)))
    tied[2].weight = tied[0].weight
    yield "frozen-tied", prepared(tied, "fp8", frozen=True)

    block = lineal.fuse(lineal.convert(filled(samples.Block())))
    yield "fused", block
    torch.save(lineal.explain(block), "objects/explanation.pt")
    yield "frozen-fused", lineal.freeze(block)

    encoder = nn.TransformerEncoderLayer(16, 2, 40, dropout=0.0, batch_first=True)
    yield "encoder-layer", lineal.convert(filled(encoder, dtype=torch.float32)).eval()


def write_llama(name: str, model: Any) -> None:
    """Attention's pickle opens only in the transformers that wrote it, so keep lineal's parts."""
    kept = ("embed_tokens", "q_proj", "k_proj", "v_proj", "o_proj", "mlp", "norm", "lm_head")
    parts = {
        "modules": {key: part for key, part in model.named_modules() if key.endswith(kept)},
        "attributes": {
            key: value
            for key, value in vars(model).items()
            if key not in ("_modules", "config") and b"lineal" in pickle.dumps(value)
        },
        "quantization_config": getattr(model.config, "quantization_config", None),
    }
    record(name, observed(model))
    torch.save(parts, f"transformers/{name}.pt")


def write_llamas(plain: Path) -> None:
    model = lineal.freeze(lineal.convert(llama(), include="lm_head"))
    lineal.fuse(model.model.layers[0].mlp)
    write_llama("frozen-llama", model)
    config = LinealConfig("fp8-block", skip="*.down_proj")
    model = transformers.AutoModelForCausalLM.from_pretrained(plain, quantization_config=config)
    model.config.name_or_path = "llama"
    write_llama("lineal-config", model)
    write_llama("loaded-llama", lineal.load("folders/saved-mixed", "cpu"))


def loaded_and_adapted_models() -> Iterator[tuple[str, nn.Module]]:
    for name in ("static", "limited"):
        model = lineal.load(f"folders/{name}", "cpu")
        yield f"calibrated-{name}", model.model.layers[0].mlp
    adapters = peft.LoraConfig(r=4, target_modules=["0"])
    tuned = peft.get_peft_model(prepared(mlp(), "fp8", frozen=True), adapters).to(BF16)
    with torch.no_grad():
        for name, parameter in tuned.named_parameters():
            if "lora_" in name:
                parameter.copy_(numbers(*parameter.shape, seed=5))
    yield "lora", adapt(tuned)
    record("lora-merged", observed(tuned.merge_and_unload()))


def write_meta_layers() -> None:
    for name in ("converted", "frozen-fp8", "sparse-fp8", "frozen-sparse-fp8"):
        _, recipe, sparse, frozen = samples.STATES[name]
        model = prepared(holed(mlp()) if sparse else mlp(), recipe, sparse, frozen)
        torch.save(model.to("meta"), f"meta/{name}.pt")


def write_training_runs() -> None:
    model = prepared(holed(mlp()), "fp8", sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=2**-6, momentum=0.5)
    samples.step(model, optimizer)
    torch.save((model, optimizer), "objects/sparse-with-optimizer.pt")
    samples.step(model, optimizer)
    record("sparse-with-optimizer", observed(model))

    model, optimizer, pruner = samples.pruning_run(1)

    def save(name: str, steps_left: int) -> None:
        parts = {"model": model, "optimizer": optimizer, "pruner": pruner}
        state = {key: part.state_dict() for key, part in parts.items()}
        more = {"sparsity": pruner.sparsity, "steps_left": steps_left}
        torch.save(state | more, f"objects/pruner-{name}.pt")

    for done in range(1, 6):
        samples.step(model, optimizer)
        pruner.step()
        if done == 2:
            save("midway", 3)
    pruner.finish()
    save("finished", 0)
    record("pruned", observed(samples.finish_pruning(model, optimizer, pruner, 0)))


def write_parallel(pickles_only: bool) -> None:
    os.mkdir(samples.PARALLEL)
    with samples.one_rank_mesh() as mesh:
        dense, sparse = prepared(mlp(), "fp8"), prepared(holed(mlp()), "fp8", sparse=True)
        block = lineal.convert(filled(samples.Block()))
        plan = {"mlp.gate": "column", "mlp.up": "column", "mlp.down": "row"}
        models = {
            "parallel": lineal.parallelize(dense, mesh, samples.PLAN, sequence_parallel=True),
            "parallel-sparse": lineal.parallelize(sparse, mesh, samples.PLAN),
            "parallel-block": lineal.parallelize(block, mesh, plan),
        }
        for name, model in models.items():
            found = observed(model)
            torch.save(model, f"{samples.PARALLEL}/{name}.pt")
            if not pickles_only:
                record(name, found)
        if not pickles_only:
            state = {key: part.full_tensor() for key, part in sparse.state_dict().items()}
            write_state("parallel-sparse", state)


def write_tensors() -> None:
    tensors = {
        format: lineal.quantize(numbers(6, 250), format, columnwise=True)
        for format in (*FORMATS, "none")
    }
    tensors["weight"] = lineal.quantize(numbers(130, 132), "fp8-block", role="weight")
    tensors["columnwise"] = lineal.quantize(numbers(6, 100), rowwise=False, columnwise=True)
    for name, tensor in tensors.items():
        torch.save(tensor, f"tensors/quantized-{name}.pt")
        record(f"quantized-{name}", samples.observed_quantized(tensor))
    packed = lineal.sparse.pack(holed(mlp(), block=(16, 32))[0].weight.detach(), (16, 32))
    for name, weight in (("packed", packed), ("packed-trainable", nn.Parameter(packed))):
        torch.save(weight, f"tensors/{name}.pt")
        record(name, samples.observed_packed(weight))
    torch.save(prepared(mlp(), "fp8", frozen=True)[0].weight, "tensors/frozen-weight.pt")
    torch.save([Recipe(), Recipe("mxfp8", "fast", True, False)], "objects/recipes.pt")
    torch.save(LinealConfig("mxfp8", skip="*.down_proj"), "objects/lineal-config.pt")


def write_calibrated(folder: Path, static: bool) -> None:
    """Only other tools calibrate, so this writes their layout, for lineal to load and save."""
    model = prepared(llama(), "fp8-tensor" if static else "fp8", frozen=True)
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    del state["lm_head.weight"]
    settings: dict[str, Any] = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 0.75}
    if static:
        settings = {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"}
        for index, key in enumerate([key for key in state if key.endswith("weight_scale")]):
            state[f"{key}_inv"] = state.pop(key).reshape(())
            state[key.replace("weight_", "activation_")] = torch.tensor(0.011 + index / 1000)
    llama().save_pretrained(folder)
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def write_mixture(plain: Path) -> None:
    sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 16, "num_local_experts": 2}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(**sizes, **counts)
    filled(transformers.AutoModelForCausalLM.from_config(config, dtype=BF16)).save_pretrained(plain)
    samples.command("quantize", plain, "folders/command-mixture")


def write_folders(scratch: Path) -> None:
    plain, gpt2 = scratch / "plain", scratch / "gpt2"
    llama().save_pretrained(plain)
    sizes = {"vocab_size": 16, "n_embd": 32, "n_inner": 40, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(n_positions=16, bos_token_id=0, eos_token_id=0, **sizes)
    filled(transformers.GPT2LMHeadModel(config)).save_pretrained(gpt2)

    lineal.save(lineal.convert(llama()), "folders/saved", max_shard_size="6KB")
    mixed = llama()
    recipes = {"q": "fp8-tensor", "k": "fp8-block", "v": "mxfp8", "o": "mxfp8-ocp", "up": "fp8"}
    for name, recipe in {**recipes, "gate": Recipe(weight_only=True)}.items():
        lineal.convert(next(m for n, m in mixed.named_modules() if f".{name}_proj" in n), recipe)
    lineal.save(mixed, "folders/saved-mixed")
    lineal.save(prepared(holed(llama(), UP), "fp8", sparse=True), "folders/saved-sparse")
    unquantized = lineal.convert(prepared(holed(llama(), UP), sparse=True), skip=UP)
    lineal.save(unquantized, "folders/saved-sparse-unquantized")
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2)
    lineal.save(lineal.convert(model), "folders/saved-gpt2")
    prepared(llama(), "fp8-block", frozen=True).save_pretrained("folders/pretrained")
    model = prepared(holed(llama(), UP), "mxfp8", sparse=True, frozen=True)
    model.save_pretrained("folders/pretrained-sparse")
    write_mixture(scratch / "mixture")
    samples.command("quantize", plain, "folders/command", "--recipe=mxfp8", "--skip=*.k_proj")
    samples.command("quantize", gpt2, "folders/command-gpt2", "--weight-only")
    for name in ("static", "limited"):
        write_calibrated(scratch / name, name == "static")
        lineal.save(lineal.load(scratch / name, "cpu"), f"folders/{name}")
        record(f"bits-{name}", samples.calibrated_bits(f"folders/{name}"))
    for folder in Path("folders").iterdir():
        record(f"folder-{folder.name}", observed(lineal.load(folder, "cpu")))

    # Other scales than the folder's, so that a load which ignores them shows.
    block = lineal.load("folders/static", "cpu").model.layers[0].mlp
    state = block.state_dict()
    block.load_state_dict({key: t * 1.5 if "scale" in key else t for key, t in state.items()})
    write_state("calibrated", block.state_dict())
    record("calibrated", observed(block))


def write_bits() -> None:
    for format in (*FORMATS, "none"):
        for mode in samples.MODES:
            record(f"bits-{format}-{mode}", samples.dense_bits(format, mode))
    for format in FORMATS:
        for frozen in (False, True):
            record(f"bits-{format}-fused{'-frozen' * frozen}", samples.fused_bits(format, frozen))


def write_reports(bench: Path, scratch: Path) -> None:
    """Benchmarks need a GPU, so the sample is a published run, less its repetitions."""
    report, path = json.loads(bench.read_text()), Path("reports/bench.json")
    for name in ("shapes", "matmul", "block", "quantize"):
        del report["suites"][name][2:]
    path.write_text(json.dumps(report, separators=(",", ":")) + "\n")
    Path("reports/bench.md").write_text(samples.command("bench", "--markdown", path))
    folder = save_tiny_model(scratch / "tiny", num_hidden_layers=1)
    trial = samples.command("try", folder, "--device=cpu", "--tokens=32", "--json")
    Path("reports/try.json").write_text(trial.replace(str(folder), "tiny"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write")
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--bench", type=Path, help="the JSON of `lineal bench`")
    mode.add_argument("--parallel", action="store_true", help="only add this torch's pickles")
    arguments = parser.parse_args()
    if arguments.parallel:
        os.chdir(arguments.folder)
        write_parallel(pickles_only=True)
        return
    bench = arguments.bench.resolve()
    arguments.folder.mkdir(parents=True)
    # Relative names keep this machine's paths out of the samples.
    os.chdir(arguments.folder)
    for name in ("folders", "meta", "objects", "pickles", "states", "tensors", "transformers"):
        os.mkdir(name)
    os.mkdir("expected")
    os.mkdir("reports")
    with tempfile.TemporaryDirectory() as scratch:
        write_states()
        write_folders(Path(scratch))
        write_llamas(Path(scratch, "plain"))
        for models in (plain_models(), loaded_and_adapted_models()):
            for name, model in models:
                write_pickle(name, model)
        write_meta_layers()
        write_training_runs()
        write_tensors()
        write_bits()
        write_reports(bench, Path(scratch))
        write_parallel(pickles_only=False)


if __name__ == "__main__":
    main()
