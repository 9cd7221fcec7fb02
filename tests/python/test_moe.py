"""The expert layer on one rank."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import gemmsmith
from gemmsmith._ops import moe
from support import streams
from support.data import BF16, FP8, each_part
from support.moe import TOLERANCE, Layer

KINDS = ["fp8", "bf16", "fp4"]


def spaced(tensor):
    """The same values in misaligned rows with gaps between their columns."""
    wide = tensor.new_zeros(*tensor.shape[:-1], 2 * tensor.shape[-1] + 1)
    return wide[..., 1::2].copy_(tensor)


def packed(pair):
    padded = torch.nn.functional.pad(pair[1], (0, -pair[1].shape[-1] % 4), value=1)
    return pair[0], gemmsmith.utils.pack_ue8m0_to_int(padded)


@pytest.mark.parametrize(("block", "fp4"), [(32, False), (128, True)])
def test_one_word_of_scales_in_w_down_is_for_the_blocks_of_w_gate_up(device, block, fp4):
    layer = Layer.make(device, "bf16", intermediate=96)
    growth = 2.0 ** (torch.arange(96, device=device) // 32)  # gives each run of 32 another scale
    weights = {"w_gate_up": layer.w_gate_up, "w_down": layer.w_down * growth}
    pairs = {name: gemmsmith.quantize(values, (1, block), ue8m0=True, fp4=fp4) for name, values in weights.items()}
    expected = layer.run(**pairs).float()
    result = layer.run(**{name: packed(pair) for name, pair in pairs.items()})
    assert (result - expected).norm() <= TOLERANCE * expected.norm()


@pytest.mark.parametrize("kind", [*KINDS, "fp8 rows"])
@pytest.mark.parametrize(("tokens", "hidden", "intermediate"), [(1, 256, 128), (9, 608, 544), (100, 160, 96)])
def test_layer(device, kind, tokens, hidden, intermediate):
    layer = Layer.make(device, kind, tokens, hidden=hidden, intermediate=intermediate)
    result = layer.run()
    assert result.dtype == BF16
    layer.check(result)


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
@pytest.mark.parametrize(("hidden", "intermediate"), [(131, 77), (24, 200)])
def test_any_sizes(device, kind, hidden, intermediate):
    layer = Layer.make(device, kind, hidden=hidden, intermediate=intermediate)
    layer.check(layer.run())


def test_only_a_tie_in_h_may_round_either_way(device):
    """One value of this layer's h is scaled to 304, between FP8's 288 and 320. That step is 2.8% of its token's row."""
    layer = Layer.make(device, "fp8", tokens=125, top_k=1, experts=8, hidden=64, intermediate=128)
    layer.check(layer.run())

    expected, ties = layer.expected()
    token, change = max(ties, key=lambda tie: tie[1].norm() / expected[tie[0]].norm())

    def moved(steps):
        result = expected.clone()
        result[token] += steps * change
        return result

    layer.check(moved(1))
    for steps in (-1, 0.5, 2):
        with pytest.raises(AssertionError):
            layer.check(moved(steps))


@pytest.mark.parametrize("kind", KINDS)
def test_clamp(device, kind):
    layer = Layer.make(device, kind)
    layer.check(layer.run(activation_clamp=1.3), clamp=1.3)
    assert not layer.run(activation_clamp=0).any()


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"), [(32, 8, 70), (257, 1, 3), (3, 40, 5), (9, 33, 5), (1100, 8, 40), (130, 8, 2100)]
)
def test_routing_of_any_size(device, tokens, top_k, experts):
    layer = Layer.make(device, "bf16", tokens, top_k, experts, hidden=32, intermediate=16)
    counts = torch.arange(experts, dtype=torch.int32, device=device)
    layer.check(layer.run_local(counts=counts))
    assert counts.tolist() == [expert + int((layer.topk_idx == expert).sum()) for expert in range(experts)]


@pytest.mark.parametrize("tokens", [9, 100])
@pytest.mark.parametrize("number", [0, 3, -1, 4, -7, 2**32, 2**32 - 2**63])
def test_all_slots_hold_one_number(device, tokens, number):
    layer = Layer.make(device, tokens=tokens)
    layer.topk_idx.fill_(number)
    result = layer.run()
    layer.check(result)
    assert bool(result.any()) == (number in range(4))


@pytest.mark.parametrize("tokens", [9, 100])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_expert_map(device, tokens, dtype):
    layer = Layer.make(device, tokens=tokens, numbers=9)
    places = torch.tensor([-1, 2, -1, 0, 3, 4, 1, -1, -1, -1], device=device)
    result = layer.run(topk_idx=layer.topk_idx.to(dtype), expert_map=spaced(places[:8].to(dtype)))
    assert torch.equal(result, layer.run(topk_idx=places[layer.topk_idx]))
    layer.but(topk_idx=places[layer.topk_idx]).check(result)


@pytest.mark.parametrize("kind", ["fp8", "fp4"])
@pytest.mark.parametrize(("block", "packs"), [(128, False), (128, True), (32, False), (32, True)])
def test_quantised_tokens(device, kind, block, packs):
    layer = Layer.make(device, kind, hidden=672)
    ue8m0 = packs or block == 32
    pair = gemmsmith.quantize(layer.x, (1, block), ue8m0=ue8m0, packed_scales=packs)
    result = layer.run(x=pair)
    layer.check(result, block=block, ue8m0=ue8m0)
    assert torch.equal(result, layer.run(x=each_part(pair, spaced)))
    assert torch.equal(result, layer.run_local(scale_block=block, ue8m0=ue8m0))


def test_tokens_are_quantised_as_by_quantize(device):
    layer = Layer.make(device)
    x = torch.randn(layer.x.shape, generator=torch.Generator().manual_seed(0)).to(device, BF16)
    assert torch.equal(layer.run(x=x), layer.run(x=gemmsmith.quantize(x)))


@pytest.mark.parametrize("kind", ["fp4", "fp8 rows"])
def test_packed_scales_of_weights(device, kind):
    layer = Layer.make(device, kind)
    layer.check(layer.run(w_gate_up=packed(layer.w_gate_up), w_down=packed(layer.w_down)))


@pytest.mark.parametrize("dtypes", [(torch.uint8, torch.uint8), (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)])
def test_mxfp4_as_checkpoints_hold_it(device, dtypes):
    def stored(data, scales):
        return data.view(dtypes[0]), (scales.view(torch.int32) >> 23).to(torch.uint8).view(dtypes[1])

    layer = Layer.make(device, "fp4", intermediate=96)
    layer.check(layer.run(w_gate_up=stored(*layer.w_gate_up), w_down=stored(*layer.w_down)))


@pytest.mark.parametrize(("kind", "intermediate"), [*((kind, 256) for kind in KINDS), ("fp8", 136)])
def test_interleaved_weights(device, kind, intermediate):
    layer = Layer.make(device, kind, intermediate=intermediate)
    layer.check(layer.run_local(w_gate_up=layer.interleaved_gate_up(), interleaved=True))


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_any_strides(device, kind, dtype):
    layer = Layer.make(device, kind)
    out = spaced(torch.ones_like(layer.x, dtype=dtype))
    arguments = {name: each_part(value, spaced) for name, value in layer.arguments().items()}
    assert gemmsmith.moe(**arguments, out=out) is out
    assert torch.equal(out, layer.run_local(dtype))
    assert torch.equal(out.to(BF16), layer.run())
    assert not out._base[:, ::2].any()


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_narrow_routing_weights(device, dtype):
    layer = Layer.make(device)
    weights = layer.topk_weights.to(dtype)
    assert torch.equal(layer.run(topk_weights=weights), layer.run(topk_weights=weights.float()))


@pytest.mark.parametrize("sizes", [{"tokens": 0}, {"top_k": 0}, {"experts": 0, "numbers": 4}])
def test_nothing_to_do(device, sizes):
    layer = Layer.make(device, **sizes)
    assert torch.equal(layer.run_local(), torch.zeros_like(layer.x))


def test_a_nan_spoils_only_its_token(device):
    layer = Layer.make(device)
    layer.topk_idx[2] = 1
    layer.topk_idx[5] = -1
    expected = layer.run(activation_clamp=3)
    layer.x[[2, 5], 7] = torch.nan
    result = layer.run(activation_clamp=3)
    assert result[2].isnan().all()
    result[2] = expected[2]
    assert torch.equal(result, expected)


def test_a_graph_follows_the_routing_and_repeats_the_bits(device):
    layer = Layer.make(device, tokens=150)
    layer.x.normal_()
    out = torch.empty_like(layer.x)
    replay = streams.capture(device, lambda: layer.run(out=out))
    for _ in range(3):
        layer.topk_idx.copy_(layer.topk_idx.roll(1, 0))
        replay()
        assert torch.equal(out, layer.run())


def test_a_token_does_not_depend_on_the_others_in_deterministic_mode(device):
    gemmsmith.use_deterministic_algorithms(True)
    layer = Layer.make(device, tokens=3000 if device.type == "cuda" else 100, hidden=512, intermediate=256)
    layer.x.normal_()
    few = layer.run(x=layer.x[:3], topk_idx=layer.topk_idx[:3], topk_weights=layer.topk_weights[:3])
    assert torch.equal(few, layer.run()[:3])


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_combine_alone(device, dtype):
    rows = torch.arange(5 * 70, device=device).view(5, 70).remainder(61).to(dtype)
    positions = torch.tensor([[4, 0, -1], [-1, 5, -1], [2, 2, 1]], dtype=torch.int32, device=device)
    out = torch.ones(3, 70, dtype=dtype, device=device)
    moe.combine(out, rows, positions)
    assert torch.equal(out, torch.stack([rows[4] + rows[0], 0 * rows[0], 2 * rows[2] + rows[1]]))


def kernels_of(work):
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        work()
        torch.cuda.synchronize()
    return [event.name for event in recorded.events() if event.name.startswith(("moe_", "m_grouped_"))]


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("sms", [0, 7])
@pytest.mark.parametrize(("hidden", "intermediate"), [(1024, 1024), (1200, 384)])
def test_many_rows_make_swiglu_the_epilogue(sms, hidden, intermediate):
    gemmsmith.set_num_sms(sms)
    layer = Layer.make("cuda", tokens=4099, top_k=4, experts=6, hidden=hidden, intermediate=intermediate)
    layer.topk_idx[layer.topk_idx == 2] = -1
    layer.topk_idx[:3, 0] = 2
    names = kernels_of(layer.run)
    assert "activate" not in names
    assert [name for name in names if "gemm" in name and "swiglu" in name]
    layer.check(layer.run())
    result = layer.run_local(activation_clamp=2.1, ue8m0=True)
    layer.check(result, clamp=2.1, ue8m0=True)
    for options in ({"expected_m": 1}, {"w_gate_up": layer.interleaved_gate_up(), "interleaved": True}):
        assert torch.equal(result, layer.run_local(activation_clamp=2.1, ue8m0=True, **options))


@pytest.mark.gpu
def test_workspace_follows_the_slots_and_not_the_experts():
    def workspace(tokens, experts):
        layer = Layer.make("cuda", tokens=tokens, top_k=2, experts=experts)
        before = gemmsmith.stats()["scratch_bytes"]
        layer.run()
        return gemmsmith.stats()["scratch_bytes"] - before

    assert 0 < workspace(4096, 128) <= 4096 * 2 * (3 * 256 + 5 * 128)
    assert 0 < workspace(8, 128) <= 8 * 2 * (3 * 256 + 5 * 128) + 4096


def with_scales(pair, change):
    return pair[0], change(pair[1])


BAD_CALLS = [
    (lambda c: {"x": c.x[0]}, ["x", "[384]", "[T, H]"]),
    (lambda c: {"x": c.x.float()}, ["x", "float32", "bfloat16"]),
    (lambda c: {"x": c.x.to(FP8)}, ["x has no scales"]),
    (lambda c: {"x": (c.x, c.topk_weights)}, ["x is bfloat16, but has scales"]),
    (lambda c: {"x": (c.x.to(FP8), c.topk_weights[:, :2])}, ["x's scales", "[9, 2]", "[9, 3]"]),
    (lambda c: {"w_gate_up": c.w_gate_up[0]}, ["w_gate_up has no scales"]),
    (lambda c: {"w_gate_up": each_part(c.w_gate_up, lambda t: t.mT)}, ["[4, 384, 256]", "w_gate_up.mT"]),
    (lambda c: {"w_gate_up": with_scales(c.w_gate_up, lambda t: t.mT)}, ["[4, 3, 2]", "[4, 2, 3]", "scales.mT"]),
    (lambda c: {"w_gate_up": with_scales(c.w_gate_up, torch.Tensor.half)}, ["w_gate_up's scale", "float16"]),
    (lambda c: {"w_down": each_part(c.w_down, lambda t: t.mT)}, ["[4, 128, 384]", "w_down.mT"]),
    (lambda c: {"w_down": each_part(c.w_down, lambda t: t[1:])}, ["w_down", "[3, 384, 128]", "E = 4"]),
    (lambda c: {"w_down": c.w_down[0].to(BF16)}, ["w_down", "bfloat16", "both or neither"]),
    (lambda c: {"topk_idx": c.topk_idx[1:]}, ["topk_idx", "[8, 3]", "[9, 3]"]),
    (lambda c: {"topk_idx": c.topk_weights}, ["topk_idx", "float32", "int32 or int64"]),
    (lambda c: {"topk_weights": c.topk_weights[:, 1:]}, ["topk_weights", "[9, 2]", "[9, 3]"]),
    (lambda c: {"expert_map": c.topk_idx}, ["expert_map", "[9, 3]", "1-D"]),
    (lambda c: {"activation_clamp": -1}, ["activation_clamp is -1"]),
    (lambda c: {"activation_clamp": torch.nan}, ["activation_clamp is nan"]),
    (lambda c: {"out": c.x}, ["out", "overlaps", "x"]),
    (lambda c: {"out": c.x[1:].clone()}, ["out", "[8, 384]", "[9, 384]"]),
]
BAD_TYPES = [
    (lambda c: {"w_down": None}, ["w_down must be a tensor"]),
    (lambda c: {"w_down": c.w_down[:1]}, ["w_down must be a (data, scales) pair"]),
    (lambda c: {"topk_idx": [[0]]}, ["topk_idx must be a tensor"]),
    (lambda c: {"activation_clamp": "7"}, ["activation_clamp must be a float"]),
]


def test_bad_input_is_refused_before_any_write(device):
    layer = Layer.make(device, hidden=384)
    out = torch.ones_like(layer.x)
    for error, calls in ((RuntimeError, BAD_CALLS), (TypeError, BAD_TYPES)):
        for change, fragments in calls:
            with pytest.raises(error, match=r"^moe: ") as caught:
                layer.run(**({"out": out} | change(layer)))
            assert all(fragment in str(caught.value) for fragment in fragments), caught.value
    assert (out == 1).all()
    layer.check(layer.run(out=out))
