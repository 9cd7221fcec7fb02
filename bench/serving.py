"""A real vLLM engine with and without gemmsmith: a decode step, prefill, start-up and log-probabilities. Needs vLLM.

    python bench/serving.py                                     # two random block-FP8 models, of Qwen3's shapes
    python bench/serving.py --models Qwen/Qwen3-8B-FP8 --memory 0.4
    python bench/serving.py --options '{"compilation_config": {"mode": 0}}'  # without vLLM's compilation

Every engine is a process with empty caches. They start side by side, which `--memory` must allow, and are then timed
one at a time. Both times are the GPU's: a decode step's from replays of vLLM's own CUDA graph, and prefill's from a
profile.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import gemmsmith

BATCHES = (1, 16, 128)
STEP_TOKENS = 4096
PROMPT = 512
REPLAYS = 100
CACHE_VARIABLES = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "GEMMSMITH_CACHE_DIR")

# The layers of Qwen3-8B and Qwen3-30B-A3B, but fewer of them, so that several engines fit on one GPU.
RANDOM_MODELS: dict[str, dict[str, Any]] = {
    "dense": {"model_type": "qwen3", "num_hidden_layers": 12, "hidden_size": 4096, "num_key_value_heads": 8},
    "experts": {"model_type": "qwen3_moe", "num_hidden_layers": 6, "hidden_size": 2048, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
}


def write_random_model(sizes: dict[str, Any], folder: Path) -> None:
    """The scales are powers of two, since vLLM would otherwise requantise the weights for its DeepGEMM."""
    import transformers
    from safetensors.torch import save_file

    common = {"vocab_size": 32768, "num_attention_heads": 32, "head_dim": 128, "intermediate_size": 12288}
    config = transformers.AutoConfig.for_model(**sizes, **common, tie_word_embeddings=False, dtype="bfloat16")
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.model.embed_tokens.weight.data.normal_()  # so that tokens differ enough to choose different experts
    tensors = {}
    for name, weight in model.state_dict().items():
        for key, matrix in _one_by_one(name, weight):
            if key.endswith("_proj.weight"):
                matrix, tensors[f"{key}_scale_inv"] = gemmsmith.quantize(matrix, (128, 128), ue8m0=True)
            tensors[key] = matrix
    config.architectures = [type(model).__name__]
    config.quantization_config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": [name for name, _ in model.named_modules() if name.endswith(("lm_head", ".gate"))],
    }
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")


def _one_by_one(name: str, weight: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    """transformers stacks the experts, and published checkpoints do not."""
    if weight.dim() < 3:
        return [(name, weight)]
    prefix, _, stack = name.rpartition(".")
    parts = ["gate", "up"] if stack == "gate_up_proj" else ["down"]
    return [
        (f"{prefix}.{expert}.{part}_proj.weight", matrix)
        for expert, matrices in enumerate(weight)
        for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True)
    ]


class Engine:
    def __init__(self, model: str, memory: float, options: dict[str, Any]) -> None:
        import vllm

        self.vllm = vllm
        limits = {"max_model_len": 2 * PROMPT, "max_num_seqs": max(BATCHES), "max_num_batched_tokens": STEP_TOKENS}
        plain = {"skip_tokenizer_init": True, "enable_prefix_caching": False, "seed": 0}
        # vLLM cannot measure the free memory while other engines start.
        sizes = {"gpu_memory_utilization": memory, "kv_cache_memory_bytes": 2**31}
        self.llm = vllm.LLM(model, **limits | plain | sizes | options)

    def generate(self, requests: int, length: int, new_tokens: int, **options: Any) -> Any:
        tokens = torch.randint(32000, (requests, length), generator=torch.Generator().manual_seed(length))
        sampling = self.vllm.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, **options)
        return self.llm.generate([{"prompt_token_ids": row} for row in tokens.tolist()], sampling, use_tqdm=False)

    def log_probabilities(self) -> list[float]:
        results = self.generate(STEP_TOKENS // PROMPT, PROMPT, 1, prompt_logprobs=0)
        return [entry.logprob for result in results for step in result.prompt_logprobs[1:] for entry in step.values()]

    def decode_us(self, batch: int) -> float:
        replay = torch.cuda.CUDAGraph.replay
        with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as spy:
            self.generate(batch, min(STEP_TOKENS // batch, PROMPT), 32)
        graph = statistics.mode(call.args[0] for call in spy.call_args_list)
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
        for mark in marks:
            graph.replay()
            mark.record()
        torch.cuda.synchronize()
        return 1000 * statistics.median(first.elapsed_time(last) for first, last in itertools.pairwise(marks))

    def prefill_us(self, steps: int = 4) -> float:
        """The time for which some kernel runs. With few layers, the GPU would otherwise be seen waiting for Python."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.generate(steps * STEP_TOKENS // PROMPT, PROMPT, 1)
        on_gpu = (event.time_range for event in profile.events() if event.device_type.name == "CUDA")
        busy = reached = 0.0
        for start, end in sorted((span.start, span.end) for span in on_gpu):  # under PDL, kernels overlap
            busy += max(0.0, end - max(start, reached))
            reached = max(reached, end)
        return busy / steps


def serve(arguments: argparse.Namespace) -> None:
    """One engine. It answers on a pipe, since vLLM logs to both standard streams."""
    with os.fdopen(arguments.pipe, "w", buffering=1) as pipe:
        began = time.perf_counter()
        engine = Engine(arguments.models[0], arguments.memory, arguments.options)
        result: dict[str, Any] = {"start": time.perf_counter() - began}
        compiled = gemmsmith.stats()["compiled"]
        result["logprobs"] = engine.log_probabilities()
        for batch in BATCHES:
            engine.decode_us(batch)
        print("ready", file=pipe)
        input()
        with torch.inference_mode():
            result |= {"decode": [engine.decode_us(batch) for batch in BATCHES], "prefill": engine.prefill_us()}
        print(json.dumps(result | {"compiled": gemmsmith.stats()["compiled"] - compiled}), file=pipe)


class Process:
    def __init__(self, model: str, ours: bool, arguments: argparse.Namespace, folder: Path) -> None:
        self.log = arguments.logs / f"{folder.name}.log"
        reader, writer = os.pipe()
        command = [sys.executable, __file__, "--models", model, "--pipe", str(writer)]
        command += ["--memory", str(arguments.memory), "--options", json.dumps(arguments.options)]
        environment = os.environ | {name: str(folder / name) for name in CACHE_VARIABLES}
        environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the engine's graphs must be in this process
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "gemmsmith", "dropin", "--", *command] if ours else command,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[writer],
            )
        os.close(writer)
        self.pipe = os.fdopen(reader)

    def answer(self) -> str:
        if line := self.pipe.readline():
            return line
        sys.exit(f"An engine failed. Its log ends:\n{self.log.read_text()[-4000:]}")

    def measure(self) -> dict[str, Any]:
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        return json.loads(self.answer())


def report(model: str, default: dict[str, Any], ours: dict[str, Any]) -> None:
    print(f"\n{model:28}{'default':>10}{'gemmsmith':>11}{'speed':>7}")
    rows = [
        (f"decode, batch {batch} (us)", *times)
        for batch, *times in zip(BATCHES, default["decode"], ours["decode"], strict=True)
    ]
    rows.append((f"prefill of {STEP_TOKENS} (us)", default["prefill"], ours["prefill"]))
    rows.append(("start-up (s)", default["start"], ours["start"]))
    for name, theirs, mine in rows:
        print(f"{name:28}{theirs:10.0f}{mine:11.0f}{theirs / mine:7.2f}")
    gap = statistics.fmean(abs(a - b) for a, b in zip(default["logprobs"], ours["logprobs"], strict=True))
    print(f"Log-probabilities differ by {gap:.3f} on average. Our kernels compiled while serving: {ours['compiled']}")


def compare(arguments: argparse.Namespace, scratch: Path) -> None:
    arguments.logs = arguments.logs or scratch
    engines = {}
    with contextlib.ExitStack() as running:
        for number, name in enumerate(arguments.models):
            model = name
            if name in RANDOM_MODELS:
                model = str(scratch / name)
                write_random_model(RANDOM_MODELS[name], Path(model))
                torch.cuda.empty_cache()
            for ours in (False, True):
                folder = scratch / f"{number}-{'gemmsmith' if ours else 'default'}"
                engines[name, ours] = Process(model, ours, arguments, folder)
                running.callback(engines[name, ours].process.kill)
        for engine in engines.values():
            engine.answer()
        print(torch.cuda.get_device_name())
        for name in arguments.models:
            report(name, engines[name, False].measure(), engines[name, True].measure())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=list(RANDOM_MODELS), help="names, folders, dense or experts")
    parser.add_argument("--memory", type=float, default=0.1, help="each engine's share of the GPU's memory")
    parser.add_argument("--options", type=json.loads, default={}, help="more keywords for vllm.LLM, in JSON")
    parser.add_argument("--logs", type=Path, help="a folder in which to keep the engines' logs")
    parser.add_argument("--pipe", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.pipe is not None:
        serve(arguments)
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        compare(arguments, Path(scratch))


if __name__ == "__main__":
    main()
