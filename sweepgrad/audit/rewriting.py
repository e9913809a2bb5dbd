"""Let a run read a file of the user's with another number in it."""

from collections.abc import Callable

from sweepgrad.spec.cell import Cell


def install(cell: Cell, fact: Callable[..., None]) -> None:
    """`cell` is the layout that this run has: the twin's, if it is one."""
