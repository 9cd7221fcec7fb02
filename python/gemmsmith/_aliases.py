"""Other names of the products."""

__all__: list[str] = []
