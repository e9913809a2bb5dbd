"""Many cells, read as a few findings. The terminal, the page and the Markdown summary all show these."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from sweepgrad.diagnosis.verdict import CATALOGUE
from sweepgrad.folder.files import Json
from sweepgrad.spec.values import show

VERDICTS = ("equivalent", "differs", "inconclusive", "failed", "skipped")
SOUND = {"clip": ("after_sync", "none"), "sync": ("last", "every"), "loss_norm": ("count",), "metrics": ("gathered",)}
TIED = 0.05  # Timings closer than this, or than twice their standard error, are tied.


@dataclass(frozen=True)
class Finding:
    verdict: str  # differs, inconclusive, failed or skipped
    title: str  # a cause's id, or the verdict
    kind: str | None  # bug or recipe
    cells: list[Json]
    where: str  # what these cells have in common
    example: str  # the label of the cell that `evidence` is from
    evidence: str
    fix: str | None = None
    effect: str | None = None  # on the final metrics, which is another matter than whether the gradient is right
    traceback: str | None = None
    log: str | None = None


def unique(cells: list[Json]) -> list[Json]:
    return list({cell["id"]: cell for cell in cells}.values())


def tally(document: Json) -> str:
    counts = Counter(cell["verdict"] for cell in document["cells"])
    words = {"differs": "differs" if counts["differs"] == 1 else "differ"}
    parts = [f"{counts[verdict]} {words.get(verdict, verdict)}" for verdict in VERDICTS if counts[verdict]]
    total = len(document["cells"])
    return f"{total} cell{'s' * (total != 1)}: " + ", ".join(
        parts + [f"{counts[None]} not finished"] * bool(counts[None])
    )


def setting(document: Json) -> str | None:
    """What all cells have in common and their references lack, since a table shows only the keys that vary."""
    if not (document["varying"] and document["references"]):
        return None
    own, reference = document["cells"][0]["config"], document["references"][0]["config"]
    keys = [key for key in ("world_size", "accum_steps", "amp", *SOUND) if key not in document["varying"]]
    if not (keys := [key for key in keys if own[key] != reference[key]]):
        return None
    cells, reference = (" ".join(f"{key}={show(config[key])}" for key in keys) for config in (own, reference))
    return f"Every cell has {cells}; the reference has {reference}."


def findings(document: Json) -> list[Finding]:
    """Failures first, then causes from upstream down, then what could not be judged."""
    cells = unique(document["cells"])
    groups: dict[tuple[int, str, str], list[Json]] = defaultdict(list)
    for cell in unique(cells + [other for other in document["references"] if other["verdict"] == "failed"]):
        for cause in cell["causes"]:
            rank = list(CATALOGUE).index(cause["id"]) if cause["id"] in CATALOGUE else len(CATALOGUE)
            groups[rank, cause["id"], cause["fix"]].append(cell)
        if cell["verdict"] == "failed":
            groups[-1, "failed", _without_numbers(cell["error"]["exception"])].append(cell)
        elif cell["verdict"] in ("inconclusive", "skipped"):
            groups[100, cell["verdict"], _without_numbers(cell["reason"])].append(cell)
    return [_finding(title, members, document) for (_, title, _), members in sorted(groups.items())]


def _without_numbers(text: str) -> str:
    return "".join(character for character in text if character not in "0123456789.%")


def _finding(title: str, cells: list[Json], document: Json) -> Finding:
    first = min(cells, key=lambda cell: (len(cell["causes"]), -(cell["effective_batch"] or 0)))
    common = {"title": title, "cells": cells, "where": where(cells, document), "example": first["label"]}
    if title == "failed":
        error = first["error"]
        evidence = f"rank {error['rank']}: {error['exception']}" if error["rank"] is not None else error["exception"]
        return Finding("failed", kind=None, evidence=evidence, traceback=error["traceback"], log=error["log"], **common)
    if title in ("inconclusive", "skipped"):
        return Finding(title, kind=None, evidence=first["reason"], **common)
    cause = next(cause for cause in first["causes"] if cause["id"] == title)
    alone = [cell for cell in cells if len(cell["causes"]) == 1]
    effect = _effect(alone or cells, document, shared=not alone)
    return Finding("differs", kind=cause["kind"], evidence=cause["evidence"], fix=cause["fix"], effect=effect, **common)


def where(cells: list[Json], document: Json) -> str:
    """The values that these cells take, for each key that they do not cover in full."""
    parts = []
    for key in document["varying"]:
        own, every = (
            list(dict.fromkeys(show(cell["keys"][key]) for cell in some)) for some in (cells, document["cells"])
        )
        if set(own) != set(every):
            parts.append(f"{key}={','.join(own[:8])}{',...' * (len(own) > 8)}")
    if len(cells) == 1 and cells[0] not in document["cells"]:
        return cells[0]["label"]
    return " ".join(parts) or ("every cell" if len(cells) >= len(unique(document["cells"])) else "no one key decides")


def _effect(cells: list[Json], document: Json, shared: bool) -> str | None:
    def spread(some: list[Json], name: str) -> str | None:
        changes = [cell["metric_changes"][name] for cell in some if name in cell["metric_changes"]]
        ends = (
            dict.fromkeys(f"{change:+.2g}" if change else "0" for change in (min(changes), max(changes)))
            if changes
            else {}
        )
        return " to ".join(ends) or None

    names = metric_names(document)[:2]
    parts = [f"{name} {text}" for name in names if (text := spread(cells, name))]
    if not parts:
        return None
    fine = [cell for cell in document["cells"] if cell["verdict"] == "equivalent" and cell["id"] != cell["reference"]]
    noise = max((abs(cell["metric_changes"].get(names[0], 0)) for cell in fine), default=None)
    rounding = "" if noise is None else f" (equivalent cells moved {names[0]} by up to {noise:.1g})"
    return f"final {', '.join(parts)} against the reference{', with other faults' * shared}{rounding}"


def metric_names(document: Json) -> list[str]:
    return list(dict.fromkeys(name for cell in document["references"] + document["cells"] for name in cell["metrics"]))


def remarks(document: Json) -> list[tuple[str, int]]:
    """Notes and blind spots, each with the number of cells that it holds for."""
    found: dict[str, list[str]] = defaultdict(list)
    for cell in unique(document["cells"]):
        blind = [f"Not judged: {text}" for text in cell["unjudged"] if text not in (cell["reason"] or "")]
        for text in blind + [note for note in cell["notes"] if not note.startswith("Your own threshold")]:
            found[_without_numbers(text)].append(text)
    return [(texts[0] + " The figures vary by cell." * (len(set(texts)) > 1), len(texts)) for texts in found.values()]


def fastest(document: Json) -> str | None:
    """Names the fastest equivalent cell, and says so when that means little."""
    timed = [
        cell for cell in unique(document["cells"]) if cell["verdict"] == "equivalent" and cell["samples_per_second"]
    ]
    if len(document["cells"]) < 2 or not timed:
        return None
    # A faulty variant can be equivalent in a layout that leaves it idle. It is no advice to give.
    advisable = [cell for cell in timed if all(cell["config"][key] in fine for key, fine in SOUND.items())]
    passed_over, timed = 0 < len(advisable) < len(timed), advisable or timed
    best = max(timed, key=lambda cell: cell["samples_per_second"])
    text = f"Fastest equivalent cell{' with sound settings' * passed_over}: {best['label']}, "
    text += f"at {best['samples_per_second']:,.0f} samples/s."

    def tied(cell: Json) -> bool:
        error = math.hypot(best["speed_error"] or 0, cell["speed_error"] or 0)
        return cell is not best and 1 - cell["samples_per_second"] / best["samples_per_second"] <= max(TIED, 2 * error)

    if ties := [cell for cell in timed if tied(cell)]:
        text += (
            f" It is tied with {ties[0]['label'] if len(ties) == 1 else f'{len(ties)} others'}, within timing noise."
        )
    if best["timing_caveat"]:
        text += f" Its timing is not representative: {best['timing_caveat']}."
    elif doubtful := [cell for cell in timed if cell["timing_caveat"]]:
        text += f" The timing of {len(doubtful)} of the others is not representative: {doubtful[-1]['timing_caveat']}."
    return text


def number(value: float | None, digits: int = 4) -> str:
    return "" if value is None else f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.{digits}g}"


def size(count: int | None) -> str:
    if count is None:
        return ""
    unit, scale = next(
        pair for pair in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 1024)) if count >= pair[1] or pair[1] == 1024
    )
    return f"{count / scale:.{1 if count < 10 * scale else 0}f} {unit}"
