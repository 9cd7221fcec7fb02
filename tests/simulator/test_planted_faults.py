"""Each fault that is planted in one of the library's kernels is reported, with the line where it shows."""

from functools import partial

import pytest
import simulator
from calls import CPU, MAINLOOPS, PERSISTENT, SMALL, SPLIT, VARIANTS
from edits import replace, without

from gemmsmith._ffi import tuning

# The target, the call, and a pattern for the fields of its plan.
WIDE = "sm_90a", partial(MAINLOOPS["fp8"], **PERSISTENT), ("family=0", "multicast=0")
PLAIN = "sm_90a", partial(MAINLOOPS["bf16"], **PERSISTENT), ("family=0", "multicast=1")
SPLIT_K = "sm_90a", partial(MAINLOOPS["fp8"], **SPLIT), ("split_k=2",)
K_GROUPED = "sm_90a", VARIANTS["k-grouped"], ()
PORTABLE = "sm_80", partial(MAINLOOPS["bf16"], **SMALL), ()

FAULTS = {
    "no wgmma wait": (WIDE, without("wgmma.wait_group"), "missing wait"),
    "a wgmma wait that leaves one more group": (PLAIN, replace(r"(wgmma.wait_group\S+) 1", r"\1 2"), "missing wait"),
    "no wgmma fence": (WIDE, without("wgmma.fence"), "missing wgmma.fence"),
    "no proxy fence": (WIDE, without("fence.proxy.async"), r"missing fence.proxy.async.*tma\.cuh.*epilogue\.cuh"),
    "no wait for a store": (WIDE, without("cp.async.bulk.wait_group"), r"missing wait.*epilogue\.cuh"),
    "no barrier after the set-up": (WIDE, without("bar.sync"), "no initialised mbarrier"),
    "no PDL wait": (WIDE, without("griddepcontrol.wait"), "written before griddepcontrol.wait"),
    "no bytes expected": (WIDE, replace(r"arrive.expect_tx(\S+ _, \[%r\d+\]), %r\d+", r"arrive\1"), "missing wait"),
    "no stage released": (WIDE, without("mbarrier.arrive.shared::cluster"), r"deadlock.*tile_loader\.cuh"),
    "scales not awaited": (
        WIDE,
        replace(r"cp.async.mbarrier.arrive.noinc(\S+)", r"mbarrier.arrive\1 _,"),
        r"missing wait.*block_scales\.cuh.*scale_loader\.cuh",
    ),
    "no registers given up": (WIDE, without("setmaxnreg.dec"), "deadlock.*setmaxnreg.inc"),
    "a stage past the end": (
        WIDE,
        replace(r"(cp.async.bulk.tensor\S+cluster\S+ \[%r\d+)", r"\1+262144"),
        "out of bounds",
    ),
    "no multicast": (PLAIN, replace(r"(multicast::cluster.*), %rs\d+", r"\1, 1"), "deadlock"),
    "no cluster barrier": (PLAIN, without("barrier.cluster"), "no initialised mbarrier"),
    "partial sums not sent": (SPLIT_K, without("st.async"), r"deadlock.*split_k\.cuh"),
    "a map not acquired": (K_GROUPED, without("fence.proxy.tensormap"), "missing fence.proxy.tensormap"),
    "no wait for copies": (PORTABLE, without("cp.async.wait_group"), r"missing wait.*pipeline\.cuh"),
    "no barrier between warps": (PORTABLE, without("bar.sync"), "race|missing wait"),
    "a store past the row": (PORTABLE, replace(r"(st.global\S+\s+\[%rd\d+)", r"\1+16"), "out of bounds.*global"),
    "an unknown modifier": (
        PORTABLE,
        replace("ldmatrix.sync", "ldmatrix.fancy.sync"),
        r"unknown instruction.*mma\.cuh",
    ),
}


@pytest.mark.parametrize(("victim", "edit", "report"), FAULTS.values(), ids=FAULTS)
def test_it_is_reported(victim, edit, report):
    target, make, fields = victim
    call = make(CPU)
    with simulator.gpu(target):
        plan = next(plan for plan in tuning.candidates(call.run) if set(fields) <= set(plan.fields.split()))

    def run_in_several_orders():  # a missing cluster barrier shows only if one CTA gets far enough ahead
        for seed in range(simulator.SEED, simulator.SEED + 4):
            with simulator.gpu(target, edit=edit, seed=seed), tuning.forced(plan.fields):
                call.run()

    with pytest.raises(RuntimeError) as failure:
        run_in_several_orders()
    failure.match(f"(?s){report}")
    failure.match(r"at kernels/\S+\.cuh:\d+")
