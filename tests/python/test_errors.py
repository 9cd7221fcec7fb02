"""Bad input is refused by name, nothing is written, and the next call works."""

import gc
import weakref

import numpy as np
import pytest
import torch

import gemmsmith
from support.data import FP8
from support.dense import DenseGemm
from support.foreign import on_device
from support.refusals import assert_refused

M, N, K = 6, 264, 512


def huge(g, m, n, k):
    """Tensors of any size, in a few bytes."""
    return {
        "a": (g.a[0][:1, :1].expand(m, k), g.a[1]),
        "b": (g.b[0][:1, :1].expand(n, k), g.b[1]),
        "d": g.d[:1, :1].expand(m, n),
    }


def inside_d(g, like):
    return g.d.view(-1).view(like.dtype)[: like.numel()].view(like.shape)


# For each: the arguments to replace, and what the message must say.
BAD_VALUES = {
    "a of three dimensions": (lambda g: {"a": (g.a[0][None], g.a[1])}, ["a", "[1, 6, 512]"]),
    "d of one dimension": (lambda g: {"d": g.d.view(-1)}, ["d", "[1584]"]),
    "d of five dimensions": (lambda g: {"d": g.d[None, None, None]}, ["d", "5"]),
    "unequal k": (lambda g: {"a": (g.a[0][:, :500], g.a[1])}, ["[6, 500]", "[264, 512]"]),
    "transposed b": (lambda g: {"b": (g.b[0].t(), g.b[1].t())}, ["[512, 264]", "b.t()"]),
    "short d": (lambda g: {"d": g.d[:5]}, ["d", "[5, 264]", "[6, 264]"]),
    "too few scales": (lambda g: {"a": (g.a[0], g.a[1][:, :3])}, ["a's scales", "[6, 3]", "[6, 4]"]),
    "transposed scales": (lambda g: {"b": (g.b[0], g.b[1].t())}, ["b's scales", "[4, 3]", "[3, 4]", "scales.t()"]),
    "broadcast c": (lambda g: {"c": g.d.new_zeros(1, N)}, ["c", "[1, 264]", "[6, 264]"]),
    "bias for rows": (lambda g: {"bias": g.d.new_zeros(M)}, ["bias", "[6]", "[264]"]),
    "bfloat16 a": (lambda g: {"a": (g.a[0].bfloat16(), g.a[1])}, ["a", "bfloat16", "float8_e4m3fn"]),
    "uint8 b": (lambda g: {"b": (g.b[0].view(torch.uint8), g.b[1])}, ["b", "FP4", "same K"]),
    "another float8": (lambda g: {"b": (g.b[0].view(torch.float8_e4m3fnuz), g.b[1])}, ["b", "float8_e4m3fnuz"]),
    "float16 scales": (lambda g: {"a": (g.a[0], g.a[1].half())}, ["a's", "float16", "float32"]),
    "float64 scales": (lambda g: {"b": (g.b[0], g.b[1].double())}, ["b's", "float64", "float32"]),
    "float64 d": (lambda g: {"d": g.d.double()}, ["d", "float64", "bfloat16"]),
    "complex d": (lambda g: {"d": g.d.new_empty(M, N, dtype=torch.complex64)}, ["d", "complex64"]),
    "float8 d": (lambda g: {"d": g.d.new_empty(M, N, dtype=FP8)}, ["d", "float8_e4m3fn", "bfloat16", "pair"]),
    "c unlike d": (lambda g: {"c": g.d.float()}, ["c", "float32", "bfloat16"]),
    "integer bias": (lambda g: {"bias": g.d.new_zeros(N, dtype=torch.int32)}, ["bias", "int32"]),
    "column-major d": (lambda g: {"d": g.d.view(N, M).t()}, ["d", "[1, 6]"]),
    "column-major c": (lambda g: {"c": g.d.new_zeros(N, M).t()}, ["c", "[1, 6]"]),
    "d with one row repeated": (lambda g: {"d": g.d[:1].expand(M, N)}, ["d", "overlaps itself"]),
    "d over a": (lambda g: {"a": (inside_d(g, g.a[0]), g.a[1])}, ["d", "overlaps a"]),
    "d over b": (lambda g: {"b": (inside_d(g, g.b[0][:1]).expand(N, K), g.b[1])}, ["d", "overlaps b"]),
    "d over a's scales": (lambda g: {"a": (g.a[0], inside_d(g, g.a[1]))}, ["d", "overlaps a's"]),
    "d over b's scales": (lambda g: {"b": (g.b[0], inside_d(g, g.b[1]))}, ["d", "overlaps b's"]),
    "d over bias": (lambda g: {"bias": g.d[-1]}, ["d", "overlaps bias"]),
    "c shifted within d": (
        lambda g: {"c": g.d.as_strided((M, N), (N, 1), g.d.storage_offset() + 8)},
        ["c", "overlaps d"],
    ),
    "meta d": (lambda g: {"d": g.d.to("meta")}, ["d", "meta"]),
    "meta scales": (lambda g: {"a": (g.a[0], g.a[1].to("meta"))}, ["a's scales", "meta"]),
    "sparse c": (lambda g: {"c": torch.zeros(M, N).to_sparse()}, ["c", "torch.sparse_coo", ".to_dense()"]),
    "read-only array": (lambda g: {"d": np.frombuffer(bytes(4 * M * N), np.float32).reshape(M, N)}, ["d", "writable"]),
    "unknown recipe": (lambda g: {"recipe": (1, 64, 128)}, ["recipe", "(1, 64, 128)", "(1, 128, 128)"]),
    "recipe twice": (lambda g: {"recipe": (1, 128, 128), "recipe_a": (1, 128)}, ["recipe", "recipe_a"]),
    "half a recipe": (lambda g: {"recipe_b": (128, 128)}, ["recipe_a", "recipe_b"]),
    "unknown compiled dimension": (lambda g: {"compiled_dims": "mxk"}, ["compiled_dims", "'mxk'"]),
    "alpha of nan": (lambda g: {"alpha": float("nan")}, ["alpha", "nan"]),
    "alpha beyond float32": (lambda g: {"alpha": 1e39}, ["alpha", "1e+39"]),
    "m past the limit": (lambda g: huge(g, 2**31, 1, 128), ["2147483648", "2147479552"]),
    "k past the limit": (lambda g: huge(g, 1, 1, 2**40), [str(2**40), "2147479552"]),
    "output past the limit": (lambda g: huge(g, 2**20, 2**20, 128), ["d", str(2**38)]),
}

BAD_TYPES = {
    "a without scales": (lambda g: {"a": g.a[0]}, ["a", "(data, scales)", "[6, 512]"]),
    "a bare tensor of two rows": (lambda g: {"a": g.a[0][:2]}, ["a", "(data, scales)"]),
    "three in a pair": (lambda g: {"b": (*g.b, g.b[1])}, ["b", "length 3"]),
    "scales of None": (lambda g: {"b": (g.b[0], None)}, ["b's scales", "None"]),
    "a number for scales": (lambda g: {"a": (g.a[0], 0.5)}, ["a's scales", "0.5"]),
    "d of None": (lambda g: {"d": None}, ["d", "None"]),
    "a list for bias": (lambda g: {"bias": [0.0] * N}, ["bias", "list"]),
    "a recipe in the place of c": (lambda g: {"c": (1, 128, 128)}, ["c", "(1, 128, 128)"]),
    "short recipe": (lambda g: {"recipe": (1, 128)}, ["recipe", "(1, 128)", "3 integers"]),
    "recipe of floats": (lambda g: {"recipe_a": (1.0, 128.0), "recipe_b": (128, 128)}, ["recipe_a", "(1.0, 128.0)"]),
    "a tensor for alpha": (lambda g: {"alpha": torch.tensor(2.0)}, ["alpha", "tensor", "float"]),
    "compiled_dims of None": (lambda g: {"compiled_dims": None}, ["compiled_dims", "None"]),
    "a word for a flag": (lambda g: {"constant_weights": "no"}, ["constant_weights", "'no'"]),
    "a float for a flag": (lambda g: {"disable_ue8m0_cast": 0.5}, ["disable_ue8m0_cast", "0.5"]),
}


@pytest.mark.parametrize("case", BAD_VALUES)
def test_bad_value(device, case):
    gemm = DenseGemm(device, M, N, K)
    overrides, fragments = BAD_VALUES[case]
    assert_refused(gemm, RuntimeError, fragments, overrides(gemm))


@pytest.mark.parametrize("case", BAD_TYPES)
def test_bad_type(case):
    gemm = DenseGemm(torch.device("cpu"), M, N, K)
    overrides, fragments = BAD_TYPES[case]
    assert_refused(gemm, TypeError, fragments, overrides(gemm))


@pytest.mark.parametrize("name", ["a", "a_scales", "b", "b_scales", "d", "c", "bias"])
def test_tensor_on_another_device(device, name):
    gemm = DenseGemm(device, M, N, K, c="separate", bias=torch.float32)
    tensors = gemm.inputs | {"d": gemm.d}
    tensors[name] = tensors[name].cpu() if device.type == "cuda" else on_device(tensors[name], "cuda")
    for operand in "ab":
        tensors[operand] = (tensors[operand], tensors.pop(f"{operand}_scales"))
    assert_refused(gemm, RuntimeError, [name.replace("_scales", "'s"), "cpu", "cuda:0"], tensors)


def test_tensor_on_an_unknown_kind_of_device():
    gemm = DenseGemm(torch.device("cpu"), M, N, K)
    assert_refused(gemm, RuntimeError, ["d", "CUDA"], {"d": on_device(gemm.d, "opencl")})


def test_negative_strides():
    gemm = DenseGemm(torch.device("cpu"), M, N, K)
    assert_refused(gemm, RuntimeError, ["a's", "[-4, 1]"], {"a": (gemm.a[0], gemm.a[1].numpy()[::-1])})


def test_our_additions_are_keyword_only():
    gemm = DenseGemm(torch.device("cpu"), M, N, K, bias=torch.float32)
    with pytest.raises(TypeError, match="fp8_gemm_nt"):
        gemmsmith.fp8_gemm_nt(gemm.a, gemm.b, gemm.d, None, None, None, None, "nk", False, None, gemm.bias)


@pytest.mark.parametrize(("error", "overrides"), [(RuntimeError, {"recipe": (1, 2, 3)}), (TypeError, {"alpha": "1"})])
def test_refused_call_holds_no_tensor(error, overrides):
    gemm = DenseGemm(torch.device("cpu"), M, N, K)
    d = gemm.d.clone()
    alive = weakref.ref(d)
    gc.disable()
    try:
        with pytest.raises(error):
            gemm.run(d=d, **overrides)
        del d
        assert alive() is None
    finally:
        gc.enable()
