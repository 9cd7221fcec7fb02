"""Converts a small chat model to FP8 in one line, compares its perplexity with BF16's, and has it answer a question.

python examples/chat.py                          # needs transformers, and downloads 270 MB
python examples/chat.py "Why is the sky blue?"   # on the GPU if there is one; --device cpu overrides
"""

import argparse
import math
import sys
from typing import Any

import torch
import transformers

from gemmsmith import nn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALLOWED_CHANGE = 0.03

# Abraham Lincoln's address at Gettysburg, 1863, which is in the public domain.
PASSAGE = (
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in Liberty, "
    "and dedicated to the proposition that all men are created equal.\n\n"
    "Now we are engaged in a great civil war, testing whether that nation, or any nation so conceived and so "
    "dedicated, can long endure. We are met on a great battle-field of that war. We have come to dedicate a portion "
    "of that field, as a final resting place for those who here gave their lives that that nation might live. It is "
    "altogether fitting and proper that we should do this.\n\n"
    "But, in a larger sense, we can not dedicate -- we can not consecrate -- we can not hallow -- this ground. The "
    "brave men, living and dead, who struggled here, have consecrated it, far above our poor power to add or detract. "
    "The world will little note, nor long remember what we say here, but it can never forget what they did here. It "
    "is for us the living, rather, to be dedicated here to the unfinished work which they who fought here have thus "
    "far so nobly advanced. It is rather for us to be here dedicated to the great task remaining before us -- that "
    "from these honored dead we take increased devotion to that cause for which they gave the last full measure of "
    "devotion -- that we here highly resolve that these dead shall not have died in vain -- that this nation, under "
    "God, shall have a new birth of freedom -- and that government of the people, by the people, for the people, "
    "shall not perish from the earth."
)


def perplexity(model: Any, tokenizer: Any) -> float:
    tokens = tokenizer(PASSAGE, return_tensors="pt").input_ids.to(model.device)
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
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=48, help="the longest answer (default: 48)")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch finds no GPU")

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, trust_remote_code=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.bfloat16, use_safetensors=True, trust_remote_code=False
    ).to(arguments.device)
    before = perplexity(model, tokenizer)

    nn.convert(model)

    print(model.conversion_report)
    after = perplexity(model, tokenizer)
    change = after / before - 1
    print(f"\nPerplexity on the Gettysburg Address: {before:.3f} in BF16, {after:.3f} in FP8 ({change:+.1%})")
    print(f"\n> {arguments.question}")
    answer(model, tokenizer, arguments.question, arguments.tokens)
    if not abs(change) <= ALLOWED_CHANGE:
        print(f"The perplexity changed by more than {ALLOWED_CHANGE:.0%}.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        sys.exit(f"error: {error}")
