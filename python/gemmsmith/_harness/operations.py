"""The operations that `--op` chooses between. `bench` and `explain` both take their tensors' sizes from here."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import gemmsmith
from gemmsmith._harness.messages import CommandError, counted
from gemmsmith._harness.shapes import DENSE_LAYERS, EXPERT_LAYERS, MLP_LAYERS, MOE_LAYERS, Shape

BLOCK = 128
MX_BLOCK = 32
# Routing is uneven: the groups take these percentages of the mean in turn.
_SPREAD = (100, 70, 130, 85, 115, 90, 110, 100)

Family = Literal["dense", "wgrad", "contiguous", "masked", "k-grouped", "linear", "mlp", "moe"]


@dataclass(frozen=True)
class Operation:
    family: Family
    fp8: bool
    function: str
    tokens: tuple[int, ...]  # this and `groups` are the defaults on a GPU
    groups: int = 1
    fp4: bool = False  # the weights are MXFP4

    @property
    def grouped(self) -> bool:
        return self.family in ("contiguous", "masked", "k-grouped", "moe")

    @property
    def gradient(self) -> bool:
        """A weight gradient sums over the tokens, and is added to an FP32 output."""
        return self.family in ("wgrad", "k-grouped")

    @property
    def layers(self) -> tuple[tuple[int, int], ...]:
        if self.family in ("mlp", "moe"):
            return MLP_LAYERS if self.family == "mlp" else MOE_LAYERS
        return EXPERT_LAYERS if self.grouped else DENSE_LAYERS

    def shape_for(self, tokens: int, layer: tuple[int, int]) -> Shape:
        return Shape(*layer, tokens) if self.gradient else Shape(tokens, *layer)

    def describe(self, groups: int) -> str:
        """Two lines at most: the call, and what its shapes mean."""
        lines = [self.function + (", added to FP32" if self.gradient else ", with MXFP4 weights" if self.fp4 else "")]
        if self.family in ("mlp", "moe"):
            lines.append("M is the tokens, N the intermediate size and K the hidden size")
        elif self.grouped:
            mean = "K is their mean length" if self.gradient else "M is their mean number of rows"
            lines.append(f"{counted(groups, 'group')} of uneven size; {mean}")
        return "\n".join(lines)


OPERATIONS = {
    "fp8": Operation("dense", True, "fp8_gemm_nt", (1, 16, 128, 1024, 4096)),
    "bf16": Operation("dense", False, "bf16_gemm_nt", (1, 16, 128, 1024, 4096)),
    "wgrad": Operation("wgrad", True, "fp8_gemm_nt", (1024, 4096)),
    "contiguous": Operation("contiguous", True, "m_grouped_fp8_gemm_nt_contiguous", (128, 1024, 4096), 8),
    "contiguous-bf16": Operation("contiguous", False, "m_grouped_bf16_gemm_nt_contiguous", (128, 1024, 4096), 8),
    "masked": Operation("masked", True, "m_grouped_fp8_gemm_nt_masked", (4, 16, 64, 256), 16),
    "masked-bf16": Operation("masked", False, "m_grouped_bf16_gemm_nt_masked", (4, 16, 64, 256), 16),
    "k-grouped": Operation("k-grouped", True, "k_grouped_fp8_gemm_nt_contiguous", (1024, 4096), 8),
    "k-grouped-bf16": Operation("k-grouped", False, "k_grouped_bf16_gemm_tn_contiguous", (1024, 4096), 8),
    "mxfp4": Operation("dense", True, "fp8_fp4_gemm_nt", (1, 16, 128, 1024, 4096), fp4=True),
    "contiguous-mxfp4": Operation(
        "contiguous", True, "m_grouped_fp8_fp4_gemm_nt_contiguous", (128, 1024, 4096), 8, fp4=True
    ),
    "masked-mxfp4": Operation("masked", True, "m_grouped_fp8_fp4_gemm_nt_masked", (4, 16, 64, 256), 16, fp4=True),
}
# These are several kernels, so `explain` has no one plan to show for them.
WHOLE_LAYERS = {
    "linear": Operation("linear", True, "linear", (1, 16, 128, 1024, 4096)),
    "mlp": Operation("mlp", True, "mlp", (1, 16, 128, 1024, 4096)),
    "moe": Operation("moe", True, "moe", (1, 16, 128, 1024, 4096), 128),
}


@dataclass(frozen=True)
class Gemm:
    """One call. `shape` is that of its average group."""

    operation: Operation
    shape: Shape
    groups: int = 1

    def __post_init__(self) -> None:
        if self.operation.fp4 and self.shape.k % MX_BLOCK != 0:
            raise CommandError(f"K is {self.shape.k} in {self.shape}. For MXFP4, give a multiple of {MX_BLOCK}.")

    def group_sizes(self) -> list[int]:
        """The rows of each group, or its length along K."""
        return list(itertools.islice(itertools.cycle(self._pattern()), self.groups))

    def extents(self) -> Shape:
        """M, N and K of the call's tensors."""
        if not self.operation.grouped:
            return self.shape
        room = [aligned(size) for size in self._pattern()]
        if self.operation.family == "masked":
            return self.shape._replace(m=max(room[: self.groups]))
        rounds, rest = divmod(self.groups, len(room))  # without a list, since `groups` has not been checked yet
        total = rounds * sum(room) + sum(room[:rest])
        return self.shape._replace(k=total) if self.operation.gradient else self.shape._replace(m=total)

    def _pattern(self) -> list[int]:
        if self.operation.gradient:
            return [max(1, round(self.shape.k * percent / 100 / BLOCK)) * BLOCK for percent in _SPREAD]
        return [max(1, round(self.shape.m * percent / 100)) for percent in _SPREAD]


def aligned(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def choose_operation(name: str, groups: int | None, choices: Mapping[str, Operation] = OPERATIONS) -> Operation:
    operation = choices.get(name.lower().replace("_", "-"))
    if operation is None:
        raise CommandError(f"--op {name!r} is not known. Choose from {', '.join(choices)}.")
    if groups is not None and not operation.grouped:
        raise CommandError(f"--op {name} has no groups. Leave out --groups, or choose a grouped operation.")
    if groups is not None and groups < 1:
        raise CommandError(f"--groups is {groups}. Give a whole number from 1.")
    return operation


@contextmanager
def deterministic_mode(asked: bool) -> Iterator[None]:
    """Turns the mode on if asked. GEMMSMITH_DETERMINISTIC may have done so already."""
    before = gemmsmith.are_deterministic_algorithms_enabled()
    gemmsmith.use_deterministic_algorithms(before or asked)
    try:
        yield
    finally:
        gemmsmith.use_deterministic_algorithms(before)
