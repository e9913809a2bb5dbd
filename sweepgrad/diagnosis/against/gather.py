"""The evidence on a script that is held against another command."""

from collections.abc import Mapping
from dataclasses import replace

from sweepgrad.diagnosis.against import aligned
from sweepgrad.diagnosis.answers import Remark
from sweepgrad.diagnosis.evidence import Course, Evidence, of_script, optimizers, precision, printed, windows
from sweepgrad.diagnosis.evidence.batch_size import other_batch
from sweepgrad.diagnosis.evidence.bundle import Against
from sweepgrad.diagnosis.evidence.comparison import Comparison
from sweepgrad.ledger import Ledger, Replay, Role, Seen
from sweepgrad.ledger.against import Draw, Field, FirstForward, Inventory, Listed, quantile_of


def gather(cell: Ledger, replays: Mapping[str, Ledger], other: Ledger | None, error: str | None) -> Evidence:
    """`other`: the other command's own run. `error` is what ended that, if it failed."""
    alone = of_script.gather(cell, aligned.replays(replays), None)
    if alone.obstacle:
        return alone
    if other is None or (obstacle := find_obstacle(cell, other)):
        return replace(alone, obstacle=obstacle if other else _did_not_run(error), others=[])
    theirs = of_script.gather(other, {}, other, trusted=True)
    numbers = optimizers.stepped(other)
    by_number = dict(zip(numbers, (theirs, *theirs.others), strict=True))
    each = [
        _beside(own, by_number[number if len(numbers) > 1 else numbers[0]])
        for number, own in zip(optimizers.stepped(cell), (alone, *alone.others), strict=True)
    ]
    return replace(each[0], others=each[1:])


def find_obstacle(cell: Ledger, other: Ledger) -> Remark | None:
    if obstacle := of_script.find_obstacle(other, None):
        return Remark("other_command_not_followed", f"The other command could not be followed. {obstacle.text}")
    own, its = (sorted(optimizers.stepped(run)) for run in (cell, other))
    if max(len(own), len(its)) > 1 and own != its:
        text = (
            f"This command steps {len(own)} of its optimizers and the other {len(its)}, and they could not be paired."
        )
        return Remark("other_optimizers", f"{text} Build as many in both, in the same order.")
    return None


def _did_not_run(error: str | None) -> Remark:
    why = f'it did not run: "{error}" Mend that first.' if error else "reference=none leaves it out."
    return Remark("other_command_failed", f"Nothing could be held against the other command, as {why}", about=why)


def _beside(own: Evidence, theirs: Evidence) -> Evidence:
    """`own.courses` stay without a reference, since their checks take both runs to be of one script."""
    assert theirs.main is not None
    cell, other = own.cell, theirs.cell
    updates = windows.updates_of(cell, other)
    pairs = aligned.pairs_of(own.exact, own.replays.get(Role.TWIN))
    ledgers = [aligned.main_run(run, pairs or [], side) for side, run in enumerate((cell, other))]
    by_chance = [] if any(unmatched(own.replays)) else apart_by_chance(own.comparisons, own.replays)
    comparisons = [found for found in trusted(own.comparisons, own.replays) if found.step not in by_chance]
    return replace(
        own,
        reference=other,
        comparisons=comparisons,
        state=own.state and [found for found in own.state if found.step not in by_chance],
        not_compared=_why_not_compared(own.replays),
        courses=[Course(cell, updates, None, [])],
        other_batch=other_batch(updates, theirs.main.updates),
        own_reference=False,
        watched=printed.watch(cell, other, own.replays, _either_is_low(own, theirs)),
        against=Against(Course(ledgers[0], updates, ledgers[1], theirs.main.updates), theirs, by_chance),
    )


def _either_is_low(*runs: Evidence) -> bool:
    return any(run.precision.used in precision.EPSILONS for run in runs)


def unmatched(replays: Mapping[str, Ledger]) -> tuple[list[Listed], list[Listed]]:
    """The cell's parameters that have no match, and the other command's."""
    own, other = (replays[role].first(Inventory) if role in replays else None for role in (Role.EXACT, Role.TWIN))
    if own is None or other is None:
        return [], []

    def left(inventory: Inventory, matched: set[int]) -> list[Listed]:
        return [one for place, one in enumerate(inventory.tensors) if place not in matched and one.kind != "buffer"]

    return left(own, {pair.own for pair in other.pairs}), left(other, {pair.other for pair in other.pairs})


def fields_of(run: Ledger | None) -> list[Field]:
    return [field for rank in range(run.world_size) for field in run.of(Field, rank)] if run else []


def draws_of(run: Ledger | None) -> list[Draw]:
    """Those in the loop and the model, dropout's apart. Python's and NumPy's show only in their generators' state."""
    first = run.first(FirstForward) if run else None
    if run is None or first is None:
        return []
    seen = {fact.value for fact in run.facts(Seen.DRAWS)}
    outside_torch = [Draw("Python's or NumPy's", "before the model" in seen, None)] if "not held" in seen else []
    return first.draws or outside_torch


def apart_by_chance(gradients: list[Comparison], replays: Mapping[str, Ledger]) -> list[int]:
    """The updates whose gradient is apart, if all those agree in which random numbers had their typical value."""
    runs = [replays[role] for role in (Role.EXACT, Role.TWIN) if role in replays]
    apart = [found for found in gradients if found.outcome != "agrees"]
    other_inputs = {field.step for field in fields_of(replays.get(Role.TWIN)) if not field.replaced}
    # An unclear gap on equal inputs may be rounding.
    is_real = any(found.outcome == "differs" or found.step in other_inputs for found in apart)
    if not is_real or any(quantile_of(found.step) is None for found in apart):
        return []
    has_dropout = any(first.dropout for run in runs for first in run.of(FirstForward))
    # Dropout at another place shows in nearly every update that keeps its values, and a rare fault does not.
    in_most = 2 * len(apart) > sum(quantile_of(found.step) is not None for found in gradients)
    return [found.step for found in apart] if any(map(draws_of, runs)) or (has_dropout and in_most) else []


def trusted(gradients: list[Comparison], replays: Mapping[str, Ledger]) -> list[Comparison]:
    """A gap says nothing unless the other command had all of the cell's weights, and its inputs."""
    fed = replays.get(Role.TWIN)
    order = fed.first(Replay) if fed else None
    if order is None:
        return gradients
    fields = fields_of(fed)
    in_doubt = {field.step for field in fields if not (field.replaced and (order.by_index or field.same_place))}
    lacks_weights = any(unmatched(replays))
    return [
        replace(found, outcome="blind")
        if found.outcome != "agrees" and (lacks_weights or found.step in in_doubt)
        else found
        for found in gradients
    ]


def _why_not_compared(replays: Mapping[str, Ledger]) -> Remark:
    why = (
        "it could not be given this command's examples. Let both take them from a DataLoader over a data set with "
        "indices, or hand their models tensors of one shape, with as many examples in an update."
    )
    if aligned.pairs_of(replays.get(Role.EXACT), replays.get(Role.TWIN)) == []:
        why = "none of their parameters could be matched."
    text = f"The gradient could not be compared with the other command's: {why}"
    return Remark("gradient_not_compared", text, about=why)
