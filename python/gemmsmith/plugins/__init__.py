"""Plug-ins that run a server's block-FP8 layers on `gemmsmith.linear` and `gemmsmith.moe`.

Each subpackage is named after its server's distribution, and has:

- `register()`, the entry point. The server calls it in every process, so it does nothing unless GEMMSMITH_PLUGIN is on.
- `mismatch()`, which says what the installed server lacks of all that the plug-in relies on, or gives None.
"""

from pathlib import Path

DROPIN_FOLDER = Path(__file__).absolute().parents[1] / "dropin"  # on PYTHONPATH, it provides `deep_gemm`
SERVERS = {"vllm": "vLLM", "sglang": "SGLang"}
SWITCH = "GEMMSMITH_PLUGIN"
