"""What a cell's run holds: its history rows, config and summary."""

import math

from sweepgrad.folder.files import Json
from sweepgrad.results import CellResult


def point(row: Json, script: bool) -> Json:
    """A row as W&B can plot it. A task's null was not finite; a script's may just not have been seen."""
    numbers = {name: value for name, value in row.items() if name != "rank_grad_norms"}
    norms = row.get("rank_grad_norms") or []
    if norms and None not in norms:
        numbers |= {"rank_grad_norm/min": min(norms), "rank_grad_norm/max": max(norms)}
    numbers |= {f"rank_grad_norm/{rank}": norm for rank, norm in enumerate(norms)}
    return {
        name: math.nan if value is None else int(value) if isinstance(value, bool) else value
        for name, value in numbers.items()
        if not (value is None and script)
    }


def config(result: CellResult) -> Json:
    return result.config | {"cell": result.id, "is_reference": result.is_reference}


def summary(result: CellResult) -> Json:
    """Always the same names, so that a retried cell's summary leaves nothing of its failure."""
    root, error = next(iter(result.causes), None), result.error
    return result.figures | {
        "command": result.command,
        "cause": root and root.id,
        "causes": ", ".join(cause.id for cause in result.causes) or None,
        "evidence": root and root.evidence,
        "fix": root and root.fix,
        "error": error and error.exception,
        "error_rank": error and error.rank,
        "error_log": error and error.log,
    }
