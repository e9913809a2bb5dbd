"""Read each pasted command of a request: unwrap it, make it fit, and find its layout."""

import functools
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweepgrad.command.looks import Looks
from sweepgrad.command.reading import Reading
from sweepgrad.command.shrinking import Shrinking
from sweepgrad.command.unwrapping import Unwrapping
from sweepgrad.errors import BadInput
from sweepgrad.folder.store import Store
from sweepgrad.spec.cell import KEYS, OF_A_COMMAND, Cell
from sweepgrad.spec.launchers import LocalKeys
from sweepgrad.spec.request import Request


def read(request: Request, looks: Looks, count_gpus: Callable[[], int], say: Callable[[str], None]) -> Request:
    """The same request, with no pasted command left in it. A dry run reads only the launcher's part."""
    count_gpus, seconds = functools.cache(count_gpus), request.options.hang_timeout_s
    with (
        tempfile.TemporaryDirectory() if request.options.dry_run else nullcontext(Store(request.folder).looks) as folder
    ):
        unwrap = Unwrapping(Path(folder), seconds, count_gpus, say)
        request = replace(
            request, cells=[unwrap(cell) if cell.has_commands_to_read else cell for cell in request.cells]
        )
        return _read(request, looks, count_gpus, say, unwrap)


def _read(
    request: Request, looks: Looks, count_gpus: Callable[[], int], say: Callable[[str], None], unwrap: Unwrapping
) -> Request:
    cells = list(request.cells)
    alike: dict[object, list[int]] = {}
    for number, cell in enumerate(cells):
        if cell.is_pasted:
            alike.setdefault(
                (cell.script, cell.rewrite, cell.infer, cell.python, cell.workdir, cell.prepared, cell.size), []
            ).append(number)
    # All are checked before any runs.
    readings = [Reading([cells[number] for number in numbers], looks, count_gpus) for numbers in alike.values()]
    others = {cell.against: _the_other(cell, looks, count_gpus, unwrap) for cell in cells if cell.against}
    looks.two_commands = [reading.bare for reading in (*readings, *others.values())] if others else []
    for reading, numbers in zip(readings, alike.values(), strict=True):
        for number, cell in zip(numbers, _finish(reading, [cells[n] for n in numbers], request, say), strict=True):
            cells[number] = cell
    if any(cell.against and cell.size == "small" for cell in cells):  # The other command's model must be as small.
        others = {typed: one.of_other([replace(one.cell, size="small")]) for typed, one in others.items()}
    read_others = {typed: _finish(reading, [reading.cell], request, say)[0] for typed, reading in others.items()}
    return replace(request, cells=cells, others=read_others)


def _the_other(cell: Cell, looks: Looks, count_gpus: Callable[[], int], unwrap: Unwrapping) -> "Reading":
    """Of the command that `cell` is held against, which runs as it was typed."""
    own: dict[str, Any] = {key: KEYS[key].default for key in (*OF_A_COMMAND, "against", "resume_with", "micro_batch")}
    try:
        other = unwrap(replace(replace(cell, **own), script=cell.against, infer="all"))
        return Reading([other], looks, count_gpus, is_the_other=True)
    except BadInput as error:
        text = str(error)
        raise BadInput(text.replace("script=", "against=") if "script=" in text else f"against: {text}") from None


def _finish(reading: "Reading", cells: list[Cell], request: Request, say: Callable[[str], None]) -> list[Cell]:
    if reading.needs_a_look and not request.options.dry_run:
        say(f"Running the {'other command' if reading.is_the_other else 'script'}, to see its layout.")
        gpus = reading.command.launch.count_gpus() if isinstance(request.launcher, LocalKeys) else None
        reading, cells = Shrinking(reading, cells, gpus, lambda text: say(request.secrets.message(text))).confirm()
    elif reading.needs_a_look:
        reading.notes.append("The rest is read from a short run of the script, and a dry run starts none.")
    finished = [reading.finished(cell) for cell in cells]
    if reading.look and reading.as_typed:
        reading.looks.stands_for(reading.look, finished[0])
    if reading.reads_anything:
        say(request.secrets.message(reading.described()))
    return finished
