"""Read a pasted command: look at what it does, guess which settings make it so, and try each guess in one process.

Two rules keep a wrong guess from becoming a verdict. At the command's own layout, every placeholder comes out as the
number that stood there. And a cell gets a twin only once that twin was seen to hold the same examples in an update.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from sweepgrad.driver import gpus
from sweepgrad.driver.pasted import guesses, ranks
from sweepgrad.driver.pasted.command import Command
from sweepgrad.driver.pasted.guesses import Guess
from sweepgrad.driver.pasted.looks import Look, Looks
from sweepgrad.spec import literals, placeholders, settings, source
from sweepgrad.spec.cell import INFERRED, KEYS, Cell
from sweepgrad.spec.request import Request
from sweepgrad.spec.settings import Setting
from sweepgrad.spec.values import counted

MOST_TRIALS = 6
SPLITS_THE_BATCH = {"micro_batch", "effective_batch", "accum_steps"}
NO_TWIN = "Put {micro_batch} and {accum_steps} into the command, or point the key rewrite at their numbers in a file."


def read(request: Request, looks: Looks, say: Callable[[str], None]) -> Request:
    """The same request, with no pasted command left in it. A dry run reads only the launcher's part."""
    alike: dict[object, list[int]] = {}
    for place, cell in enumerate(request.cells):
        if cell.is_pasted:
            alike.setdefault((cell.script, cell.rewrite, cell.infer), []).append(place)
    cells = list(request.cells)
    for places in alike.values():
        reading = Reading([cells[place] for place in places], looks)
        if reading.needs_a_look and not request.options.dry_run:
            say("Running the script's first updates, to see its layout.")
            reading.confirm()
        elif reading.needs_a_look:
            reading.notes.append("The rest is read from a short run of the script, and a dry run starts none.")
        for place in places:
            cells[place] = reading.finished(cells[place])
        if reading.reads_anything:
            say(request.secrets.message(reading.described()))
    return replace(request, cells=cells)


@dataclass(frozen=True)
class Twin:
    """What turns the command into its single-process run."""

    batch: Guess
    accum: Guess
    others: dict[Setting, str]
    gpus_shown: int | None

    @property
    def changes(self) -> dict[Setting, str]:
        return self.others | self.batch.changes | self.accum.changes


class Reading:
    def __init__(self, cells: list[Cell], looks: Looks) -> None:
        """The cells share one command."""
        self.cell, self.looks = cells[0], looks
        self.command = Command(self.cell, functools.cache(gpus.count))
        source.locate(bare := self.command.put_into(self.cell, {}))
        unset = {key for key in INFERRED if all(getattr(cell, key) == KEYS[key].default for cell in cells)}
        self.open = {"auto": unset, "all": set(INFERRED)}.get(self.cell.infer, set(self.cell.infer.split("+")))
        self.needs_a_look = self.cell.infer != "none" and not bare.placeholders & SPLITS_THE_BATCH
        chosen = None if "world_size" in self.open else max(cell.world_size for cell in cells)
        self.ranks = ranks.of_the_launcher(self.command, chosen)
        self.other_layouts = "accum_steps" not in self.open or len({cell.world_size for cell in cells}) > 1
        self.found = list(settings.in_command(self.command.words))
        self.rows: dict[str, tuple[Any, str]] = {}  # by key: its value, and where that came from
        self.notes = list(self.command.launch.notes)
        self.twin: Twin | None = None
        self.has_placeholders = bool(bare.placeholders & SPLITS_THE_BATCH)
        self.precisions = list(settings.precisions(self.command.words))

    def confirm(self) -> None:
        self.ranks = self.ranks or ranks.by_looking(self.command, self.cell, self.looks)
        look = ranks.look(self.command, self.cell, self.ranks, self.looks)
        if not look.updates:
            self.notes.append("The short run showed no update to read the batch from, so there is no twin.")
            return
        self._find_settings(look)
        self._read_the_precision(look)
        self.rows |= {"accum_steps": (look.window, ""), "micro_batch": (look.sizes[0], "")}
        pairs = guesses.pairs(self.found, self.ranks.number, look.sizes, look.window, "accum_steps" not in self.open)
        typed = any(accum.settings for _, accum in pairs[:1])
        if self.ranks.number * look.window == 1 and self.open >= {*INFERRED} - {"world_size"} and not typed:
            return
        self.twin = self._search(pairs, look)
        if self.twin:
            batch, accum = self.twin.batch, self.twin.accum
            self.rows |= {"accum_steps": (accum.value, str(accum)), "micro_batch": (batch.value, str(batch))}
            if accum.value != look.window:
                backwards = counted(look.window, "backward")
                whose = f"not {accum.value}" if accum.settings else "and no setting was found that changes that"
                self.notes.append(f"In the short run each rank made {backwards} in an update, {whose}.")

    def _find_settings(self, look: Look) -> None:
        words = self.command.words
        self.found = [
            *settings.in_command(words, look.options),
            *settings.defaults(words, self.command.first_argument, look.options),
        ]
        divisors = dict(found for path in look.files for found in literals.divisors(path))
        self.copied: dict[int, str] = {}
        for setting in (setting for path in look.files for setting in literals.in_file(path)):
            if setting.number > 1 and setting.number in divisors and setting.kind in ("batch", "accum"):
                self.copied[setting.number] = f"{divisors[setting.number]} may hold a copy of {setting.shown()}"
            else:
                self.found.append(setting)

    def _read_the_precision(self, look: Look) -> None:
        asked = next((named for _, named, _ in self.precisions if named not in (None, "fp32")), "fp32")
        used = look.precision if look.precision in ("bf16", "fp16") else None
        shown = " ".join(setting.shown() for setting, named, _ in self.precisions if named != "fp32")
        self.rows["amp"] = (used or asked, shown or ("the script's own choice" if used else ""))
        if not used and "amp" in self.open:  # There is nothing for the twin to turn off.
            self.precisions = []

    def _search(self, pairs: list[tuple[Guess, Guess]], look: Look) -> Twin | None:
        assert self.ranks
        repeated = self.ranks.changes(setting for setting in self.found if setting.origin != "default")
        repeated |= {
            Setting("ranks", "command", "", "", word[: -len("true")], place): "{world_size:1=false:*=true}"
            for place, word in enumerate(self.command.words)
            if word == "ACCELERATE_USE_FSDP=true"
        }
        in_fp32 = {setting: text for setting, _, text in self.precisions}
        # A script may refuse to start with one GPU in sight, or with our spelling of fp32.
        shown = dict.fromkeys([self.cell.gpus_shown, self.cell.gpus_shown or self.ranks.number])
        ways = [(others, number) for others in (repeated | in_fp32, repeated) for number in shown]
        failed, budget = None, len(self.looks) + MOST_TRIALS
        for batch, accum in pairs:
            for way in ways:
                if len(self.looks) >= budget:
                    break
                trial = self._try(twin := Twin(batch, accum, *way), accum_steps=1)
                if trial.updates:
                    ways = [way]
                    if self._agrees(twin, trial, look):
                        return twin
                    break
                failed = failed or trial
        if failed and len(ways) > 1:
            self.notes.append(f"There is no twin, as the script did not train in one process. See {failed.log}.")
        else:
            why = next(iter(self.copied.values()), "no setting was found that gives one process the whole batch")
            self.notes.append(f"There is no twin, as {why}. {NO_TWIN}")
        return None

    def _try(self, twin: Twin, accum_steps: int) -> Look:
        assert self.ranks
        batch = twin.batch.value * twin.accum.value * self.ranks.number
        layout = {"world_size": 1, "accum_steps": accum_steps, "effective_batch": batch, "micro_batch": None}
        cell = replace(self.cell, **layout, amp="fp32", gpus_shown=twin.gpus_shown)  # type: ignore[arg-type]
        return self.looks.at(self.command.put_into(cell, twin.changes))

    def _agrees(self, twin: Twin, trial: Look, look: Look) -> bool:
        assert self.ranks
        batch, accum = twin.batch, twin.accum
        whole = batch.value * accum.value * self.ranks.number
        if not trial.holds_as_many_as(look):
            # The command plainly asks for more accumulation than the script did. That is for the audit to report.
            is_plain = batch.seen and batch.formula == "micro_batch" and accum.formula == "accum_steps"
            is_typed = any(setting.origin == "command" and setting.kind == "accum" for setting in accum.settings)
            return is_plain and is_typed and accum.value > look.window and (trial.window, trial.examples) == (1, whole)
        if accum.settings and (look.window == 1 == accum.value or self.other_layouts) and whole % 2 == 0:
            halves = self._try(twin, accum_steps=2)  # So far, other meanings would have looked the same.
            return halves.holds_as_many_as(look) and halves.window > trial.window
        return True

    def finished(self, cell: Cell) -> Cell:
        number = self.ranks.number if self.ranks else 1
        keys: dict[str, Any] = {key: value for key, (value, _) in self.rows.items()} | {"world_size": number}
        if "micro_batch" in keys:
            keys["effective_batch"] = keys["micro_batch"] * keys["accum_steps"] * number
        cell = replace(cell, **{key: keys[key] for key in self.open & keys.keys()})
        if self.twin:
            return self.command.put_into(replace(cell, gpus_shown=self.twin.gpus_shown), self.twin.changes)
        if self.ranks is None or not self.reads_anything:
            return self.command.put_into(cell, {})
        typed = (setting for setting in self.found if setting.origin == "command")
        repeated = self.ranks.changes(typed, "world_size" if self.has_placeholders else cell.world_size)
        return self.command.put_into(cell, repeated)

    @property
    def reads_anything(self) -> bool:
        return bool(self.command.launch.ranks or self.needs_a_look)

    def described(self) -> str:
        rows = {"world_size": (self.ranks.number, self.ranks.why)} if self.ranks else {}
        rows |= {key: self.rows[key] for key in ("micro_batch", "accum_steps", "amp") if key in self.rows}
        lines = [f"  {key:<12} {value:<5} {why}".rstrip() for key, (value, why) in rows.items()]
        if self.twin:
            lines.append(f"  Its twin is one process with {', '.join(self._of_the_twin(self.twin))}.")
        title = "The command was read as follows" + (", and a short run bore it out:" if self.twin else ":")
        return "\n".join([title, *lines, *(f"  {note}" for note in self.notes)])

    def _of_the_twin(self, twin: Twin) -> list[str]:
        assert self.ranks
        batch = twin.batch.value * twin.accum.value * self.ranks.number
        keys = {"micro_batch": batch, "accum_steps": 1, "world_size": 1, "nodes": 1, "amp": "fp32"}
        changes = twin.batch.changes | twin.accum.changes | twin.others
        texts = {setting: placeholders.Filler("script", keys).text(text) for setting, text in changes.items()}
        return [s.shown(text) if text else f"no {s.value}" for s, text in texts.items() if s.value not in ("", text)]
