"""Results for people: the terminal, one HTML file, and a Markdown summary."""

from sweepgrad.folder.files import Json, write_json, write_text
from sweepgrad.folder.reader import Results
from sweepgrad.report import markdown
from sweepgrad.report.page import html


def write_files(results: Results) -> Json:
    """Writes results.json, report.html and summary.md as the sweep stands, and returns the first."""
    store = results.store
    with store.lock("report"):  # Of two jobs that end together, the later one must write last.
        document = results.document()
        write_json(store.results_file, document, indent=1)
        write_text(store.summary_file, markdown.render(document))
        write_text(store.report_file, html.render(store, document))
    return document
