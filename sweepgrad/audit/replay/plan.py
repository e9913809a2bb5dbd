"""Choose a script's replays, one after another, from what the runs so far have shown. It runs in the supervisor.

Nearly every cell needs two: its own layout in fp32, and the twin that is fed from it. The rest only settle a doubt.
"""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from sweepgrad.diagnosis import tolerances
from sweepgrad.diagnosis.causes import uneven_window
from sweepgrad.diagnosis.evidence import Course, gradients, of_script, optimizers, precision, printed, samples
from sweepgrad.diagnosis.evidence.comparison import Comparison
from sweepgrad.folder.plan import Entry
from sweepgrad.folder.store import CellFolder
from sweepgrad.ledger import Epoch, Fact, Kept, Ledger, Replay, Role, Seen

LATER_UPDATE = 20  # is compared too, or else the last. A replay must run all those before it.
SHORT_EPOCH = 3  # full updates, at least


class Replays:
    def __init__(self, folder: CellFolder, entry: Entry, launch: Callable[[Replay], bool]) -> None:
        """`launch` runs one, and says whether it finished."""
        self.folder, self.launch, self.ranks = folder, launch, entry.settings.world_size
        self.brief, self.accum_steps = entry.brief, entry.settings.accum_steps
        self.followed: int | None = None  # the optimizer, if there are several
        self.is_reference = entry.reference == folder.path.name
        self.has_twin = entry.reference is not None and not self.is_reference

    def run(self) -> None:
        self._forget()
        cell = self.folder.read_ledger(self.ranks)
        if cell is None or self.brief or of_script.find_obstacle(cell, None):
            return
        cell = Ledger(cell.ranks[:1]) if of_script.trains_alone(cell) else cell
        self.ranks, self.used, self.among = cell.world_size, of_script.used_precision(cell), optimizers.stepped(cell)
        for number in self.among:
            self.followed = number if len(self.among) > 1 else None
            self.main = of_script.course(optimizers.only(cell, number, self.among), None)
            first = self._first_order(shorten=not self.is_reference and number == self.among[0])
            try:
                if self.has_twin or first.skipped_updates or self.used in precision.EPSILONS:
                    self._choose(first)
            finally:
                shutil.rmtree(self.folder.tape, ignore_errors=True)

    def _first_order(self, shorten: bool) -> Replay:
        order = _first_order(self.main, shorten)
        return order if self.followed is None else replace(order, optimizer=self.followed, joined=self.accum_steps)

    def _choose(self, order: Replay) -> None:
        self._attempt(order)
        if order.skipped_updates and self._trouble_at_the_end():
            order = self._confirm_the_end(order)
        exact = self._read().get(Role.EXACT)
        if not self.has_twin or exact is None or order.at_the_model or self._decided():
            return
        if self._on_noise_alone():  # It is held at one value beside a loader, but drawn and handed on without one.
            self._better(_without_the_loader(order), self._decided)
            return
        random_collate = any(fact.value == "in collate" for fact in exact.facts(Seen.DRAWS))
        if not (random_collate and self._better(replace(order, holds_collate=True), self._decided)):
            self._better(replace(order, at_the_model=True), self._decided)

    def _confirm_the_end(self, order: Replay) -> Replay:
        """The script may not have noticed the cut. It is at fault only if it fails with the other kind of cut too."""
        first, counting = self._read(), replace(order, counts_on=True)
        own_length: list[Fact] = []

        def passes() -> bool:
            own_length.extend(fact for ledger in self._read().values() for fact in ledger.facts(Seen.OWN_LENGTH))
            return not self._trouble_at_the_end()

        if self._better(counting, passes):
            return counting
        courses = of_script.shortened(first)
        stepped = any(update.window < order.window for course in courses for update in course.updates)
        if not courses or (own_length and not stepped):
            order = replace(self._first_order(shorten=False), end_in_doubt=bool(courses))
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

    def _attempt(self, order: Replay) -> None:
        self._forget()
        if not self._launch(order):
            return
        exact = self._read()[Role.EXACT]
        fed = replace(
            order,
            passes=[epoch.number for epoch in exact.of(Epoch)] if order.passes else [],
            batches=[kept.batches for kept in exact.of(Kept)],
        )
        if self.has_twin and self._launch(replace(fed, role=Role.TWIN)):
            self._settle_the_gradient(fed)
        if self.used in precision.EPSILONS:
            self._measure_the_precision(fed, self.used)

    def _settle_the_gradient(self, fed: Replay) -> None:
        if not (out := [found.update.step for found in self._comparisons() if found.out]):
            return
        again = replace(fed, role=Role.AGAIN, steps=max(out) + 1, watched_until=0, nudge=tolerances.NUDGE)
        self._launch(again)
        if any(not found.out and found.update.step in out for found in self._comparisons()):
            self._launch(replace(again, role=Role.STEADY, steps=max(out)))
        first = next((found for found in self._comparisons() if found.outcome == "differs"), None)
        if first and not first.explained and first.update.intact:
            piece = replace(fed, role=Role.PIECE, steps=first.update.step, watched_until=0)
            self._launch(piece)
            if any(found.same_code for found in self._comparisons()) and not gradients.first_parting(self._read()):
                self._launch(replace(piece, role=Role.COPIES))

    def _measure_the_precision(self, fed: Replay, used: str) -> None:
        compared = fed.compared[: precision.BATCHES]
        usable = [update for update in self.main.updates if update.finite] or self.main.updates[-1:]
        scales = [next((u for u in usable if u.step >= step), usable[-1]).loss_scale for step in compared]
        order = replace(fed, compared=compared, steps=compared[-1], watched_until=0)
        self._launch(replace(order, role=Role.LOW, scales=scales))
        for draw in range(1, precision.DRAWS + 1):
            if precision.of_replays(used, self._read()).suspect:
                self._launch(replace(order, role=Role.NUDGED, nudge=precision.EPSILONS[used], draw=draw))

    def _trouble_at_the_end(self) -> bool:
        courses = of_script.shortened(self._read())
        if not courses:
            return True
        comparisons = self._comparisons()
        late = any(found.outcome != "agrees" for found in comparisons) and comparisons[0].outcome == "agrees"
        return late or any(uneven_window.in_course(courses[0]))

    def _decided(self) -> bool:
        outcomes = [found.outcome for found in self._comparisons()[:1]]
        return outcomes == ["differs"] or (outcomes == ["agrees"] and not self._on_noise_alone())

    def _on_noise_alone(self) -> bool:
        """The model's input had one value in all its rows, as a generator's has."""
        counts = [(len(set(rows)), len(rows)) for one in self._comparisons() if (rows := samples.inputs(one.update))]
        return bool(counts) and all(different == 1 < rows for different, rows in counts)

    def _comparisons(self) -> list[Comparison]:
        return gradients.compare(self._read())

    def _read(self) -> dict[str, Ledger]:
        every = {name: Ledger(ledger.ranks[: self.ranks]) for name, ledger in self.folder.read_replays().items()}
        return optimizers.replays_of(every, self.followed or 0, self.among)

    def _files(self) -> list[Path]:
        return self.folder.replay_files("*" if self.followed is None else f"*.{self.followed}")

    def _launch(self, order: Replay) -> bool:
        finished = self.launch(order)
        for path in () if finished else self.folder.replay_files(order.name):
            path.unlink()
        return finished

    def _forget(self) -> None:
        shutil.rmtree(self.folder.tape, ignore_errors=True)
        for path in self._files():
            path.unlink()


def _first_order(main: Course, shorten: bool) -> Replay:
    ledger, updates = main.ledger, main.updates
    from_a_loader = all(piece.epoch is not None for piece in samples.pieces(updates[0])) and bool(ledger.of(Epoch))
    passes = ledger.of(Epoch) if from_a_loader else []
    watched = min((step for step in printed.by_step(ledger) if step), default=0)
    compared, skipped = _updates_to_compare(main), 0
    steps = max(*compared, watched)
    if shorten and len(passes) == 1 and passes[0].batches and not ledger.facts(Seen.ENDED):
        whole, rest = divmod(passes[0].batches, main.window)
        one_each = len(samples.epochs(updates, 0)[0]) == sum(len(update.backwards[0]) for update in updates)
        kept = max(SHORT_EPOCH, *_updates_to_compare(main, later=1))
        if one_each and whole > max(kept, len(updates) - 1):
            skipped, end = whole - kept, kept + bool(rest)
            compared, steps = sorted({*_updates_to_compare(main, later=1), end, end + 1}), end + 2
            watched = steps if ledger.facts(Seen.WATCH) else 0
    return Replay(
        Role.EXACT,
        steps,
        compared,
        watched_until=watched,
        passes=[epoch.number for epoch in passes],
        at_the_model=not passes,
        ranks=ledger.world_size,
        skipped_updates=skipped,
        window=main.window,
        dataset_size=passes[0].dataset_size if passes else None,
    )


def _without_the_loader(order: Replay) -> Replay:
    compared = order.compared[: tolerances.FIRST_UPDATES] if order.skipped_updates else order.compared
    watched = 0 if order.skipped_updates else order.watched_until
    order = replace(order, compared=compared, watched_until=watched, steps=max(*compared, watched))
    return replace(order, passes=[], at_the_model=True, skipped_updates=0, counts_on=False, dataset_size=None)


def _updates_to_compare(main: Course, later: int = LATER_UPDATE) -> list[int]:
    """The first few, an uneven one, and later ones: where the loss changes, and where an epoch begins or ranks part."""
    updates = main.updates
    size = samples.typical([samples.examples(update) for update in updates])
    uneven = (u.step for u in updates if u.window != main.window or samples.examples(u) != size)
    outlines = [(update.step, backward.outline) for update in updates for backward in update.backwards[0][:1]]
    known = {outline for _, outline in outlines[: tolerances.FIRST_UPDATES]}
    changed = (step for step, outline in outlines if outline not in known)
    wrong = (update.step for update in updates[tolerances.FIRST_UPDATES :] if not update.synced and updates[0].synced)
    next_epoch = (pairs[0][0] for pairs in samples.epochs(updates, 0)[1:2])
    turning = next(wrong, None) or next(next_epoch, 1)
    chosen = (*range(1, tolerances.FIRST_UPDATES + 1), next(uneven, 1), next(changed, 1), turning, later)
    return sorted({min(step, len(updates)) for step in chosen})
