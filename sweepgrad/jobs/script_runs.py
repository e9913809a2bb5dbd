"""What the supervisor makes of one run of a script, from its ranks' journals."""

from dataclasses import replace

from sweepgrad import ledger
from sweepgrad.folder import hiding
from sweepgrad.folder.files import write_json
from sweepgrad.folder.hiding import RoundSecrets
from sweepgrad.folder.round import Round
from sweepgrad.folder.store import CellFolder
from sweepgrad.jobs import accesses, hangs
from sweepgrad.jobs.failures import Failure
from sweepgrad.ledger import Fact, Role, Seen
from sweepgrad.sandbox import aftermath, stamps
from sweepgrad.sandbox.entry import Sandbox
from sweepgrad.secrets import credentials
from sweepgrad.secrets.hidden import Secrets
from sweepgrad.spec import inputs


def conclude(sandbox: Sandbox, failure: Failure | None, secrets: Secrets, variables: dict[str, str]) -> Failure | None:
    """Adds what was held back to the failure, or else to the ledger. `variables` are the job's stamps of them."""
    folder = sandbox.folder
    _note_inputs(sandbox, stamps.of(sandbox, variables))
    if sandbox.checks_a_resume:
        write_json(folder.resume.accesses_file, accesses.of(sandbox.round, failure), durable=False)
        for path in (path for role in Role.of_a_resume() for path in folder.replay_files(role)):
            hiding.in_a_ledger(path, secrets)
    if sandbox.is_replay:
        return failure
    held_back = list(aftermath.held_back(sandbox.round.notes()))
    if failure:
        return replace(failure, exception="\n".join([failure.exception, *held_back]))
    if sandbox.cell.is_plain:  # It has no ledger.
        write_json(folder.held_back_file, {"texts": held_back}, durable=False)
        return None
    hangs.conclude(sandbox.round, sandbox.cell.world_size, folder, secrets)
    for text in held_back:
        _add(folder, Fact(Seen.HELD_BACK, text))
    for rank in range(sandbox.cell.world_size):
        hiding.in_a_ledger(folder.ledger(rank), secrets)
    return None


def keep_the_config(round: Round, folder: CellFolder, secrets: RoundSecrets) -> None:
    """What the first rank that has one gave its logger."""
    if configs := round.read("config"):
        config = configs[min(configs)]
        hidden = secrets.now().with_more(list(credentials.in_setting("", config))).hide(config)
        write_json(folder.config_file, hidden, durable=False)
        for rank in configs:
            round.file("config", rank).unlink(missing_ok=True)


def _note_inputs(sandbox: Sandbox, found: dict[str, str]) -> None:
    folder = sandbox.folder
    if not sandbox.is_replay:
        return write_json(folder.inputs_file, found)
    if sandbox.cell.files == "in_place":  # A replay finds what the main run has written, which is no input.
        return
    earlier = folder.inputs()
    if changed := inputs.conflicts(earlier, found):
        _add(folder, Fact(Seen.UNJUDGEABLE, inputs.changed_meanwhile(changed)))
    exact = {name: stamp for name, stamp in earlier.items() if not stamp.startswith(inputs.OUTLINE)}
    if (merged := earlier | found | exact) != earlier:
        write_json(folder.inputs_file, merged)


def _add(folder: CellFolder, fact: Fact) -> None:
    with open(folder.ledger(0), "a") as file:
        file.write(ledger.encode(fact) + "\n")
