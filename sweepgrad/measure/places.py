"""From a stack to the user's lines behind a collective. A stack that has been seen before costs a few microseconds."""

import linecache
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType

from sweepgrad.ledger.collectives import Place
from sweepgrad.measure.patching import ENTRY_POINT, LINES, is_the_users, site_of

MOST_SITES = 3  # A helper, its caller and that one's tell any two calls apart that a reader would.
ON_THE_RANK = re.compile(
    r"(el)?if .*(rank(?! != -1| >= 0)|main_process|is_main|master|chief|primary|(process|global)_zero)", re.I
)
C10D = "/torch/distributed/distributed_c10d.py"
OWNERS = {"/torch/distributed/fsdp/": "FSDP", "/torch/nn/parallel/distributed.py": "DDP"}
IN_A_BACKWARD = "_engine_run_backward"
NO_LIBRARIES = ("", "torch", "sweepgrad", "tqdm")

Frames = list[tuple[FrameType, int]]  # from the innermost outwards, each with its line


class Places:
    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], Place] = {}
        self._codes: set[CodeType] = set()  # kept alive, since their ids are in the keys

    def here(self) -> Place:
        """The same object for the same stack."""
        key: list[int] = []
        for frame in _starts():
            current: FrameType | None = frame
            while current:
                key += (id(current.f_code), current.f_lasti)
                current = current.f_back
        place = self._known.get(tuple(key))
        if place is None:
            frames = [pair for frame in _starts() for pair in traceback.walk_stack(frame)]
            self._codes.update(frame.f_code for frame, _ in frames)
            place = self._known[tuple(key)] = place_of(frames)
        return place


def _starts() -> list[FrameType]:
    """On a GPU, a backward runs in a thread of autograd's, while the line that called it is in the main thread."""
    own, main = sys._getframe(2), threading.main_thread().ident
    if threading.get_ident() == main or not isinstance(threading.current_thread(), threading._DummyThread):
        return [own]
    return [own, sys._current_frames()[main or 0]]


def place_of(frames: Frames) -> Place:
    place = Place()
    for frame, number in frames:
        file = frame.f_code.co_filename
        if file == "<frozen runpy>":  # What lies beyond has started the script.
            break
        if is_the_users(file):
            _add_a_line(place, file, number)
        elif not place.sites:
            _look_inside_a_library(place, frame.f_code, number)
    named = [*place.sites, place.library, place.condition]
    place.texts = {site: LINES[site] for site in named if site}
    return place


def _add_a_line(place: Place, file: str, number: int) -> None:
    site = site_of(file, number)
    only_starts_the_program = bool(place.sites) and ENTRY_POINT.fullmatch(LINES[site]) and _indent(file, number) <= 4
    if len(place.sites) < MOST_SITES and not only_starts_the_program:
        place.sites.append(site)
    for line in (number, *_enclosing(file, number)):
        if place.condition is None and ON_THE_RANK.match(linecache.getline(file, line).strip()):
            place.condition = site_of(file, line)


def _look_inside_a_library(place: Place, code: CodeType, number: int) -> None:
    file = code.co_filename
    if file.endswith(C10D) and not code.co_name.startswith("_"):
        place.function = code.co_name
    if code.co_name == IN_A_BACKWARD and not place.function:  # Only DDP's reducer calls from C++.
        place.owner = place.owner or "DDP"
    for path, owner in OWNERS.items():
        if path in file:
            place.owner = place.owner or owner
    if not place.library and file.partition("-packages/")[2].partition("/")[0] not in NO_LIBRARIES:
        place.library = site_of(file, number)


def _enclosing(file: str, number: int) -> Iterator[int]:
    """The lines that open the blocks around this one, from the innermost outwards."""
    depth = _indent(file, number)
    for line in range(number - 1, 0, -1):
        if depth == 0:
            return
        text = linecache.getline(file, line).strip()
        if text and not text.startswith("#") and _indent(file, line) < depth:
            depth = _indent(file, line)
            yield line


def _indent(file: str, number: int) -> int:
    text = linecache.getline(file, number)
    return len(text) - len(text.lstrip())
