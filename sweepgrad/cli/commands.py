"""status, cancel, report and sync. Each needs only the sweep's folder, and returns an exit status."""

from sweepgrad import tracking
from sweepgrad.driver import control
from sweepgrad.folder.reader import Reader
from sweepgrad.folder.store import Store
from sweepgrad.jobs.slurm import SlurmError
from sweepgrad.report import terminal, write_files


def status(store: Store) -> int:
    reader = Reader(store)
    activity = control.activity(store, terminal.warn)
    terminal.print_results(reader.results(), activity, tracking.links(store, reader.plan))
    return 0


def cancel(store: Store) -> int:
    try:
        ended = control.cancel(store, terminal.warn)
    except SlurmError as error:
        terminal.warn(f"The jobs could not be cancelled: {error}.")
        return 1
    if ended:
        terminal.say(f"Cancelled {', '.join(ended)}. Finished cells are kept.")
    else:
        terminal.say("This sweep has no job that runs or waits.")
    return 0


def report(store: Store) -> int:
    write_files(Reader(store))
    terminal.say(f"{store.report_file}\n{store.summary_file}")
    return 0


def sync(store: Store, project: str | None = None, entity: str | None = None) -> int:
    return tracking.sync(store, project, entity, terminal.say)
