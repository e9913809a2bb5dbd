"""Hand what a run has downloaded to the real caches, so that it is downloaded once.

A cache may lie in a folder that holds the user's work too, as with HF_HOME=/scratch/me. So only what is plainly a
cache's own is handed over, and never in the place of a file that is there.
"""

import contextlib
import getpass
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from sweepgrad.folder.files import delete
from sweepgrad.sandbox.files import libraries
from sweepgrad.sandbox.files.changes import move

# Folders that hold nothing but a library's cache: a variable, its default, and their names in it.
HOMES = (
    ("HF_HOME", "{cache}/huggingface", "modules"),
    ("TORCH_HOME", "{cache}/torch", "hub kernels"),
    ("KERAS_HOME", "{home}/.keras", "datasets"),
    ("", "{cache}", "torch_extensions kagglehub modelscope clip whisper matplotlib fontconfig flashinfer"),
    ("", "{home}", ".triton .nv nltk_data scikit_learn_data"),
    ("", "{temporary}", "data-gym-cache torchinductor_{user}"),
    ("NLTK_DATA", "", "corpora taggers tokenizers chunkers"),
)
# These name a cache itself, whose own entries are named by a hash.
OF_HASHED = ("HF_DATASETS_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TIKTOKEN_CACHE_DIR")
HASH = re.compile(r"/([0-9a-f]{40,}|[A-Za-z0-9]{51,})(\.\w+)?$")
# What the Hub's client and `datasets` keep in any cache_dir.
OF_THE_HUB = re.compile(r"/(models|datasets|spaces|kernels)--[^/]+$")
OF_DATASETS = re.compile(r"/\d+\.\d+\.\d+/[0-9a-f]{16,}$")
DOWNLOAD_OF_DATASETS = re.compile(r"/downloads/[0-9a-f]{64}[^/]*$")
UNFINISHED = re.compile(r"\.(incomplete|partial|lock|tmp|part)$|^lock$|^tmp\w{8}$|^\.copy-")


class Downloads:
    def __init__(self, variables: Mapping[str, str], ended_well: bool) -> None:
        self.ended_well = ended_well
        self.kept: list[str] = []
        home, temporary = os.path.expanduser("~"), tempfile.gettempdir()
        cache = variables.get("XDG_CACHE_HOME") or f"{home}/.cache"
        known = {"home": home, "cache": cache, "temporary": temporary, "user": _user()}
        self._folders = {
            _resolved(f"{folder}/{name}")
            for variable, default, names in HOMES
            if (folder := variables.get(variable) or default.format(**known))
            for name in names.format(**known).split()
        }
        self._hashed = tuple(f"{_resolved(variables[name])}/" for name in OF_HASHED if variables.get(name))
        self._temporary = _resolved(temporary)

    def keep(self, copy: Path, path: str) -> None:
        """`copy` is a folder of the run's, which stands for `path`. What is handed over leaves it, as does bytecode."""
        for child in list(copy.iterdir()):
            name = f"{path}/{child.name}"
            if self._is_a_cache(child, name):
                self.kept.append(name)
                _drop_the_unfinished(child)
                with contextlib.suppress(OSError):  # The cache may be read-only.
                    os.makedirs(path, exist_ok=True)
                    move_new(child, Path(name))
                delete(child)
            elif child.name == "__pycache__":
                delete(child)
            elif child.is_dir() and not child.is_symlink() and not self._is_scratch(name) and any(child.iterdir()):
                self.keep(child, name)
                with contextlib.suppress(OSError):  # It goes only if nothing is left in it.
                    child.rmdir()

    def _is_a_cache(self, copy: Path, path: str) -> bool:
        if OF_THE_HUB.search(path):
            return any((copy / name).is_dir() for name in ("blobs", "refs", ".no_exist"))
        if OF_DATASETS.search(path):
            return any(Path(folder, "dataset_info.json").exists() for folder in (copy, path))
        if path.endswith("/__pycache__"):  # Where pip has compiled nothing, each run would have to.
            return path.startswith(libraries.FOLDERS)
        if not self.ended_well:  # Those above give a file its name once it is whole. The others may have left half.
            return False
        is_hashed = path.startswith(self._hashed) and HASH.search(path)
        return path in self._folders or bool(is_hashed or DOWNLOAD_OF_DATASETS.search(path))

    def _is_scratch(self, path: str) -> bool:
        return os.path.dirname(path) == self._temporary and is_made_by_tempfile(path)


def is_made_by_tempfile(path: str) -> bool:
    """Of something new in the temporary folder."""
    return os.path.basename(path).startswith(("tmp", "pymp-")) and not os.path.lexists(path)


def move_new(source: Path, target: Path) -> None:
    """All that `source` holds and `target` lacks."""
    if not os.path.lexists(target):
        move(str(source), str(target))
    elif source.is_dir() and not source.is_symlink() and target.is_dir():
        # A snapshot links to its blobs, and must not be seen before them.
        for child in sorted(source.iterdir(), key=lambda child: child.name != "blobs"):
            move_new(child, target / child.name)


def _drop_the_unfinished(path: Path, in_a_snapshot: bool = False) -> None:
    """Also what a script has saved into a model's snapshot, where the Hub's client puts only links."""
    is_saved = in_a_snapshot and path.is_file() and not path.is_symlink()
    if is_saved or UNFINISHED.search(path.name):
        delete(path)
    elif path.is_dir() and not path.is_symlink():
        for child in list(path.iterdir()):
            _drop_the_unfinished(child, in_a_snapshot or path.name == "snapshots")


def _resolved(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under an id that has no name.
        return f"uid_{os.getuid()}"
