"""Keep a script's runs from changing the user's files."""

from collections.abc import Callable

from sweepgrad.audit.files.guard import FileGuard
from sweepgrad.folder.round import Round
from sweepgrad.folder.store import CellFolder
from sweepgrad.spec.cell import Cell


def protect(
    cell: Cell, folder: CellFolder, round: Round, replay: str | None, fact: Callable[..., None]
) -> Callable[[], None]:
    """Called in each rank before the script starts. What it returns is called once the script has ended."""
    if replay:
        FileGuard(folder.scratch, own=(folder.path.parent, round.path))
    return lambda: None
