"""Helpers for checking and timing results."""

from gemmsmith.testing.bench import bench, bench_kineto, empty_suppress, suppress_stdout_stderr
from gemmsmith.testing.numeric import assert_bitwise_equal, calc_diff, count_bytes
from gemmsmith.testing.utils import get_arch_major, ignore_env, test_filter

__all__ = [
    "assert_bitwise_equal",
    "bench",
    "bench_kineto",
    "calc_diff",
    "count_bytes",
    "empty_suppress",
    "get_arch_major",
    "ignore_env",
    "suppress_stdout_stderr",
    "test_filter",
]
