"""`gemmsmith.testing.bench`, under DeepGEMM's name."""

from gemmsmith.testing.bench import *  # noqa: F403
