"""The sm100 backend is right on a simulated B200 and B300, and the simulator finds no fault in it."""

from functools import partial

import pytest
import simulator
import torch
from edits import replace, without
from hypothesis import given, strategies as st

import gemmsmith
from gemmsmith._ffi import tools, tuning
from gemmsmith.cli import trial
from support import memory
from support.batched import Einsum, SkipHeadMid
from support.data import A_BLOCK, B_BLOCK, BF16, E5M2, FP4, FP4_WEIGHTS, FP8, MX_BLOCK, PER_ROW, ExactData, RandomData
from support.dense import DenseGemm
from support.grouped import ContiguousGemm, KGroupedGemm, MaskedGemm
from support.moe import Layer, make_tokens
from support.sampling import SEEDS, seeded, sizes
from support.whole_scales import assert_near

CPU = torch.device("cpu")
B200, B300 = "sm_100a", "sm_103a"
FP16, FP32 = torch.float16, torch.float32
LARGEST = 2**31 - 1

# Each target compiles the same source again, so the B200 runs all of it only in the wider sweep.
each_target = pytest.mark.parametrize("target", [B300, pytest.param(B200, marks=pytest.mark.wide)])

MXFP8 = {"blocks": (MX_BLOCK, MX_BLOCK), "scales": "words"}
UE8M0 = {"blocks": (A_BLOCK, A_BLOCK), "scales": "words"}
MAINLOOPS = {
    "16bit_gemm": {"operands": BF16},
    "promoted": {},
    "mixed": FP4_WEIGHTS,
    "block_scaled": MXFP8,
}
each_mainloop = pytest.mark.parametrize("loop", MAINLOOPS)
ALONE, PAIR = "m=32", "m=128 ctas=2"


@pytest.fixture(autouse=True)
def without_a_certificate(monkeypatch):
    monkeypatch.setenv("GEMMSMITH_BACKEND", "sm100")
    yield
    gemmsmith.set_num_sms(0)
    gemmsmith.set_mk_alignment_for_contiguous_layout(128)
    gemmsmith.use_deterministic_algorithms(False)


def candidates(run, target=B300, fields=""):
    with simulator.gpu(target):
        return tuning.candidates(run, fields)


def verify(call, fields="", *, target=B300, seed=0, kernel="sm100_"):
    """By the plan that `fields` names, or else the planner's."""
    plan = candidates(call.run, target, fields)[0]
    assert kernel in plan.kernel_name
    with simulator.gpu(target, seed=simulator.SEED + seed), tuning.forced(fields):
        try:
            call.verify()
        except (AssertionError, RuntimeError) as failure:
            raise AssertionError(f"{plan.kernel_name} with {plan.fields} and seed {seed}") from failure


def catalogue(target, loop="sm100_"):
    names = {source.name for source in tools.kernel_sources(target, serving_only=True)}
    return {name for name in names if name.startswith("sm100_") and loop in name}


@each_target
@each_mainloop
def test_every_kernel(loop, target):
    """On two SMs a CTA gets several tiles, so that every ring wraps around. All sizes leave a partial tile."""
    gemmsmith.set_num_sms(2)
    names = set()
    for m in (16, 32, 64, 128, 256):
        k = {"16bit_gemm": 216, "mixed": 384}.get(loop, 400)
        call = DenseGemm(CPU, m + 5, 552, k, alpha=2.0, bias=BF16, **MAINLOOPS[loop])
        for plan in candidates(call.run, target):
            if f"m={m}" in plan.fields.split():
                verify(call, plan.fields, target=target, seed=len(names))
                names.add(plan.kernel_name)
    assert names == catalogue(target, loop)


@each_mainloop
def test_split_k(loop):
    for seed, (m, fields) in enumerate([(1, "m=16 split_k=8"), (30, "m=32 split_k=3"), (61, "m=64 split_k=2")]):
        verify(DenseGemm(CPU, m, 100, 1152, c="separate", **MAINLOOPS[loop]), fields, seed=seed + 1)


@pytest.mark.parametrize("target", [B200, B300])
def test_one_row_of_bf16(target):
    n = 6144 if target == B300 else 256
    verify(DenseGemm(CPU, 1, n, 5120, operands=BF16), target=target)


@pytest.mark.parametrize("target", [B200, B300])
def test_sixteen_columns_of_fp8(target):
    verify(DenseGemm(CPU, 576, 16, 7168), target=target, seed=3)


_DENSE = partial(DenseGemm, CPU, m=72, n=136, k=400)
_CONTIGUOUS = partial(ContiguousGemm, CPU, sizes=[140, 0, 9], n=136, k=256, alignment=48)
_MASKED = partial(MaskedGemm, CPU, counts=[140, 0, 3], capacity=150, n=136, k=256)
_K_GROUPED = partial(KGroupedGemm, CPU, lengths=[200, 0, 77], m=72, n=136)
VARIANTS = {
    **{f"contiguous {loop}": partial(_CONTIGUOUS, **options) for loop, options in MAINLOOPS.items()},
    **{f"masked {loop}": partial(_MASKED, **options) for loop, options in MAINLOOPS.items()},
    "psum, transposed": partial(_CONTIGUOUS, psum=True, operands=BF16, form="nn"),
    "padding in odd rows": partial(_CONTIGUOUS, layouts={"d": memory.ODD_PITCH}),
    "k-grouped, in place": partial(_K_GROUPED, c="in-place"),
    "k-grouped, packed": partial(_K_GROUPED, form="nt", lengths=[256, 0, 128]),
    "k-grouped bf16": partial(_K_GROUPED, operands=BF16, psum=True, ks_cpu=False),
    "batch": partial(Einsum, CPU, "bhr,hdr->bhd", {"b": 9, "h": 3, "r": 136, "d": 72}),
    "fp16, a transposed": partial(_DENSE, operands=FP16, dtype=FP16, form="tt", c="separate"),
    "e5m2 by e4m3, repacked": partial(_DENSE, operands=(E5M2, FP8), form="nn", layouts={"d": memory.ODD_PITCH}),
    "weight gradient": partial(_DENSE, recipe=PER_ROW, dtype=FP32, c="in-place"),
    "channel scales": partial(_DENSE, blocks=(A_BLOCK, (1, 400))),
    "blocks of 32 rows": partial(_DENSE, blocks=(A_BLOCK, (32, 128))),
    "scales that are no powers of two": partial(_DENSE, data=RandomData, dtype=FP32),
    "gaps": partial(SkipHeadMid, CPU, m=5, heads=2, splits=(60, 7, 33), k=272),
}


@each_target
@pytest.mark.parametrize("name", VARIANTS)
def test_schedules_layouts_and_epilogues(name, target):
    call = VARIANTS[name]()
    for seed, fields in enumerate([ALONE, PAIR], list(VARIANTS).index(name)):
        verify(call, fields, target=target, seed=seed)


@pytest.mark.parametrize(
    "options",
    [
        UE8M0 | {"k": 656},
        UE8M0 | {"blocks": (A_BLOCK, B_BLOCK), "operands": (E5M2, FP8)},
        UE8M0 | {"blocks": (A_BLOCK, MX_BLOCK), "operands": (FP8, FP4), "k": 640},
        MXFP8 | {"operands": FP4, "scales": "bytes", "k": 384},
        MXFP8 | {"scales": "bytes", "k": 336},
    ],
    ids=["1x128", "128x128", "fp8 by mxfp4", "mxfp4", "bytes that fill no word"],
)
def test_the_tensor_cores_apply_ue8m0_scales(options):
    for seed, fields in enumerate([ALONE, PAIR], 2):
        verify(_DENSE(**options), fields, seed=seed, kernel="block_scaled")


@pytest.mark.parametrize(
    "options",
    [FP4_WEIGHTS | {"k": 96}, MXFP8 | {"scales": "floats"}, {"k": 0, "c": "separate"}],
    ids=["fp4 that TMA cannot pad", "fp32 scales of 32", "no k"],
)
def test_the_portable_backend_gets_the_rest(options):
    verify(_DENSE(m=5, n=24, **options), kernel="portable")


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu", "relu", "relu2"])
def test_linear(activation):
    data = ExactData(CPU)
    x = make_tokens(5, 256, data.generator) / 16
    run = partial(gemmsmith.linear, x, data.quantized((72, 256), B_BLOCK), activation=activation)
    assert candidates(run)[0].kernel_name.startswith("sm100_")
    with simulator.gpu(B300):
        result = run()
    assert_near(result, run().double(), magnitude=1e-3)


def test_an_expert_layer():
    layer = Layer.make(CPU, hidden=128)
    assert all(plan.kernel_name.startswith("sm100_") for plan in candidates(layer.run))
    with simulator.gpu(B300):
        result = layer.run()
    layer.check(result)


def test_a_gated_layer():
    data = ExactData(CPU)
    x = make_tokens(5, 128, data.generator) / 16
    run = partial(gemmsmith.mlp, x, data.quantized((256, 128), B_BLOCK), data.quantized((72, 128), B_BLOCK))
    assert all(plan.kernel_name.startswith("sm100_") for plan in candidates(run))
    with simulator.gpu(B300):
        result = run()
    RandomData(CPU).judge(result, run().double())


@pytest.mark.parametrize("gpu", ["b200", "b300"])
def test_explain_picks_pairs_for_many_rows_and_splits_k_for_few(gpu):
    for m, words in [(4096, "256x128, in CTA pairs"), (1, "16x128, K split")]:
        assert words in tools.explain("dense", True, (m, 4096, 7168), 1, m, gpu).ranking[0].headline


def test_deterministic_mode_never_splits_k():
    call = DenseGemm(CPU, 1, 100, 4096)
    assert "split_k=1" not in candidates(call.run)[0].fields
    gemmsmith.use_deterministic_algorithms(True)
    assert all("split_k=1" in plan.fields for plan in candidates(call.run))


@pytest.mark.parametrize("fields", ["m=24", "m=16 ctas=2", "m=128 split_k=2", "m=16 split_k=5", "m=16 split_k=0"])
def test_a_plan_that_cannot_run_is_refused(fields):
    with pytest.raises(RuntimeError, match="cannot run"):
        candidates(_DENSE().run, fields=fields)


@seeded(24)
@given(data=st.data(), loop=st.sampled_from(list(MAINLOOPS)), seed=SEEDS, sms=st.integers(1, simulator.SMS))
def test_random_calls(data, loop, seed, sms):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    n, k = data.draw(sizes(300)), 128 * one_of(1, 2, 3) if loop == "mixed" else data.draw(sizes(400))
    groups = data.draw(st.lists(st.integers(0, 20) | sizes(150), min_size=1, max_size=4))
    options = MAINLOOPS[loop] | {"seed": seed, "layouts": {"d": one_of(*memory.OUTPUT_LAYOUTS)}}
    options["layouts"]["a"] = one_of(*memory.OPERAND_LAYOUTS)
    if loop != "16bit_gemm":
        options["layouts"] |= {name: one_of(*memory.SCALE_LAYOUTS) for name in ("a_scales", "b_scales")}
    kind = one_of("contiguous", "dense", "masked", *(["k-grouped"] if loop in ("16bit_gemm", "promoted") else []))
    if kind == "dense":
        call = DenseGemm(CPU, sum(groups) + 1, n, k, c=one_of(None, "in-place", "separate"), **options)
    elif kind == "contiguous":
        call = ContiguousGemm(
            CPU, [*groups, 1], n, k, psum=one_of(False, True), alignment=one_of(1, 48, 128), **options
        )
    elif kind == "masked":
        call = MaskedGemm(CPU, groups, max(groups) + 1, n, k, **options)
    else:
        call = KGroupedGemm(CPU, [*groups, 1], k, n, psum=one_of(False, True), c=one_of(None, "in-place"), **options)
    gemmsmith.set_num_sms(sms)
    verify(call, one_of(*(plan.fields for plan in candidates(call.run))), seed=seed)


_ROWS = partial(ContiguousGemm, CPU, [0] * 3, 136, 144, m=200)
BAD_VALUES = {
    "groups that do not exist": (_ROWS, [0] * 30 + [3, LARGEST, -2, -LARGEST - 1, 1] * 4 + [2] * 140 + [1, 0] * 5),
    "ends out of range": (partial(_ROWS, psum=True), [-LARGEST - 1, 100, LARGEST]),
    "counts out of range": (partial(_MASKED, **MXFP8), [LARGEST, -LARGEST - 1, 151]),
    "lengths out of range": (partial(_K_GROUPED, lengths=[128] * 3, ks_cpu=False), [-1, 128, LARGEST]),
    "ends of K out of order": (
        partial(_K_GROUPED, lengths=[128] * 3, operands=BF16, psum=True, ks_cpu=False),
        [300, 20, LARGEST],
    ),
}


@pytest.mark.parametrize(("make", "values"), BAD_VALUES.values(), ids=BAD_VALUES)
def test_bad_values_on_the_device_are_clamped(make, values):
    call = make()
    call.set_layout(values)
    for seed, fields in enumerate([ALONE, PAIR], 2):
        verify(call, fields, seed=seed)


@pytest.mark.parametrize(
    ("make", "values"),
    [
        (partial(_ROWS, psum=True), [150, 20, LARGEST]),
        (partial(_K_GROUPED, lengths=[128] * 3, form="nt"), [1, 130, 253]),
    ],
    ids=["ends that go backwards", "lengths that belie the host"],
)
def test_bad_values_with_no_defined_result_stay_inside_the_tensors(make, values):
    call = make()
    call.layout.copy_(torch.tensor(values))
    call.inputs_changed()
    for fields in (ALONE, PAIR):
        with simulator.gpu(B300, checks_races=False), tuning.forced(fields):  # groups that overlap write the same rows
            call.run()
        call.arena.check()


FAULTS = {
    "no proxy fence for the scales": ("mixed", without("fence.proxy.async"), "missing fence.proxy.async"),
    "scales not awaited": (
        "promoted",
        replace(r"cp.async.mbarrier.arrive.noinc(\S+)", r"mbarrier.arrive\1 _,"),
        r"(?s)(race|missing wait).*scales\.cuh",
    ),
    "no wait for TMEM": ("promoted", without("tcgen05.wait::ld"), "missing wait"),
    "a commit for the leader alone": ("16bit_gemm", replace(r"(commit.*), %rs\d+;", r"\1, 1;"), "deadlock"),
    "TMEM never freed": ("16bit_gemm", without("tcgen05.dealloc"), "missing dealloc"),
}


@pytest.mark.parametrize(("loop", "edit", "report"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_reported(loop, edit, report):
    call = _DENSE(k=256, **MAINLOOPS[loop])
    with simulator.gpu(B300, edit=edit), tuning.forced(PAIR), pytest.raises(RuntimeError, match=report):
        call.run()


def test_every_file_of_device_code_has_run():
    """In the tests above."""
    files = {str(path.relative_to(simulator.ROOT)) for path in simulator.ROOT.glob("kernels/sm100/**/*.cuh")}
    assert files
    assert not {*files, "kernels/ptx/tcgen05.cuh"} - simulator.files_run()


def test_the_trial_of_a_card_reaches_every_kernel():
    plans = [plan for check in trial.every_check() for plan in candidates(partial(check.run, CPU))]
    assert {plan.kernel_name for plan in plans} == catalogue(B300)


@pytest.mark.parametrize("is_whole", [False, pytest.param(True, marks=pytest.mark.wide)])
def test_the_trial_passes_right_kernels_and_no_others(is_whole, monkeypatch):
    monkeypatch.setattr(tuning, "compile_all", lambda plans: None)  # it compiles for GPU 0, which is a Hopper here
    checks = [check for check in trial.every_check() if is_whole or check.name == "FP8, unaligned"]
    with simulator.gpu(B300):
        for check in checks:
            trial.run_every_plan(check, CPU)
    with simulator.gpu(B300, edit=without("tcgen05.mma")), pytest.raises(trial.WrongResultError):
        trial.run_every_plan(checks[0], CPU)
