"""Works out the traffic and the time of `moe(..., group=)` on 8 to 256 GPUs. It measures nothing, and needs no GPU.

The layer is DeepSeek-V3's, and each token picks its experts uniformly. Edit the constants for your own cluster.
"""

import math

HIDDEN = 7168
INTERMEDIATE = 2048
EXPERTS = 256
TOPK = 8

GPUS_PER_NODE = 8
NODE_BYTES_PER_SECOND = 300e9  # from one GPU to the others of its node
NETWORK_BYTES_PER_SECOND = 40e9  # from one GPU to other nodes
COLLECTIVE_SECONDS = 20e-6
FLOPS = 1.1e15
MEMORY_BYTES_PER_SECOND = 3e12

TOKEN_BYTES = HIDDEN + 4 * HIDDEN // 128 + (8 + 4) * TOPK  # FP8 values, scales, experts and their weights
SUM_BYTES = 2 * HIDDEN
EXPERT_BYTES = 3 * HIDDEN * INTERMEDIATE


def share_needing_a_rank(ranks: int) -> float:
    return 1 - math.comb(EXPERTS - EXPERTS // ranks, TOPK) / math.comb(EXPERTS, TOPK)


def row(ranks: int, tokens: int, is_padded: bool) -> list[str]:
    share = 1 if is_padded else share_needing_a_rank(ranks)
    to_each = tokens * share * (TOKEN_BYTES + SUM_BYTES)
    neighbours = min(ranks, GPUS_PER_NODE) - 1
    others = ranks - 1 - neighbours
    transfer = to_each * max(neighbours / NODE_BYTES_PER_SECOND, others / NETWORK_BYTES_PER_SECOND)
    transfer += COLLECTIVE_SECONDS * (2 if is_padded else 3)
    compute = max(2 * EXPERT_BYTES * TOPK * tokens / FLOPS, EXPERT_BYTES * EXPERTS / ranks / MEMORY_BYTES_PER_SECOND)
    return [
        str(ranks),
        f"{share * ranks:.1f}",
        f"{to_each * (ranks - 1) / 1e6:.0f}",
        f"{transfer * 1e3:.2f}",
        f"{compute * 1e3:.2f}",
        f"{tokens * ranks / (compute + transfer) / 1e6:.2f}",
    ]


def main() -> None:
    columns = [
        "GPUs",
        "Copies of a token",
        "MB sent by a GPU",
        "Transfer, ms",
        "Compute, ms",
        "Million tokens a second",
    ]
    for tokens, is_padded in [(4096, False), (64, False), (64, True)]:
        print(f"{tokens} tokens on each GPU, {'padded' if is_padded else 'counted'}:\n")
        print(f"| {' | '.join(columns)} |")
        print("|---" * len(columns) + "|")
        for ranks in (8, 16, 32, 64, 128, 256):
            print(f"| {' | '.join(row(ranks, tokens, is_padded))} |")
        print()


if __name__ == "__main__":
    main()
