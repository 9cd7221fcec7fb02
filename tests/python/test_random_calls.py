"""Seeded calls over random shapes, strides, groupings, alignments and SM limits, with exact data and guard bytes."""

import torch
from hypothesis import given, strategies as st

from support import memory
from support.data import BF16, FP8, PER_ROW
from support.dense import DenseGemm
from support.grouped import ContiguousGemm, KGroupedGemm, MaskedGemm, round_up
from support.sampling import SEEDS, SHARES_OF_SMS, seeded, sizes, use_share_of_sms

ALIGNMENTS = st.sampled_from([128, 1, 16, 64, 256]) | st.integers(1, 300)
GROUP_SIZES = st.lists(st.integers(0, 20) | sizes(320), min_size=1, max_size=6)
C_FORMS = st.sampled_from([None, "in-place", "separate"])


@st.composite
def options(draw, forms, kinds=(FP8, BF16), operand_layouts=memory.OPERAND_LAYOUTS):
    """Those of GuardedCall. The types are few, since each needs its own kernels."""
    operands = draw(st.sampled_from(kinds))
    layouts = dict.fromkeys("ab", operand_layouts) | {"d": memory.OUTPUT_LAYOUTS}
    if operands == FP8:
        layouts |= dict.fromkeys(["a_scales", "b_scales"], memory.SCALE_LAYOUTS)
    choices = {name: st.sampled_from(among) for name, among in layouts.items()}
    return {
        "operands": operands,
        "form": draw(st.sampled_from(forms)),
        "layouts": draw(st.fixed_dictionaries({}, optional=choices)),
        "seed": draw(SEEDS),
    }


@seeded(60)
@given(
    shape=st.tuples(sizes(64) | sizes(500), sizes(600), sizes(900)),
    options=options(["nt", "nn", "tn", "tt"])
    | options(["nt", "tn"], [FP8]).map(lambda drawn: drawn | {"recipe": PER_ROW, "dtype": torch.float32}),
    c=C_FORMS,
    alpha=st.sampled_from([None, 0.5, -2.0]),
    bias=st.sampled_from([None, BF16, torch.float32]),
    share_of_sms=SHARES_OF_SMS,
)
def test_dense(device, shape, options, c, alpha, bias, share_of_sms):
    use_share_of_sms(share_of_sms)
    DenseGemm(device, *shape, c=c, alpha=alpha, bias=bias, **options).verify()


@seeded(60)
@given(
    groups=GROUP_SIZES,
    shape=st.tuples(sizes(400), sizes(600)),
    psum=st.booleans(),
    alignment=ALIGNMENTS,
    spare_rows=st.just(0) | st.integers(0, 300),
    options=options(["nt", "nn"]),
    share_of_sms=SHARES_OF_SMS,
)
def test_contiguous(device, groups, shape, psum, alignment, spare_rows, options, share_of_sms):
    use_share_of_sms(share_of_sms)
    m = sum(round_up(size, alignment) for size in groups[:-1]) + groups[-1] + spare_rows
    ContiguousGemm(device, groups, *shape, psum=psum, alignment=alignment, m=m, **options).verify()


@seeded(30)
@given(
    runs=st.lists(st.tuples(st.integers(-2, 4), st.integers(1, 5) | sizes(200)), min_size=1, max_size=10),
    shape=st.tuples(sizes(400), sizes(600)),
    alignment=ALIGNMENTS,
    options=options(["nt"]),
    share_of_sms=SHARES_OF_SMS,
)
def test_row_layout_that_ignores_the_alignment(device, runs, shape, alignment, options, share_of_sms):
    use_share_of_sms(share_of_sms)
    layout = [group for group, rows in runs for _ in range(rows)]
    gemm = ContiguousGemm(device, [0] * 4, *shape, alignment=alignment, m=len(layout), **options)
    gemm.set_layout(layout)
    gemm.verify()


@seeded(50)
@given(
    counts=GROUP_SIZES,
    spare_rows=st.just(0) | st.integers(0, 100),
    shape=st.tuples(sizes(400), sizes(600)),
    expected_m=st.none() | st.integers(1, 500),
    options=options(["nt"]),
    share_of_sms=SHARES_OF_SMS,
)
def test_masked(device, counts, spare_rows, shape, expected_m, options, share_of_sms):
    use_share_of_sms(share_of_sms)
    MaskedGemm(device, counts, max(*counts, 1) + spare_rows, *shape, expected_m=expected_m, **options).verify()


@seeded(60)
@given(
    lengths=GROUP_SIZES | st.lists(st.sampled_from([0, 16, 128, 256, 400]), min_size=1, max_size=6),
    shape=st.tuples(sizes(400), sizes(400)),
    psum=st.booleans(),
    alignment=ALIGNMENTS,
    spare_k=st.none() | st.integers(0, 200),
    c=C_FORMS,
    dtype=st.sampled_from([torch.float32, BF16]),
    options=options(["tn"]) | options(["nt"], [FP8], [memory.ROW_MAJOR, memory.MISALIGNED]),
    share_of_sms=SHARES_OF_SMS,
)
def test_k_grouped(device, lengths, shape, psum, alignment, spare_k, c, dtype, options, share_of_sms):
    use_share_of_sms(share_of_sms)
    layout = {"psum": psum and options["form"] == "tn", "alignment": alignment}
    room = {"ks_cpu": spare_k is None, "spare_k": spare_k or 0}
    KGroupedGemm(device, lengths, *shape, c=c, dtype=dtype, **layout, **room, **options).verify()
