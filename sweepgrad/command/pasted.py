"""Read each pasted command of a request: unwrap it, make it fit, and find its layout."""

import functools
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from sweepgrad.command import flags
from sweepgrad.command.looks import Looks
from sweepgrad.command.reading import Reading
from sweepgrad.command.shrinking import Shrinking
from sweepgrad.command.unwrapping import Unwrapping
from sweepgrad.errors import BadInput
from sweepgrad.folder.store import Store
from sweepgrad.spec import reach, values
from sweepgrad.spec.cell import INFERRED, KEYS, OF_A_COMMAND, OF_A_TRAINING, Cell
from sweepgrad.spec.launchers import LocalKeys
from sweepgrad.spec.request import Request


def is_to_be_read(request: Request) -> bool:
    return any(
        cell.has_commands_to_read or cell.script_args or flags.keys_to_place(cell, request) for cell in request.cells
    )


def read(request: Request, looks: Looks, count_gpus: Callable[[], int], say: Callable[[str], None]) -> Request:
    """The same request, with no pasted command left in it. A dry run reads only the launcher's part."""
    count_gpus, seconds = functools.cache(count_gpus), request.options.hang_timeout_s
    tell = functools.cache(lambda text: say(request.secrets.message(text)))  # Many commands read alike.
    filled = list(map(flags.with_its_placeholders_filled, request.cells))
    with (
        tempfile.TemporaryDirectory() if request.options.dry_run else nullcontext(Store(request.folder).looks) as folder
    ):
        unwrap = Unwrapping(Path(folder), seconds, count_gpus, say)
        cells = [unwrap(cell) if cell.has_commands_to_read else cell for cell, _ in filled]
        reader = _Reader(replace(request, cells=cells), looks, count_gpus, tell)
        return reader.read({name for _, used in filled for name in used}, unwrap)


class _Reader:
    def __init__(
        self, request: Request, looks: Looks, count_gpus: Callable[[], int], say: Callable[[str], None]
    ) -> None:
        self.request, self.looks, self.count_gpus, self.say = request, looks, count_gpus, say
        self.is_local = isinstance(request.launcher, LocalKeys)

    def read(self, used: set[str], unwrap: Unwrapping) -> Request:
        """`used` are the `script_args` that have filled a placeholder."""
        cells, looks = list(self.request.cells), self.looks
        # All are checked before any runs.
        bare = [self._reading(some).bare for some in _alike(cells, lambda cell: cell.is_pasted).values()]
        others = {cell.against: _the_other(cell, looks, self.count_gpus, unwrap) for cell in cells if cell.against}
        looks.two_commands = [*bare, *(reading.bare for reading in others.values())] if others else []
        problems = reach.problems(cells, spared=(*INFERRED, "micro_batch", *OF_A_TRAINING))
        for some in _alike(cells, lambda cell: cell.script is not None).values():
            own = list(some.values()) if problems else self._on_the_machine_as_it_is(list(some.values()))
            for number, cell in zip(some, self._with_flags(own, used, problems), strict=True):
                cells[number] = cell
        for typed, reading in others.items():
            others[typed] = reading.of_other(self._with_flags([reading.cell], used, problems))
        if problems:
            raise BadInput(self.request.secrets.message("\n".join(dict.fromkeys(problems))))
        audited = list(cells)
        for some in _alike(cells, lambda cell: cell.is_pasted).values():
            reading = self._reading(some)
            for number, cell in zip(some, self._finish(reading, list(some.values())), strict=True):
                audited[number] = cell
                cells[number] = reading.finished(cells[number]) if cell.is_plain else cell  # It is never shrunk.
        if any(cell.against and cell.size == "small" for cell in cells):  # The other command's model must be as small.
            others = {typed: one.of_other([replace(one.cell, size="small")]) for typed, one in others.items()}
        read_others = {typed: self._finish(reading, [reading.cell])[0] for typed, reading in others.items()}
        return replace(self.request, cells=cells, others=read_others, audited=audited, pasted=self.request.cells)

    def _reading(self, some: dict[int, Cell]) -> Reading:
        return Reading(list(some.values()), self.looks, self.count_gpus, will_vary=self.request.will_vary)

    def _on_the_machine_as_it_is(self, cells: list[Cell]) -> list[Cell]:
        """Where the results count, CPUs stand in for GPUs only if the script does not train without."""
        request, first = self.request, cells[0]
        counts = (first.is_plain or request.will_vary) and first.is_pasted and first.stand_in
        has_gpus = self.count_gpus() if self.is_local else getattr(request.launcher, "gpus_per_node", 0)
        if not counts or "stand_in" in request.given or request.options.dry_run or (has_gpus and first.device != "cpu"):
            return cells
        self.say("Running the script, to see its layout.")
        without = [replace(cell, stand_in=False) for cell in cells]
        reading = Reading(without, self.looks, self.count_gpus)
        look = reading.short_look()
        return without if look.trained and reading.ranks and reading.ranks.number == max(look.joined, 1) else cells

    def _with_flags(self, cells: list[Cell], used: set[str], problems: list[str]) -> list[Cell]:
        names = dict.fromkeys(name for cell in cells for name in values.leaves(cell.script_args) if name not in used)
        keys = dict.fromkeys(key for cell in cells for key in flags.keys_to_place(cell, self.request))
        if not (names or keys):
            return cells
        if not self.request.options.dry_run:
            self.say("Running the script, to see its layout.")
        first = flags.Flags(list(cells), self.looks, self.count_gpus, self.request.options.dry_run)
        others, cells = first.place_in_the_command(list(names)), first.cells
        problems += first.problems
        lines = first.lines
        for some in _alike(cells, lambda cell: True).values():  # Each command may read other files.
            rest = flags.Flags(list(some.values()), self.looks, self.count_gpus, self.request.options.dry_run)
            rest.arguments = dict(first.arguments)
            placed = rest.place_the_rest(others, list(keys), "script_args" in self.request.interpolated)
            for number, cell in zip(some, placed, strict=True):
                cells[number] = cell
            problems += rest.problems
            lines += rest.lines
            if rest.problems:
                break
        if lines and not problems:
            self.say("\n  ".join(["Its flags were found as follows:", *dict.fromkeys(lines)]))
        return cells

    def _finish(self, reading: Reading, cells: list[Cell]) -> list[Cell]:
        if reading.needs_a_look and not self.request.options.dry_run:
            self.say(f"Running the {'other command' if reading.is_the_other else 'script'}, to see its layout.")
            gpus = self.count_gpus() if self.is_local else None
            reading, cells = Shrinking(reading, cells, gpus, self.say).confirm()
        elif reading.needs_a_look:
            reading.notes.append("The rest is read from a short run of the script, and a dry run starts none.")
        finished = [reading.finished(cell) for cell in cells]
        if reading.look and reading.as_typed:
            reading.looks.stands_for(reading.look, finished[0])
        if reading.reads_anything:
            self.say(reading.described())
        return finished


def _alike(cells: list[Cell], is_wanted: Callable[[Cell], bool]) -> dict[object, dict[int, Cell]]:
    """The cells of each command, by their places."""
    found: dict[object, dict[int, Cell]] = {}
    for number, cell in enumerate(cells):
        if is_wanted(cell):
            command = (cell.script, cell.rewrite, cell.infer, cell.python, cell.workdir, cell.prepared, cell.size)
            found.setdefault(command, {})[number] = cell
    return found


def _the_other(cell: Cell, looks: Looks, count_gpus: Callable[[], int], unwrap: Unwrapping) -> "Reading":
    """Of the command that `cell` is held against, which runs as it was typed."""
    own: dict[str, Any] = {key: KEYS[key].default for key in (*OF_A_COMMAND, "against", "resume_with", "micro_batch")}
    try:
        other = unwrap(replace(replace(cell, **own), script=cell.against, infer="all"))
        return Reading([other], looks, count_gpus, is_the_other=True)
    except BadInput as error:
        text = str(error)
        raise BadInput(text.replace("script=", "against=") if "script=" in text else f"against: {text}") from None
