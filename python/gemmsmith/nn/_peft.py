"""Lets PEFT train the layers in its `modules_to_save`, such as a classifier.

PEFT copies each into a `ModuleDict` of that name and trains the copy's parameters. A frozen weight is no parameter.
"""

from torch.nn import Module, ModuleDict

from gemmsmith.nn._linear import Linear

_MARK = "_gemmsmith_unfreezes"


def unfreeze_modules_to_save(parent: Module, name: str, child: Module | None) -> None:
    """The hook that PyTorch calls whenever any module registers a submodule."""
    if name == "modules_to_save" and isinstance(child, ModuleDict):
        vars(child)[_MARK] = True
    elif _MARK in vars(parent) and child is not None:
        for layer in child.modules():
            if isinstance(layer, Linear) and layer.frozen:
                layer.unfreeze(layer.weight.dtype)
