"""`gemmsmith.utils.dist`, under DeepGEMM's name."""

from gemmsmith.utils.dist import *  # noqa: F403
