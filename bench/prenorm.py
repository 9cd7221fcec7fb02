"""Times tf32_hc_prenorm_gemm on the GPU, with operands that are not in the cache.

The throughput counts each byte of the inputs and outputs once.
"""

import sys

import torch

import gemmsmith
from gemmsmith._harness import timing

N = 24
# M, K and num_splits
SHAPES = [
    (16, 7168, None),
    (16, 28672, 16),
    (512, 7168, None),
    (4096, 7168, None),
    (4096, 7168, 16),
    (4096, 28672, None),
    (8192, 28672, None),
    (8192, 28672, 16),
]


def report(m: int, k: int, splits: int | None) -> None:
    slices = () if splits is None else (splits,)
    operands = {
        "a": torch.randn(m, k, dtype=torch.bfloat16, device="cuda"),
        "b": torch.randn(N, k, device="cuda"),
        "d": torch.empty(*slices, m, N, device="cuda"),
        "sqr_sum": torch.empty(*slices, m, device="cuda"),
    }

    def call(tensors: timing.Operands) -> None:
        gemmsmith.tf32_hc_prenorm_gemm(**tensors, num_splits=splits)

    time_us = timing.time_calls({"ours": call}, operands)["ours"]
    moved_bytes = sum(tensor.nbytes for tensor in operands.values())
    print(f"{m:6} {N:3} {k:6} {splits or '-':>6} {time_us:8.1f} {moved_bytes / time_us / 1e3:6.0f}")


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    print(torch.cuda.get_device_name())
    print(f"{'M':>6} {'N':>3} {'K':>6} {'splits':>6} {'us':>8} {'GB/s':>6}")
    for shape in SHAPES:
        report(*shape)


if __name__ == "__main__":
    main()
