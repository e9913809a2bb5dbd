"""Does each update hold as many examples as the reference's, and each epoch the same ones?"""

from collections.abc import Iterator
from dataclasses import dataclass

from sweepgrad.diagnosis.answers import Answer, Difference, Remark, unknown
from sweepgrad.diagnosis.checks.examples import coverage, order, repeats, steps
from sweepgrad.diagnosis.evidence import Course, Evidence, samples
from sweepgrad.diagnosis.evidence.of_task import same_weights
from sweepgrad.diagnosis.evidence.orders import other_orders
from sweepgrad.ledger import Batches, Coverage, Epoch, Replay, Role, Seen, Start

LEAST_LABELS = 16  # Fewer may be the same on all ranks by chance.


@dataclass(frozen=True, kw_only=True)
class OtherBatch(Difference):
    smaller: bool


def differences(evidence: Evidence) -> Iterator[Difference]:
    if evidence.other_batch and not evidence.data_parallel:
        yield _other_batch(evidence, *evidence.other_batch)
    if evidence.main:
        yield from coverage.differences(evidence, evidence.main)
        yield from repeats.differences(evidence, evidence.main)
    for course in evidence.courses:
        yield from order.differences(course)
        yield from steps.differences(course)


def _other_batch(evidence: Evidence, size: int, meant: int) -> Difference:
    if evidence.main:
        ranks, window = evidence.cell.world_size, evidence.main.window
        layout = f"{ranks} x {window} micro-batches of {size / ranks / window:g}"
        text = f"an update holds {size} examples ({layout}), and the twin's {meant}"
    else:
        text = f"an update holds {size} examples, and the reference's {meant}"
    if (own := evidence.batches) and (other := evidence.reference_batches):
        text += f": {own.seen} examples were seen in {own.updates} updates, against {other.seen} in {other.updates}"
    return OtherBatch(text, 1, next((epoch.made_at for epoch in evidence.cell.of(Epoch)), None), smaller=size < meant)


def otherwise(evidence: Evidence) -> Answer:
    return _of_a_script(evidence, evidence.main) if evidence.main else _of_a_task(evidence)


def _of_a_script(evidence: Evidence, main: Course) -> Answer:
    if not all(samples.pieces(run[0]) for run in (main.updates, main.twin_updates) if run):
        return unknown(
            "examples_unseen",
            "The examples behind an update could not be seen, so the batch's size and repeats are unjudged. Take "
            "them from a DataLoader, or hand them to a torch.nn.Module as tensors.",
        )
    if evidence.data_parallel and evidence.other_batch:
        text = "The batch was divided among ranks that this script does not have. Use world_size=1."
        return unknown("batch_divided_for_nothing", text)
    if not (main.twin_updates or evidence.own_reference):
        return Answer("unknown")
    if main.twin and main.twin_updates and any(order.differences(Course(main.twin, main.twin_updates, None, []))):
        return unknown(
            "twin_repeats_its_order",
            "In one process the script gives two epochs in the same order, and in this layout it does not, so the two "
            "train on other batches. Call sampler.set_epoch(epoch) before each epoch, in every layout.",
        )
    if _same_labels(main):
        return unknown(
            "same_labels",
            "All ranks had the same labels in the same order, with other inputs. They may be the same examples, "
            "augmented apart: check that the stream gives each rank its own, or turn augmentation off for the audit.",
        )
    replay = evidence.exact.first(Replay) if evidence.exact else None
    if replay and replay.end_in_doubt:
        return unknown(
            "end_in_doubt",
            "With the middle of the epoch cut out, its last micro-batches got no step. That is a fault unless the "
            "script counts its way to the end by itself. Raise steps beyond one epoch, or audit it on less data.",
        )
    ended = next((course for course in evidence.courses if _saw_an_end(course)), None)
    detail = "the batch's size, and repeats"
    if ended and main.ledger.of(Epoch):
        detail = "the batch's size, repeats, and an epoch's end" + (", with its middle cut out" * ended.shortened)
    return Answer("agrees", detail, unjudged=list(_unjudged(evidence, main, ended)))


def _saw_an_end(course: Course) -> bool:
    return len(samples.epochs(course.updates, 0)) > 1 or bool(course.ledger.fact(Seen.ENDED))


def _unjudged(evidence: Evidence, main: Course, ended: Course | None) -> Iterator[Remark]:
    twin = evidence.replays.get(Role.TWIN)
    if not main.ledger.of(Epoch):
        yield Remark("order_unseen", "The order of examples from one epoch to the next: no DataLoader fed the model.")
    elif ended is None and not evidence.own_reference:
        text = "The end of an epoch and the next one's order: the script was stopped in its first. Raise steps."
        yield Remark("stopped_in_first_epoch", text)
    elif ended and ended.shortened and not (twin and twin.of(Coverage)) and not evidence.own_reference:
        yield Remark("coverage_unseen", "Whether an epoch holds every example: its sampler gave no list.")
    if (orders := other_orders(evidence)) and not orders.enough:
        text = "Whether the ranks' shares overlap: an index was not seen to mean the same example on each rank."
        yield Remark("other_orders", text)


def _same_labels(main: Course) -> bool:
    """Where no indices say which examples they are. Labels that come round in a cycle say nothing."""
    ranks = range(main.updates[0].ranks)
    pieces = [[piece for update in main.updates for piece in samples.pieces(update, rank)] for rank in ranks]
    if len(ranks) < 2 or any(piece.indices for piece in pieces[0]):
        return False
    labels = [[label for piece in own for label in piece.labels or ()] for own in pieces]
    own = labels[0]
    cycles = any(own[period:] == own[:-period] for period in range(1, len(own) // 2 + 1))
    return len(own) >= LEAST_LABELS and labels.count(own) == len(labels) and not cycles


def _of_a_task(evidence: Evidence) -> Answer:
    starts = [start for ranks in evidence.cell.across(Start) for start in ranks]
    meant = evidence.reference.first(Start) if evidence.reference else None
    if evidence.batches is None or (evidence.comparisons and not starts):
        return unknown("examples_unseen", "The examples were not recorded. Run the cell again in a new folder.")
    if len({start.data for start in (*starts, meant) if start}) > 1 or _other_streams(evidence, evidence.batches):
        return unknown(
            "other_examples",
            "The task gave other examples in another process, so the layouts did not see the same data. Seed what "
            "makes its data, and do not let it depend on the rank: sweepgrad shares the examples out.",
        )
    if starts and meant is None and evidence.cell.world_size > 1:  # On one rank, the replay is a single process.
        return unknown(
            "no_reference",
            "With no single-process run (reference=none, or it failed), a loss or data that depend on the number of "
            "ranks would not show.",
        )
    unjudged = []
    if starts and meant and not same_weights(starts[0], meant):
        text = "Curves and final metrics: the model does not start from the reference's weights."
        unjudged.append(Remark("other_first_weights", text))
    return Answer("agrees", f"{evidence.batches.examples} in an update", unjudged=unjudged)


def _other_streams(evidence: Evidence, own: Batches) -> bool:
    every = [batches for ranks in evidence.cell.across(Batches) for batches in ranks]
    if (other := evidence.reference_batches) and not evidence.other_batch:
        every.append(other)
    return any(batches.stream != own.stream for batches in every)
