"""Find the changes that turn a command into its twin, by trying each guess in one process.

A guess is taken only once the twin was seen to hold the same examples in an update, in fewer micro-batches. That is
what keeps a wrong guess from becoming a verdict.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from sweepgrad.command.command import Command
from sweepgrad.command.guesses import Guess, Pair
from sweepgrad.command.looks import Look, Looks
from sweepgrad.command.settings import Setting
from sweepgrad.spec import placeholders
from sweepgrad.spec.cell import Cell

MOST_TRIALS = 12  # Each is a run of the script.
ALONE = {"world_size": 1, "tensor_parallel": 1, "nodes": 1}
LONGEST_LINE = 70  # of changes. More get a line each.


@dataclass(frozen=True)
class Twin:
    batch: Guess
    accum: Guess
    ranks: int  # of the command, with those that share a batch as one
    others: dict[Setting, str]
    gpus_shown: int | None
    has_peers: bool = False

    @property
    def examples(self) -> int:
        return self.batch.value * self.accum.value * self.ranks

    @property
    def changes(self) -> dict[Setting, str]:
        own = self.batch.changes | self.accum.changes
        if self.has_peers:
            own = {setting: text.replace("world_size", "world_size/tensor_parallel") for setting, text in own.items()}
        return own | self.others

    def __str__(self) -> str:
        keys = {"micro_batch": self.examples, "accum_steps": 1, "amp": "fp32"} | ALONE
        texts = {setting: placeholders.fill(text, keys) for setting, text in self.changes.items()}
        changed = [s.shown(text) if text else f"no {s.value}" for s, text in texts.items() if s.value != text]
        gap = " " if len(", ".join(changed)) < LONGEST_LINE else "\n    "
        return f"one process with{gap}{f',{gap}'.join(changed)}" if changed else "the same command in one process"


@dataclass
class Search:
    command: Command
    cell: Cell
    ranks: int
    looks: Looks
    seen: Look  # of the command as it stands
    other_layouts: bool  # Some cell will split the batch in another way than the command does.
    say: Callable[[str], None]
    failed: Look | None = None  # the first trial, if none has trained

    def first(self, pairs: Sequence[Pair], others: Sequence[dict[Setting, str]]) -> Twin | None:
        """`others` are the changes beside the batch's, best first: a script may not take our spelling of fp32."""
        shown = dict.fromkeys(
            [self.cell.gpus_shown, self.cell.gpus_shown or self.ranks * self.seen.peers]
        )  # It may insist on its GPUs.
        ways = [(changes, number) for changes in others for number in shown]
        trained, budget = False, len(self.looks) + MOST_TRIALS
        for batch, accum in pairs:
            for way in ways:
                if len(self.looks) >= budget:
                    return None
                twin = Twin(batch, accum, self.ranks, *way, has_peers=self.seen.peers > 1)
                # The first guess is nearly always right if the names bear it out, and is then the reference's run.
                is_first = budget == len(self.looks) + MOST_TRIALS
                if is_first:
                    self.say("Running it in one process, with the whole batch.")
                trial = self._try(twin, accum_steps=1, whole=is_first and batch.is_likely and accum.is_likely)
                trained = trained or bool(trial.updates)
                self.failed = None if trained else self.failed or trial
                if trial.trouble and self.failed:
                    self.failed = trial
                    return None
                if trial.updates:
                    if self._bears_out(twin, trial):
                        return twin
                    ways = [way]
                    break
        return None

    def _try(self, twin: Twin, accum_steps: int, whole: bool = False, without: Guess | None = None) -> Look:
        cell = replace(self.cell, world_size=1, accum_steps=accum_steps, amp="fp32", gpus_shown=twin.gpus_shown)
        cell = replace(cell, effective_batch=twin.examples, micro_batch=None, tensor_parallel=1)
        changes = {
            setting: text for setting, text in twin.changes.items() if not (without and setting in without.settings)
        }
        return self.looks.at(self.command.put_into(cell, changes), whole)

    def _each_number_acts(self, twin: Twin, accum_steps: int, trial: Look) -> bool:
        """A depth or a seed may equal the batch by chance, while the script works its layout out from other numbers.
        So a number whose name says nothing must change the layout when it alone is left as it was.
        """
        keys = {"micro_batch": twin.examples // accum_steps, "accum_steps": accum_steps} | ALONE
        for guess in (twin.batch, twin.accum):
            if any(
                s.kind == "unnamed" and placeholders.fill(text, keys) != s.value for s, text in guess.changes.items()
            ):
                other = self._try(twin, accum_steps, without=guess)
                if other.holds_as_many_as(trial) and other.window == trial.window:
                    return False
        return True

    def _bears_out(self, twin: Twin, trial: Look) -> bool:
        batch, accum, seen = twin.batch, twin.accum, self.seen
        if not trial.holds_as_many_as(seen):
            # The command plainly asks for more accumulation than the script did. That is for the audit to report.
            is_plain = batch.seen and batch.formula == "micro_batch" and accum.is_plain and accum.value > seen.window
            return is_plain and (trial.window, trial.examples) == (1, twin.examples)
        # A script that splits a batch by itself keeps its examples, whichever number was changed.
        if trial.window > seen.window or (accum.value > 1 and trial.window == seen.window > 1):
            return False
        if not self._each_number_acts(twin, 1, trial):
            return False
        if not accum.settings or (seen.window > 1 and not self.other_layouts):
            return True
        if twin.examples % 2:  # It cannot be tried in halves, so only its name speaks for a setting that did nothing.
            return seen.window > 1 or accum.settings[0].kind != "unnamed"
        halves = self._try(twin, accum_steps=2)  # So far, other meanings would have looked the same.
        return (
            halves.holds_as_many_as(seen) and halves.window > trial.window and self._each_number_acts(twin, 2, halves)
        )
