"""What a cell's run holds: its history rows, config and summary."""

import math

from sweepgrad.folder.files import Json
from sweepgrad.folder.history import History
from sweepgrad.folder.plan import Plan
from sweepgrad.folder.store import CellFolder
from sweepgrad.results import CellResult
from sweepgrad.spec.cell import KEYS
from sweepgrad.tracking import state

# The starts of the names in a summary that a later version of the run may lack.
MAY_VANISH = ("vs_reference/", "vs_baseline/", "seeds/", "best", "tied_with_best")


def point(row: Json, script: bool) -> Json:
    """A row as W&B can plot it. A task's null was not finite or not timed; a script's may not have been seen."""
    numbers = {name: value for name, value in row.items() if name != "rank_grad_norms"}
    norms = row.get("rank_grad_norms") or []
    if norms and None not in norms:
        numbers |= {"rank_grad_norm/min": min(norms), "rank_grad_norm/max": max(norms)}
    numbers |= {f"rank_grad_norm/{rank}": norm for rank, norm in enumerate(norms)}
    return {
        name: math.nan if value is None else int(value) if isinstance(value, bool) else value
        for name, value in numbers.items()
        if not (value is None and (script or name == "samples_per_second"))
    }


class SystemMetrics:
    """The samples that jobs/usage.py has taken, each for the row of the update in which it was taken."""

    def __init__(self, folder: CellFolder, ranks: int, first_step: int) -> None:
        self._files = [History(folder.usage(rank), first_step) for rank in range(ranks)]
        self._waiting: list[list[Json]] = [[] for _ in range(ranks)]  # the latest first
        self._latest: dict[str, dict[int, float]] = {}  # by name and rank

    def read(self) -> None:
        for file, waiting in zip(self._files, self._waiting, strict=True):
            waiting[:0] = reversed(list(file.rows()))

    def until(self, step: int) -> Json:
        """Each rank's figures that are due, and then the mean of every rank's latest."""
        found: Json = {}
        for rank, waiting in enumerate(self._waiting):
            while waiting and waiting[-1]["step"] <= step:
                for name, value in waiting.pop().items():
                    if name != "step":
                        (latest := self._latest.setdefault(name, {}))[rank] = value
                        found[f"machine/{name}/{rank}"] = value
                        found[f"machine/{name}/mean"] = sum(latest.values()) / len(latest)
        return found


def config(plan: Plan, result: CellResult, standing: Json) -> Json:
    groups = {config_name(plan, group): option for group, option in plan.groups.get(result.id, {}).items()}
    own = {"cell": result.id, "sweep": state.sweep_name(plan), "is_reference": result.is_reference}
    if result.provenance:
        own["provenance"] = result.provenance
    own |= {name: standing[name] for name in ("setting", "baseline") if name in standing}
    ours = groups | result.config | own
    theirs = {name: value for name, value in result.script_config.items() if ours.get(name, ...) != value}
    return {f"script/{name}" if name in ours else name: value for name, value in theirs.items()} | ours


def config_name(plan: Plan, key: str) -> str:
    """Of a key or a config group. A group may be named like a key, and W&B reads a dot as a step into a dict."""
    if key not in plan.groups.get(plan.cells[0], {}):
        return key
    return f"group/{key}" if key in KEYS else key.replace(".", "/")


def summary(result: CellResult, standing: Json) -> Json:
    """A failure's names are always there, so that a retried cell's summary leaves nothing of it."""
    root, error = next(iter(result.causes), None), result.error
    return result.figures | {
        "command": result.command,
        **({"verdict_from": result.verdict_from} if result.verdict_from else {}),
        "cause": root and root.id,
        "causes": ", ".join(cause.id for cause in result.causes) or None,
        "evidence": root and root.evidence,
        "fix": root and root.fix,
        "small_copy": next((remark.text for remark in result.remarks if remark.id == "small_copy"), None),
        "differs_in": ", ".join(line.name for line in result.side_by_side if line.answer == "differs") or None,
        "error": error and error.exception,
        "error_rank": error and error.rank,
        "error_log": error and error.log,
        **standing.get("summary", {}),
    }
