"""Read a pasted command: look at what it does, find the settings that make it so, and put placeholders there.

At the command's own layout, every placeholder comes out as what stood in its place.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sweepgrad.command import guesses, literals, ranks, settings
from sweepgrad.command.command import Command
from sweepgrad.command.guesses import Guess
from sweepgrad.command.looks import Look, Looks, Trouble
from sweepgrad.command.ranks import Ranks
from sweepgrad.command.settings import DEGREES, Setting
from sweepgrad.command.twins import Search, Twin
from sweepgrad.spec import placeholders, rewrites, source
from sweepgrad.spec.cell import INFERRED, KEYS, Cell
from sweepgrad.spec.values import counted

HALF = ("bf16", "fp16")
ADVICE = "Put {micro_batch} and {accum_steps} into the command, or point the key rewrite at their numbers in a file."


class Reading:
    def __init__(
        self,
        cells: list[Cell],
        looks: Looks,
        count_gpus: Callable[[], int],
        is_the_other: bool = False,
        will_vary: bool = False,
    ) -> None:
        """The cells share one command. It `is_the_other` if a script is held against it.

        It `will_vary` if it is to be run in further layouts, and so needs every placeholder that can be found.
        """
        self.is_the_other, self.will_vary = is_the_other, will_vary
        self.cell, self.looks = replace(cells[0], accum_steps=max(cell.accum_steps for cell in cells)), looks
        self.command = Command(self.cell, functools.cache(count_gpus))
        self.bare = self.command.put_into(self.cell, {})
        source.locate(self.bare)
        self.placed = self.bare.own_placeholders  # by the user
        unset = {key for key in INFERRED if all(getattr(cell, key) == KEYS[key].default for cell in cells)}
        self.open = {"auto": unset, "all": set(INFERRED)}.get(self.cell.infer, set(self.cell.infer.split("+")))
        self.needs_a_look = self.cell.infer != "none" and not self.placed & {"micro_batch", "effective_batch"}
        self.reads_anything = bool(self.command.launch.ranks or self.needs_a_look)
        chosen = None if "world_size" in self.open else max(cell.world_size for cell in cells)
        self.ranks = ranks.of_the_launcher(self.command, chosen)
        self.other_layouts = will_vary or "accum_steps" not in self.open or len({cell.world_size for cell in cells}) > 1
        self.keeps_its_layout = not will_vary and self.open >= {*INFERRED} - {"world_size"}
        # If so, a look at the command is a run of the cell.
        self.as_typed = self.keeps_its_layout and not self.placed and self.cell.micro_batch is None
        has_a_reference = is_the_other or all(cell.against or not cell.probe for cell in cells)
        self.needs_a_twin = not (has_a_reference and self.keeps_its_layout and "world_size" in self.open)
        if not (self.needs_a_twin or self.cell.probe) and self.ranks:  # A real run starts at once.
            self.needs_a_look = False
        self.look: Look | None = None
        self.rows: dict[str, tuple[Any, str]] = {}  # by key: its value, and where that came from
        self.notes = list(self.command.launch.notes)
        self.twin: Twin | None = None

    def of_other(self, cells: list[Cell]) -> "Reading":
        return Reading(cells, self.looks, self.command.launch.count_gpus, self.is_the_other, self.will_vary)

    def short_look(self) -> Look:
        self.ranks = self.ranks or ranks.by_looking(self.command, self.cell, self.looks, False)
        return ranks.look(self.command, self.cell, self.ranks, self.looks)

    def confirm(self, say: Callable[[str], None]) -> Trouble | None:
        """Returns what kept the script or its twin from running here, if that was its size."""
        self.ranks = self.ranks or ranks.by_looking(self.command, self.cell, self.looks, self.as_typed)
        look = self.look = ranks.look(self.command, self.cell, self.ranks, self.looks, self.as_typed)
        if look.updates:
            self.rows |= {"micro_batch": (look.sizes[0], ""), "accum_steps": (look.window, "")}
        in_fp32 = self._read_the_precision(look)
        if not look.updates:
            self.notes.append("The short run showed no update that the batch could be read from.")
            return look.trouble
        if not self.needs_a_twin:
            return None
        found, copies = self.settings_seen_in(look)
        given = self.cell.accum_steps if "accum_steps" in self.placed else None
        replicas = self.ranks.number // look.peers
        will_accumulate = self.will_vary or "accum_steps" not in self.open
        pairs = guesses.pairs(found, replicas, look.sizes, look.window, will_accumulate, given)
        if replicas * look.window == 1 < look.peers and self.keeps_its_layout:  # One process has the same batch.
            pairs.insert(0, (Guess((), "micro_batch", look.sizes[0], True), Guess((), "accum_steps", 1, True)))
        is_split = self.ranks.number * look.window > 1 or any(accum.value > 1 for _, accum in pairs[:1])
        if not (is_split or in_fp32) and self.keeps_its_layout:
            return None  # It is its own reference.
        repeated = self.ranks.changes(
            setting for setting in found if setting.origin != "default" or setting.kind in DEGREES
        )
        repeated |= self.command.without_fsdp()
        search = Search(self.command, self.cell, replicas, self.looks, look, self.other_layouts, say)
        self.twin = search.first(pairs, [repeated | in_fp32, repeated])
        if self.twin:
            self._take(self.twin, look, copies)
        elif search.failed:
            error = f': "{search.failed.error}"' if search.failed.error else "."
            self.notes.append(f"The script did not train in one process{error} See {search.failed.log}.")
        else:
            self.notes += ["No setting was found that gives one process the whole batch.", *copies[:1], ADVICE]
        if search.failed and search.failed.trouble:
            return Trouble("twin", f"One process cannot take the whole batch. {search.failed.trouble.text}")
        return None

    def settings_seen_in(self, look: Look) -> tuple[list[Setting], list[str]]:
        """Those that may be changed, and why some others may not."""
        words, roles = self.command.words, literals.roles(look.files)
        found = [
            *settings.in_command(words, look.options, roles),
            *settings.defaults(words, self.command.first_argument, look.options, roles),
        ]
        divisors, copies = dict(one for path in look.files for one in literals.divisors(path)), []
        in_files = [setting for path in look.files for setting in literals.in_file(path, roles)]
        rewritten = {
            f"{one.file}:{one.line}:{one.column}=": one.text for one in rewrites.parse(self.cell.rewrite or "")
        }
        in_files = [
            replace(one, value=text) if (text := rewritten.get(one.before, "")).isdigit() else one for one in in_files
        ]
        found = [_with_its_source(setting, in_files) for setting in found]
        for setting in in_files:
            if setting.number > 1 and setting.number in divisors and setting.kind in ("batch", "accum"):
                copies.append(f"{divisors[setting.number]} may hold a copy of {setting.shown()}.")
            else:
                found.append(setting)
        return found, copies

    def _read_the_precision(self, look: Look) -> dict[Setting, str]:
        """The placeholders for the words that choose it."""
        words = list(settings.precisions(self.command.words))
        low = [(setting, named, text) for setting, named, text in words if named != "fp32"]
        used = look.precision if look.precision in HALF else None
        amp = used or next((named for _, named, _ in low if named), "fp32")
        shown = " ".join(setting.shown() for setting, _, _ in low)
        self.rows["amp"] = (amp, shown or ("the script's own choice" if used else ""))
        if self.will_vary and not (words or used):
            return dict(settings.precisions_left_out(self.command.words, look.flags))
        if "amp" not in self.open or self.will_vary:
            return {setting: text for setting, _, text in low or words}

        def as_typed(setting: Setting, text: str) -> str:
            """Two words may name two precisions, such as the weights' and autocast's."""
            own, off = (placeholders.fill(text, {"amp": name}) for name in (amp, "fp32"))
            return text if own == setting.value else f"{{amp:fp32={off}:*={setting.value}}}"

        return {setting: as_typed(setting, text) for setting, _, text in low if used}

    def _take(self, twin: Twin, look: Look, copies: list[str]) -> None:
        batch, accum = twin.batch, twin.accum
        self.rows |= {"micro_batch": (batch.value, str(batch)), "accum_steps": (accum.value, str(accum))}
        made = f"In the short run each rank made {counted(look.window, 'backward')} in an update"
        if accum.value not in (1, look.window):
            self.notes.append(f"{made}, not {accum.value}.")
        elif accum.value != look.window:
            self.notes += [f"{made}, and no setting was found that changes that.", *copies[:1]]
        if look.precision in HALF and not any(setting.kind == "amp" for setting in twin.others):
            self.notes.append(f"No flag turns {look.precision} off, so the twin has it too. Replays are in fp32.")

    def finished(self, cell: Cell) -> Cell:
        if not self.reads_anything:
            return self.command.put_into(cell, {})
        of_the_launcher = {} if self.needs_a_look else self._launchers_precision()
        layout = self.ranks or Ranks(1, "")
        keys: dict[str, Any] = {key: value for key, (value, _) in self.rows.items()} | {"world_size": layout.number}
        peers = self.look.peers if self.look else 1
        if "micro_batch" in keys:
            keys["effective_batch"] = keys["micro_batch"] * keys["accum_steps"] * layout.number // peers
        cell = replace(cell, **{key: keys[key] for key in self.open & keys.keys()})
        if peers > 1:  # A script that splits its layers over all ranks does so on any number.
            cell = replace(
                cell, tensor_parallel=cell.world_size if peers == layout.number else min(peers, cell.world_size)
            )
        if self.twin:
            return self.command.put_into(replace(cell, gpus_shown=self.twin.gpus_shown), self.twin.changes)
        typed = settings.in_command(self.command.words)
        repeated = layout.changes(typed, "world_size" if self.placed else cell.world_size)
        return self.command.put_into(cell, repeated | of_the_launcher)

    def _launchers_precision(self) -> dict[Setting, str]:
        """Where the user has put the placeholders, the script's own arguments stay as they are."""
        for setting, named, text in settings.precisions(self.command.words[: self.command.first_argument]):
            if "amp" not in self.placed and setting.name == "ACCELERATE_MIXED_PRECISION":
                self.rows["amp"] = (named, setting.shown())
                return {setting: text}
        return {}

    def described(self) -> str:
        rows = ({"world_size": (self.ranks.number, self.ranks.why)} if self.ranks else {}) | self.rows
        lines = [f"{key:<12} {value:<5} {why}".rstrip() for key, (value, why) in rows.items()]
        if self.look and self.look.peers > 1:
            lines.append(f"{self.look.peers} ranks share each layer and each batch, by tensor parallelism.")
        if self.cell.shrunk:
            lines.insert(0, f"A small copy is audited, with {self.cell.shrunk}.")
        if self.twin and self.cell.probe and not self.cell.against:
            lines.append(f"Its twin is {self.twin}.")
        if chosen := [key for key in INFERRED[1:] if key not in self.open | self.placed and self.twin]:
            lines.append(f"The cells have your own {' and '.join(chosen)} instead.")
        title = f"The {'other ' * self.is_the_other}command was read as follows" + (
            ", and a short run bore it out:" if self.twin else ":"
        )
        return "\n  ".join([title, *lines, *self.notes])


def _with_its_source(setting: Setting, in_files: list[Setting]) -> Setting:
    """An option that the command leaves out may have been filled in from a config file."""
    if setting.origin != "default":
        return setting
    for other in in_files:
        file = other.label.partition(": ")[0]
        is_alike = settings.last_words(other.name) == settings.last_words(setting.name)
        if is_alike and other.value == setting.value and ".py:" not in file:
            return replace(setting, source=file)
    return setting
