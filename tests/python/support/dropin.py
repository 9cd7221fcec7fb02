"""gemmsmith's `deep_gemm`, imported into this process."""

import importlib
import sys

from gemmsmith.plugins import DROPIN_FOLDER

sys.path.insert(0, str(DROPIN_FOLDER))
deep_gemm = importlib.import_module("deep_gemm")
assert deep_gemm.__path__ == [str(DROPIN_FOLDER / "deep_gemm")]
