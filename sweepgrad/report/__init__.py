"""Results for people: the terminal, one HTML file, a Markdown summary, and a table for notebooks."""

from sweepgrad.analysis.reader import Reader
from sweepgrad.folder.files import write_json, write_text
from sweepgrad.report import markdown, spreadsheet
from sweepgrad.report.page import html
from sweepgrad.results import SweepResult


def write_files(reader: Reader) -> SweepResult:
    """Writes results.json, results.csv, report.html and summary.md as the sweep stands."""
    store = reader.store
    with store.lock("report"):  # Of two jobs that end together, the later one must write last.
        results = reader.results()
        write_json(store.results_file, results.to_json(), indent=1)
        if store.may_write_csv():  # A common name: the user's own code may have taken it since the sweep began.
            write_text(store.csv_file, spreadsheet.render(results.rows()))
        write_text(store.summary_file, markdown.render(results))
        write_text(store.report_file, html.render(results))
    return results
