"""How many ranks a pasted command runs on, and the settings through which the script is told that number."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from sweepgrad.command import literals, settings
from sweepgrad.command.command import Command
from sweepgrad.command.looks import Look, Looks
from sweepgrad.command.settings import Setting
from sweepgrad.spec import source
from sweepgrad.spec.cell import Cell

MAY_START_RANKS = re.compile(rb"\bspawn\(|start_processes|\bProcess\(|_launch(er)?\(|(import|from) .*lightning")
MOST_GUESSED = 16  # A larger number under such a name is more likely something else.


@dataclass(frozen=True)
class Ranks:
    number: int
    why: str
    typed: int = 0  # the number that the script's settings hold, if it is not `number`
    nodes: int = 1
    is_a_guess: bool = False  # The script was too large to get as far as starting any.

    def changes(self, found: Iterable[Setting], ranks: object = "world_size") -> dict[Setting, str]:
        """For the settings that repeat the number. With a number for `ranks`, they give no twin."""
        total = self.typed or self.number
        texts = {
            ("nodes", self.nodes): "{nodes}",
            ("ranks", total // self.nodes): f"{{{ranks}/nodes}}" if isinstance(ranks, str) else str(ranks),
            ("ranks", total): f"{{{ranks}}}" if isinstance(ranks, str) else str(ranks),
        }
        found = [setting for setting in found if setting.number > 1]
        return {s: texts[s.kind, s.number] for s in found if (s.kind, s.number) in texts} | self._degrees(found, ranks)

    def _degrees(self, found: list[Setting], ranks: object) -> dict[Setting, str]:
        """The sizes of a mesh's dimensions. In one process each is 1, and on fewer ranks the first of a kind is 2."""
        total = self.typed or self.number
        degrees = [s for s in found if s.kind in settings.DEGREES and total % s.number == 0]
        if isinstance(ranks, str):
            return {s: f"{{{ranks}}}" if s.number == total else f"{{{ranks}:1=1:*={s.number}}}" for s in degrees}
        first = {s.kind: settings.last_words(s.name) for s in reversed(degrees)}
        return {s: "2" if first[s.kind] == settings.last_words(s.name) else "1" for s in degrees if ranks != total}


def of_the_launcher(command: Command, chosen: int | None) -> Ranks | None:
    """None if neither the user nor a launcher gives a number."""
    launch = command.launch
    if chosen is None:
        return Ranks(launch.ranks, launch.ranks_from, nodes=launch.nodes) if launch.ranks else None
    own = next((s.number for s in settings.in_command(command.words) if s.kind == "ranks" and s.number > 1), 0)
    return Ranks(chosen, "" if command.is_shrunk else "world_size, as you set it", launch.ranks or own, launch.nodes)


def look(command: Command, cell: Cell, ranks: Ranks, looks: Looks, whole: bool = False) -> Look:
    changes = ranks.changes(settings.in_command(command.words))
    cell = command.put_into(cell, changes)
    accum_steps = cell.accum_steps if "accum_steps" in cell.placeholders else 1
    return looks.at(replace(cell, world_size=ranks.number, accum_steps=accum_steps, micro_batch=1), whole)


def by_looking(command: Command, cell: Cell, looks: Looks, whole: bool) -> Ranks:
    """Under plain python, there are several only if the script starts them."""
    alone = Ranks(1, "plain python starts one process")
    candidates = list(_candidates(command, cell, alone))
    if candidates == [alone]:
        look(command, cell, alone, looks, whole)
    for ranks in candidates:
        seen = look(command, cell, ranks, looks)
        if seen.trouble:
            return replace(ranks, is_a_guess=ranks == _one_for_each_gpu(command))
        if seen.spawns and seen.joined != ranks.number:
            return Ranks(seen.joined, "the script starts that many itself")
        if seen.spawns and ranks is alone:
            several = _one_for_each_gpu(command)
            return several if look(command, cell, several, looks).joined == several.number else alone
        # A script that can run under torchrun joins any ranks that it is given, and yet would have started none.
        only_joined = ranks == _one_for_each_gpu(command) and not (seen.spawns or seen.lightning or seen.stuck)
        if (seen.joined == ranks.number and not only_joined) or (ranks is alone and seen.precision):
            return ranks
    return alone


def _candidates(command: Command, cell: Cell, alone: Ranks) -> Iterator[Ranks]:
    def named(found: Iterable[Setting]) -> list[Ranks]:
        some = (s for s in found if s.kind == "ranks" and 1 < s.number <= MOST_GUESSED)
        return [Ranks(setting.number, setting.shown()) for setting in some][:1]

    yield from named(settings.in_command(command.words))
    files = source.own_files(source.locate(command.put_into(cell, {})))
    may_start_ranks = any(MAY_START_RANKS.search(path.read_bytes()) for path in files)
    if may_start_ranks:
        yield _one_for_each_gpu(command)
    yield alone
    if may_start_ranks:
        yield from named(setting for path in files for setting in literals.in_file(path))


def _one_for_each_gpu(command: Command) -> Ranks:
    number, why = command.launch.one_for_each_gpu()
    return Ranks(number, f"the script starts {why}")
