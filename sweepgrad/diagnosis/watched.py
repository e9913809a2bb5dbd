"""Compare a number that a script prints with its twin's. A gap counts only when the weights do not explain it."""

import math
from collections import defaultdict
from collections.abc import Sequence

from sweepgrad.diagnosis.twin import in_half_precision, meetings, updates_of
from sweepgrad.diagnosis.update import Update, distance
from sweepgrad.diagnosis.verdict import Cause, Verdict
from sweepgrad.ledger import Ledger, Printed


def _by_step(ledger: Ledger) -> dict[int, list[Printed]]:
    found = defaultdict(list)
    for number in next(filter(None, (ledger.of(Printed, rank) for rank in range(ledger.world_size))), []):
        found[number.step].append(number)
    return found


def _pairs(cell: Ledger, twin: Ledger) -> list[tuple[Printed, Printed]]:
    own, other = _by_step(cell), _by_step(twin)
    # A number that is printed for every micro-batch is a running figure, with no counterpart in the twin.
    steps = [step for step in own if len(own[step]) == len(other.get(step, ()))]
    return [pair for step in steps for pair in zip(own[step], other[step], strict=True)]


def _allowance(own: Printed, other: Printed, updates: Sequence[Update], twin: Sequence[Update]) -> float | None:
    """The relative gap that the difference in weights could explain; None if it could explain any."""
    if own.weights is None or other.weights is None:
        updates, twin = updates[:1], twin[:1]
        drift = distance(updates[0].rows[0].weights, twin[0].rows[0].weights)
    else:
        drift = distance(own.weights, other.weights)
    if drift < 1e-5:
        return 1e-3
    # Adam moves weights that have no effect by whole steps. Equal gradients show that two models still act alike.
    last = [run[own.step - 1] for run in (updates, twin) if 0 < own.step <= len(run)]
    alike = (
        len(last) == 2
        and all(u.finite for u in last)
        and distance(last[0].path.unclipped, last[1].path.unclipped) < 1e-3
    )
    return 2e-2 if alike else None


def judge(verdict: Verdict, name: str, main: tuple[Ledger, Ledger], quiet: tuple[Ledger | None, Ledger | None]) -> None:
    """Each pair is the cell's ledger and the twin's. In quiet runs the weights never move, so they explain nothing."""
    cell, twin = main
    if not (pairs := _pairs(cell, twin)):
        if _by_step(cell) and _by_step(twin):
            why = "the script and its twin did not print it after the same updates. Watch one that ends an epoch."
        else:
            why = f"the script printed no `{name}: NUMBER` or `{name}=NUMBER`" + (
                ". Check the name."
                if cell.facts("ended")
                else " before it was stopped. Raise steps, or check the name."
            )
        verdict.doubt("watch_not_printed", f"watch={name} could not be compared: {why}", about=f"{name} {why}")
        return
    if verdict.has("effective_batch", "duplicated_samples"):
        return
    # The twin runs in fp32, so its number is another at the same weights.
    half = in_half_precision(cell)
    chance = {fact.value for run in main for fact in run.facts("random_evaluation")}
    compared = [] if half or chance else _compare(verdict, name, cell, twin, "at the same weights")
    if len(compared) == len(pairs) or verdict.has("metric_mismatch"):
        return
    held_still = "outside" not in chance
    if held_still and quiet[0] and quiet[1] and any(m.varied and m.certain for m in meetings(quiet[0], quiet[1])):
        when = "with the weights held at their first values"
        compared += _compare(verdict, name, quiet[0], quiet[1], when, since=int(bool(chance)))
    if verdict.causes:
        return
    own, other = pairs[-1]
    ranks, runs = cell.world_size, (updates_of(cell), updates_of(twin))
    if all(_share_of_ranks(a, b, ranks) for a, b in pairs) and _losses_agree(own.step, *runs):
        verdict.add(_mismatch(name, own, other, ranks, "with about the same training loss"))
    elif not any(number.step and number.value for number in compared):
        verdict.doubt(
            "watch_not_comparable",
            f"{name} is {own.value:g} and the twin's {other.value:g}, but it could not be compared at the same weights "
            "and examples. Evaluate on fixed examples, draw random numbers only from torch, and watch a number that is "
            "not zero at the start.",
            about=name,
        )
    elif own.value != other.value:
        verdict.note(
            "watch_matches",
            f"{name} matches the twin's at the same weights and draws, so the final gap is no fault.",
            about=name,
        )


def _compare(verdict: Verdict, name: str, cell: Ledger, twin: Ledger, when: str, since: int = 0) -> list[Printed]:
    """Returns the numbers for which the weights were close enough to tell.

    `since`: the first update that counts. Before its first forward, a quiet run's draws are not yet held still.
    """
    compared, runs = [], (updates_of(cell), updates_of(twin))
    for own, other in _pairs(cell, twin):
        if own.step >= since and (allowance := _allowance(own, other, *runs)) is not None:
            compared.append(own)
            rounding = 1.01 * max(own.resolution, other.resolution) * (own.resolution < 1)
            if abs(own.value - other.value) - rounding > allowance * abs(other.value):
                verdict.add(_mismatch(name, own, other, cell.world_size, when))
    return compared


def _share_of_ranks(own: Printed, other: Printed, ranks: int) -> bool:
    return ranks > 1 and any(
        math.isclose(own.value * factor, other.value, rel_tol=0.2) for factor in (ranks, 1 / ranks)
    )


def _losses_agree(step: int, updates: Sequence[Update], twin: Sequence[Update]) -> bool:
    def recent(run: Sequence[Update]) -> float:
        window = run[max(0, step - 8) : max(step, 1)]
        return sum((b.loss or 0.0) / u.ranks for u in window for rank in u.backwards for b in rank)

    return math.isclose(recent(updates), recent(twin), rel_tol=0.15)


def _mismatch(name: str, own: Printed, other: Printed, ranks: int, when: str) -> Cause:
    evidence = f"{when}, the script prints {name} {own.value:g} and its twin {other.value:g}"
    if _share_of_ranks(own, other, ranks):
        evidence += f": a factor of about {ranks}, which is the number of ranks"
    return Cause("metric_mismatch", evidence, own.step, own.site)
