"""Plug-ins that run a server's block-FP8 layers on `gemmsmith.linear` and `gemmsmith.moe`.

Each subpackage is named after its server's distribution, and has:

- `register()`, the entry point. The server calls it in every process, so it does nothing unless GEMMSMITH_PLUGIN is on.
- `HOOKS`, all that it relies on in the server, in the form that `moved_hooks` takes.
- `TESTED_VERSION`, the server's release that CI runs.
"""

SERVERS = {"vllm": "vLLM", "sglang": "SGLang"}
SWITCH = "GEMMSMITH_PLUGIN"
