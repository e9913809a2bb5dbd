"""What git says of the user's code. Nothing here writes to a repository."""

import os
import re
import subprocess
from collections.abc import Collection
from pathlib import Path

from sweepgrad.folder.files import Json
from sweepgrad.folder.store import written_by_a_sweep
from sweepgrad.spec import environment

WAIT_S = 30
MOST_NAMED = 10
# A git hook sets these, and they would make every folder look like the hook's repository.
OF_A_HOOK = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


def state(folder: Path, code: Collection[Path]) -> Json:
    """Of the repository that holds `folder`. Both `git_commit` and `git_dirty` are None if git cannot tell.

    It is dirty if a tracked file has changed, or if a file of the `code` is not tracked. Other untracked files, and
    what sweeps have written, do not count.
    """
    if (top := _ask(folder, "rev-parse", "--show-toplevel")) is None:
        return {"git_commit": None, "git_dirty": None}
    root = Path(top)
    changed = _changed(root, [path for path in code if path.is_relative_to(root)])
    remotes = (_ask(root, "remote") or "").split()
    remote = remotes and _ask(root, "config", f"remote.{'origin' if 'origin' in remotes else remotes[0]}.url")
    details = {
        "git_changed": changed and _some_of(changed),
        "git_branch": _ask(root, "symbolic-ref", "--quiet", "--short", "HEAD"),
        "git_remote": remote and without_credentials(remote),
    }
    found = {"git_commit": commit("HEAD", root), "git_dirty": None if changed is None else bool(changed)}
    return found | {name: value for name, value in details.items() if value}


def commit(revision: str, folder: Path) -> str | None:
    return _ask(folder, "rev-parse", "--quiet", "--verify", "--end-of-options", f"{revision}^{{commit}}")


def without_credentials(url: str) -> str:
    """A token may stand in place of the user's name or password, or in a query."""
    return re.split(r"[?#]", re.sub(r"^([\w+.:-]+://)?.*@", r"\1", url, flags=re.DOTALL))[0]


def _changed(root: Path, code: list[Path]) -> list[str] | None:
    edited = _ask(root, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=no")
    untracked = _ask(root, "ls-files", "-z", "--others", "--", *map(str, code)) if code else ""
    if edited is None or untracked is None:
        return None
    names = [line[3:] for line in edited.split("\0")] + untracked.split("\0")
    return sorted(name for name in set(names) if name and not _is_a_sweeps(root, Path(name)))


def _is_a_sweeps(root: Path, name: Path) -> bool:
    """A sweep's folder may have been committed."""
    return any(
        part in written_by_a_sweep(str(root.joinpath(*name.parts[:depth])), ["sweep.json", part])
        for depth, part in enumerate(name.parts)
    )


def _some_of(names: list[str]) -> str:
    more = f" and {len(names) - MOST_NAMED} more" if names[MOST_NAMED:] else ""
    return ", ".join(names[:MOST_NAMED]) + more


def _ask(folder: Path, *arguments: str) -> str | None:
    """None if there is no git, or no answer."""
    try:
        output = subprocess.check_output(
            ["git", "--no-optional-locks", "--literal-pathspecs", "-C", folder, *arguments],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={name: value for name, value in environment.current().items() if name not in OF_A_HOOK},
            timeout=WAIT_S,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(output).removesuffix("\n")
