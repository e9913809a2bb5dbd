"""Once a run's processes have ended: keep what is worth keeping, delete the rest, and say what it was kept from."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from sweepgrad.diagnosis.wording import listed
from sweepgrad.folder.files import Json, delete
from sweepgrad.folder.round import IN_MEMORY
from sweepgrad.sandbox.entry import Sandbox
from sweepgrad.sandbox.files import copies, downloads

MOST_NAMED = 5
PLAIN_WORD = re.compile(r"[a-z_-]{,24}\d?|v?\d{1,2}(\.\d)?")  # Any other part of an address may be a secret.


def clear_this_node(sandbox: Sandbox) -> None:
    """Its temporary folders, which other nodes cannot see. What a main run left under a name of its own is kept."""
    for root, tree in sandbox.round.temporary_trees().items():
        _settle(sandbox, root, tree)
        kept = sandbox.files.outside / root.lstrip("/")
        if root != IN_MEMORY and not sandbox.is_replay:
            _keep_what_is_named(root, tree, kept)
        delete(tree)


def _keep_what_is_named(root: str, tree: Path, kept: Path) -> None:
    for child in list(tree.glob("*")):
        if not downloads.is_made_by_tempfile(f"{root}/{child.name}"):
            with contextlib.suppress(OSError):  # such as a socket, on its way to another disk
                kept.mkdir(parents=True, exist_ok=True)
                downloads.move_new(child, kept / child.name)


def clear(sandbox: Sandbox) -> None:
    _settle(sandbox, os.getcwd(), sandbox.files.inside)
    _settle(sandbox, "/", sandbox.files.outside)
    clear_this_node(sandbox)
    sandbox.folder.discard_script_files(of_a_replay=True)


def _settle(sandbox: Sandbox, root: str, tree: Path) -> None:
    for note in sandbox.round.notes("copy"):
        if Path(note["copy"]).is_relative_to(tree.resolve()):
            copies.keep_spare(note)
    # A replay's random numbers are frozen, so what it has cached, such as a mapped data set, is not to be trusted.
    if not sandbox.is_replay:
        ended_well = len(sandbox.round.read("done")) == sandbox.cell.world_size
        found = downloads.Downloads(os.environ | sandbox.cell.variables(), ended_well)
        with contextlib.suppress(OSError):
            found.keep(tree, root.rstrip("/"))
            tree.rmdir()  # if nothing is left in it
        with contextlib.suppress(OSError), contextlib.closing(sandbox.round.journal(os.getpid())) as journal:
            journal.note("downloaded", paths=found.kept)


def held_back(notes: list[Json]) -> Iterator[str]:
    """A sentence on the files, and one on the network, if the journals have anything on them."""
    refused = list(dict.fromkeys(f"{note['path']} ({note['why']})" for note in notes if note["kind"] == "refused"))
    if refused:
        yield (
            f"A write was refused: {listed(refused, MOST_NAMED)}. To allow it, set files=in_place, in a "
            "copy of your folder."
        )
    held = Counter((note["to"], _without_secrets(note["what"])) for note in notes if note["kind"] == "held")
    if held:
        named = [f"{what} to {to}" + (f" ({count} times)" if count > 1 else "") for (to, what), count in held.items()]
        yield (
            f"Held back, and not sent: {listed(named, MOST_NAMED)}. If the script needs the real answer, allow that "
            f"address with network_allow={next(iter(held))[0]}. With network=open, each cell's main run sends "
            "everything."
        )


def _without_secrets(what: str) -> str:
    method, slash, path = what.partition(" /")
    return method + slash + "/".join(part if PLAIN_WORD.fullmatch(part) else "..." for part in path.split("/"))
