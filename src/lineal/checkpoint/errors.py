"""One kind of error for the many that transformers raises about a bad file."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError

_BAD_FILE_ERRORS = (OSError, ValueError, KeyError, TypeError, SafetensorError, StrictDataclassError)


@contextmanager
def loading(part: str, name: str) -> Iterator[None]:
    try:
        yield
    except _BAD_FILE_ERRORS as error:
        cause = str(error).strip().partition("\n\n")[0]
        raise ValueError(f"cannot load the {part} of {name}: {cause}") from error
