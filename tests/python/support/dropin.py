"""gemmsmith's `deep_gemm`, imported into this process."""

import importlib
import sys

from gemmsmith.cli.dropin import FOLDER

sys.path.insert(0, str(FOLDER))
deep_gemm = importlib.import_module("deep_gemm")
assert deep_gemm.__path__ == [str(FOLDER / "deep_gemm")]
