"""The hyper-connection product."""

__all__: list[str] = []
