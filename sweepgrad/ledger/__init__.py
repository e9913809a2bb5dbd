"""What a rank measured: the entries, and their form on disk."""

from sweepgrad.ledger import against  # noqa: F401  It declares its kinds of entry.
from sweepgrad.ledger.codec import decode, encode
from sweepgrad.ledger.collectives import Mismatch
from sweepgrad.ledger.entries import (
    Backward,
    Batches,
    Clip,
    Compiled,
    Epoch,
    Evaluation,
    Fact,
    Gap,
    Mark,
    Model,
    Movement,
    Piece,
    Precision,
    Printed,
    Probe,
    Row,
    Sketch,
    Split,
    Start,
    State,
    Steps,
    Term,
    Trace,
)
from sweepgrad.ledger.facts import Seen
from sweepgrad.ledger.ledger import Ledger
from sweepgrad.ledger.peers import Peer
from sweepgrad.ledger.replays import Coverage, Fed, Held, Kept, Parameters, Replay, Role
from sweepgrad.ledger.resumes import Moment

__all__ = [
    "Backward",
    "Batches",
    "Clip",
    "Compiled",
    "Coverage",
    "Epoch",
    "Evaluation",
    "Fact",
    "Fed",
    "Gap",
    "Held",
    "Kept",
    "Ledger",
    "Mark",
    "Mismatch",
    "Model",
    "Moment",
    "Movement",
    "Parameters",
    "Peer",
    "Piece",
    "Precision",
    "Printed",
    "Probe",
    "Replay",
    "Role",
    "Row",
    "Seen",
    "Sketch",
    "Split",
    "Start",
    "State",
    "Steps",
    "Term",
    "Trace",
    "decode",
    "encode",
]
