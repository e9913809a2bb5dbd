"""A script beside the command that it was held against, and a word of warning where two scripts were not."""

import shlex
from collections.abc import Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from sweepgrad.report.columns import Texts
from sweepgrad.results import CellResult, SideBySide, SweepResult, unique
from sweepgrad.spec import launch, placeholders
from sweepgrad.spec.values import printable

HEADINGS = ("", "this command", "the other command")
MARKS = {"differs": "differs", "unknown": "unknown", "agrees": "same", "does not apply": ""}
STYLES = {"differs": "red", "unknown": "yellow"}
MOST_TABLES = 4  # in the terminal and in summary.md


def held_against(results: SweepResult) -> list[CellResult]:
    return [cell for cell in unique(results.cells) if cell.side_by_side]


def sides(line: SideBySide) -> list[str]:
    """Each value with its line. Lines that agree need none."""
    pairs = ((line.value, line.site), (line.other_value, line.other_site))
    return [f"{value} ({site})" if site and line.answer != "agrees" else value for value, site in pairs]


def columns(cell: CellResult) -> list[Texts]:
    rows = [(line.name, *sides(line), MARKS[line.answer]) for line in cell.side_by_side]
    return [Texts(title, list(texts), right=False) for title, *texts in zip((*HEADINGS, ""), *rows, strict=True)]


def lines(results: SweepResult, width: int) -> Iterator[Text]:
    console = Console(width=width)
    for place, cell in enumerate(held_against(results)[:MOST_TABLES]):
        table = Table(box=None, pad_edge=False, title=Text(printable(cell.label)) if results.varying else None)
        for heading in (*HEADINGS, ""):
            table.add_column(heading, overflow="fold", no_wrap=not heading)
        for line in cell.side_by_side:
            texts = [Text(printable(text)) for text in (line.name, *sides(line))]
            table.add_row(*texts, Text(MARKS[line.answer], STYLES.get(line.answer, "")))
        if place:
            yield Text()
        for segments in console.render_lines(table, pad=False):
            text = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            text.rstrip()
            yield text


def matching(cell: CellResult) -> list[str]:
    """A line for each parameter that has another name in the other command."""
    return [f"{name} = {other}" for name, other in cell.matched if name != other]


def not_held_against(cells: list[CellResult]) -> str | None:
    """For cells that are shown together. The first script among them is taken to be the older."""
    scripts = [cell for cell in cells if cell.config.get("script") and not cell.config.get("against")]
    by_script = {cell.config["script"]: cell for cell in scripts}
    by_program = {_program(script): cell for script, cell in reversed(by_script.items())}
    if len(by_program) < 2:
        return None
    new, old = list(by_program.values())[-2:]
    return (
        "Each script's verdict is against its own twin, and says nothing of whether two scripts train alike. For that, "
        f"run: sweepgrad audit --against {shlex.quote(as_launched(old))} {as_launched(new)}"
    )


def _program(script: str) -> tuple[str, ...]:
    """The file or module that it runs."""
    words = launch.without_python(launch.split_variables(shlex.split(script))[1])
    return tuple(words[: 2 if words[:1] == ["-m"] else 1])


def as_launched(cell: CellResult) -> str:
    """The cell's command, as one would type it without sweepgrad."""
    settings = {**cell.config, "nodes": 1, "local_rank": 0}
    variables, words = launch.split_variables(
        placeholders.Filler("script", settings).words(shlex.split(settings["script"]))
    )
    launcher = ["torchrun", "--nproc_per_node", str(settings["world_size"])]
    return shlex.join(
        [*(f"{name}={value}" for name, value in variables.items()), *launcher, *launch.without_python(words)]
    )
