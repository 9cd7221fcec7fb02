"""The `deep_gemm` package: its names, and what it takes beyond gemmsmith's arguments.

tests/servers runs the servers' own calls.
"""

import importlib
import inspect
import pickle
import sys
import types

import pytest
import torch

import gemmsmith
from gemmsmith.testing import assert_bitwise_equal
from support.data import A_BLOCK, BF16, FP8, ExactData, real_values
from support.dropin import deep_gemm
from support.dropin_cases import Contiguous, Dense, Einsum, Indexer, K, Masked, Prenorm, int32, run_all
from support.indexer import PagedIndexer, UnpagedIndexer
from support.processes import in_new_process
from support.streams import capture

CPU = torch.device("cpu")
OURS_ALONE = {"are_deterministic_algorithms_enabled", "dequantize", "moe", "quantize", "stats"}
OURS_ALONE |= {"__getattr__", "grouped_mm", "linear", "mlp", "quantize_with_transpose", "swiglu_quantize"}
OURS_ALONE |= {"pack_weight", "unpack_weight"}


def test_each_kind_of_call(device):
    run_all(device)


def test_every_current_function_is_there_with_its_signature():
    names = {name for name, value in vars(gemmsmith).items() if inspect.isfunction(value)} - OURS_ALONE
    assert names <= set(deep_gemm._C.__all__)
    for name in names:
        function = getattr(deep_gemm, name)
        assert function is getattr(deep_gemm._C, name)
        assert pickle.loads(pickle.dumps(function)) is function
        if "gemm" in name or "einsum" in name or "ue8m0" in name:
            assert inspect.signature(function) == inspect.signature(getattr(gemmsmith, name))


def test_modules_and_aliases():
    assert deep_gemm.__version__ == "2.8.2"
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
    for module in (deep_gemm.mega, deep_gemm.locality_domain):
        for name in module.__all__:
            assert getattr(deep_gemm, name) is getattr(module, name)


def test_probes_for_missing_features_find_nothing():
    missing = "bf16_mega_gate get_bf16_mega_gate_config mega_mhc nvfp4_mega_moe"
    assert not [name for name in missing.split() if hasattr(deep_gemm, name)]
    assert not {"x_bf16", "activation_alpha"} & set(inspect.signature(deep_gemm.fp8_fp4_mega_moe).parameters)


def test_one_locality_domain_and_a_harmless_shutdown():
    weights = torch.rand(2, 4, 8)
    assert (deep_gemm.get_num_locality_domains(), deep_gemm.is_localization_available()) == (1, False)
    assert_bitwise_equal(deep_gemm.localize(weights), weights[None])
    assert_bitwise_equal(deep_gemm.localize_rows(weights), weights)
    assert not deep_gemm.is_localized(weights)
    deep_gemm.destroy_localizer()
    deep_gemm.shutdown()
    case = Dense(CPU)
    deep_gemm.fp8_gemm_nt(case.a, case.b, case.d)
    case.verify()


def calls_with_every_argument():
    """Each name with a case, and its arguments up to `epilogue`."""
    recipes = None, None, None, "nk", False
    case = Dense(CPU)
    yield "fp8_gemm_nt", case, (case.a, case.b, case.d, None, *recipes, None)
    case = Dense(CPU, fp8=False)
    yield "bf16_gemm_nn", case, (case.a, case.b.T, case.d, None, "nk", None)
    yield "einsum", case, ("mk,nk->mn", case.a, case.b, case.d, None)
    lengths = [K], int32([K], CPU)
    arguments = case.a.T.contiguous(), case.b.T.contiguous(), case.d[None], *lengths, None, "mn", False
    yield "k_grouped_bf16_gemm_tn_contiguous", case, arguments
    case = Contiguous(CPU)
    yield "m_grouped_fp8_gemm_nt_contiguous", case, (case.a, case.b, case.d, case.ends, *recipes, True, True, 40)
    case = Masked(CPU)
    yield "m_grouped_fp8_gemm_nt_masked", case, (case.a, case.b, case.d, case.counts, 8, *recipes)
    case = Einsum(CPU)
    yield "fp8_einsum", case, ("bhr,hdr->bhd", case.a, case.b, case.d, None, (1, 128, 128))


def test_epilogue_is_the_last_argument_or_a_keyword():
    for name, case, arguments in calls_with_every_argument():
        function = getattr(deep_gemm, name)
        with pytest.raises(RuntimeError, match=f"^{name}: epilogue is of type object"):
            function(*arguments, object())
        with pytest.raises(RuntimeError, match=f"^{name}: epilogue is of type str"):
            function(*arguments, epilogue="relu")
        assert case.d.isnan().all()
        function(*arguments, None)
        case.verify()
        function(*arguments, epilogue=None)
        case.verify()
        case.d.fill_(torch.nan)
        function(*arguments, deep_gemm.epilogue.Identity())
        case.verify()


def test_einsum_takes_block_scales_under_blackwells_recipe():
    case = Einsum(CPU)
    operands = "bhr,hdr->bhd", case.a
    for scales in (case.b[1], case.b[1].repeat_interleave(128, 1)):
        deep_gemm.fp8_einsum(*operands, (case.b[0], scales), case.d, recipe=(1, 1, 128), use_128x4_sfd_layout=False)
        case.verify()
    with pytest.raises(RuntimeError, match="use_128x4_sfd_layout is True"):
        deep_gemm.fp8_einsum(*operands, case.b, case.d, use_128x4_sfd_layout=True)


def test_on_blackwell_the_transform_gives_each_row_packed_scales_that_the_gemms_take(device, monkeypatch):
    monkeypatch.setattr("deep_gemm._layouts._is_on_blackwell", lambda sf: True)
    transform = deep_gemm.transform_sf_into_required_layout
    einsum, dense = Einsum(device), Dense(device)
    groups, rows, k = einsum.b[0].shape
    scales = transform(einsum.b[1], rows, k, (1, 128, 128), groups, False)
    assert (scales.dtype, scales.shape[:2]) == (torch.int32, (groups, rows))
    deep_gemm.fp8_einsum("bhr,hdr->bhd", einsum.a, (einsum.b[0], scales), einsum.d, recipe=(1, 1, 128))
    einsum.verify()
    assert transform(einsum.b[1], rows, k, (1, 128, 128), groups, False, disable_ue8m0_cast=True) is einsum.b[1]

    b = dense.b[0], transform(dense.b[1], *dense.b[0].shape, (128, 128))
    for a_scales in (dense.a[1], transform(dense.a[1], *dense.a[0].shape, (1, 128))):
        deep_gemm.fp8_gemm_nt((dense.a[0], a_scales), b, dense.d)
        dense.verify()


def test_the_scales_of_a_shared_expert_are_expanded_on_any_device(device):
    data, scales = ExactData(device).quantized((256, 256), (128, 32))
    words = deep_gemm.transform_sf_into_required_layout(scales, mn=256, k=256, recipe=(128, 32))
    assert torch.equal(words, deep_gemm.pack_ue8m0_to_int(scales.repeat_interleave(128, 0)))
    for _, shuffled in deep_gemm.transform_weights_for_mega_moe((data, words), (data, words)):
        assert shuffled.shape == words.shape


def test_mxfp8_logits_as_vllm_asks_for_them(device):
    flat = UnpagedIndexer(device, [0, 0], [70, 9], 70, 32, mxfp8=True, max_seqlen_k=70, dtype=BF16, weights=BF16)
    pages = PagedIndexer(device, [[70], [9]], 70, 32, mxfp8=True, clean=False, dtype=BF16, weights=BF16)
    flat.logits = deep_gemm.fp8_fp4_mqa_logits(
        (flat.q, flat.q_scales), flat.kv, flat.weights, flat.starts, flat.ends, 70
    )
    keys = pages.lengths, pages.table, pages.metadata, 70, int32([0, 1], device)
    pages.logits = deep_gemm.fp8_fp4_paged_mqa_logits((pages.q, pages.q_scales), pages.cache, pages.weights, *keys)
    flat.check()
    pages.check()


def test_both_orders_of_the_unpaged_logits(device):
    case = Indexer(device)
    width = case.WIDTH
    metadata = deep_gemm.get_mqa_logits_metadata(*case.windows(), case.LENGTH, len(case.weights.T))

    def logits(*options, weights=case.weights, windows=None, **keywords):
        windows = windows or case.windows()
        return deep_gemm.fp8_fp4_mqa_logits((case.q, None), case.kv, weights, *windows, *options, **keywords)

    for options in [(width,), (width, None), (width, metadata), (width, torch.float32, metadata), (False, width)]:
        case.verify_compressed(logits(*options))
    case.verify_compressed(logits(max_seqlen_k=width, schedule_meta=metadata))
    case.verify_compressed(logits(width, BF16), BF16)
    case.verify_compressed(logits(False, width, BF16), BF16)
    case.verify_compressed(logits(width, weights=case.weights.to(BF16)), BF16)
    case.verify_compressed(logits(width, weights=case.weights.to(BF16), logits_dtype=torch.float32))
    for options in [(), (True,), (True, 0)]:
        case.verify(logits(*options, windows=(case.starts, case.ends)), is_clean=True)
    assert logits(1, windows=(case.ends - 1, case.ends)).shape == (4, 1)  # which is not True


def test_both_orders_of_the_paged_logits(device):
    case = Indexer(device)
    q, lengths, table = case.q[:, None], case.ends[:, None], case.table.repeat_interleave(2, 0)
    indices = int32([0, 0, 1, 1], device)

    def logits(*options, weights=case.weights, **keywords):
        keys = lengths, table, None, case.LENGTH
        return deep_gemm.fp8_fp4_paged_mqa_logits(q, case.cache, weights, *keys, *options, **keywords)

    for options in [(), (None,), (indices,), (torch.float32, indices), (False, None, indices)]:
        case.verify(logits(*options))
    case.verify(logits(True), is_clean=True)
    case.verify(logits(clean_logits=True), is_clean=True)
    case.verify(logits(BF16, indices=indices), dtype=BF16)
    case.verify(logits(False, logits_dtype=BF16), dtype=BF16)
    case.verify(logits(weights=case.weights.to(BF16), indices=indices), dtype=BF16)
    with pytest.raises(RuntimeError, match="indices"):
        logits(indices[:3])


def test_todays_spellings_compile_into_one_graph_for_every_width(device):
    case, dense, einsum = Indexer(device), Dense(device), Einsum(device)
    windows = case.windows()

    def calls(width):
        deep_gemm.fp8_gemm_nt(dense.a, dense.b, dense.d, epilogue=None)
        deep_gemm.fp8_einsum("bhr,hdr->bhd", einsum.a, einsum.b, einsum.d, None, (1, 1, 128), None, False)
        operands = (case.q, None), case.kv, case.weights, *windows
        paged = case.paged_q, case.cache, case.weights, case.ends.view(2, 2), case.table, None, case.LENGTH
        return (
            deep_gemm.fp8_fp4_mqa_logits(*operands, width, logits_dtype=torch.float32),
            deep_gemm.fp8_fp4_mqa_logits(*operands, False, width),
            deep_gemm.fp8_fp4_mqa_logits(*operands, max_seqlen_k=width),
            deep_gemm.fp8_fp4_paged_mqa_logits(*paged, None),
            deep_gemm.fp8_fp4_paged_mqa_logits(*paged, False, torch.float32),
        )

    compiled = torch.compile(calls, fullgraph=True, backend="aot_eager")
    for width in (case.WIDTH + 2, case.WIDTH + 1):
        compiled(width)
    with torch.compiler.set_stance("fail_on_recompile"):
        results = compiled(case.WIDTH)
    for logits in results[:3]:
        case.verify_compressed(logits)
    for logits in results[3:]:
        case.verify(logits)
    dense.verify()
    einsum.verify()


def test_bad_spellings_are_named():
    case = Indexer(CPU)
    operands = case.kv, case.weights, case.starts, case.ends
    for options, keywords, message in [
        ((0,), {}, "max_seqlen_k, the sixth argument, is 0"),
        ((1.5,), {}, "max_seqlen_k must be"),
        ((60,), {"max_seqlen_k": 60}, "max_seqlen_k was given both"),
        ((60, None, None, None), {}, "there are too many arguments"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=f"^fp8_fp4_mqa_logits: {message}"):
            deep_gemm.fp8_fp4_mqa_logits(case.q, *operands, *options, **keywords)

    case = Masked(CPU)
    with pytest.raises(RuntimeError, match="enable_overlap is True"):
        deep_gemm.fp8_m_grouped_gemm_nt_masked(case.a, case.b, case.d, case.counts, 8, enable_overlap=True, signal=None)
    with pytest.raises(RuntimeError, match=r"^gemm_fp8_fp8_bf16_nt, .* as a, b and d.*a has shape"):
        deep_gemm.gemm_fp8_fp8_bf16_nt(case.a, case.b, case.d)
    with pytest.raises(RuntimeError, match="num_groups is 0"):
        deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout(100, 0)
    with pytest.raises(RuntimeError, match="mode is 2"):
        deep_gemm.set_compile_mode(2)
    assert deep_gemm.get_compile_mode() == 0


def test_the_dual_prenorm_gemm_checks_both_before_it_writes(device):
    case = Prenorm(device)
    b2, d2 = -case.b[:8], torch.empty_like(case.d[..., :8])
    for bad_b2, bad_d2, message in [(b2.double(), d2, "b2 is torch.float64"), (b2, d2[:1], "d2 is .* make it")]:
        with pytest.raises(RuntimeError, match=f"^tf32_hc_prenorm_gemm_dual: {message}"):
            deep_gemm.tf32_hc_prenorm_gemm_dual(case.a, case.b, bad_b2, case.d, bad_d2, case.squares, 2)
    assert case.d.isnan().all()
    deep_gemm.tf32_hc_prenorm_gemm_dual(case.a, case.b, b2, case.d, d2, case.squares, num_splits=2)
    case.verify()
    assert torch.equal(d2, -case.d[..., :8])


def test_compile_mode_launches_nothing(device):
    """The CPU has nothing to compile, and computes as ever."""
    case = Dense(device)
    launches = gemmsmith.stats()["launches"]
    deep_gemm.set_compile_mode(1)
    try:
        assert deep_gemm.get_compile_mode() == 1
        deep_gemm.fp8_gemm_nt(case.a, case.b, case.d)
    finally:
        deep_gemm.set_compile_mode(0)
    assert gemmsmith.stats()["launches"] == launches
    assert case.d.isnan().all() == (device.type == "cuda")


def mode_after_the_import():
    import support.dropin  # noqa: F401

    return gemmsmith.are_deterministic_algorithms_enabled()


@pytest.mark.process
@pytest.mark.parametrize("variable", ["VLLM_BATCH_INVARIANT", "SGLANG_ENABLE_DETERMINISTIC_INFERENCE"])
def test_the_import_follows_a_servers_variable(variable):
    assert in_new_process(mode_after_the_import, environment={variable: 1})


@pytest.mark.parametrize(
    ("server", "variable", "on"),
    [("vllm", "VLLM_BATCH_INVARIANT", "1"), ("sglang", "SGLANG_ENABLE_DETERMINISTIC_INFERENCE", "True")],
)
def test_every_gemm_follows_a_variable_that_is_set_after_the_import(monkeypatch, server, variable, on):
    monkeypatch.setitem(sys.modules, server, types.ModuleType(server))
    for name, _, arguments in calls_with_every_argument():
        for value in ("0", on):
            gemmsmith.use_deterministic_algorithms(False)
            monkeypatch.setenv(variable, value)
            getattr(deep_gemm, name)(*arguments)
            assert gemmsmith.are_deterministic_algorithms_enabled() == (value == on), name


def test_version_1_forward_gemms():
    case = Dense(CPU)
    deep_gemm.gemm_fp8_fp8_bf16_nt(lhs=case.a, rhs=case.b, out=case.d)
    case.verify()
    case = Contiguous(CPU)
    deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(case.a, case.b, case.d, m_indices=case.layout)
    case.verify()
    case = Masked(CPU)
    deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_masked(case.a, case.b, case.d, case.counts, 8)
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
