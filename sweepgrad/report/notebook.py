"""A sweep's table and findings as HTML for a notebook, with no script, in the notebook's own fonts and colours."""

from html import escape

from sweepgrad.report import findings, search, speed, table, two_commands
from sweepgrad.report.answer import answer
from sweepgrad.report.columns import Texts
from sweepgrad.report.findings import SweepFinding
from sweepgrad.report.formats import source
from sweepgrad.report.text import MOST_FINDINGS
from sweepgrad.results import SweepResult
from sweepgrad.spec.values import counted

COLOURS = {"green": "#1a8a5f", "red": "#d0342c", "yellow": "#2f6fd0", "magenta": "#8a3fb0"}  # for the terminal's


def render(results: SweepResult) -> str:
    found, groups = findings.findings(results), table.of_seeds(results)
    notes = [f"{text} ({counted(count, 'cell')})" for text, count in findings.remarks(results)[:MOST_FINDINGS]]
    if found[MOST_FINDINGS:]:
        notes.insert(0, f"{len(found) - MOST_FINDINGS} more findings are in the report.")
    best = None if results.question else search.best(results)  # It is then part of the answer.
    parts = [
        *([f"<p><b>{escape(results.question)}</b></p>"] if results.question else []),
        *(f"<p>{escape(text)}</p>" for text in [*answer(results), results.see_also] if text),
        f"<p><b>{findings.tally(results)}</b></p>",
        *_table(table.of_cells(results, {}), findings.setting(results)),
        *(
            part
            for cell in two_commands.held_against(results)[: two_commands.MOST_TABLES]
            for part in _table(table.Table(two_commands.columns(cell)))
        ),
        *map(_finding, found[:MOST_FINDINGS]),
        *(f"<p>{escape(text)}</p>" for text in notes),
        *(_table(groups) if groups else ()),
        *(
            f"<p>{escape(text)}</p>"
            for text in (best, speed.fastest(results), two_commands.not_held_against(results.cells))
            if text
        ),
    ]
    # These classes keep MathJax from reading a $ in the user's text as the start of a formula.
    return '<div class="tex2jax_ignore mathjax_ignore">' + "\n".join(parts) + "</div>"


def _table(shown: table.Table, *notes: str) -> list[str]:
    head = "".join(_cell("th", column, column.title) for column in shown.columns)
    count = len(shown.columns[0].texts)
    rows = ("".join(_cell("td", column, column.texts[row], row) for column in shown.columns) for row in range(count))
    return [
        *([f"<p><b>{shown.title}</b></p>"] if shown.title else []),
        f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(f'<tr>{row}</tr>' for row in rows)}</tbody></table>",
        *(f"<p><small>{escape(text)}</small></p>" for text in [*shown.footnotes(), *notes] if text),
    ]


def _cell(tag: str, column: Texts, text: str, row: int | None = None) -> str:
    style = f"text-align:{'right' if column.right else 'left'}"
    if row is not None and column.styles and column.styles[row] in COLOURS:
        style += f";color:{COLOURS[column.styles[row]]}"
    return f'<{tag} style="{style}">{escape(text)}</{tag}>'


def _finding(finding: SweepFinding) -> str:
    heading = f"<b>{escape(finding.heading)}</b>, {finding.count}"
    points = {"Evidence" if finding.kind else "Why": finding.evidence, "Effect": finding.effect, "Fix": finding.fix}
    items = "".join(f"<li>{label}: {escape(text)}</li>" for label, text in points.items() if text)
    code = finding.traceback or source(finding.lines)
    traceback = f"<pre>{escape(code)}</pre>" if code else ""
    return f"<p>{heading}: <code>{escape(finding.where)}</code></p><ul>{items}</ul>{traceback}"
