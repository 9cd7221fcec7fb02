"""Mega MoE through `deep_gemm`."""

import functools
import sys
import types

import pytest
import torch
import torch.distributed as distributed

import gemmsmith
from gemmsmith.testing import assert_bitwise_equal
from support import memory
from support.data import BF16, FP8, each_part
from support.dropin import deep_gemm
from support.dropin_experts import ExpertLayer
from support.gates import GATES, GPT_OSS
from support.opcheck import check_operators_of
from support.published import E8M0, WHOLE, as_bytes, quantized
from support.ranks import group_of, only_rank, own_weights
from support.streams import capture

EXPERTS = 4
TOPK = 3
HIDDEN = 256
INTERMEDIATE = 256
CLAMP = 3.0
CPU = torch.device("cpu")
# Each form's function, and the kinds of its routed and its shared experts.
FORMS = {
    "bf16": ("bf16_mega_moe", "bf16", "bf16"),
    "mxfp4": ("fp8_fp4_mega_moe", "fp4", "mxfp8"),
    "mxfp4 packed": ("fp8_fp4_mega_moe", "fp4", "mxfp8"),
    "mxfp8": ("fp8_fp4_mega_moe", "mxfp8", "mxfp8"),
    "vllm mxfp4": ("fp8_fp4_mega_moe", "fp4", "mxfp8"),
    "vllm blocks": ("fp8_fp4_mega_moe", "fp8", "fp8"),
    "sglang": ("fp8_mega_moe", "fp8", None),
}


def transformed(form, l1, l2, activation="swiglu"):
    if form == "sglang":
        return deep_gemm.transform_weights_for_mega_moe_sm90(l1, l2)
    if form == "vllm blocks":
        transform = deep_gemm.transform_fp8_block_sf_for_sm90_mega_moe
        data = deep_gemm.transform_weights_for_mega_moe_sm90(l1, l2)[0][0]
        return (data, transform(*l1, True)), (l2[0], transform(*l2, False))
    if form != "bf16":
        l1, l2 = ((data, deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales)) for data, scales in (l1, l2))
    if form == "mxfp4 packed" and l1[0].dtype != FP8:
        l1, l2 = map(gemmsmith.pack_weight, (l1, l2))
    if form == "vllm mxfp4":  # it makes DeepGEMM's layout itself, so its weights are not packed
        pairs = deep_gemm.transform_weights_for_mega_moe(
            *(each_part(pair, torch.Tensor.cpu) for pair in (l1, l2)), activation
        )
        return tuple(tuple(part.to(l1[0].device) for part in pair) for pair in pairs)
    return deep_gemm.transform_weights_for_mega_moe(l1, l2, activation)


class Mega:
    """One rank's part of a call, with its tokens in the buffer."""

    def __init__(
        self, form, device, group, tokens=None, shared=0, hidden=HIDDEN, intermediate=INTERMEDIATE, activation="swiglu"
    ):
        self.form = form
        self.name, kind, shared_kind = FORMS[form]
        self.layer = ExpertLayer(
            device, kind, shared_kind, shared, tokens, EXPERTS, hidden, intermediate, activation != "relu2"
        )
        mma_type = {"bf16": "bf16xbf16", "fp4": "fp8xfp4"}.get(kind, "fp8xfp8")
        sizes = EXPERTS, 20, TOPK, hidden, intermediate, shared
        self.buffer = deep_gemm.SymmBuffer(group, *sizes, mma_type=mma_type, activation=activation, device=device)
        self.views = self.buffer.x, self.buffer.x_sf, self.buffer.topk_idx, self.buffer.topk_weights

        self.l1, self.l2 = transformed(form, *own_weights(self.layer, group), activation)
        self.counts = torch.ones(EXPERTS // group.size(), dtype=torch.int32, device=device)
        self.options = {"cumulative_local_expert_recv_stats": self.counts, "activation_clamp": CLAMP}
        if shared:
            l1, l2 = transformed(form, *self.layer.shared, activation)
            self.options |= {"shared_l1_weights": l1, "shared_l2_weights": l2}
        if form.startswith("vllm"):
            self.options["num_tokens_for_block_m"] = len(self.layer.x)
        self.y = torch.empty_like(self.layer.x)
        memory.poison(self.buffer.buffer)
        self.fill()

    def fill(self):
        x, topk_idx, topk_weights = self.layer.x, self.layer.topk_idx, self.layer.topk_weights
        if self.form.startswith(("vllm", "sglang")):
            deep_gemm.mega_moe_pre_dispatch_sm90(x, topk_idx.int(), topk_weights / 4, *self.views, len(x), 128, 4.0)
            return
        pair = (x, None) if self.form == "bf16" else deep_gemm.per_token_cast_to_fp8(x, True, 32, True)
        for view, values in zip(self.views, (*pair, topk_idx, topk_weights), strict=True):
            if values is not None:
                view[: len(x)] = values

    def run(self, **overrides):
        arguments = {"y": self.y, "l1_weights": self.l1, "l2_weights": self.l2, "sym_buffer": self.buffer}
        getattr(deep_gemm, self.name)(**arguments | self.options | overrides)

    def check(self):
        self.layer.check(self.y, clamp=CLAMP, **{"block": 32, "ue8m0": True} if self.form.startswith("mx") else {})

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


@pytest.mark.parametrize(
    ("form", "shared"), [(form, 0) for form in FORMS] + [(form, 2) for form in FORMS if FORMS[form][2]]
)
def test_one_rank_eagerly_and_in_a_graph(device, lone_group, form, shared):
    mega = Mega(form, device, lone_group, shared=shared)
    mega.verify()
    assert (mega.counts - 1).tolist() == mega.slots_of_each_expert()
    replay = capture(device, mega.run)
    mega.layer.x.neg_()
    mega.layer.topk_idx = mega.layer.topk_idx.roll(1, 0)
    mega.fill()
    replay()
    mega.check()


# The block, whether the data is FP4, and the pair as a checkpoint has it, from the data and FP32 scales.
STORED = {
    "128x128 in UE8M0": ((128, 128), False, lambda data, scales: (data, scales.to(E8M0))),
    "32x32": ((32, 32), False, lambda data, scales: (data, scales * 1.1)),
    "32x32 in UE8M0": ((32, 32), False, lambda data, scales: (data, scales.to(E8M0))),
    "MXFP8": ((1, 32), False, lambda data, scales: (data, as_bytes(scales))),
    "per channel": ((1, WHOLE), False, lambda data, scales: (data, scales[..., 0].bfloat16())),
    "per tensor": ((WHOLE, WHOLE), False, lambda data, scales: (data, scales.flatten())),
    "MXFP4": ((1, 32), True, lambda data, scales: (data, as_bytes(scales))),
    "packed MXFP4": ((1, 32), True, lambda data, scales: gemmsmith.pack_weight((data, scales))),
}


@pytest.mark.parametrize(
    ("form", "name"),
    [("mxfp4", name) for name in STORED if "128" not in name]
    + [("sglang", name) for name in STORED if "FP4" not in name],
)
def test_weights_as_checkpoints_store_them(device, lone_group, form, name):
    torch.manual_seed(0)
    block, fp4, spell = STORED[name]
    shapes = (EXPERTS, 2 * INTERMEDIATE, HIDDEN), (EXPERTS, HIDDEN, INTERMEDIATE)
    weights = [[part.to(device) for part in spell(*quantized(shape, block, fp4)[:2])] for shape in shapes]
    transform = (
        deep_gemm.transform_weights_for_mega_moe_sm90 if form == "sglang" else deep_gemm.transform_weights_for_mega_moe
    )
    mega = Mega(form, device, lone_group)
    mega.layer.topk_idx[mega.layer.topk_idx == 1] = 0  # so that an expert has no rows
    mega.fill()
    mega.l1, mega.l2 = transform(*weights)
    mega.run()
    x = gemmsmith.quantize(mega.layer.x) if form == "sglang" else gemmsmith.quantize(mega.layer.x, (1, 32), ue8m0=True)
    expected = gemmsmith.moe(x, *weights, mega.layer.topk_idx, mega.layer.topk_weights, activation_clamp=CLAMP).float()
    assert (mega.y - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("pays", [False, True])
def test_mxfp4_is_packed_where_that_pays(device, lone_group, monkeypatch, pays):
    monkeypatch.setattr(deep_gemm._mega_weights, "packing_pays", lambda device: pays)
    mega = Mega("mxfp4", device, lone_group, shared=1)
    assert (mega.l1[0].dtype == torch.int32) == (mega.l2[0].dtype == torch.int32) == pays
    mega.verify()
    Mega("mxfp4", device, lone_group, hidden=128).verify()  # whose L1 stays plain


@pytest.mark.parametrize("form", ["mxfp4", "vllm mxfp4", "vllm blocks"])
def test_rows_of_one_word_of_scales(device, lone_group, form):
    Mega(form, device, lone_group, shared=1, hidden=128, intermediate=128).verify()


@pytest.mark.parametrize("form", ["mxfp4", "bf16"])
@pytest.mark.parametrize(
    ("spelling", "gate"),
    [
        ({"activation_alpha": 1.702, "activation_beta": 1.0, "activation_clamp": 7.0}, GPT_OSS),
        ({"activation": "swigluoai", "activation_clamp": 7.0}, GPT_OSS),
        ({"activation": "situ"}, {"activation": "situ", "activation_alpha": 4.0, "activation_beta": 25.0}),
        ({"activation": "situ", "activation_alpha": 2.0}, GATES["half situ"]),
        ({"activation": "relu2", "activation_alpha": 1.0}, GATES["relu2"]),
    ],
)
def test_other_activations_as_the_servers_spell_them(device, lone_group, form, spelling, gate):
    mega = Mega(form, device, lone_group, shared=1, activation=spelling.get("activation", "swiglu"))
    mega.run(**{"activation_clamp": None} | spelling)
    mega.layer.check(mega.y, **gate, **{"block": 32, "ue8m0": True} if form == "mxfp4" else {})


@pytest.mark.parametrize(
    ("servers", "alpha", "beta"), [(["vllm"], 1.0, 0.0), (["sglang"], 4.0, 25.0), (["sglang", "vllm"], 4.0, 25.0)]
)
def test_situ_without_numbers_has_those_of_the_server(cpu_group, monkeypatch, servers, alpha, beta):
    for server in servers:
        monkeypatch.setitem(sys.modules, server, types.ModuleType(server))
    mega = Mega("bf16", CPU, cpu_group, activation="situ")
    mega.run(activation="situ", activation_clamp=None)
    mega.layer.check(mega.y, activation="situ", activation_alpha=alpha, activation_beta=beta)


def test_hints_and_localized_weights_change_no_bit(cpu_group):
    mega = Mega("mxfp4", CPU, cpu_group)
    mega.verify()
    expected = mega.y.clone()
    memory.poison(mega.y)
    hints = {"num_tokens_bound": 16, "global_num_tokens": 9, "num_tokens_for_block_m": 9, "activation_alpha": 1.0}
    mega.run(l1_weights=(deep_gemm.localize(mega.l1[0]), mega.l1[1]), recipe=(1, 1, 32), **hints)
    assert_bitwise_equal(mega.y, expected)


@pytest.mark.parametrize(("form", "shared"), [("sglang", 0), ("vllm blocks", 1), ("vllm mxfp4", 1)])
def test_the_hopper_forms_compile_into_one_graph(cpu_group, form, shared):
    mega = Mega(form, CPU, cpu_group, shared=shared)
    memory.poison(mega.buffer.buffer)
    torch.compile(lambda: (mega.fill(), mega.run()), fullgraph=True, backend="aot_eager")()
    mega.check()


def test_its_operators_pass_opcheck(device, lone_group):
    mega = Mega("sglang", device, lone_group)
    assert check_operators_of(lambda: (mega.fill(), mega.run()), device) == ["mega_moe_pre_dispatch_sm90", "local_moe"]


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_every_form_compiles_with_inductor(form):
    with only_rank(torch.device("cuda")) as group:
        mega = Mega(form, torch.device("cuda"), group, shared=int(form != "sglang"))
        torch.compile(lambda: (mega.fill(), mega.run()), fullgraph=True)()
        mega.check()


def run_on_ranks(device, form, size):
    mega = Mega(form, device, group_of(size), shared=int(form.startswith("vllm")))
    mega.verify()
    assert mega.buffer.handle.buffer_ptrs[mega.buffer.group.rank()] == mega.buffer.buffer.data_ptr()
    assert len(mega.buffer.handle.buffer_ptrs) == size
    return mega.slots_of_each_expert(), (mega.counts - 1).tolist()


@pytest.mark.process
@pytest.mark.parametrize(
    ("form", "size"),
    [("bf16", 2), ("mxfp4", 4), ("mxfp4 packed", 2), ("vllm mxfp4", 2), ("vllm blocks", 4), ("sglang", 4)],
)
def test_several_ranks(device, ranks, form, size):
    routed, counted = map(torch.tensor, zip(*ranks.run(run_on_ranks, device, form, size), strict=True))
    assert routed.view(-1, size, EXPERTS).sum(1).flatten().tolist() == counted.flatten().tolist()


def run_beside_a_rank_in_a_graph():
    mega = Mega("sglang", CPU, group_of(4))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "gemmsmith._distributed.expert_parallel._is_capturing", lambda device: distributed.get_rank() == 2
        )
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
    mega = Mega("mxfp4", CPU, group)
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

    blocks = torch.rand(2, 6, 3)
    for is_l1, order in [(True, [0, 3, 1, 4, 2, 5]), (False, range(6))]:
        result = deep_gemm.transform_fp8_block_sf_for_sm90_mega_moe(torch.empty(2, 768, 384, dtype=FP8), blocks, is_l1)
        assert_bitwise_equal(result, blocks[:, order])
        assert result.stride() == (24, 1, 8)


def test_buffer_and_size_queries(cpu_group):
    buffer = deep_gemm.get_symm_buffer_for_mega_moe(cpu_group, 8, 385, 2, 256, 128, 3, device=CPU)
    assert buffer.num_max_tokens_per_rank == 2 * deep_gemm._C.get_token_alignment_for_mega_moe() == 768
    assert deep_gemm.get_block_m_for_mega_moe(1, 8, 768, 5, 2, "fp8xfp4") == 128
    size, cut = deep_gemm._C.get_symm_buffer_size_for_mega_moe(1, 8, 768, 2, 256, 128, "fp8xfp4", "swiglu", 3)
    assert_bitwise_equal(buffer.buffer, torch.zeros(size, dtype=torch.int8))
    expected = {
        "x": (FP8, (768, 256)),
        "x_sf": (torch.int32, (768, 2)),
        "topk_idx": (torch.int64, (768, 2)),
        "topk_weights": (torch.float32, (768, 2)),
        "shared_l1_acts": (FP8, (768, 256)),
        "shared_l1_acts_sf": (torch.int32, (768, 2)),
        "shared_l2_acts": (FP8, (128, 384)),
        "shared_l2_acts_sf": (torch.int32, (128, 3)),
        "l1_acts": (FP8, (128, 256)),
        "l1_acts_sf": (torch.int32, (128, 2)),
        "l2_acts": (FP8, (128, 128)),
        "l2_acts_sf": (torch.int32, (128, 1)),
    }
    assert buffer.shared_l1_acts is buffer.x
    for (name, form), view in zip(expected.items(), cut(buffer.buffer), strict=True):
        assert (view.dtype, view.shape) == form
        assert view.data_ptr() == getattr(buffer, name).data_ptr()
        if name != "shared_l1_acts":
            rows = view.T if name == "shared_l1_acts_sf" else view
            assert rows.is_contiguous()
            assert not rows.view(torch.int8).any()
            rows.view(torch.int8).fill_(1)


def test_spellings_of_the_buffer(cpu_group):
    sizes = cpu_group, 8, 384, 2, 256, 128
    make = functools.partial(deep_gemm.get_symm_buffer_for_mega_moe, *sizes, device=CPU)
    large = make(num_shared_experts=0, mma_type="bf16xbf16")
    assert large.x_sf is large.shared_l1_acts_sf is None
    assert deep_gemm.SymmBuffer(*sizes, 0, "fp8xfp8", "swiglu", large).x.data_ptr() == large.x.data_ptr()
    assert deep_gemm.get_symm_buffer_for_sm90_mega_moe(*sizes, device=CPU).mma_type == "fp8xfp8"
    with pytest.warns(DeprecationWarning, match="use_fp8_dispatch"):
        small = make(use_fp8_dispatch=True)
    for keywords, message in [
        ({"use_fp8_dispatch": False}, "use_fp8_dispatch is False, but mma_type is 'fp8xfp4'"),
        ({"num_shared_experts": True}, "num_shared_experts must be a count"),
        ({"mma_type": "bf16xbf16", "base": small}, r"base has \d+ bytes"),
        ({"mma_type": "nvfp4xnvfp4"}, "mma_type is 'nvfp4xnvfp4'"),
        ({"activation": "gelu"}, "activation is 'gelu'"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            make(**keywords)


def test_bad_shared_experts_are_named_and_nothing_is_written(cpu_group):
    mega = Mega("vllm blocks", CPU, cpu_group, shared=1)
    sizes = cpu_group, EXPERTS, 20, TOPK, HIDDEN, INTERMEDIATE
    data, scales = mega.options["shared_l2_weights"]
    memory.poison(mega.y)
    for overrides, message in [
        ({"shared_l2_weights": None}, "only one of shared_l1_weights and"),
        ({"shared_l2_weights": (data, scales.repeat(128, 1))}, "shared_l2_weights has scales of shape"),
        ({"sym_buffer": deep_gemm.SymmBuffer(*sizes, device=CPU)}, "shared_l1_weights was given. Make sym_buffer"),
        ({"sym_buffer": deep_gemm.SymmBuffer(*sizes, 2, device=CPU)}, r"shared_l1_weights .* shape \[1024, 256\]"),
        ({"activation": "situ", "activation_beta": -1.0}, "activation_beta is -1"),
        ({"x_bf16": mega.layer.x}, "gemmsmith's Mega MoE has no argument x_bf16"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=f"^fp8_fp4_mega_moe: {message}"):
            mega.run(**overrides)
    assert memory.is_poisoned(mega.y)
    assert (mega.counts == 1).all()


def test_hopper_form_with_no_tokens_gives_a_row_of_zeros(cpu_group):
    mega = Mega("sglang", CPU, cpu_group, tokens=0)
    mega.buffer.topk_idx.zero_()
    mega.fill()
    y = torch.ones(1, HIDDEN, dtype=BF16)
    mega.run(y=y)
    assert not y.any()


def test_bad_input_is_named_and_nothing_is_written(cpu_group, monkeypatch):
    mega = Mega("sglang", CPU, cpu_group)
    plain = deep_gemm.SymmBuffer(cpu_group, EXPERTS, 384, TOPK, HIDDEN, INTERMEDIATE, 0, "bf16xbf16", device=CPU)
    memory.poison(mega.y)
    for overrides, message in [
        ({"y": torch.empty(385, HIDDEN, dtype=BF16)}, "y has 385 rows, but sym_buffer holds 384"),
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
