"""Edits that nobody chose for their meaning. Only training tells whether one is a fault.

Each changes the script in place, and says what it did. It returns None if the script has no place for it.
"""

import ast
import random
import re
from textwrap import indent

from editable_script import Script, quoted

FACTORS = ["accum", "accum", "world", "world", "(rank + 1)", "batch"]
QUANTITIES = {"loss", "lr", "norm", "total", "count", "factor", "updates", "step", "group['lr']", "group['momentum']"}
RATE = re.compile(r"^(lr|group\['lr'\]|scheduler) = ")
COUNTERS = ["step", "seen", "i", "epoch"]
SIZES = ["accum", "world", "batch"]


def scale(script: Script, rng: random.Random) -> str:
    return _scale(script, rng, script.expressions(), rng.choice(FACTORS))


def scale_from_a_later_update(script: Script, rng: random.Random) -> str | None:
    statements = [place.statement for place in script.places()]
    in_loop = [(statement, node) for statement, node in script.expressions() if statement in statements]
    if not any(_is_quantity(node) for _, node in in_loop):
        return None
    return _scale(script, rng, in_loop, f"({rng.choice(FACTORS)} if step >= {_later_update(script, rng)} else 1)")


def replace_counter(script: Script, rng: random.Random) -> str | None:
    return _replace_name(script, rng, COUNTERS)


def replace_size(script: Script, rng: random.Random) -> str | None:
    return _replace_name(script, rng, SIZES)


def _replace_name(script: Script, rng: random.Random, names: list[str]) -> str | None:
    uses = [found for found in script.expressions() if isinstance(found[1], ast.Name) and found[1].id in names]
    if not uses:
        return None
    statement, node = rng.choice(uses)
    other = rng.choice([name for name in names if name != node.id])
    description = f"wrote `{other}` for `{node.id}` in {quoted(statement)}"
    node.id = other
    return description


def move_to_every_micro_batch(script: Script, rng: random.Random) -> str | None:
    """Out of the `if` of the step, or into the loop over a window."""
    places = [place for place in script.actions() if _is_update(place.owner)]
    if not places:
        return None
    statement = rng.choice(places).take()
    body = _micro_batch_loop(script).body
    is_before_step = _is_update(body[-1]) and rng.random() < 0.5
    body.insert(len(body) - 1 if is_before_step else len(body), statement)
    return f"moved {quoted(statement)} to every micro-batch"


def move_to_the_update(script: Script, rng: random.Random) -> str | None:
    """Into the `if` of the step, or out of the loop over a window."""
    updates = [place.statement for place in script.places() if _is_update(place.statement)]
    places = [place for place in script.actions() if not _is_update(place.owner) and place.statement not in updates]
    places = [place for place in places if place.owner in (script.epoch_loop, _micro_batch_loop(script))]
    if not updates or not places:
        return None
    statement = rng.choice(places).take()
    body = updates[0].body
    body.insert(rng.randint(0, len(body)), statement)
    return f"moved {quoted(statement)} into the update"


def swap(script: Script, rng: random.Random) -> str | None:
    places = [place for place in script.actions() if place.index > 0]
    if not places:
        return None
    place = rng.choice(places)
    first, second = place.block[place.index - 1 : place.index + 1]
    place.block[place.index - 1 : place.index + 1] = [second, first]
    return f"swapped {quoted(first)} and {quoted(second)}"


def delete(script: Script, rng: random.Random) -> str:
    return f"deleted {quoted(rng.choice(script.actions()).take())}"


def duplicate(script: Script, rng: random.Random) -> str:
    place = rng.choice(script.actions())
    place.add_after(ast.unparse(place.statement))
    return f"duplicated {quoted(place.statement)}"


def on_rank_zero(script: Script, rng: random.Random) -> str:
    return _only_if(script, rng, "rank == 0")


def from_a_later_update(script: Script, rng: random.Random) -> str:
    return _only_if(script, rng, f"step >= {_later_update(script, rng)}")


def every_kth(script: Script, rng: random.Random) -> str:
    return _only_if(script, rng, f"{rng.choice(['step', 'seen', 'seen'])} % {rng.randint(2, 5)} == 0")


def _scale(script: Script, rng: random.Random, expressions: list, factor: str) -> str:
    quantities = [(statement, node) for statement, node in expressions if _is_quantity(node)]
    # The rate is named so often that it would take most of the draws.
    weights = [1 if RATE.search(ast.unparse(statement)) else 3 for statement, _ in quantities]
    statement, node = rng.choices(quantities, weights)[0]
    scaled = f"{ast.unparse(node)} {rng.choice('*/')} {factor}"
    script.replace(node, scaled)
    return f"wrote `{scaled}` in {quoted(statement)}"


def _is_quantity(node: ast.expr) -> bool:
    if isinstance(node, ast.Constant):
        return isinstance(node.value, float)
    return ast.unparse(node) in QUANTITIES


def _only_if(script: Script, rng: random.Random, condition: str) -> str:
    place = rng.choice(script.actions())
    description = f"ran {quoted(place.statement)} only if `{condition}`"
    place.put(f"if {condition}:\n" + indent(ast.unparse(place.statement), "    "))
    return description


def _later_update(script: Script, rng: random.Random) -> int:
    return rng.randint(2, script.updates - 2)


def _is_update(node: ast.AST) -> bool:
    """Whether its body runs once in each update."""
    return isinstance(node, ast.While) or (isinstance(node, ast.If) and ast.unparse(node.test) == "last")


def _micro_batch_loop(script: Script) -> ast.For:
    loops = (place.statement for place in script.places() if isinstance(place.statement, ast.For))
    return next(loop for loop in loops if ast.unparse(loop.iter).startswith("enumerate("))


# How often each is drawn. The weights make about half of all loops differ.
MECHANICAL_EDITS = {
    scale: 9,
    scale_from_a_later_update: 3,
    replace_counter: 2,
    replace_size: 1,
    move_to_every_micro_batch: 4,
    move_to_the_update: 1,
    swap: 2,
    delete: 1,
    duplicate: 1,
    on_rank_zero: 3,
    from_a_later_update: 1,
    every_kth: 2,
}
