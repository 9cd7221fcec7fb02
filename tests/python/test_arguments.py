"""The forms in which callers may pass arguments."""

import inspect

import numpy as np
import pytest
import torch

import gemmsmith
from support import memory
from support.dense import FEW_ROWS, DenseGemm
from support.foreign import ForeignTensor
from support.operations import every_operation


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": (1, 128, 128)},
        {"recipe": [1, 128, 128]},
        {"recipe": tuple(np.array([1, 128, 128]))},
        {"recipe_a": (1, 128), "recipe_b": [128, 128]},
        {"compiled_dims": ""},
        {"compiled_dims": "mnk"},
        {"disable_ue8m0_cast": True},
        {"constant_weights": 1},
        {"constant_weights": np.True_},
        {"alpha": 1},
        {"alpha": np.float32(1)},
    ],
    ids=str,
)
def test_spellings_of_the_same_call(device, options):
    DenseGemm(device, *FEW_ROWS).verify(**options)


def test_every_argument_by_position_with_lists_for_pairs(device):
    gemm = DenseGemm(device, *FEW_ROWS, c="separate", alpha=0.5)
    gemmsmith.fp8_gemm_nt(list(gemm.a), list(gemm.b), gemm.d, gemm.c, None, (1, 128), (128, 128), "mn", True, 0.5)
    gemm.check()


def test_parameters_that_require_gradients(device):
    gemm = DenseGemm(device, *FEW_ROWS, bias=torch.bfloat16)
    gemm.verify(b=[torch.nn.Parameter(tensor) for tensor in gemm.b], bias=torch.nn.Parameter(gemm.bias))


def test_tensors_made_in_inference_mode(device):
    with torch.inference_mode():
        DenseGemm(device, *FEW_ROWS).verify()


def test_numpy_arrays_beside_pytorch_tensors():
    layouts = {"a_scales": memory.SPREAD, "d": memory.PADDED}
    gemm = DenseGemm(torch.device("cpu"), *FEW_ROWS, dtype=torch.float32, bias=torch.float16, layouts=layouts)
    gemm.verify(a=(gemm.a[0], gemm.a[1].numpy()), d=gemm.d.numpy(), bias=gemm.bias.numpy())


@pytest.mark.parametrize("k", [256, 200])
def test_tensors_of_another_framework(device, k):
    """It lends no allocator, so the workspace for k = 200 comes from the driver."""
    gemm = DenseGemm(device, 40, 136, k)
    gemm.verify(a=tuple(map(ForeignTensor, gemm.a)), b=tuple(map(ForeignTensor, gemm.b)), d=ForeignTensor(gemm.d))


@pytest.mark.parametrize("stride", [0, 1, 3, 2**40])
def test_stride_of_a_single_row_means_nothing(device, stride):
    gemm = DenseGemm(device, 1, 136, 256)

    def restride(tensor):
        return tensor.as_strided(tensor.shape, (stride, 1))

    gemm.verify(a=tuple(map(restride, gemm.a)), d=restride(gemm.d))


# DeepGEMM's callers pass these by position, and by these names.
RECIPES = "recipe=None, recipe_a=None, recipe_b=None"
PSUM = "use_psum_layout=False, ensure_zero_padding=True"
SIGNATURES = {
    "fp8_gemm_nt fp8_gemm_nn": f"c=None, {RECIPES}, compiled_dims='nk', disable_ue8m0_cast=False, alpha=None",
    "fp8_gemm_tn fp8_gemm_tt": f"c=None, {RECIPES}, compiled_dims='mn', disable_ue8m0_cast=False, alpha=None",
    "bf16_gemm_nt bf16_gemm_nn": "c=None, compiled_dims='nk', alpha=None",
    "bf16_gemm_tn bf16_gemm_tt": "c=None, compiled_dims='mn', alpha=None",
    "m_grouped_fp8_gemm_nt_contiguous": (
        f"grouped_layout, {RECIPES}, compiled_dims='nk', disable_ue8m0_cast=False, {PSUM}, "
        "expected_m_for_psum_layout=None"
    ),
    "m_grouped_fp8_gemm_nn_contiguous": (
        f"grouped_layout, {RECIPES}, compiled_dims='nk', disable_ue8m0_cast=False, {PSUM}"
    ),
    "m_grouped_bf16_gemm_nt_contiguous": f"grouped_layout, compiled_dims='nk', {PSUM}, expected_m_for_psum_layout=None",
    "m_grouped_bf16_gemm_nn_contiguous": f"grouped_layout, compiled_dims='nk', {PSUM}",
    "m_grouped_fp8_gemm_nt_masked": f"masked_m, expected_m, {RECIPES}, compiled_dims='nk', disable_ue8m0_cast=False",
    "m_grouped_bf16_gemm_nt_masked": "masked_m, expected_m, compiled_dims='nk'",
    "k_grouped_fp8_gemm_nt_contiguous k_grouped_fp8_gemm_tn_contiguous": (
        "ks_cpu, grouped_layout, c=None, recipe=(1, 1, 128), compiled_dims='mn', use_psum_layout=False, "
        "use_padded_sf_layout=None"
    ),
    "k_grouped_bf16_gemm_tn_contiguous": "ks_cpu, grouped_layout, c=None, compiled_dims='mn', use_psum_layout=False",
}


@pytest.mark.parametrize("names", SIGNATURES)
def test_positional_arguments_are_those_of_deepgemm(names):
    for name in names.split():
        parameters = inspect.signature(getattr(gemmsmith, name)).parameters.values()
        positional = [str(p.replace(annotation=p.empty)) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        assert ", ".join(positional) == f"a, b, d, {SIGNATURES[names]}"


@every_operation
def test_every_operation_takes_alpha(device, make):
    make(device, alpha=-0.5).verify()
