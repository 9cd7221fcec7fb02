"""`gemmsmith convert`: writes a quantised copy of a checkpoint, with one of its shards in memory at a time."""

import contextlib
import copy
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from rich.console import Console
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from gemmsmith.cli.checkpoint import Checkpoint, faults_reported
from gemmsmith.cli.convert_plan import ConversionPlan
from gemmsmith.cli.perplexity import compare, read_text, tokens_of
from gemmsmith.cli.terminal import CommandError, console, counted, printable, progress_bar
from gemmsmith.nn._files import (
    CONFIG,
    INDEX,
    WEIGHTS,
    has_byte_order_mark,
    in_layer_order,
    read_json,
    require_index_for_transformers,
)
from gemmsmith.nn._pretrained import class_for, read_config
from gemmsmith.nn._published import settings_in
from gemmsmith.nn._summary import lines_by_kind

SHARD_BYTES = 2 * 10**9

_DRAFT = ".gemmsmith-partial"


def run(model: str, folder: Path, weight_format: str, text_file: Path | None, trust_remote_code: bool) -> None:
    output = console()
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    text = None if text_file is None else read_text(text_file)
    if not folder.exists() and Path(model).expanduser() == folder:
        raise CommandError(f"{printable(folder)} is both MODEL and FOLDER. Give the folder another name.")
    with _new_folder(folder) as draft, faults_reported():
        checkpoint = Checkpoint(model, whole=True)
        config, skeleton = _model_of(checkpoint, trust_remote_code)
        plan = ConversionPlan(checkpoint, skeleton, weight_format)
        # A reason may end with advice on the arguments of `nn.convert`.
        reasons = {name: reason.partition(": pass ")[0] for name, reason in plan.report.left_alone.items()}
        left_alone = list(map(printable, lines_by_kind(reasons)))
        if not plan.report.converted:
            raise CommandError("\n".join([f"{printable(model)} has no layer that can be converted.", *left_alone]))
        if text is not None and not (checkpoint.folder / WEIGHTS).exists():
            require_index_for_transformers(checkpoint.folder / INDEX)  # which will load the original
        tokens = None if text is None else tokens_of(text, checkpoint.folder, config, trust_remote_code)
        if (needed := plan.least_bytes()) > (free := shutil.disk_usage(draft).free):
            raise CommandError(
                f"{printable(folder)} needs at least {needed / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB. "
                "Make room, or choose another folder."
            )
        output.print(f"{printable(model)}: {counted(len(plan.report.converted), 'layer')} to {plan.scheme.title}")
        output.print("\n".join([f"Left alone: {len(plan.report.left_alone)}", *left_alone]))
        size = _write_weights(checkpoint, plan, draft, output)
        for file in checkpoint.other_files():
            with _writing(target := draft / file.relative_to(checkpoint.folder)):
                target.parent.mkdir(exist_ok=True)
                shutil.copyfile(file, target)
            if file.suffix == ".json" and has_byte_order_mark(file):
                _write_json(target, read_json(file))
        _write_json(draft / CONFIG, checkpoint.config | {"quantization_config": plan.settings})
    before = sum(tensor.nbytes for tensor in checkpoint.shards.tensors.values())
    output.print(
        f"Wrote {printable(folder)}: {size / 1e6:,.1f} MB of weights, from {before / 1e6:,.1f} MB", style="bold"
    )
    if plan.scheme.group is not None:
        output.print("transformers reads this format with the package compressed-tensors.")
    if tokens is not None:
        compare(checkpoint.folder, folder, config, tokens, trust_remote_code, output)


def _model_of(checkpoint: Checkpoint, trust_remote_code: bool) -> tuple[Any, Any]:
    """Its config, and its model on the meta device."""
    name = printable(checkpoint.name)
    quantized = [weight.data for weight in checkpoint.published.weights.values() if weight.is_quantized]
    if quantized or settings_in(checkpoint.config):
        raise CommandError(
            f"{name} is quantised already. Load it with nn.from_pretrained, or convert its BF16 original."
        )
    if not checkpoint.config or Path(checkpoint.name).expanduser().is_file():
        raise CommandError(f"{name} is not a folder with a {CONFIG}, which says what its tensors are for.")
    if named := checkpoint.config.get("transformers_weights"):
        raise CommandError(
            f"{name} has its weights in {printable(named)}, by `transformers_weights` in its {CONFIG}. Rename that "
            f"file to {WEIGHTS} or {INDEX}, and remove the field."
        )
    try:
        config, _, _ = read_config(str(checkpoint.folder), trust_remote_code, {})
        kind = class_for(config)
        with torch.device("meta"):
            if hasattr(kind, "from_config"):
                return config, kind.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
            return config, kind(copy.deepcopy(config))
    except Exception as error:  # a config's fields are checked by several libraries, each with its own errors
        is_own_code = "auto_map" in checkpoint.config and not trust_remote_code
        advice = " It comes with code of its own, which only --trust-remote-code runs." if is_own_code else ""
        reason = printable(f"{type(error).__name__}: " + " ".join(str(error).strip().partition("\n\n")[0].split()))
        file = printable(checkpoint.folder / CONFIG)
        raise CommandError(f"transformers cannot build the model of {file}: {reason}{advice}") from error


def _write_weights(checkpoint: Checkpoint, plan: ConversionPlan, draft: Path, output: Console) -> int:
    """Returns their size in bytes."""
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = written = 0

    def write_shard() -> None:
        with _writing(file := draft / f"part-{len(shards) + 1}.safetensors", next(iter(pending))):
            file.touch()
            mode = file.stat().st_mode
            save_file(pending, file, metadata={"format": "pt"})
            file.chmod(mode)  # safetensors leaves a file that only its owner can read
        shards.append(list(pending))
        pending.clear()

    files = checkpoint.shards.files
    with progress_bar(output) as progress:
        task = progress.add_task("", total=len(files))
        for key in sorted(files, key=lambda key: (files[key], in_layer_order(key))):
            progress.update(task, description=printable(key))
            if total - written >= SHARD_BYTES:
                write_shard()
                written = total
            tensors = plan.tensors_for(key)
            pending |= tensors
            total += sum(tensor.nbytes for tensor in tensors.values())
            progress.advance(task)
        write_shard()

    places: dict[str, str] = {}
    for number, keys in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else WEIGHTS
        (draft / f"part-{number}.safetensors").rename(draft / name)
        places |= dict.fromkeys(keys, name)
    if len(shards) > 1:
        _write_json(draft / INDEX, {"metadata": {"total_size": total}, "weight_map": places})
    return total


def _write_json(file: Path, content: dict[str, Any]) -> None:
    with _writing(file):
        file.write_text(json.dumps(content, indent=2) + "\n")


@contextlib.contextmanager
def _writing(file: Path, first_tensor: str = "") -> Iterator[None]:
    """Names the file if writing it fails. Some disks only say that they are full when it is flushed."""
    try:
        yield
        with file.open("rb") as stream:
            os.fsync(stream)
    except (OSError, SafetensorError) as error:
        tensors = f", with the tensors from {first_tensor} on," if first_tensor else ""
        message = f"{file}{tensors} cannot be written: {error}. Nothing was kept. Make room, or choose another folder."
        raise CommandError(printable(message)) from error


@contextlib.contextmanager
def _new_folder(folder: Path) -> Iterator[Path]:
    """Gives a draft inside `folder`. Its files move out once all are whole, and last the config, which loaders need."""
    made = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise CommandError(
            f"{printable(folder)} cannot be made: {error.strerror}. Name a new or empty folder."
        ) from error
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CommandError(f"Another conversion is writing {printable(folder)}. Name another folder.") from None
        except OSError:  # some network file systems have no locks
            pass
        if {path.name for path in folder.iterdir()} - {_DRAFT, "lost+found"}:
            raise CommandError(f"{printable(folder)} is not empty. Name a new or empty folder.")
        draft = folder / _DRAFT
        shutil.rmtree(draft, ignore_errors=True)  # of a run that was killed
        whole: list[Path] = []
        try:
            draft.mkdir()
            yield draft
            whole = sorted(draft.iterdir(), key=lambda path: path.name == CONFIG)
            for path in whole:
                path.rename(folder / path.name)
            draft.rmdir()
        except BaseException:
            for path in reversed(whole):
                if not path.exists():  # it has moved out already
                    with contextlib.suppress(OSError):
                        (folder / path.name).rename(path)
            shutil.rmtree(draft, ignore_errors=True)
            for path in made:
                with contextlib.suppress(OSError):
                    path.rmdir()
            raise
