"""Layers for PyTorch. This package imports PyTorch, so `gemmsmith` loads it on first use."""

from gemmsmith.nn._convert import ConversionReport, convert
from gemmsmith.nn._experts import Experts
from gemmsmith.nn._linear import Linear
from gemmsmith.nn._load import load_checkpoint
from gemmsmith.nn._weight import QuantizedWeight

__all__ = ["ConversionReport", "Experts", "Linear", "QuantizedWeight", "convert", "load_checkpoint"]
