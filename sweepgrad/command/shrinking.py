"""Where a pasted command does not fit or is too slow, find a small copy that runs: first its update, then its model."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace

from sweepgrad.command import smaller
from sweepgrad.command.looks import Look, Trouble
from sweepgrad.command.reading import Reading
from sweepgrad.command.settings import DEGREES, Setting
from sweepgrad.errors import BadInput
from sweepgrad.spec.cell import INFERRED, KEYS, Cell

FEWEST_RANKS = 2
MOST_RANKS_ON_CPUS = 16
SLOW_UPDATE_S = 6  # With a slower one even after the update was shrunk, the model is shrunk too.
TRAINING_S, FEWEST_STEPS = 10, 4  # of a small copy, unless `steps` was set


class Shrinking:
    def __init__(self, real: Reading, cells: list[Cell], gpus: int | None, say: Callable[[str], None]) -> None:
        """`gpus` are this machine's, or None if the cells run on others."""
        self.real, self.cells, self.gpus, self.say = real, cells, gpus, say
        self.size = real.cell.size
        # A layout that the user chose, or that another command shares, stays.
        self.may_change = real.as_typed and "world_size" in real.open and not (real.is_the_other or real.cell.against)
        self.look = Look("")  # the latest of the real command

    def confirm(self) -> tuple[Reading, list[Cell]]:
        """Raises BadInput if nothing makes it fit."""
        trouble = self._known_at_once() or self.real.confirm(self.say)
        if trouble is None or (self.size == "full" and trouble.kind != "twin"):
            return self.real, self.cells
        self.look, slow_cells = self.real.look or self.look, None
        for micro_batch, small in self._levels(trouble):
            if (trouble.kind == "model" and trouble.ranks < self._ranks and not small) or (slow_cells and not small):
                continue
            self.say(f"{trouble.text} Trying a small copy.".strip())
            found = self._at_a_level(micro_batch, small)
            if isinstance(found, Trouble):
                trouble = found
                if trouble.kind == "copy" and small:  # It does not fail for its size.
                    break
                continue
            cells, seconds = found
            if seconds > SLOW_UPDATE_S and not small and self.size == "auto":
                slow_cells, trouble = cells, Trouble("time", f"An update still takes {seconds:.0f} s.")
                continue
            reading = self.real.of_other(cells)
            if (trouble := reading.confirm(self.say)) is None:
                return reading, cells
        if slow_cells:  # No small model ran, so the real one is judged, however slowly.
            (reading := self.real.of_other(slow_cells)).confirm(self.say)
            return reading, slow_cells
        if trouble.kind == "twin" and self.real.look:  # Faults that need no twin can still be named.
            return self.real, self.cells
        raise BadInput(self._refusal(trouble))

    @property
    def _ranks(self) -> int:
        number = self.real.ranks.number if self.real.ranks else 1
        found = self.real.settings_seen_in(self.look)[0]
        is_a_grid = any(one.kind == "peers" and 1 < one.number < number for one in found)
        return min(number, FEWEST_RANKS ** (1 + is_a_grid)) if self.may_change else number

    def _known_at_once(self) -> Trouble | None:
        ranks = self.real.ranks.number if self.real.ranks else 1
        if self.size == "full" or self.gpus is None or not self.may_change:
            return None
        if ranks > (max(self.gpus, MOST_RANKS_ON_CPUS) if self.size == "auto" else FEWEST_RANKS):
            return Trouble("ranks", f"It has {ranks} ranks.")
        return None

    def _levels(self, trouble: Trouble) -> Iterator[tuple[int | None, bool]]:
        """The examples in a micro-batch, or None for the command's own; and whether the model is small."""
        if trouble.kind == "ranks":
            yield None, self.size == "small"
        for small in {"auto": (False, True), "full": (False,), "small": (True,)}[self.size]:
            yield from ((micro_batch, small) for micro_batch in ((2, 1) if self.may_change else (None,)))

    def _at_a_level(self, micro_batch: int | None, small: bool) -> tuple[list[Cell], float] | Trouble:
        """The first way that trains as it should, and the seconds of its update."""
        found = self.real.settings_seen_in(self.look)[0]
        trouble, second_best = Trouble("copy", ""), None
        for of_the_model in smaller.models(found) if small else [{}]:
            errors: list[str | None] = []
            length = smaller.length(found, self.look.options, of_the_model)
            for of_the_update in smaller.updates(found, self._ranks, micro_batch, length) if micro_batch else [{}]:
                cells = self._with(of_the_update | of_the_model, small)
                look = self.real.of_other(cells).short_look()
                if not (of_the_update or of_the_model or self.look.files):
                    self.look = look
                if look.trouble:  # If a smaller one did fit, its error is what the user can mend.
                    return trouble if trouble.text and look.trouble.kind == "model" else look.trouble
                keeps_its_window = look.updates and (look.window > 1 or not smaller.accumulates(of_the_update))
                if keeps_its_window or look.cannot_be_judged:
                    return self._for_as_long_as_is_quick(cells, look)
                if look.updates:
                    second_best = second_best or (cells, look)
                elif look.error in errors:  # The update is not what it fails on.
                    break
                elif not trouble.text or (of_the_model and look.options):  # Its parser has let it pass.
                    trouble = Trouble("copy", f'The small copy did not train: "{look.error}" See {look.log}.')
                errors.append(look.error)
            if second_best:
                return self._for_as_long_as_is_quick(*second_best)
        return trouble

    def _with(self, changes: dict[Setting, str], small: bool) -> list[Cell]:
        ranks, shown = self.real.ranks, smaller.described(changes)
        keys: dict[str, object] = {"size": "small" if small else self.size}
        if ranks and self.may_change and not ranks.is_a_guess:
            of_the_ranks = ranks.changes(self.real.settings_seen_in(self.look)[0], self._ranks)
            shown += smaller.described({s: n for s, n in of_the_ranks.items() if s.kind in DEGREES and n != s.value})
            changes = changes | of_the_ranks
            keys["world_size"] = self._ranks
            if self._ranks < ranks.number:
                shown.insert(0, f"{self._ranks} ranks for {ranks.number}")
        if not changes and "world_size" not in keys:
            return [replace(cell, size=str(keys["size"])) for cell in self.cells]
        keys["infer"] = "+".join(key for key in INFERRED if key in self.real.open and key not in keys) or "flags"
        keys["shrunk"] = ", ".join(shown) or None
        return [replace(self.real.command.put_into(cell, changes), **keys) for cell in self.cells]  # type: ignore[arg-type]

    def _for_as_long_as_is_quick(self, cells: list[Cell], look: Look) -> tuple[list[Cell], float]:
        seconds = statistics.median([update.rows[0].seconds or 0.0 for update in look.updates[1:]] or [0.0])
        usual = KEYS["steps"].default
        steps = max(FEWEST_STEPS, int(TRAINING_S / seconds)) if seconds else usual
        if steps < usual and all(cell.steps == usual for cell in cells):
            words = f"{steps} updates for {usual}"
            cells = [replace(cell, steps=steps, shrunk=", ".join(filter(None, [cell.shrunk, words]))) for cell in cells]
        return cells, seconds

    def _refusal(self, trouble: Trouble) -> str:
        found = self.real.settings_seen_in(self.look)[0]
        flags = [one.shown() for one in found if one.kind in (*smaller.MODEL, "batch") and one.origin != "file"]
        change = f", starting with {', '.join(flags[:6])}" if flags else ""
        return (
            f"No copy of this job was found that runs here. {trouble.text} Give the script a smaller model or shorter "
            f"examples by its own flags{change}. Or audit it where it fits, with size=full."
        )
