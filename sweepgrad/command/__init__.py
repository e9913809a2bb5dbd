"""From a launch command as the user runs it to cells with placeholders. docs/audit.md is the manual."""

from sweepgrad.command.pasted import read

__all__ = ["read"]
