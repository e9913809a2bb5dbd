"""Follow a run's random numbers, and give a resumed run's forward those that the unbroken run had for the same input.

Nothing is seeded, so a shuffle that starts again, or weights that are drawn anew, show as they would in a plain run.
"""

import contextlib
import pickle
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from sweepgrad.runtime import generators, randomness


class Chance:
    def __init__(self) -> None:
        self._own: list[Any] = []  # the generators that the script has made
        self._digests: dict[str, int] = {}
        self._drawing: set[str] = set()  # takes the names of those that are drawn from now
        self._kept: deque[tuple[int, int, dict[str, Any]]] = deque()  # a moment, a hash of an input, and the states
        self._given: dict[int, deque[dict[str, Any]]] = defaultdict(deque)  # by that hash

    def _global(self) -> dict[str, Any]:
        found = {"torch": torch.default_generator, "random": generators.GLOBAL[0], "NumPy": generators.GLOBAL[1]}
        if torch.cuda.is_initialized() and torch.cuda.default_generators:
            found["torch.cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
        if randomness.OF_THE_STAND_IN:
            found["torch.cuda"] = randomness.OF_THE_STAND_IN[0]
        return found

    def adopt(self, *roots: Any) -> None:
        known = set(map(id, [*self._own, *self._global().values()]))
        self._own += [generator for generator in generators.held_by(*roots) if id(generator) not in known]
        self.states()

    def states(self) -> dict[str, int]:
        """A hash of each generator's."""
        own = {f"the script's {type(one).__name__} {number}": one for number, one in enumerate(self._own, 1)}
        now = {name: generators.digest(generator) for name, generator in (self._global() | own).items()}
        self._drawing.update(name for name, digest in self._digests.items() if now.get(name) != digest)
        self._digests = now
        return now

    def from_now_into(self, drawn: set[str]) -> set[str]:
        """Returns the set that took the draws so far."""
        self.states()
        before, self._drawing = self._drawing, drawn
        return before

    @contextlib.contextmanager
    def into(self, drawn: set[str]) -> Iterator[None]:
        before = self.from_now_into(drawn)
        try:
            yield
        finally:
            self.from_now_into(before)

    # The unbroken run

    def keep(self, moment: int, inputs: int) -> None:
        self._kept.append((moment, inputs, {name: generators.get_state(one) for name, one in self._global().items()}))

    def forget_before(self, moment: int) -> None:
        while self._kept and self._kept[0][0] < moment:
            self._kept.popleft()

    def write(self, path: Path) -> None:
        path.write_bytes(pickle.dumps([(inputs, states) for _, inputs, states in self._kept]))

    # A resumed run

    def read(self, path: Path) -> None:
        for inputs, states in pickle.loads(path.read_bytes()):
            self._given[inputs].append(states)

    def give(self, inputs: int) -> dict[str, int]:
        """Returns the states that the forward then has."""
        if self._given[inputs]:
            states = self._given[inputs].popleft()
            with self.into(set()):
                for name, generator in self._global().items():
                    if name in states:
                        generators.set_state(generator, states[name])
        return self.states()
