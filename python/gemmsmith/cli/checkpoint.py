"""Finds a model's files, in a folder or on the Hugging Face hub."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from gemmsmith.cli.terminal import CommandError, printable
from gemmsmith.nn._files import (
    CONFIG,
    INDEX,
    WEIGHTS,
    CheckpointError,
    Shards,
    files_in,
    in_layer_order,
    no_safetensors,
    read_index,
    read_json,
)
from gemmsmith.nn._published import Published, refuse_lacking_settings, settings_in

# Weights, and lists of them, in the formats that repositories hold beside or instead of the shards.
_WEIGHT_SUFFIXES = (
    "safetensors",
    "bin",
    "pt",
    "pth",
    "ckpt",
    "gguf",
    "onnx",
    "onnx_data",
    "h5",
    "msgpack",
    "ot",
    "tflite",
)
_TEMPLATES = "additional_chat_templates"


class Checkpoint:
    """`model` is a folder, one safetensors file, or a name on the hub.

    From the hub come only the config and a sample of the shards, unless the `whole` model is asked for.
    """

    def __init__(self, model: str, *, whole: bool = False) -> None:
        self.name = model
        path = Path(model).expanduser()
        with faults_reported():
            if path.is_file():
                self.folder, files = path.parent, [path]
            elif model and path.is_dir():
                self.folder, files = path, files_in(path)
            else:
                self.folder, files = _download(model, whole)
            self.config = read_json(self.folder / CONFIG) if (self.folder / CONFIG).exists() else {}
            refuse_lacking_settings(settings_in(self.config), self.folder / CONFIG)
            self.shards = Shards(files)
            self.published = Published(self.shards.tensors, self.shards.files)
            self.published.refuse_lacking_formats()

    def other_files(self) -> list[Path]:
        """The tokenizer, the licence and the like, which a converted model takes along."""
        files = [*self.folder.iterdir(), *(self.folder / _TEMPLATES).glob("*")]
        return sorted(
            file
            for file in files
            if file.is_file()
            and file.name != CONFIG
            and not file.name.startswith(".")
            and file.name.removesuffix(".index.json").rpartition(".")[2] not in _WEIGHT_SUFFIXES
        )


@contextlib.contextmanager
def faults_reported() -> Iterator[None]:
    """The names in a checkpoint come from outside, and may hold anything."""
    try:
        yield
    except CheckpointError as error:
        raise CommandError(printable(error)) from error


def _shards_with_each_kind(shards: dict[str, str]) -> list[str]:
    """The few shards that hold the first of each kind of tensor: layers and experts differ only in their numbers."""
    first: dict[str, str] = {}
    for name in sorted(shards, key=in_layer_order):
        first.setdefault(re.sub(r"\.[0-9]+\.", ".#.", name), shards[name])
    return sorted(set(first.values()))


def _download(model: str, whole: bool) -> tuple[Path, list[Path]]:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model, re.ASCII) or model.endswith(".safetensors"):
        raise CommandError(f"{printable(model)}: there is no such folder or file.")
    from huggingface_hub import hf_hub_download, snapshot_download  # slow to import, and a folder does not need it
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    unreached: list[Exception] = []

    def failure(error: Exception) -> CommandError:
        reason = printable(str(error).strip().partition("\n")[0])
        return CommandError(f"{model} is not a folder, and the Hugging Face hub did not give it: {reason}")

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

    if config := fetch(CONFIG):
        refuse_lacking_settings(settings_in(read_json(config)), config)
    if whole and config:
        ignored = [f"*.{suffix}" for suffix in _WEIGHT_SUFFIXES]
        try:
            snapshot_download(model, ignore_patterns=ignored)
        except Exception as error:
            raise failure(error) from error
    if weights := fetch(WEIGHTS):
        return weights.parent, [weights]
    index = fetch(INDEX)
    if index is None:
        raise failure(unreached[-1]) if unreached else no_safetensors(model)
    files, shards = [], read_index(index)
    for shard in sorted(set(shards.values())) if whole else _shards_with_each_kind(shards):
        file = fetch(shard)
        if file is None:
            raise CommandError(f"{model} lists {printable(shard)} in its index, but the hub did not give that file.")
        files.append(file)
    return index.parent, files
