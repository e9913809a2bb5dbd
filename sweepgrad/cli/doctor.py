"""`sweepgrad doctor` in the terminal. It prints no user's name and no secret, so it can go into a bug report."""

import contextlib
import getpass
import re
import shlex
import shutil
import textwrap
from pathlib import Path

from sweepgrad.cli import sweep
from sweepgrad.driver.doctor import Checkup, versions
from sweepgrad.report import terminal
from sweepgrad.report.formats import short
from sweepgrad.spec.launchers import launcher_overrides
from sweepgrad.spec.request import Request

WIDTH, INDENT = 100, 21


def run(request: Request, wait_s: float) -> int:
    checkup, made_here = Checkup(request, wait_s), _first_missing(request.folder)
    if request.options.dry_run:
        return sweep.run(checkup.request())
    _say(textwrap.fill(versions(), WIDTH))
    settings = [f"world_size={checkup.ranks}", f"device={checkup.device}", *launcher_overrides(request.launcher)]
    _say(f"Trying {shlex.join(settings)}\n")
    failed = 0
    for point in checkup.run():
        failed += point.state == "FAIL"
        first, *more = f"{point.state:<9}{point.name:<12}{point.text}".splitlines()
        _say(
            textwrap.fill(first, WIDTH, subsequent_indent=" " * INDENT, break_long_words=False, break_on_hyphens=False)
        )
        for line in more:
            _say(" " * INDENT + line)
        if point.fix:
            _say(textwrap.fill(point.fix, WIDTH, initial_indent="fix: ".rjust(INDENT), subsequent_indent=" " * INDENT))
    if failed:
        logs = f" The logs: sweepgrad logs {shlex.quote(short(request.folder))}"
        _say("\nNot ready." + (logs if checkup.store.plan_file.exists() else ""))
        return 1
    if made_here:
        shutil.rmtree(request.folder, ignore_errors=True)
        for parent in (parent for parent in request.folder.parents if parent.is_relative_to(made_here)):
            with contextlib.suppress(OSError):  # Another sweep may have begun in it.
                parent.rmdir()
    _say("\nReady.")
    return 0


def _first_missing(folder: Path) -> Path | None:
    return next((path for path in reversed([folder, *folder.parents]) if not path.exists()), None)


def _say(text: str) -> None:
    text = re.sub(rf"{re.escape(str(Path.home()))}(?=/)", "~", text)
    terminal.say(re.sub(rf"(?<=/){re.escape(getpass.getuser())}(?=/)", "USER", text))
