"""Sizes of GEMMs, as the commands take and show them."""

import re
from typing import NamedTuple

from gemmsmith._harness.messages import CommandError

# N and K of the dense layers of DeepSeek-V3.
DENSE_LAYERS = ((2112, 7168), (576, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048))
# And of each of its experts.
EXPERT_LAYERS = ((4096, 7168), (7168, 2048))
# I and H of MLPs: DeepSeek-V3's on one of eight GPUs, and Qwen3-8B's.
MLP_LAYERS = ((2304, 7168), (12288, 4096))
# And of experts: DeepSeek-V3's on one of eight GPUs, and Qwen3-30B-A3B's.
MOE_LAYERS = ((256, 7168), (768, 2048))


class Shape(NamedTuple):
    """M rows of activations against a weight of N rows, each K long."""

    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


def parse_shape(text: str) -> Shape:
    sizes = re.split(r"\s*[xX\u00d7]\s*", text.strip().rstrip(","))
    if len(sizes) != len(Shape._fields) or not all(re.fullmatch(r"[0-9]{1,18}", size) for size in sizes):
        raise CommandError(f"{text!r} is not a shape. Write MxNxK, such as 16x4096x7168.")
    shape = Shape(*map(int, sizes))
    if min(shape) == 0:
        raise CommandError(f"{shape} has a size of 0. M, N and K must each be at least 1.")
    return shape


def parse_tokens(text: str) -> int:
    number = text.strip().rstrip(",")
    if not re.fullmatch(r"[0-9]{1,18}", number) or int(number) == 0:
        raise CommandError(f"{text!r} is not a number of tokens. Write whole numbers from 1, such as `1 16 128`.")
    return int(number)
