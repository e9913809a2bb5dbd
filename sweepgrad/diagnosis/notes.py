"""What is worth knowing, and is no fault."""

import itertools
from collections.abc import Iterator

from sweepgrad.diagnosis import resume_notes, wording
from sweepgrad.diagnosis.answers import Remark
from sweepgrad.diagnosis.evidence import Course, Evidence, samples
from sweepgrad.diagnosis.evidence.update import Update
from sweepgrad.ledger import Batches, Epoch, Model, Seen

LONG = 0.2  # of the updates. A warm-up or a decay is at zero for one or two.
LEAST_UPDATES = 3
ZERO = 1e-12  # of the highest rate


def take(evidence: Evidence) -> Iterator[Remark]:
    for name in (Seen.STAND_IN, Seen.HELD_BACK):
        texts = dict.fromkeys(fact.value for run in evidence.runs for fact in run.facts(name))
        yield from (Remark(name, text, about=text) for text in texts)
    if evidence.batches:
        yield from _on_a_tasks_fields(evidence)
        yield from _on_how_it_ran(evidence)
    if evidence.obstacle:
        return
    if fact := evidence.cell.fact(Seen.COMPILED):
        text = f"What the script compiles{wording.at(fact.site)} ran uncompiled"
        yield Remark("compiled", f"{text}, so a fault of torch.compile would not show.")
    yield from _on_what_is_not_trained(evidence)
    if evidence.batches:
        yield from _on_a_task(evidence, evidence.batches)
        yield from _on_the_rate(evidence.batches.lr, "Task.scheduler, lr and steps")
    if main := evidence.main:
        yield from _on_ranks(evidence, main.updates)
        yield from _on_steps(evidence, main)
        yield from _on_the_rate([max(u.rows[0].lr) for u in main.updates if u.rows[0].lr], "the schedule's length")
    if evidence.made_up_for != 1:
        text = f"The gradient is {evidence.made_up_for:.3g} times the twin's, and the learning rate makes up for that."
        yield Remark("made_up_for", f"{text} With Adam, a clip or weight decay it would not.")
    if evidence.resume:
        yield from resume_notes.take(evidence.resume)
    if fact := evidence.cell.fact(Seen.RESUMED):
        yield Remark(
            "resumed",
            f"The run began from a checkpoint: its {fact.value} had the state of an earlier run"
            f"{wording.at(fact.site)}. To audit it from its start, point it at an empty folder.",
        )


def small_copy(evidence: Evidence) -> Remark | None:
    """What was shrunk, and what that leaves unjudged."""
    if not (shrunk := "; ".join(dict.fromkeys(fact.value for fact in evidence.cell.facts(Seen.SMALL_COPY)))):
        return None
    text = (
        f"The real job: this is a small copy, with {shrunk}. It cannot show the real weights' precision, memory or "
        "speed, nor a fault that needs the real numbers: a last short window, a schedule's length, or a world size or "
        "accumulation that is written into the code."
    )
    return Remark("small_copy", text, about=shrunk)


def _on_what_is_not_trained(evidence: Evidence) -> Iterator[Remark]:
    """One process may do the same, and then no check differs."""
    ranks = next(iter(evidence.cell.across(Model)), ())
    unreached = [set(fact.value) for fact in evidence.cell.facts(Seen.NO_GRADIENT)]
    unreached += [{name for name, was in zip(own.names, own.reached, strict=True) if not was} for own in ranks]
    if unreached and (names := sorted(set.intersection(*unreached))):
        yield Remark(
            "no_gradient",
            f"{wording.listed(names)} never got a gradient, though requires_grad is set there. If that is not meant, "
            "look for a detach(), a no_grad(), or reentrant checkpointing of inputs that need no gradient.",
            about=names[0],
        )
    if ranks and (names := ranks[0].not_stepped):
        text = f"No optimizer holds {wording.listed(names)}, though requires_grad is set there."
        yield Remark("not_stepped", f"{text} If that is meant, turn it off: the backward is then quicker.", names[0])


def _on_the_rate(rates: list[float], look_at: str) -> Iterator[Remark]:
    zero = [step for step, rate in enumerate(rates, 1) if rate <= ZERO * max(rates)]
    if zero and len(zero) == len(rates):
        text = f"The learning rate was 0 in every update, so nothing was trained. Check {look_at}."
        yield Remark("lr_always_zero", text)
    elif len(zero) >= max(LEAST_UPDATES, LONG * len(rates)):
        text = f"The learning rate was 0 in {wording.updates(zero)}, of {len(rates)}. Check {look_at}."
        yield Remark("lr_zero_for_long", text)


def _on_a_tasks_fields(evidence: Evidence) -> Iterator[Remark]:
    if evidence.reference and (fact := evidence.reference.fact(Seen.ACCUMULATED)):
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
    if fact := evidence.cell.fact(Seen.LR_IGNORED):
        yield Remark(
            "lr_ignored",
            f"lr has no effect: Task.scheduler sets rates of its own, up to {fact.value:.3g}. Let it start from "
            'optimizer.param_groups[0]["lr"].',
        )


def _on_how_it_ran(evidence: Evidence) -> Iterator[Remark]:
    if fact := evidence.cell.fact(Seen.BLOCKS):
        if blocks := fact.value:
            text = f"fully_shard was applied to {wording.listed(blocks)}, and then to the whole model."
        else:
            why = "its blocks did not run alike for every batch" if blocks is None else "no block of it stands alone"
            text = f"The model was sharded as one block, which saves little memory: {why}."
        yield Remark("sharded", text, about=text)
    if (graphs := evidence.cell.fact(Seen.GRAPHS)) and graphs.value == 0:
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
    if evidence.own_reference and evidence.pieces == 1:
        yield Remark("own_reference", "One process with no accumulation: the script is its own reference.")
    if first.ranks == 1:
        return
    update = max(updates, key=lambda update: update.window)
    backwards = update.backwards[0]
    if any(backward.synced and backward.inside_no_sync for backward in backwards):
        yield Remark(
            "no_sync_around_backward",
            "no_sync() covers the backward alone, so every micro-batch still syncs. That is correct but slow: "
            f"put the forward inside it too{wording.at(update.backward_site)}.",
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
            f"with seed + rank before the loop over the DataLoader{wording.at(passes[0].site)}.",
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
            f"To hold it back, step the scheduler only if scaler.get_scale() did not fall{wording.at(site)}.",
        )
    if course.twin_updates and len(rows) != len(course.twin_updates) and not evidence.other_batch:
        yield Remark(
            "number_of_updates", f"The script made {len(rows)} updates, and its twin {len(course.twin_updates)}."
        )
    idle = [clip for row in rows if row.gradient.any() for clip in row.clips if clip.norm == 0]
    if idle and not any(clip.norm for row in rows for clip in row.clips if clip.site == idle[0].site):
        yield Remark(
            "clip_without_gradient",
            f"The clip was given no gradient, so it does nothing{wording.at(idle[0].site)}. Give it a fresh "
            "model.parameters(), between the last backward and the step: a generator can be read only once. Under "
            "DeepSpeed, set gradient_clipping in its config.",
            about=str(idle[0].site),
        )
