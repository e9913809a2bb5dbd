"""What came of a sweep. These classes are results.json, with a type for each field.

Each field of CellResult is declared once, here. The tables in the terminal and the report, the W&B summary,
`to_pandas` and the table in docs/folder.md all follow from its declaration.
"""

from __future__ import annotations

import dataclasses
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

VerdictName = Literal["equivalent", "differs", "inconclusive", "failed", "skipped"]
Direction = Literal["min", "max"]
DirectionSource = Literal["best_by", "name", "training"]  # the key's prefix, the metric's name, or the way it moved


class Config(dict[str, Any]):
    """A cell's keys, which read as `config["world_size"]` or as `config.world_size`."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"There is no key {name}. The keys are: {', '.join(self)}.") from None


@dataclass(frozen=True)
class Line:
    """A line of source code, as it stood when the cell ran."""

    site: str
    text: str


@dataclass(frozen=True)
class Check:
    """One of the questions that a verdict rests on. docs/verdicts.md lists the names."""

    name: str
    answer: Literal["agrees", "differs", "unknown", "does not apply"]
    error: float | None = None  # relative
    limit: float | None = None  # the smallest error that would have been noticed
    detail: str = ""  # what was compared


@dataclass(frozen=True)
class SideBySide:
    """One thing that a script and the command that it is held against both have, with each one's value and line."""

    name: str
    answer: Literal["agrees", "differs", "unknown", "does not apply"]
    value: str
    site: str | None
    other_value: str
    other_site: str | None


@dataclass(frozen=True)
class Cause:
    """Why a cell differs from its reference. docs/verdicts.md lists the ids."""

    id: str
    kind: Literal["bug", "recipe"]  # A recipe changes the training, but may be meant, as a larger batch may.
    evidence: str
    fix: str
    site: str | None = None  # a script's file and line
    lines: list[Line] = dataclasses.field(default_factory=list)  # that line, and then the library's that it calls


@dataclass(frozen=True)
class Remark:
    """One sentence or two of `reason`, `unjudged` or `notes`, in a form that a program can tell apart.

    A `doubt` rules out `equivalent`. What is `unjudged` is a blind spot that leaves the verdict standing. Two remarks
    with the same `id` and `about` say the same, though their figures may differ.
    """

    kind: Literal["doubt", "unjudged", "note", "skip"]
    id: str
    text: str
    about: str = ""


@dataclass(frozen=True)
class Failure:
    """The error of the rank that failed first."""

    rank: int | None
    exception: str
    traceback: str
    log: str

    @property
    def signature(self) -> str:
        """The same for one error in any layout: the sizes, steps and ranks in its message are left out."""
        return re.sub(r"[\d.%]", "", self.exception)


@dataclass(frozen=True)
class Column:
    """How a field appears in the tables of cells.

    Attributes:
        title: the heading in the report.
        short: the heading in the terminal, if it must be shorter.
        format: `error` is a small relative distance, and `rate` has three digits.
        priority: a narrow terminal drops the columns with the highest numbers first.
        priority_if_varying: takes the place of `priority` when the cells do not all have one value.
        timed: the value is marked with ~ when the cell has a `timing_caveat`.
    """

    title: str
    format: Literal["number", "rate", "error", "bytes"] = "number"
    short: str | None = None
    priority: int = 10
    priority_if_varying: int | None = None
    timed: bool = False


@dataclass(frozen=True)
class Declaration:
    help: str
    measured: bool  # It is copied from the field of this name in the cell's record.json.
    figure: bool  # It is one number or one piece of text, and so goes into the W&B summary and `to_pandas`.
    column: Column | None


def _field(help: str, empty: type) -> Any:
    return dataclasses.field(default_factory=empty, metadata={"result": Declaration(help, False, False, None)})


def _judged(help: str, column: Column | None = None) -> Any:
    """A figure that analysis/verdicts.py takes from the diagnosis."""
    return dataclasses.field(default=None, metadata={"result": Declaration(help, False, True, column)})


def _measured(help: str, column: Column | None = None) -> Any:
    """A figure that the ranks put into the cell's record. It is None in a folder from before it was measured."""
    return dataclasses.field(default=None, metadata={"result": Declaration(help, True, True, column)})


@dataclass(frozen=True)
class CellResult:
    """One cell. A number that was not finite is None."""

    id: str = _field("The name of its folder under `cells/`.", str)
    label: str = _field("Its name: the values of the keys that vary.", str)
    keys: dict[str, Any] = _field("Its value for each key that varies.", dict)
    config: Config = _field("Every key, resolved. A derived `micro_batch` is the largest one.", Config)
    reference: str | None = _field("The id of its reference. Null if it has none.", type(None))
    baseline: str | None = _field("The id of the cell that `baseline=` pinned for it. Null if none was.", type(None))

    verdict: VerdictName | None = _judged("Null until the cell and its reference have ended.")
    verdict_from: str | None = _field("The id of the audit whose verdict it shares. Null for its own.", type(None))
    reason: str | None = _judged("Why it is `inconclusive` or `skipped`.")
    causes: list[Cause] = _field(
        "`{id, kind, evidence, fix, site, lines}`, the root cause first. `kind` is `bug`, or `recipe` for a change "
        "to the training that may be meant.",
        list,
    )
    checks: list[Check] = _field("`{name, answer, error, limit, detail}` for each check. Empty in format 1.", list)
    side_by_side: list[SideBySide] = _field(
        "With `against`: `{name, answer, value, site, other_value, other_site}` for all that was compared.", list
    )
    matched: list[list[str]] = _field("With `against`: each parameter's name, and its name in the other command.", list)
    unjudged: list[str] = _field("What could not be checked.", list)
    notes: list[str] = _field("Things worth knowing that are no fault.", list)
    remarks: list[Remark] = _field("The texts of `reason`, `unjudged` and `notes` as `{kind, id, text, about}`.", list)
    first_step: int | None = _judged("The first update that was seen to differ. 0 for a metric before the first.")
    diverged_at: int | None = _judged("The update in which its training loss blew up or stopped being finite for good.")
    divergence: str | None = _judged(
        "What the loss did then. A cell that diverges as its reference does is `equivalent`."
    )
    grad_error: float | None = _judged(
        "The relative error in the comparison that decided the verdict: the gradient's, unless a cause was found in "
        "another. Null if that cause has no such figure.",
        Column("gradient error", "error", short="error", priority=2),
    )
    tolerance: float | None = _judged(
        "The limit: the smallest error that this comparison would have counted as a difference.",
        Column("limit", "error", priority=2),
    )
    precision_error: float | None = _judged(
        "The low-precision gradient's distance from the fp32 one.",
        Column("from fp32", "error", short="vs fp32", priority=2),
    )

    hardware: str | None = _measured("`CPU`, or the name of rank 0's GPU.")
    backend: str | None = _measured("`nccl` or `gloo`: what carried the gradients. Null for a script with no group.")
    cpu_fallback: str | None = _measured("Why `device=auto` had to take CPUs, if it had to.")
    effective_batch: int | None = _measured(
        "Examples in a full update, counted over ranks.", Column("batch", priority=8, priority_if_varying=1)
    )
    updates: int | None = _measured("How many a script made.")
    stopped_early: bool | None = _measured("`steps` stopped a script before its own end.")
    examples_seen: int | None = _measured("Examples in all updates.")
    loss: float | None = _measured("The training loss of the last update. The held-out loss is in `metrics`.")
    metrics: dict[str, float | None] = _field(
        "The held-out loss and metrics after the last update, or the last of each that a script logged.", dict
    )
    logged: list[str] = _field("The metrics that the script logged. Its history has them by the same names.", list)
    script_config: dict[str, Any] = _field("The config that the script gave its logger.", dict)
    metric_changes: dict[str, float] = _field("Each of those, minus the baseline's or else the reference's.", dict)
    samples_per_second: float | None = _measured(
        "From forward to optimizer step, without loading, checks, evaluation, logging and the first two updates.",
        Column("samples/s", "rate", priority=3, timed=True),
    )
    speed_error: float | None = _measured("The relative standard error of `samples_per_second`.")
    loading_samples_per_second: float | None = _measured(
        "How fast all ranks together can load and collate examples, with `num_workers`. Null for a script."
    )
    data_seconds: float | None = _measured("To load and collate a timed update, divided among a rank's workers.")
    compute_seconds: float | None = _measured("Of a timed update on rank 0: forwards and backwards.")
    communication_seconds: float | None = _measured(
        "Of the same: what no computing hides of the collectives, with the wait for slower ranks."
    )
    optimizer_seconds: float | None = _measured("Of the same: unscaling, clipping and the optimizer's step.")
    compile_seconds: float | None = _measured("All of rank 0's time in `torch.compile`. No other timing holds it.")
    timing_caveat: str | None = _measured("Why the timing is not representative, if it is not.")
    peak_memory_bytes: int | None = _measured(
        "The largest rank's tensors during updates: on a GPU from the allocator, on a CPU from profiling the second "
        "update.",
        Column("memory", "bytes", priority=7),
    )
    syncs_per_step: float | None = _measured(
        "Reductions of the gradient in an update, however many buckets or blocks.",
        Column("syncs", "rate", priority_if_varying=5),
    )
    clipped_steps: int | None = _measured("Updates in which the clip fired.")
    skipped_steps: int | None = _measured("Updates in which the optimizer's step was skipped.")

    error: Failure | None = _field("`{rank, exception, traceback, log}` of the rank that failed first.", type(None))
    command: str = _field("The command that runs this cell alone.", str)
    provenance: dict[str, Any] | None = dataclasses.field(
        default=None, metadata={"result": Declaration("The code and the machine that it ran on.", True, False, None)}
    )

    @property
    def is_reference(self) -> bool:
        return self.reference == self.id

    @property
    def settings(self) -> dict[str, Any]:
        """`config`, with the option of each config group that varies, which only `keys` has."""
        chosen = {name: value for name, value in self.keys.items() if isinstance(value, str) and value != "auto"}
        return self.config | {name: value for name, value in chosen.items() if "_args." not in name}

    def column_of(self, metric: str) -> str:
        """Its name in the history, and in W&B."""
        return metric if metric in self.logged else f"eval/{metric}"

    @property
    def figures(self) -> dict[str, Any]:
        """The fields that are one number or one piece of text, and each final metric with its change."""
        against = "vs_baseline" if self.baseline else "vs_reference"
        return {
            **{name: getattr(self, name) for name, declared in FIELDS.items() if declared.figure},
            **{self.column_of(name): value for name, value in self.metrics.items()},
            **{f"{against}/{name}": value for name, value in self.metric_changes.items()},
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> CellResult:
        typed: dict[str, Any] = {
            "config": Config(stored.get("config", {})),
            "causes": [
                Cause(**cause | {"lines": [Line(**line) for line in cause.get("lines", ())]})
                for cause in stored.get("causes", ())
            ],
            "checks": [Check(**check) for check in stored.get("checks", ())],
            "side_by_side": [SideBySide(**line) for line in stored.get("side_by_side", ())],
            "remarks": [Remark(**remark) for remark in stored.get("remarks", ())],
            "error": Failure(**stored["error"]) if stored.get("error") else None,
        }
        return cls(**{name: value for name, value in stored.items() if name in FIELDS} | typed)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "config": dict(self.config),
            "causes": [dataclasses.asdict(cause) for cause in self.causes],
            "checks": [dict(vars(check)) for check in self.checks],
            "side_by_side": [dict(vars(line)) for line in self.side_by_side],
            "remarks": [dict(vars(remark)) for remark in self.remarks],
            "error": dict(vars(self.error)) if self.error else None,
        }


FIELDS: dict[str, Declaration] = {field.name: field.metadata["result"] for field in dataclasses.fields(CellResult)}


def unique(cells: list[CellResult]) -> list[CellResult]:
    """Each cell once. A grid may hold one twice, and a reference may be one of its cells."""
    return list({cell.id: cell for cell in cells}.values())


@dataclass(frozen=True)
class SeedGroup:
    """Cells that differ only in their seed."""

    label: str
    keys: dict[str, Any]  # its value for each key that varies, but for `seed`
    cells: list[str]  # their ids
    seeds: list[int]  # of those that finished
    mean: dict[str, float | None]  # of each held-out metric; None if a seed's was not finite
    std: dict[str, float | None]  # the sample standard deviation; None with one seed


@dataclass(frozen=True)
class Best:
    """The setting with the best mean of the metric that `best_by` names."""

    config: Config  # without `seed`, if there are several
    mean: float
    std: float | None
    seeds: list[int]
    metric: str
    label: str
    cells: list[str]  # their ids
    tied_with: list[str]  # the labels of the settings that are within the noise of it
    direction: Direction  # `min` if lower is better
    direction_from: DirectionSource


def _flat(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their dotted names, and lists as JSON."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
    return flat


@dataclass(frozen=True, repr=False)
class SweepResult:
    """A sweep's cells in grid order, and the single-process runs that they were held against.

    Users get it as `Results`, from report/public.py, which adds the ways to show it.
    """

    format: int
    name: str
    command: str
    varying: list[str]
    cells: list[CellResult]
    references: list[CellResult]
    dir: Path
    provenance: dict[str, Any] = dataclasses.field(default_factory=dict)
    seed_groups: list[SeedGroup] = dataclasses.field(default_factory=list)  # empty unless `seed` varies
    best: Best | None = None
    why_no_best: str | None = None  # if `best_by` was set, and `best` is None
    question: str | None = None
    see_also: str | None = None
    audits: list[CellResult] = dataclasses.field(default_factory=list)  # those of `verdict_from`, and their twins

    def rows(self) -> list[dict[str, Any]]:
        """A row for each cell: its keys, then its results. A key that has a result's name gets `config.` before it.

        All rows have the same columns, and each value is a number, text, a truth value or None.
        """

        def row(cell: CellResult) -> dict[str, Any]:
            keys = _flat(cell.settings)
            return {
                "id": cell.id,
                "label": cell.label,
                **{f"config.{name}" if name in FIELDS else name: value for name, value in keys.items()},
                **cell.figures,
                "causes": ", ".join(cause.id for cause in cell.causes),
                "error": cell.error.exception if cell.error else None,
                "reference": cell.reference,
                "baseline": cell.baseline,
                **{name: (cell.provenance or {}).get(name) for name in ("git_commit", "git_dirty")},
            }

        rows = [row(cell) for cell in self.cells]
        columns = dict.fromkeys(name for own in sorted(rows, key=len, reverse=True) for name in own)
        return [columns | own for own in rows]

    @classmethod
    def from_json(cls, stored: dict[str, Any], dir: Path) -> Self:
        cells, references = ([CellResult.from_json(cell) for cell in stored[part]] for part in ("cells", "references"))
        best = stored.get("best")
        typed: dict[str, Any] = {
            "cells": cells,
            "references": references,
            "audits": [CellResult.from_json(cell) for cell in stored.get("audits", ())],
            "dir": dir,
            "seed_groups": [SeedGroup(**group) for group in stored.get("seed_groups", ())],
            "best": best and Best(**best | {"config": Config(best["config"])}),
        }
        return cls(**{name: value for name, value in stored.items() if name in cls.__dataclass_fields__} | typed)

    def to_json(self) -> dict[str, Any]:
        """What results.json holds."""
        own = {name: value for name, value in vars(self).items() if name != "dir"}
        return own | {
            **{part: [cell.to_json() for cell in own[part]] for part in ("cells", "references", "audits")},
            "seed_groups": [dict(vars(group)) for group in self.seed_groups],
            "best": self.best and vars(self.best) | {"config": dict(self.best.config)},
        }
