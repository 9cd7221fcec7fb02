"""An expert layer whose experts are spread over the ranks of a process group. Rank r has the r-th equal share.

Tokens go out in one collective, each rank runs its own experts on what it got, and its sums come back in another.

    counted  A header tells each rank how many tokens to expect, and only tokens that need a rank go there.
    padded   Every rank gets the same number of rows from each, so no size depends on the routing.

A rank whose arguments are bad still attends the collectives that the others wait in, and raises afterwards.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as distributed
from torch import Tensor
from torch.distributed import ProcessGroup

from gemmsmith._distributed.rank_terms import Terms, check_rows, data_of, format_of, terms_of, tokens_of
from gemmsmith._distributed.token_rows import Tokens
from gemmsmith._distributed.transfers import Transfers, group_named, ranks_needed, returned_places
from gemmsmith._ffi.arguments import Pair, check_integer, wrong_type
from gemmsmith._ops.moe import LEARNS, combine, empty_result, local_moe
from gemmsmith._ops.moe_training import gate_option
from gemmsmith._ops.quantize import MX_BLOCK, TOKEN_BLOCK, quantize
from gemmsmith._ops.settings import are_deterministic_algorithms_enabled
from gemmsmith._ops.weight_formats import takes_mxfp8_tokens
from gemmsmith._torch import compiler
from gemmsmith._torch.autograd import is_tracked
from gemmsmith._torch.decorator import operator
from gemmsmith._torch.eager import is_watched, needs_copy, plain_copy
from gemmsmith._torch.refusal import no_derivative, refuse_derivative_in_place

# A header holds the tokens that a rank sends, the tokens that it has, and its `Terms`; or is filled with one of these.
_REFUSED = -1
_PADDING = -2
_HEADER_LENGTH = 2 + len(Terms._fields)


class Experts(NamedTuple):
    """This rank's weights and the options that go with them, as `local_moe` takes them. Nothing is checked yet."""

    w_gate_up: Any
    w_down: Any
    activation_clamp: float | None
    interleaved: bool = False
    shuffled_scales: bool = False
    scale_block: int | None = None
    counts: Tensor | None = None
    activation: str = "swiglu"
    activation_alpha: float | None = None
    activation_beta: float | None = None
    alternating_rows: bool = False
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def keywords(self) -> dict[str, Any]:
        """`_asdict`, which PyTorch 2.8 cannot trace."""
        return {name: getattr(self, name) for name in Experts._fields}

    def token_block(self) -> tuple[int, int]:
        """The block in which the layer quantises BF16 tokens."""
        return MX_BLOCK if takes_mxfp8_tokens(self.w_gate_up) or takes_mxfp8_tokens(self.w_down) else TOKEN_BLOCK


def check_group(call: str, group: object) -> None:
    if not isinstance(group, ProcessGroup):
        raise wrong_type(call, "group", group, "a torch.distributed.ProcessGroup that this rank belongs to")


def moe_across_ranks(
    call: str,
    out: Any,
    x: Any,
    topk_idx: Any,
    topk_weights: Any,
    experts: Experts,
    group: ProcessGroup,
    *,
    capacity: Any,
    pads_only_in_graphs: bool = False,
    sum_dtype: torch.dtype | None = None,
    refusal: Exception | None = None,
) -> Tensor:
    """Runs the layer, and returns `out`, or a new BF16 tensor if that is None.

    Args:
        capacity: The rows that each rank pads to, or None to count.
        pads_only_in_graphs: Counts unless some rank is in a graph. Ranks then always exchange a header, to agree.
        sum_dtype: What the sums travel back as. By default it is `out`'s dtype.
        refusal: What the caller has found wrong with this rank's arguments. Its experts then do not run.
    """
    check_group(call, group)
    if capacity is not None:
        check_integer(call, "max_tokens_per_rank", capacity)
        if capacity < 0:
            raise RuntimeError(f"{call}: max_tokens_per_rank is {capacity}. Pass the most tokens that any rank has.")
    if compiler.is_compiling() or is_watched():
        if refusal is not None:
            raise refusal
        result: Tensor = empty_result(call, x) if out is None else out
        exchange = {"capacity": capacity, "pads_only_in_graphs": pads_only_in_graphs, "sum_dtype": sum_dtype}
        options = {"group_name": group.group_name, **exchange, **experts.keywords()}
        _moe_in_group(call, result, x, topk_idx, topk_weights, **options)
        return result

    routing = topk_idx, topk_weights
    result = _run(call, out, x, *routing, experts, group, capacity, pads_only_in_graphs, sum_dtype, refusal)
    # Autograd is told only now: an error from it must not keep this rank out of the collectives.
    arguments = {"x": x, **experts.keywords(), "topk_weights": topk_weights, "out": out}
    if tracked := [
        (name, tensor)
        for name, value in arguments.items()
        for tensor in (value if isinstance(value, tuple | list) else (value,))
        if is_tracked(tensor)
    ]:
        option = gate_option(arguments)
        message = no_derivative(call, tracked[0][0], option and f"with group and {option}")
        refuse_derivative_in_place(message, result, [tensor for _, tensor in tracked])
    return result


def _run(
    call: str,
    out: Any,
    x: Any,
    topk_idx: Any,
    topk_weights: Any,
    experts: Experts,
    group: ProcessGroup,
    capacity: Any,
    pads_only_in_graphs: bool,
    sum_dtype: torch.dtype | None,
    refusal: Exception | None,
) -> Tensor:
    exchange = _Exchange(call, experts, group, _device_for(group, experts.w_down, experts.w_gate_up, x), refusal)
    is_capturing = _is_capturing(exchange.device)
    if is_capturing and capacity is None:
        raise RuntimeError(
            f"{call}: counting tokens waits for the GPU, which a CUDA graph cannot. Pass max_tokens_per_rank."
        )

    with torch.no_grad():
        exchange.admit(out, x, topk_idx, topk_weights, capacity, sum_dtype)
        if is_capturing:
            exchange.raise_refusal()  # a capture runs no collective, so no other rank is left waiting
            if pads_only_in_graphs:
                exchange.announce_padding()
            exchange.run_padded(capacity)
        elif (capacity is not None and not pads_only_in_graphs) or not exchange.run_counted():
            exchange.run_padded(capacity)
    exchange.raise_refusal()
    return exchange.out


@operator(writes="out counts", learns=LEARNS)
def _moe_in_group(
    call: str,
    out: Tensor,
    x: Tensor | Pair,
    topk_idx: Tensor,
    topk_weights: Tensor,
    w_gate_up: Tensor | Pair,
    w_down: Tensor | Pair,
    activation_clamp: float | None,
    interleaved: bool,
    shuffled_scales: bool,
    scale_block: int | None,
    counts: Tensor | None,
    group_name: str,
    capacity: int | None,
    pads_only_in_graphs: bool,
    sum_dtype: torch.dtype | None,
    activation: str = "swiglu",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alternating_rows: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> None:
    """`moe_across_ranks` for traced code, whose operators know a group only by its name."""
    group = group_named(group_name)
    gate = activation, activation_alpha, activation_beta, alternating_rows, gate_up_bias, down_bias
    experts = Experts(w_gate_up, w_down, activation_clamp, interleaved, shuffled_scales, scale_block, counts, *gate)
    _run(call, out, x, topk_idx, topk_weights, experts, group, capacity, pads_only_in_graphs, sum_dtype, None)


class _Exchange(Transfers):
    """One call on one rank."""

    out: Tensor
    tokens: Tokens

    def __init__(
        self, call: str, experts: Experts, group: ProcessGroup, device: torch.device, refusal: Exception | None
    ) -> None:
        super().__init__(call, group)
        self.experts = experts
        self.device = device
        self.refusal = refusal
        self.may_serve = refusal is None
        self.terms: Terms | None = None  # None if the arguments do not tell them

    def admit(
        self, out: Any, x: Any, topk_idx: Any, topk_weights: Any, capacity: int | None, sum_dtype: torch.dtype | None
    ) -> None:
        """Checks the arguments, and quantises. What goes wrong is kept in `refusal`."""
        try:
            tokens = tokens_of(self.call, x, topk_idx, topk_weights)
            block = self.experts.token_block()
            sum_dtype = sum_dtype or getattr(out, "dtype", torch.bfloat16)
            self.terms = terms_of(tokens, block[1], self.experts.w_down, sum_dtype)
            if self.refusal is not None:
                return
            check_rows(self.call, tokens, out, capacity, self.device)
            tokens = Tokens._make(
                plain_copy(part) if part is not None and needs_copy(part) else part for part in tokens
            )
            self.out = tokens.data.new_empty(tokens.data.shape, dtype=torch.bfloat16) if out is None else out
            try:
                self._run_experts(self.out[:0], tokens.first(0))  # the layer's own checks, with nothing to compute
            except RuntimeError:
                self._run_experts(self.out, tokens)  # is refused too, and its message has the true shapes
                raise
            if self.terms is None:
                raise RuntimeError(f"{self.call}: these arguments cannot be sent to other ranks. Use PyTorch tensors.")
            if self.terms.scale_columns and tokens.scales is None:
                data, scales = quantize(tokens.data, block, ue8m0=block == MX_BLOCK)
                tokens = tokens._replace(data=data, scales=scales)
            self.tokens = tokens
        except (RuntimeError, TypeError) as error:
            self.refusal = self.refusal or error

    def raise_refusal(self) -> None:
        if self.refusal is not None:
            try:
                raise self.refusal
            finally:
                self.refusal = None  # the traceback would hold this object, and its tensors, in a cycle

    def announce_padding(self) -> None:
        self.all_to_all(torch.full((self.ranks, _HEADER_LENGTH), _PADDING, device=self.device))

    def run_counted(self) -> bool:
        """False if only the headers were exchanged, because another rank pads."""
        if self.refusal is not None or self.terms is None:
            header = torch.full((self.ranks, _HEADER_LENGTH), _REFUSED, device=self.device)
            return _PADDING not in self.all_to_all(header)[:, 0].tolist()

        needs = ranks_needed(self.tokens.topk_idx, self.terms.local_experts, self.ranks)
        known = torch.tensor([len(self.out), *self.terms], device="cpu", pin_memory=self.device.type == "cuda")
        known = known.to(self.device, non_blocking=True).expand(self.ranks, -1)
        header = torch.cat([needs.sum(1, keepdim=True), known], dim=1)
        headers = torch.stack([header, self.all_to_all(header)])
        row_format = format_of(self.terms)
        rows = row_format.empty(len(self.out), self.device)
        row_format.pack(self.tokens, rows)

        sent_headers, received_headers = headers.tolist()  # the one wait for the GPU
        sent = [count for count, *_ in sent_headers]
        received = [count for count, *_ in received_headers]
        if _PADDING in received:
            return False
        self._check_headers(self.terms, received_headers)

        order = needs.nonzero_static(size=sum(sent))[:, 1]
        arrived = self.all_to_all(rows.index_select(0, order), sent, received)
        sums = self._serve(self.terms, arrived, sum(tokens for _, tokens, *_ in received_headers))
        returned = self.all_to_all(sums, received, sent)
        if self.refusal is None:
            combine(self.out, returned, returned_places(needs))
        return True

    def run_padded(self, capacity: int) -> None:
        if self.terms is None:
            return  # a transfer of the wrong size would do the others more harm than a timeout
        row_format = format_of(self.terms)
        rows = row_format.empty(capacity, self.device)
        count = 0 if self.refusal is not None else len(self.out)
        if count:
            row_format.pack(self.tokens, rows[:count])
        row_format.unpack(rows[count:]).topk_idx.fill_(-1)

        # With room for every token at every rank there is nothing to sort: each rank skips the slots of the others.
        gathered = row_format.empty(self.ranks * capacity, self.device)
        self.run(distributed.all_gather_into_tensor, gathered, rows)
        returned = self.all_to_all(self._serve(self.terms, gathered, len(gathered)))
        if self.refusal is None:
            sums = returned.view(self.ranks, capacity, returned.shape[1])[:, :count]
            if are_deterministic_algorithms_enabled():  # in rank order, as a counted call adds them
                places = torch.arange(len(returned), dtype=torch.int32, device=self.device)
                combine(self.out, returned, places.view(self.ranks, capacity)[:, :count].T)
            elif sums.dtype == self.out.dtype:
                torch.sum(sums, 0, out=self.out)
            else:
                self.out.copy_(sums.sum(0))

    def _serve(self, terms: Terms, rows: Tensor, tokens_of_all_ranks: int) -> Tensor:
        """Each row's sum over this rank's experts. If they cannot run, NaN tells the others."""
        dtype = torch.float32 if terms.bytes_per_sum == torch.float32.itemsize else torch.bfloat16
        sums = rows.new_empty(len(rows), terms.hidden_size, dtype=dtype)
        if not self.may_serve:
            return sums.fill_(math.nan)
        first = self.group.rank() * terms.local_experts
        expert_map = torch.arange(-first, self.ranks * terms.local_experts - first, device=self.device)
        expected_m = math.ceil(tokens_of_all_ranks * terms.top_k / max(len(expert_map), 1))
        try:
            self._run_experts(sums, format_of(terms).unpack(rows), expert_map=expert_map, expected_m=expected_m)
        except (RuntimeError, TypeError) as error:
            self.refusal = self.refusal or error
            sums.fill_(math.nan)
        return sums

    def _run_experts(self, out: Tensor, tokens: Tokens, **options: Any) -> None:
        options |= self.experts.keywords()
        local_moe(out, tokens.x, topk_idx=tokens.topk_idx, topk_weights=tokens.topk_weights, call=self.call, **options)

    def _check_headers(self, terms: Terms, headers: list[list[int]]) -> None:
        """Every rank sees the same terms and refusals, so all raise or none does."""
        if refused := [str(rank) for rank, (count, *_) in enumerate(headers) if count == _REFUSED]:
            raise RuntimeError(
                f"{self.call}: the arguments of rank {', '.join(refused)} of the group were refused, so no rank ran "
                "the layer. The error raised there says why."
            )
        for rank, (_, _, *values) in enumerate(headers):
            for name, ours, theirs in zip(terms._fields, terms, values, strict=True):
                if ours != theirs:
                    raise RuntimeError(
                        f"{self.call}: the ranks disagree on the {name.replace('_', ' ')}: {ours} here, and {theirs} "
                        f"on rank {rank} of the group. Give all the same shapes and types, apart from the token count."
                    )


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _device_for(group: ProcessGroup, *operands: Any) -> torch.device:
    """Where the collectives run, even if the arguments are no use."""
    devices = [data.device for data in map(data_of, operands) if isinstance(data, Tensor) and not data.is_meta]
    if distributed.get_backend(group) == "nccl":
        devices = [device for device in devices if device.type == "cuda"]
        return devices[0] if devices else torch.device("cuda", torch.cuda.current_device())
    return devices[0] if devices else torch.device("cpu")
