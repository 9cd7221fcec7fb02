"""The `deep_gemm` package: its names, its old spellings, and the frameworks' calls."""

import importlib
import inspect
import pickle

import pytest
import torch

import gemmsmith
from gemmsmith.testing import assert_bitwise_equal
from support import frameworks
from support.data import A_BLOCK, BF16, FP8, ExactData, real_values
from support.dropin import deep_gemm
from support.frameworks import GROUPS, Contiguous, Dense, K, Masked, N, int32
from support.streams import capture

CPU = torch.device("cpu")
OURS_ALONE = {"are_deterministic_algorithms_enabled", "dequantize", "moe", "quantize", "stats"}
OURS_ALONE |= {"__getattr__", "grouped_mm", "linear", "quantize_with_transpose", "swiglu_quantize"}


@pytest.mark.parametrize("framework", [*frameworks.SERVERS, frameworks.transformers], ids=lambda calls: calls.__name__)
def test_calls_of_each_framework(device, framework):
    framework(device)


def test_every_current_function_is_there_with_its_signature():
    names = {name for name, value in vars(gemmsmith).items() if inspect.isfunction(value)} - OURS_ALONE
    assert names <= set(deep_gemm._C.__all__)
    for name in names:
        function = getattr(deep_gemm, name)
        assert function is getattr(deep_gemm._C, name) is getattr(importlib.import_module("deep_gemm_cpp"), name)
        assert pickle.loads(pickle.dumps(function)) is function
        if "gemm" in name:
            assert inspect.unwrap(function) is inspect.unwrap(getattr(gemmsmith, name))


def test_modules_and_aliases():
    assert deep_gemm.__version__ == "2.6.1"
    for name in gemmsmith.utils.__all__:
        assert getattr(deep_gemm, name) is getattr(deep_gemm.utils, name)
    for name in gemmsmith.testing.__all__:
        assert getattr(deep_gemm.testing, name) is getattr(gemmsmith.testing, name)
    for package, modules in [("utils", ["dist", "layout", "math"]), ("testing", ["bench", "numeric", "utils"])]:
        for module in modules:
            names = vars(importlib.import_module(f"deep_gemm.{package}.{module}"))
            assert set(importlib.import_module(f"gemmsmith.{package}.{module}").__all__) <= set(names)
    for name in deep_gemm._C.__all__:
        if "fp4_gemm" in name and "nvfp4" not in name:
            assert getattr(deep_gemm, name) is getattr(deep_gemm, name.replace("fp8_fp4", "fp4").replace("fp4", "fp8"))
    assert deep_gemm.fp8_m_grouped_gemm_nt_masked is deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked
    assert deep_gemm.cell_div is deep_gemm.jit_kernels.ceil_div
    assert deep_gemm.bench is deep_gemm.utils.bench is deep_gemm.testing.bench
    for name in deep_gemm.mega.__all__:
        assert getattr(deep_gemm, name) is getattr(deep_gemm.mega, name)


def test_old_orders_of_the_products():
    recipe = (1, 128, 128)
    case = Dense(CPU)
    deep_gemm.fp8_gemm_nt(case.a, case.b, case.d, None, recipe, "nk", True)
    case.verify()
    deep_gemm.fp8_gemm_nt(case.a, case.b, case.d, None, None, A_BLOCK, (128, 128), "", False, 2.0)
    case.data.judge(case.d, 2 * case.expected)

    case = Masked(CPU)
    deep_gemm.fp8_m_grouped_gemm_nt_masked(case.a, case.b, case.d, case.counts, 8, None, "", disable_ue8m0_cast=True)
    case.verify()
    deep_gemm.m_grouped_fp8_gemm_nt_masked(case.a, case.b, case.d, case.counts, 8, enable_overlap=False, signal=None)
    case.verify()

    case = Contiguous(CPU)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(case.a, case.b, case.d, case.layout, recipe, "nk", False)
    case.verify()
    plain = Contiguous(CPU, fp8=False)
    for last in [(40,), (None,), (False,), (True, 40)]:
        options = ("nk", False, True, *last)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(case.a, case.b, case.d, case.ends, None, None, None, *options)
        case.verify()
        deep_gemm.m_grouped_bf16_gemm_nt_contiguous(plain.a, plain.b, plain.d, plain.ends, "nk", True, *last)
        plain.verify()


def test_old_keywords_of_k_groups():
    data = ExactData(CPU)
    a, b = data.values((30, 8), BF16), data.values((30, 16), BF16)
    d = torch.ones(2, 8, 16)
    deep_gemm.k_grouped_bf16_gemm_tn_contiguous(a, b, d, ks=[30, 0], ks_tensor=int32([30, 0], CPU), c=d)
    data.judge(d, torch.stack([a.double().T @ b.double(), torch.zeros(8, 16)]) + 1)

    scales = data.quantized((5, 1024), A_BLOCK)[1]
    lengths = [384, 256]
    layout = int32(lengths, CPU)
    expected = gemmsmith.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(scales, layout, lengths, 128, 128)
    pack = deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
    assert_bitwise_equal(pack(scales, layout, lengths), expected)
    assert_bitwise_equal(pack(scales, ks_tensor=layout // 4, ks=[96, 64], gran_k=32), expected)
    assert_bitwise_equal(pack(scales, layout.cumsum(0).int(), lengths, 128, 128, True), expected)


@pytest.mark.parametrize(
    ("shape", "arguments", "keywords"),
    [
        ((2, 3), ((1, 128, 128),), {}),
        ((2, 3), ((1, 128, 128), None, False, True), {}),
        ((2, 3), ((128, 128), None, None, True), {}),
        ((2, 3), (), {"recipe_ab": (128, 128), "is_sfa": False}),
        ((GROUPS, 2, 3), ((1, 128, 128), GROUPS), {}),
        ((GROUPS, 2, 3), ((1, 128, 128), None, GROUPS), {}),
        ((GROUPS, N, 3), (None, (1, 128), GROUPS), {}),
        ((N, 3), ((1, 128, 128), None, True), {}),
        ((N, 3), ((1, 128, 128), None, None, True), {}),
    ],
)
def test_spellings_of_the_scale_transform(shape, arguments, keywords):
    scales = torch.rand(shape)
    result = deep_gemm.transform_sf_into_required_layout(scales, N, K, *arguments, **keywords)
    assert torch.equal(result, scales)
    assert result.stride(-2) == (1 if shape[-2] == N else 3)


def test_bad_spellings_are_named():
    case = Contiguous(CPU)
    with pytest.raises(TypeError, match="m_indices is an old name of grouped_layout"):
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(case.a, case.b, case.d, m_indices=case.layout, grouped_layout=None)
    with pytest.raises(TypeError, match="m_indices"):
        deep_gemm.fp8_gemm_nt(case.a, case.b, case.d, m_indices=case.layout)
    with pytest.raises(RuntimeError, match="recipe was given together with recipe_ab"):
        deep_gemm.transform_sf_into_required_layout(case.b[1], N, K, (1, 128, 128), recipe_ab=(128, 128))
    with pytest.raises(TypeError, match="transform_sf_into_required_layout: recipe was given both"):
        deep_gemm.transform_sf_into_required_layout(case.b[1], N, K, (1, 128, 128), recipe=(1, 128, 128))
    with pytest.raises(RuntimeError, match=r"^gemm_fp8_fp8_bf16_nt, .* as a, b and d.*b has shape"):
        deep_gemm.gemm_fp8_fp8_bf16_nt(case.a, case.b, case.d)
    with pytest.raises(RuntimeError, match="num_groups is 0"):
        deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout(100, 0)
    with pytest.raises(RuntimeError, match="mode is 2"):
        deep_gemm.set_compile_mode(2)
    assert deep_gemm.get_compile_mode() == 0


def test_version_1_forward_products():
    case = Dense(CPU)
    deep_gemm.gemm_fp8_fp8_bf16_nt(lhs=case.a, rhs=case.b, out=case.d)
    case.verify()
    case = Contiguous(CPU)
    deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(case.a, case.b, case.d, m_indices=case.layout)
    case.verify()
    case = Masked(CPU)
    deep_gemm.jit_kernels.m_grouped_gemm_fp8_fp8_bf16_nt_masked(case.a, case.b, case.d, case.counts, 8)
    case.verify()


def test_version_1_weight_gradient_reads_square_scales_by_block():
    data = ExactData(CPU)
    a, b = data.quantized((3, K), A_BLOCK), data.quantized((8, K), A_BLOCK)
    out = torch.ones(3, 8)
    for b_scales in (b[1], b[1].T.contiguous()):
        deep_gemm.wgrad_gemm_fp8_fp8_fp32_nt((a[0], a[1].T.contiguous()), (b[0], b_scales), out)
    data.judge(out, 1 + 2 * real_values(a, A_BLOCK) @ real_values(b, A_BLOCK).T)


def test_version_1_k_groups_eagerly_and_in_a_graph(device):
    data = ExactData(device)
    lengths = [144, 0, 48]
    a, b = ([data.quantized((rows, k), A_BLOCK) for k in lengths] for rows in (64, 128))
    lhs, rhs = (
        (torch.cat([x.view(torch.uint8).flatten() for x, _ in pairs]).view(FP8), torch.cat([s.T for _, s in pairs]))
        for pairs in (a, b)
    )
    out = torch.ones(3, 64, 128, device=device)
    deep_gemm.k_grouped_wgrad_gemm_fp8_fp8_fp32_nt(lhs, rhs, out, lengths)
    capture(device, lambda: deep_gemm.k_grouped_wgrad_gemm_fp8_fp8_fp32_nt(lhs, rhs, out, batch_sizes=lengths))()
    products = [real_values(x, A_BLOCK) @ real_values(y, A_BLOCK).T for x, y in zip(a, b, strict=True)]
    data.judge(out, 1 + 2 * torch.stack(products))


@pytest.mark.parametrize(("dtype", "pitch"), [(torch.float32, 12), (BF16, 16), (torch.float64, 10)])
def test_version_1_column_major_layout_takes_any_dtype(dtype, pitch):
    x = torch.rand(2, 9, 3).to(dtype)
    for tensor, strides in [(x, (3 * pitch, 1, pitch)), (x[0], (1, pitch))]:
        result = deep_gemm.get_col_major_tma_aligned_tensor(tensor)
        assert_bitwise_equal(result, tensor)
        assert result.stride() == strides
        assert deep_gemm.get_col_major_tma_aligned_tensor(result) is result


def test_version_1_bench_kineto_has_its_own_order(monkeypatch):
    signature = inspect.signature(gemmsmith.testing.bench_kineto)
    monkeypatch.setattr(gemmsmith.testing, "bench_kineto", lambda *arguments: signature.bind(*arguments).arguments)
    options = deep_gemm.bench_kineto(list, "gemm", 5, False, None, True, False)
    assert (options["num_tests"], options["flush_l2"], callable(options["barrier"])) == (5, False, True)
    assert deep_gemm.utils.bench_kineto(list, "gemm")["barrier"] is None
