"""Holds sweepgrad's verdicts against the truths, and says where they part."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from generated_loops import Loop
from loop_truth import DIFFERS_ABOVE, SAME_UP_TO, Truth

MOST_UNANSWERED = 0.05  # The share of loops that may be inconclusive, or fail.
TRUTHS = ("same", "tiny", "differs")
VERDICTS = ("equivalent", "differs", "inconclusive", "failed")
FALSE_VERDICTS = ("false equivalent", "false alarm")
# These need no reference. The weights then agree only because the edit breaks one process in the same way.
WRONG_IN_ANY_LAYOUT = {"gradients_not_cleared", "gradients_dropped", "same_order_each_epoch"}
UNANSWERED = ("inconclusive", "failed")


@dataclass(frozen=True)
class Outcome:
    loop: Loop
    truth: Truth
    script: Path
    cell: dict

    @property
    def verdict(self) -> str:
        return self.cell["verdict"] if self.cell["verdict"] in VERDICTS else "failed"

    @property
    def kind(self) -> str:
        if self.verdict in UNANSWERED:
            return self.verdict
        if self.truth.answer == "tiny":
            return "tiny"
        if self.truth.answer == "same":
            named = {cause["id"] for cause in self.cell["causes"]}
            if self.truth.shared_change > DIFFERS_ABOVE and named & WRONG_IN_ANY_LAYOUT:
                return "shared fault"
            return "right" if self.verdict == "equivalent" else "false alarm"
        return "right" if self.verdict == "differs" else "false equivalent"

    def to_json(self) -> dict:
        return {"seed": self.loop.seed, "truth": self.truth.answer, "verdict": self.verdict, "kind": self.kind}


def passes(outcomes: list[Outcome]) -> bool:
    kinds = [outcome.kind for outcome in outcomes]
    unanswered = sum(kind in UNANSWERED for kind in kinds)
    return not any(kind in FALSE_VERDICTS for kind in kinds) and unanswered <= MOST_UNANSWERED * len(kinds)


def report(outcomes: list[Outcome]) -> str:
    lines, totals = [], []
    for kind in (*FALSE_VERDICTS, *UNANSWERED, "shared fault", "tiny"):
        own = [outcome for outcome in outcomes if outcome.kind == kind]
        if own:
            lines += [f"== {kind}: {len(own)} ==", "", *map(_described, own)]
            totals.append(f"{kind}: {len(own)} (--only {','.join(str(outcome.loop.seed) for outcome in own)})")
    right = sum(outcome.kind == "right" for outcome in outcomes)
    return "\n".join([*lines, *_table(outcomes), "", f"right: {right} of {len(outcomes)}", *totals])


def _described(outcome: Outcome) -> str:
    loop, truth = outcome.loop, outcome.truth
    lines = [f"seed {loop.seed}, {loop.layout}: {outcome.script}", f"  loop:    {loop.recipe}"]
    lines += [f"  edit:    {edit}" for edit in loop.edits]
    lines += [f"  rewrite: {rewrite}" for rewrite in loop.rewrites]
    lines.append(f"  truth:   {truth.answer}, with a gap of {truth.gap:.1e}")
    if truth.shared_change > SAME_UP_TO:
        lines.append(f"           the edits change one process too, by {truth.shared_change:.1e}")
    lines.append(f"  verdict: {outcome.verdict}{_grounds(outcome.cell)}")
    return "\n".join(lines) + "\n"


def _grounds(cell: dict) -> str:
    if cell["causes"]:
        return f", {cell['causes'][0]['id']}: {cell['causes'][0]['evidence']}"
    if cell["reason"]:
        return f": {cell['reason']}"
    if cell["error"]:
        return f": {cell['error']['exception']}"
    return ""


def _table(outcomes: list[Outcome]) -> list[str]:
    counts = Counter((outcome.truth.answer, outcome.verdict) for outcome in outcomes)
    rows = [["truth", *VERDICTS]]
    rows += [[truth, *(counts[truth, verdict] for verdict in VERDICTS)] for truth in TRUTHS]
    return [f"{row[0]:8}" + "".join(f"{value:>14}" for value in row[1:]) for row in rows]
