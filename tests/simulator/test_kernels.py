"""The library's kernels are right on the simulator, which finds no fault in them."""

import re

import pytest
import simulator
import torch
from allocator import framework_allocator
from calls import CPU, INDEXERS, MAINLOOPS, PERSISTENT, PREPACKED, SMALL, SPLIT, VARIANTS

import gemmsmith
from gemmsmith._ffi import tools, tuning
from support.data import parts
from support.dense import DenseGemm
from support.far_scales import MXFP8, MXFP8_BY_MXFP4, WIDENED
from support.fusions import CHECKS, PLAN_CHECKS
from support.grouped import ContiguousGemm
from support.moe import Layer
from support.prepacked import FUSION_CHECKS
from support.samples import Samples
from support.slot_kernels import SLOT_CHECKS

TARGETS = ("sm_90a", "sm_80")  # between them they have every backend but that of test_blackwell.py
OTHER_TARGETS = [pytest.param(name, marks=pytest.mark.wide) for name in simulator.TARGETS if name not in TARGETS]
each_target = pytest.mark.parametrize("target", [*TARGETS, *OTHER_TARGETS])

fields_run = set()


def fields_of(source):
    """The `(group, field, value)` of a kernel's config. The numbers of a tiling count only as 0, 1 or more."""
    fields = set()
    for group, line in re.findall(r"^    \.(\w+) = (.*)", source, re.MULTILINE):
        for field, value in re.findall(r"(?:\.(\w+) = )?([\w:]+)", line):
            fields.add((group, field, min(int(value), 2) if group == "tiling" and value.isdigit() else value))
    return fields


def choices_of(plan):
    choices = {(field, min(int(value), 2)) for field, value in re.findall(r"(\w+)=(\d+)", plan.fields)}
    return choices | set(re.findall(r"multicast=\d+", plan.fields))


def few_with_every_choice(plans, done=()):
    missing = set().union(*map(choices_of, plans)).difference(*map(choices_of, done))
    chosen = []
    while missing:
        chosen.append(max(plans, key=lambda plan: len(choices_of(plan) & missing)))
        missing -= choices_of(chosen[-1])
    return chosen


def candidates(call, target):
    with simulator.gpu(target):
        return tuning.candidates(call.run)


def verify_each(call, target, plans, first_seed):
    for seed, plan in enumerate(plans, simulator.SEED + first_seed):
        with simulator.gpu(target, seed=seed), tuning.forced(plan.fields):
            try:
                call.verify()
            except (AssertionError, RuntimeError) as failure:
                raise AssertionError(f"{plan.kernel_name} with {plan.fields} and seed {seed}") from failure
        fields_run.update(fields_of(plan.kernel.text))


@each_target
@pytest.mark.parametrize("name", MAINLOOPS)
def test_mainloops(name, target, pytestconfig):
    done = []
    for shape in (PERSISTENT, SPLIT) if target == "sm_90a" else (SMALL,):
        call = MAINLOOPS[name](CPU, **shape)
        plans = candidates(call, target)
        plans = plans if pytestconfig.getoption("wide") else few_with_every_choice(plans, done)
        verify_each(call, target, plans, len(done))
        done += plans


@each_target
@pytest.mark.parametrize("name", VARIANTS)
def test_variants(name, target, pytestconfig):
    call = VARIANTS[name](CPU)
    plans = candidates(call, target)
    verify_each(call, target, plans if pytestconfig.getoption("wide") else plans[:1], list(VARIANTS).index(name))


@pytest.mark.parametrize(
    ("name", "operands"), [("within bf16", MXFP8_BY_MXFP4), ("beyond bf16", MXFP8), ("a tiny row of a", MXFP8)]
)
def test_widening_to_bf16(name, operands):
    call = WIDENED[name](CPU, m=260, n=264, k=288, **operands)
    verify_each(call, "sm_90a", [next(plan for plan in candidates(call, "sm_90a") if "widens=1" in plan.fields)], 0)


def test_only_an_allocator_gives_the_workspace_for_widening():
    gemm = DenseGemm(CPU, m=512, n=512, k=256, **MXFP8)

    def scratch_bytes():
        before = gemmsmith.stats()["scratch_bytes"]
        gemm.verify()
        return gemmsmith.stats()["scratch_bytes"] - before

    with simulator.gpu("sm_90a"):
        assert scratch_bytes() == 0
        with framework_allocator():
            assert scratch_bytes() >= 2 * (512 + 512) * 256


def test_stream_k_with_multicast_and_a_counter():
    gemm = DenseGemm(CPU, m=1100, n=264, k=272)
    plan = next(plan for plan in candidates(gemm, "sm_90a") if {"streams_k=1", "multicast=2"} <= {*plan.fields.split()})
    verify_each(gemm, "sm_90a", [plan._replace(fields=f"{plan.fields} lead_blocks=2")], 0)


def test_a_split_tail_wave():
    call = MAINLOOPS["fp8"](CPU, m=300, n=584, k=1040)
    plan = next(plan for plan in candidates(call, "sm_90a") if "rotated=1" in plan.fields)
    verify_each(call, "sm_90a", [plan._replace(fields=f"{plan.fields} splits_tail=1")], 0)


@pytest.mark.parametrize("fields", ["splits_tail=1", "splits_tail=0 lead_blocks=1"])
def test_more_groups_than_lanes_in_pairs_of_ctas(fields):
    sizes = [3, *[0] * 30, 140, 9, *[0] * 34, 5]
    call = ContiguousGemm(CPU, sizes=sizes, n=520, k=256, psum=True, alignment=1)
    plan = next(plan for plan in candidates(call, "sm_90a") if {"rotated=1", "multicast=3"} <= {*plan.fields.split()})
    verify_each(call, "sm_90a", [plan._replace(fields=f"{plan.fields} {fields}")], 0)


@pytest.mark.parametrize("target", ["sm_89", "sm_120a"])
def test_fp8_on_the_tensor_cores_of_the_portable_backend(target):
    call = MAINLOOPS["fp8"](CPU, **SMALL)
    verify_each(call, target, candidates(call, target)[:1], 0)


@each_target
def test_an_expert_layer(target):
    layer = Layer.make(CPU, hidden=128)
    with simulator.gpu(target):
        result = layer.run()
    layer.check(result)


@each_target
@pytest.mark.parametrize("name", SLOT_CHECKS)
def test_steps_of_an_expert_layer_in_training(name, target):
    with simulator.gpu(target, seed=simulator.SEED + len(name)), framework_allocator():
        SLOT_CHECKS[name](CPU)


def test_an_expert_layer_with_swiglu_in_the_epilogue():
    layer = Layer.make(CPU, tokens=700, top_k=2, experts=2, hidden=128, intermediate=256)
    with tuning.steered(fusions={"gating d": True, "gathering a": False}):
        plan = candidates(layer, "sm_90a")[0]
        assert "swiglu" in plan.kernel_name
        with simulator.gpu("sm_90a"):
            result = layer.run()
    layer.check(result)
    fields_run.update(fields_of(plan.kernel.text))


FUSIONS = {
    "linear of 7 rows",
    "linear in fp16 with everything",
    "mlp with gpt-oss",
    "mlp of many rows with gpt-oss",
    "slots split 3 ways",
    "gather",
    "gather with a gate",
    "stream-K",
    "c",
    "counter",
    "counter with masks",
}


@pytest.mark.parametrize(
    "name", [name if name in FUSIONS else pytest.param(name, marks=pytest.mark.wide) for name in CHECKS | PLAN_CHECKS]
)
def test_fusions(name, pytestconfig):
    with simulator.gpu("sm_90a", seed=simulator.SEED + len(name)), framework_allocator():
        most_plans = None if pytestconfig.getoption("wide") else 2
        plans = CHECKS[name](CPU) if name in CHECKS else PLAN_CHECKS[name](CPU, most_plans)
    fields_run.update(*(fields_of(plan.kernel.text) for plan in plans))


@pytest.mark.parametrize("name", PREPACKED)
def test_prepacked_weights(name, pytestconfig):
    make, fields = PREPACKED[name]
    call = make(CPU)
    plans = candidates(call, "sm_90a")
    if not pytestconfig.getoption("wide"):
        plans = [next(plan for plan in plans if set(fields.split()) <= set(plan.fields.split()))]
    verify_each(call, "sm_90a", plans, list(PREPACKED).index(name))


@pytest.mark.parametrize("name", FUSION_CHECKS)
def test_fusions_with_prepacked_weights(name):
    with simulator.gpu("sm_90a", seed=simulator.SEED + len(name)):
        plans = FUSION_CHECKS[name](CPU)
    fields_run.update(*(fields_of(plan.kernel.text) for plan in plans))


@each_target
@pytest.mark.parametrize("name", INDEXERS)
def test_indexers(name, target):
    with simulator.gpu(target, seed=simulator.SEED + list(INDEXERS).index(name)):
        INDEXERS[name](CPU).verify()


def steps():
    """The calls that have no planner."""
    samples = Samples(CPU)
    prenorm = [call for call in samples.dense() if "prenorm" in call[0]]
    quantizers = list(samples.quantizers())
    for name, (x, *_), _ in quantizers:
        if name == "linear":
            x[..., ::128] = 448 / 64  # makes its scales powers of two, so that sums are exact in any order
    return [*prenorm, *samples.scale_layouts(), *quantizers]


@each_target
@pytest.mark.parametrize("index", range(len(steps())), ids=[name for name, _, _ in steps()])
def test_generic_kernels_agree_with_the_cpu(index, target):
    def outcome():
        name, arguments, keywords = steps()[index]
        result = getattr(gemmsmith, name)(*arguments, **keywords)
        return arguments if result is None else [tensor for part in parts(result) for tensor in parts(part)]

    expected = outcome()
    with simulator.gpu(target, seed=simulator.SEED + index):
        results = outcome()
    # The GPU computes SwiGLU in another way, which changes the last bit of a scale.
    is_swiglu = steps()[index][0] == "swiglu_quantize"
    for result, right in zip(results, expected, strict=True):
        torch.testing.assert_close(result, right, rtol=2**-22 if is_swiglu and right.itemsize == 4 else 0, atol=0)


# These two come last. A new kernel that the calls do not reach needs a new one in calls.py.


@pytest.mark.parametrize("target", TARGETS)
def test_every_value_in_the_catalogue_has_run(target):
    """On some target, since the portable backend has the same code for all."""
    gemms = (source.text for source in tools.kernel_sources(target, serving_only=False) if "GemmParams" in source.text)
    lines = {line for text in gemms for line in text.partition("};")[0].splitlines()}
    catalogue = fields_of("\n".join(lines))
    assert catalogue
    assert not catalogue - fields_run


def test_every_file_of_device_code_has_run():
    files = {str(path.relative_to(simulator.ROOT)) for path in simulator.ROOT.glob("kernels/**/*.cuh")}
    assert files
    blackwell = {file for file in files if "sm100" in file or "tcgen05" in file}  # test_blackwell.py asks for these
    assert not files - blackwell - simulator.files_run()
