"""Layers for PyTorch. This package imports PyTorch, so `gemmsmith` loads it on first use."""

from gemmsmith.nn._linear import Linear, load_checkpoint

__all__ = ["Linear", "load_checkpoint"]
