"""Choose the replays that hold a script against another command. It runs in the supervisor.

Four are always needed: each command's model under other random numbers, the cell's layout in fp32, and the other
command fed from that. It is first given only the cell's indices, so that it makes its own examples of them.
"""

from collections.abc import Callable
from dataclasses import replace

from sweepgrad.audit.replay.plan import Replays
from sweepgrad.diagnosis.against import aligned, gather, matching
from sweepgrad.diagnosis.evidence import Course, of_script, optimizers, precision, samples
from sweepgrad.folder.plan import Entry
from sweepgrad.folder.store import CellFolder
from sweepgrad.ledger import Epoch, Kept, Ledger, Replay, Role, Seen
from sweepgrad.ledger.against import Inventory

AS_IT_IS = Replay(Role.OTHER, steps=0, compared=[], watched_until=0, passes=[], at_the_model=False, against=True)
UPDATES_AHEAD, EPOCHS_AHEAD = 20_000, 1000  # of a schedule. The first take about 0.2 s.


class ReplaysAgainst(Replays):
    def __init__(
        self, folder: CellFolder, entry: Entry, launch: Callable[[Replay], str | None], other: CellFolder, ranks: int
    ) -> None:
        """`other` is the other command's folder, and `ranks` its world size."""
        super().__init__(folder, entry, launch)
        self.other_folder, self.other_ranks, self.steps = other, ranks, entry.settings.last_update
        self.other: Ledger | None = None

    def can_compare(self, cell: Ledger) -> bool:
        """On Slurm the other command's own run may still be in the queue, and is then made here too."""
        if record := self.other_folder.record():
            self.other = None if record.get("error") else self.other_folder.read_ledger(self.other_ranks)
        elif self._launch(replace(AS_IT_IS, steps=self.steps)):
            self.other = self.folder.read_ledger(self.other_ranks, AS_IT_IS.name)
            self._forget()
        return self.other is not None and not gather.find_obstacle(cell, self.other)

    def aligned(self, replays: dict[str, Ledger]) -> dict[str, Ledger]:
        return aligned.replays(replays)

    def _first_order(self, shorten: bool) -> Replay:
        """Two scripts' epochs cannot be cut alike."""
        return replace(super()._first_order(shorten=False), against=True)

    def _others_course(self) -> Course:
        assert self.other is not None
        other = of_script.as_one_process(self.other)
        return of_script.course(optimizers.only(other, self.followed or 0, optimizers.stepped(other)), None)

    def _find_a_way_to_feed(self, order: Replay) -> None:
        self._forget()
        other = self._others_course()
        theirs = _of_the_other(order, self.main, other)
        first_runs = (
            replace(order, role=Role.DRAWS, schedule_ahead=_steps_ahead(self.main)),
            replace(theirs, role=Role.DRAWS_OF_THE_OTHER, schedule_ahead=_steps_ahead(other)),
            order,
        )
        if not all(map(self._launch, first_runs)):
            return
        exact = self._finished()[Role.EXACT]
        passes = [epoch.number for epoch in exact.of(Epoch)] if order.passes else []
        own = replace(order, passes=passes, batches=[kept.batches for kept in exact.of(Kept)])
        if self._launch(theirs):
            theirs = self._matched_by_use_if_apart(theirs)
            self._settle(own, theirs)
            self._replace_its_inputs(own, theirs)
        if self.used in precision.EPSILONS:
            self._measure_the_precision(own, self.used)

    def _first_agrees(self) -> bool:
        return [found.outcome for found in self._chain().gradients[:1]] == ["agrees"]

    def _matched_by_use_if_apart(self, theirs: Replay) -> Replay:
        """Parameters with other names may also be declared in another order, and yet be used in the same."""
        own, other = (self._finished()[role].first(Inventory) for role in (Role.EXACT, Role.TWIN))
        if own is None or other is None or self._first_agrees():
            return theirs
        used = [[tensor.used for tensor in inventory.tensors] for inventory in (own, other)]
        ordered = [
            matching.in_order_of_use(dict(enumerate(i.tensors)), u) for i, u in zip((own, other), used, strict=True)
        ]
        if set(matching.match(*ordered)) == {(pair.own, pair.other) for pair in other.pairs}:
            return theirs
        by_use = replace(theirs, used=used[1])
        self._launch(by_use)
        return by_use

    def _settle(self, own: Replay, theirs: Replay) -> None:
        if not any(gather.unmatched(self._finished())):
            self._look_again(own, theirs)
            self._let_it_take_its_own_steps(theirs)

    def _replace_its_inputs(self, own: Replay, theirs: Replay) -> None:
        """If its own examples were others, and the gradient too. What comes after them can then be compared."""
        fed = self._finished().get(Role.TWIN)
        same_inputs = all(all(field.equal) for field in gather.fields_of(fed))
        by_chance = gather.apart_by_chance(self._chain().gradients, self._finished())
        outcomes = {found.outcome for found in self._chain().gradients if found.step not in by_chance}
        if theirs.replaces_inputs or same_inputs or outcomes <= {"agrees"}:
            return
        for rank, path in enumerate(self.folder.replay_files(theirs.name)):
            path.rename(self.folder.ledger(rank, replace(theirs, role=Role.OWN_INPUTS).name))
        for role in (Role.EXACT_AGAIN, Role.TWIN_AGAIN, Role.OWN_STEPS):
            for path in self.folder.replay_files(replace(theirs, role=role).name):
                path.unlink()
        theirs = replace(theirs, replaces_inputs=True)
        if self._launch(theirs):
            self._settle(own, theirs)

    def _find_where_they_part(self, *_: object) -> None:
        """Both have followed their first forward."""


def _of_the_other(order: Replay, cell: Course, other: Course) -> Replay:
    """The order for the other command's fed replay."""
    from_a_loader = all(piece.epoch is not None for piece in samples.pieces(other.updates[0]))
    passes = other.ledger.of(Epoch) if from_a_loader else []
    by_index = (
        bool(passes) and order.dataset_size == passes[0].dataset_size and _has_indices(cell) and _has_indices(other)
    )
    sizes = [
        [[piece.size or piece.shape[0] for piece in samples.pieces(update, rank)] for rank in range(update.ranks)]
        for update in other.updates[: order.steps + 1]
    ]
    return replace(
        order,
        role=Role.TWIN,
        passes=[epoch.number for epoch in passes],
        at_the_model=not passes,
        by_hand=other.updates[0].by_hand,
        window=other.window,
        dataset_size=passes[0].dataset_size if passes else None,
        sizes=sizes,
        by_index=by_index,
        replaces_inputs=not by_index,
        keeps_its_gradient=not all(update.synced for update in other.updates),
    )


def _steps_ahead(course: Course) -> int:
    if course.ledger.fact(Seen.ENDED):
        return 0
    return UPDATES_AHEAD if course.ledger.fact(Seen.SCHEDULER_STEPS) else EPOCHS_AHEAD


def _has_indices(course: Course) -> bool:
    """Into one data set that all ranks hold."""
    sizes = {epoch.dataset_size for ranks in course.ledger.across(Epoch)[:1] for epoch in ranks}
    return len(sizes) == 1 and all(piece.indices for piece in samples.pieces(course.updates[0]))
