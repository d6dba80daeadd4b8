"""Print what each format costs a language model: the tables of docs/numerics.md.

    python scripts/measure_formats.py accuracy HuggingFaceTB/SmolLM2-135M-Instruct
    python scripts/measure_formats.py gap HuggingFaceTB/SmolLM2-135M-Instruct

accuracy: against the model in fp32, the KL divergence of the next token, and the relative error of
all converted layers' weight gradients together.
gap: in bf16, the mean distance between a token's log-probability when it is decoded through the
key-value cache, and when its whole sequence is scored in one call.
"""

import argparse
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

import lineal
from lineal.core.formats import FORMATS
from lineal.tools.evaluation.text import read_text, token_windows

_WEIGHT_ONLY = "+weight_only"
_RECIPES = [*FORMATS, *(name + _WEIGHT_ONLY for name in FORMATS if name != "none")]
_PROMPT = 16


def converted(model: Any, recipe: str) -> Any:
    """A copy of the modules, which shares the Parameters."""
    twin = copy.deepcopy(model, {id(x): x for x in model.parameters()})
    format = recipe.removesuffix(_WEIGHT_ONLY)
    return lineal.convert(twin, lineal.Recipe(format, weight_only=format != recipe))


def training_step(model: Any, windows: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Each window's log-probabilities, and the gradients of the converted weights."""
    model.zero_grad()
    predictions = []
    for window in windows.split(1):
        output = model(window, labels=window, use_cache=False)
        output.loss.backward()
        predictions.append(output.logits.detach()[0, :-1].log_softmax(-1))
    layers = [model.get_submodule(row.name) for row in lineal.explain(model) if row.recipe]
    return predictions, [layer.weight.grad for layer in layers]


def accuracy(model: Any, recipes: Sequence[str], windows: Tensor) -> Iterator[str]:
    exact, exact_gradients = training_step(converted(model, "none"), windows)
    size = torch.stack([gradient.norm() for gradient in exact_gradients]).norm()
    for recipe in recipes:
        ours, gradients = training_step(converted(model, recipe), windows)
        kl = torch.cat([(p.exp() * (p - q)).sum(1) for p, q in zip(exact, ours, strict=True)])
        errors = [(a - b).norm() for a, b in zip(gradients, exact_gradients, strict=True)]
        yield f"| {recipe} | {kl.mean():.4f} | {torch.stack(errors).norm() / size:.3f} |"


@torch.no_grad()
def decoded(model: Any, windows: Tensor) -> Tensor:
    """The logits after the prompt and after each later token, which comes in a call of its own."""
    cache, logits = None, []
    for tokens in (windows[:, :_PROMPT], *windows[:, _PROMPT:-1].split(1, 1)):
        output = model(tokens, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        logits.append(output.logits[:, -1])
    return torch.stack(logits, 1)


@torch.no_grad()
def gap(model: Any, recipes: Sequence[str], windows: Tensor) -> Iterator[str]:
    for recipe in recipes:
        twin = converted(model, recipe)
        twin = twin if recipe == "none" else lineal.freeze(twin)
        scored = twin(windows, use_cache=False).logits[:, _PROMPT - 1 : -1]
        first, second = (
            logits.log_softmax(-1, dtype=torch.float32).gather(2, windows[:, _PROMPT:, None])
            for logits in (scored, decoded(twin, windows))
        )
        yield f"| {recipe} | {(first - second).abs().mean():.3f} |"


_MEASURES = {
    "accuracy": (accuracy, torch.float32, 3, 512, ("KL divergence", "gradient error")),
    "gap": (gap, torch.bfloat16, 16, 48, ("gap in log-probability",)),
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=_MEASURES)
    parser.add_argument("model", help="a causal language model's Hugging Face name or folder")
    parser.add_argument("--recipes", nargs="+", choices=_RECIPES, default=list(FORMATS))
    parser.add_argument("--sequences", type=int, help="default: 3 for accuracy, 16 for the gap")
    parser.add_argument("--length", type=int, help="default: 512 for accuracy, 48 for the gap")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args(argv)
    measure, dtype, sequences, length, columns = _MEASURES[arguments.measure]
    sequences, length = arguments.sequences or sequences, arguments.length or length
    if length <= _PROMPT:
        parser.error(f"--length is {length}, but must exceed the prompt's {_PROMPT} tokens")
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    windows = torch.stack(token_windows(read_text(None), tokenizer, sequences * length, length))
    print(f"| {' | '.join(('recipe', *columns))} |\n|---|{'---:|' * len(columns)}")
    for row in measure(model.to(arguments.device), arguments.recipes, windows.to(arguments.device)):
        print(row, flush=True)


if __name__ == "__main__":
    main()
