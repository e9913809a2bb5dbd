"""The processes that a script starts. A forked one has the view already, and a spawned worker is handed it.

Any other program sees the real files. It is only told where those lie that its command names.
"""

import contextlib
import os
import subprocess
from collections.abc import Callable
from typing import Any

from sweepgrad.audit.files.calls import folder_on_disk
from sweepgrad.audit.files.imports import AfterImport
from sweepgrad.audit.files.view import View, mode_of
from sweepgrad.recorder.patching import wrap

Call = Callable[..., Any]


def install(view: View, imports: AfterImport, enter: Callable[[View], None]) -> None:
    class EntersWhenUnpickled:
        def __reduce__(self) -> tuple[Call, tuple[View]]:
            return enter, (view,)

    def prepare(original: Call, *args: Any) -> dict[str, Any]:
        return original(*args) | {"sweepgrad": EntersWhenUnpickled()}

    def start(original: Call, process: Any, args: Any, *rest: Any, **options: Any) -> None:
        cwd = options.get("cwd")
        if cwd is not None:
            options["cwd"] = folder_on_disk(view.find(cwd))
        if isinstance(args, list | tuple) and not options.get("shell"):
            args = [_argument(view, word, cwd or ".") for word in args]
        original(process, args, *rest, **options)

    for module in ("multiprocessing.spawn", "multiprocess.spawn"):
        imports.replace(module, "get_preparation_data", prepare)
    wrap(subprocess.Popen, "__init__", start)


def _argument(view: View, word: Any, cwd: Any) -> Any:
    """A bare word stays as it is: the `log` of `git log` is no path, even if the script has made such a folder."""
    if isinstance(word, os.PathLike) or (isinstance(word, str) and "/" in word):
        with contextlib.suppress(OSError, ValueError):
            place = view.find(os.path.join(os.fsdecode(cwd), os.fsdecode(word)))
            in_a_new_folder = place.copy and not mode_of(os.path.dirname(place.path))
            if in_a_new_folder or folder_on_disk(place) == place.copy:
                return f"{place.copy}/" if os.fsdecode(word).endswith("/") else place.copy
    return word
