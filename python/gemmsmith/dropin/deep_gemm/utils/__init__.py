"""`gemmsmith.utils`, and the three helpers for tests that version 1 kept here."""

from deep_gemm.testing import bench as bench
from deep_gemm.testing import calc_diff as calc_diff
from deep_gemm.utils._version1 import bench_kineto as bench_kineto
from deep_gemm.utils.dist import init_dist as init_dist
from deep_gemm.utils.dist import uneven_all_gather as uneven_all_gather
from deep_gemm.utils.layout import *  # noqa: F403
from deep_gemm.utils.math import *  # noqa: F403
