"""Note the environment variables that a script takes settings from, since its result rests on them too."""

import os
import sys
from collections.abc import Callable
from typing import Any

from sweepgrad.recorder.patching import is_the_users, wrap

ON_THE_WAY = ("<frozen os>", "<frozen _collections_abc>", os.__file__)
SETTINGS_LIBRARIES = ("/omegaconf/", "/pydantic_settings/")
OF_LIBRARIES = ("ACCELERATE_", "FSDP_")
# The ranks never get these from the user's shell, or they differ from one shell to the next.
NOT_SETTINGS = ("SLURM_", "SSH_", "TMUX", "TERM", "XDG_SESSION", "SHLVL", "OLDPWD", "WINDOWID", "PYTEST_", "_")


def watch(on_read: Callable[[str], None]) -> None:
    seen: set[str] = set()

    def get(original: Callable[..., Any], variables: Any, name: Any) -> Any:
        if isinstance(name, str) and name not in seen and not name.startswith(NOT_SETTINGS):
            frame = sys._getframe(2)
            while frame.f_back and frame.f_code.co_filename in ON_THE_WAY:
                frame = frame.f_back
            file = frame.f_code.co_filename
            if is_the_users(file) or name.startswith(OF_LIBRARIES) or any(one in file for one in SETTINGS_LIBRARIES):
                seen.add(name)
                on_read(name)
        return original(variables, name)

    wrap(type(os.environ), "__getitem__", get)
