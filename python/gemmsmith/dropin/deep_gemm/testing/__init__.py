"""`gemmsmith.testing`, under DeepGEMM's name. The attribute `bench` is the function, and not its module."""

from deep_gemm.testing.bench import *  # noqa: F403
from deep_gemm.testing.numeric import *  # noqa: F403
from deep_gemm.testing.utils import *  # noqa: F403
