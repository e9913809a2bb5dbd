"""The places that all runs share, and really write: caches, the system's folders, and private temporary files."""

import getpass
import os
import site
import sysconfig
import tempfile
from collections.abc import Iterable
from pathlib import Path

from sweepgrad.folder.round import IN_MEMORY

SYSTEM = ("/proc", "/sys", "/run/user")  # Not /dev: a device is never copied, and people keep data in /dev/shm.
CACHE_VARIABLES = frozenset(
    {
        *("XDG_CACHE_HOME", "XDG_RUNTIME_DIR", "TORCH_HOME", "KERAS_HOME", "NLTK_DATA", "MPLCONFIGDIR"),
        *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_ASSETS_CACHE", "HF_XET_CACHE", "HF_MODULES_CACHE"),
        *("HF_METRICS_CACHE", "HF_EVALUATE_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE"),
        *("SENTENCE_TRANSFORMERS_HOME", "TIKTOKEN_CACHE_DIR", "SCIKIT_LEARN_DATA", "KAGGLEHUB_CACHE"),
        *("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"),
        *("NUMBA_CACHE_DIR", "PYTHONPYCACHEPREFIX"),
    }
)
CACHES_AT_HOME = (".triton", ".nv", ".keras", "nltk_data", "scikit_learn_data")
# Not all of ~/.cache, since some projects keep their checkpoints there.
IN_THE_USERS_CACHE = (
    *("huggingface", "torch", "torch_extensions", "kagglehub", "modelscope", "clip", "whisper"),
    *("matplotlib", "fontconfig", "flashinfer"),
)
HUB_FOLDERS = ("models--", "datasets--", "spaces--")  # what the Hugging Face Hub keeps in any `cache_dir`


class Shared:
    def __init__(self, workdir: str, own: Iterable[Path], tag: str) -> None:
        """`own`: where the rank itself writes. `tag` is in each name that tempfile makes up during this run."""
        self.tag = tag
        self.temporary = os.path.realpath(tempfile.gettempdir())
        self.prefixes: tuple[str, ...] = ()
        self._roots: set[str] = set()
        home = os.path.expanduser("~")
        self._not_caches = [f"{path}/" for path in (workdir, self.temporary, os.path.realpath(home))]
        libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
        for path in (*libraries, *map(str, own), *SYSTEM, f"{self.temporary}/data-gym-cache"):
            self.add(path)
        self.add(f"{self.temporary}/torchinductor_{_user()}")
        for name in (*CACHES_AT_HOME, *(f".cache/{name}" for name in IN_THE_USERS_CACHE)):
            self.add(f"{home}/{name}")
        for variable in CACHE_VARIABLES:
            self.follow(variable, os.environ.get(variable, ""))

    def follow(self, variable: str, value: str) -> None:
        """For a variable of the environment, which the script may set too."""
        if variable in CACHE_VARIABLES and value:
            # `hub` counts by itself, in case the whole is too wide to be shared, as with HF_HOME=.
            for part in IN_THE_USERS_CACHE if variable == "XDG_CACHE_HOME" else ("", "hub"):
                self.add(os.path.join(os.path.expanduser(value), part))

    def add(self, path: str | Path) -> None:
        """Not a folder that holds the user's work as well, as with TORCH_HOME=/tmp."""
        resolved = os.path.realpath(path)
        if any(place.startswith(resolved.rstrip("/") + "/") for place in self._not_caches):
            return
        self._roots |= {resolved, os.path.abspath(path)}
        self.prefixes = tuple(root + "/" for root in self._roots)

    def begins_at(self, path: str, parent: str, name: str) -> bool:
        is_private = self.tag in name and parent in (self.temporary, IN_MEMORY)
        return is_private or path in self._roots or name.startswith(HUB_FOLDERS)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under an id that has no name.
        return f"uid_{os.getuid()}"
