"""lineal's folders under the rules by which vLLM 0.36 and SGLang 1.0 load them.

Neither server is run. `Server` states what their source does with a compressed-tensors folder.
"""

import json
import re
import warnings

import pytest
import torch
import transformers
from checkpoint_support import frozen, tensors_in, tiny
from experts_support import mixture as sized_mixture
from support import E4M3, FORMATS

import lineal
from lineal import Recipe
from lineal.tools.cli.main import main

LAYER = "model.layers.0"
STACKS = ("self_attn", ("q_proj", "k_proj", "v_proj")), ("mlp", ("gate_proj", "up_proj"))
GATED = ["*.gate_proj", "*.up_proj"]
EXPERTS = {
    "mixtral": "block_sparse_moe.experts",
    "granitemoe": "block_sparse_moe.experts",
    "gpt_oss": "mlp.experts",
    "llama4_text": "feed_forward.experts",
    "qwen3_moe": "mlp.experts",
}
"""What the servers call them, whatever the folder does."""
KERNELS_FOR_EXPERTS = (["channel", "token"], ["tensor", "tensor"], ["block", "group"])


class Server:
    def __init__(self, folder):
        self.settings = json.loads((folder / "config.json").read_text())["quantization_config"]
        self.tensors = tensors_in(folder)

    def group(self, name, is_linear=True):
        """How it builds this layer, or None if unquantized. Experts are linear; a head is not."""

        def is_among(patterns):
            return any(re.match(p[3:], name) if p[:3] == "re:" else p == name for p in patterns)

        groups = (
            [] if is_among(self.settings["ignore"]) else self.settings["config_groups"].values()
        )
        found = [
            g for g in groups if is_among(g["targets"]) or (is_linear and "Linear" in g["targets"])
        ]
        return found[0] if found else None

    def fits(self, name, is_linear=True):
        """Whether the layer that it builds has the tensors that the folder holds."""
        group, weight = self.group(name, is_linear), self.tensors[f"{name}.weight"]
        scale, (n, k) = self.tensors.get(f"{name}.weight_scale"), weight.shape
        if group is None or scale is None:
            return group is None and scale is None
        size = (group["input_activations"] or {}).get("group_size", 1)
        if k % size or not (is_linear or len(scale) == n or scale.dim() == 1):
            return False  # Inputs come in whole groups, and a head's scales by the word.
        needed = {
            "tensor": ((1,), torch.float32),
            "channel": ((n, 1), torch.float32),
            "block": ((-(-n // 128), -(-k // 128)), torch.float32),
            "group": ((n, k // 32), torch.uint8),
        }[group["weights"]["strategy"]]
        return weight.dtype == E4M3 and (scale.shape, scale.dtype) == needed

    def stacks(self, names):
        first, *rest = map(self.group, names)
        is_blockwise = first is not None and first["weights"]["strategy"] == "block"
        is_cut = any(len(self.tensors[f"{name}.weight"]) % 128 for name in names[:-1])
        return all(group == first for group in rest) and not (is_blockwise and is_cut)

    def takes_experts(self, block, parts=("gate_proj", "up_proj", "down_proj")):
        """vLLM looks the first expert up by the folder's names, and SGLang by the usual ones."""
        lookups = [f"{block}.0.{part}" for part in (*parts, "gate_proj", "up_proj", "down_proj")]
        first, *rest = map(self.group, lookups)
        names = [key[:-7] for key in self.tensors if re.fullmatch(rf"{block}\..*weight", key)]
        if not names or {name.rpartition(".")[2] for name in names} != set(parts):
            return False
        if first is not None:
            pair = [(first[key] or {}).get("strategy") for key in ("weights", "input_activations")]
            is_mx = first["weights"].get("group_size") == 32
            is_cut = pair[0] == "block" and len(self.tensors[f"{block}.0.{parts[0]}.weight"]) % 128
            if is_cut or not (is_mx or pair in KERNELS_FOR_EXPERTS):
                return False
        return all(group == first for group in rest) and all(map(self.fits, names))

    def takes_the_llama(self):
        layers = [
            key.removesuffix(".weight") for key in self.tensors if key[-12:] == "_proj.weight"
        ]
        stacks = [[f"{LAYER}.{block}.{part}" for part in parts] for block, parts in STACKS]
        is_whole = all(map(self.fits, layers)) and self.fits("lm_head", is_linear=False)
        return is_whole and all(map(self.stacks, stacks))


def mixture(kind, layers=1):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "moe_intermediate_size": 32,
        "head_dim": 16,
    }
    counts = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": layers}
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1, "intermediate_size_mlp": 32}
    config = transformers.AutoConfig.for_model(kind, vocab_size=8, **sizes, **counts, **experts)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("kind", EXPERTS)
def test_unquantized_experts_and_routers_are_built_unquantized(kind, tmp_path):
    model, skip = mixture(kind), ["--skip=*.experts"]
    model.save_pretrained(tmp_path / "plain")
    assert main(["quantize", str(tmp_path / "plain"), str(tmp_path / "streamed"), *skip]) == 0
    lineal.save(frozen(model, skip="*.experts"), tmp_path / "saved")
    model.save_pretrained(tmp_path / "own")

    for server in (Server(tmp_path / name) for name in ("streamed", "saved", "own")):
        for part in ("0.gate_proj", "0.up_proj", "0.down_proj", "0.w1", "gate_up_proj"):
            assert server.group(f"{LAYER}.{EXPERTS[kind]}.{part}") is None
        for key, tensor in server.tensors.items():
            if key.startswith(LAYER) and key.endswith(".weight") and tensor.dim() == 2:
                assert server.fits(key.removesuffix(".weight")), key


@pytest.mark.filterwarnings("ignore:transformers cannot use")
@pytest.mark.parametrize("kind", ["mixtral", "granitemoe", "qwen3_moe"])
def test_each_layer_of_experts_is_built_as_it_is_stored(kind, tmp_path):
    model = lineal.convert(mixture(kind, layers=3), skip="*.experts")
    lineal.convert(model, only="*.0.*.experts")
    lineal.save(model, tmp_path / "one")
    frozen(model, "mxfp8", only="*.1.*.experts").save_pretrained(tmp_path / "two")

    parts = [("w1", "w3", "w2")] * (kind == "mixtral")
    for name, count in (("one", 1), ("two", 2)):
        server = Server(tmp_path / name)
        blocks = [f"model.layers.{index}.{EXPERTS[kind]}" for index in range(3)]
        assert all(server.takes_experts(block, *parts) for block in blocks[:count])
        for part in ("gate_proj", "up_proj", "down_proj", *sum(parts, ())):
            assert all(server.group(f"{block}.0.{part}") is None for block in blocks[count:])


@pytest.mark.parametrize(
    ("kind", "recipe", "inner", "fault"),
    [
        ("qwen3_moe", "fp8-block", 128, None),
        ("qwen3_moe", "fp8-block", 192, "128 and 192, are not both multiples of 128"),
        ("qwen3_moe", "mxfp8", 40, "transformers, vLLM .* multiples of 32"),
        ("qwen3_moe", Recipe(weight_only=True), 32, "with unquantized inputs"),
        ("gpt_oss", "fp8", 32, "only lineal.load .* interleaved gate"),
    ],
    ids=str,
)
def test_saving_warns_exactly_when_a_server_would_refuse_experts(
    kind, recipe, inner, fault, tmp_path
):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lineal.save(frozen(sized_mixture(kind, inner=inner), recipe, only="*.experts"), tmp_path)
    said = [str(warning.message) for warning in caught if warning.category is UserWarning]

    assert Server(tmp_path).takes_experts(f"{LAYER}.mlp.experts") == (fault is None) == (not said)
    assert all(re.search(fault, text) for text in said)


def test_experts_that_are_linear_layers_are_ignored_a_whole_block_at_a_time(tmp_path):
    model = tiny(num_hidden_layers=2)
    for layer in model.model.layers:
        experts = (torch.nn.ModuleDict({"w2": torch.nn.Linear(8, 8)}) for _ in range(2))
        layer.mlp.experts = torch.nn.ModuleList(experts)
    lineal.save(lineal.convert(model, skip="*.1.mlp.experts"), tmp_path / "whole")
    groups = [
        Server(tmp_path / "whole").group(f"model.layers.{index}.mlp.experts.0.gate_proj")
        for index in range(2)
    ]
    assert groups[0] is not None and groups[1] is None

    model.model.layers[0].mlp.experts[1].w2.recipe = "none"
    with pytest.warns(UserWarning, match=r"one layer of .*experts\.0\.w2 and .*experts\.1\.w2"):
        lineal.save(model, tmp_path / "part")


@pytest.mark.parametrize(
    ("recipe", "options", "sizes", "fault"),
    [
        *[(format, {}, {}, None) for format in FORMATS],
        (Recipe(weight_only=True), {"skip": "*.self_attn"}, {}, None),
        ("fp8", {"include": "lm_head"}, {"intermediate_size": 200}, None),
        ("fp8", {"skip": "*.v_proj"}, {}, r"one layer of .*q_proj and .*v_proj"),
        ("fp8", {"skip": "*.gate_proj"}, {}, r"one layer of .*gate_proj and .*up_proj"),
        ("fp8-block", {}, {"num_key_value_heads": 1}, r"k_proj, whose 64 rows"),
        ("fp8-block", {"skip": "*.down_proj"}, {"intermediate_size": 192}, "gate_proj, whose 192"),
        ("fp8-block", {"skip": GATED}, {"intermediate_size": 192}, "192 columns of .*down_proj"),
        (Recipe("fp8-block", weight_only=True), {"skip": GATED}, {"intermediate_size": 192}, None),
        ("fp8-block", {"include": "lm_head"}, {}, "lm_head has a scale for each block"),
        ("mxfp8", {}, {"intermediate_size": 200}, r"200 columns of .*down_proj"),
    ],
    ids=str,
)
def test_saving_warns_exactly_when_a_server_would_refuse(recipe, options, sizes, fault, tmp_path):
    model = frozen(tiny(tie_word_embeddings=False, **sizes), recipe, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lineal.save(model, tmp_path)
    said = [str(warning.message) for warning in caught if "cannot use" in str(warning.message)]

    assert Server(tmp_path).takes_the_llama() == (fault is None) == (not said)
    assert all("vLLM and SGLang" in text and re.search(fault, text) for text in said)


def test_recipes_may_differ_between_stacks_but_not_within_one(tmp_path):
    model = lineal.convert(tiny(tie_word_embeddings=False), "fp8-block", skip="*.mlp")
    lineal.save(lineal.convert(model, "fp8", skip="*.self_attn"), tmp_path / "between")
    assert Server(tmp_path / "between").takes_the_llama()

    model.model.layers[0].self_attn.k_proj.recipe = "fp8"
    with pytest.warns(UserWarning, match="give them one recipe"):
        lineal.save(model, tmp_path / "within")
    assert not Server(tmp_path / "within").takes_the_llama()


def test_save_pretrained_says_what_a_server_would_refuse(tmp_path):
    with pytest.warns(UserWarning, match="skip both or neither"):
        frozen(tiny(), skip="*.v_proj").save_pretrained(tmp_path)


def test_the_command_says_what_a_server_would_refuse(tmp_path, capsys):
    model = mixture("qwen2_moe")
    model.save_pretrained(tmp_path / "plain")
    options = ["--skip=*.q_proj", "--include=*.shared_expert_gate"]
    assert main(["quantize", str(tmp_path / "plain"), str(tmp_path / "out"), *options]) == 0
    said = capsys.readouterr().err
    assert "skip both or neither" in said and "shared_expert_gate is a router" in said
