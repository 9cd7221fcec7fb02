"""What transformers' `from_pretrained` makes of an FP8 checkpoint.

Without an FP8 GPU it dequantises each `weight` that has a `weight_scale_inv`. With one, it builds an FP8 layer in the
place of each linear layer and each `experts` that `modules_to_not_convert` does not name. Neither way is checked.
"""

import copy
import functools
import inspect
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import Module

from gemmsmith._ops.quantize import WEIGHT_BLOCK
from gemmsmith.nn._eligibility import computes_swiglu, is_experts
from gemmsmith.nn._experts import EXPERT_WEIGHTS, Experts
from gemmsmith.nn._families import gate_of, stores_transposed
from gemmsmith.nn._kept import fp32_patterns, is_kept_in_fp32
from gemmsmith.nn._linear import Linear

_ROW_ALIGNMENT = 16  # of the FP8 kernels that transformers calls


def has_whole_blocks(shape: Sequence[int]) -> bool:
    """Dequantising divides a matrix evenly among its scales, and the GPU's kernels take only whole blocks along K."""
    rows, columns = shape[-2:]
    return rows % (WEIGHT_BLOCK[0] if rows > WEIGHT_BLOCK[0] else _ROW_ALIGNMENT) == 0 == columns % WEIGHT_BLOCK[1]


class Reader:
    """The model that loading starts from: one of `model`'s class and config, with none of its later changes."""

    def __init__(self, model: Any) -> None:
        try:
            with torch.device("meta"):
                self._model = type(model)(copy.deepcopy(model.config))
        except Exception:  # a user's class may take further arguments, or need real tensors
            self._model = model
        self._modules: dict[str, Any] = dict(self._model.named_modules(remove_duplicate=False))
        self._fp32 = fp32_patterns([self._model])
        tied = getattr(self._model, "all_tied_weights_keys", None)
        self._tied = {*(tied or {}), *(tied or {}).values()}
        self._replaces_experts = tied is not None  # both came with transformers 5

    def replaceable(self) -> list[str]:
        """The modules that become FP8 layers unless they are excluded."""
        return [
            name
            for name, module in self._modules.items()
            if isinstance(module, torch.nn.Linear) or (self._replaces_experts and name.endswith(".experts"))
        ]

    def obstacle(self, name: str, shapes: dict[str, torch.Size]) -> str | None:
        """Why no FP8 layer would be built to take the weights of these shapes. None if one would."""
        module = self._modules.get(name)
        if any(is_kept_in_fp32(f"{name}.{weight}", self._fp32) for weight in shapes):
            return "transformers keeps it in FP32"
        if any(f"{name}.{weight}" in self._tied for weight in shapes):
            return "transformers ties its weight to another"
        if module is None:
            is_built = False
        elif "weight" in shapes:
            is_built = type(module) in (torch.nn.Linear, Linear) or type(module).__name__ == "FP8Linear"
        else:
            is_built = name.endswith(".experts") and is_experts(module) and self._builds_experts(module, shapes)
        return None if is_built else "transformers has no FP8 layer for it"

    def reads_weight(self, name: str) -> bool:
        """Whether a module above the layer takes its weight, which in transformers' own FP8 layers has no scales."""
        path = name.split(".")
        attribute = next((part for part in reversed(path) if not part.isdigit()), "")
        holders: set[Any] = {type(self._modules[".".join(path[:depth])]) for depth in range(len(path))}
        return any(attribute in _attributes_whose_weight_is_read(holder) for holder in holders)

    def _builds_experts(self, module: Module, shapes: dict[str, torch.Size]) -> bool:
        """transformers takes their sizes and activation from config fields that some families name otherwise."""
        from transformers.integrations.finegrained_fp8 import FP8Experts

        if stores_transposed(module) or getattr(module, "has_bias", False) or set(shapes) != set(EXPERT_WEIGHTS):
            return False
        config = getattr(module, "config", self._model.config.get_text_config())
        try:
            with torch.device("meta"):
                built = FP8Experts(config, block_size=WEIGHT_BLOCK)
        except (AttributeError, KeyError, TypeError):
            return False
        if isinstance(module, Experts):
            is_alike = computes_swiglu(built)
        else:
            is_alike = hasattr(module, "_apply_gate") and gate_of(built) == gate_of(module) is not None
        return is_alike and all(getattr(built, weight).shape == shapes.get(weight) for weight in EXPERT_WEIGHTS)


# As in `self.dt_proj.weight @ x` or `x.to(self.heads[0].weight.dtype)`.
_WEIGHT_READ = re.compile(r"(\w+)(?:\[[^\]]*\])?\.weight\b(?!\.(?:device|shape|size)\b)")


@functools.cache
def _attributes_whose_weight_is_read(holder: type) -> frozenset[str]:
    """Searches the source of the class's methods. A false match only makes a checkpoint larger."""
    found: set[str] = set()
    for base in holder.__mro__:
        if base.__module__.startswith(("torch.", "transformers.")) and ".models." not in base.__module__:
            continue
        for name, member in vars(base).items():
            method = member.fget if isinstance(member, property) else member
            if inspect.isfunction(method) and not re.search("init_|tie_|resize_", name):
                try:
                    found.update(_WEIGHT_READ.findall(inspect.getsource(method)))
                except OSError:  # defined at a prompt
                    continue
    return frozenset(found)
