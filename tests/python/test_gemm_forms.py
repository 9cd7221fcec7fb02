"""The dense GEMMs beyond E4M3 in nt: 16-bit and E5M2 operands, the other layouts, and weight gradients."""

import pytest
import torch

from support import memory
from support.data import BF16, E5M2, FP8, OUTPUT_DTYPES, PER_ROW, RandomData
from support.dense import DenseGemm, shape_id
from support.limits import verify_at_sm_limits

# For each kernel family, with partial tiles. Every size is a multiple of 8, so 16-bit operands are read in place.
SHAPES = [(8, 328, 1168), (600, 712, 400)]
both_families = pytest.mark.parametrize("shape", SHAPES, ids=shape_id)
every_form = pytest.mark.parametrize("form", ["nt", "nn", "tn", "tt"])
both_kinds = pytest.mark.parametrize("operands", [FP8, BF16], ids=str)


@both_families
@every_form
@both_kinds
def test_layouts(device, shape, form, operands):
    DenseGemm(device, *shape, form=form, operands=operands).verify()
    DenseGemm(device, *shape, form=form, operands=operands, c="separate", alpha=-1.5, bias=BF16).verify()
    DenseGemm(device, *shape, form=form, operands=operands, data=RandomData).verify()


@every_form
@both_kinds
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 130, 1), (3, 1, 200), (129, 257, 129), (37, 203, 0)], ids=shape_id)
def test_awkward_sizes(device, shape, form, operands):
    DenseGemm(device, *shape, form=form, operands=operands).verify()


@pytest.mark.parametrize("shape", [(4, 256, 100), (530, 520, 100), (4, 50257, 64), (136, 50257, 64)], ids=shape_id)
def test_bf16_sizes_whose_rows_are_unaligned(device, shape):
    DenseGemm(device, *shape, operands=BF16).verify()


@pytest.mark.parametrize("m", [1, 9, 17, 33, 64, 65, 128, 129, 257])
def test_bf16_batch_sizes_around_tile_edges(device, m):
    DenseGemm(device, m, 320, 1096, operands=BF16).verify()


@every_form
@both_kinds
@pytest.mark.parametrize("layout", [memory.PADDED, memory.MISALIGNED, memory.COLUMN_MAJOR], ids=repr)
def test_memory_order_comes_from_the_strides(device, form, operands, layout):
    names = ["a", "b", "a_scales", "b_scales"] if operands == FP8 else ["a", "b"]
    DenseGemm(device, *SHAPES[0], form=form, operands=operands, layouts=dict.fromkeys(names, layout)).verify()


@both_families
@pytest.mark.parametrize("dtype", OUTPUT_DTYPES, ids=str)
def test_bf16_epilogues(device, shape, dtype):
    options = {"operands": BF16, "dtype": dtype}
    DenseGemm(device, *shape, **options, c="in-place", layouts={"d": memory.ODD_PITCH}).verify()
    DenseGemm(device, *shape, **options, c="separate", alpha=0.3, bias=dtype, data=RandomData).verify()


@both_families
@pytest.mark.parametrize("form", ["nt", "tn"])
def test_fp16_operands(device, shape, form):
    options = {"operands": torch.float16, "dtype": torch.float16, "form": form}
    DenseGemm(device, *shape, **options).verify()
    DenseGemm(device, *shape, **options, data=RandomData).verify()


@both_families
@pytest.mark.parametrize("operands", [(E5M2, FP8), (FP8, E5M2), (E5M2, E5M2)], ids=str)
def test_e5m2_operands(device, shape, operands):
    DenseGemm(device, *shape, operands=operands).verify()
    DenseGemm(device, *shape, operands=operands, form="tn", data=RandomData).verify()


@both_families
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("c", [None, "in-place", "separate"])
def test_weight_gradient(device, shape, dtype, c):
    DenseGemm(device, *shape, recipe=PER_ROW, dtype=dtype, c=c).verify()
    DenseGemm(device, *shape, recipe=PER_ROW, dtype=dtype, c=c, form="tn", data=RandomData).verify()


@both_families
@pytest.mark.parametrize("layout", memory.SCALE_LAYOUTS[1:], ids=repr)
def test_weight_gradient_with_scales_in_any_strides(device, shape, layout):
    layouts = {"a_scales": layout, "b_scales": layout}
    DenseGemm(device, *shape, recipe=PER_ROW, dtype=torch.float32, layouts=layouts).verify()


def test_weight_gradient_with_a_recipe_for_each_operand(device):
    gemm = DenseGemm(device, 129, 131, 200, recipe=PER_ROW, dtype=torch.float32)
    gemm.verify(recipe=None, recipe_a=(1, 128), recipe_b=(1, 128))


@pytest.mark.parametrize("n", [256, pytest.param(1024, marks=pytest.mark.gpu)])
def test_weight_gradients_that_fill_shared_memory(device, n):
    DenseGemm(device, 1536, n, 2048, recipe=PER_ROW, dtype=torch.float32, c="in-place").verify()


@both_families
@pytest.mark.parametrize("options", [{"operands": BF16}, {"recipe": PER_ROW, "dtype": torch.float32}], ids=str)
def test_sm_limits(device, shape, options):
    verify_at_sm_limits(device, DenseGemm(device, *shape, **options))


@pytest.mark.gpu
def test_one_bf16_row_on_fresh_tensors():
    gemm = DenseGemm(torch.device("cuda"), 1, 6144, 5120, operands=BF16)
    for _ in range(100):
        d = torch.full_like(gemm.d, torch.nan)
        gemm.run(a=gemm.a.clone(), b=gemm.b.clone(), d=d)
        gemm.data.judge(d, gemm.expected())


@pytest.mark.gpu
@pytest.mark.parametrize("m", [128, 4096])
@pytest.mark.parametrize(("n", "k"), [(2112, 7168), (32768, 512)])
def test_bf16_layers_of_a_large_model(m, n, k):
    DenseGemm(torch.device("cuda"), m, n, k, operands=BF16).verify()
