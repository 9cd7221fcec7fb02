"""The attention indexer."""

__all__: list[str] = []
