"""How a program in the sandbox tells the rehearsal what it was about to do. It waits while files are copied."""

import json
import os
import time
from pathlib import Path

FOLDER, GPUS, TASKS, PYTHON = "SWEEPGRAD_TELL", "SWEEPGRAD_GPUS", "SWEEPGRAD_TASKS", "SWEEPGRAD_PYTHON"  # variables
STARTS, TRAINS, LAUNCHES, LEFT_OUT = "starts", "trains", "launches", "left out"
AS_IT_IS = "/./"  # The tracer lets a program run whose path begins so.
PAUSE_S = 0.002


def tell(what: str, words: list[str], variables: dict[str, str] | None = None, folder: str | None = None) -> None:
    """`variables` and `folder` are those that the program was started with."""
    told = {"what": what, "words": words, "variables": variables or dict(os.environ), "folder": folder or os.getcwd()}
    draft = Path(os.environ[FOLDER], f"{time.monotonic_ns():020}-{os.getpid()}")
    draft.write_text(json.dumps(told))
    message = draft.rename(draft.with_suffix(".json"))
    while message.exists():
        time.sleep(PAUSE_S)


def gpus() -> int:
    """On each node, as the script is shown them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return int(os.environ[GPUS])
    return len([gpu for gpu in visible.split(",") if gpu not in ("", "-1")])
