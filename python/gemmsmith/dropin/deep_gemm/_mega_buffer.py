"""The buffer that callers of Mega MoE fill with tokens. It is plain memory of one rank: no other rank maps it."""

import math
import warnings
from collections.abc import Callable
from numbers import Integral
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as distributed
from torch import Tensor
from torch.distributed import ProcessGroup

from gemmsmith._distributed.expert_parallel import check_group
from gemmsmith._ffi.arguments import check_integer, to_flag, wrong_type
from gemmsmith.utils import align

FP8_MMA = "fp8xfp4"
BF16_MMA = "bf16xbf16"
COLUMNS_PER_WORD = 128  # a word of scales holds four UE8M0 bytes, or one FP32 value
INTERLEAVED_ROWS = 8
_MMA_TYPES = (FP8_MMA, "fp8xfp8", BF16_MMA)  # the first two have the same buffer
_BLOCK_M = 128
_TOKEN_ALIGNMENT = 3 * _BLOCK_M
_WORKSPACE_ROWS = _BLOCK_M  # of DeepGEMM's workspace views. They are unused: ours comes from PyTorch's allocator
_VIEW_ALIGNMENT = 512

Views = tuple[Any, ...]  # tensors, or None for what the buffer lacks: scales for BF16, or shared experts


class _Sizes(NamedTuple):
    num_ranks: int
    num_experts: int
    num_max_tokens_per_rank: int
    num_topk: int
    hidden: int
    intermediate_hidden: int
    num_shared_experts: int


def get_token_alignment_for_mega_moe() -> int:
    """What a buffer's token capacity is rounded up to."""
    return _TOKEN_ALIGNMENT


def get_block_m_for_mega_moe(
    num_ranks: int,
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_tokens: int,
    num_topk: int,
    mma_type: str,
    global_num_tokens: int | None = None,
) -> int:
    """The tile height by which callers lay out `shared_l1_acts_sf`. It is always 128: the layer reads `x_sf`."""
    _check_mma_type("get_block_m_for_mega_moe", mma_type)
    return _BLOCK_M


def get_symm_buffer_size_for_mega_moe(
    num_ranks: int,
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_topk: int,
    hidden: int,
    intermediate_hidden: int,
    mma_type: str,
    activation: str,
    num_shared_experts: int,
) -> tuple[int, Callable[[Tensor], Views]]:
    """The bytes of a buffer, and a function from those bytes to its views, in the order of `SymmBuffer`'s."""
    sizes = _Sizes(
        num_ranks, num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden, num_shared_experts
    )
    return _lay_out("get_symm_buffer_size_for_mega_moe", sizes, mma_type, activation)


class SymmBuffer:
    """The inputs of Mega MoE layers. Every rank of `group` creates one together, with the same sizes.

    The token capacity is rounded up to a multiple of 384. `base` is a buffer at least as large, whose memory this one
    shares. Without it, `device` is by default the current GPU, or the CPU where there is none.
    """

    x: Tensor
    x_sf: Tensor | None
    topk_idx: Tensor
    topk_weights: Tensor
    shared_l1_acts: Tensor | None
    shared_l1_acts_sf: Tensor | None
    shared_l2_acts: Tensor | None
    shared_l2_acts_sf: Tensor | None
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
        num_shared_experts: int = 0,
        mma_type: str = FP8_MMA,
        activation: str = "swiglu",
        base: "SymmBuffer | None" = None,
        *,
        device: torch.device | str | None = None,
    ) -> None:
        call = "SymmBuffer"
        check_group(call, group)
        capacity = num_max_tokens_per_rank
        if isinstance(capacity, Integral) and capacity > 0:  # anything else is refused below, on every rank
            capacity = align(capacity, _TOKEN_ALIGNMENT)

        self.group = group
        self.num_experts = num_experts
        self.num_max_tokens_per_rank = capacity
        self.num_topk = num_topk
        self.hidden = hidden
        self.intermediate_hidden = intermediate_hidden
        self.num_shared_experts = num_shared_experts
        self.mma_type = mma_type
        self.activation = activation
        sizes = _Sizes(group.size(), num_experts, capacity, num_topk, hidden, intermediate_hidden, num_shared_experts)
        try:
            size, cut = _lay_out(call, sizes, mma_type, activation)
            if base is None:
                device = device or ("cuda" if torch.cuda.is_available() else "cpu")
                self.buffer = torch.zeros(size, dtype=torch.int8, device=device)
            else:
                self.buffer = _memory_of(call, base, group, size)
        except (RuntimeError, TypeError):
            _gather(group, None)  # joins the all-gather in which the other ranks wait
            raise
        self.handle = SimpleNamespace(buffer_ptrs=_agree(call, group, sizes, mma_type, self.buffer.data_ptr()))
        views = cut(self.buffer)
        self.x, self.x_sf, self.topk_idx, self.topk_weights = views[:4]
        self.shared_l1_acts, self.shared_l1_acts_sf, self.shared_l2_acts, self.shared_l2_acts_sf = views[4:8]
        self.l1_acts, self.l1_acts_sf, self.l2_acts, self.l2_acts_sf = views[8:]

        # The routing of the shared expert, which is the only one of its layer and gets every token with weight 1.
        self._shared_idx = self.buffer.new_zeros(capacity, 1, dtype=torch.int32)
        self._shared_weights = self.buffer.new_ones(capacity, 1, dtype=torch.float32)
        self._is_on_blackwell = self.buffer.is_cuda and torch.cuda.get_device_capability(self.buffer.device) >= (10, 0)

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
    num_shared_experts: int = 0,
    use_fp8_dispatch: bool | None = None,
    mma_type: str = FP8_MMA,
    activation: str = "swiglu",
    base: SymmBuffer | None = None,
    *,
    device: torch.device | str | None = None,
) -> SymmBuffer:
    """A `SymmBuffer`. `use_fp8_dispatch` is deprecated, and must agree with `mma_type`."""
    sizes = num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden, num_shared_experts
    buffer = SymmBuffer(group, *sizes, mma_type, activation, base, device=device)
    if use_fp8_dispatch is not None:
        call = "get_symm_buffer_for_mega_moe"
        if to_flag(call, "use_fp8_dispatch", use_fp8_dispatch) == (mma_type == BF16_MMA):
            raise RuntimeError(
                f"{call}: use_fp8_dispatch is {use_fp8_dispatch}, but mma_type is {mma_type!r}. Pass only mma_type."
            )
        warnings.warn("use_fp8_dispatch is deprecated: mma_type says the same.", DeprecationWarning, stacklevel=2)
    return buffer


def get_symm_buffer_for_sm90_mega_moe(
    group: ProcessGroup,
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_topk: int,
    hidden: int,
    intermediate_hidden: int,
    use_fp8_dispatch: bool = True,
    activation: str = "swiglu",
    *,
    device: torch.device | str | None = None,
) -> SymmBuffer:
    """SGLang's name for a `SymmBuffer` of `fp8_mega_moe`."""
    if not use_fp8_dispatch:
        raise RuntimeError(
            "get_symm_buffer_for_sm90_mega_moe: use_fp8_dispatch is False, but tokens are FP8. Pass True."
        )
    sizes = num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden
    return SymmBuffer(group, *sizes, mma_type="fp8xfp8", activation=activation, device=device)


def check_activation(call: str, activation: object) -> None:
    if activation not in ("swiglu", "swigluoai", "situ", "relu2"):
        raise RuntimeError(f"{call}: activation is {activation!r}. Use 'swiglu', 'swigluoai', 'situ' or 'relu2'.")


def _check_mma_type(call: str, mma_type: str) -> None:
    if mma_type not in _MMA_TYPES:
        raise RuntimeError(f"{call}: mma_type is {mma_type!r}. Use {' or '.join(map(repr, _MMA_TYPES))}.")


def _check_sizes(call: str, sizes: _Sizes, mma_type: str) -> None:
    for name, size in sizes._asdict().items():
        if isinstance(size, bool):
            raise wrong_type(call, name, size, "a count")
        check_integer(call, name, size)
        if size < (least := 0 if name == "num_shared_experts" else 1):
            raise RuntimeError(f"{call}: {name} is {size}. Pass at least {least}.")
    _check_mma_type(call, mma_type)
    if sizes.num_experts % sizes.num_ranks:
        raise RuntimeError(
            f"{call}: num_experts is {sizes.num_experts}, which {sizes.num_ranks} ranks cannot share equally. Use a "
            f"multiple of {sizes.num_ranks}."
        )
    steps = (1, INTERLEAVED_ROWS) if mma_type == BF16_MMA else (COLUMNS_PER_WORD, COLUMNS_PER_WORD)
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
    has_shared = sizes.num_shared_experts > 0
    shared_words = activations(capacity, sizes.hidden)[1][2] if has_shared else 0
    matrices = [
        *activations(capacity, sizes.hidden),
        (torch.int64, capacity, sizes.num_topk),
        (torch.float32, capacity, sizes.num_topk),
        (torch.int32, shared_words, align(capacity, _BLOCK_M) if shared_words else 0),  # seen transposed
        *activations(_WORKSPACE_ROWS, sizes.num_shared_experts * sizes.intermediate_hidden),
        *activations(_WORKSPACE_ROWS, sizes.hidden),
        *activations(_WORKSPACE_ROWS, sizes.intermediate_hidden),
    ]
    spans = [align(int(math.prod(shape)) * dtype.itemsize, _VIEW_ALIGNMENT) for dtype, *shape in matrices]
    size = sum(spans)

    def cut(buffer: Tensor) -> Views:
        if buffer.dim() != 1 or buffer.itemsize != 1 or not buffer.is_contiguous() or len(buffer) < size:
            raise RuntimeError(
                f"{call}: the buffer is {buffer.dtype} {list(buffer.shape)}. Pass contiguous int8 [{size}]."
            )
        x, x_sf, topk_idx, topk_weights, shared_sf, *workspace = (
            _matrix_in(part, dtype, rows, columns) if columns else None
            for part, (dtype, rows, columns) in zip(buffer[:size].split_with_sizes(spans), matrices, strict=True)
        )
        shared = x if has_shared else None, None if shared_sf is None else shared_sf.T
        return x, x_sf, topk_idx, topk_weights, *shared, *workspace

    return size, cut


def _memory_of(call: str, base: object, group: ProcessGroup, size: int) -> Tensor:
    if not isinstance(base, SymmBuffer):
        raise wrong_type(call, "base", base, "a SymmBuffer")
    if base.group is not group:
        raise RuntimeError(f"{call}: base has been destroyed, or is of another group. Pass a buffer of this group.")
    if len(base.buffer) < size:
        raise RuntimeError(
            f"{call}: base has {len(base.buffer)} bytes, but this buffer needs {size}. Make the larger one first."
        )
    return base.buffer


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
