"""Choose a script's replays, one after another, from what the runs so far have shown. It runs in the supervisor.

Nearly every cell needs two: its own layout in fp32, and the twin that is fed from it. The rest only settle a doubt, or
find where two runs part.
"""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from sweepgrad import ledger
from sweepgrad.audit.replay import choosing
from sweepgrad.diagnosis import tolerances
from sweepgrad.diagnosis.checks.examples import steps
from sweepgrad.diagnosis.evidence import chain, of_script, optimizers, parting, precision, samples
from sweepgrad.diagnosis.evidence.comparison import Comparison
from sweepgrad.folder.plan import Entry
from sweepgrad.folder.store import CellFolder
from sweepgrad.ledger import Epoch, Fact, Kept, Ledger, Replay, Role, Seen


class Replays:
    def __init__(self, folder: CellFolder, entry: Entry, launch: Callable[[Replay], str | None]) -> None:
        """`launch` runs one, and returns its error if it did not finish."""
        self.folder, self.launch, self.ranks = folder, launch, entry.settings.world_size
        self.brief, self.accum_steps = entry.brief, entry.settings.accum_steps
        self.followed: int | None = None  # the optimizer, if there are several
        self.is_reference = entry.reference == folder.path.name
        self.has_twin = entry.reference is not None and not self.is_reference
        self._read_last: tuple[dict[str, Ledger], chain.Chain] | None = None

    def run(self) -> None:
        self._forget()
        cell = self.folder.read_ledger(self.ranks)
        if cell is None or self.brief or of_script.find_obstacle(cell, None):
            return
        cell = of_script.as_one_process(cell)
        if not self.can_compare(cell):
            return
        self.ranks, self.used, self.among = cell.processes, of_script.used_precision(cell), optimizers.stepped(cell)
        for number in self.among:
            self.followed = number if len(self.among) > 1 else None
            self.main = of_script.course(optimizers.only(cell, number, self.among), None)
            first = self._first_order(shorten=not self.is_reference and number == self.among[0])
            try:
                if self.has_twin or first.skipped_updates or self.used in precision.EPSILONS:
                    self._find_a_way_to_feed(first)
            finally:
                shutil.rmtree(self.folder.tape, ignore_errors=True)

    def can_compare(self, cell: Ledger) -> bool:
        return True

    def aligned(self, replays: dict[str, Ledger]) -> dict[str, Ledger]:
        """So that the reference's sketches mean what the cell's do."""
        return replays

    def _first_order(self, shorten: bool) -> Replay:
        order = choosing.first_order(self.main, shorten)
        return order if self.followed is None else replace(order, optimizer=self.followed, joined=self.accum_steps)

    # Ways to feed the twin

    def _find_a_way_to_feed(self, order: Replay) -> None:
        self._attempt(order)
        if self._error() and self.main.ledger.fact(Seen.HALF_BUFFER):
            keeping = replace(order, keeps_buffers=True)
            order = keeping if self._better(keeping, lambda: not self._error()) else order
        if order.skipped_updates and self._trouble_at_the_end():
            order = self._confirm_the_end(order)
        exact = self._finished().get(Role.EXACT)
        if not self.has_twin or exact is None or order.at_the_model or self._decided() or self._error():
            return
        if self._on_noise_alone():  # It is held at one value beside a loader, but drawn and handed on without one.
            self._better(choosing.without_the_loader(order), self._decided)
            return
        random_collate = any(fact.value == "in collate" for fact in exact.facts(Seen.DRAWS))
        if not (random_collate and self._better(replace(order, holds_collate=True), self._decided)):
            self._better(replace(order, at_the_model=True), self._decided)

    def _confirm_the_end(self, order: Replay) -> Replay:
        """The script may not have noticed the cut. It is at fault only if it fails with the other kind of cut too."""
        courses, error, counting = of_script.shortened(self._finished()), self._error(), replace(order, counts_on=True)
        own_length: list[Fact] = []

        def passes() -> bool:
            own_length.extend(fact for run in self._finished().values() for fact in run.facts(Seen.OWN_LENGTH))
            return not self._trouble_at_the_end()

        if self._better(counting, passes):
            return counting
        stepped = any(update.window < order.window for course in courses for update in course.updates)
        if error or not courses or (own_length and not stepped):
            in_doubt = bool(courses) and not error
            whole = replace(self._first_order(shorten=False), keeps_buffers=order.keeps_buffers)
            order = replace(whole, end_in_doubt=in_doubt, error_at_the_end=error)
            self._attempt(order)
        return order

    def _better(self, order: Replay, good: Callable[[], bool]) -> bool:
        """Tries another way, and goes back to the earlier ledgers unless it is `good`."""
        earlier = {path: path.read_bytes() for path in self._files()}
        self._attempt(order)
        if good():
            return True
        self._forget()
        for path, content in earlier.items():
            path.write_bytes(content)
        return False

    def _trouble_at_the_end(self) -> bool:
        courses = of_script.shortened(self._finished())
        if not courses or self._error():
            return True
        # Only the updates from the epoch's end on can be the cut's doing.
        course, gradients = courses[0], self._chain().gradients
        end = samples.epochs(course.updates, 0)[0][-1][0]
        first = next((found.step for found in gradients if found.outcome != "agrees"), 0)
        return first >= end - 1 > 0 or bool(course.weighed.short) or any(steps.differences(course))

    def _decided(self) -> bool:
        gradients = self._chain().gradients
        outcome = gradients[0].outcome if gradients else None
        return outcome == "differs" or (outcome == "agrees" and not self._on_noise_alone())

    def _on_noise_alone(self) -> bool:
        """The model's input had one value in all its rows, as a generator's has."""
        inputs = [rows for found in self._chain().gradients if (rows := samples.inputs(found.update))]
        return bool(inputs) and all(len(rows) > 1 and len(set(rows)) == 1 for rows in inputs)

    # The replays of one way

    def _attempt(self, order: Replay) -> None:
        self._forget()
        if not self._launch(order):
            return
        exact = self._finished()[Role.EXACT]
        fed = replace(
            order,
            passes=[epoch.number for epoch in exact.of(Epoch)] if order.passes else [],
            batches=[kept.batches for kept in exact.of(Kept)],
        )
        if self.has_twin and self._launch(replace(fed, role=Role.TWIN)):
            self._look_again(fed, fed)
            self._let_it_take_its_own_steps(fed)
        if self.used in precision.EPSILONS:
            self._measure_the_precision(fed, self.used)

    def _let_it_take_its_own_steps(self, twin: Replay) -> None:
        if chain.factor_against_the_rate(self._chain()):
            self._launch(replace(twin, role=Role.OWN_STEPS, steps=max(twin.compared), watched_until=0))

    def _look_again(self, own: Replay, twin: Replay) -> None:
        """At the gaps that chance could have made, up to the first that it could not."""
        arrows = self._chain()
        gradients, moves = _open_steps(arrows.gradients), _open_steps(arrows.moves)
        if not (gradients or moves):
            return
        last, traced = max(gradients + moves), min(gradients, default=1)
        again, twin_again = (
            replace(order, role=role, steps=last, watched_until=0, nudge=tolerances.SECOND_LOOK, traced=traced)
            for order, role in ((own, Role.EXACT_AGAIN), (twin, Role.TWIN_AGAIN))
        )
        if not (self._launch(again) and self._launch(twin_again)):
            return
        first = next((found for found in self._chain().gradients if found.outcome == "differs"), None)
        if first and not first.explained and first.update.intact and not self.main.ledger.fact(Seen.BATCH_NORM):
            self._find_where_they_part(first, replace(again, steps=first.step, traced=first.step))

    def _find_where_they_part(self, found: Comparison, order: Replay) -> None:
        self._launch(replace(order, role=Role.PIECE))
        so_far = parting.find(found, self._finished())
        if so_far.same_first and not so_far.mixes_at:
            if self.followed is None:  # With several optimizers, the twin's backwards stand for several.
                self._launch(replace(order, role=Role.LAST_PIECE))
            if parting.find(found, self._finished()).same_micro_batches:
                self._launch(replace(order, role=Role.COPIES))
        elif so_far.same_first is False and min(found.update.window, found.update.ranks) > 1 and not order.at_the_model:
            self._launch(replace(order, role=Role.SHARE))

    def _measure_the_precision(self, fed: Replay, used: str) -> None:
        compared = fed.compared[: precision.BATCHES]
        usable = [update for update in self.main.updates if update.finite] or self.main.updates[-1:]
        scales = [next((u for u in usable if u.step >= step), usable[-1]).loss_scale for step in compared]
        order = replace(fed, compared=compared, steps=compared[-1], watched_until=0)
        self._launch(replace(order, role=Role.LOW, scales=scales))
        for draw in range(1, precision.DRAWS + 1):
            if precision.of_replays(used, self._finished()).suspect:
                self._launch(replace(order, role=Role.NUDGED, nudge=precision.EPSILONS[used], draw=draw))

    # Their ledgers

    def _launch(self, order: Replay) -> bool:
        """Of a replay that did not finish, only its error is kept."""
        error, self._read_last = self.launch(order) or self._obstacle_in(order), None
        if error:
            for path in self.folder.replay_files(order.name):
                path.unlink()
            entries = (order, Fact(Seen.REPLAY_FAILED, error))
            self.folder.ledger(0, order.name).write_text("".join(ledger.encode(entry) + "\n" for entry in entries))
        return not error

    def _obstacle_in(self, order: Replay) -> str | None:
        """The further replays only repeat what these have done, or are stopped on purpose."""
        run = self.folder.read_ledger(1, order.name) if order.role in (Role.EXACT, Role.TWIN, Role.LOW) else None
        return next((fact.value for fact in run.facts(Seen.UNJUDGEABLE)), None) if run else None

    def _read(self) -> tuple[dict[str, Ledger], chain.Chain]:
        if self._read_last is None:
            every = {name: of_script.as_one_process(run) for name, run in self.folder.read_replays().items()}
            own = optimizers.replays_of(self.aligned(every), self.followed or 0, self.among)
            self._read_last = own, chain.of_replays(of_script.finished(own))
        return self._read_last

    def _finished(self) -> dict[str, Ledger]:
        return of_script.finished(self._read()[0])

    def _chain(self) -> chain.Chain:
        return self._read()[1]

    def _error(self) -> str | None:
        """Of the exact replay or the twin."""
        runs = (run for name, run in self._read()[0].items() if name in (Role.EXACT, Role.TWIN))
        return next((fact.value for run in runs if (fact := run.fact(Seen.REPLAY_FAILED))), None)

    def _files(self) -> list[Path]:
        return self.folder.replay_files("*" if self.followed is None else f"*.{self.followed}")

    def _forget(self) -> None:
        self._read_last = None
        shutil.rmtree(self.folder.tape, ignore_errors=True)
        for path in self._files():
            path.unlink()


def _open_steps(arrow: list[Comparison]) -> list[int]:
    found = []
    for comparison in arrow:
        if comparison.outcome == "differs":
            break
        if comparison.outcome == "open":
            found.append(comparison.step)
    return found
