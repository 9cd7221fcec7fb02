"""Times `moe` against its two bare GEMMs, and shows how its time and workspace grow with the tokens.

The bare GEMMs are the faster of the masked and the contiguous call for each, on the same routing.
"""

import argparse
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import gemmsmith
from gemmsmith._harness.timing import median_times, record_graph

DEVICE = torch.device("cuda")
TOKENS = (16, 256, 4096)
GROWTH = (5120, 10240, 20480, 40960)
REPEATS = 2  # in a graph. The weights alone are many times the size of L2

Pair = tuple[Tensor, Tensor]
Call = Callable[[], object]


def random_weights(experts: int, n: int, k: int) -> Pair:
    pairs = [gemmsmith.quantize(torch.randn(n, k, device=DEVICE) / k**0.5, (128, 128)) for _ in range(experts)]
    return torch.stack([data for data, _ in pairs]), torch.stack([scales for _, scales in pairs])


def random_rows(*shape: int) -> Pair:
    data, scales = gemmsmith.quantize(torch.randn(shape, dtype=torch.bfloat16, device=DEVICE))
    return data, gemmsmith.get_mn_major_tma_aligned_tensor(scales)


def bare_gemms(weights: Pair, counts: Tensor) -> dict[str, Call]:
    experts, n, k = weights[0].shape
    alignment = gemmsmith.get_mk_alignment_for_contiguous_layout()
    padded = (counts + alignment - 1) // alignment * alignment
    capacity = int(padded.max())
    places = torch.arange(capacity, device=DEVICE)
    numbers = torch.where(places < counts[:, None], torch.arange(experts, device=DEVICE)[:, None], -1)
    layout = numbers[places < padded[:, None]].int()

    def output(*rows: int) -> Tensor:
        return torch.empty(*rows, n, dtype=torch.bfloat16, device=DEVICE)

    contiguous = (random_rows(len(layout), k), weights, output(len(layout)), layout)
    masked = (random_rows(experts, capacity, k), weights, output(experts, capacity), counts.int())
    expected_m = -(-int(counts.sum()) // experts)
    return {
        "contiguous": functools.partial(gemmsmith.m_grouped_fp8_gemm_nt_contiguous, *contiguous),
        "masked": functools.partial(gemmsmith.m_grouped_fp8_gemm_nt_masked, *masked, expected_m),
    }


@dataclass
class Layer:
    gate_up: Pair
    down: Pair
    top_k: int

    def tokens(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        experts, _, hidden = self.gate_up[0].shape
        weights, indices = torch.randn(count, experts, device=DEVICE).softmax(-1).topk(self.top_k)
        return torch.randn(count, hidden, dtype=torch.bfloat16, device=DEVICE), indices, weights

    def call(self, x: Tensor, indices: Tensor, weights: Tensor) -> Call:
        return functools.partial(gemmsmith.moe, x, self.gate_up, self.down, indices, weights, out=torch.empty_like(x))

    def contenders(self, count: int) -> dict[str, Call]:
        x, indices, weights = self.tokens(count)
        counts = indices.flatten().bincount(minlength=len(self.down[0]))
        calls = {"moe": self.call(x, indices, weights)}
        for gemm, matrices in (("gate_up", self.gate_up), ("down", self.down)):
            calls |= {f"{gemm} {form}": call for form, call in bare_gemms(matrices, counts).items()}
        return calls


def time_of(calls: dict[str, Call]) -> dict[str, float]:
    return median_times({name: record_graph([call] * REPEATS, DEVICE) for name, call in calls.items()})


def print_overhead(tokens: int, times: dict[str, float]) -> None:
    gate_up, down = (min(times[f"{name} masked"], times[f"{name} contiguous"]) for name in ("gate_up", "down"))
    print(f"{tokens:>7} {times['moe']:>9.1f} {gate_up:>9.1f} {down:>9.1f} {times['moe'] / (gate_up + down):>7.3f}")


def print_growth(tokens: int, call: Call) -> None:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    scratch = torch.cuda.max_memory_allocated() - before
    time = time_of({"moe": call})["moe"]
    print(f"{tokens:>7} {time:>9.0f} {time / tokens:>9.3f} {scratch / 2**20:>9.0f} {scratch / tokens / 1024:>9.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=32)
    parser.add_argument("--hidden", type=int, default=7168)
    parser.add_argument("--intermediate", type=int, default=2048)
    parser.add_argument("--top-k", type=int, default=8)
    sizes = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    torch.manual_seed(0)
    layer = Layer(
        random_weights(sizes.experts, 2 * sizes.intermediate, sizes.hidden),
        random_weights(sizes.experts, sizes.hidden, sizes.intermediate),
        sizes.top_k,
    )
    print(torch.cuda.get_device_name(), "in microseconds")
    print(" tokens       moe   gate_up      down   ratio")
    for tokens in TOKENS:
        print_overhead(tokens, time_of(layer.contenders(tokens)))
    print("\n tokens       moe  /  token       MiB KiB/token")
    for tokens in GROWTH:
        print_growth(tokens, layer.call(*layer.tokens(tokens)))


if __name__ == "__main__":
    main()
