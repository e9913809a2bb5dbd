"""How many threads a script's twin gets on the driver's machine."""

import statistics

from sweepgrad.folder.store import CellFolder
from sweepgrad.ledger import Row
from sweepgrad.spec import machine

SLOW_UPDATE_S = 0.1  # A faster one is mostly Python, and threads would only wait for each other.


def for_one_process(each: int, ranks: int, run: CellFolder) -> int:
    """`run` has trained on `ranks`, with `each` threads for each. If it was slow, one process gets them all."""
    ledger = run.read_ledger(1) if ranks > 1 else None
    seconds = [row.seconds for row in ledger.of(Row) if row.seconds] if ledger else []
    if not seconds or statistics.median(seconds) < SLOW_UPDATE_S:
        return each
    return max(each, min(each * ranks, machine.cores()))
