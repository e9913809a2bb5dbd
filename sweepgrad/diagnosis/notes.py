"""What is worth knowing, and is no fault."""

import itertools
from collections.abc import Iterator

from sweepgrad.diagnosis import wording
from sweepgrad.diagnosis.evidence import Course, Evidence, samples
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.diagnosis.verdict import Remark
from sweepgrad.ledger import Batches, Epoch, Seen


def take(evidence: Evidence) -> Iterator[Remark]:
    for name in (Seen.STAND_IN, Seen.HELD_BACK, Seen.UNGUARDED):
        runs = [evidence.cell, *evidence.replays.values()]
        runs += [evidence.reference] if evidence.reference and name == Seen.UNGUARDED else []
        facts = (fact for run in runs for fact in run.facts(name))
        yield from (Remark(name, text, about=text) for text in dict.fromkeys(fact.value for fact in facts))
    if evidence.batches:
        yield from _on_a_tasks_fields(evidence)
        yield from _on_how_it_ran(evidence)
    if evidence.obstacle:
        return
    for fact in evidence.cell.facts(Seen.COMPILED)[:1]:
        text = f"What the script compiles{_at(fact.site)} ran uncompiled, so a fault of torch.compile would not show."
        yield Remark("compiled", text)
    if evidence.batches:
        yield from _on_a_task(evidence, evidence.batches)
    for course in evidence.courses[:1]:
        yield from _on_ranks(evidence, course.updates)
        yield from _on_steps(evidence, course)


def _at(site: str | None) -> str:
    return f" ({site.partition(' > ')[0]})" if site else ""


def _on_a_tasks_fields(evidence: Evidence) -> Iterator[Remark]:
    for fact in evidence.reference.facts(Seen.ACCUMULATED) if evidence.reference else ():
        found = fact.value
        why = "got its process killed, as when memory runs out" if found["killed"] else "did not fit in memory"
        size = f"{found['pieces']} micro-batches of up to {found['size']}"
        yield Remark("reference_accumulates", f"The reference's whole batch {why}, so it accumulates {size}.")
    for name, found in {fact.value["name"]: fact.value for fact in evidence.cell.facts(Seen.NO_MEAN)}.items():
        what = "a mean over examples, and not over Task.count" if found["over_examples"] else "no mean"
        yield Remark(
            "metric_is_no_mean",
            f"The held-out {name} is wrong: it is {what}, but Task.metrics are averaged over batches. On "
            f"{found['examples']} examples it gave {found['whole']:.4g}, and {found['parts']:.4g} in smaller batches. "
            "Move it to Task.predict and Task.score, which see the whole held-out set.",
            about=name,
        )
    for name, kind in dict(fact.value for fact in evidence.cell.facts(Seen.TERM_FOR_THE_LOG)).items():
        what = "has no gradient" if kind == "constant" else "equals the sum of the others"
        text = f"The loss term {name} {what}, but is added to the loss. If it is only for the log, remove it."
        yield Remark("term_for_the_log", text, about=name)
    for fact in evidence.cell.facts(Seen.LR_IGNORED):
        yield Remark(
            "lr_ignored",
            f"lr has no effect: Task.scheduler sets rates of its own, up to {fact.value:.3g}. Let it start from "
            'optimizer.param_groups[0]["lr"].',
        )
    if evidence.cell.facts(Seen.LR_ALWAYS_ZERO):
        text = "The learning rate was 0 in every update, so nothing was trained. Check Task.scheduler, lr and steps."
        yield Remark("lr_always_zero", text)


def _on_how_it_ran(evidence: Evidence) -> Iterator[Remark]:
    for blocks in (fact.value for fact in evidence.cell.facts(Seen.BLOCKS)[:1]):
        if blocks:
            text = f"fully_shard was applied to {wording.listed(blocks)}, and then to the whole model."
        else:
            why = "its blocks did not run alike for every batch" if blocks is None else "no block of it stands alone"
            text = f"The model was sharded as one block, which saves little memory: {why}."
        yield Remark("sharded", text, about=text)
    if any(fact.value == 0 for fact in evidence.cell.facts(Seen.GRAPHS)[:1]):
        yield Remark("nothing_compiled", "torch.compile made no graph of this loss, so all of it ran uncompiled.")


def _on_a_task(evidence: Evidence, batches: Batches) -> Iterator[Remark]:
    if batches.skipped:
        text = f"{batches.skipped} of {batches.updates} steps were skipped: an overflow, or nothing to count."
        yield Remark("skipped_steps", text)
    if batches.diverged_at and not evidence.diverged_alone:
        yield Remark("diverged", f"The loss has not been finite since update {batches.diverged_at}.")
    if evidence.split and evidence.split.precision != "float64":
        text = (
            "The task did not run in float64, or did not fit, so the split check ran in fp32 against a measured floor."
        )
        yield Remark("split_in_fp32", text)
    if any(comparison.threshold for comparison in evidence.comparisons):
        yield Remark(
            "clip_rate", f"At your max_norm, the clip fired in {batches.clipped} of {batches.updates} updates."
        )


def _on_ranks(evidence: Evidence, updates: list[Update]) -> Iterator[Remark]:
    first = updates[0]
    if evidence.data_parallel:
        text = "The script uses nn.DataParallel, so it was audited as the one process that it is."
        yield Remark("data_parallel", text)
    if evidence.own_reference:
        yield Remark("own_reference", "One process with no accumulation: the script is its own reference.")
    if first.ranks == 1:
        return
    update = max(updates, key=lambda update: update.window)
    backwards = update.backwards[0]
    if any(backward.synced and backward.inside_no_sync for backward in backwards):
        yield Remark(
            "no_sync_around_backward",
            "no_sync() covers the backward alone, so every micro-batch still syncs. That is correct but slow: "
            f"put the forward inside it too{_at(update.backward_site)}.",
            about=str(update.backward_site),
        )
    elif update.rows[0].syncs >= len(backwards) > 1 and not update.rows[0].sharded:
        text = "Gradients are synced on every micro-batch. That is correct but slow: only the last one needs it."
        yield Remark("syncs_every_micro_batch", text)
    states = [[piece.random_state for piece in samples.pieces(first, rank)[:1]] for rank in range(first.ranks)]
    if any(states[0]) and states.count(states[0]) == first.ranks:
        text = "All ranks draw the same dropout masks. Seed with seed + rank once the model is built."
        yield Remark("same_dropout_masks", text)
    # A replay is seeded by sweepgrad, so the main run must show that the script's own seeds are equal too.
    draws = [fact.value for fact in evidence.exact.facts(Seen.DATA_DRAWS)] if evidence.exact else []
    passes = next(iter(evidence.cell.across(Epoch)), ())
    alike = [draw[0] for draw in draws[0] if all(draw in own for own in draws)] if len(draws) == first.ranks else []
    seeds = [[(epoch.seeds or [])[number : number + 1] for epoch in passes] for number in alike]
    if any(own and own[0] and own.count(own[0]) == first.ranks for own in seeds):
        yield Remark(
            "same_augmentation",
            "All ranks draw the same random numbers while loading data, so they augment their examples alike. Seed "
            f"with seed + rank before the loop over the DataLoader{_at(passes[0].site)}.",
        )


def _on_steps(evidence: Evidence, course: Course) -> Iterator[Remark]:
    rows = [update.rows[0] for update in course.updates]
    if skipped := sum(row.skipped for row in rows):
        yield Remark("skipped_steps", f"{skipped} of {len(rows)} steps were skipped for an overflow.")
    if moved := sum(row.skipped and row.lr != following.lr for row, following in itertools.pairwise(rows)):
        site = next((fact.site for fact in course.ledger.facts(Seen.SCHEDULER_STEP)), None)
        yield Remark(
            "schedule_over_skipped_steps",
            f"The schedule moved on over {moved} of the skipped steps, so the learning rate runs ahead of the weights. "
            f"To hold it back, step the scheduler only if scaler.get_scale() did not fall{_at(site)}.",
        )
    if course.twin_updates and len(rows) != len(course.twin_updates) and not evidence.other_batch:
        yield Remark(
            "number_of_updates", f"The script made {len(rows)} updates, and its twin {len(course.twin_updates)}."
        )
    idle = [clip for row in rows if row.gradient.any() for clip in row.clips if clip.norm == 0]
    if idle and not any(clip.norm for row in rows for clip in row.clips if clip.site == idle[0].site):
        yield Remark(
            "clip_without_gradient",
            f"The clip was given no gradient, so it does nothing{_at(idle[0].site)}. Give it a fresh "
            "model.parameters(), between the last backward and the step: a generator can be read only once.",
            about=str(idle[0].site),
        )
