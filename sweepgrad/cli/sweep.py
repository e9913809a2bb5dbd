"""A sweep in the terminal: show what the driver says, print the results, and choose the exit status."""

from sweepgrad.analysis.reader import Reader
from sweepgrad.driver import sweep
from sweepgrad.report import terminal
from sweepgrad.report.progress import Progress
from sweepgrad.results import SweepResult
from sweepgrad.spec.request import Request


def run(request: Request) -> int:
    outcome = sweep.run(request, sweep.Listener(terminal.say, terminal.warn, progress))
    if request.options.dry_run or request.options.detach:
        return 0
    terminal.print_results(outcome.results, {}, outcome.links)
    return exit_status(outcome.results, request.options.strict)


def progress(reader: Reader) -> Progress:
    console = terminal.console()
    return Progress(reader, terminal.say, console if console.is_terminal else None)


def exit_status(results: SweepResult, strict: bool) -> int:
    verdicts = {cell.verdict for cell in results.cells}
    if verdicts & {"failed", None}:
        return 1
    reference_failed = any(cell.verdict == "failed" for cell in results.references)
    return 3 if strict and (verdicts - {"equivalent", "skipped"} or reference_failed) else 0
