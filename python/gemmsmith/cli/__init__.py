"""The `gemmsmith` command. Nothing in this package is public API."""

from gemmsmith.cli.app import main

__all__ = ["main"]
