"""A model's folder, here or on the hub: its settings, its safetensors and its other files."""

import glob
import json
import shutil
import warnings
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lineal.checkpoint import require_package
from lineal.core.versions import FOLDER_VERSION, CheckpointError, require_known_version
from lineal.nn import selection
from lineal.nn.file_codes import PACKED, ROTATED_SCALE
from lineal.nn.sparse_state import holds_sparse

CONFIG = "config.json"
MANIFEST = "lineal.json"
"""In the place of `CONFIG`, for a module that is no transformers model. Such a folder holds
codes as [1, N, K], so that no plain loader takes them for a weight."""
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
GENERATION = "generation_config.json"
MODELOPT = "hf_quant_config.json"
FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
E2M1 = "E2M1"
"""What `Weights` calls the dtype of 4-bit codes, which the files hold as bytes."""

TOKENIZER = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)
_COMPANIONS = (
    *TOKENIZER,
    "vocab*.json",
    "vocab*.txt",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "normalizer.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
    GENERATION,
    "LICENSE*",
    "NOTICE*",
)
"""What a copy of a model takes along. Weights in other formats are not among them."""
_CODE = "*.py"


def rooted(model: nn.Module) -> nn.Module:
    """In a folder every layer has a name, even one that is the whole module."""
    is_layer = model in selection.linears(model) | selection.experts(model)
    return nn.ModuleDict({"layer": model}) if is_layer else model


def set_aside(folder: Path) -> Path:
    """Where a checkpoint waits while it is replaced, if the file system cannot swap folders."""
    folder = folder.resolve()
    return folder.parent / f".{folder.name}.replaced"


class Source:
    """Opening one fetches the small files alone, so a bad config costs no large download."""

    def __init__(self, name: str, revision: str | None = None, with_code: bool = False) -> None:
        self.name, self._revision = name, revision
        self._companions = [*_COMPANIONS, *[_CODE] * with_code]
        here = next(filter(Path.exists, (Path(name), set_aside(Path(name)))), None)
        self._is_local, self._is_partial = here is not None, False
        self.folder = here or self._fetch([CONFIG, MANIFEST, MODELOPT, INDEX, *self._companions])
        # Later fetches stay on this commit, even if the branch moves.
        self.commit = self._revision = None if self._is_local else self.folder.name
        self.is_module = (self.folder / MANIFEST).is_file()
        self.config_file = self.folder / (MANIFEST if self.is_module else CONFIG)
        if not self.config_file.is_file():
            raise CheckpointError(
                f"{name} is not a folder with a {CONFIG} or a {MANIFEST}; pass the model's folder"
            )

    @cached_property
    def settings(self) -> dict[str, Any]:
        settings = read_json(self.config_file)
        if self.is_module:
            require_known_version(settings.get("version", 0), str(self.config_file), FOLDER_VERSION)
        return settings

    def quantization(self) -> tuple[Any, Path]:
        """The settings, if any, and their file. Models of several parts may keep them with the
        text model's, and ModelOpt in a file of its own."""
        text = self.settings.get("text_config")
        nested = text.get("quantization_config") if isinstance(text, dict) else None
        found, file = self.settings.get("quantization_config") or nested, self.folder / MODELOPT
        if not found and file.is_file():
            return {"quant_method": "modelopt"} | read_json(file), file
        return found, self.config_file

    def require_unquantized(self) -> None:
        if self.quantization()[0]:
            raise CheckpointError(
                f"{self.name} is already quantized; pass the model that it was made from"
            )

    def class_name(self) -> str:
        names = self.settings.get("architectures")
        if not isinstance(names, list) or not names or not isinstance(names[0], str):
            raise CheckpointError(
                f'{self.config_file} names no transformers class under "architectures"; build the '
                "module yourself, and pass it to lineal.load as into="
            )
        return names[0]

    def _fetch(self, patterns: list[str]) -> Path:
        require_package("huggingface_hub", f"{self.name} is no folder, and fetching it")
        from huggingface_hub.errors import HFValidationError

        try:
            return self._download(patterns)
        except (OSError, HFValidationError) as error:
            # Offline, the hub refuses a cache that lacks any of the files, be it the licence.
            if cached := getattr(error, "snapshot_path", None):
                self._is_partial = True
                return Path(cached)
            raise OSError(
                f"{self.name} is no folder, and fetching it from the Hugging Face hub failed "
                f"({type(error).__name__}); check the name, the connection and, for a gated "
                "model, `hf auth login`"
            ) from error

    def _download(self, patterns: list[str]) -> Path:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(self.name, revision=self._revision, allow_patterns=patterns))

    def copy_companions(self, destination: Path) -> None:
        """Copy the tokenizer, the licence and the like, where `destination` has none."""
        if self._is_partial:
            warnings.warn(
                f"the hub is out of reach, and the cache lacks some files of {self.name}; check "
                "that the new folder has the tokenizer and the licence",
                stacklevel=2,
            )
        for pattern in self._companions:
            for path in self.folder.glob(pattern):
                target = destination / path.relative_to(self.folder)
                if path.is_file() and not target.exists():
                    target.parent.mkdir(exist_ok=True)
                    (copy_json if path.suffix == ".json" else shutil.copyfile)(path, target)

    @contextmanager
    def weights(self) -> Iterator["Weights"]:
        index = self.folder / INDEX
        # Beside an index, transformers too prefers the single file.
        is_sharded = index.is_file() and not (self.folder / SINGLE_FILE).is_file()
        listed = weight_map(index) if is_sharded else {}
        names = sorted(set(listed.values())) or [SINGLE_FILE]
        if not (self._is_local or all((self.folder / name).is_file() for name in names)):
            self._fetch([glob.escape(name) for name in names])
        if not is_sharded and not (self.folder / SINGLE_FILE).is_file():
            raise CheckpointError(
                f"{self.name} has neither {SINGLE_FILE} nor {INDEX}; lineal reads no pickles, "
                "so convert the weights to safetensors"
            )
        with ExitStack() as files:
            weights = Weights(self, names, files)
            held = set(map(weights.stored_as, weights.headers))
            for key, name in listed.items():
                if key not in held:
                    raise CheckpointError(
                        f"{self.folder / name} lacks {key}, which {INDEX} lists; get the file again"
                    )
            yield weights


class Header(NamedTuple):
    file: Path
    dtype: str
    """As safetensors names it, such as "BF16"."""
    shape: tuple[int, ...]
    run: int = 1
    """The columns are padded to a multiple of this."""


class Weights:
    """The tensors of a folder. Each is read when asked for, into memory of its own.

    A module's folder is shown with its codes as matrices, and tied tensors under every name.
    4-bit codes are shown under the name of their weight, as [..., N, K], and read as bytes.
    """

    def __init__(self, source: Source, names: list[str], files: ExitStack) -> None:
        from safetensors import safe_open

        self.source, self.folder, self.config = source, source.folder, source.config_file.name
        self.paths = [source.folder / name for name in names]
        self.headers: dict[str, Header] = {}
        self._files: dict[Path, Any] = {}
        for path in self.paths:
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
        for key, header in self.headers.items() if source.is_module else ():
            if is_folded(key, header.dtype == "F8_E4M3", self.headers):
                self.headers[key] = header._replace(shape=header.shape[1:])
        self._ties = source.settings.get("ties", {}) if source.is_module else {}
        self.headers |= {k: self.headers[to] for k, to in self._ties.items() if to in self.headers}
        found = {key: shown for key in self.headers if (shown := self._as_weight(key))}
        self._stored_as = {name: key for key, (name, _) in found.items()}
        self.headers = dict(found.get(key, (key, header)) for key, header in self.headers.items())

    def _as_weight(self, key: str) -> tuple[str, Header] | None:
        """For 4-bit codes, as compressed-tensors, ModelOpt and gpt-oss hold them."""
        (file, dtype, shape, _), (name, _, part) = self.headers[key], key.rpartition(".")
        if dtype != "U8":
            return None
        if self.source.is_module and name not in self.source.settings.get("layer_dtypes", ()):
            name = name.rsplit(".", 2)[0]  # That of the experts, if this is one of their matrices.
            if name not in self.source.settings.get("layer_dtypes", ()):
                return None  # A module may have such tensors of its own.
        if part in (PACKED, "weight") and len(shape) == 2:
            weight, shape = key.removesuffix(part) + "weight", (shape[0], 2 * shape[1])
            scale = self.headers.get(f"{weight}_scale")
        elif part.endswith("_blocks") and len(shape) == 4:
            weight, shape = key.removesuffix("_blocks"), (*shape[:2], 2 * shape[2] * shape[3])
            scale = self.headers.get(f"{weight}_scales")
        else:
            return None
        if (weight != key and weight in self.headers) or (weight == key and scale is None):
            return None
        return weight, Header(file, E2M1, shape, 16 if scale and scale.dtype == "F8_E4M3" else 32)

    @cached_property
    def dtype(self) -> torch.dtype:
        """That of the stored model."""
        named = self.source.settings.get("dtype") or self.source.settings.get("torch_dtype")
        if isinstance(dtype := getattr(torch, str(named), None), torch.dtype):
            return dtype
        found = (header.dtype for key, header in self.headers.items() if key.endswith(".weight"))
        return FLOATS[next((dtype for dtype in found if dtype in FLOATS), "BF16")]

    def origin(self, key: str) -> str:
        return self._ties.get(key := self.stored_as(key), key)

    def stored_as(self, key: str) -> str:
        return self._stored_as.get(key, key)

    def read(self, key: str) -> Tensor:
        path, dtype, shape, _ = self.headers[key]
        shape = (*shape[:-1], shape[-1] // 2) if dtype == E2M1 else shape
        with _reading(f"{key} of {path}"):
            return self._files[path].get_tensor(self.origin(key)).reshape(shape)

    def model_keys(self) -> list[str]:
        """The stored keys, and the dense weights that sparse layers stand for."""
        return [*self.headers, *(f"{name}.weight" for name in self.sparse_layers())]

    def sparse_layers(self) -> list[str]:
        """The modules that are stored as kept blocks, and so have no key `weight`."""
        names = dict.fromkeys(key.rpartition(".")[0] for key in self.headers)
        return [name for name in names if holds_sparse(self.headers, f"{name}.")]

    def where(self, key: str) -> str:
        """The tensor and its file, for a message."""
        return f"{self.stored_as(key)} in {self.headers[key].file}"


def is_folded(key: str, is_fp8: bool, keys: Container[str]) -> bool:
    """In a module's folder, codes have one more dimension, so that no plain layer takes them."""
    is_rotated = key.removesuffix("weight") + ROTATED_SCALE in keys
    return key.endswith(".weight") and (is_fp8 or is_rotated)


def _json_in(path: Path) -> tuple[Any, str]:
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
        return json.loads(text), text
    except ValueError as error:
        raise CheckpointError(
            f"{path} is not JSON ({error}); correct it, or get the file again"
        ) from error


def copy_json(path: Path, target: Path) -> None:
    """As UTF-8 without a byte-order mark, which is all that transformers reads."""
    target.write_bytes(_json_in(path)[1].encode())


def read_json(path: Path) -> dict[str, Any]:
    settings, _ = _json_in(path)
    if not isinstance(settings, dict):
        raise CheckpointError(f"{path} holds a {type(settings).__name__}, not a JSON object")
    return settings


def write_json(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def write_shards(folder: Path, shards: Iterable[tuple[str, dict[str, Tensor]]]) -> None:
    """Write files of these names, and their index. Each is let go before the next is made."""
    from safetensors.torch import save_file

    files, size = dict[str, str](), 0
    for name, tensors in shards:
        if tensors:
            save_file(tensors, folder / name, {"format": "pt"})
        files |= dict.fromkeys(tensors, name)
        size += sum(tensor.nbytes for tensor in tensors.values())
        tensors.clear()
    if set(files.values()) != {SINGLE_FILE}:
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": files})


def weight_map(index: Path) -> dict[str, str]:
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
    from safetensors import SafetensorError

    try:
        yield
    except (SafetensorError, OSError) as error:
        raise CheckpointError(
            f"cannot read {what} ({error}); the file is missing, cut short or damaged, "
            "so get it again"
        ) from error
