"""A model's folder, here or on the hub: its settings, its safetensors and its other files."""

import glob
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lineal.core.versions import CheckpointError
from lineal.nn.sparse_state import holds_sparse

CONFIG = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_COMPANIONS = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab*.json",
    "vocab*.txt",
    "merges.txt",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "tekken.json",
    "normalizer.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
    "generation_config.json",
    "LICENSE*",
    "NOTICE*",
)
"""What a copy of a model takes along. Weights in other formats are not among them."""
_CODE = "*.py"


def only_cached_commit(name: str) -> str | None:
    """The commit of this hub model that the machine has fetched, if there is just one."""
    try:
        folder = repo_folder_name(repo_id=name, repo_type="model")
    except HFValidationError:
        return None
    commits = list(Path(huggingface_hub.constants.HF_HUB_CACHE, folder).glob("snapshots/*"))
    return commits[0].name if len(commits) == 1 else None


class Source:
    """Opening one fetches the small files alone, so a bad config costs no large download."""

    def __init__(self, name: str, revision: str | None = None, with_code: bool = False) -> None:
        self.name, self._revision = name, revision
        self._companions = [*_COMPANIONS, *[_CODE] * with_code]
        self._is_local = Path(name).exists()
        self.folder = (
            Path(name) if self._is_local else self._fetch([CONFIG, INDEX, *self._companions])
        )
        # Later fetches stay on this commit, even if the branch moves.
        self.commit = self._revision = None if self._is_local else self.folder.name
        self.config_file = self.folder / CONFIG
        if not self.config_file.is_file():
            raise CheckpointError(
                f"{name} is not a folder with a {CONFIG}; pass the model's folder"
            )

    def _fetch(self, patterns: list[str]) -> Path:
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    self.name, revision=self._revision, allow_patterns=patterns
                )
            )
        except (OSError, HFValidationError) as error:
            raise OSError(
                f"{self.name} is no folder, and fetching it from the Hugging Face hub failed "
                f"({type(error).__name__}); check the name, the connection and, for a gated "
                "model, `hf auth login`"
            ) from error

    def copy_companions(self, destination: Path) -> None:
        """Copy the tokenizer, the licence and the like, where `destination` has none."""
        for pattern in self._companions:
            for path in self.folder.glob(pattern):
                target = destination / path.relative_to(self.folder)
                if path.is_file() and not target.exists():
                    target.parent.mkdir(exist_ok=True)
                    shutil.copyfile(path, target)

    @contextmanager
    def weights(self) -> Iterator["Weights"]:
        index = self.folder / INDEX
        # Beside an index, transformers too prefers the single file.
        is_sharded = index.is_file() and not (self.folder / SINGLE_FILE).is_file()
        listed = _weight_map(index) if is_sharded else {}
        names = sorted(set(listed.values())) or [SINGLE_FILE]
        if not self._is_local:
            self._fetch([glob.escape(name) for name in names])
        if not is_sharded and not (self.folder / SINGLE_FILE).is_file():
            raise CheckpointError(
                f"{self.name} has neither {SINGLE_FILE} nor {INDEX}; lineal reads no pickles, "
                "so convert the weights to safetensors"
            )
        with ExitStack() as files:
            weights = Weights([self.folder / name for name in names], files)
            for key, name in listed.items():
                if key not in weights.headers:
                    raise CheckpointError(
                        f"{self.folder / name} lacks {key}, which {INDEX} lists; get the file again"
                    )
            yield weights


class Header(NamedTuple):
    file: Path
    dtype: str
    """As safetensors names it, such as "BF16"."""
    shape: tuple[int, ...]


class Weights:
    """The tensors of a folder. Each is read when asked for, into memory of its own."""

    def __init__(self, paths: Sequence[Path], files: ExitStack) -> None:
        self.paths = paths
        self.headers: dict[str, Header] = {}
        self._files: dict[Path, Any] = {}
        for path in paths:
            with _reading(path):
                # A memory map would count twice, and tie the model to a file that may change.
                file = files.enter_context(safe_open(path, "pt", backend="pread"))
            self._files[path] = file
            for key in file.offset_keys():
                if key in self.headers:
                    raise CheckpointError(
                        f"{key} is in both {self.headers[key].file} and {path}; "
                        "the shards come from different saves"
                    )
                part = file.get_slice(key)
                self.headers[key] = Header(path, part.get_dtype(), tuple(part.get_shape()))

    def read(self, key: str) -> Tensor:
        path = self.headers[key].file
        with _reading(f"{key} of {path}"):
            return self._files[path].get_tensor(key)

    def sparse_layers(self) -> list[str]:
        """The modules that are stored as kept blocks, and so have no key `weight`."""
        names = dict.fromkeys(key.rpartition(".")[0] for key in self.headers)
        return [name for name in names if holds_sparse(self.headers, f"{name}.")]

    def where(self, key: str) -> str:
        """The tensor and its file, for a message."""
        return f"{key} in {self.headers[key].file}"


def read_json(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path} is not JSON ({error}); get the file again") from error
    if not isinstance(settings, dict):
        raise CheckpointError(f"{path} holds a {type(settings).__name__}, not a JSON object")
    return settings


def write_json(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _weight_map(index: Path) -> dict[str, str]:
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict) or not listed:
        raise CheckpointError(f"{index} has no weight_map; get the file again")
    for key, name in listed.items():
        is_plain = isinstance(name, str) and not set(name) & set("/\\:\0")
        if not is_plain or not fnmatchcase(name, "*.safetensors"):
            raise CheckpointError(
                f"{index} puts {key} in {name!r}, but a shard must be a .safetensors file in "
                "the same folder"
            )
    return listed


@contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise CheckpointError(
            f"cannot read {what} ({error}); the file is missing, cut short or damaged, "
            "so get it again"
        ) from error
