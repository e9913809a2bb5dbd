"""`equivalent` is earned: take one kind of observation out of a recording, and see what is left of its verdict."""

from dataclasses import replace

import cases
import pytest

from sweepgrad.diagnosis.evidence import of_script, of_task
from sweepgrad.diagnosis.judge import judge
from sweepgrad.folder.store import Store
from sweepgrad.ledger import Backward, Fact, Ledger, Row

CASES = {str(case): case for case in cases.every("scripts") + cases.every("tasks")}
FIELDS = {"Backward.terms": "terms", "Backward.pieces": "pieces"}


def kind_of(entry):
    return f"Fact.{entry.name}" if isinstance(entry, Fact) else type(entry).__name__


def without(ledger, kind):
    def stripped(entry):
        if not isinstance(entry, Row):
            return entry
        events = [event for event in entry.events if kind_of(event) != kind]
        if kind in FIELDS:
            events = [replace(e, **{FIELDS[kind]: []}) if isinstance(e, Backward) else e for e in events]
        return replace(entry, events=events, lr=[] if kind == "Row.lr" else entry.lr)

    return Ledger([stripped(entry) for entry in rank if kind_of(entry) != kind] for rank in ledger.ranks)


class Recording:
    def __init__(self, name, folder):
        store = Store(CASES[name].unpack(folder))
        plan = store.plan()
        entry = plan.entries[plan.cells[-1]]
        self.is_script = bool(entry.settings.script)
        self.cell = store.cell(plan.cells[-1]).read_ledger(entry.settings.world_size)
        self.replays = store.cell(plan.cells[-1]).read_replays()
        self.reference = store.cell(entry.reference).read_ledger(1)

    def kinds(self):
        ledgers = [self.cell, *self.replays.values()]
        entries = {kind_of(entry) for ledger in ledgers for rank in ledger.ranks for entry in rank}
        within_rows = {"Backward", "Clip", "Mark", "Row.lr", *FIELDS} if self.is_script else set()
        return sorted(entries | within_rows | {f"replay {name}" for name in self.replays} | {"reference"})

    def verdict(self, kind=None):
        cell = without(self.cell, kind)
        reference = without(self.reference, kind) if self.reference and kind != "reference" else None
        if not self.is_script:
            return judge(of_task.gather(cell, reference))
        replays = {name: without(ledger, kind) for name, ledger in self.replays.items() if kind != f"replay {name}"}
        return judge(of_script.gather(cell, replays, reference, {}, twin_failed=reference is None))


def is_bare(verdict):
    """`equivalent`, with no word of anything that was left unjudged."""
    return verdict.word == "equivalent" and not any(answer.unjudged for answer in verdict.answers.values())


# What each verdict rests on. The other kinds only name a cause or its line, or explain what else would be a doubt.
SCRIPT = "Row Backward Backward.pieces Row.lr Epoch Replay Parameters Fed Held Fact.precision"
NEEDED = {
    "scripts/correct": f"{SCRIPT} Printed reference",
    "scripts/bf16_correct": f"{SCRIPT} Movement Fact.stale_casts",
    "tasks/plain": "Probe Start Split Batches Evaluation Precision Movement reference",
}


@pytest.mark.parametrize("name", NEEDED)
def test_a_correct_cell_is_not_equivalent_without_an_observation(name, tmp_path):
    recording = Recording(name, tmp_path)
    needed = [*NEEDED[name].split(), *(f"replay {replay}" for replay in recording.replays)]
    assert is_bare(recording.verdict()) and set(needed) <= set(recording.kinds())
    verdicts = {kind: recording.verdict(kind) for kind in recording.kinds()}
    assert [kind for kind in needed if is_bare(verdicts[kind])] == []
    for verdict in verdicts.values():
        assert verdict.word != "inconclusive" or any(answer.doubts for answer in verdict.answers.values())


# One case for each answer and layout.
ANSWERS = {(case.kind, case.header("expect")[-1], str(case.keys)): name for name, case in CASES.items()}
FAULTY = [name for (_, answer, _), name in ANSWERS.items() if answer.startswith("differs")]


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_never_passed_for_want_of_an_observation(name, tmp_path):
    recording = Recording(name, tmp_path)
    if recording.verdict().word == "differs":
        assert [kind for kind in recording.kinds() if is_bare(recording.verdict(kind))] == []
