"""Scale layouts."""

__all__: list[str] = []
