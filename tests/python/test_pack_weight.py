"""`pack_weight` loses nothing, and its result is accepted wherever the pair is."""

from functools import partial

import pytest
import torch

import gemmsmith
from gemmsmith._ffi import tuning
from support.data import A_BLOCK, BF16, E5M2, FP4, FP8, MX_BLOCK, ExactData, paired, real_values
from support.fusions import normal
from support.limits import each_sm_limit
from support.memory import COLUMN_MAJOR, MISALIGNED, ODD_PITCH
from support.picked_weights import PickedWeights, any_bytes, assert_same_values, every_byte, rows_of_one_byte, spread_by
from support.prepacked import BY_MXFP8, FUSION_CHECKS, PackedContiguous, PackedDense, PackedMasked, packed_layer
from support.refusals import assert_call_refused, assert_refused
from support.ue8m0 import SCALE_FORMS

CPU = torch.device("cpu")
FP32 = torch.float32
# Each takes (device, n=, k=).
CALLS = {
    "few rows": partial(PackedDense, m=6),
    "many rows": partial(PackedDense, m=330),
    "contiguous": partial(PackedContiguous, sizes=[70, 0, 9]),
    "psum": partial(PackedContiguous, sizes=[7, 0, 21], psum=True, alignment=15, m=50),
    "masked": partial(PackedMasked, counts=[20, 0, 3], capacity=24),
}
each_call = pytest.mark.parametrize("call", CALLS)


def any_weight(device, *shape):
    """Every code and every scale byte, with some blocks of zeros."""
    generator = torch.Generator().manual_seed(shape[-1])
    data = torch.randint(256, (*shape[:-1], shape[-1] // 2), generator=generator, dtype=torch.uint8)
    scales = torch.randint(256, (*shape[:-1], -(-shape[-1] // 32)), generator=generator, dtype=torch.uint8)
    data[..., ::3, :16] &= 0x88
    scales[..., :128, 1:] = scales[..., :128, 1:] % 8 + 120
    return data.to(device), scales.to(device)


@pytest.mark.parametrize(
    "shape", [(16, 64), (144, 2880), (3, 272, 192), (2, 2, 32, 128), (0, 16, 64), (20, 64), (16, 96), (0, 64)]
)
def test_unpacking_gives_the_same_bytes(device, shape):
    pair = any_weight(device, *shape)
    packed = gemmsmith.pack_weight(pair)
    assert (packed[0].dtype == torch.int32) == (shape not in [(20, 64), (16, 96), (0, 64)])
    torch.testing.assert_close(gemmsmith.unpack_weight(packed), pair, rtol=0, atol=0)
    torch.testing.assert_close(gemmsmith.pack_weight(packed), packed, rtol=0, atol=0)
    assert_same_values(gemmsmith.dequantize(packed, MX_BLOCK), gemmsmith.dequantize(pair, MX_BLOCK))


def test_data_may_be_in_blocks_as_gpt_oss_stores_it(device):
    pair = any_weight(device, 2, 32, 192)
    stored = pair[0].unflatten(-1, (-1, 16)), pair[1]
    torch.testing.assert_close(gemmsmith.pack_weight(stored), gemmsmith.pack_weight(pair), rtol=0, atol=0)
    assert_same_values(gemmsmith.dequantize(stored), gemmsmith.dequantize(pair, MX_BLOCK))


@pytest.mark.parametrize("form", SCALE_FORMS)
def test_each_form_of_scales_and_any_strides(device, form):
    codes, scales = ExactData(device).quantized((2, 32, 192), MX_BLOCK, FP4)
    data = paired(codes)
    scales_by_column = SCALE_FORMS[form](scales).mT.contiguous().mT
    packed = gemmsmith.pack_weight((torch.cat((data, data), -1)[..., 96:], scales_by_column))
    assert_same_values(gemmsmith.dequantize(packed), real_values((data, scales), MX_BLOCK))


def test_a_large_weight_is_packed_in_parts(monkeypatch):
    pair = any_weight(CPU, 3, 48, 128)
    whole = gemmsmith.pack_weight(pair)
    monkeypatch.setattr("gemmsmith._ops.pack_weight._PART_BYTES", 2048)
    torch.testing.assert_close(gemmsmith.pack_weight(pair), whole, rtol=0, atol=0)
    torch.testing.assert_close(gemmsmith.unpack_weight(whole), pair, rtol=0, atol=0)


def test_only_runs_of_rows_with_far_scales_take_the_exact_path():
    data = torch.full((640, 64), 0x21, dtype=torch.uint8)
    scales = torch.full((640, 4), 120, dtype=torch.uint8)
    scales[0, 1] = 131  # the furthest that folds
    scales[130, 1] = 132
    data[260, :16], scales[260, 0] = 0x88, 0  # a block of zeros may have any scale
    data[390, :16], scales[390, 0] = 0, 255  # but NaN
    scales[520] = 10
    flags = gemmsmith.pack_weight((data, scales))[1][:, 1:64:4]
    assert flags.reshape(5, 128).tolist() == [[flag] * 128 for flag in (0, 1, 0, 1, 1)]
    as_gate_and_up = gemmsmith.pack_weight((data[:512], scales[:512].clamp_max(254)))[1][:, 1]
    assert as_gate_and_up.tolist() == ([0] * 8 + [1] * 8) * 2


def test_dead_rows_fold_only_in_a_matrix_with_ordinary_ones():
    data = torch.full((2, 32, 32), 0x21, dtype=torch.uint8)
    scales = torch.full((2, 32, 2), 127 - 30, dtype=torch.uint8)
    scales[0, 20] = 127 - 16
    assert gemmsmith.pack_weight((data, scales))[1][..., 1].tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize("m", [3, 60, 300])
def test_small_weights_bring_huge_activations_back(device, m):
    a = torch.full((m, 256), 448.0, device=device).to(FP8), torch.full((m, 2), 2.0**119, device=device)
    sixes = torch.full((128, 128), 0x77, dtype=torch.uint8, device=device)
    b = gemmsmith.pack_weight((sixes, torch.full((128, 8), 127 - 35, dtype=torch.uint8, device=device)))
    d = torch.empty(m, 128, device=device)
    gemmsmith.fp8_gemm_nt(a, b, d)
    assert d.unique().tolist() == [256 * 448 * 6 * 2.0 ** (119 - 35)]


@each_call
@pytest.mark.parametrize(
    "activations", [{}, *(BY_MXFP8 | {"scales": s} for s in SCALE_FORMS)], ids=["fp8", *SCALE_FORMS]
)
def test_gemms(device, call, activations):
    for n, k in [(16, 64), (144, 704), (32, 256)]:
        CALLS[call](device, n=n, k=k, **activations).verify()


@each_call
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_no_weight_changes_whatever_its_scale(device, call, dtype):
    def near_one(width):
        return lambda integers, shape: integers(-width, 2 * width, shape).clamp(0, width) + 115

    widths = (1, 10, 11, 12, 40) if device.type == "cuda" else (11,)
    for bytes_for in (every_byte, rows_of_one_byte, any_bytes, spread_by(11), *map(near_one, widths)):
        CALLS[call](device, n=256, k=192, dtype=dtype, data=partial(PickedWeights, bytes_for=bytes_for)).verify()


OPTIONS = {
    "alpha, bias and c": {"alpha": 2.0, "bias": BF16, "c": "separate"},
    "into fp32 in place": {"dtype": FP32, "c": "in-place"},
    "into odd rows of fp16": {"dtype": torch.float16, "c": "separate", "layouts": {"d": ODD_PITCH}},
    "a strided": {"layouts": {"a": MISALIGNED, "a_scales": COLUMN_MAJOR}},
    "a in e5m2": {"operands": (E5M2, FP4)},
    "a in fp4": {"operands": (FP4, FP4), **BY_MXFP8},
    "a with a scale for each row": {"blocks": ((1, 320), MX_BLOCK)},
    "a tiny alpha": {"alpha": 2.0**-110, "dtype": FP32},
    "a with packed scales": {"scales": "words"},
}


@pytest.mark.parametrize("m", [5, 200])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options_of_a_dense_gemm(device, m, options):
    PackedDense(device, m=m, n=80, k=320, **options).verify(constant_weights=m == 5)


def test_many_groups_and_layouts_out_of_range(device):
    masked = PackedMasked(device, counts=[20, 0, 3] + [0] * 66 + [24, 1], capacity=24, n=16, k=64)
    masked.verify()
    masked.set_layout([-5, 2**31 - 1, 25] + [-(2**31), 2] * 34)
    masked.verify()
    ends = PackedContiguous(device, sizes=[0] * 33 + [5, 0, 70] * 12, psum=True, alignment=1, n=16, k=64)
    ends.verify()
    ends.set_layout([-3] * 60 + [7] + [2**31 - 1] * 8)
    ends.verify()


def test_experts_and_whole_slabs_can_be_sliced(device):
    data = ExactData(device)
    a = data.quantized((7, 256), A_BLOCK)
    codes, scales = data.quantized((3, 160, 256), MX_BLOCK, FP4)
    scales[1, 130, 0] = 0
    words, records = gemmsmith.pack_weight((paired(codes), scales.clamp_min(2.0**-127)))
    d = torch.empty(7, 112, device=device)
    gemmsmith.fp8_gemm_nt(a, (words[1, 48:], records[1, 3:]), d, recipe_a=A_BLOCK, recipe_b=MX_BLOCK)
    data.judge(d, real_values(a, A_BLOCK) @ real_values((paired(codes), scales), MX_BLOCK)[1, 48:].T)


def test_one_weight_can_serve_every_group(device):
    gemm = PackedMasked(device, counts=[20, 0, 3], capacity=24, n=32, k=128)
    for tensor in gemm.b:
        tensor[1:] = tensor[0]
    gemm.inputs_changed()
    gemm.verify(b=tuple(tensor[:1].expand_as(tensor) for tensor in gemm.packed))


@pytest.mark.parametrize("tokens", [1, 40])
def test_layers(device, tokens):
    layer, weights = packed_layer(device, tokens=tokens, hidden=256, intermediate=128)
    layer.topk_idx[0, 0] = 0
    plain, packed = (
        [tuple(part[0] for part in pair) for pair in pairs]
        for pairs in ((layer.w_gate_up, layer.w_down), weights.values())
    )
    bias = normal(device, 256)

    def outcomes(gate_up, down, **experts):
        x = layer.x.clone().requires_grad_()
        results = [
            gemmsmith.linear(x, gate_up, bias, activation="silu", residual=layer.x),
            gemmsmith.mlp(x, gate_up, down),
            layer.run(x=x, **experts),
        ]
        return [*results, *(torch.autograd.grad(result.sum(), x)[0] for result in results)]

    # On a GPU the sums are made in another order, which may move a value of h to the next FP8 code.
    for got, expected in zip(outcomes(*packed, **weights), outcomes(*plain), strict=True):
        assert (got - expected).norm() <= (0 if device == CPU else 0.02) * expected.norm()


def test_it_is_never_taken_for_a_plain_weight(device):
    gemm = PackedDense(device, m=5, n=32, k=256, scales=("floats", "bytes"))
    (data, scales), (words, records) = gemm.b, gemm.packed
    for fragments, overrides in [
        (["b", "pack_weight", "both tensors"], {"b": (words, scales)}),
        (["b's scales"], {"b": (data, records)}),
        (["b's scales"], {"b": (words.view(torch.uint8), records)}),
        (["b", "recipe_b=(1, 32)"], {"recipe_b": (1, 128)}),
        (["b", "strides"], {"b": (torch.cat((words, words), 1)[:, :32], records)}),
        (["a", "int32"], {"a": (words[:5], records)}),
    ]:
        gemm.reset()
        assert_refused(gemm, RuntimeError, fragments, overrides)
    transposed = partial(gemmsmith.fp8_gemm_nn, gemm.a, (words.T, records.T), gemm.d)
    assert_call_refused("fp8_gemm_nn", RuntimeError, ["pack_weight", "nt"], transposed)
    assert_call_refused("dequantize", RuntimeError, ["both tensors"], partial(gemmsmith.dequantize, (words, scales)))


def test_what_is_no_mxfp4_is_refused():
    data, scales = any_weight(CPU, 16, 256)
    for fragments, pair in [
        (["torch.float8_e4m3fn", "FP4"], (data.view(FP8), scales)),
        (["[16, 2]", "[16, 8]"], (data, scales[:, :2])),
        (["torch.bfloat16"], (data, scales.bfloat16())),
        (["0.75", "ue8m0=True"], (data, torch.full((16, 8), 0.75))),
        (["meta"], (data, scales.to("meta"))),
    ]:
        assert_call_refused("pack_weight", RuntimeError, fragments, partial(gemmsmith.pack_weight, pair))


PLANNED = {
    "split": partial(PackedDense, m=70, n=336, k=1216, alpha=2.0, bias=BF16),
    "one row": partial(PackedDense, m=1, n=208, k=1088),
    "persistent": partial(PackedDense, m=1100, n=7440, k=448),
    "with c": partial(PackedDense, m=600, n=1424, k=448, c="separate"),
    "into odd rows": partial(PackedDense, m=600, n=1424, k=192, layouts={"d": ODD_PITCH}),
    "one block of k": partial(PackedDense, m=300, n=17008, k=64),
    "any scales": partial(PackedDense, m=300, n=1040, k=448, data=partial(PickedWeights, bytes_for=any_bytes)),
    "rows": partial(PackedContiguous, sizes=[300, 0, 9, 128, 70, 33], n=4496, k=448, alignment=48),
    "masked": partial(PackedMasked, counts=[260, 0, 3, 17, 64, 129] * 3, capacity=260, n=1616, k=448),
    "mxfp8 split": partial(PackedDense, m=70, n=336, k=1216, **BY_MXFP8),
    "mxfp8 rows": partial(PackedContiguous, sizes=[300, 0, 9, 70], n=4496, k=448, psum=True, **BY_MXFP8),
}


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("make", PLANNED.values(), ids=PLANNED)
def test_every_candidate(make):
    gemm = make(torch.device("cuda"))
    plans = tuning.candidates(gemm.run)
    assert len(plans) > 1
    tuning.compile_all(plans)
    for plan in plans:
        assert "prepacked" in plan.kernel_name
        with tuning.forced(plan.fields):
            gemm.verify()


@pytest.mark.gpu
def test_under_sm_limits():
    gemm = PLANNED["rows"](torch.device("cuda"))
    for _ in each_sm_limit(torch.device("cuda"), (1, 6, 22)):
        gemm.verify()


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("check", FUSION_CHECKS.values(), ids=FUSION_CHECKS)
def test_fusions(check):
    check(torch.device("cuda"))


@pytest.mark.gpu
def test_in_deterministic_mode_no_row_depends_on_the_others():
    gemmsmith.use_deterministic_algorithms(True)
    x = normal("cuda", 1100, 1024)
    data, scales = gemmsmith.quantize(normal("cuda", 528, 1024), MX_BLOCK, ue8m0=True, fp4=True)
    scales[70, 3] *= 2.0**-20
    weight = gemmsmith.pack_weight((data, scales))
    whole = gemmsmith.linear(x, weight)
    for rows in (1, 20, 70, 300):
        assert torch.equal(gemmsmith.linear(x[:rows], weight), whole[:rows])


def test_a_layer_unpacks_so_that_its_state_dict_shares_its_memory(device):
    plain = gemmsmith.quantize(torch.randn(32, 128, device=device), (1, 32), ue8m0=True, fp4=True)
    layer = gemmsmith.nn.Linear.from_pair(gemmsmith.pack_weight(plain))
    assert torch.equal(layer.state_dict()["weight"].view(torch.int8), plain[0])
    layer.state_dict()["weight"].zero_()
    assert not layer(torch.ones(2, 128, dtype=torch.bfloat16, device=device)).any()
