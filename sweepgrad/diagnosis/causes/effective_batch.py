"""An update holds another number of examples than the reference's."""

from collections.abc import Iterator

from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.verdict import Cause, Finding
from sweepgrad.ledger import Epoch


def find(evidence: Evidence) -> Iterator[Finding]:
    if evidence.other_batch is None or evidence.data_parallel:
        return
    size, meant = evidence.other_batch
    if evidence.courses:
        ranks, window = evidence.cell.world_size, evidence.courses[0].window
        layout = f"{ranks} x {window} micro-batches of {size / ranks / window:g}"
        fix = "Divide the batch by ranks and accumulation steps only once: {micro_batch} is already each piece's."
        site = next((epoch.made_at for epoch in evidence.cell.of(Epoch)), None)
        text = f"an update holds {size} examples ({layout}), and the twin's {meant}"
        yield Finding(text, 1, site, fix if size < meant else "")
        return
    text = f"an update holds {size} examples, and the reference's {meant}"
    if (own := evidence.batches) and (other := evidence.reference_batches):
        text += f": {own.seen} examples were seen in {own.updates} updates, against {other.seen} in {other.updates}"
    fix = "Leave micro_batch unset, so that it follows from effective_batch, or lower effective_batch to match."
    yield Finding(text, 1, fix=fix if size < meant else "")


CAUSE = Cause(
    id="effective_batch",
    kind="recipe",
    check="examples",
    symptom="More GPUs give a worse model in as many epochs.",
    meaning=__doc__,
    fix="Divide the per-device batch by ranks x accumulation steps. If the larger batch is meant, retune the "
    "learning rate and the number of updates for it.",
    find=find,
)
