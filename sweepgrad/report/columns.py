"""Columns of text, fitted to a terminal's width."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from sweepgrad.spec.values import printable

LONG_NAME = 24  # A key's value is cut to this before a column moves to a further table.
NARROWEST = 12  # characters, to which a column may be cut
WIDEST_PROSE = 120  # characters. Longer lines are hard to read, however wide the terminal.


@dataclass(eq=False)
class Texts:
    """One column, with each row's value written out."""

    title: str
    texts: list[str]
    right: bool = True
    priority: float = 0  # as in results.Column; a column with 0 is never dropped
    footnote: str | None = None
    names_the_row: bool = False  # It is repeated in a table that continues this one.
    kept: bool = False  # If it does not fit, it moves to such a table.
    styles: list[str] = field(default_factory=list)  # of each row, if it has any

    def __post_init__(self) -> None:
        self.title, *self.texts = (" ".join(printable(text).split()) for text in [self.title, *self.texts])

    @property
    def width(self) -> int:
        return max(map(cell_len, [self.title, *self.texts]))


def footnotes(columns: list[Texts]) -> list[str]:
    return list(dict.fromkeys(column.footnote for column in columns if column.footnote))


def fit(columns: list[Texts], width: int, narrowest: int = NARROWEST) -> list[list[Texts]]:
    """Drops the least important columns, and then shortens the widest. Further tables hold those that are `kept`."""
    every = [replace(column) for column in columns]
    shown = _squeezed(every, width, narrowest)
    if rest := [column for column in every if column.kept and column not in shown]:
        names = [column for column in columns if column.names_the_row]
        return [shown, *fit(names + rest, width, narrowest)]
    dropped = [column for column in every if column not in shown]
    for again in sorted(dropped, key=lambda column: column.priority):  # A wide one may have left room for it.
        more = [column for column in every if column in shown or _goes_with(column, again)]
        if _width(more) <= width:
            shown = more
    return [shown]


def _squeezed(shown: list[Texts], width: int, narrowest: int) -> list[Texts]:
    """Those that are left once they fit. It shortens their texts in place."""
    while _width(shown) > width:
        last = max(reversed(shown), key=lambda column: column.priority)
        widest = max(shown, key=lambda column: column.width)
        has_a_long_name = widest.names_the_row and widest.width > LONG_NAME
        is_the_only_figure = all(column is last or column.names_the_row for column in shown)
        spared = last.kept and (has_a_long_name or is_the_only_figure)
        if last.priority and not spared:
            shown = [column for column in shown if not _goes_with(column, last)]
        elif widest.width > narrowest:
            keep = widest.width - 1
            widest.title, *widest.texts = (_shorten(text, keep) for text in [widest.title, *widest.texts])
        else:
            break
    return shown


def _width(columns: list[Texts]) -> int:
    return sum(column.width + 2 for column in columns) - 2


def _goes_with(column: Texts, dropped: Texts) -> bool:
    """Columns that share a legend, as error and limit do, are of use only together."""
    return column is dropped or (
        not (dropped.kept or column.kept) and bool(column.footnote) and column.footnote == dropped.footnote
    )


def draw(columns: list[Texts]) -> Iterator[Text]:
    widths = [column.width for column in columns]

    def line(texts: list[str], styles: list[str]) -> Text:
        parts = []
        for column, room, text, style in zip(columns, widths, texts, styles, strict=True):
            padded = " " * (room - cell_len(text)) + text if column.right else set_cell_size(text, room)
            parts.append(Text(padded, style))
        joined = Text("  ").join(parts)
        joined.rstrip()
        return joined

    yield line([column.title for column in columns], ["bold"] * len(columns))
    for row in range(len(columns[0].texts)):
        yield line([c.texts[row] for c in columns], [c.styles[row] if c.styles else "" for c in columns])


def _shorten(text: str, width: int) -> str:
    return text if cell_len(text) <= width else "..." + text.removeprefix("...")[1:][-(width - 3) :]
