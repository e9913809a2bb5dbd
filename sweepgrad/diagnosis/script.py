"""The verdict on a script's cell: what its ledger shows by itself, then what its twin adds."""

from dataclasses import dataclass

from sweepgrad.diagnosis import edits, flow, notes, samples, scale, schedule, twin, watched, windows
from sweepgrad.diagnosis.update import Update, distance, real_clips
from sweepgrad.diagnosis.verdict import Cause, Verdict
from sweepgrad.ledger import Epoch, Gap, Ledger

LEAVE_THE_GRADIENT = ("same_order_each_epoch", "lr_schedule", "metric_mismatch")
BLIND_WITHOUT_TWIN = "the effective batch, the gradient's scale, hand-written losses, the schedule and printed metrics"


@dataclass(frozen=True)
class Runs:
    """A cell's or a twin's ledgers."""

    main: Ledger
    quiet: Ledger | None = None  # see audit/quiet.py


@dataclass(frozen=True)
class Compared:
    """A cell's gradient against its twin's, in the updates where that means something."""

    ledger: Ledger  # the cell's run that was compared
    meetings: list[twin.Meeting]
    differing: twin.Meeting | None  # the first in which the gradients differ
    cause: Cause | None  # of that difference
    why_none: str  # why there are no meetings, if there are none
    inputs_changed: bool  # The same examples reached the model as other inputs, with no random draw to explain it.

    @property
    def agreed(self) -> bool:
        return bool(self.meetings) and self.differing is not self.meetings[0] and self.meetings[0].varied


def judge(runs: Runs, twin_runs: Runs | None, twin_failed: bool) -> Verdict:
    verdict, cell = Verdict(), runs.main
    if reasons := cell.facts("unjudgeable"):
        verdict.doubt("cannot_follow", reasons[0].value, about=reasons[0].value)
        return verdict
    if twin_runs and twin_runs.main.facts("unjudgeable"):
        twin_runs, twin_failed = None, True
    if len({fact.value for run in (runs, twin_runs or runs) for fact in run.main.facts("shapes")}) > 1:
        verdict.doubt(
            "other_shapes", "Ranks, or the twin, hold parameters of other shapes. Only data parallelism can be judged."
        )
        return verdict
    alone = cell.world_size > 1 and all(fact.value <= 1 for fact in cell.facts("group"))
    if alone and not cell.facts("data_parallel"):
        evidence = f"the script never joined a process group, so its {cell.world_size} ranks each trained alone"
        fix = "Call init_process_group and wrap the model in DDP. On a CPU, a framework may need telling (cpu=True)."
        verdict.add(Cause("ranks_not_synced", evidence, 1, fix=fix))
        return verdict
    if alone:
        verdict.note(
            "data_parallel", "The script uses nn.DataParallel, so it was audited as the one process that it is."
        )
        runs = Runs(Ledger(cell.ranks[:1]), Ledger(runs.quiet.ranks[:1]) if runs.quiet else None)

    Case(verdict, runs, twin_runs).judge(twin_failed)
    if alone and verdict.has("effective_batch"):
        verdict.causes = [cause for cause in verdict.causes if cause.id not in ("effective_batch", "lr_schedule")]
        verdict.doubt(
            "batch_divided_for_nothing",
            "The batch was divided among ranks that this script does not have. Use world_size=1.",
        )
    return verdict


class Case:
    def __init__(self, verdict: Verdict, runs: Runs, twin_runs: Runs | None) -> None:
        self.verdict, self.runs, self.twin_runs = verdict, runs, twin_runs
        self.cell, self.twin = runs.main, twin_runs.main if twin_runs else None
        self.trusted = twin.updates_of(self.twin)
        self.updates = twin.updates_of(self.cell, self.trusted)
        self.finite = [update for update in self.updates if update.finite]

    def judge(self, twin_failed: bool) -> None:
        verdict = self.verdict
        self._judge_flow()
        if not any(update.path.unclipped.any() for update in self.finite):
            verdict.doubt(
                "no_usable_gradient",
                f"None of the {len(self.updates)} updates had a gradient that was finite and not zero. Raise steps, "
                "so that the loss scale can settle.",
            )
            return
        self._judge_examples()
        weighed = scale.weigh(self.updates, self.trusted)
        verdict.add(by_hand := edits.clip_before_unscale(self.updates, self.trusted))
        verdict.add(*(cause for cause in weighed.causes if not (by_hand and cause.id == "gradient_scale")))
        verdict.gap = weighed.gap or verdict.gap
        if self.twin_runs and self.twin and self.trusted:
            self._judge_against_twin(self.twin_runs, weighed.settled)
            schedule.judge(verdict, self.cell, self.updates, self.trusted)
            for fact in self.cell.facts("watch")[:1]:
                quiet = (self.runs.quiet, self.twin_runs.quiet)
                watched.judge(verdict, fact.value, (self.cell, self.twin), quiet)
        else:
            self._judge_alone(twin_failed)
        self._measure_the_fault()
        notes.take(verdict, self.updates, self.trusted)

    def _measure_the_fault(self) -> None:
        """A wrong gradient must not be shown beside the small error of a check that it passed."""
        verdict = self.verdict
        steps = [cause.step for cause in verdict.causes if cause.id not in LEAVE_THE_GRADIENT]
        if steps and verdict.gap and verdict.gap.score <= 1:
            verdict.gap = None
            for update, other in list(zip(self.updates, self.trusted, strict=False))[min(steps) - 1 :][:1]:
                comparable = update.finite and other.finite and samples.same_examples(update, other, trust_indices=True)
                if comparable and distance(update.rows[0].weights, other.rows[0].weights) <= twin.SAME_WEIGHTS:
                    gap = Gap(distance(update.rows[0].gradient, other.rows[0].gradient), twin.LATER_TOLERANCE)
                    verdict.gap = gap if gap.score > 1 else None

    def _judge_flow(self) -> None:
        meant = next((clip.threshold for u in self.trusted for clip in real_clips(u.rows[0]) if clip.scale == 1), None)
        for update in self.updates:
            found = flow.causes(update, meant)
            left_over = windows.is_left_over_from_an_epoch(update)
            self.verdict.add(*(cause for cause in found if not (left_over and cause.id == "gradients_dropped")))
        self.verdict.add(schedule.ranks_drift(self.updates, self.verdict.has("ranks_not_synced")))
        gaps = [Gap(update.path.residual, update.tolerance) for update in self.finite]
        self.verdict.gap = next(
            (gap for gap in gaps if gap.score > 1), max(gaps, key=lambda gap: gap.score, default=None)
        )

    def _judge_examples(self) -> None:
        verdict, updates = self.verdict, self.updates
        verdict.add(samples.duplicated_samples(updates, self.cell), samples.same_order_each_epoch(updates, self.cell))
        verdict.add(samples.repeated_rows(updates, self.trusted), samples.cycled(updates, self.cell))
        verdict.add(windows.uneven_window(updates, self.cell, self.trusted, self.twin))
        if len(samples.epochs(updates, 0)) == 1 and not self.cell.facts("ended"):
            verdict.leave_unjudged(
                "stopped_in_first_epoch",
                "The end of an epoch and the next one's order: the script was stopped in its first. Raise steps.",
            )
        if not all(samples.pieces(run[0]) for run in (updates, self.trusted) if run):
            verdict.doubt(
                "examples_unseen",
                "The examples behind an update could not be seen, so the batch's size and repeats are unjudged. Take "
                "them from a DataLoader, or hand them to a torch.nn.Module as tensors.",
            )
        elif not self.cell.of(Epoch):
            verdict.leave_unjudged(
                "order_unseen", "The order of examples from one epoch to the next: no DataLoader fed the model."
            )
        if self.trusted and windows.accumulates_alike(updates, self.trusted):
            verdict.doubt(
                "twin_accumulates",
                "The twin accumulates as many micro-batches as this cell, so a wrong division by them would not show. "
                "Let {accum_steps} set their number.",
            )

    def _judge_against_twin(self, twin_runs: Runs, settled: bool) -> None:
        verdict, compared = self.verdict, self._compare_gradients(twin_runs)
        if not compared.agreed:  # Equal gradients from equal examples clear these, however a script counts or weighs.
            verdict.add(samples.effective_batch(self.updates, self.trusted))
            if why := twin.batch_statistics(self.cell, self.updates[0]):
                verdict.add(Cause("batch_dependent", why, 1))
        self._judge_the_clip(compared)
        self._judge_the_gap(compared)
        self._judge_edits(bool(compared.meetings) and compared.differing is None)
        gradient_stands = all(cause.id in LEAVE_THE_GRADIENT for cause in verdict.causes)
        if gradient_stands and not any(meeting.varied for meeting in compared.meetings):
            # One example over and over still shows a penalty's weight, but nothing that depends on the batch.
            by_hand = self.cell.facts("hand_written")
            covered = all(compared.meetings and fact.value == "penalty" for fact in by_hand)
            why = "it picks its examples at random" if compared.meetings else compared.why_none
            self._admit_no_meeting(why, settled and covered and not compared.inputs_changed)
        optimizers = [run.facts("optimizer")[0].value for run in (self.cell, twin_runs.main)]
        if optimizers[0] != optimizers[1]:
            fix = "Use the same optimizer settings in every layout."
            verdict.add(
                Cause("unexplained", f"the optimizer is {optimizers[0]}, and the twin's {optimizers[1]}", 1, fix=fix)
            )

    def _compare_gradients(self, twin_runs: Runs) -> Compared:
        """In the main runs if they had the same weights and examples, and else in the quiet runs."""
        ledgers = self.cell, twin_runs.main
        meetings = twin.meetings(*ledgers) if twin.meet_as_they_are(*ledgers) else []
        why_none = "its quiet run did not finish (see quiet-rank0.log in its folder, and in the twin's)"
        if not meetings and self.runs.quiet and twin_runs.quiet:
            ledgers, why_none = (self.runs.quiet, twin_runs.quiet), "it did not get the twin's weights and examples"
            meetings = twin.meetings(*ledgers)
        full = windows.usual(self.updates)
        explained = [(meeting, twin.explain(meeting, ledgers[0], full)) for meeting in meetings]
        # Where chance came between the two runs, only an agreement or an exact explanation means anything.
        told = [
            (m, c) for m, c in explained if m.certain or c is None or c.id not in ("unexplained", "batch_dependent")
        ]
        inputs_changed = False
        if explained and not told:
            why_none = "it draws random numbers that could not be held still"
            if not any(ledgers[0].facts(name) for name in ("random", "random_outside_torch", "varying_data")):
                inputs_changed = True
                why_none = (
                    "the model got other inputs from the same examples, so something before it depends on the batch, "
                    "or draws from a generator of its own"
                )
        differing, cause = next(((meeting, cause) for meeting, cause in told if cause), (None, None))
        return Compared(ledgers[0], [meeting for meeting, _ in told], differing, cause, why_none, inputs_changed)

    def _judge_the_clip(self, compared: Compared) -> None:
        if self.verdict.has("clip_before_unscale", "clip_each_micro", "clip_before_sync", "ranks_not_synced"):
            return
        by_rank = scale.unequal_ranks(self.updates)
        equal_steps = [m.update.step for m in compared.meetings if m is not compared.differing]
        cleared = by_rank and by_rank.step in equal_steps and compared.agreed
        self.verdict.add(scale.other_threshold(self.updates, self.trusted) if not by_rank or cleared else by_rank)

    def _judge_the_gap(self, compared: Compared) -> None:
        verdict, meeting, cause = self.verdict, compared.differing, compared.cause
        if meeting and cause:
            verdict.gap = meeting.gap if meeting.gap.score > 1 else Gap(meeting.gap.error, twin.ROUNDING)
            if not any(known.step <= cause.step and known.id not in LEAVE_THE_GRADIENT for known in verdict.causes):
                clip = edits.early_clip(meeting.update, compared.ledger) if cause.id == "unexplained" else None
                self._add_unless_edited(clip or cause, meeting.twin)
        elif compared.meetings and not (verdict.gap and verdict.gap.score > 1 and verdict.causes):
            verdict.gap = compared.meetings[0].gap

    def _add_unless_edited(self, cause: Cause, other: Update) -> None:
        if cause.id != "unexplained" or scale.intact(other):
            self.verdict.add(cause)

    def _judge_edits(self, agreed: bool) -> None:
        """The gradient at the optimizer is not the sum of the backwards, and no known fault is the reason."""
        edited = next((update for update in self.finite if update.path.residual > update.tolerance), None)
        if edited is None or any(cause.id not in LEAVE_THE_GRADIENT for cause in self.verdict.causes):
            return
        twin_is_plain = self.trusted and all(u.path.residual <= u.tolerance for u in self.trusted if u.finite)
        if twin_is_plain and not (agreed and edited.step == 1):
            evidence = f"about {edited.path.residual:.2%} of the optimizer's gradient did not come from the backwards"
            self.verdict.add(Cause("unexplained", evidence, edited.step, edited.rows[0].site))
        elif agreed:
            self.verdict.leave_unjudged(
                "edits_like_the_twin", "Later updates: the script edits its gradients, as its twin does."
            )
        else:
            self.verdict.doubt(
                "edits_gradients",
                "The script edits its gradients between the backward and the step, in a way that could not be matched "
                "with one process. Turn that off for the audit.",
            )

    def _admit_no_meeting(self, why: str, settled: bool) -> None:
        advice = (
            "Seed the script, and give each update the same examples in every layout, as a DistributedSampler does."
        )
        if twin.compares_examples(self.updates[0], self.trusted[0]):
            self.verdict.doubt(
                "may_compare_examples",
                f"The loss may compare a batch's examples with each other, and {why}. {advice}",
                about=why,
            )
        elif settled:
            self.verdict.leave_unjudged(
                "batch_dependence_unseen", f"Whether the model and the loss treat each example alone: {why}.", about=why
            )
        else:
            by_hand = self.cell.facts("hand_written")
            loss = "The loss is not made of torch's loss functions alone, and its" if by_hand else "The"
            self.verdict.doubt(
                "gradient_not_compared",
                f"{loss} gradient could not be compared with the twin's: {why}. {advice}",
                about=f"{loss} {why}",
            )

    def _judge_alone(self, twin_failed: bool) -> None:
        verdict, first = self.verdict, self.updates[0]
        if not verdict.has("clip_each_micro", "clip_before_sync"):
            verdict.add(scale.unequal_ranks(self.updates))
        if why := twin.batch_statistics(self.cell, first):
            verdict.add(Cause("batch_dependent", why, 1))
        if first.ranks == 1 and windows.usual(self.updates) == 1 and not twin_failed:
            verdict.note("own_reference", "One process with no accumulation: the script is its own reference.")
            return
        self._judge_edits(agreed=False)
        if twin_failed:
            why = "its single-process twin did not run. Mend that first."
        else:
            why = "there is no twin. Put {micro_batch} and {accum_steps} among the script's arguments to get one."
        seen = "" if verdict.causes else "Clearing, syncing, clipping and the weighting of pieces showed no fault. "
        verdict.doubt("no_twin", f"{seen}Left unjudged are {BLIND_WITHOUT_TWIN}, as {why}", about=seen + why)
