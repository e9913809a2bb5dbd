"""The table of cells: only the keys that vary, and as many results as the width allows."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from sweepgrad.folder.round import Activity, Standing
from sweepgrad.report import formats
from sweepgrad.report.findings import metric_names, unique
from sweepgrad.results import FIELDS, CellResult, Column, Results
from sweepgrad.spec.cell import KEYS, LAYOUT_KEYS
from sweepgrad.spec.values import printable, show

COLOURS = {"equivalent": "green", "differs": "red", "inconclusive": "yellow", "failed": "magenta", "skipped": "dim"}
MOST_ROWS = 60
METRIC_PRIORITIES = (1, 4, 9)  # of the first, second and third metric; the others are in the report
Activities = Mapping[str, Activity]  # by cell
Standings = Mapping[str, Standing] | None  # by cell, for `status`


@dataclass
class Texts:
    """One column, with each cell's value written out."""

    title: str
    texts: list[str]
    right: bool = True
    priority: int = 0  # as in results.Column; a column with 0 is never dropped
    footnote: str | None = None

    def __post_init__(self) -> None:
        self.title, *self.texts = (" ".join(printable(text).split()) for text in [self.title, *self.texts])

    @property
    def width(self) -> int:
        return max(map(cell_len, [self.title, *self.texts]))


class Table:
    def __init__(self, results: Results, activity: Activities, standings: Standings = None) -> None:
        references = results.references if standings else results.references[: MOST_ROWS // 6]
        shown = {cell.id for cell in references}
        others = [cell for cell in unique(results.cells) if cell.id not in shown]
        self.cells = references + (others if standings else _sample(others, activity))
        self.hidden = len(others) + len(references) - len(self.cells)
        outcomes = [
            _as_reference(cell, activity) if cell.id in shown else outcome(cell, activity) for cell in self.cells
        ]
        columns = [
            Texts("id", [cell.id if standings else "" for cell in self.cells], right=False),
            *self._keys(results),
            Texts("verdict", outcomes, right=False),
            *(_standing([standings[cell.id] for cell in self.cells]) if standings else ()),
            *self._figures(metric_names(results)),
        ]
        self.columns = [column for column in columns if any(column.texts)]

    def _keys(self, results: Results) -> Iterator[Texts]:
        for key in results.varying or LAYOUT_KEYS:
            title = KEYS[key].title or key if key in KEYS else key.removeprefix("task_args.")
            yield Texts(title, [show((cell.keys or cell.config)[key]) for cell in self.cells], right=False)

    def _figures(self, metrics: list[str]) -> Iterator[Texts]:
        for name, declared in FIELDS.items():
            if declared.column:
                yield self._figure(name, declared.column)
            elif name == "metrics":
                for metric, priority in zip(metrics, METRIC_PRIORITIES, strict=False):
                    yield Texts(metric[:12], [formats.metric(c.metrics, metric) for c in self.cells], priority=priority)

    def _figure(self, name: str, column: Column) -> Texts:
        texts, footnote = [], None
        for cell in self.cells:
            value = getattr(cell, name)
            texts.append("" if value is None else formats.FORMATS[column.format](value))
            if column.timed and value and cell.timing_caveat:
                texts[-1] = "~" + texts[-1]
                footnote = (
                    "~ not representative: ranks shared a core or a GPU, few updates were timed, or a script was "
                    "recorded"
                )
        varies = len(set(texts) - {""}) > 1
        priority = column.priority_if_varying if varies and column.priority_if_varying else column.priority
        return Texts(column.short or column.title, texts, priority=priority, footnote=footnote)

    @property
    def footnotes(self) -> list[str]:
        more = f"... and {self.hidden} more cells with the same outcomes. The report has every one."
        own = dict.fromkeys(column.footnote for column in self.columns if column.footnote)
        return [more, *own] if self.hidden else list(own)

    def fit(self, width: int, narrowest: int = 12) -> None:
        """Drops the least important columns, and then shortens the widest."""
        while sum(column.width + 2 for column in self.columns) - 2 > width:
            if (last := max(self.columns, key=lambda column: column.priority)).priority:
                self.columns.remove(last)
            elif (widest := max(self.columns, key=lambda column: column.width)).width > narrowest:
                keep = widest.width - 1
                widest.title, *widest.texts = (_shorten(text, keep) for text in [widest.title, *widest.texts])
            else:
                break


def _standing(cells: list[Standing]) -> Iterator[Texts]:
    yield Texts("step", ["/".join(str(n) for n in (cell.step, cell.steps) if n is not None) for cell in cells])
    yield Texts("train loss", [formats.number(cell.loss) for cell in cells])
    yield Texts("Slurm job", [cell.job for cell in cells], right=False)


def outcome(cell: CellResult, activity: Activities, count_other_causes: bool = True) -> str:
    if cell.verdict is None and cell.effective_batch is not None:
        return "awaits reference"
    if cell.verdict is None:
        return activity[cell.id].text if cell.id in activity else "stopped"
    text = f"{cell.verdict}: {cell.causes[0].id}" if cell.causes else cell.verdict
    return f"{text} +{len(cell.causes) - 1}" if count_other_causes and len(cell.causes) > 1 else text


def lines(results: Results, activity: Activities, width: int, standings: Standings = None) -> list[Text]:
    table = Table(results, activity, standings)
    table.fit(width, narrowest=36 if standings else 12)  # A job's state is of no use cut short.
    widths = [column.width for column in table.columns]

    def line(texts: list[str], styles: dict[str, str]) -> Text:
        parts = []
        for column, room, text in zip(table.columns, widths, texts, strict=True):
            padded = " " * (room - cell_len(text)) + text if column.right else set_cell_size(text, room)
            parts.append(Text(padded, styles.get(column.title, "")))
        joined = Text("  ").join(parts)
        joined.rstrip()
        return joined

    titles = [column.title for column in table.columns]
    rows = [
        line([column.texts[row] for column in table.columns], {"verdict": COLOURS.get(cell.verdict or "", "")})
        for row, cell in enumerate(table.cells)
    ]
    return [line(titles, dict.fromkeys(titles, "bold")), *rows, *(Text(text, "dim") for text in table.footnotes)]


def _as_reference(cell: CellResult, activity: Activities) -> str:
    return "reference" if cell.verdict == "equivalent" else f"{outcome(cell, activity)} (reference)"


def _shorten(text: str, width: int) -> str:
    return text if cell_len(text) <= width else "..." + text.removeprefix("...")[1:][-(width - 3) :]


def _sample(cells: list[CellResult], activity: Activities) -> list[CellResult]:
    """All cells, or in a large grid the first few with each outcome."""
    if len(cells) <= MOST_ROWS:
        return cells
    kinds = [outcome(cell, activity, count_other_causes=False) for cell in cells]
    each, seen, kept = max(1, MOST_ROWS // 2 // len(set(kinds))), Counter[str](), []
    for cell, kind in zip(cells, kinds, strict=True):
        seen[kind] += 1
        if seen[kind] <= each:
            kept.append(cell)
    return kept
