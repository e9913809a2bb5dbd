"""The verdict of a whole sweep, in the words that a reader meets first."""

from sweepgrad.report import findings, words
from sweepgrad.results import CellResult, SweepResult
from sweepgrad.spec.values import counted


def headline(results: SweepResult) -> str:
    """Of one cell its verdict, and of several the count of each."""
    if len(results.cells) != 1 or results.cells[0].verdict is None:
        return findings.tally(results)
    (cell,) = results.cells
    diverged = ", and it diverged" if cell.divergence else ""
    if words.lacks_only_a_reference(cell):
        return f"Verdict: {words.NO_REFERENCE}{diverged}. It was not compared with one process."
    return f"Verdict: {cell.verdict}{diverged}. {_meaning(cell)}"


def explanation(results: SweepResult) -> str | None:
    """What the words in a count of several cells mean."""
    if len(results.cells) == 1:
        return None
    if all(cell.is_reference for cell in results.cells):
        return "A cell is one run. Each is one plain process, so no layouts were compared."
    if not any(cell.verdict in ("equivalent", "differs") for cell in results.cells):
        return "A cell is one run."
    return f"A cell is one run. It is equivalent if it trains as {_standard(results.cells[0])} does."


def _standard(cell: CellResult) -> str:
    if cell.config.get("against"):
        return "the other command"
    return "the same script in one process" if cell.config["script"] else "the same run in one process"


def _meaning(cell: CellResult) -> str:
    if cell.verdict == "failed":
        return "The run did not get to its end."
    if cell.verdict == "skipped":
        return "It was not run."
    if cell.verdict == "inconclusive":
        return "No fault was found, but not all could be checked."
    if cell.verdict == "differs":
        # A cause such as a missing zero_grad needs no second run to show, and one process may have it too.
        return f"{_causes(cell)} found."
    if cell.is_reference:
        return "It is one plain process, so no other layout was compared with it."
    return f"It trains as {_standard(cell)} does."


def _causes(cell: CellResult) -> str:
    bugs = sum(cause.kind == "bug" for cause in cell.causes)
    changes = len(cell.causes) - bugs
    parts = [counted(bugs, "bug")] if bugs else []
    if changes:
        parts.append(f"{counted(changes, 'change')} to the training")
    return f"{' and '.join(parts) or 'A difference'} {'were' if len(cell.causes) > 1 else 'was'}"
