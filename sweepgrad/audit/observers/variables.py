"""Note the environment variables that a script takes settings from, since its result rests on them too."""

import os
import sys
from collections.abc import Callable
from typing import Any

from sweepgrad.measure.patching import is_the_users, wrap
from sweepgrad.spec.inputs import EVERY_VARIABLE

ON_THE_WAY = ("<frozen os>", "<frozen _collections_abc>", os.__file__)
SETTINGS_LIBRARIES = ("/omegaconf/", "/pydantic_settings/")
OF_LIBRARIES = ("ACCELERATE_", "FSDP_")


def watch(on_read: Callable[[str], None]) -> None:
    seen: set[str] = set()

    def read(original: Callable[..., Any], variables: Any, *key: Any) -> Any:
        name = key[0] if key else EVERY_VARIABLE
        if isinstance(name, str) and name not in seen:
            frame = sys._getframe(2)
            while frame.f_back and frame.f_code.co_filename in ON_THE_WAY:
                frame = frame.f_back
            file = frame.f_code.co_filename
            if is_the_users(file) or name.startswith(OF_LIBRARIES) or any(one in file for one in SETTINGS_LIBRARIES):
                seen.add(name)
                on_read(name)
        return original(variables, *key)

    for method in ("__getitem__", "__iter__"):
        wrap(type(os.environ), method, read)
