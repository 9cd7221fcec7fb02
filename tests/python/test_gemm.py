"""fp8_gemm_nt gives the right numbers, and writes nothing else."""

import itertools

import pytest
import torch
from hypothesis import given, strategies as st

import gemmsmith
from support import memory
from support.data import A_BLOCK, B_BLOCK, OUTPUT_DTYPES, ExactData, RandomData, real_values
from support.dense import BOTH_FAMILIES, DenseGemm, shape_id
from support.memory import Arena, bits
from support.sampling import SEEDS, SHARES_OF_SMS, seeded, sizes, use_share_of_sms

both_families = pytest.mark.parametrize("shape", BOTH_FAMILIES, ids=shape_id)
every_output_dtype = pytest.mark.parametrize("dtype", OUTPUT_DTYPES, ids=str)
C_FORMS = [None, "in-place", "separate"]


@pytest.mark.parametrize(
    "shape",
    [
        *[(1, 1, 1), (7, 130, 1), (300, 130, 1), (3, 8, 16), (128, 128, 128), (129, 257, 129)],
        *[(1, 1, 512), (16, 1, 512), (1500, 1, 512)],
        *[(4, 50257, 128), (260, 50257, 128)],
        *[(4, 256, 200), (1030, 1030, 200)],
        *[(2, 136, 16384), (20000, 24, 128)],
    ],
    ids=shape_id,
)
def test_awkward_sizes(device, shape):
    DenseGemm(device, *shape).verify()


@pytest.mark.parametrize("m", [1, 2, 7, 8, 9, 16, 17, 31, 33, 63, 64, 65, 96, 127, 128, 129, 192, 255, 257, 513])
def test_batch_sizes_around_tile_edges(device, m):
    DenseGemm(device, m, 576, 2112).verify()


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 32, 128, 512, 4096])
@pytest.mark.parametrize(("n", "k"), [(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384)])
def test_layers_of_a_large_model(m, n, k):
    DenseGemm(torch.device("cuda"), m, n, k).verify()


@pytest.mark.parametrize("shape", [(0, 128, 128), (16, 0, 128), (0, 0, 0)], ids=shape_id)
def test_empty_output_runs_nothing(device, shape):
    gemm = DenseGemm(device, *shape)
    before = gemmsmith.stats()
    gemm.verify()
    assert gemmsmith.stats() == before


@every_output_dtype
@pytest.mark.parametrize("c", C_FORMS)
@pytest.mark.parametrize("bias", [None, torch.float32], ids=str)
def test_empty_k_leaves_c_and_bias(device, dtype, c, bias):
    DenseGemm(device, 37, 203, 0, dtype=dtype, c=c, bias=bias, alpha=2.0, layouts={"d": memory.ODD_PITCH}).verify()


@pytest.mark.parametrize("shape", [(0, 128, 128), (16, 128, 0)], ids=shape_id)
def test_scales_of_an_empty_gemm_are_not_examined(device, shape):
    gemm = DenseGemm(device, *shape)
    unrelated = torch.ones(3, device=device)
    gemm.verify(a=(gemm.a[0], unrelated), b=(gemm.b[0], unrelated))


@pytest.mark.parametrize("shape", [(576, 16, 7168), (2112, 16, 7168), (16, 2112, 7168), (700, 900, 256)], ids=shape_id)
def test_every_sm_limit(device, shape):
    gemm = DenseGemm(device, *shape)
    most = gemmsmith.get_num_sms() if device.type == "cuda" else 2  # the CPU backend takes no notice of the limit
    for limit in range(1, most + 1):
        gemmsmith.set_num_sms(limit)
        try:
            gemm.verify()
        except AssertionError as error:
            raise AssertionError(f"with {limit} SMs: {error}") from error


@both_families
@pytest.mark.parametrize("multiple", [16, 128, (64, 32), (7, 1000)], ids=str)
def test_tile_multiples_do_not_change_the_result(device, shape, multiple):
    gemmsmith.set_block_size_multiple_of(multiple)
    DenseGemm(device, *shape).verify()


@pytest.mark.gpu
def test_output_of_over_two_billion_elements():
    m, n, k = 73728, 36864, 128
    data = ExactData("cuda")
    a = data.quantized((m, k), A_BLOCK)
    b = data.quantized((n, k), B_BLOCK)
    padded = torch.full((m + 2, n), torch.nan, dtype=torch.bfloat16, device="cuda")
    d = padded[1:-1]

    gemmsmith.fp8_gemm_nt(a, b, d)

    # The rows at which offsets pass 2^31 bytes and 2^31 elements are among those checked.
    rows = [*range(0, m, 997), *(2**power // n + step for power in (30, 31) for step in (0, 1)), m - 1]
    data.judge(d[rows], real_values(a, A_BLOCK)[rows] @ real_values(b, B_BLOCK).T)
    assert padded[0].isnan().all()
    assert padded[-1].isnan().all()

    torch.cuda.reset_peak_memory_stats()
    assert gemmsmith.testing.calc_diff(d, d) == 0  # it would be NaN if any element had not been written
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 300 * 2**20


@both_families
@pytest.mark.parametrize("layout", memory.SCALE_LAYOUTS[1:], ids=repr)
@pytest.mark.parametrize("name", ["a_scales", "b_scales"])
def test_scales_in_any_strides_need_no_extra_kernel(device, shape, name, layout):
    gemm = DenseGemm(device, *shape, layouts={name: layout})
    before = gemmsmith.stats()["launches"]
    gemm.verify()
    assert gemmsmith.stats()["launches"] - before == (1 if device.type == "cuda" else 0)


@both_families
@pytest.mark.parametrize(("rows", "columns"), [(1, None), (None, 1), (1, 1)])
def test_broadcast_scales(device, shape, rows, columns):
    gemm = DenseGemm(device, *shape)
    gemm.a, gemm.b = [(values, scales[:rows, :columns].expand_as(scales)) for values, scales in (gemm.a, gemm.b)]
    gemm.verify()


@both_families
@pytest.mark.parametrize("layout", [*memory.OPERAND_LAYOUTS[1:], memory.SPREAD], ids=repr)
@pytest.mark.parametrize("names", ["a", "b", "ab"])
def test_operand_layouts(device, shape, names, layout):
    DenseGemm(device, *shape, layouts=dict.fromkeys(names, layout)).verify()


@both_families
def test_operand_whose_rows_are_one_row_repeated(device, shape):
    gemm = DenseGemm(device, *shape)
    gemm.a = (gemm.a[0][:1].expand_as(gemm.a[0]), gemm.a[1])
    gemm.verify()


@both_families
@every_output_dtype
@pytest.mark.parametrize("layout", memory.OUTPUT_LAYOUTS[1:], ids=repr)
def test_output_layouts(device, shape, dtype, layout):
    DenseGemm(device, *shape, dtype=dtype, layouts={"d": layout}).verify()
    DenseGemm(device, *shape, dtype=dtype, c="in-place", layouts={"d": layout}).verify()
    DenseGemm(device, *shape, dtype=dtype, c="separate", layouts={"c": layout}).verify()


@both_families
@every_output_dtype
@pytest.mark.parametrize("c", C_FORMS)
def test_epilogues(device, shape, dtype, c):
    for alpha, bias in itertools.product([None, -1.5], [None, dtype]):
        DenseGemm(device, *shape, dtype=dtype, c=c, alpha=alpha, bias=bias).verify()


@both_families
@pytest.mark.parametrize("bias", OUTPUT_DTYPES, ids=str)
@pytest.mark.parametrize("layout", [memory.MISALIGNED, memory.SPREAD], ids=repr)
def test_bias_of_any_type_and_stride(device, shape, bias, layout):
    DenseGemm(device, *shape, bias=bias, layouts={"bias": layout}).verify()


@both_families
def test_alpha_of_zero_is_not_taken_for_absent(device, shape):
    DenseGemm(device, *shape, c="separate", alpha=0).verify()


@every_output_dtype
@pytest.mark.parametrize("shape", [*BOTH_FAMILIES, (64, 256, 7168)], ids=shape_id)
def test_random_data(device, shape, dtype):
    DenseGemm(device, *shape, dtype=dtype, data=RandomData).verify()
    DenseGemm(device, *shape, dtype=dtype, data=RandomData, c="separate", alpha=0.3, bias=dtype).verify()


@both_families
@pytest.mark.parametrize("part", [0, 1], ids=["data", "scale"])
def test_nan_stays_in_its_row(device, shape, part):
    gemm = DenseGemm(device, *shape)
    expected = gemm.expected()
    spoiled = [2, shape[0] - 1]
    for row in spoiled:
        memory.poison(gemm.a[part][row, -1:])
    gemm.run()

    others = [row for row in range(shape[0]) if row not in spoiled]
    assert gemm.d[spoiled].isnan().all()
    gemm.data.judge(gemm.d[others], expected[others])


@both_families
def test_nan_in_a_weight_stays_in_its_column(device, shape):
    gemm = DenseGemm(device, *shape)
    expected = gemm.expected()
    memory.poison(gemm.b[0][-1, :1])
    gemm.run()

    assert gemm.d[:, -1].isnan().all()
    gemm.data.judge(gemm.d[:, :-1], expected[:, :-1])


@pytest.mark.parametrize("shape", [*BOTH_FAMILIES, (16, 256, 7168)], ids=shape_id)
def test_bits_repeat_with_and_without_pdl(device, shape):
    gemm = DenseGemm(device, *shape, dtype=torch.float32, data=RandomData)
    gemm.verify()
    first = gemm.d.clone()
    for repeat in range(10):
        gemmsmith.set_pdl(repeat % 2 == 0)
        gemm.reset()
        gemm.run(constant_weights=repeat % 3 == 0)
        assert torch.equal(bits(gemm.d), bits(first))


def test_output_may_lie_between_the_rows_of_an_input(device):
    gemm = DenseGemm(device, 24, 64, 128)
    shared = Arena(device).output("shared", (24, 256), torch.uint8)
    values = shared[:, :128].view(gemm.a[0].dtype)
    bits(values).copy_(bits(gemm.a[0]))
    d = shared[:, 128:].view(torch.bfloat16)

    gemm.run(a=(values, gemm.a[1]), d=d)

    gemm.data.judge(d, gemm.expected())
    assert torch.equal(bits(values), bits(gemm.a[0]))


@seeded(100)
@given(
    shape=st.tuples(sizes(64) | sizes(700), sizes(900), sizes(1500)),
    dtype=st.sampled_from(OUTPUT_DTYPES),
    c=st.sampled_from(C_FORMS),
    alpha=st.sampled_from([None, 0.5, -2.0]),
    bias=st.sampled_from([None, *OUTPUT_DTYPES]),
    layouts=st.fixed_dictionaries(
        {},
        optional={
            **dict.fromkeys(["a", "b"], st.sampled_from(memory.OPERAND_LAYOUTS)),
            **dict.fromkeys(["a_scales", "b_scales"], st.sampled_from(memory.SCALE_LAYOUTS)),
            "d": st.sampled_from(memory.OUTPUT_LAYOUTS),
        },
    ),
    share_of_sms=SHARES_OF_SMS,
    seed=SEEDS,
)
def test_random_calls(device, shape, dtype, c, alpha, bias, layouts, share_of_sms, seed):
    use_share_of_sms(share_of_sms)
    DenseGemm(device, *shape, dtype=dtype, c=c, alpha=alpha, bias=bias, layouts=layouts, seed=seed).verify()
