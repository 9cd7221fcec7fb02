"""Loads a small chat model in FP8 in one line, compares its perplexity with BF16's, and has it answer a question.

python examples/chat.py                          # needs transformers, and downloads 270 MB
python examples/chat.py "Why is the sky blue?"   # on the GPU if there is one; --device cpu overrides
python examples/chat.py --model FOLDER           # also one that is quantised already, as by `gemmsmith convert`
"""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from gemmsmith import nn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALLOWED_CHANGE = 0.03
PASSAGE = Path(__file__).with_name("opticks.txt")  # how Isaac Newton's Opticks begins; it is in the public domain
MOST_TOKENS = 2048


def config_of(model: str) -> Any:
    """transformers itself refuses the byte-order mark that some editors save."""
    file = Path(model, "config.json")
    if file.is_file():
        return transformers.AutoConfig.for_model(**json.loads(file.read_bytes()))
    return transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)


def tokens_of(file: Path, tokenizer: Any) -> torch.Tensor:
    paragraphs = (" ".join(lines.split()) for lines in file.read_text("utf-8-sig").split("\n\n"))
    tokens = tokenizer("\n\n".join(paragraphs), return_tensors="pt", truncation=True, max_length=MOST_TOKENS).input_ids
    if tokens.numel() < 2:
        sys.exit(f"error: {file} is too short to have a perplexity.")
    return tokens


def perplexity(model: Any, tokens: torch.Tensor) -> float:
    return math.exp(model(tokens, labels=tokens).loss)


def answer(model: Any, tokenizer: Any, question: str, length: int) -> None:
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(**prompt.to(model.device), max_new_tokens=length, do_sample=False, streamer=streamer)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", nargs="?", default="What is a matrix?")
    parser.add_argument("--model", default=MODEL, help=f"a name on the hub, or a folder (default: {MODEL})")
    parser.add_argument("--text", type=Path, default=PASSAGE, help="a UTF-8 file to measure the perplexity on")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=48, help="the longest answer (default: 48)")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch finds no GPU")

    transformers.logging.disable_progress_bar()
    config = config_of(arguments.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, config=config, trust_remote_code=False)
    tokens = tokens_of(arguments.text, tokenizer).to(arguments.device)
    options = {"config": config, "dtype": torch.bfloat16, "use_safetensors": True, "trust_remote_code": False}
    before = None
    if not hasattr(config, "quantization_config"):
        original = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, **options)
        before = perplexity(original.to(arguments.device), tokens)
        del original

    model = nn.from_pretrained(arguments.model, **options).to(arguments.device)

    print(model.conversion_report)
    after = perplexity(model, tokens)
    change = after / before - 1 if before else 0
    figures = f"{before:.3f} in BF16, {after:.3f} in FP8 ({change:+.1%})" if before else f"{after:.3f}"
    print(f"\nPerplexity on {tokens.numel()} tokens: {figures}")
    print(f"\n> {arguments.question}")
    answer(model, tokenizer, arguments.question, arguments.tokens)
    if not abs(change) <= ALLOWED_CHANGE:
        print(f"The perplexity changed by more than {ALLOWED_CHANGE:.0%}.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
