"""Which files a run of a resume's check opened, listed and missed, from its ranks' journals."""

from collections import Counter

from sweepgrad.folder.files import Json
from sweepgrad.folder.round import Round
from sweepgrad.jobs.failures import Failure, may_lack_room
from sweepgrad.sandbox.files.calls import LISTED_ITS_OWN, REOPENED
from sweepgrad.spec import inputs


def of(round: Round, failure: Failure | None) -> Json:
    listings = Counter(note["path"] for kind in ("listed", LISTED_ITS_OWN) for note in round.notes(kind))
    listings -= Counter(note["path"] for note in round.notes("listed to import"))
    reopened = sorted((note["modified"], note["path"]) for note in round.notes(REOPENED))
    has_raised = any(not report["echo"] for report in round.read("failure").values())  # and not only lost a peer
    was_hindered = bool(round.notes("refused") or round.notes("held"))
    return {
        "reopened": {path: modified for modified, path in reversed(reopened)},  # the oldest version of each
        "inputs": sorted({note["path"] for note in round.notes("read")}),
        "missed": sorted({note["path"] for note in round.notes("looked") if note["stamp"] == inputs.ABSENT}),
        "listed": sorted(path.rstrip("/") for path in listings),
        "raised": bool(failure and (has_raised or failure.mismatch) and not (may_lack_room(failure) or was_hindered)),
    }
