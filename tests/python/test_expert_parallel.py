"""`moe` over a process group, against one process that has every expert."""

import os
import time
import warnings
from concurrent.futures.process import BrokenProcessPool
from datetime import timedelta

import pytest
import torch
import torch.distributed as distributed

import gemmsmith
from gemmsmith.testing import assert_bitwise_equal
from support import memory
from support.data import BF16, parts
from support.opcheck import check_operators_of
from support.ranks import COUNT, TOKENS, group_of, layer_of_this_rank, only_rank, own_weights
from support.streams import capture

EXPERTS = 8
CAPACITY = max(TOKENS)


class Share:
    """One rank's part of a call."""

    def __init__(self, device, group, kind="fp8", tokens=None, **sizes):
        self.group = group
        self.layer = layer_of_this_rank(device, kind, tokens, experts=EXPERTS, numbers=EXPERTS + 1, **sizes)

    def run(self, **overrides):
        weights = dict(zip(("w_gate_up", "w_down"), own_weights(self.layer, self.group), strict=True))
        return self.layer.run(**weights | {"group": self.group} | overrides)

    def empty_sums(self):
        return torch.full_like(parts(self.layer.x)[0], torch.nan, dtype=torch.float32)

    def alone(self, **overrides):
        """The unrounded result of one process."""
        return self.layer.run(out=self.empty_sums(), **overrides)

    def check(self, result, **options):
        """Each rank's sum is rounded to the result's dtype, and so is the sum of those."""
        owners = self.layer.topk_idx // (EXPERTS // self.group.size())
        routings = [self.layer.topk_idx.where(owners == rank, -1) for rank in range(self.group.size())]
        sums = [self.alone(topk_idx=topk_idx, **options) for topk_idx in routings]
        rounded = sum(part.to(result.dtype).float() for part in sums).to(result.dtype)
        assert (result.shape, result.device) == (rounded.shape, rounded.device)
        assert torch.allclose(result, rounded, rtol=2**-22, atol=2**-22)
        if result.dtype == torch.float32:
            assert torch.allclose(result, self.alone(**options), rtol=2**-22, atol=2**-22)

    def verify(self, **overrides):
        self.check(self.run(**overrides))


def compare_with_one_process(device, size, kind):
    gemmsmith.use_deterministic_algorithms(True)
    share = Share(device, group_of(size), kind, hidden=200 if kind == "fp8" else 256)
    for capacity in (None, CAPACITY):
        share.verify(max_tokens_per_rank=capacity)
        out = share.empty_sums()
        assert share.run(max_tokens_per_rank=capacity, out=out, activation_clamp=0.5) is out
        share.check(out, activation_clamp=0.5)
    return out.count_nonzero().item()


@pytest.mark.process
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("kind", ["bf16", "fp8", "fp4"])
def test_uneven_ranks_agree_with_one_process(device, ranks, size, kind):
    assert sum(ranks.run(compare_with_one_process, device, size, kind)) > 1000


def compare_unusual_calls(device):
    gemmsmith.use_deterministic_algorithms(True)
    for capacity in (None, CAPACITY):
        share = Share(device, group_of(4))
        for expert in (5, -1):
            share.layer.topk_idx.fill_(expert)
            share.verify(max_tokens_per_rank=capacity)
        Share(device, group_of(4), tokens=0).verify(max_tokens_per_rank=capacity and 0)

        share = Share(device, group_of(4), top_k=1)
        share.layer.topk_idx = share.layer.topk_idx.int()
        share.layer.topk_weights = share.layer.topk_weights.to(BF16)
        data, scales = gemmsmith.quantize(share.layer.x)
        arena = memory.Arena(device)
        share.layer.x = arena.input("x", data, memory.MISALIGNED), arena.input("scales", scales, memory.ALIGNED_COLUMNS)
        out = arena.output("out", data.shape, BF16, memory.PADDED)
        share.verify(max_tokens_per_rank=capacity, out=out)
        arena.check()


@pytest.mark.process
def test_idle_ranks_and_tokens_that_are_already_quantised(device, ranks):
    ranks.run(compare_unusual_calls, device)


def rows_sent():
    share = Share("cpu", group_of(4), tokens=3, hidden=1024)
    share.layer.topk_idx = torch.tensor([[0, 1, 6], [1, -1, 0], [2, 7, 6]])
    transfers = []
    original = distributed.all_to_all_single

    def record(result, rows, received, sent, group):
        transfers.append((sent, rows.shape[1] * rows.itemsize))
        original(result, rows, received, sent, group)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distributed, "all_to_all_single", record)
        share.run()
    return transfers[1]


@pytest.mark.process
def test_a_token_travels_once_to_a_rank_in_fp8(ranks):
    values, scales, routing, filler = 1024, 8 * 4, 3 * 12, 12
    assert ranks.run(rows_sent) == [([2, 1, 0, 2], values + scales + routing + filler)] * COUNT


FAULTS = {
    "x is no tensor": lambda share: {"x": None},
    "x's dtype": lambda share: {"x": share.layer.x.float()},
    "rows": lambda share: {"topk_weights": share.layer.topk_weights[1:]},
    "scales": lambda share: {"w_gate_up": own_weights(share.layer, share.group)[0][0]},
    "tokens": lambda share: {
        name: getattr(share.layer, name).repeat(2, 1) for name in ("x", "topk_idx", "topk_weights")
    },
    "top-k": lambda share: {"topk_idx": share.layer.topk_idx[:, :2], "topk_weights": share.layer.topk_weights[:, :2]},
    "expert_map": lambda share: {"expert_map": torch.arange(EXPERTS)},
}


def run_with_a_fault_on_rank_2(fault, capacity):
    share = Share("cpu", group_of(4))
    try:
        result = share.run(max_tokens_per_rank=capacity, **FAULTS[fault](share) if share.group.rank() == 2 else {})
    except (RuntimeError, TypeError) as error:
        outcome = str(error)
    else:
        outcome = "NaN" if result.isnan().any() else share.check(result)
    share.verify(max_tokens_per_rank=capacity)
    return outcome


@pytest.mark.process
@pytest.mark.parametrize(
    ("fault", "there", "elsewhere"),
    [
        ("x is no tensor", "x must be a PyTorch tensor, not None", "rank 2 of the group were refused"),
        ("x's dtype", "x has dtype float32", "rank 2 of the group were refused"),
        ("rows", "topk_weights has shape [11, 3], but x has 12 tokens", "rank 2 of the group were refused"),
        ("scales", "w_gate_up", "rank 2 of the group were refused"),
        ("expert_map", "expert_map was given together with group", "rank 2 of the group were refused"),
        ("top-k", "top k: 2 here, and 3 on rank 0", "top k: 3 here, and 2 on rank 2"),
    ],
)
def test_bad_input_on_one_rank_is_an_error_on_all(ranks, fault, there, elsewhere):
    for rank, message in enumerate(ranks.run(run_with_a_fault_on_rank_2, fault, None)):
        assert message.startswith("moe: ")
        assert (there if rank == 2 else elsewhere) in message


@pytest.mark.process
@pytest.mark.parametrize(
    ("fault", "there", "elsewhere"),
    [
        ("tokens", "x has 24 tokens, but max_tokens_per_rank is 12", None),
        ("x's dtype", "x has dtype float32", None),
        ("scales", "w_gate_up", "NaN"),
        ("expert_map", "expert_map was given together with group", "NaN"),
    ],
)
def test_a_padding_rank_with_bad_input_still_serves_the_others(ranks, fault, there, elsewhere):
    outcomes = ranks.run(run_with_a_fault_on_rank_2, fault, CAPACITY)
    assert there in outcomes[2]
    assert outcomes[0] == outcomes[3] == elsewhere


def run_without_rank_3(dies, timeout_seconds):
    group = distributed.new_group()
    Share("cpu", group).verify()
    if hasattr(group, "set_timeout"):
        group.set_timeout(timedelta(seconds=timeout_seconds))
    else:  # in PyTorch 2.8 the timeout is fixed, and must leave time to connect
        distributed.barrier()
        group = distributed.new_group(timeout=timedelta(seconds=3))
    distributed.barrier()
    if distributed.get_rank() == 3:
        return os._exit(1) if dies else distributed.barrier()
    began = time.monotonic()
    with pytest.raises(RuntimeError, match=r"^moe: the exchange with the other ranks failed"):
        Share("cpu", group).run(max_tokens_per_rank=CAPACITY if dies else None)
    waited = time.monotonic() - began
    if not dies:
        distributed.barrier()
    return waited


@pytest.mark.process
def test_a_silent_rank_is_an_error_after_the_timeout(ranks):
    waits = ranks.run(run_without_rank_3, False, 0.3)[:3]
    assert 0.3 <= max(waits) < 10


@pytest.mark.process
def test_a_dead_rank_is_an_error_within_the_timeout(ranks):
    try:
        *survivors, dead = ranks.start(run_without_rank_3, True, 1)
        assert isinstance(dead.exception(), BrokenProcessPool)
        assert max(future.result() for future in survivors) < 10
    finally:
        ranks.close()


def test_one_rank_compiles_into_one_graph(device, lone_group):
    share = Share(device, lone_group)
    arguments = share.layer.arguments(group=lone_group, max_tokens_per_rank=CAPACITY)
    compiled = torch.compile(lambda: gemmsmith.moe(**arguments), fullgraph=True, backend="aot_eager")
    assert_bitwise_equal(compiled(), gemmsmith.moe(**arguments))
    assert check_operators_of(lambda: gemmsmith.moe(**arguments), device) == ["moe_in_group"]


def test_one_rank_eagerly_and_in_a_graph(device, lone_group):
    gemmsmith.use_deterministic_algorithms(True)
    share = Share(device, lone_group)
    expected = share.alone().to(BF16)
    assert_bitwise_equal(share.run(), expected)
    assert_bitwise_equal(share.run(max_tokens_per_rank=CAPACITY), expected)

    out = torch.empty_like(expected)
    replay = capture(device, lambda: share.run(max_tokens_per_rank=CAPACITY, out=out))
    for _ in range(2):
        share.layer.x.neg_()
        share.layer.topk_idx.copy_(share.layer.topk_idx.roll(1, 0))
        replay()
        assert_bitwise_equal(out, share.alone().to(BF16))


@pytest.mark.gpu
def test_counting_waits_for_the_gpu_once_and_padding_never():
    device = torch.device("cuda")
    with only_rank(device) as group:
        share = Share(device, group)
        for capacity, waits in [(None, 1), (CAPACITY, 0)]:
            share.run(max_tokens_per_rank=capacity)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                try:
                    share.run(max_tokens_per_rank=capacity)
                finally:
                    torch.cuda.set_sync_debug_mode("default")
            assert sum("called a synchronizing" in str(warning.message) for warning in caught) == waits
        with pytest.raises(RuntimeError, match="Pass max_tokens_per_rank"):
            capture(device, share.run)
        assert_bitwise_equal(share.run(), share.run(max_tokens_per_rank=CAPACITY))


def test_bad_groups_and_capacities_are_named():
    with only_rank(torch.device("cpu")) as group:
        share = Share("cpu", group)
        for error, message, overrides in [
            (TypeError, "group must be a torch.distributed.ProcessGroup", {"group": -100}),
            (TypeError, "max_tokens_per_rank must be a 64-bit integer", {"max_tokens_per_rank": 12.0}),
            (RuntimeError, "max_tokens_per_rank is -1", {"max_tokens_per_rank": -1}),
            (
                RuntimeError,
                "max_tokens_per_rank is 12, but there is no group",
                {"max_tokens_per_rank": 12, "group": None},
            ),
            (RuntimeError, r"w_gate_up has shape \[8, 256, 256\] and x has \[9, 128\]", {"x": share.layer.x[:, :128]}),
        ]:
            with pytest.raises(error, match=f"^moe: {message}"):
                share.run(**overrides)
        share.verify()
