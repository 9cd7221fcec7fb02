"""The other tests fail when the model is wrong. Each fault here is compiled into a copy of the simulator."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import simulator

HERE = Path(__file__).parent
pytestmark = pytest.mark.wide

HOPPER = "test_kernels.py::test_mainloops[fp8-sm_90a]"
PORTABLE = "test_kernels.py::test_mainloops[bf16-sm_80]"
ORACLES = "test_oracles.py"

# The file in model/, its text, the wrong text, and the tests that must notice.
FAULTS = {
    "TMA does not swizzle": ("instructions/bulk_copies.cpp", "spread, swizzle_bytes)", "spread, 16)", HOPPER),
    "TMA counts padded FP4": ("instructions/bulk_copies.cpp", "-i64{box->bytes}", "-i64(target.bytes)", ORACLES),
    "wgmma always adds": ("instructions/wgmma.cpp", "warp[adds][0] % 2 == 1", "adds != kSink", HOPPER),
    "MN-major offsets swap": ("instructions/matrices.cpp", "span > kChunkBytes", "span == kChunkBytes", ORACLES),
    "FP4 halves swap": ("instructions/matrices.cpp", "index % 2 * 4, 4", "4 - index % 2 * 4, 4", ORACLES),
    "ldmatrix transposes": ("instructions/mma.cpp", 'decoder.take("trans")', '!decoder.take("trans")', PORTABLE),
    "cp.async waits for too few": (
        "instructions/small_copies.cpp",
        "[lane] < committed",
        "[lane] + 1 < committed",
        PORTABLE,
    ),
    "the parity is inverted": ("instructions/barriers.cpp", "phase % 2 != warp", "phase % 2 == warp", HOPPER),
    "the scale id is ignored": ("instructions/tcgen05.cpp", "which == 0 ? 29 : 4, 2)", "which, 0)", ORACLES),
    "64 rows are dense": ("instructions/tcgen05.cpp", "row / 16 * 32 + row % 16", "row", ORACLES),
    "a pair reads one b": ("instructions/tcgen05.cpp", "*ctas[half]", "*cta", ORACLES),
    "addresses have no rank": ("machine.cpp", "cta.rank << kRankShift |", "", HOPPER),
    "ties round away": ("numbers.cpp", "std::nearbyint(value)", "std::round(value)", "test_instructions.py"),
    "reads are forgotten": ("ordering.cpp", "check(word.read, access, clock, offset);", "", "test_planted_faults.py"),
    "every CTA is resident": ("scheduler.cpp", "grid.launch.resident_clusters", "~0U", "test_model.py"),
    "copies end early": ("scheduler.cpp", "seed % 4 == 3", "seed % 4 < 4", "test_model.py"),
}


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    root = tmp_path_factory.mktemp("copy")
    folder = shutil.copytree(HERE, root / "tests" / "simulator")
    for shared in ("src", "tests/cpp"):
        (root / shared).symlink_to(simulator.ROOT / shared)
    subprocess.run(["cmake", "-S", folder, "-B", folder / "build"], check=True)
    (simulator.BUILD / "kernels").mkdir(exist_ok=True)
    (folder / "build" / "kernels").symlink_to(simulator.BUILD / "kernels")
    return folder


@pytest.mark.parametrize(("file", "right", "wrong", "tests"), FAULTS.values(), ids=FAULTS)
def test_it_is_noticed(copy, file, right, wrong, tests):
    text = (HERE / "model" / file).read_text()
    assert text.count(right) == 1
    try:
        (copy / "model" / file).write_text(text.replace(right, wrong))
        subprocess.run(["cmake", "--build", copy / "build"], check=True)
    finally:
        (copy / "model" / file).write_text(text)
    environment = os.environ | {"SIMULATOR_BUILD": str(copy / "build"), "GEMMSMITH_NVRTC": str(simulator.NVRTC.parent)}
    done = subprocess.run([sys.executable, "-m", "pytest", "-qx", "--tb=line", f"{HERE}/{tests}"], env=environment)
    assert done.returncode == pytest.ExitCode.TESTS_FAILED
