"""For `gemmsmith doctor`: the last line says why the named server would not use the plug-in, or is empty."""

import importlib
import importlib.metadata
import os
import sys

from gemmsmith._ffi import tools
from gemmsmith.plugins._common import gpu_refusal


def obstacle(package: str) -> str | None:
    plugin = importlib.import_module(f"gemmsmith.plugins.{package}")
    if not importlib.metadata.entry_points(name="gemmsmith", value=f"{plugin.__name__}:register"):
        return "gemmsmith's entry points are not installed, as they are by pip"
    allowed = os.environ.get(variable := f"{package.upper()}_PLUGINS")
    if allowed and "gemmsmith" not in map(str.strip, allowed.split(",")):
        return f"{variable} does not list gemmsmith"
    if mismatch := plugin.mismatch():
        return str(mismatch)
    gpus = tools.gpus()
    return gpu_refusal([int(part) for part in gpus[0].capability.split(".")] if gpus else None)


if __name__ == "__main__":
    print("\n" + " ".join((obstacle(sys.argv[1]) or "").split()))
