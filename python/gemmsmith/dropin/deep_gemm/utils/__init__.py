"""`gemmsmith.utils`, under DeepGEMM's name."""

from deep_gemm.utils.dist import init_dist as init_dist, uneven_all_gather as uneven_all_gather
from deep_gemm.utils.layout import *  # noqa: F403
from deep_gemm.utils.math import *  # noqa: F403
