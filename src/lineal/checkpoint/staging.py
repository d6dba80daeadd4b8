"""Write a folder beside its destination, and move it there only when it is whole."""

import ctypes
import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lineal.checkpoint import source
from lineal.checkpoint.source import CONFIG, INDEX, MANIFEST, set_aside

_OWN_SUBFOLDERS = ("additional_chat_templates", ".cache")
_SETTINGS = (CONFIG, source.MODELOPT, source.GENERATION)
_PICKLES = ("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def require_writable(destination: Path, force: bool) -> None:
    """`force` applies to nothing but the folder of one checkpoint."""
    if not destination.exists() and set_aside(destination).exists():
        set_aside(destination).rename(destination)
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
            f"{destination} is not empty; name another folder, or replace its model with --force "
            "(force=True in Python)"
        )
    shards = _shards(destination)
    is_model = shards and any((destination / name).is_file() for name in (CONFIG, MANIFEST))
    # Servers read every safetensors file that they find, so none may stay beside the new ones.
    others = [
        path.name
        for path in entries
        if (path.is_dir() or path.suffix == ".safetensors" or not is_model)
        and path.name not in (*shards, *_OWN_SUBFOLDERS)
    ]
    if others or not is_model:
        raise FileExistsError(
            f"{destination} holds other things than one checkpoint, such as "
            f"{min(others, default=entries[0].name)}, so even force does not replace it; move "
            "them, or name another folder"
        )


@contextmanager
def staged(folder: str | os.PathLike[str], force: bool) -> Iterator[Path]:
    """An empty folder that becomes `folder` if the block succeeds, and vanishes otherwise."""
    from safetensors import SafetensorError

    destination = Path(folder).resolve()
    require_writable(destination, force)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".lineal-", dir=destination.parent) as scratch:
        new = Path(scratch, "new")
        new.mkdir()
        try:
            yield new
        except Exception as error:
            if type(error) not in (SafetensorError, Exception):  # The latter is from tokenizers.
                raise
            raise OSError(f"cannot write {destination} ({error}); is the disk full?") from error
        for shard in new.glob("*.safetensors"):  # safetensors lets none but the owner read them.
            shard.chmod(new.stat().st_mode & 0o666)
        _sync(*new.rglob("*"))
        require_writable(destination, force)  # Hours may have passed.
        if destination.exists():
            _link_other_files(destination, new)
        _sync(new)
        _replace(destination, new)
        _sync(destination.parent)


def _shards(folder: Path) -> set[str]:
    names = {p.name for p in folder.glob("model-*-of-*.safetensors")} | {source.SINGLE_FILE}
    with suppress(OSError, ValueError):
        names |= set(source.weight_map(folder / INDEX).values())
    return {name for name in names if (folder / name).is_file()}


def _link_other_files(old: Path, new: Path) -> None:
    """All but the old model stays. So does its tokenizer, unless it would mix with a new one."""
    written = {path.name for path in new.iterdir()}
    # Beside a manifest, a config.json is the user's own.
    globs = (MANIFEST,) if (old / MANIFEST).is_file() else (*_SETTINGS, *_PICKLES)
    stale = {*written, *(path.name for glob in globs for path in old.glob(glob))}
    stale |= {INDEX, *_shards(old)}
    if written.intersection(source.TOKENIZER):
        stale |= {*source.TOKENIZER, "additional_chat_templates"}
    shutil.copytree(
        old,
        new,
        symlinks=True,
        ignore=lambda folder, _: stale if Path(folder) == old else (),
        copy_function=_link_or_copy,
        dirs_exist_ok=True,
    )


def _link_or_copy(old: str, new: str) -> None:
    try:
        os.link(old, new)
    except OSError:  # Mounted buckets have no hard links, and another user's file may allow none.
        shutil.copy2(old, new)
        _sync(Path(new))


def _replace(destination: Path, new: Path) -> None:
    aside = set_aside(destination)
    if not destination.exists():
        new.rename(destination)
    elif not _exchange(new, destination):
        shutil.rmtree(aside, ignore_errors=True)
        try:
            destination.rename(aside)
            new.rename(destination)
        finally:
            if aside.exists():
                aside.rename(new if destination.exists() else destination)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, which Linux can on local file systems."""
    swap = sys.platform == "linux" and getattr(ctypes.CDLL(None), "renameat2", None)
    paths = _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second)
    return bool(swap and swap(*paths, _RENAME_EXCHANGE) == 0)


def _sync(*paths: Path) -> None:
    for path in paths if os.name == "posix" else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some network file systems sync no folders.
                raise
        finally:
            os.close(descriptor)
