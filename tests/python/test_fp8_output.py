"""A `(data, scales)` pair as a GEMM's output, and DeepGEMM's epilogue classes."""

import functools

import pytest
import torch

import gemmsmith
from gemmsmith.testing import assert_bitwise_equal
from support import memory
from support.data import A_BLOCK, B_BLOCK, BF16, FP8, RandomData, each_part, transposed
from support.dropin import deep_gemm
from support.opcheck import check_operators_of
from support.refusals import assert_call_refused
from support.streams import capture

K = 256
FORMS = [(128, False), (128, True), (32, False), (32, True)]  # the block, and whether the scales are packed
epilogue = deep_gemm.epilogue


class Call:
    """One GEMM of each family. `written` picks the rows of d that it does not leave alone."""

    FAMILIES = ("fp8", "bf16 tn", "indices", "ends", "masked", "k groups", "einsum", "fp8 einsum")

    def __init__(self, device, family, n=203, k=K):
        gemmsmith.use_deterministic_algorithms(True)  # the workspace's strides may otherwise change the split of K
        data = RandomData(device)
        integers = functools.partial(torch.tensor, dtype=torch.int32, device=device)
        rows, blocks = (functools.partial(data.quantized, block=block) for block in (A_BLOCK, B_BLOCK))
        plain = functools.partial(data.values, dtype=BF16)
        self.device, self.after, self.keywords, self.written = device, (), {}, torch.tensor(True, device=device)
        if family == "fp8":
            self.name, self.before, self.shape = "fp8_gemm_nt", (rows((7, k)), blocks((n, k))), (7, n)
        elif family == "bf16 tn":
            self.name, self.before, self.shape = "bf16_gemm_tn", (plain((k, 130)), plain((k, n))), (130, n)
            self.keywords = {"bias": plain((n,))}
        elif family == "indices":
            self.name, self.before = "m_grouped_bf16_gemm_nn_contiguous", (plain((6, k)), plain((2, k, n)))
            self.shape, self.after = (6, n), (integers([0, 0, -1, 1, 1, -1]),)
        elif family == "ends":
            gemmsmith.set_mk_alignment_for_contiguous_layout(16)
            self.name, self.before = "m_grouped_fp8_gemm_nt_contiguous", (rows((50, k)), blocks((2, n, k)))
            self.shape, self.after, self.keywords = (50, n), (integers([3, 21]),), {"use_psum_layout": True}
            self.written = torch.arange(50, device=device) < 32
        elif family == "masked":
            self.name, self.before = "m_grouped_fp8_gemm_nt_masked", (rows((3, 9, k)), blocks((3, n, k)))
            self.shape, self.after = (3, 9, n), (integers([4, 0, 9]), 4)
            self.written = torch.arange(9, device=device) < self.after[0][:, None]
        elif family == "k groups":
            self.name, self.before = (
                "k_grouped_fp8_gemm_tn_contiguous",
                (transposed(rows((8, k))), transposed(rows((n, k)))),
            )
            self.shape, self.after = (2, 8, n), ([128, 128], integers([128, 128]))
        elif family == "einsum":
            self.name, self.before = "einsum", ("sbhr,hdr->sbhd", plain((2, 3, 2, k)), plain((2, n, k)))
            self.shape = (2, 3, 2, n)
        else:
            self.name, self.before = "fp8_einsum", ("bhr,hdr->bhd", rows((130, 2, k)), blocks((2, n, k)))
            self.shape = (130, 2, n)
        self.written = self.written.expand(self.shape[:-1])

    def run(self, d, module=gemmsmith, **keywords):
        getattr(module, self.name)(*self.before, d, *self.after, **self.keywords | keywords)
        return d

    def result(self, dtype=BF16, module=gemmsmith, **keywords):
        return self.run(torch.zeros(self.shape, dtype=dtype, device=self.device), module, **keywords)

    def check(self, pair, expected):
        for found, wanted in zip(pair, expected, strict=True):
            found, wanted = (part.view(torch.uint8) if part.dtype == FP8 else part for part in (found, wanted))
            assert_bitwise_equal(found[self.written], wanted[self.written])
            assert memory.is_poisoned(found[~self.written])


def poisoned_like(pair):
    outputs = each_part(
        pair, lambda part: torch.empty_strided(part.shape, part.stride(), dtype=part.dtype, device=part.device)
    )
    for part in outputs:
        memory.poison(part)
    return outputs


def cast_as_deep_gemm(result):
    data, scales = deep_gemm.per_token_cast_to_fp8(result.flatten(0, -2), True, 32, True)
    return data.view(result.shape), scales.unflatten(0, result.shape[:-1])


@pytest.mark.parametrize(("block", "packed"), FORMS)
@pytest.mark.parametrize("family", Call.FAMILIES)
def test_a_pair_gets_the_bits_of_quantize(device, family, block, packed):
    call = Call(device, family, n=648 if packed else 203)
    expected = gemmsmith.quantize(call.result(), (1, block), ue8m0=packed, packed_scales=packed)
    call.check(call.run(poisoned_like(expected)), expected)


def test_alpha_strides_and_values_that_are_not_finite(device):
    call = Call(device, "bf16 tn")
    call.keywords["bias"][[3, 150]] = torch.tensor([torch.nan, torch.inf], dtype=BF16, device=device)
    expected = gemmsmith.quantize(call.result(alpha=0.3), (1, 32))
    wide, scales = poisoned_like((expected[0].new_empty(130, 210), expected[1].T.contiguous().T))
    call.run([wide[:, 3:206], scales], alpha=0.3)
    found, wanted = (gemmsmith.dequantize(pair, (1, 32)) for pair in ((wide[:, 3:206], scales), expected))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
    assert found[:, :32].isnan().all()
    assert memory.is_poisoned(wide[:, :3])
    assert memory.is_poisoned(wide[:, 206:])


def test_scales_with_fewer_dimensions_join_the_heads(device):
    call = Call(device, "fp8 einsum", n=100)
    expected = gemmsmith.quantize(call.result().flatten(1))
    data, scales = poisoned_like(expected)
    call.run((data.view(call.shape), scales))
    assert_bitwise_equal(data, expected[0])
    assert_bitwise_equal(scales, expected[1])


@pytest.mark.parametrize(("n", "k"), [(0, K), (203, 0)])
def test_empty_problems(device, n, k):
    call = Call(device, "fp8", n, k)
    expected = gemmsmith.quantize(call.result())
    call.check(call.run(poisoned_like(expected)), expected)
    data, sfd = poisoned_like(cast_as_deep_gemm(call.result()))
    call.run(data, deep_gemm, epilogue=epilogue.FP8CastWithClamp(sfd))
    assert not sfd.any()
    assert not data.float().any()


def test_a_graph_follows_a_new_mask(device):
    call = Call(device, "masked")
    pair = call.run(gemmsmith.quantize(call.result()))
    replay = capture(device, lambda: call.run(pair))
    call.after[0].copy_(call.after[0].roll(1))
    call.written = call.written.roll(1, 0)
    for part in pair:
        memory.poison(part)
    replay()
    call.check(pair, gemmsmith.quantize(call.result()))


def test_both_spellings_compile_and_their_operator_passes_opcheck(device):
    call = Call(device, "masked")
    result = call.result()
    ours, theirs = gemmsmith.quantize(result), cast_as_deep_gemm(result.clamp(-20, 20))
    first, second = poisoned_like(ours), poisoned_like(theirs)
    count = torch.ones(1, dtype=torch.int32, device=device)

    def both():
        gemmsmith.m_grouped_fp8_gemm_nt_masked(*call.before, first, *call.after)
        cast = epilogue.FP8CastWithClamp(second[1], 20.0, count)
        deep_gemm.m_grouped_fp8_gemm_nt_masked(*call.before, second[0], *call.after, epilogue=cast)

    torch.compile(both, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")()
    call.check(first, ours)
    call.check(second, theirs)
    assert count == (result.abs() > 20).sum()
    assert check_operators_of(lambda: call.run(ours), device) == ["gemm_with_cast"]


def test_a_backward_pass_through_an_fp8_output_raises():
    call = Call("cpu", "bf16 tn")
    pair = gemmsmith.quantize(call.result())
    call.before[0].requires_grad_()
    with pytest.raises(RuntimeError, match=r"^bf16_gemm_tn: the call has no derivative"):
        call.run(pair)[1].sum().backward()


def test_bad_pairs_are_named_and_nothing_is_written():
    call = Call("cpu", "fp8")
    data, scales = poisoned_like(gemmsmith.quantize(call.result()))
    for d, keywords, error, fragments in [
        ((data,), {}, TypeError, ["d", "pair"]),
        ((data, None), {}, TypeError, ["d's scales"]),
        ((data, 1.0), {}, TypeError, ["d_scales"]),
        ((data.to(BF16), scales), {}, RuntimeError, ["d", "bfloat16", "float8_e4m3fn"]),
        ((data, scales.half()), {}, RuntimeError, ["d's scale tensor", "float16"]),
        ((data, scales[:, :1]), {}, RuntimeError, ["[7, 1]", "[7, 2]", "[7, 7]"]),
        ((data, scales[0]), {}, RuntimeError, ["d's scale tensor", "[2]"]),
        ((data, scales[:1].expand(7, 2)), {}, RuntimeError, ["overlaps itself"]),
        ((data, call.before[0][1]), {}, RuntimeError, ["overlaps a's scale tensor"]),
        ((data[:, :128], scales[:, :1].view(torch.int32)), {}, RuntimeError, ["128 columns", "float32"]),
        ((data[:6], scales[:6]), {}, RuntimeError, ["d", "[6, 203]"]),
        ((data.T.contiguous().T, scales), {}, RuntimeError, ["d has strides"]),
        ((data, scales), {"c": call.result()}, RuntimeError, ["c"]),
        ((data, scales), {"recipe": (1, 64, 128)}, RuntimeError, ["recipe"]),
        ((data, scales), {"compiled_dims": "x"}, RuntimeError, ["compiled_dims"]),
    ]:
        assert_call_refused(call.name, error, fragments, functools.partial(call.run, d, **keywords))
    assert memory.is_poisoned(data)
    assert memory.is_poisoned(scales)


@pytest.mark.parametrize("family", Call.FAMILIES)
def test_each_epilogue_class(device, family):
    call = Call(device, family)
    result, sums = call.result(), call.result(torch.float32)
    assert_bitwise_equal(call.result(module=deep_gemm, epilogue=epilogue.Identity()), result)
    doubled = call.result(module=deep_gemm, epilogue=epilogue.Alpha(2.0))
    assert_bitwise_equal(doubled, result * 2 if "einsum" in family else call.result(alpha=2.0))

    limit = torch.tensor(17.3, dtype=BF16).item()
    expected = cast_as_deep_gemm(result.clamp(-limit, limit))
    pair, count = poisoned_like(expected), torch.ones((), dtype=torch.int32, device=device)
    call.run(pair[0], deep_gemm, epilogue=epilogue.FP8CastWithClamp(pair[1], 17.3, count.view(torch.uint32)))
    call.check(pair, expected)
    assert count == (result.abs() > limit).sum() > 0

    rounded = call.result(module=deep_gemm, epilogue=epilogue.BF16StochasticRounding())
    steps = rounded.view(torch.int16).int() - (sums.view(torch.int32) >> 16)
    assert steps.unique().tolist() == [0, 1]
    assert not rounded[sums == 0].any()
    assert_bitwise_equal(call.result(module=deep_gemm, epilogue=epilogue.BF16StochasticRounding()), rounded)


@pytest.mark.parametrize("fraction", [0, 1 / 16, 0.5, 0.75])
def test_stochastic_rounding_goes_up_as_often_as_the_dropped_bits_say(device, fraction):
    count = 20_000
    a = torch.tensor([[1, fraction / 128], [-1, -fraction / 128], [torch.nan, 0], [torch.inf, 0]], device=device).to(
        BF16
    )
    d = a.new_empty(4, count)
    deep_gemm.bf16_gemm_nt(a, a.new_ones(count, 2), d, epilogue=epilogue.BF16StochasticRounding())
    deviation = (fraction * (1 - fraction) * 4 / count) ** 0.5
    shares = (d[:2].abs() > 1).view(2, -1, 4).float().mean(1)  # for each of the four values that share a hash
    assert (shares - fraction).abs().max() <= 4 * deviation
    assert d[2].isnan().all()
    assert d[3].isposinf().all()


@pytest.mark.parametrize("tiled", [False, True])
def test_the_drop_ins_einsum_into_a_pair(device, tiled):
    call = Call(device, "fp8 einsum", n=128)
    data, words = cast_as_deep_gemm(call.result().flatten(1))
    layout = (
        words.new_empty(2, 2, 128) if tiled else deep_gemm.get_mn_major_tma_aligned_tensor(words.view(torch.float32))
    )
    found, sfd = poisoned_like((data, layout.view(torch.int32)))
    call.run((found.view(call.shape), sfd), deep_gemm, use_128x4_sfd_layout=tiled)
    assert_bitwise_equal(found, data)
    if tiled:
        rows = torch.arange(256, device=device)
        sfd = sfd[rows // 128, :, 4 * (rows % 32) + rows % 128 // 32]
        assert memory.is_poisoned(sfd[130:])
    assert torch.equal(sfd[:130], words)


def test_bad_epilogues_are_named_and_nothing_is_written():
    call = Call("cpu", "fp8")
    data, sfd, count = poisoned_like((*cast_as_deep_gemm(call.result()), torch.ones(1, dtype=torch.int32)))
    cast = functools.partial(epilogue.FP8CastWithClamp, sfd=sfd, clamped_count=count)
    for d, keywords, fragments in [
        (data, {"epilogue": epilogue.Epilogue()}, ["Epilogue"]),
        (data, {"epilogue": cast(), "alpha": 2.0}, ["alpha"]),
        ((data, sfd), {"epilogue": epilogue.Identity()}, ["pair"]),
        (data, {"epilogue": cast(), "c": data}, ["c"]),
        (data, {"epilogue": cast(clamp_value=0.0)}, ["clamp_value", "0"]),
        (data, {"epilogue": cast(sfd=sfd[:, :1])}, ["[7, 1]", "[7, 2]"]),
        (data, {"epilogue": cast(sfd=sfd.float())}, ["sfd"]),
        (data, {"epilogue": cast(clamped_count=count.long())}, ["clamped_count"]),
        (data, {"epilogue": epilogue.BF16StochasticRounding()}, ["d", "bfloat16"]),
    ]:
        assert_call_refused(call.name, RuntimeError, fragments, functools.partial(call.run, d, deep_gemm, **keywords))
    assert all(map(memory.is_poisoned, (data, sfd, count)))
