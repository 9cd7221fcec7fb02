"""The cuBLASLt wrappers."""

__all__: list[str] = []
