"""Batched products."""

__all__: list[str] = []
