"""A verdict, and the causes that it can name."""

from dataclasses import dataclass, field

from sweepgrad.ledger import Gap

# id: (kind, fix), upstream first
CATALOGUE = {
    "effective_batch": (
        "recipe",
        "Divide the per-device batch by ranks x accumulation steps. If the larger batch is meant, retune the learning "
        "rate and the number of updates for it.",
    ),
    "duplicated_samples": (
        "bug",
        "Give each rank its own share of the data: a DistributedSampler with one seed on all ranks, or your "
        "framework's prepared DataLoader.",
    ),
    "same_order_each_epoch": (
        "bug",
        "Call sampler.set_epoch(epoch) before each epoch, and do not reseed the sampler's generator.",
    ),
    "uneven_window": (
        "bug",
        "Step after every full window, as in (i + 1) % accum_steps == 0, and at the end of an epoch. Divide a short "
        "last window by what it really holds.",
    ),
    "gradient_scale": (
        "bug",
        "Divide the loss by the number of micro-batches exactly once (Accelerate and the Trainer already do), and "
        "take the mean over ranks, not the sum (DDP already does).",
    ),
    "mean_of_means": (
        "bug",
        "Sum each micro-batch's loss, divide by the update's count over all micro-batches and ranks, and multiply by "
        "the world size to undo DDP's mean.",
    ),
    "gradients_dropped": (
        "bug",
        "Clear gradients only after the optimizer has stepped. Under Accelerate, call optimizer.zero_grad() after "
        "optimizer.step(), and never model.zero_grad().",
    ),
    "gradients_not_cleared": ("bug", "Call optimizer.zero_grad() once after every step, a skipped one too."),
    "ranks_not_synced": (
        "bug",
        "Run the last micro-batch's forward and backward through the DDP wrapper (not .module) and outside "
        "no_sync(), or all-reduce every gradient before the step.",
    ),
    "clip_before_unscale": ("bug", "Call scaler.unscale_(optimizer) before the clip."),
    "clip_each_micro": ("bug", "Clip once per update: after the last backward, just before the optimizer's step."),
    "clip_before_sync": (
        "recipe",
        "Clip after the all-reduce to match one process. Keep it only if clipping each rank's own gradient is meant.",
    ),
    "batch_dependent": (
        "recipe",
        "Use layers that treat each example alone (LayerNorm, GroupNorm), or keep the batch together: SyncBatchNorm "
        "or gathered negatives across ranks, and no accumulation.",
    ),
    "lr_schedule": (
        "bug",
        "Step the scheduler once per optimizer update, and count its length in updates. Accelerate steps a prepared "
        "scheduler once per process.",
    ),
    "metric_mismatch": (
        "bug",
        "Add up hits and counts over all ranks before dividing, and leave out the sampler's repeats (Accelerate: "
        "gather_for_metrics).",
    ),
    "unexplained": (
        "bug",
        "Change one key at a time from the reference to find which one matters, then look for code that depends on "
        "the rank, the world size or the batch's shape, or that edits gradients.",
    ),
}


@dataclass
class Cause:
    id: str
    evidence: str
    step: int
    site: str | None = None  # the user's file and line
    fix: str = ""  # where the catalogue's own does not fit
    kind: str = ""

    def __post_init__(self) -> None:
        self.kind, self.fix = CATALOGUE[self.id][0], self.fix or CATALOGUE[self.id][1]
        if self.site:
            self.evidence += f" ({self.site})"


@dataclass(frozen=True)
class Remark:
    """The report shows remarks with the same `id` and `about` once. Their texts may differ only in their figures."""

    id: str
    text: str
    about: str = ""


@dataclass
class Verdict:
    causes: list[Cause] = field(default_factory=list)
    doubts: list[Remark] = field(default_factory=list)  # each rules out `equivalent`, and says how to remove it
    unjudged: list[Remark] = field(default_factory=list)  # blind spots that leave the rest standing
    notes: list[Remark] = field(default_factory=list)
    gap: Gap | None = None
    precision_error: float | None = None

    def add(self, *causes: Cause | None) -> None:
        """Keeps the first cause of each id, in the catalogue's order."""
        for cause in causes:
            if cause is not None and not self.has(cause.id):
                self.causes.append(cause)
        self.causes.sort(key=lambda cause: list(CATALOGUE).index(cause.id))

    def doubt(self, id: str, text: str, about: str = "") -> None:
        self.doubts.append(Remark(id, text, about))

    def leave_unjudged(self, id: str, text: str, about: str = "") -> None:
        self.unjudged.append(Remark(id, text, about))

    def note(self, id: str, text: str, about: str = "") -> None:
        self.notes.append(Remark(id, text, about))

    def has(self, *ids: str) -> bool:
        return any(cause.id in ids for cause in self.causes)

    @property
    def word(self) -> str:
        return "differs" if self.causes else "inconclusive" if self.doubts else "equivalent"
