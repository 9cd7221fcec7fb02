"""DeepGEMM's Python interface, served by gemmsmith. `gemmsmith dropin` puts this package on PYTHONPATH.

Callers probe it with `hasattr` and `inspect.signature`, so a name or a visible parameter promises the feature.
"""

from deep_gemm import (
    _C,
    epilogue as epilogue,
    legacy as legacy,
    locality_domain as locality_domain,
    mega as mega,
    testing as testing,
)
from deep_gemm._C import *  # noqa: F403
from deep_gemm._compile_mode import get_compile_mode as get_compile_mode, set_compile_mode as set_compile_mode
from deep_gemm._version1 import *  # noqa: F403
from deep_gemm.locality_domain import *  # noqa: F403
from deep_gemm.mega import *  # noqa: F403
from deep_gemm.utils import *  # noqa: F403

__version__ = "2.8.2"

_C.init(library_root=None)
