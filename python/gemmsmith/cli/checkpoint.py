"""Reads a model's safetensors files, from a folder or from the Hugging Face hub.

Only JSON and safetensors are opened, so nothing is unpickled and none of the model's code is run.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from gemmsmith.cli.terminal import CommandError, printable

_CONFIG = "config.json"
_INDEX = "model.safetensors.index.json"
_WEIGHTS = "model.safetensors"
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Stored:
    file: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it: "BF16", "F8_E4M3"


class Checkpoint:
    """`model` is a folder, one safetensors file, or a name on the hub."""

    def __init__(self, model: str) -> None:
        self.name = model
        path = Path(model).expanduser()
        if path.is_file():
            folder, files = path.parent, [path]
        elif model and path.is_dir():
            folder, files = path, _files_in(path)
        else:
            folder, files = _download(model)
        self.config = _read_json(folder / _CONFIG) if (folder / _CONFIG).exists() else {}
        self.tensors: dict[str, Stored] = {}
        for file in files:
            with _opened(file) as reader:
                for name in reader.keys():  # noqa: SIM118 (the reader is not iterable)
                    view = reader.get_slice(name)
                    self.tensors[name] = Stored(file, tuple(view.get_shape()), view.get_dtype())

    def load(self, name: str, index: int | None = None) -> Tensor:
        """The tensor, or only `tensor[index]`."""
        with _opened(self.tensors[name].file) as reader:
            tensor: Tensor = reader.get_tensor(name) if index is None else reader.get_slice(name)[index]
        return tensor.clone()  # a file whose header is not padded maps its tensors at any address


def damaged(file: Path, fault: object) -> CommandError:
    return CommandError(f"{printable(file)} is damaged: {printable(fault)}. Download or copy it again.")


def in_layer_order(name: str) -> str:
    """A sort key under which layer 2 comes before layer 10."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(12), name)


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with file.open("rb") as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise CommandError(f"{printable(file)} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        with safe_open(file, framework="pt") as reader:
            yield reader
    except OSError as error:
        raise _unreadable(file, error) from error
    except (SafetensorError, RuntimeError, ValueError) as error:
        if file.suffix != ".safetensors":
            raise CommandError(f"{printable(file)} is not a safetensors file, and no other kind is read.") from error
        raise damaged(file, error) from error


def _unreadable(file: Path, error: OSError) -> CommandError:
    return CommandError(f"{printable(file)} cannot be read: {printable(error.strerror or error)}.")


def _read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())  # from bytes, so that a byte order mark and UTF-16 are understood
    except OSError as error:
        raise _unreadable(file, error) from error
    except (ValueError, RecursionError) as error:
        raise damaged(file, f"it is not JSON ({error})") from error
    if not isinstance(content, dict):
        raise damaged(file, "it is not a JSON object")
    return content


def _read_index(file: Path) -> dict[str, str]:
    """The shard that holds each tensor."""
    shards = _read_json(file).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise damaged(file, "it has no `weight_map` from tensors to files")
    for shard in shards.values():
        if not isinstance(shard, str) or not shard.isprintable() or PurePosixPath(shard).name != shard or not shard:
            raise damaged(file, f"{shard!r} is not the name of a file beside it")
    return shards


def _files_in(folder: Path) -> list[Path]:
    if (folder / _INDEX).exists():
        return [folder / shard for shard in sorted(set(_read_index(folder / _INDEX).values()))]
    if os.path.lexists(folder / _WEIGHTS):
        return [folder / _WEIGHTS]
    # macOS leaves a "._" twin beside each file that it copies to another file system.
    files = sorted(file for file in folder.glob("*.safetensors") if not file.name.startswith("."))
    if not files:
        raise _no_safetensors(folder)
    return files


def _no_safetensors(model: object) -> CommandError:
    return CommandError(
        f"{printable(model)} has no safetensors weights. Pickled ones (.bin, .pt) can run code, so they are never "
        "read: save the model again with `save_pretrained`."
    )


def _shards_with_each_kind(shards: dict[str, str]) -> list[str]:
    """The few shards that hold the first of each kind of tensor: layers and experts differ only in their numbers."""
    first: dict[str, str] = {}
    for name in sorted(shards, key=in_layer_order):
        first.setdefault(re.sub(r"\.[0-9]+\.", ".#.", name), shards[name])
    return sorted(set(first.values()))


def _download(model: str) -> tuple[Path, list[Path]]:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model, re.ASCII) or model.endswith(".safetensors"):
        raise CommandError(f"--model {printable(model)}: there is no such folder or file.")
    from huggingface_hub import hf_hub_download  # slow to import, and a folder does not need it
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    unreached: list[Exception] = []

    def failure(error: Exception) -> CommandError:
        reason = printable(str(error).strip().partition("\n")[0])
        return CommandError(f"--model {model} is not a folder, and the Hugging Face hub did not give it: {reason}")

    def fetch(name: str) -> Path | None:
        try:
            return Path(hf_hub_download(model, name))
        except LocalEntryNotFoundError as error:  # offline, where the files that matter may still be in the cache
            unreached.append(error)
        except EntryNotFoundError:
            pass
        except Exception as error:  # the hub's client raises those of its HTTP library, which varies by version
            raise failure(error) from error
        return None

    fetch(_CONFIG)
    if weights := fetch(_WEIGHTS):
        return weights.parent, [weights]
    index = fetch(_INDEX)
    if index is None:
        raise failure(unreached[-1]) if unreached else _no_safetensors(model)
    files = []
    for shard in _shards_with_each_kind(_read_index(index)):
        file = fetch(shard)
        if file is None:
            raise CommandError(f"{model} lists {printable(shard)} in its index, but the hub did not give that file.")
        files.append(file)
    return index.parent, files
