"""`gemmsmith.utils.math`, under DeepGEMM's name."""

from gemmsmith.utils.math import *  # noqa: F403
