"""status, logs, cancel, report and sync. Each needs only the sweep's folder, and returns an exit status."""

from sweepgrad import tracking
from sweepgrad.analysis.reader import Reader
from sweepgrad.analysis.tuning import saved
from sweepgrad.analysis.verdicts import is_older
from sweepgrad.cli.logs import show
from sweepgrad.driver import control
from sweepgrad.folder.store import Store
from sweepgrad.jobs.slurm import SlurmError
from sweepgrad.report import table, terminal, write_files
from sweepgrad.report.public import Tuning
from sweepgrad.results import unique


def status(store: Store) -> int:
    store = control.at_work(store)
    reader = Reader(store)
    activity = control.activity(store, terminal.warn)
    terminal.print_results(
        reader.results(), activity, tracking.links(store, reader.plan), control.standing(store, activity)
    )
    return 0


def logs(store: Store, cell: str | None = None, follow: bool = False, rank: int | None = None) -> int:
    return show(control.at_work(store), cell, follow, rank)


def cancel(store: Store) -> int:
    try:
        ended = control.cancel(control.at_work(store), terminal.warn)
    except SlurmError as error:
        terminal.warn(f"The jobs could not be cancelled: {error}.")
        return 1
    if ended:
        terminal.say(f"Cancelled {', '.join(ended)}. Finished cells are kept.")
    else:
        terminal.say("This sweep has no job that runs or waits.")
    return 0


def report(store: Store, rejudge: bool = False) -> int:
    if not store.plan_file.exists() and store.timings.exists():  # a search that has verified no layout
        terminal.print_tuning(Tuning.load(store.path), [])
        return 0
    before, reader = Reader(store).results() if rejudge else None, Reader(store, rejudge=rejudge)
    store.check_reports()
    if found := saved(store, write_files(reader)):
        terminal.print_tuning(found, [], files=False)
    if before:
        after = reader.results()
        pairs = zip(unique(before.references + before.cells), unique(after.references + after.cells), strict=True)
        outcomes = [(old.label, *(table.outcome(cell, {}) for cell in (old, new))) for old, new in pairs]
        changed = [f"{label}: {old} -> {new}" for label, old, new in outcomes if old != new]
        terminal.say("\n".join([*changed, f"Judged again: {len(changed)} of {len(outcomes)} verdicts changed."]))
        records = (store.cell(cell.id).record() or {} for cell in unique(after.references + after.cells))
        if older := sum(is_older(record) for record in records if "metrics" in record):
            terminal.say(
                f"{older} of them are from an earlier release, which did not measure all that is now compared. They "
                "were left as they are. To have them judged anew, run the sweep again into a new folder."
            )
    terminal.say(f"{store.report_file}\n{store.summary_file}")
    return 0


def sync(store: Store, project: str | None = None, entity: str | None = None) -> int:
    return tracking.sync(store, project, entity, terminal.say)
