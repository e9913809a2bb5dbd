"""Two commands make other examples of the same data, or take them from other data or in another kind of order."""

from sweepgrad.diagnosis.against.aspect import FAULT_OF_THE_OTHER, MEND_THE_OTHER, OtherExamples
from sweepgrad.diagnosis.findings import Cause, each_named

FIXES = {
    FAULT_OF_THE_OTHER: MEND_THE_OTHER,
    "data set": "Give both the same data, filter and split.",
    "order": "Shuffle or sample as the other command does.",
    "examples in an epoch": "Give the sampler the other command's indices or weights.",
    "random numbers": "Augment each batch as the other command does.",
}

CAUSE = Cause(
    id="examples_differ",
    kind="bug",
    check="examples",
    symptom="A port's loss starts elsewhere, or its model is worse on the old evaluation.",
    meaning=__doc__,
    fix="Prepare each example as the other command does: its normalisation, tokenizer, truncation, augmentation and "
    "labels.",
    explains={OtherExamples: each_named(FIXES)},
)
