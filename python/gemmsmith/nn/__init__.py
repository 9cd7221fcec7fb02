"""Layers for PyTorch. This package imports PyTorch, so `gemmsmith` loads it on first use."""

from torch.nn.modules.module import register_module_module_registration_hook

from gemmsmith.nn._convert import ConversionReport, convert
from gemmsmith.nn._experts import Experts
from gemmsmith.nn._linear import Linear
from gemmsmith.nn._load import load_checkpoint
from gemmsmith.nn._peft import unfreeze_modules_to_save
from gemmsmith.nn._pretrained import from_pretrained
from gemmsmith.nn._weight import QuantizedWeight
from gemmsmith.nn._weight_cache import cache_quantized_weights

__all__ = [
    "ConversionReport",
    "Experts",
    "Linear",
    "QuantizedWeight",
    "cache_quantized_weights",
    "convert",
    "from_pretrained",
    "load_checkpoint",
]

register_module_module_registration_hook(unfreeze_modules_to_save)
