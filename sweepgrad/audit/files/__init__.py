"""Give each run of a script a view of the files of its own, so that the user's files stay as they are."""

import os
from collections.abc import Callable

from sweepgrad.audit.files import native, processes, replacing
from sweepgrad.audit.files.imports import AfterImport
from sweepgrad.audit.files.shared import Shared
from sweepgrad.audit.files.survey import Survey
from sweepgrad.audit.files.view import View
from sweepgrad.folder.round import Round
from sweepgrad.folder.store import CellFolder
from sweepgrad.ledger import Seen
from sweepgrad.spec.cell import Cell


def protect(
    cell: Cell, folder: CellFolder, round: Round, replay: str | None, fact: Callable[..., None]
) -> Callable[[], None]:
    """Called in each rank before the script starts. What it returns is called once the script has ended."""
    if cell.files == "in_place" and not replay:
        return lambda: None
    workdir = os.getcwd()
    shared = Shared(workdir, own=(folder.path, round.path), tag=round.tag)
    survey = Survey(workdir, cell.command(), shared)
    enter(View(folder.script_files(replay is not None), workdir, shared))

    def look() -> None:
        if warning := survey.warning():
            fact(Seen.UNGUARDED, warning)

    return look


def enter(view: View) -> None:
    """For the rest of this process's life, and in the workers that it starts."""
    imports = AfterImport()
    replacing.install(view)
    native.install(view, imports)
    processes.install(view, imports, enter)
