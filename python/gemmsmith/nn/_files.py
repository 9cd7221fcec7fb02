"""A model's safetensors files. Only they and JSON are opened, so nothing is unpickled and no model's code is run."""

import codecs
import collections
import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"

_LFS_POINTER = b"version https://git-lfs"
_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class CheckpointError(RuntimeError):
    """A fault in a checkpoint. Its message is one line, which starts with the file if there is one."""


class Shards:
    """The tensors in some safetensors files.

    Attributes:
        tensors: Each one's shape and dtype, as a tensor on the meta device.
        files: The file that holds each.
    """

    def __init__(self, files: Sequence[Path]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.files: dict[str, Path] = {}
        for file in files:
            with _opened(file) as reader:
                views = {name: reader.get_slice(name) for name in reader.keys()}  # noqa: SIM118 (it is not iterable)
                headers = {name: (view.get_shape(), view.get_dtype()) for name, view in views.items()}
            for name, (shape, dtype) in headers.items():
                if dtype not in _DTYPES:
                    raise CheckpointError(f"{file}: {name} is {dtype}, which gemmsmith does not read.")
                if dtype == "F4":  # the header counts values, and PyTorch bytes
                    shape = [*shape[:-1], shape[-1] // 2]
                self.tensors[name], self.files[name] = torch.empty(shape, dtype=_DTYPES[dtype], device="meta"), file
        if files and (index := files[0].with_name(INDEX)).exists():
            names = {file.name for file in files}
            for name, shard in read_index(index).items():
                if shard in names and name not in self.tensors:
                    raise damaged(index.with_name(shard), f"it lacks {name}, which {INDEX} places there")

    def load(self, names: Iterable[str], device: Any = "cpu", index: slice | None = None) -> dict[str, Tensor]:
        """Copies of the tensors, or of `tensor[index]`. No file stays mapped, so only the copies take memory."""
        by_file = collections.defaultdict(list)
        for name in names:
            by_file[self.files[name]].append(name)
        tensors = {}
        for file, held in by_file.items():
            with _opened(file) as reader:
                mapped = {name: reader.get_tensor(name) for name in held}
            for name, tensor in mapped.items():
                tensors[name] = (tensor if index is None else tensor[index]).to(device, copy=True)
        return tensors


def damaged(file: Path, fault: object) -> CheckpointError:
    return CheckpointError(f"{file} is damaged: {fault}. Download or copy it again.")


def no_safetensors(model: object) -> CheckpointError:
    return CheckpointError(
        f"{model} has no safetensors weights. Pickled ones (.bin, .pt) can run code, so they are never read: save the "
        "model again with `save_pretrained`."
    )


def in_layer_order(name: str) -> str:
    """A sort key under which layer 2 comes before layer 10."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(12), name)


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())  # from bytes, so that a byte order mark and UTF-16 are understood
    except OSError as error:
        raise _unreadable(file, error) from error
    except (ValueError, RecursionError) as error:
        raise damaged(file, f"it is not JSON ({error})") from error
    if not isinstance(content, dict):
        raise damaged(file, "it is not a JSON object")
    return content


def has_byte_order_mark(file: Path) -> bool:
    """Some editors save one, and transformers cannot read such a file."""
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def read_index(file: Path) -> dict[str, str]:
    """The shard that holds each tensor."""
    shards = read_json(file).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise damaged(file, "it has no `weight_map` from tensors to files")
    for shard in shards.values():
        if not isinstance(shard, str) or not shard.isprintable() or PurePosixPath(shard).name != shard or not shard:
            raise damaged(file, f"{shard!r} is not the name of a file beside it")
    return shards


def require_index_for_transformers(file: Path) -> None:
    """Raises if there is such an index, and transformers would fail on it or follow it out of its folder."""
    if not file.is_file():
        return
    read_index(file)
    if has_byte_order_mark(file):
        raise CheckpointError(f"{file} has a byte order mark, which transformers refuses. Save it without.")
    if not isinstance(read_json(file).get("metadata"), dict):
        raise CheckpointError(f'{file} has no `metadata`, which transformers needs. Add "metadata": {{}} to it.')


def files_in(folder: Path) -> list[Path]:
    """As transformers chooses them: a single file comes before an index."""
    if os.path.lexists(folder / WEIGHTS):
        return [folder / WEIGHTS]
    if (folder / INDEX).exists():
        shards = read_index(folder / INDEX)
        for shard, name in {shard: name for name, shard in shards.items()}.items():
            if not (folder / shard).exists():
                raise CheckpointError(
                    f"{folder / shard} cannot be read: it is missing, and {INDEX} places {name} there. Download or "
                    "copy it again."
                )
        return [folder / shard for shard in sorted(set(shards.values()))]
    # macOS leaves a "._" twin beside each file that it copies to another file system.
    files = sorted(file for file in folder.glob("*.safetensors") if not file.name.startswith("."))
    if not files:
        raise no_safetensors(folder)
    return files


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with file.open("rb") as stream:
            is_pointer = stream.read(len(_LFS_POINTER)) == _LFS_POINTER
        if not is_pointer:
            with safe_open(file, framework="pt") as reader:
                yield reader
    except OSError as error:
        raise _unreadable(file, error) from error
    except (SafetensorError, RuntimeError, ValueError) as error:
        if file.suffix != ".safetensors":
            raise CheckpointError(f"{file} is not a safetensors file, and no other kind is read.") from error
        raise damaged(file, error) from error
    if is_pointer:
        raise CheckpointError(f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull`.")


def _unreadable(file: Path, error: OSError) -> CheckpointError:
    return CheckpointError(f"{file} cannot be read: {error.strerror or error}.")
