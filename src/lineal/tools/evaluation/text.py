"""The text to evaluate on, and its windows of tokens."""

import io
import json
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

DEFAULT_TEXT = "pydoc_data.topics"
FEWEST_TOKENS = 16

_CHARACTERS_A_TOKEN = 32
"""Far more than any tokenizer averages. It spares tokenizing the whole of a huge file."""


def read_text(path: Path | None) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file; without one, Python's language reference."""
    if path is None:
        return "\n".join(topics.values())
    try:
        data = path.read_bytes()
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}; pass a text file") from error
    except UnicodeError as error:
        raise ValueError(f"{path} is not Unicode text ({error}); save it as UTF-8") from error
    if not text.strip():
        raise ValueError(f"{path} is empty; pass a file with some text, or drop --text")
    return text


def token_windows(
    text: str, tokenizer: PreTrainedTokenizerBase, tokens: int, length: int
) -> list[Tensor]:
    """Cut the first `tokens` of `text` into 1-D windows of at most `length`.

    Each window opens with the start token if the tokenizer uses one, as the model expects.
    """
    ids = tokenizer.encode(text[: tokens * _CHARACTERS_A_TOKEN], add_special_tokens=False)
    if len(ids) < FEWEST_TOKENS:
        raise ValueError(
            f"the text is too short: it has {len(ids)} of the {FEWEST_TOKENS} tokens needed; "
            "pass a longer one"
        )
    start = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]
    step = length - len(start)
    stream = [token for at in range(0, len(ids), step) for token in start + ids[at : at + step]]
    return [window for window in torch.tensor(stream[:tokens]).split(length) if len(window) > 1]
