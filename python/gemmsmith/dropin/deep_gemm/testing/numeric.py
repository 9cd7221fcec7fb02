"""`gemmsmith.testing.numeric`, under DeepGEMM's name."""

from gemmsmith.testing.numeric import *  # noqa: F403
