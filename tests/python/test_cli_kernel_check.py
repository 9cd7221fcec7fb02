"""CI's check of the compiled kernels fails on kernels that deserve it."""

import runpy
import struct
from pathlib import Path

import pytest

from gemmsmith._ffi import native
from gemmsmith._ffi.tools import KernelSource, kernel_sources

check = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "check_kernels.py"))

# A thousand threads have 64 registers each, and all these values are live through the loop.
HOLDS_VALUES = """
extern "C" __global__ void __launch_bounds__(1024) kernel(float* data, int steps) {
    float held[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) held[i] = data[i * 1024 + threadIdx.x];
    for (int step = 0; step < steps; ++step) {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) held[i] *= held[(i + 1) % COUNT];
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) data[i * 1024 + threadIdx.x] = held[i];
}
"""
FEW_VALUES = HOLDS_VALUES.replace("COUNT", "8")

MULTIPLIES = """
extern "C" __global__ void kernel(float* out, unsigned long long a, unsigned long long b) {
    float d[4] = {};
    asm volatile("wgmma.fence.sync.aligned;");
#pragma unroll
    for (int step = 0; step < 2; ++step) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {%0, %1, %2, %3}, %4, %5, 1, 1, 1;"
                     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(a + step), "l"(b));
        IN_FLIGHT
    }
    asm volatile("wgmma.commit_group.sync.aligned;");
    asm volatile("wgmma.wait_group.sync.aligned 0;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]));
    out[threadIdx.x] = d[0] + d[1] + d[2] + d[3];
}
"""
MOVES_DESCRIPTORS = MULTIPLIES.replace("IN_FLIGHT", "").replace("a + step", "a + step + threadIdx.x / 128")


def faults(text):
    return "\n".join(check["faults_of"](KernelSource.of(native.kernel_source("kernel", text)), "sm_90a"))


@pytest.mark.parametrize(
    ("sound", "faulty", "sign"),
    [
        (FEW_VALUES, HOLDS_VALUES.replace("COUNT", "100"), "spill stores"),
        (MULTIPLIES.replace("IN_FLIGHT", ""), MULTIPLIES.replace("IN_FLIGHT", "out[999 + step] = d[0];"), "(C75"),
        (MULTIPLIES.replace("IN_FLIGHT", ""), MULTIPLIES, "IN_FLIGHT"),
        (MULTIPLIES.replace("IN_FLIGHT", ""), MOVES_DESCRIPTORS, "R2UR"),
    ],
    ids=["spill", "serialised wgmma", "compile error", "moved descriptors"],
)
def test_the_check_tells_a_faulty_kernel_from_its_sound_twin(sound, faulty, sign):
    assert faults(sound) == ""
    assert sign in faults(faulty)


def test_a_constant_that_is_loaded_at_run_time_fails():
    kernel = """
    struct Config { int sizes[64]; };
    constexpr Config kConfig{{3, 5, 7, 11, 13, 17, 19, 23}};
    extern "C" __global__ void kernel(int* out) { out[0] /= kConfig.sizes[INDEX]; }
    """
    assert faults(kernel.replace("INDEX", "2")) == ""
    assert "loads a constant" in faults(kernel.replace("INDEX", "threadIdx.x"))


def test_a_silent_compiler_does_not_pass():
    assert check["faults_in"]("") != []
    assert check["descriptor_faults"](b"") != []
    assert check["bank_faults"](b"") != []


def test_sums_must_not_share_a_bank_with_their_partial_sums():
    def multiply_adds(first_sum):
        registers = zip(range(24, 88), range(first_sum, first_sum + 64), strict=True)
        return b"".join(struct.pack("<HBBB3xB7x", 0x7223, total, partial, 7, total) for partial, total in registers)

    assert check["bank_faults"](multiply_adds(101)) == []
    assert "64 of 64 sums" in check["bank_faults"](multiply_adds(100))[0]


def test_the_banks_of_large_fp8_tiles_are_checked():
    sources = kernel_sources("sm_90a", serving_only=True)
    checked = {source.name for source in sources if check["BOUND_BY_BANKS"].search(source.text)}
    assert {"fp8_gemm_wide_128x256_to_bf16", "m_grouped_fp8_gemm_wide_128x256_to_bf16"} <= checked
