"""Write a folder beside its destination, and move it there only when it is whole."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lineal.checkpoint.source import CONFIG, MANIFEST

_OWN_SUBFOLDERS = ("additional_chat_templates", ".cache")


def require_writable(destination: Path, force: bool) -> None:
    """`force` deletes the folder, so it applies to nothing but a checkpoint."""
    if not destination.exists():
        return
    if not destination.is_dir():
        raise FileExistsError(f"{destination} is a file; name a folder")
    if destination.samefile(Path.cwd()):
        raise FileExistsError(f"{destination} is the working directory; name a folder of its own")
    if os.path.ismount(destination):
        raise FileExistsError(f"{destination} is a mount point; name a folder inside it")
    entries = list(destination.iterdir())
    if not entries:
        return
    if not force:
        raise FileExistsError(
            f"{destination} is not empty; name another folder, or replace it with --force "
            "(force=True in Python)"
        )
    has_settings = any((destination / name).is_file() for name in (CONFIG, MANIFEST))
    is_model = has_settings and any(destination.glob("*.safetensors"))
    if not is_model or any(p.is_dir() and p.name not in _OWN_SUBFOLDERS for p in entries):
        raise FileExistsError(
            f"{destination} holds other things than one checkpoint, so it is not replaced even "
            "by force; remove it yourself, or name another folder"
        )


@contextmanager
def staged(folder: str | os.PathLike[str], force: bool) -> Iterator[Path]:
    """An empty folder that becomes `folder` if the block succeeds, and vanishes otherwise."""
    destination = Path(folder).resolve()
    require_writable(destination, force)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".lineal-", dir=destination.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        yield new
        # Hours may have passed.
        require_writable(destination, force)
        try:
            if destination.exists():
                destination.rename(old)
            new.rename(destination)
        except BaseException:
            if old.exists() and not destination.exists():
                old.rename(destination)
            raise
