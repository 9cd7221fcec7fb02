"""Helpers for checking results."""

from gemmsmith.testing.numeric import calc_diff

__all__ = ["calc_diff"]
