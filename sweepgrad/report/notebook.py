"""A sweep's table and findings as HTML for a notebook, with no script, in the notebook's own fonts and colours."""

from html import escape

from sweepgrad.report import findings
from sweepgrad.report.findings import Finding
from sweepgrad.report.formats import source
from sweepgrad.report.table import Table, Texts
from sweepgrad.report.text import MOST_FINDINGS
from sweepgrad.results import Results
from sweepgrad.spec.values import counted

COLOURS = {"equivalent": "#1a8a5f", "differs": "#d0342c", "inconclusive": "#2f6fd0", "failed": "#8a3fb0"}


def render(results: Results) -> str:
    table, found = Table(results, {}), findings.findings(results)
    head = "".join(_cell("th", column, column.title) for column in table.columns)
    rows = [
        "".join(_cell("td", column, column.texts[row], cell.verdict) for column in table.columns)
        for row, cell in enumerate(table.cells)
    ]
    notes = [f"{text} ({counted(count, 'cell')})" for text, count in findings.remarks(results)[:MOST_FINDINGS]]
    if found[MOST_FINDINGS:]:
        notes.insert(0, f"{len(found) - MOST_FINDINGS} more findings are in the report.")
    parts = [
        f"<p><b>{findings.tally(results)}</b></p>",
        f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(f'<tr>{row}</tr>' for row in rows)}</tbody></table>",
        *(f"<p><small>{escape(text)}</small></p>" for text in [*table.footnotes, findings.setting(results)] if text),
        *map(_finding, found[:MOST_FINDINGS]),
        *(f"<p>{escape(text)}</p>" for text in [*notes, findings.fastest(results)] if text),
    ]
    # These classes keep MathJax from reading a $ in the user's text as the start of a formula.
    return '<div class="tex2jax_ignore mathjax_ignore">' + "\n".join(parts) + "</div>"


def _cell(tag: str, column: Texts, text: str, verdict: str | None = None) -> str:
    style = f"text-align:{'right' if column.right else 'left'}"
    if column.title == "verdict" and verdict in COLOURS:
        style += f";color:{COLOURS[verdict]}"
    return f'<{tag} style="{style}">{escape(text)}</{tag}>'


def _finding(finding: Finding) -> str:
    heading = f"<b>{escape(finding.heading)}</b>, {counted(len(finding.cells), 'cell')}"
    points = {"Evidence" if finding.kind else "Why": finding.evidence, "Effect": finding.effect, "Fix": finding.fix}
    items = "".join(f"<li>{label}: {escape(text)}</li>" for label, text in points.items() if text)
    code = finding.traceback or source(finding.lines)
    traceback = f"<pre>{escape(code)}</pre>" if code else ""
    return f"<p>{heading}: <code>{escape(finding.where)}</code></p><ul>{items}</ul>{traceback}"
