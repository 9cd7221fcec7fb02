"""The buffer that callers of Mega MoE fill with tokens. It is plain memory of one rank: no other rank maps it."""

import math
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as distributed
from torch import Tensor
from torch.distributed import ProcessGroup

from gemmsmith._arguments import check_integer, to_flag
from gemmsmith._expert_parallel import check_group
from gemmsmith.utils import align

FP8_MMA = "fp8xfp4"
BF16_MMA = "bf16xbf16"
COLUMNS_PER_WORD = 128  # a word of scales holds four UE8M0 bytes, or one FP32 value
INTERLEAVED_ROWS = 8
_TOKEN_ALIGNMENT = 384
_VIEW_ALIGNMENT = 512

Views = tuple[Any, ...]  # tensors, and None for the scales of BF16


class _Sizes(NamedTuple):
    num_ranks: int
    num_experts: int
    num_max_tokens_per_rank: int
    num_topk: int
    hidden: int
    intermediate_hidden: int
    num_ring_tokens: int


def get_token_alignment_for_mega_moe() -> int:
    """What a buffer's token capacity is rounded up to."""
    return _TOKEN_ALIGNMENT


def get_ring_limit_for_mega_moe(
    num_max_tokens_per_rank: int, num_experts_per_rank: int, num_topk: int, num_ranks: int
) -> tuple[int, int]:
    """The least and the greatest `num_ring_tokens`. The greatest holds every slot that can reach a rank.

    The least serves as well as any, because the layer takes its scratch from PyTorch's allocator.
    """
    _check_positive(
        "get_ring_limit_for_mega_moe",
        num_max_tokens_per_rank=num_max_tokens_per_rank,
        num_experts_per_rank=num_experts_per_rank,
        num_topk=num_topk,
        num_ranks=num_ranks,
    )
    slots = num_ranks * num_max_tokens_per_rank * min(num_topk, num_experts_per_rank)
    return _TOKEN_ALIGNMENT, align(slots, _TOKEN_ALIGNMENT) + num_experts_per_rank * _TOKEN_ALIGNMENT


def get_symm_buffer_size_for_mega_moe(
    num_ranks: int,
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_topk: int,
    hidden: int,
    intermediate_hidden: int,
    mma_type: str,
    activation: str,
    num_ring_tokens: int,
) -> tuple[int, Callable[[Tensor], Views]]:
    """The bytes of a buffer, and a function from those bytes to its views.

    The views are x, x_sf, topk_idx, topk_weights, l1_acts, l1_acts_sf, l2_acts and l2_acts_sf.
    """
    sizes = _Sizes(
        num_ranks, num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden, num_ring_tokens
    )
    return _lay_out("get_symm_buffer_size_for_mega_moe", sizes, mma_type, activation)


class SymmBuffer:
    """The inputs of Mega MoE layers. Every rank of `group` creates one together, with the same sizes.

    `device` is by default the current GPU, or the CPU where there is none. The old order of the arguments, which has
    `use_fp8_dispatch, activation` after `intermediate_hidden`, works too.
    """

    x: Tensor
    x_sf: Tensor | None
    topk_idx: Tensor
    topk_weights: Tensor
    l1_acts: Tensor
    l1_acts_sf: Tensor | None
    l2_acts: Tensor
    l2_acts_sf: Tensor | None

    def __init__(
        self,
        group: ProcessGroup,
        num_experts: int,
        num_max_tokens_per_rank: int,
        num_topk: int,
        hidden: int,
        intermediate_hidden: int,
        num_ring_tokens: int = _TOKEN_ALIGNMENT,
        mma_type: str = FP8_MMA,
        activation: str = "swiglu",
        *,
        use_fp8_dispatch: bool | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        call = "SymmBuffer"
        check_group(call, group)
        if isinstance(num_ring_tokens, bool):
            use_fp8_dispatch, num_ring_tokens = num_ring_tokens, _TOKEN_ALIGNMENT
        if use_fp8_dispatch is not None and mma_type not in (FP8_MMA, BF16_MMA):
            mma_type, activation = FP8_MMA, mma_type

        self.group = group
        self.num_experts = num_experts
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.num_topk = num_topk
        self.hidden = hidden
        self.intermediate_hidden = intermediate_hidden
        self.num_ring_tokens = num_ring_tokens
        sizes = _Sizes(
            group.size(), num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden, num_ring_tokens
        )
        try:
            _check_dispatch(call, use_fp8_dispatch, mma_type)
            size, cut = _lay_out(call, sizes, mma_type, activation)
            device = device or ("cuda" if torch.cuda.is_available() else "cpu")
            self.buffer = torch.zeros(size, dtype=torch.int8, device=device)
        except (RuntimeError, TypeError):
            _gather(group, None)  # the others are waiting there
            raise
        self.handle = SimpleNamespace(buffer_ptrs=_agree(call, group, sizes, mma_type, self.buffer.data_ptr()))
        views = cut(self.buffer)
        self.x, self.x_sf, self.topk_idx, self.topk_weights = views[:4]
        self.l1_acts, self.l1_acts_sf, self.l2_acts, self.l2_acts_sf = views[4:]

    def destroy(self) -> None:
        """Lets go of the memory and the group, whose attributes become None."""
        for name, value in vars(self).items():
            if isinstance(value, Tensor | ProcessGroup | SimpleNamespace):
                setattr(self, name, None)


def get_symm_buffer_for_mega_moe(
    group: ProcessGroup,
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_topk: int,
    hidden: int,
    intermediate_hidden: int,
    use_fp8_dispatch: bool | None = None,
    mma_type: str = FP8_MMA,
    activation: str = "swiglu",
    *,
    device: torch.device | str | None = None,
) -> SymmBuffer:
    """A `SymmBuffer` whose token capacity is rounded up to a multiple of 384."""
    capacity = num_max_tokens_per_rank
    if hasattr(capacity, "__index__") and capacity > 0:  # anything else is refused below, on every rank
        capacity = align(capacity, _TOKEN_ALIGNMENT)
    sizes = num_experts, capacity, num_topk, hidden, intermediate_hidden, _TOKEN_ALIGNMENT
    buffer = SymmBuffer(group, *sizes, mma_type, activation, use_fp8_dispatch=use_fp8_dispatch, device=device)
    if use_fp8_dispatch is not None:
        warnings.warn("use_fp8_dispatch is deprecated: mma_type says the same.", DeprecationWarning, stacklevel=2)
    return buffer


def check_activation(call: str, activation: object) -> None:
    if activation != "swiglu":
        raise RuntimeError(f"{call}: activation is {activation!r}. Use 'swiglu', which is the only one.")


def _check_dispatch(call: str, use_fp8_dispatch: object, mma_type: str) -> None:
    if use_fp8_dispatch is not None and to_flag(call, "use_fp8_dispatch", use_fp8_dispatch) != (mma_type == FP8_MMA):
        raise RuntimeError(
            f"{call}: use_fp8_dispatch is {use_fp8_dispatch}, but mma_type is {mma_type!r}. Pass only mma_type: "
            f"{FP8_MMA!r} or {BF16_MMA!r}."
        )


def _check_positive(call: str, **sizes: int) -> None:
    for name, size in sizes.items():
        check_integer(call, name, size)
        if size < 1:
            raise RuntimeError(f"{call}: {name} is {size}. Pass at least 1.")


def _check_sizes(call: str, sizes: _Sizes, mma_type: str) -> None:
    _check_positive(call, **sizes._asdict())
    if mma_type not in (FP8_MMA, BF16_MMA):
        raise RuntimeError(f"{call}: mma_type is {mma_type!r}. Use {FP8_MMA!r} or {BF16_MMA!r}.")
    if sizes.num_experts % sizes.num_ranks:
        raise RuntimeError(
            f"{call}: num_experts is {sizes.num_experts}, which {sizes.num_ranks} ranks cannot share equally. Use a "
            f"multiple of {sizes.num_ranks}."
        )
    steps = (COLUMNS_PER_WORD, COLUMNS_PER_WORD) if mma_type == FP8_MMA else (1, INTERLEAVED_ROWS)
    for name, step in zip(("hidden", "intermediate_hidden"), steps, strict=True):
        if (size := getattr(sizes, name)) % step:
            raise RuntimeError(f"{call}: {name} is {size}, but {mma_type!r} needs a multiple of {step}. Pad it.")


def _lay_out(call: str, sizes: _Sizes, mma_type: str, activation: str) -> tuple[int, Callable[[Tensor], Views]]:
    _check_sizes(call, sizes, mma_type)
    check_activation(call, activation)

    def activations(rows: int, columns: int) -> list[tuple[torch.dtype, int, int]]:
        if mma_type == BF16_MMA:
            return [(torch.bfloat16, rows, columns), (torch.int32, rows, 0)]
        return [(torch.float8_e4m3fn, rows, columns), (torch.int32, rows, columns // COLUMNS_PER_WORD)]

    capacity = sizes.num_max_tokens_per_rank
    matrices = [
        *activations(capacity, sizes.hidden),
        (torch.int64, capacity, sizes.num_topk),
        (torch.float32, capacity, sizes.num_topk),
        *activations(sizes.num_ring_tokens, sizes.hidden),
        *activations(sizes.num_ring_tokens, sizes.intermediate_hidden),
    ]
    spans = [align(int(math.prod(shape)) * dtype.itemsize, _VIEW_ALIGNMENT) for dtype, *shape in matrices]
    size = sum(spans)

    def cut(buffer: Tensor) -> Views:
        if buffer.dim() != 1 or buffer.itemsize != 1 or not buffer.is_contiguous() or len(buffer) < size:
            raise RuntimeError(
                f"{call}: the buffer is {buffer.dtype} {list(buffer.shape)}. Pass contiguous int8 [{size}]."
            )
        return tuple(
            _matrix_in(part, dtype, rows, columns) if columns else None
            for part, (dtype, rows, columns) in zip(buffer[:size].split_with_sizes(spans), matrices, strict=True)
        )

    return size, cut


def _matrix_in(part: Tensor, dtype: torch.dtype, rows: int, columns: int) -> Tensor:
    """It shares `part`'s memory through a storage of its own: torch.compile cannot write one storage in two dtypes."""
    start = part.storage_offset()
    storage = part.untyped_storage()[start : start + len(part)]
    return part.new_empty(0, dtype=dtype).set_(storage, 0, (rows, columns), (columns, 1))


def _gather(group: ProcessGroup, value: object) -> list[Any]:
    values = [value] * group.size()
    if len(values) > 1:
        distributed.all_gather_object(values, value, group)
    return values


def _agree(call: str, group: ProcessGroup, sizes: _Sizes, mma_type: str, address: int) -> list[int]:
    """Every rank's address, once all are known to have the same arguments."""
    arguments = sizes._asdict() | {"mma_type": mma_type}
    replies = _gather(group, (arguments, address))
    for rank, reply in enumerate(replies):
        if reply is None:
            raise RuntimeError(f"{call}: rank {rank} of the group could not make its buffer. Its error says why.")
        for name, theirs in reply[0].items():
            if theirs != arguments[name]:
                raise RuntimeError(
                    f"{call}: {name} is {arguments[name]!r} here, but {theirs!r} on rank {rank} of the group. Pass the "
                    "same on every rank."
                )
    return [address for _, address in replies]
