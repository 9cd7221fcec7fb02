"""Times `fp8_gemm_nt` and `moe` with weights in each format, in microseconds. Needs a GPU."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from fusions import DEVICE, TOP_K, copies, tokens
from torch import Tensor

import gemmsmith
from gemmsmith._harness.timing import median_times, record_graph

Pair = tuple[Tensor, Tensor]
Block = tuple[int, int]

N, K = 4096, 7168
ROWS = (16, 128, 1024, 4096)
EXPERTS, HIDDEN, INNER = 128, 2048, 768
TOKENS = (1, 128, 4096)
MX = (1, 32)


def fp8(values: Tensor, block: Block) -> Pair:
    """Scales for 32 of K are powers of two, in bytes if each row has its own."""
    data, scales = gemmsmith.quantize(values, (block[0], block[1] or values.shape[-1]), ue8m0=block[1] == MX[1])
    return data, scales.to(torch.float8_e8m0fnu) if block == MX else scales


def mxfp4(values: Tensor, _block: Block) -> Pair:
    return gemmsmith.quantize(values, MX, ue8m0=True, fp4=True, packed_scales=True)


def packed_mxfp4(values: Tensor, block: Block) -> Pair:
    return gemmsmith.pack_weight(mxfp4(values, block))


# How the weight is made, its block, and the input's. 0 stands for all of K.
FORMATS: dict[str, tuple[Callable[[Tensor, Block], Pair], Block, Block]] = {
    "128x128 blocks": (fp8, (128, 128), (1, 128)),
    "per channel": (fp8, (1, 0), (1, 0)),
    "32x32 blocks": (fp8, (32, 32), MX),
    "MXFP8": (fp8, MX, MX),
    "MXFP4": (mxfp4, MX, (1, 128)),
    "packed MXFP4": (packed_mxfp4, MX, (1, 128)),
    "MXFP8 x packed MXFP4": (packed_mxfp4, MX, MX),
}


def time_of(calls: list[Callable[[], object]]) -> float:
    return median_times({"calls": record_graph(calls, DEVICE)})["calls"]


def gemm_times(make: Callable[[Tensor, Block], Pair], b_block: Block, a_block: Block) -> list[float]:
    weights = [make(tokens(N, K), b_block) for _ in copies(N * K / 2)]
    recipes = {"recipe_a": (1, a_block[1] or K), "recipe_b": (b_block[0], b_block[1] or K)}
    times = []
    for m in ROWS:
        a, d = fp8(tokens(m, K), a_block), tokens(m, N)
        chosen = weights if m <= 128 else weights[:4]  # a long graph would run into the power limit
        times.append(time_of([partial(gemmsmith.fp8_gemm_nt, a, b, d, **recipes) for b in chosen]))
    return times


def moe_times(make: Callable[[Tensor, Block], Pair], block: Block) -> list[float]:
    layer = [make(tokens(EXPERTS, n, k) / k**0.5, block) for n, k in ((2 * INNER, HIDDEN), (HIDDEN, INNER))]
    times = []
    for count in TOKENS:
        calls: list[Callable[[], object]] = []
        for _ in copies(min(EXPERTS, count * TOP_K) * 3 * HIDDEN * INNER / 2):
            gates, choices = torch.randn(count, EXPERTS, device=DEVICE).softmax(-1).topk(TOP_K)
            calls.append(partial(gemmsmith.moe, tokens(count, HIDDEN), *layer, choices, gates))
        times.append(time_of(calls))
    return times


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(
        f"{torch.cuda.get_device_name():22}", *(f"{f'M = {m}':>9}" for m in ROWS), *(f"{f'moe {t}':>9}" for t in TOKENS)
    )
    for name, (make, b_block, a_block) in FORMATS.items():
        times = gemm_times(make, b_block, a_block) + moe_times(make, b_block)
        print(f"{name:22}", *(f"{us:9.1f}" for us in times), flush=True)


if __name__ == "__main__":
    main()
