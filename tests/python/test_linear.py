"""linear and grouped_mm, and their gradients, against the recipe carried out in FP64."""

import itertools

import pytest
import torch

import gemmsmith
from support.data import B_BLOCK, BF16, RandomData
from support.recipe import assert_matches, gradients_by_the_recipe, product_by_the_recipe, rounded
from support.ue8m0 import SCALE_FORMS


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, 384), BF16), ((200,), torch.float16), ((2, 67, 133), BF16), ((2, 1, 1, 2, 3, 128), torch.float32)],
    ids=str,
)
def test_linear_has_the_bits_of_its_two_steps(device, shape, dtype):
    data = RandomData(device)
    x, bias = data.values(shape, dtype), data.values((136,), dtype)
    weight = gemmsmith.quantize(data.values((136, shape[-1]), BF16), B_BLOCK)
    rows = x.reshape(-1, shape[-1])
    expected = rows.new_empty(len(rows), 136)
    gemmsmith.fp8_gemm_nt(gemmsmith.quantize(rows, aligned=True), weight, expected, bias=bias, constant_weights=True)

    for view in (x, x.movedim(-1, 0).contiguous().movedim(0, -1)):
        result = gemmsmith.linear(view, weight, bias)
        assert (result.shape, result.dtype) == ((*shape[:-1], 136), dtype)
        assert torch.equal(result.view_as(expected), expected)


@pytest.mark.parametrize(("shape", "n"), [((0, 128), 8), ((2, 0, 128), 8), ((3, 0), 8), ((3, 128), 0)], ids=str)
def test_empty_linear(device, shape, n):
    bias = torch.arange(float(n), device=device)
    weight = gemmsmith.quantize(torch.ones(n, shape[-1], device=device), B_BLOCK)
    assert torch.equal(gemmsmith.linear(torch.ones(shape, device=device), weight, bias), bias.expand(*shape[:-1], n))


def test_linear_passes_gradients_to_its_input_and_bias(device):
    data = RandomData(device)
    x, bias = data.values((2, 9, 200), BF16).requires_grad_(), data.values((136,), BF16).requires_grad_()
    weight, gradient = data.values((136, 200), BF16), data.values((2, 9, 136), BF16)
    gemmsmith.linear(x, gemmsmith.quantize(weight, B_BLOCK), bias).backward(gradient)
    assert_matches(x.grad, product_by_the_recipe(gradient, weight.T))
    assert_matches(bias.grad, gradient.double().sum((0, 1)))


@pytest.mark.parametrize("form", SCALE_FORMS)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float4_e2m1fn_x2], ids=str)
def test_linear_and_dequantize_take_every_form_of_mxfp4(device, dtype, form):
    data = RandomData(device)
    x, gradient = data.values((5, 352), BF16).requires_grad_(), data.values((5, 136), BF16)
    codes, scales = gemmsmith.quantize(data.values((136, 352), BF16), (1, 32), ue8m0=True, fp4=True)
    values = gemmsmith.dequantize((codes, scales), (1, 32))
    weight = codes.view(dtype), SCALE_FORMS[form](scales)
    assert torch.equal(gemmsmith.dequantize(weight, (1, 32)), values)

    result = gemmsmith.linear(x, weight)
    result.backward(gradient)
    assert_matches(result, gemmsmith.dequantize(gemmsmith.quantize(x)).double().cpu() @ values.double().cpu().T)
    assert_matches(x.grad, gradient.double().cpu() @ values.double().cpu())


@pytest.mark.gpu
@pytest.mark.parametrize("constant_weights", [False, True])
def test_a_chain_of_layers_in_a_graph_sees_what_each_kernel_wrote(constant_weights):
    data = RandomData("cuda")
    x, sources = data.values((3, 2048), BF16), data.values((6, 2048, 2048), BF16) / 45
    constants = [gemmsmith.quantize(source, B_BLOCK) for source in sources]

    def chain(after_each=lambda: None):
        y = x
        for source, constant in zip(sources, constants, strict=True):
            weight = constant if constant_weights else gemmsmith.quantize(source, B_BLOCK)
            after_each()
            y = gemmsmith.linear(y, weight, constant_weights=constant_weights)
            after_each()
        return y

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain()
    for _ in range(20):
        x.copy_(x.roll(1))
        sources.copy_(sources.roll(1, 0))
        graph.replay()
        assert torch.equal(result, chain(torch.cuda.synchronize))


X = torch.ones(4, 384, dtype=BF16)
DATA, SCALES = gemmsmith.quantize(torch.ones(200, 384), B_BLOCK)


@pytest.mark.parametrize(
    ("arguments", "error", "pattern"),
    [
        (([1.0], (DATA, SCALES)), TypeError, "x must be a PyTorch tensor"),
        ((X.float().numpy(), (DATA, SCALES)), TypeError, "x must be a PyTorch tensor, not a numpy ndarray"),
        ((X.int(), (DATA, SCALES)), RuntimeError, "x has dtype int32"),
        ((X[0, 0], (DATA, SCALES)), RuntimeError, r"x has shape \[\], but must be \[\.\.\., features\]"),
        ((X.to("meta"), (DATA, SCALES)), RuntimeError, "device of x is meta"),
        ((X[:, :128], (DATA, SCALES)), RuntimeError, r"x is \[4, 128\] and weight is \[200, 384\]"),
        ((X, DATA), TypeError, r"weight must be a \(data, scales\) pair"),
        ((X, (DATA, None)), TypeError, "weight's scales must be a tensor, not None"),
        ((X, (None, SCALES)), TypeError, "weight must be a tensor, not None"),
        ((X, (DATA.float(), SCALES)), RuntimeError, "weight has dtype float32.*quantize"),
        ((X, (DATA.T, SCALES.T)), RuntimeError, "weight looks transposed"),
        ((X, (DATA, SCALES.T)), RuntimeError, r"scales have shape \[3, 2\].*\[2, 3\].*transposed"),
        ((X, (DATA, SCALES.bfloat16())), RuntimeError, "scale tensor has dtype bfloat16"),
        ((X, (DATA, SCALES), X[0]), RuntimeError, r"bias has shape \[384\].*\[200\]"),
        ((X, (DATA, SCALES), 1.0), TypeError, "bias must be a PyTorch tensor"),
    ],
)
def test_bad_linear(arguments, error, pattern):
    with pytest.raises(error, match=f"^linear: .*{pattern}"):
        gemmsmith.linear(*arguments)


def check_groups(a, b_t, offs, gradient, result):
    ends = offs.tolist()
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        rows, weight = slice(start, end), b_t[group].T
        assert_matches(result[rows], product_by_the_recipe(a[rows], weight))
        a_gradient, weight_gradient = gradients_by_the_recipe(a[rows], weight, gradient[rows])
        if a.requires_grad:
            assert_matches(a.grad[rows], a_gradient)
        if b_t.requires_grad:
            assert_matches(b_t.grad[group].T, weight_gradient)
    assert not result[ends[-1] :].any()
    assert not a.requires_grad or not a.grad[ends[-1] :].any()


@pytest.mark.parametrize(
    ("rows", "ends", "k", "n", "by_columns"),
    [
        (300, [1, 1, 130, 300], 256, 136, True),
        (290, [0, 257, 260, 260], 133, 70, False),
        (70, list(range(2, 72, 2)), 16, 16, True),
        (5, [0, 0], 128, 8, True),
        (0, [0, 0], 128, 8, True),
    ],
)
def test_grouped_mm_and_its_gradients(device, rows, ends, k, n, by_columns):
    data = RandomData(device)
    a, gradient = data.values((rows, k), BF16), data.values((rows, n), BF16)
    a[ends[-1] :], gradient[ends[-1] :] = torch.nan, torch.nan
    b_t = data.values((len(ends), n, k), BF16).mT if by_columns else data.values((len(ends), k, n), torch.float32)
    offs = torch.tensor(ends, dtype=torch.int32, device=device)
    gemmsmith.set_mk_alignment_for_contiguous_layout(48)  # which it must neither follow nor change
    inferred = gemmsmith.grouped_mm(a, b_t, offs)
    result = gemmsmith.grouped_mm(a.requires_grad_(), b_t.requires_grad_(), offs)
    result.backward(gradient)

    assert gemmsmith.get_mk_alignment_for_contiguous_layout() == 48
    assert torch.equal(inferred, result)
    check_groups(a, b_t, offs, gradient, result)


@pytest.mark.parametrize("trained", [0, 1])
def test_grouped_mm_with_one_gradient(device, trained):
    data = RandomData(device)
    operands = [data.values((40, 128), BF16), data.values((2, 128, 32), BF16)]
    operands[trained].requires_grad_()
    offs = torch.tensor([9, -1, 40], dtype=torch.int32, device=device)[::2]
    result = gemmsmith.grouped_mm(*operands, offs)
    result.sum().backward()
    check_groups(*operands, offs, torch.ones_like(result), result)


def test_grouped_mm_survives_any_offsets(device):
    data = RandomData(device)
    a, b_t = data.values((300, 128), BF16).requires_grad_(), data.values((5, 128, 32), BF16).requires_grad_()
    offs = torch.tensor([7, 2**31 - 1, -5, 300, -(2**31)], dtype=torch.int32, device=device)
    gemmsmith.grouped_mm(a, b_t, offs).sum().backward()
    assert_matches(b_t.grad[0], rounded(a[:7], (128, 1)).sum(0)[:, None].expand(-1, 32))


@pytest.mark.gpu
def test_a_captured_grouped_step_follows_new_offsets():
    data = RandomData("cuda")
    a, gradient = data.values((1500, 512), BF16).requires_grad_(), data.values((1500, 384), BF16)
    b_t = data.values((4, 384, 512), BF16).mT.requires_grad_()
    offs = torch.zeros(4, dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = gemmsmith.grouped_mm(a, b_t, offs)
        result.backward(gradient)
    for ends in ([375, 750, 1125, 1500], [0, 0, 1499, 1499], [3, 700, 701, 900]):
        offs.copy_(torch.tensor(ends))
        graph.replay()
        check_groups(a, b_t, offs, gradient, result)


B_T = torch.ones(2, 384, 8, dtype=BF16)
OFFS = torch.tensor([1, 4], dtype=torch.int32)


@pytest.mark.parametrize(
    ("arguments", "error", "pattern"),
    [
        ((X, B_T, [1, 4]), TypeError, "offs must be a PyTorch tensor"),
        ((X, B_T, OFFS.long()), RuntimeError, "offs has dtype torch.int64.*torch.int32"),
        ((X, B_T, OFFS[:1]), RuntimeError, r"offs has shape \[1\] and b_t is \[2, 384, 8\]"),
        ((X, B_T[0], OFFS), RuntimeError, r"b_t has shape \[384, 8\].*\[G, K, N\]"),
        ((X, B_T.mT, OFFS), RuntimeError, "b_t looks transposed"),
        ((X.double(), B_T, OFFS), RuntimeError, "a has dtype torch.float64"),
        ((X, B_T.to("meta"), OFFS), RuntimeError, "b_t is on meta, but a is on cpu"),
    ],
)
def test_bad_grouped_mm(arguments, error, pattern):
    with pytest.raises(error, match=f"^grouped_mm: .*{pattern}"):
        gemmsmith.grouped_mm(*arguments)
