"""Casts, scale layouts and helpers for `torch.distributed`, under the names that DeepGEMM gives them."""

from gemmsmith.utils import dist, layout, math
from gemmsmith.utils.dist import init_dist, uneven_all_gather
from gemmsmith.utils.layout import *  # noqa: F403
from gemmsmith.utils.math import *  # noqa: F403

__all__ = ["dist", "init_dist", "layout", "math", "uneven_all_gather"]
__all__ += layout.__all__
__all__ += math.__all__
