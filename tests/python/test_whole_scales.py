"""Scales that span a whole row, column or tensor."""

from functools import partial

import pytest
import torch

import gemmsmith
from support.moe import Layer
from support.whole_scales import (
    assert_near,
    check_every_plan,
    linear_in_fp64,
    make_exact_operand,
    make_floats,
    make_operand,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# The blocks of a and of b. A letter stands for the call's size.
BLOCKS = {
    "rows": ((1, "k"), (1, "k")),
    "tensors": (("m", "k"), ("n", "k")),
    "rows by tensor": ((1, "k"), ("n", "k")),
    "tensor by rows": (("m", "k"), (1, "k")),
    "blocks by rows": ((1, 128), (1, "k")),
    "rows by blocks": ((1, "k"), (128, 128)),
    "rows by row blocks": ((1, "k"), (1, 128)),
    "mx by rows": ((1, 32), (1, "k")),
    "rows by bands": ((1, "k"), (128, "k")),
    "columns": (("m", 128), ("n", 128)),
}
each_recipe = pytest.mark.parametrize("kind", BLOCKS)


def operands(device, kind, a_shape, b_shape, make=make_operand):
    sizes = {"m": a_shape[-2], "n": b_shape[-2], "k": a_shape[-1]}
    a_block, b_block = (tuple(sizes.get(size, size) for size in block) for block in BLOCKS[kind])
    a, a_values = make(device, a_shape, a_block)
    b, b_values = make(device, b_shape, b_block, seed=1)
    if a_block[1] == b_block[1]:
        return a, b, a_values, b_values, {"recipe": (a_block[0], *b_block)}
    return a, b, a_values, b_values, {"recipe_a": a_block, "recipe_b": b_block}


def into_new(function, like, device, dtype, *inputs, after=(), **options):
    """A call of `function` that returns its output, which starts as NaN."""

    def run():
        d = torch.full(like.shape, torch.nan, dtype=dtype, device=device)
        function(*inputs, d, *after, **options)
        return d

    return run


def dense(device, kind, m, n, k, dtype=BF16):
    a, b, a_values, b_values, recipe = operands(device, kind, (m, k), (n, k))
    bias = make_floats(device, n)
    expected = 0.5 * a_values @ b_values.T + bias.cpu().double()
    return into_new(gemmsmith.fp8_gemm_nt, expected, device, dtype, a, b, alpha=0.5, bias=bias, **recipe), expected


def contiguous(device, kind, n=200, k=400):
    a, b, a_values, b_values, recipe = operands(device, kind, (512, k), (3, n, k))
    groups = torch.tensor([0] * 200 + [-1] * 56 + [1] * 9 + [-1] * 119 + [2] * 128, dtype=torch.int32)
    expected = sum((groups == group)[:, None] * (a_values @ b_values[group].T) for group in range(3))
    function = gemmsmith.m_grouped_fp8_gemm_nt_contiguous
    return into_new(function, expected, device, BF16, a, b, after=[groups.to(device)], **recipe), expected


def masked(device, kind, n=200, k=400):
    a, b, a_values, b_values, recipe = operands(device, kind, (3, 70, k), (3, n, k))
    counts = torch.tensor([70, 0, 5], dtype=torch.int32)
    written = torch.arange(70) < counts[:, None]
    expected = a_values @ b_values.mT
    function = gemmsmith.m_grouped_fp8_gemm_nt_masked
    run = into_new(function, expected, device, BF16, a, b, after=[counts.to(device), 25], **recipe)
    return lambda: run().cpu()[written], expected[written]


@each_recipe
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [(1, 200, 1040, BF16), (7, 33, 77, FP16), (128, 128, 128, FP32), (140, 328, 300, FP32), (2100, 72, 144, BF16)],
)
def test_dense(device, kind, m, n, k, dtype):
    run, expected = dense(device, kind, m, n, k, dtype)
    assert_near(run(), expected)


@each_recipe
@pytest.mark.parametrize("make", [contiguous, masked])
def test_grouped(device, kind, make):
    run, expected = make(device, kind)
    assert_near(run(), expected)


@pytest.mark.parametrize("kind", ["rows", "tensors"])
def test_transposed_and_accumulated(device, kind):
    a, b, a_values, b_values, recipe = operands(device, kind, (48, 272), (80, 272), make_exact_operand)
    d = make_floats(device, 48, 80, dtype=FP32).round()
    expected = d.cpu().double() + a_values @ b_values.T
    gemmsmith.fp8_gemm_tn(*(tuple(part.T.contiguous() for part in pair) for pair in (a, b)), d, d, **recipe)
    assert torch.equal(d.cpu().double(), expected)


def test_rows_by_fp4_weights(device):
    a, a_values = make_operand(device, (9, 416), (1, 416))
    b = gemmsmith.quantize(make_floats(device, 72, 416), (1, 32), ue8m0=True, fp4=True)
    d = torch.empty(9, 72, dtype=FP32, device=device)
    gemmsmith.fp8_gemm_nt(a, b, d, recipe_a=(1, 416), recipe_b=(1, 32))
    assert_near(d, a_values @ gemmsmith.dequantize(b, (1, 32)).cpu().double().T)


@pytest.mark.parametrize(("kind", "output"), [("rows", "hbd"), ("rows", "hdb"), ("rows by tensor", "hbd")])
def test_einsum(device, kind, output):
    a, b, a_values, b_values, recipe = operands(device, kind, (3, 24, 272), (3, 136, 272))
    expr = f"hbr,hdr->{output}"
    expected = torch.einsum(expr, a_values, b_values)
    assert_near(into_new(gemmsmith.fp8_einsum, expected, device, BF16, expr, a, b, **recipe)(), expected)


@pytest.mark.parametrize("kind", ["rows", "tensors"])
def test_skipping_head_mid(device, kind):
    a, b, a_values, b_values, recipe = operands(device, kind, (70, 272), (384, 272))
    d = torch.zeros(70, 3, 192, dtype=BF16, device=device)
    gemmsmith.fp8_gemm_nt_skip_head_mid(a, b, d.flatten(1), (64, 64, 64), **recipe)
    assert_near(torch.cat((d[..., :64], d[..., 128:]), -1).flatten(1), a_values @ b_values.T)
    assert not d[..., 64:128].any()


def test_no_rows(device):
    a, b, *_ = operands(device, "tensors", (1, 300), (8, 300))
    gemmsmith.fp8_gemm_nt((a[0][:0], a[1]), b, torch.empty(0, 8, device=device), recipe=(0, 8, 300))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["rows", "tensors"])
@pytest.mark.parametrize(
    "make",
    [
        partial(dense, m=1, n=200, k=1040),
        partial(dense, m=140, n=328, k=1168),
        partial(dense, m=140, n=328, k=1168, dtype=FP32),
        partial(dense, m=1100, n=7432, k=400),
        partial(dense, m=300, n=201, k=144),
        partial(contiguous, n=4488),
        partial(masked, n=1608),
    ],
    ids=["one row", "split", "into fp32", "persistent", "unaligned", "contiguous", "masked"],
)
def test_every_plan(kind, make):
    run, expected = make(torch.device("cuda"), kind)
    check_every_plan(run, partial(assert_near, expected=expected))


@pytest.mark.parametrize(
    ("change", "options", "pattern"),
    [
        (None, {}, r"\[5, 1\].*pass recipe=\(1, 1, 300\)"),
        (None, {"recipe": (1, 1, 384)}, r"recipe is \(1, 1, 384\).*\(5, 40, 300\)"),
        (None, {"recipe": (1, 40, 300)}, r"b's scales have shape \[40, 1\].*needs \[1, 1\]"),
        (torch.Tensor.int, {"recipe": (1, 1, 300)}, "int32 scales.*need FP8 with float32 scales"),
        (torch.Tensor.bfloat16, {"recipe": (1, 1, 300)}, "scale tensor has dtype bfloat16"),
    ],
)
def test_bad_gemm(device, change, options, pattern):
    a, b, *_ = operands(device, "rows", (5, 300), (40, 300))
    d = torch.ones(5, 40, device=device)
    with pytest.raises(RuntimeError, match=f"^fp8_gemm_nt: .*{pattern}"):
        gemmsmith.fp8_gemm_nt(a, (b[0], change(b[1])) if change else b, d, **options)
    assert (d == 1).all()


def test_groups_along_k_take_no_whole_scales():
    a, b = (tuple(part.T for part in pair) for pair in operands("cpu", "rows", (8, 256), (8, 256))[:2])
    lengths = torch.tensor([256], dtype=torch.int32)
    with pytest.raises(RuntimeError, match=r"recipe is \(1, 1, 256\)"):
        gemmsmith.k_grouped_fp8_gemm_tn_contiguous(a, b, torch.empty(1, 8, 8), [256], lengths, recipe=(1, 1, 256))


def make_weight(device, n, k, scale_shape):
    """`scale_shape` has None for N."""
    (data, scales), values = make_operand(device, (n, k), (1 if None in scale_shape else n, k))
    return (data, scales.reshape([size or n for size in scale_shape])), values


each_scale_shape = pytest.mark.parametrize("scale_shape", [(None, 1), (None,), (1, 1), (1,), ()], ids=str)


@each_scale_shape
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"), [(1, 200, 1040, BF16), (5, 1, 300, FP32), (77, 72, 96, FP16), (2100, 136, 272, BF16)]
)
def test_linear(device, scale_shape, m, n, k, dtype):
    (data, scales), values = make_weight(device, n, k, scale_shape)
    x, bias = make_floats(device, m, k, dtype=dtype), make_floats(device, n, seed=3)
    result = gemmsmith.linear(x, (data, scales), bias)
    assert_near(result, linear_in_fp64(x, values, bias))
    for narrow in (BF16, FP16):
        assert torch.equal(gemmsmith.linear(x, (data, scales.to(narrow)), bias, constant_weights=True), result)


@each_scale_shape
@pytest.mark.parametrize("scale_dtype", [FP32, BF16])
@pytest.mark.parametrize(("n", "k"), [(200, 300), (128, 128)])
def test_linear_gradient(device, scale_shape, scale_dtype, n, k):
    (data, scales), values = make_weight(device, n, k, scale_shape)
    x, gradient = make_floats(device, 2, 9, k).requires_grad_(), make_floats(device, 2, 9, n, seed=3)
    gemmsmith.linear(x, (data, scales.to(scale_dtype))).backward(gradient)
    expected = gradient.cpu().double() @ values
    assert (x.grad.cpu() - expected).norm() < 0.04 * expected.norm()  # rounding the gradient to E4M3 costs 2.7%


@pytest.mark.parametrize("shape", [(3,), (1, 200), (200, 2), (200, 1, 1)])
def test_bad_linear(shape):
    (data, _), _ = make_weight("cpu", 200, 300, ())
    with pytest.raises(RuntimeError, match=rf"^linear: weight's scale.* shape \[{shape[0]}"):
        gemmsmith.linear(make_floats("cpu", 4, 300), (data, torch.ones(shape)))


@pytest.mark.parametrize("form", ["[E, N, 1]", "[E, N]", "[E, 1, 1]", "[E]", "[E, 2]"])
@pytest.mark.parametrize(("tokens", "hidden", "intermediate"), [(1, 256, 128), (9, 608, 200), (300, 384, 256)])
def test_moe(device, form, tokens, hidden, intermediate):
    """The reference has the same scales, repeated for each block of 1 x 128. It needs an exact first GEMM."""
    layer = Layer.make(device, "fp8 rows", tokens, hidden=hidden, intermediate=intermediate)
    whole, blocks = {}, {}
    for name, n, k in [("w_gate_up", 2 * intermediate, hidden), ("w_down", hidden, intermediate)]:
        rows = 1 if "N" in form else n // 2 if (form, name) == ("[E, 2]", "w_gate_up") else n
        (data, scales), _ = make_exact_operand(device, (4, n, k), (rows, k))
        scales = scales / 4
        blocks[name] = data, scales.repeat_interleave(rows, 1).repeat(1, 1, -(-k // 128))
        whole[name] = data, scales if form.endswith("1]") else scales.squeeze((1, 2))
    result = layer.run(**whole)
    layer.but(**blocks).check(result)
    assert torch.equal(layer.run(**{name: (pair[0], pair[1].bfloat16()) for name, pair in whole.items()}), result)


@pytest.mark.parametrize("shape", [(3,), (4, 3), (4, 2), (4, 256, 2), ()])
def test_bad_moe(shape):
    layer = Layer.make(torch.device("cpu"), hidden=256)
    with pytest.raises(RuntimeError, match=r"^moe: w_down's scale"):
        layer.run(w_down=(layer.w_down[0], torch.ones(shape)))


@pytest.mark.parametrize(
    ("change", "experts", "pattern"),
    [
        (torch.Tensor.clone, 3, r"'s scales have shape \[3, 2\].*\[4, 256\] per channel, \[4\] per expert"),
        (torch.Tensor.flatten, 4, " has shape .* must be 3-D"),
        (lambda data: data.view(torch.int8)[..., :128], 4, r"'s scale tensor has shape \[4, 2\]"),
    ],
)
def test_bad_scales_of_gate_and_up(change, experts, pattern):
    layer = Layer.make(torch.device("cpu"), hidden=256)
    with pytest.raises(RuntimeError, match=f"^moe: w_gate_up{pattern}"):
        layer.run(w_gate_up=(change(layer.w_gate_up[0]), torch.ones(experts, 2)))


def test_fused_weight_with_a_scale_for_each_part():
    (data, _), _ = make_weight("cpu", 200, 300, ())
    with pytest.raises(RuntimeError, match=r"shape \[3\].*\[200\] per channel, \[\] per tensor.*repeat those"):
        gemmsmith.linear(make_floats("cpu", 4, 300), (data, torch.ones(3)))


@pytest.mark.parametrize(
    ("scales", "pattern"),
    [
        (torch.ones(40, 2), r"s have shape \[40, 2\].* in 1xK blocks"),
        (torch.ones(40, 1).int(), " tensor has dtype int32"),
    ],
)
def test_bad_einsum(scales, pattern):
    """The output makes the operands change places, which no message may show."""
    a, b, *_, recipe = operands("cpu", "rows", (5, 300), (40, 300))
    with pytest.raises(RuntimeError, match=f"^fp8_einsum: b's scale{pattern}"):
        gemmsmith.fp8_einsum("mk,nk->nm", a, (b[0], scales), torch.empty(40, 5), **recipe)


def test_strided_and_expanded_scales(device):
    (data, scales), _ = make_weight(device, 200, 300, (None, 1))
    x = make_floats(device, 4, 300)
    for view in (scales.repeat(1, 3)[:, 1], scales.repeat(1, 3)[:, 1:2], scales[0].expand(200)):
        assert torch.equal(gemmsmith.linear(x, (data, view)), gemmsmith.linear(x, (data, view.contiguous())))
