"""Decode tokens per second of a random model of Qwen3-8B's size in transformers: BF16, and after nn.convert.

Each step takes the last one's token and extends a static cache. Replaying the step as a CUDA graph gives the GPU's
speed. Calling it eagerly gives the speed of transformers' Python. It needs about 30 GB of GPU memory.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from gemmsmith import nn

QWEN3_8B = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": False,
}
PROMPT = 128
CACHE = 256
REPEATS = 3
GRAPH_STEPS = 16
EAGER_STEPS = 4


class Decoder:
    """Greedy decoding whose whole state is on the GPU."""

    def __init__(self, model: Any, batch: int) -> None:
        self.model = model
        self.cache = transformers.StaticCache(config=model.config, max_cache_len=CACHE)
        self.slots = torch.arange(CACHE, device=model.device)
        generator = torch.Generator(model.device).manual_seed(0)
        prompt = torch.randint(model.config.vocab_size, (batch, PROMPT), generator=generator, device=model.device)
        self.token = self._next(prompt, self.slots[None, :PROMPT])
        self.position = self.slots[None, PROMPT : PROMPT + 1].clone()
        self.step()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.step()

    def step(self) -> None:
        self.token.copy_(self._next(self.token, self.position))
        self.position += 1

    def _next(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        mask = (self.slots <= positions[:, None, :, None]).expand(len(tokens), -1, -1, -1)
        # The cache goes by position, since its keyword depends on transformers' version.
        logits: torch.Tensor = self.model(tokens, mask, positions, self.cache, use_cache=True, logits_to_keep=1).logits
        return logits.argmax(-1)


def steps_per_second(step: Callable[[], None], steps: int) -> float:
    rates = []
    for _ in range(REPEATS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
        rates.append(steps / (time.perf_counter() - start))
    return statistics.median(rates)


def make_models() -> dict[str, Any]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.Qwen3Config(**QWEN3_8B), dtype=torch.bfloat16
        )

    def converted(**options: Any) -> Any:
        shared = {id(parameter): parameter for parameter in model.parameters()}  # the copy needs no BF16 of its own
        return nn.convert(copy.deepcopy(model, shared), **options)

    model.eval()
    return {"BF16": model, "converted": converted(), "with output layer": converted(output_layer=True)}


def report(decoders: dict[str, Decoder], batch: int) -> None:
    for name, decoder in decoders.items():
        in_graph = batch * steps_per_second(decoder.graph.replay, GRAPH_STEPS)
        eager = batch * steps_per_second(decoder.step, EAGER_STEPS)
        gigabytes = sum(tensor.nbytes for tensor in decoder.model.state_dict().values()) / 1e9
        print(f"batch {batch:3} {name:18} {gigabytes:5.1f} GB {in_graph:8.1f} tokens/s in a graph {eager:8.1f} eager")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16], help="sequences at once (default: 1 16)")
    arguments = parser.parse_args()
    if min(arguments.batch) < 1:
        parser.error("--batch must be at least 1")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    print(torch.cuda.get_device_name(), "with transformers", transformers.__version__)
    models = make_models()
    for batch in arguments.batch:
        report({name: Decoder(model, batch) for name, model in models.items()}, batch)


if __name__ == "__main__":
    main()
