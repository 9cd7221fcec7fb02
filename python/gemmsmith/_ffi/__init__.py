"""The native library: how it is loaded, how arguments reach it, and its tools. Nothing here imports PyTorch."""
