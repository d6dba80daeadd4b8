"""The versions of what users store, and the error for what cannot be read."""

from torch import Tensor

FORMAT_VERSION = 1
"""Of codes and scales as plain tensors, of a sparse layer's keys, and of most folders."""
EXPERTS_VERSION = 2
"""Of a folder with quantized experts."""
FOLDER_VERSION = 3
"""Of a folder with rotated or 4-bit codes, and so the newest."""
PICKLE_VERSION = 3


class CheckpointError(ValueError):
    """A stored weight that cannot be loaded as it is."""


def require_known_version(version: int, what: str, newest: int = FORMAT_VERSION) -> None:
    if version > newest:
        raise CheckpointError(
            f"{what} has format version {version}, but this lineal reads up to {newest}; "
            "upgrade lineal"
        )


def described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return "missing" if value is None else f"a {type(value).__name__}"
