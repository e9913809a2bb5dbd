"""The command line."""

from sweepgrad.cli.dispatch import main

__all__ = ["main"]
