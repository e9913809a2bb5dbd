"""The table of cells: only the keys that vary, and as many results as the width allows."""

from collections import Counter
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from sweepgrad.folder.files import Json
from sweepgrad.report.findings import metric_names, number, size, unique
from sweepgrad.spec.values import show

COLOURS = {"equivalent": "green", "differs": "red", "inconclusive": "yellow", "failed": "magenta", "skipped": "dim"}
MOST_ROWS = 60
SHORT_NAMES = {"world_size": "ranks", "accum_steps": "accum"}


@dataclass
class Column:
    title: str
    texts: list[str]
    right: bool = True
    rank: int = 0  # Where the width is short, the highest rank goes first; 0 stays.

    @property
    def width(self) -> int:
        return max(map(cell_len, [self.title, *self.texts]))


def printable(text: str) -> str:
    return "".join(character if character.isprintable() or character in "\n\t" else "?" for character in text)


def outcome(cell: Json, activity: dict[str, str]) -> str:
    if cell["verdict"] is None:
        return "awaits reference" if cell["effective_batch"] is not None else activity.get(cell["id"], "stopped")
    causes = cell["causes"]
    return cell["verdict"] + (f": {causes[0]['id']}" + f" +{len(causes) - 1}" * (len(causes) > 1) if causes else "")


def lines(document: Json, activity: dict[str, str], width: int) -> list[Text]:
    references = document["references"][: MOST_ROWS // 6]
    shown = {cell["id"] for cell in references}
    others = [cell for cell in unique(document["cells"]) if cell["id"] not in shown]
    cells = references + _sample(others, activity)
    columns = _columns(document, cells, activity, shown)
    while sum(column.width + 2 for column in columns) - 2 > width:
        if (last := max(columns, key=lambda column: column.rank)).rank:
            columns.remove(last)
        elif (widest := max(columns, key=lambda column: column.width)).width > 12:
            keep = widest.width - 1
            widest.title, *widest.texts = (_shorten(text, keep) for text in [widest.title, *widest.texts])
        else:
            break

    def line(texts: list[str], styles: dict[str, str]) -> Text:
        padded = (
            Text(
                " " * (c.width - cell_len(text)) + text if c.right else set_cell_size(text, c.width),
                styles.get(c.title, ""),
            )
            for c, text in zip(columns, texts, strict=True)
        )
        joined = Text("  ").join(padded)
        joined.rstrip()
        return joined

    found = [line([column.title for column in columns], {column.title: "bold" for column in columns})]
    for row, cell in enumerate(cells):
        found.append(line([column.texts[row] for column in columns], {"verdict": COLOURS.get(cell["verdict"], "")}))
    if hidden := len(others) + len(references) - len(cells):
        found.append(Text(f"... and {hidden} more cells with the same outcomes. The report has every one.", "dim"))
    if any(text.startswith("~") for column in columns if column.title == "samples/s" for text in column.texts):
        found.append(
            Text(
                "~ not representative: ranks shared a core or a GPU, few updates were timed, or a script was recorded",
                "dim",
            )
        )
    return found


def _shorten(text: str, width: int) -> str:
    return text if cell_len(text) <= width else "..." + text.removeprefix("...")[1:][-(width - 3) :]


def _sample(cells: list[Json], activity: dict[str, str]) -> list[Json]:
    """All cells, or in a large grid the first few with each outcome."""
    if len(cells) <= MOST_ROWS:
        return cells
    kinds = [outcome(cell, activity).partition(" +")[0] for cell in cells]
    each, seen = max(1, MOST_ROWS // 2 // len(set(kinds))), Counter[str]()
    return [cell for cell, kind in zip(cells, kinds, strict=True) if seen.update([kind]) or seen[kind] <= each]


def _columns(document: Json, cells: list[Json], activity: dict[str, str], references: set[str]) -> list[Column]:
    def column(title: str, texts: list[str], right: bool = True, rank: int = 0) -> Column:
        return Column(printable(title), [" ".join(printable(text).split()) for text in texts], right, rank)

    keys = document["varying"] or ["world_size", "accum_steps", "amp"]
    columns = [
        column(
            SHORT_NAMES.get(key, key.removeprefix("task_args.")),
            [show(cell["keys"][key] if cell["keys"] else cell["config"][key]) for cell in cells],
            right=False,
        )
        for key in keys
    ]
    outcomes = [
        "reference" if cell["id"] in references and cell["verdict"] == "equivalent"
        else outcome(cell, activity) + " (reference)" * (cell["id"] in references)
        for cell in cells
    ]  # fmt: skip
    columns.append(column("verdict", outcomes, right=False))
    columns.append(column("error", [_small(cell["grad_error"]) for cell in cells], rank=2))
    columns.append(column("limit", [_small(cell["tolerance"]) for cell in cells], rank=6))
    batches = [number(cell["effective_batch"]) for cell in cells]
    columns.append(column("batch", batches, rank=1 if len(set(batches) - {""}) > 1 else 8))
    for place, name in enumerate(metric_names(document)[:3]):
        texts = [_metric(cell["metrics"], name) for cell in cells]
        columns.append(column(name[:12], texts, rank=(1, 4, 9)[place]))
    speeds = [
        "~" * bool(c["timing_caveat"] and c["samples_per_second"]) + number(c["samples_per_second"], 3) for c in cells
    ]
    columns.append(column("samples/s", speeds, rank=3))
    columns.append(column("memory", [size(cell["peak_memory_bytes"]) for cell in cells], rank=7))
    columns.append(
        column("syncs", [number(cell["syncs_per_step"], 3) for cell in cells], rank=5 if "sync" in keys else 10)
    )
    return [column for column in columns if any(column.texts)]


def _metric(metrics: Json, name: str) -> str:
    value = metrics.get(name)
    return "nan" * (name in metrics) if value is None else f"{value:#.4g}" if abs(value) < 1000 else number(value)


def _small(value: float | None) -> str:
    return (
        ""
        if value is None
        else f"{value:.2f}"
        if 0.1 <= value < 100
        else f"{value:.0e}".replace("e-0", "e-")
        if value
        else "0"
    )
