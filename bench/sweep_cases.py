"""The GEMMs that the cost model is fitted to: layers of real models, and random ones."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Gemm(NamedTuple):
    """`m` is the mean rows of a group for groups of rows, and `k` the mean length for groups along K."""

    operation: str
    m: int
    n: int
    k: int
    groups: int = 1
    skewed: bool = False
    bf16: bool = False
    fp4: bool = False  # MXFP4 weights
    packed: bool = False  # those, from `pack_weight`
    mx_input: bool = False  # and a in MXFP8


DEEPSEEK_LAYERS = [(2112, 7168), (576, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)]
# Hidden size, the fused projection of queries, keys and values, the attention's output, and the intermediate size.
DENSE_MODELS = {
    "Llama-3-8B": (4096, 6144, 4096, 14336),
    "Llama-3-70B": (8192, 10240, 8192, 28672),
    "Qwen3-4B": (2560, 6144, 4096, 9728),
    "Qwen3-32B": (5120, 10240, 8192, 25600),
    "GLM-4.5": (5120, 14336, 12288, 12288),
    "gpt-oss": (2880, 5120, 4096, 2880),
}
# Hidden and intermediate sizes of one expert.
EXPERTS = [(7168, 2048), (4096, 1536), (2048, 768), (5120, 1536), (2880, 2880)]
# How often each operation is drawn.
SHARES = {"dense": 10, "wgrad": 1.5, "masked": 3, "contiguous": 2, "k_grouped": 1, "batch": 1}
PACKED_OPERATIONS = ("dense", "masked", "contiguous")
_MOST_OPERATIONS = 1.2e12  # which keeps a call near a millisecond
_MOST_ELEMENTS = 1.2e9  # of one tensor


def _log_uniform(generator: random.Random, least: int, most: int, step: int = 1) -> int:
    return max(step, round(math.exp(generator.uniform(math.log(least), math.log(most))) / step) * step)


def _layer(generator: random.Random) -> tuple[int, int]:
    if generator.random() < 0.25:
        return _log_uniform(generator, 128, 40000, 64), _log_uniform(generator, 256, 20000, 128)
    hidden, fused, attention, inner = generator.choice(list(DENSE_MODELS.values()))
    ranks = generator.choice([1, 2, 4, 8])
    layers = [(fused // ranks, hidden), (hidden, attention // ranks), (2 * inner // ranks, hidden)]
    n, k = generator.choice([*layers, (hidden, inner // ranks)])
    return n // 16 * 16, k // 32 * 32


def _expert_layer(generator: random.Random) -> tuple[int, int]:
    hidden, inner = generator.choice(EXPERTS)
    inner = inner // generator.choice([1, 1, 2, 4, 8]) // 32 * 32
    return generator.choice([(2 * inner, hidden), (hidden, inner)])


def _random_gemm(generator: random.Random, operations: Sequence[str]) -> Gemm:
    operation = generator.choices(operations, [SHARES[name] for name in operations])[0]
    kind = generator.choices([{}, {"bf16": True}, {"fp4": True}], [6, 2, 2])[0]
    if operation == "dense":
        least = generator.choice([1, 24, 64])
        return Gemm(operation, _log_uniform(generator, least, 8192), *_layer(generator), **kind)
    if operation == "wgrad":
        return Gemm(operation, *_layer(generator), _log_uniform(generator, 1024, 8192, 128))
    groups = generator.choice([4, 8, 16, 32, 64])
    if operation == "batch":
        n, k = (_log_uniform(generator, 128, 2048, 128) for _ in range(2))
        return Gemm(operation, _log_uniform(generator, 1, 4096), n, k, 2 * groups, bf16=True)
    if operation == "k_grouped":
        return Gemm(operation, *_expert_layer(generator), _log_uniform(generator, 512, 4096), groups)
    rows = _log_uniform(generator, generator.choice([2, 48]), 2048)
    groups *= generator.choice([1, 1, 4]) if rows <= 256 else 1
    skewed = generator.random() < 0.5 and rows <= 256
    return Gemm(operation, rows, *_expert_layer(generator), groups, skewed, **kind)


def _deepseek_gemms() -> Iterator[Gemm]:
    for m, layer in itertools.product([1, 16, 64, 128, 256, 1024, 4096], DEEPSEEK_LAYERS):
        yield Gemm("dense", m, *layer)
        if m in (1, 128, 4096):
            yield Gemm("dense", m, *layer, bf16=True)
        if m in (1, 16, 128, 4096):
            yield Gemm("dense", m, *layer, fp4=True)
    for layer in DEEPSEEK_LAYERS:
        yield Gemm("wgrad", *layer, 4096)
    for layer in [(4096, 7168), (7168, 2048)]:
        for groups, rows in [(8, 16), (32, 24), (32, 160), (32, 210), (8, 1000)]:
            yield Gemm("masked", rows, *layer, groups)
            if rows < 200:
                yield Gemm("masked", rows, *layer, groups, fp4=True)
        for groups, rows in [(32, 40), (32, 240), (4, 3000)]:
            yield Gemm("contiguous", rows, *layer, groups)
        yield Gemm("k_grouped", *layer, 2500, 4)
    # All 256 experts on each of eight ranks.
    for layer, rows, skewed in itertools.product([(512, 7168), (7168, 256)], [4, 24, 160], [False, True]):
        yield Gemm("contiguous", rows, *layer, 256, skewed)
    for m in (4, 128, 2048):
        yield Gemm("batch", m, 128, 512, 128, bf16=True)
        yield Gemm("batch", m, 512, 128, 128, bf16=True)


def gemms(seed: int, operations: Sequence[str], random_only: bool) -> Iterator[Gemm]:
    """DeepSeek-V3's layers, then random GEMMs without end."""
    if not random_only:
        yield from (gemm for gemm in _deepseek_gemms() if gemm.operation in operations)
    generator = random.Random(seed)
    while True:
        gemm = _random_gemm(generator, operations)
        weights = gemm.groups * gemm.n * gemm.k
        capacity = gemm.groups * max(group_sizes(gemm)) * max(gemm.n, gemm.k)
        if 2 * gemm.m * weights < _MOST_OPERATIONS and max(weights, capacity) < _MOST_ELEMENTS:
            yield gemm


def packed_gemms(seed: int, operations: Sequence[str]) -> Iterator[Gemm]:
    """Random GEMMs with packed weights, without end."""
    generator = random.Random(seed)
    for gemm in gemms(seed, [name for name in operations if name in PACKED_OPERATIONS], random_only=True):
        n, k = -(-gemm.n // 16) * 16, -(-gemm.k // 64) * 64
        yield gemm._replace(n=n, k=k, bf16=False, fp4=True, packed=True, mx_input=generator.random() < 0.2)


def group_sizes(gemm: Gemm) -> list[int]:
    """Even routing varies by 30%. In skewed routing the i-th most popular group gets a share of 1 / i."""
    generator = random.Random(str(gemm))
    mean = gemm.k if gemm.operation == "k_grouped" else gemm.m
    if not gemm.skewed:
        return [max(1, round(mean * generator.uniform(0.7, 1.3))) for _ in range(gemm.groups)]
    shares = [1 / rank for rank in range(1, gemm.groups + 1)]
    generator.shuffle(shares)
    return [round(mean * gemm.groups * share / sum(shares)) for share in shares]
