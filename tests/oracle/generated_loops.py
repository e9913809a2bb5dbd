"""The loops of a seed: a correct script, edited at random, and the layout to run it in."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from correct_loops import UPDATE_SIZE, Recipe, draw_recipe, source_of
from editable_script import Script
from harmless_rewrites import HARMLESS_REWRITES
from mechanical_edits import MECHANICAL_EDITS


class Layout(NamedTuple):
    world_size: int
    accum_steps: int

    @property
    def micro_batch(self) -> int:
        return UPDATE_SIZE // (self.world_size * self.accum_steps)

    def __str__(self) -> str:
        return f"{self.world_size}x{self.accum_steps}"


ONE_PROCESS = Layout(1, 1)

# Each with how often it is drawn.
LAYOUTS = {Layout(2, 2): 6, Layout(1, 4): 1, Layout(2, 1): 1, Layout(2, 3): 1, Layout(3, 2): 1}
NUMBERS_OF_EDITS = {0: 4, 1: 11, 2: 5}
NUMBERS_OF_REWRITES = {0: 2, 1: 2, 2: 1}


@dataclass(frozen=True)
class Loop:
    seed: int
    layout: Layout
    recipe: Recipe
    edits: list[str]
    rewrites: list[str]
    source: str
    unedited_source: str


def candidates(seed: int) -> Iterator[Loop]:
    """Endless loops, of which the first that trains stands for the seed."""
    rng = random.Random(seed)
    # Drawn once, or else loops with no edit, which never crash, would take the places of those that do.
    layout, edit_count = _draw(rng, LAYOUTS), _draw(rng, NUMBERS_OF_EDITS)
    while True:
        recipe = draw_recipe(rng)
        script = Script(source_of(recipe), recipe.updates)
        unedited = script.source
        edits = _apply(script, rng, MECHANICAL_EDITS, edit_count)
        rewrites = _apply(script, rng, HARMLESS_REWRITES, _draw(rng, NUMBERS_OF_REWRITES))
        yield Loop(seed, layout, recipe, edits, rewrites, script.source, unedited)


def _apply(script: Script, rng: random.Random, edits: dict, count: int) -> list[str]:
    done = []
    while len(done) < count:
        if description := _draw(rng, edits)(script, rng):
            done.append(description)
    return done


def _draw(rng: random.Random, weights: dict):
    return rng.choices(list(weights), list(weights.values()))[0]
