"""Makes this folder's `deep_gemm` win even where PYTHONPATH does not. Python runs this file when it starts.

The current folder comes before PYTHONPATH, and so do the import hooks of some editable installs.
"""

# It runs in every Python that the command starts, so it imports nothing that takes time.
# ruff: noqa: PTH100, PTH120

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder

_FOLDER = os.path.dirname(os.path.abspath(__file__))


class DropinFinder:
    @staticmethod
    def find_spec(name: str, path: "Sequence[str] | None" = None, target: object = None) -> "ModuleSpec | None":
        if name.partition(".")[0] != "deep_gemm":
            return None
        return PathFinder.find_spec(name, [_FOLDER] if path is None else path)


def _run_hidden_sitecustomize() -> None:
    """Python runs only the first file of this name, and the system or the user may have another."""
    folders = [os.path.abspath(folder) for folder in sys.path]
    later = folders[folders.index(_FOLDER) :] if _FOLDER in folders else []
    spec = PathFinder.find_spec("sitecustomize", [folder for folder in later if folder != _FOLDER])
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


sys.meta_path.insert(0, DropinFinder)
_run_hidden_sitecustomize()
