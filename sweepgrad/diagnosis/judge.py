"""One judge for tasks and scripts."""

from sweepgrad.diagnosis import notes
from sweepgrad.diagnosis.causes import CAUSES
from sweepgrad.diagnosis.checks import CHECKS
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.resolve import merge, resolve
from sweepgrad.diagnosis.verdict import Answer, Verdict


def judge(evidence: Evidence) -> Verdict:
    if not evidence.others:
        return _of_one(evidence)
    return merge([(str(one.optimizer), _of_one(one)) for one in (evidence, *evidence.others)])


def _of_one(evidence: Evidence) -> Verdict:
    if evidence.obstacle:
        answers = dict.fromkeys(CHECKS, Answer("unknown", doubts=[evidence.obstacle]))
    else:
        answers = {name: check(evidence) for name, check in CHECKS.items()}
    findings = [(cause, finding) for cause in CAUSES for finding in cause.find(evidence)]
    return resolve(evidence, answers, findings, list(notes.take(evidence)))
