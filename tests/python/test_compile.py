"""Every tensor function under torch.compile, and the operators that stand for them there."""

import inspect

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves

import gemmsmith
import gemmsmith.operators
from support.dropin import deep_gemm
from support.opcheck import check_operators_of
from support.samples import K, M, N, Samples


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def backend_for(device):
    """Inductor needs seconds of a C++ compiler for the CPU."""
    return CompileCounterWithBackend("inductor" if device.type == "cuda" else "aot_eager")


def operators_in(backend):
    targets = [node.target for graph in backend.graphs for node in graph.graph.nodes]
    return [target.name().partition("::")[2] for target in targets if getattr(target, "namespace", "") == "gemmsmith"]


def assert_same(got, want, name):
    for got_leaf, want_leaf in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if isinstance(want_leaf, torch.Tensor):
            assert (got_leaf.dtype, got_leaf.shape) == (want_leaf.dtype, want_leaf.shape), name
            assert torch.equal(got_leaf.double(), want_leaf.double()), name


def make_calls(module, calls):
    return [getattr(module, name)(*arguments, **keywords) for name, arguments, keywords in calls]


def check_against_eager(module, samples, device):
    """Compiles all the calls into one graph, compares results and written arguments, and gives the operators used."""
    backend = backend_for(device)
    eager_calls, compiled_calls = list(samples()), list(samples())
    wanted = make_calls(module, eager_calls)
    results = torch.compile(make_calls, backend=backend, fullgraph=True)(module, compiled_calls)
    for got, want, got_call, want_call in zip(results, wanted, compiled_calls, eager_calls, strict=True):
        assert type(got) is type(want), want_call[0]
        assert_same((got, got_call), (want, want_call), want_call[0])
    return operators_in(backend)


def test_every_public_tensor_function_has_an_operator_and_a_sample():
    functions = [member for name in gemmsmith.__all__ if inspect.isfunction(member := getattr(gemmsmith, name))]
    takes_tensors = {
        f.__name__ for f in functions if "Tensor" in str(f.__annotations__) or "Pair" in str(f.__annotations__)
    }
    assert takes_tensors == {name for name, _, _ in Samples("cpu")}
    assert not [name for name in takes_tensors if not hasattr(torch.ops.gemmsmith, name)]


def test_every_function_compiles_into_its_operator(device):
    used = check_against_eager(gemmsmith, lambda: Samples(device), device)
    assert used == [name for name, _, _ in Samples(device)]


def test_operators_pass_opcheck(device):
    samples = list(Samples(device))
    assert check_operators_of(lambda: make_calls(gemmsmith, samples), device) == [name for name, _, _ in samples]


def test_the_operators_inside_other_functions_pass_opcheck(device):
    make = Samples(device)
    a, b_t = make.plain(M, K).requires_grad_(), make.plain(2, K, N).requires_grad_()

    def calls():
        gemmsmith.grouped_mm(a, b_t, make.integers(2, 5)).backward(make.plain(M, N))
        gemmsmith._ops.linear.trainable_linear(a, b_t[0].T)
        gemmsmith._ops.linear.trainable_linear(a.detach(), b_t[0].T.detach())
        gemmsmith.utils.per_block_cast_to_fp8(make.plain(M, K), False)

    inner = {"quantize_groups", "multiply_row_groups", "multiply_padded_groups", "quantize_in_pytorch"}
    inner |= {"linear_keeping_input", "grouped_mm_keeping_input", "trainable_linear"}
    assert inner <= set(check_operators_of(calls, device))


def test_the_drop_in_compiles(device):
    def samples():
        make = Samples(device)
        layout = make.integers(0, 0, -1, 1, 1, 1)
        a, b, scales = make.rows(M, K), make.blocks(2, N, K), make.rows(M, 640)[1]
        yield "fp8_gemm_nt", (a, make.blocks(N, K), make.plain(M, N)), {"epilogue": None}
        yield "m_grouped_fp8_gemm_nt_contiguous", (a, b, make.plain(M, N), layout), {}
        yield "m_grouped_gemm_fp8_fp8_bf16_nt_contiguous", (a, b, make.plain(M, N), layout), {}
        yield "wgrad_gemm_fp8_fp8_fp32_nt", (a, make.rows(N, K), make.plain(M, N, dtype=torch.float32)), {}
        flat = [(data.flatten(), rows.T) for data, rows in (make.rows(N, K), make.rows(N, K))]
        yield "k_grouped_wgrad_gemm_fp8_fp8_fp32_nt", (*flat, make.plain(2, N, N, dtype=torch.float32), [128, 128]), {}
        yield "transform_sf_into_required_layout", (scales, M, 640), {"recipe": (1, 128)}
        yield "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor", (scales, make.integers(768), [768], 128), {}
        yield "get_col_major_tma_aligned_tensor", (make.plain(M, 3),), {}
        yield "per_token_cast_to_fp8", (make.plain(M, 512), True, 128, True), {}
        yield "per_block_cast_to_fp8", (make.plain(M, K), False), {}
        yield "per_channel_cast_to_fp8", (make.plain(128, 8), False), {}
        yield "per_custom_dims_cast_to_fp8", (make.plain(M, 8), (0,), True), {}
        yield "per_token_cast_to_fp4", (make.plain(M, 64), True, 32), {}
        yield "cast_back_from_fp4", (make.plain(M, 320, dtype=torch.int8), scales), {}
        yield "transpose_packed_fp4", (make.plain(M, 4, dtype=torch.int8),), {}
        yield "ceil_to_ue8m0", (make.plain(M),), {}
        yield "pack_ue8m0_to_int", (make.rows(M, 512)[1],), {}
        yield "unpack_ue8m0_from_int", (make.integers(0x7F807E7D),), {}

    assert "fp8_gemm_nt" in check_against_eager(deep_gemm, samples, device)


def test_the_legacy_functions_of_the_drop_in_have_operators(device):
    def samples():
        make = Samples(device)
        mappings = (make.integers(0, 0, -1, 1, 1, 1), make.integers(5, 4, 3, -1, 1, 0))
        operands = (make.plain(M, K), make.plain(2, N, K), make.plain(M, N))
        yield "a_fused_m_grouped_bf16_gemm_nt_contiguous_tl", (*operands, mappings), {}

    assert len(check_against_eager(deep_gemm.legacy, samples, device)) == 1
    assert check_operators_of(lambda: make_calls(deep_gemm.legacy, samples()), device)
    assert all(hasattr(torch.ops.gemmsmith, name) for name in deep_gemm.legacy.__all__)


def test_one_graph_serves_every_size_and_accumulates_into_a_view(device):
    def layer(x, weight, total):
        a = gemmsmith.quantize(x)
        scales = gemmsmith.get_mn_major_tma_aligned_tensor(a[1])
        view = total[:, 8 : 8 + N]
        gemmsmith.fp8_gemm_nt((a[0], scales), weight, view, view)
        return total + 1

    make = Samples(device)
    backend = backend_for(device)
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    weight = make.blocks(N, K)
    for rows in (5, 8, 131):
        x, total = make.plain(rows, K).requires_grad_(), make.plain(rows, N + 16)
        expected = total.clone()
        torch._dynamo.mark_dynamic(x, 0)
        torch._dynamo.mark_dynamic(total, 0)
        assert_same((compiled(x, weight, total), total), (layer(x, weight, expected), expected), rows)
    assert backend.frame_count == 1


@pytest.mark.parametrize("kind", [np.float32, np.float64, float])
def test_a_compiled_call_follows_a_changed_alpha(device, kind):
    def product(a, b, alpha):
        d = a.new_empty(M, N, dtype=torch.float32)
        gemmsmith.bf16_gemm_nt(a, b, d, alpha=alpha)
        return d

    make = Samples(device)
    a, b = make.plain(M, K), make.plain(N, K)
    compiled = torch.compile(product, backend=backend_for(device), fullgraph=True)
    for alpha in (0.5, -2.0):
        assert torch.equal(compiled(a, b, kind(alpha)), alpha * (a.float() @ b.float().T))


def test_compiled_code_follows_a_changed_setting():
    @torch.compile(backend="eager", fullgraph=True)
    def padded(x):
        return x + gemmsmith.get_mk_alignment_for_contiguous_layout()

    assert padded(torch.zeros(())) == 128
    gemmsmith.set_mk_alignment_for_contiguous_layout(64)
    assert padded(torch.zeros(())) == 64


def test_a_compiled_call_refuses_what_an_eager_one_does():
    make = Samples("cpu")
    compiled = torch.compile(gemmsmith.bf16_gemm_nt, backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match=r"bf16_gemm_nt: .*\[32, 128\]"):
        compiled(make.plain(M, K), make.plain(N, 128), make.plain(M, N))
    compiled = torch.compile(gemmsmith.fp8_gemm_nt, backend="eager", fullgraph=True)
    with pytest.raises(TypeError, match=r"a must be a \(data, scales\) pair"):
        compiled(make.plain(2, M, K), make.blocks(N, K), make.plain(M, N))


def test_export_keeps_the_operator():
    class Quantizer(torch.nn.Module):
        def forward(self, x):
            return gemmsmith.quantize(x)

    x = Samples("cpu").plain(M, K)
    program = torch.export.export(Quantizer(), (x,))
    assert "gemmsmith.quantize" in str(program.graph)
    assert_same(program.module()(x), gemmsmith.quantize(x), "quantize")
