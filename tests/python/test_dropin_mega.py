"""Mega MoE through `deep_gemm`."""

import functools

import pytest
import torch
import torch.distributed as distributed

from gemmsmith.testing import assert_bitwise_equal
from support import memory
from support.data import BF16, FP8, each_part
from support.dropin import deep_gemm
from support.opcheck import check_operators_of
from support.ranks import group_of, layer_of_this_rank, only_rank, own_weights
from support.streams import capture

EXPERTS = 4
TOPK = 3
HIDDEN = 256
INTERMEDIATE = 256
CLAMP = 3.0
CPU = torch.device("cpu")
KINDS = {"bf16_mega_moe": "bf16", "fp8_mega_moe": "fp8", "fp8_fp4_mega_moe": "fp4"}


class Mega:
    """One rank's part of a call, with its tokens in the buffer."""

    def __init__(self, name, device, group, tokens=None):
        self.name = name
        kind = KINDS[name]
        self.layer = layer_of_this_rank(device, kind, tokens, experts=EXPERTS, hidden=HIDDEN, intermediate=INTERMEDIATE)
        mma_type = "bf16xbf16" if kind == "bf16" else "fp8xfp4"
        sizes = EXPERTS, 20, TOPK, HIDDEN, INTERMEDIATE
        self.buffer = deep_gemm.SymmBuffer(group, *sizes, mma_type=mma_type, device=device)
        self.views = self.buffer.x, self.buffer.x_sf, self.buffer.topk_idx, self.buffer.topk_weights

        weights = own_weights(self.layer, group)
        if kind == "fp4":
            pack = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor
            weights = [(data, pack(scales)) for data, scales in weights]
        transform = getattr(deep_gemm, "transform_weights_for_mega_moe" + ("_sm90" if kind == "fp8" else ""))
        self.l1, self.l2 = transform(*weights)
        self.counts = torch.ones(EXPERTS // group.size(), dtype=torch.int32, device=device)
        self.y = torch.empty_like(self.layer.x)
        memory.poison(self.buffer.buffer)
        self.fill()

    def fill(self):
        x, topk_idx, topk_weights = self.layer.x, self.layer.topk_idx, self.layer.topk_weights
        if self.layer.kind == "fp8":
            deep_gemm.mega_moe_pre_dispatch_sm90(x, topk_idx.int(), topk_weights / 4, *self.views, len(x), 128, 4.0)
            return
        pair = (x, None) if self.layer.kind == "bf16" else deep_gemm.per_token_cast_to_fp8(x, True, 32, True)
        for view, values in zip(self.views, (*pair, topk_idx, topk_weights), strict=True):
            if values is not None:
                view[: len(x)] = values

    def run(self, **overrides):
        arguments = {"y": self.y, "l1_weights": self.l1, "l2_weights": self.l2, "sym_buffer": self.buffer}
        options = {"cumulative_local_expert_recv_stats": self.counts, "activation_clamp": CLAMP}
        getattr(deep_gemm, self.name)(**arguments | options | overrides)

    def check(self):
        self.layer.check(self.y, clamp=CLAMP, **{"block": 32, "ue8m0": True} if self.layer.kind == "fp4" else {})

    def verify(self):
        memory.poison(self.y)
        self.run()
        self.check()

    def slots_of_each_expert(self):
        return torch.bincount(self.layer.topk_idx.flatten() + 1, minlength=EXPERTS + 1)[1:].tolist()


@pytest.fixture
def cpu_group():
    with only_rank(CPU) as group:
        yield group


@pytest.mark.parametrize("name", KINDS)
def test_one_rank_eagerly_and_in_a_graph(device, lone_group, name):
    mega = Mega(name, device, lone_group)
    mega.verify()
    assert (mega.counts - 1).tolist() == mega.slots_of_each_expert()
    replay = capture(device, mega.run)
    mega.layer.x.neg_()
    mega.layer.topk_idx = mega.layer.topk_idx.roll(1, 0)
    mega.fill()
    replay()
    mega.check()


def test_the_hopper_form_compiles_into_one_graph(cpu_group):
    mega = Mega("fp8_mega_moe", CPU, cpu_group)
    memory.poison(mega.buffer.buffer)
    torch.compile(lambda: (mega.fill(), mega.run()), fullgraph=True, backend="aot_eager")()
    mega.check()


def test_its_operators_pass_opcheck(device, lone_group):
    mega = Mega("fp8_mega_moe", device, lone_group)
    assert check_operators_of(lambda: (mega.fill(), mega.run()), device) == ["mega_moe_pre_dispatch_sm90", "local_moe"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", KINDS)
def test_every_form_compiles_with_inductor(name):
    with only_rank(torch.device("cuda")) as group:
        mega = Mega(name, torch.device("cuda"), group)
        torch.compile(lambda: (mega.fill(), mega.run()), fullgraph=True)()
        mega.check()


def run_on_ranks(device, name, size):
    mega = Mega(name, device, group_of(size))
    mega.verify()
    assert mega.buffer.handle.buffer_ptrs[mega.buffer.group.rank()] == mega.buffer.buffer.data_ptr()
    assert len(mega.buffer.handle.buffer_ptrs) == size
    return mega.slots_of_each_expert(), (mega.counts - 1).tolist()


@pytest.mark.process
@pytest.mark.parametrize(("name", "size"), list(zip(KINDS, [2, 4, 4], strict=True)))
def test_several_ranks(device, ranks, name, size):
    routed, counted = map(torch.tensor, zip(*ranks.run(run_on_ranks, device, name, size), strict=True))
    assert routed.view(-1, size, EXPERTS).sum(1).flatten().tolist() == counted.flatten().tolist()


def run_beside_a_rank_in_a_graph():
    mega = Mega("fp8_mega_moe", CPU, group_of(4))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gemmsmith._expert_parallel._is_capturing", lambda device: distributed.get_rank() == 2)
        mega.verify()
    mega.verify()


@pytest.mark.process
def test_eager_ranks_pad_when_another_is_in_a_graph(ranks):
    ranks.run(run_beside_a_rank_in_a_graph)


def refuse_on_rank_2():
    group = group_of(4)
    is_bad = group.rank() == 2
    make = functools.partial(deep_gemm.get_symm_buffer_for_mega_moe, group, EXPERTS, 20, TOPK, device=CPU)
    with pytest.raises(RuntimeError, match="hidden is 100" if is_bad else "rank 2 of the group could not"):
        make(100 if is_bad else 128, 128)
    with pytest.raises(RuntimeError, match=r"hidden is \d+ here, but \d+ on rank"):
        make(256 if is_bad else 128, 128)
    with pytest.raises(RuntimeError, match="num_experts is 6, which 4 ranks cannot share"):
        deep_gemm.SymmBuffer(group, 6, 20, TOPK, 128, 128)
    mega = Mega("fp8_fp4_mega_moe", CPU, group)
    for overrides, message in [({"recipe": (1, 1, 128)}, "recipe is"), ({"y": None}, "y must be")]:
        with pytest.raises((RuntimeError, TypeError), match=message if is_bad else "rank 2 of the group were refused"):
            mega.run(**overrides if is_bad else {})
    assert mega.counts.tolist() == [1]
    mega.verify()


@pytest.mark.process
def test_bad_input_on_one_rank_is_an_error_on_all(ranks):
    ranks.run(refuse_on_rank_2)


def test_transforms_move_rows_and_keep_strides():
    rows = torch.arange(256, dtype=torch.int32)
    data = (rows - 128).to(torch.int8)[None, :, None].repeat(2, 1, 64)
    scales = torch.empty(2, 3, 260, dtype=torch.int32).mT[:, :256].copy_(rows[:, None])
    interleaved = [half + 8 * run + row for run in range(16) for half in (0, 128) for row in range(8)]
    shuffled = [start + 32 * q + r for start in (0, 128) for r in range(32) for q in range(4)]

    l1, l2 = deep_gemm.transform_weights_for_mega_moe((data, scales), (data, scales))
    assert_bitwise_equal(l1[0], data[:, interleaved])
    assert_bitwise_equal(l1[1], scales[:, interleaved][:, shuffled])
    assert l2[0] is data
    assert_bitwise_equal(l2[1], scales[:, shuffled])
    assert l1[1].stride() == l2[1].stride() == scales.stride()

    l1, l2 = deep_gemm.transform_weights_for_mega_moe_sm90((data.view(FP8), scales), (data, scales))
    assert_bitwise_equal(l1[0], data[:, interleaved].view(FP8))
    assert l1[1] is l2[1] is scales
    with pytest.raises(RuntimeError, match="use transform_weights_for_mega_moe_sm90"):
        deep_gemm.transform_weights_for_mega_moe((data, scales[:, :2]), (data, scales))


def test_buffer_and_size_queries(cpu_group):
    buffer = deep_gemm.get_symm_buffer_for_mega_moe(cpu_group, 8, 385, 2, 256, 128, device=CPU)
    assert buffer.num_max_tokens_per_rank == 2 * deep_gemm._C.get_token_alignment_for_mega_moe() == 768
    least, greatest = deep_gemm._C.get_ring_limit_for_mega_moe(768, 8, 2, 1)
    assert least <= buffer.num_ring_tokens <= greatest
    assert greatest >= 2 * 768
    size, cut = deep_gemm._C.get_symm_buffer_size_for_mega_moe(1, 8, 768, 2, 256, 128, "fp8xfp4", "swiglu", least)
    assert_bitwise_equal(buffer.buffer, torch.zeros(size, dtype=torch.int8))
    expected = {
        "x": (FP8, (768, 256)),
        "x_sf": (torch.int32, (768, 2)),
        "topk_idx": (torch.int64, (768, 2)),
        "topk_weights": (torch.float32, (768, 2)),
        "l1_acts": (FP8, (least, 256)),
        "l1_acts_sf": (torch.int32, (least, 2)),
        "l2_acts": (FP8, (least, 128)),
        "l2_acts_sf": (torch.int32, (least, 1)),
    }
    for (name, form), view in zip(expected.items(), cut(buffer.buffer), strict=True):
        assert (view.dtype, view.shape) == form
        assert view.is_contiguous()
        assert view.data_ptr() == getattr(buffer, name).data_ptr()
        assert not view.view(torch.int8).any()
        view.view(torch.int8).fill_(1)


def test_old_spellings_of_the_buffer(cpu_group):
    sizes = cpu_group, 8, 384, 2, 256, 128
    for old in [(), (True,), (True, "swiglu")]:
        assert deep_gemm.SymmBuffer(*sizes, *old).num_ring_tokens == 384
    assert deep_gemm.SymmBuffer(*sizes, use_fp8_dispatch=True, activation="swiglu").x.dtype == FP8
    assert deep_gemm.SymmBuffer(*sizes, 768, "bf16xbf16").x_sf is None
    with pytest.warns(DeprecationWarning, match="use_fp8_dispatch"):
        assert deep_gemm.get_symm_buffer_for_mega_moe(*sizes, True, "swiglu").x.dtype == FP8
    with pytest.raises(RuntimeError, match="use_fp8_dispatch is False, but mma_type is 'fp8xfp4'"):
        deep_gemm.get_symm_buffer_for_mega_moe(*sizes, False)
    with pytest.raises(RuntimeError, match="activation is 'gelu'"):
        deep_gemm.SymmBuffer(*sizes, True, "gelu")


def test_hopper_form_with_no_tokens_gives_a_row_of_zeros(cpu_group):
    mega = Mega("fp8_mega_moe", CPU, cpu_group, tokens=0)
    mega.buffer.topk_idx.zero_()
    mega.fill()
    y = torch.ones(1, HIDDEN, dtype=BF16)
    mega.run(y=y)
    assert not y.any()


def test_bad_input_is_named_and_nothing_is_written(cpu_group, monkeypatch):
    mega = Mega("fp8_mega_moe", CPU, cpu_group)
    plain = deep_gemm.SymmBuffer(cpu_group, EXPERTS, 384, TOPK, HIDDEN, INTERMEDIATE, 384, "bf16xbf16", device=CPU)
    memory.poison(mega.y)
    for overrides, message in [
        ({"y": torch.empty(21, HIDDEN, dtype=BF16)}, "y has 21 rows, but sym_buffer holds 20"),
        ({"y": mega.y.float()}, "y has dtype torch.float32"),
        ({"l1_weights": mega.l1[0]}, r"l1_weights must be a \(data, scales\) pair"),
        ({"l2_weights": each_part(mega.l2, lambda tensor: tensor[1:])}, r"l2_weights .* shape \[4, 256, 256\]"),
        ({"activation": "gelu"}, "activation is 'gelu'"),
        ({"activation_clamp": -1.0}, "activation_clamp is -1"),
        ({"sym_buffer": plain}, "sym_buffer holds torch.bfloat16 tokens"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=f"^fp8_mega_moe: {message}"):
            mega.run(**overrides)
    assert memory.is_poisoned(mega.y)

    inputs = -mega.layer.x, mega.layer.topk_idx, mega.layer.topk_weights
    for last, message in [
        ((10,), r"x has shape \[9, 256\]"),
        ((7, 32), "group_size is 32"),
        ((-1,), "num_tokens is -1"),
    ]:
        with pytest.raises(RuntimeError, match=f"^mega_moe_pre_dispatch_sm90: {message}"):
            deep_gemm.mega_moe_pre_dispatch_sm90(*inputs, *mega.views, *last)

    monkeypatch.setenv("DG_COMM_KERNEL_DEBUG", "1")
    mega.verify()
    assert not mega.buffer.buffer.any()
    mega.buffer.destroy()
    with pytest.raises(RuntimeError, match="sym_buffer has been destroyed"):
        mega.run()
