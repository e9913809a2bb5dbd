"""Which of a script's cells run without the recorder, and the audits that they take their verdicts from."""

from collections import Counter
from dataclasses import replace
from typing import Any

from sweepgrad.errors import BadInput
from sweepgrad.folder.plan import Plan
from sweepgrad.spec import values
from sweepgrad.spec.cell import INFERRED, KEYS, OF_A_TRAINING, USUAL_STEPS, Cell
from sweepgrad.spec.request import Request
from sweepgrad.spec.resuming import ResumeWords

LONG_RUN = 1000  # updates


def with_defaults(request: Request) -> Request:
    """Some of a script's keys have other defaults where the run is for its result, and not only for its verdict."""
    cells = [_settled(cell, request) if cell.script else cell for cell in request.cells]
    resuming = (cell for cell in cells if cell.is_plain and cell.files == "in_place" and cell.resume_with)
    for words, count in Counter(cell.resume_with for cell in resuming).items():
        if count > 1 and ResumeWords.read(str(words)).paths("."):
            raise BadInput(
                f"resume_with={words}: {count} cells would write and resume from that one file. Remove files=in_place, "
                "which gives each cell a folder of its own, or name a file for each, as with ${lr} in the path."
            )
    return replace(request, cells=cells)


def _settled(cell: Cell, request: Request) -> Cell:
    is_a_search = bool(request.options.best_by)
    if (is_a_search or not cell.probe) and "steps" not in request.given and cell.steps == USUAL_STEPS:
        cell = replace(cell, steps="all")
    if cell.probe and cell.audit_steps == "auto" and (is_a_search or cell.last_update > LONG_RUN):
        cell = replace(cell, audit_steps="all" if request.is_audit else USUAL_STEPS)
    if not cell.is_plain:
        return cell
    if cell.size == "small":
        raise values.refuse("size", "small", "these cells train the real model. Remove it, or set audit_steps=all.")
    if cell.infer == "auto" and not (cell.is_pasted or cell.placeholders - set(OF_A_TRAINING)):
        cell = replace(cell, infer="+".join(key for key in INFERRED if key not in request.given) or "flags")
    return replace(cell, size="full", stand_in=cell.stand_in and (cell.probe or "stand_in" in request.given))


def audits(request: Request, earlier: Plan | None) -> list[Cell | None]:
    """For each cell. Those that differ only in their rate, seed and decay share one. Any other key may bring a fault.

    It has the lowest of their rates, which is the least likely to diverge, unless the folder has one already.
    """
    wanted = [_audit_of(cell) for cell in request.audited or request.cells]
    by_rate = sorted(filter(None, wanted), key=lambda audit: (not audit.lr, audit.lr or 0.0))
    kept = [earlier.entries[name] for name in earlier.audits] if earlier else []
    known = [entry.settings for entry in kept if entry.settings.lr in {audit.lr for audit in by_rate}]
    chosen = {_layout(audit): audit for audit in reversed([*known, *by_rate])}
    return [audit and chosen[_layout(audit)] for audit in wanted]


def _audit_of(cell: Cell) -> Cell | None:
    if not (cell.script and cell.probe and isinstance(cell.audit_steps, int)):
        return None
    return replace(
        cell, steps=min(cell.audit_steps, cell.last_update), audit_steps="all", files="protect", network="read"
    )


def _layout(cell: Cell) -> str:
    unset: dict[str, Any] = {key: KEYS[key].default for key in OF_A_TRAINING}
    return repr(replace(cell, **unset))
