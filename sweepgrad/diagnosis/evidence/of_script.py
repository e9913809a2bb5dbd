"""The evidence on a script's cell: its main run, its twin's, and its replays."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from sweepgrad.diagnosis.answers import Remark
from sweepgrad.diagnosis.evidence import chain, optimizers, parting, peers, precision, printed, state, windows
from sweepgrad.diagnosis.evidence.batch_size import other_batch
from sweepgrad.diagnosis.evidence.bundle import Course, Evidence
from sweepgrad.diagnosis.evidence.sketches import distance
from sweepgrad.diagnosis.evidence.update import real_clips
from sweepgrad.diagnosis.tolerances import SAME_WEIGHTS
from sweepgrad.ledger import Ledger, Model, Replay, Role, Row, Seen

BLIND_WITHOUT_TWIN = "the effective batch, the gradient's scale, hand-written losses, the schedule and printed metrics"


def gather(
    cell: Ledger,
    replays: Mapping[str, Ledger],
    twin: Ledger | None,
    twin_error: str | None = None,
    trusted: bool = False,
) -> Evidence:
    """`twin_error`: what ended the twin's own run, if it failed. A `trusted` cell is a reference in any layout."""
    if twin and (twin.facts(Seen.UNJUDGEABLE) or not twin.of(Row)):
        why = twin.fact(Seen.UNJUDGEABLE)
        twin, twin_error = None, why.value if why else "It made no update."
    if obstacle := find_obstacle(cell, twin):
        return Evidence(cell, twin, obstacle, never_joined=obstacle.id == "never_joined")
    among, each = optimizers.stepped(cell), []
    for number in among:
        own = optimizers.only(cell, number, among)
        other = own if twin is cell else twin and optimizers.only(twin, number, among)
        found = _of_one_optimizer(own, optimizers.replays_of(replays, number, among), other, twin_error)
        name = optimizers.names(cell).get(number, "an optimizer")
        found = replace(found, own_reference=True) if trusted else found
        each.append(replace(found, optimizer=name if len(among) > 1 else None))
    return replace(each[0], others=each[1:])


def _of_one_optimizer(
    cell: Ledger, every_replay: Mapping[str, Ledger], twin: Ledger | None, twin_error: str | None
) -> Evidence:
    replays = {name: as_one_process(ledger) for name, ledger in finished(every_replay).items()}
    data_parallel, cell = trains_alone(cell), as_one_process(cell)
    main, used, arrows = course(cell, twin), used_precision(cell), chain.of_replays(replays)
    pieces = cell.world_size * main.window
    differing = next((found for found in arrows.gradients if found.outcome == "differs"), None)
    clips = [real_clips(update.rows[0]) for update in main.updates]
    fired = sum(any(clip.norm > clip.threshold for clip in row) for row in clips)
    return Evidence(
        cell,
        twin,
        comparisons=arrows.gradients,
        clipped=arrows.clipped,
        moves=arrows.moves,
        made_up_for=arrows.made_up_for,
        not_finite=arrows.not_finite,
        parting=parting.find(differing, replays) if differing else parting.Parting(),
        not_compared=_why_not_compared(main, replays, arrows, twin_error),
        failed_runs=_failed_runs(every_replay, used),
        precision=precision.of_replays(used, replays),
        pieces=pieces,
        other_batch=other_batch(main.updates, main.twin_updates) if main.twin_updates else None,
        clip_rate=f"; the clip fired in {fired} of {len(clips)} updates" if any(clips) else "",
        courses=[main, *shortened(replays)],
        replays=replays,
        own_reference=pieces == cell.processes == 1 and not twin_error and (twin is None or twin is cell),
        data_parallel=data_parallel,
        state=state.of_replays(replays),
        watched=printed.watch(cell, twin, replays, used in precision.EPSILONS) if twin else [],
    )


def finished(replays: Mapping[str, Ledger]) -> dict[str, Ledger]:
    return {name: ledger for name, ledger in replays.items() if not ledger.fact(Seen.REPLAY_FAILED)}


def _failed_runs(replays: Mapping[str, Ledger], used: str | None) -> dict[str, Remark]:
    """By the check that such a replay was run for."""
    found = {}
    for name, ledger in replays.items():
        order, failure = ledger.first(Replay), ledger.fact(Seen.REPLAY_FAILED)
        if order and failure:
            check = "precision" if order.role in (Role.LOW, Role.NUDGED) else "gradient"
            what = "the other command" if order.against and order.alone else "the script"
            text = f'A short rerun of {what} for the {check} check did not finish: "{failure.value}"'
            text += f" See {order.name}-rank0.log in the cell's folder."
            if used in precision.EPSILONS and order.role != Role.LOW:
                text += f" It ran in fp32. If the script insists on {used}, tell it to use fp32 for the audit."
            found[check] = Remark("replay_failed", text, name)
        if order and order.error_at_the_end:
            text = (
                "To reach the end of an epoch, the script was rerun with the middle of the epoch cut out, and that did "
                f'not finish: "{order.error_at_the_end}" If it is only the cut that it cannot stand, raise steps '
                "beyond one epoch, or audit it on less data."
            )
            found["examples"] = Remark("end_failed", text)
    return found


def trains_alone(cell: Ledger) -> bool:
    groups = [fact.value for fact in cell.facts(Seen.GROUP)]
    return cell.world_size > 1 and bool(groups) and max(groups) <= 1


def as_one_process(run: Ledger) -> Ledger:
    """Only rank 0, if the ranks each trained alone."""
    return Ledger(run.ranks[:1]) if trains_alone(run) else run


def find_obstacle(cell: Ledger, twin: Ledger | None) -> Remark | None:
    if reasons := cell.facts(Seen.UNJUDGEABLE):
        return Remark("cannot_follow", reasons[0].value, about=reasons[0].value)
    if found := peers.other_batches(cell):
        text = (
            "Ranks that share each layer take other examples, as under sequence or expert parallelism. That cannot be "
            "judged. Audit the same loop with one batch for all of them."
        )
        return Remark("other_batches", "Nothing else can be judged until they do." if found.taken_for_one else text)
    if _splits_the_model(cell, twin):
        text = "Each rank holds its own part of the model, as plain tensors. Only a split by DTensor can be judged."
        return Remark("other_shapes", text)
    if trains_alone(cell) and not cell.facts(Seen.DATA_PARALLEL):
        return Remark("never_joined", "Nothing else can be judged until the ranks train together.")
    among = optimizers.stepped(cell)
    if cell.facts(Seen.NEVER_STEPPED) or any(optimizers.stepped(Ledger([own])) != among for own in cell.ranks):
        return Remark("steps_by_rank", "The ranks do not step the same optimizers. Let every rank step every one.")
    its_own = optimizers.stepped(twin) if twin else among
    if max(len(among), len(its_own)) > 1 and sorted(among) != sorted(its_own):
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


def _splits_the_model(cell: Ledger, twin: Ledger | None) -> bool:
    """The ranks hold other shapes than each other, or than the twin and with other values than each other."""
    shapes = [model.shapes for rank in range(cell.world_size) for model in cell.of(Model, rank) if model.shapes]
    if any(own != shapes[0] for own in shapes):
        return True
    meant = twin.first(Model) if twin else None
    if not (shapes and meant and sorted(meant.shapes) != sorted(shapes[0])):
        return False
    rows = next(iter(cell.across(Row)), ())
    return any(distance(row.weights, rows[0].weights) > SAME_WEIGHTS for row in rows)


def used_precision(cell: Ledger) -> str | None:
    used = {fact.value for fact in cell.facts(Seen.PRECISION)}
    return next((name for name in ("bf16", "fp16", "fp32", "fp64") if name in used), None)


def course(cell: Ledger, twin: Ledger | None) -> Course:
    return Course(cell, windows.updates_of(cell, twin), twin, windows.updates_of(twin))


def shortened(replays: Mapping[str, Ledger]) -> list[Course]:
    """The exact replay, if it was there to reach the end of an epoch."""
    order = replays[Role.EXACT].first(Replay) if Role.EXACT in replays else None
    found = course(replays[Role.EXACT], replays.get(Role.TWIN)) if order and order.skipped_updates else None
    return [replace(found, shortened=True)] if found and found.updates else []


def _why_not_compared(
    main: Course, replays: Mapping[str, Ledger], arrows: chain.Chain, twin_error: str | None
) -> Remark:
    if main.twin is None:
        why = "there is no twin. One takes {micro_batch} and {accum_steps} among its arguments, and reference=auto."
        if twin_error:
            why = f'its single-process twin did not run: "{twin_error}" Mend that first.'
        return Remark("no_twin", f"Left unjudged are {BLIND_WITHOUT_TWIN}, as {why}", about=why)
    if windows.accumulates_alike(main.updates, main.twin_updates):
        return Remark(
            "twin_accumulates",
            "No setting was found that turns the script's accumulation off, so the single process that it is held "
            "against accumulates too, and would share a mistake in that. Put {accum_steps} into the command in place "
            "of that number.",
        )
    if main.twin is main.ledger:
        why = f"the script is its own twin, and makes {main.window} backwards in an update. Audit another layout."
    elif Role.EXACT not in replays or Role.TWIN not in replays:
        why = "the script was not rerun for it."
    elif facts := replays[Role.EXACT].facts(Seen.BATCH_STATISTICS):
        why = (
            f"the model's input is computed from its whole micro-batch ({facts[0].site}), and no DataLoader gives the "
            "examples before that. Take them from a DataLoader."
        )
    elif not any(update.fit.unclipped.any() for update in chain.fed_updates(replays[Role.EXACT]).values()):
        why = "it was zero or not finite in fp32, with random numbers held still."
    elif arrows.moves:
        why = "the script changes its weights between an update's first forward and its step, and the twin otherwise."
    else:
        why = (
            "the twin could not be given this cell's examples. Let one DataLoader make each micro-batch from single "
            "examples, with its batch_size or batch_sampler, or hand the model tensors that have one shape throughout."
        )
    return Remark("gradient_not_compared", f"The gradient could not be compared with the twin's: {why}", about=why)
