"""`gemmsmith.testing.utils`, under DeepGEMM's name."""

from gemmsmith.testing.utils import *  # noqa: F403
