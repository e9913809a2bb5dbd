"""`equivalent` is earned: take one kind of observation out of a case's ledgers, and see what is left of its verdict."""

from dataclasses import replace

import cases
import pytest

from sweepgrad.diagnosis.evidence import of_script, of_task
from sweepgrad.diagnosis.judge import judge
from sweepgrad.folder.store import Store
from sweepgrad.ledger import Backward, Fact, Ledger, Row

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


class Ledgers:
    def __init__(self, ran):
        store, last = Store(ran.folder), ran.cells[-1]
        self.is_script = ran.case.kind == "scripts"
        self.cell = store.cell(last["id"]).read_ledger(last["config"]["world_size"])
        self.replays = store.cell(last["id"]).read_replays()
        self.reference = store.cell(last["reference"]).read_ledger(1)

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
        return judge(of_script.gather(cell, replays, reference, None if reference else "It failed."))


def is_bare(verdict):
    """`equivalent`, with no word of anything that was left unjudged."""
    return verdict.word == "equivalent" and not any(answer.unjudged for answer in verdict.answers.values())


# What each verdict rests on. The other kinds only name a cause or its line, or explain what else would be a doubt.
SCRIPT = "Row Backward Backward.pieces Row.lr Epoch Model Replay Parameters Fed Held Fact.precision"
NEEDED = {
    "scripts/correct": f"{SCRIPT} Printed reference",
    "scripts/bf16_correct": f"{SCRIPT} Movement Fact.stale_casts",
    "tasks/plain": "Probe Start Steps Split Batches Evaluation Precision Movement reference",
}


@pytest.mark.parametrize("case", [cases.named(name) for name in NEEDED], ids=str)
def test_a_correct_cell_is_not_equivalent_without_an_observation(case, ran):
    ledgers = Ledgers(ran)
    needed = [*NEEDED[str(case)].split(), *(f"replay {replay}" for replay in ledgers.replays)]
    assert is_bare(ledgers.verdict()) and set(needed) <= set(ledgers.kinds())
    verdicts = {kind: ledgers.verdict(kind) for kind in ledgers.kinds()}
    assert [kind for kind in needed if is_bare(verdicts[kind])] == []
    for verdict in verdicts.values():
        assert verdict.word != "inconclusive" or any(answer.doubts for answer in verdict.answers.values())


# One for each answer.
ANSWERS = {(case.kind, case.header("expect")[-1]): case for case in cases.covering(cases.every("scripts"))}
ANSWERS |= {(case.kind, case.header("expect")[-1]): case for case in cases.covering(cases.every("tasks"))}


@pytest.mark.parametrize("case", [case for (_, answer), case in ANSWERS.items() if "differs" in answer], ids=str)
def test_a_fault_is_never_passed_for_want_of_an_observation(case, ran):
    ledgers = Ledgers(ran)
    if ledgers.verdict().word == "differs":
        assert [kind for kind in ledgers.kinds() if is_bare(ledgers.verdict(kind))] == []
