"""`sweepgrad tune` in the terminal."""

from sweepgrad import tuning
from sweepgrad.cli.sweep import progress
from sweepgrad.driver import sweep
from sweepgrad.report import terminal
from sweepgrad.spec.request import Request


def run(request: Request) -> int:
    found, links = tuning.run(request, sweep.Listener(terminal.say, terminal.warn, progress))
    if request.options.dry_run:
        terminal.say(found.why_no_best or "")
        return 0
    terminal.print_tuning(found, links)
    if found.best:
        return 0
    return 3 if request.options.strict else 1
