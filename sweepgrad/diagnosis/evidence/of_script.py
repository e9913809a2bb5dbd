"""The evidence on a script's cell: its main run, its twin's, and its replays."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from sweepgrad.diagnosis.evidence import gradients, optimizers, precision, printed, state, unfed, windows
from sweepgrad.diagnosis.evidence.batch_size import other_batch
from sweepgrad.diagnosis.evidence.bundle import Course, Evidence
from sweepgrad.diagnosis.evidence.update import real_clips
from sweepgrad.diagnosis.verdict import Remark
from sweepgrad.ledger import Ledger, Replay, Role, Row, Seen

QUIET = "quiet"  # format 1's second run of a cell or a twin: in fp32, with the same order and no random draws
BLIND_WITHOUT_TWIN = "the effective batch, the gradient's scale, hand-written losses, the schedule and printed metrics"


def gather(
    cell: Ledger,
    replays: Mapping[str, Ledger],
    twin: Ledger | None,
    twin_replays: Mapping[str, Ledger],
    twin_failed: bool,
) -> Evidence:
    if twin and (twin.facts(Seen.UNJUDGEABLE) or not twin.of(Row)):
        twin, twin_failed = None, True
    if obstacle := find_obstacle(cell, twin):
        return Evidence(cell, twin, obstacle, never_joined=obstacle.id == "never_joined")
    among, each = optimizers.stepped(cell), []
    for number in among:
        own = optimizers.only(cell, number, among)
        other = own if twin is cell else twin and optimizers.only(twin, number, among)
        found = _of_one_optimizer(own, optimizers.replays_of(replays, number, among), other, twin_replays, twin_failed)
        each.append(
            replace(found, optimizer=optimizers.names(cell).get(number, "an optimizer") if len(among) > 1 else None)
        )
    return replace(each[0], others=each[1:])


def _of_one_optimizer(
    cell: Ledger,
    replays: Mapping[str, Ledger],
    twin: Ledger | None,
    twin_replays: Mapping[str, Ledger],
    twin_failed: bool,
) -> Evidence:
    if data_parallel := trains_alone(cell):
        cell, replays = Ledger(cell.ranks[:1]), {name: Ledger(ledger.ranks[:1]) for name, ledger in replays.items()}

    main, used = course(cell, twin), used_precision(cell)
    pieces = cell.world_size * main.window
    by_chance = next(unfed.compare(cell, twin), None)
    comparisons, quiet = gradients.compare(replays), None
    if before_replays := not cell.facts(Seen.LINE):
        quiet = (replays[QUIET], twin_replays[QUIET]) if QUIET in replays and QUIET in twin_replays else None
        comparisons = list(unfed.compare(*quiet or (cell, twin)))
        comparisons = comparisons if all(found.outcome != "unsure" for found in comparisons) else []
    # Equal gradients from equal examples show an equal batch, however a script counts.
    same_batch = twin is None or (by_chance and by_chance.outcome == "agrees" and by_chance.update.step == 1)
    watch = next((fact.value for fact in cell.facts(Seen.WATCH)), None)
    clips = [real_clips(update.rows[0]) for update in main.updates]
    fired = sum(any(clip.norm > clip.threshold for clip in row) for row in clips)
    return Evidence(
        cell,
        twin,
        comparisons=comparisons,
        not_compared=_why_not_compared(main, replays, twin_failed, before_replays),
        precision=precision.of_replays(used, replays),
        pieces=pieces,
        other_batch=None if same_batch else other_batch(main.updates, main.twin_updates),
        clip_rate=f"; the clip fired in {fired} of {len(clips)} updates" if any(clips) else "",
        courses=[main, *shortened(replays)],
        replays=dict(replays),
        own_reference=pieces == 1 and not twin_failed and (twin is None or twin is cell),
        data_parallel=data_parallel,
        state=state.compare(replays),
        watched=printed.watch(watch, cell, twin, replays, used in precision.EPSILONS, quiet if comparisons else None)
        if watch and twin
        else None,
    )


def trains_alone(cell: Ledger) -> bool:
    groups = [fact.value for fact in cell.facts(Seen.GROUP)]
    return cell.world_size > 1 and bool(groups) and max(groups) <= 1


def find_obstacle(cell: Ledger, twin: Ledger | None) -> Remark | None:
    if reasons := cell.facts(Seen.UNJUDGEABLE):
        return Remark("cannot_follow", reasons[0].value, about=reasons[0].value)
    if len({fact.value for run in (cell, twin or cell) for fact in run.facts(Seen.SHAPES)}) > 1:
        text = "Ranks, or the twin, hold parameters of other shapes. Only data parallelism can be judged."
        return Remark("other_shapes", text)
    if trains_alone(cell) and not cell.facts(Seen.DATA_PARALLEL):
        return Remark("never_joined", "Nothing else can be judged until the ranks train together.")
    among = optimizers.stepped(cell)
    if cell.facts(Seen.NEVER_STEPPED) or any(optimizers.stepped(Ledger([own])) != among for own in cell.ranks):
        return Remark("steps_by_rank", "The ranks do not step the same optimizers. Let every rank step every one.")
    if twin and len(among + optimizers.stepped(twin)) > 2 and sorted(among) != sorted(optimizers.stepped(twin)):
        text = "The script and its twin did not step the same optimizers. Raise steps, so that both reach all."
        return Remark("other_optimizers", text)
    for updates in (windows.updates_of(optimizers.only(cell, number, among)) for number in among or [0]):
        if not any(update.window for update in updates):
            text = "No backward() was seen before a step. Take the gradient with loss.backward()."
            return Remark("no_backward", text)
        if any(u.rows[0].gradient.any() for u in updates) and not any(np.any(u.own_sums) for u in updates):
            text = (
                "No backward reached the tensors that the optimizer steps, and they are no copy of the model's "
                "parameters. Audit the loop with an optimizer that holds those."
            )
            return Remark("not_reached", text)
    return None


def used_precision(cell: Ledger) -> str | None:
    used = {fact.value for fact in cell.facts(Seen.PRECISION)}
    return next((name for name in ("bf16", "fp16", "fp32", "fp64") if name in used), None)


def course(cell: Ledger, twin: Ledger | None) -> Course:
    twin_updates = windows.updates_of(twin)
    return Course(cell, windows.updates_of(cell, twin_updates), twin, twin_updates)


def shortened(replays: Mapping[str, Ledger]) -> list[Course]:
    """The exact replay, if it was there to reach the end of an epoch."""
    order = replays[Role.EXACT].first(Replay) if Role.EXACT in replays else None
    found = course(replays[Role.EXACT], replays.get(Role.TWIN)) if order and order.skipped_updates else None
    return [replace(found, shortened=True)] if found and found.updates else []


def _why_not_compared(main: Course, replays: Mapping[str, Ledger], twin_failed: bool, old: bool) -> Remark:
    if main.twin is None:
        why = "there is no twin. Put {micro_batch} and {accum_steps} among the script's arguments to get one."
        why = "its single-process twin did not run. Mend that first." if twin_failed else why
        return Remark("no_twin", f"Left unjudged are {BLIND_WITHOUT_TWIN}, as {why}", about=why)
    if windows.accumulates_alike(main.updates, main.twin_updates):
        return Remark(
            "twin_accumulates",
            "The twin accumulates as many micro-batches as this cell, so a wrong division by them would not show. "
            "Let {accum_steps} set their number.",
        )
    if main.twin is main.ledger:
        why = f"the script is its own twin, and makes {main.window} backwards in an update. Audit another layout."
    elif old:
        why = "the release that ran this cell did not give the twin its examples. Run it again in a new folder."
    elif missing := [role for role in (Role.EXACT, Role.TWIN) if role not in replays]:
        why = f"a replay of the script did not finish. See {missing[0]}-rank0.log in the cell's folder."
    elif facts := replays[Role.EXACT].facts(Seen.BATCH_STATISTICS):
        why = (
            f"the model's input is computed from its whole micro-batch ({facts[0].site}), and no DataLoader gives the "
            "examples before that. Take them from a DataLoader."
        )
    elif not any(update.fit.unclipped.any() for update in gradients.by_source(replays[Role.EXACT]).values()):
        why = "it was zero or not finite in fp32, with random numbers held still."
    else:
        why = (
            "the twin could not be given this cell's examples. Let one DataLoader make each micro-batch from single "
            "examples, with its batch_size or batch_sampler, or hand the model tensors that have one shape throughout."
        )
    return Remark("gradient_not_compared", f"The gradient could not be compared with the twin's: {why}", about=why)
