"""From a launch command as the user runs it to cells with placeholders. docs/audit.md is the manual."""

from sweepgrad.command.pasted import is_to_be_read, read

__all__ = ["is_to_be_read", "read"]
