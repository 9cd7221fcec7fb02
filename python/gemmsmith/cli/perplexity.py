"""`gemmsmith convert --check`: how well a model predicts a text, before and after."""

import codecs
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from rich.console import Console
from torch import Tensor

from gemmsmith.cli.terminal import CommandError, printable, progress_bar
from gemmsmith.nn._pretrained import class_for, from_pretrained

MOST_TOKENS = 8192

_WINDOW = 2048  # tokens that the model sees together
_MOST_CHARACTERS = 64 * MOST_TOKENS


def read_text(file: Path) -> str:
    """Its start, with Windows' line ends and byte order marks undone."""
    try:
        with file.open("rb") as stream:
            content = stream.read(_MOST_CHARACTERS)
        encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        text = codecs.getincrementaldecoder(encoding)().decode(content, len(content) < _MOST_CHARACTERS)
    except OSError as error:
        raise CommandError(f"--check {printable(file)} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise CommandError(f"--check {printable(file)} is not text in UTF-8 or UTF-16. Save it as UTF-8.") from error
    if "\0" in text:
        raise CommandError(f"--check {printable(file)} holds zero bytes, so it is not text in UTF-8. Save it as that.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def tokens_of(text: str, folder: Path, config: Any, trust_remote_code: bool) -> Tensor:
    kind = class_for(config)
    if config.is_encoder_decoder or not getattr(kind, "can_generate", lambda: True)():
        raise CommandError(f"--check needs a model that predicts the next token, and this is a {kind.__name__}.")
    try:
        options = {"config": config, "trust_remote_code": trust_remote_code}
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
    except (OSError, ValueError) as error:
        reason = printable(str(error).strip().partition("\n")[0])
        raise CommandError(
            f"--check needs the model's tokenizer, but {printable(folder)} has none that loads: {reason}"
        ) from error
    tokens: Tensor = tokenizer(text, return_tensors="pt", truncation=True, max_length=MOST_TOKENS).input_ids[0]
    if len(tokens) < 2:
        raise CommandError("--check needs a text of at least two tokens, to have a perplexity.")
    return tokens


def compare(
    source: Path, converted: Path, config: Any, tokens: Tensor, trust_remote_code: bool, output: Console
) -> None:
    """One model is in memory at a time, on the GPUs if there are any."""
    options = {"trust_remote_code": trust_remote_code, "device_map": "auto" if torch.cuda.is_available() else None}
    original = class_for(config).from_pretrained(source, config=config, use_safetensors=True, **options)
    before = _perplexity(original, tokens, output, "before")
    del original
    torch.cuda.empty_cache()  # "auto" counts cached memory as taken
    after = _perplexity(from_pretrained(converted, **options), tokens, output, "after")  # type: ignore[arg-type]
    output.print(
        f"Perplexity on {len(tokens)} tokens: {before:.3f} before, {after:.3f} after ({after / before - 1:+.1%})"
    )


@torch.no_grad()
def _perplexity(model: Any, tokens: Tensor, output: Console, title: str) -> float:
    length = min(_WINDOW, getattr(model.config.get_text_config(), "max_position_embeddings", None) or _WINDOW)
    windows = [window for window in tokens.to(model.device).split(length) if len(window) > 1]
    total = 0.0
    with progress_bar(output) as progress:
        for window in progress.track(windows, description=f"perplexity {title}"):
            logits = model(window[None], use_cache=False).logits[0, :-1].float()
            total += torch.nn.functional.cross_entropy(logits, window[1:].to(logits.device), reduction="sum").item()
    return math.exp(total / sum(len(window) - 1 for window in windows))
