"""`baseline=`: which cell each cell's metrics are measured against."""

import re
from typing import Any

from sweepgrad.analysis import seeds
from sweepgrad.errors import BadInput
from sweepgrad.folder.plan import Plan
from sweepgrad.spec import values
from sweepgrad.spec.cell import ARGUMENTS, KEYS

PAIR = re.compile(r"(?:^|[,\s]+)\+*([A-Za-z_][\w./-]*)\s*=")
MOST_NAMED = 6


def pinned(plan: Plan) -> dict[str, str]:
    """Each cell's baseline, by id. Raises BadInput unless `baseline=` names one setting that can run."""
    if plan.baseline is None:
        return {}
    typed = plan.baseline.strip("{}'\" ,")
    added = [cell for cell in plan.references if cell not in plan.asked]
    settings = _settings(plan, list(dict.fromkeys(plan.cells))) + _settings(plan, added)
    if "=" in typed:
        wanted = _pairs(plan, typed)
        found = _with_these_keys(plan, settings, wanted)
    else:
        wanted = {}
        found = [cells for cells in settings if any(cell.startswith(typed.lower()) for cell in cells)]
    if len(found) != 1:
        raise _not_one_setting(plan, found, settings)
    (cells,) = found
    if why := plan.entries[cells[0]].skipped:
        raise values.refuse("baseline", plan.baseline, f"that cell cannot run. {why}")
    if "seed" in wanted:
        return dict.fromkeys(plan.all_cells, cells[0])
    by_seed = {plan.entries[cell].settings.seed: cell for cell in cells}
    return {cell: by_seed[seed] for cell in plan.all_cells if (seed := plan.entries[cell].settings.seed) in by_seed}


def _with_these_keys(plan: Plan, settings: list[list[str]], wanted: dict[str, str]) -> list[list[str]]:
    """A reference that the sweep added counts only if no cell that was asked for matches."""
    matching = [[cell for cell in cells if _matches(plan, cell, wanted)] for cells in settings]
    return [cells for cells in matching if plan.asked.intersection(cells)] or list(filter(None, matching))


def _not_one_setting(plan: Plan, found: list[list[str]], settings: list[list[str]]) -> BadInput:
    labels = [plan.label(cells[0]) for cells in found or settings]
    named = "; ".join(labels[:MOST_NAMED]) + ("; ..." if len(labels) > MOST_NAMED else "")
    if found:
        problem = f"it matches {len(found)} settings. Add keys until one is left"
    else:
        problem = "it matches no cell. Give KEY=VALUE pairs, parted by commas, or a cell's id. The sweep has"
    return values.refuse("baseline", plan.baseline, f"{problem}: {named}.")


def _settings(plan: Plan, cells: list[str]) -> list[list[str]]:
    return [[cells[place] for place in places] for places in seeds.alike([plan.keys(cell) for cell in cells])]


def _pairs(plan: Plan, typed: str) -> dict[str, str]:
    before, *parts = PAIR.split(typed)
    if before:
        raise values.refuse("baseline", plan.baseline, "write it as KEY=VALUE,KEY=VALUE, or give a cell's id.")
    given = ({key: plan.entries[cell].settings.value(key) for key in ARGUMENTS} for cell in plan.cells)
    known = list(dict.fromkeys([*KEYS, *plan.varying, *(name for own in given for name in values.leaves(own))]))
    short = {values.word(key.partition(".")[2]): key for key in known if key.startswith(ARGUMENTS)}
    spellings = short | {values.word(key): key for key in known}
    pairs = {}
    for name, value in zip(parts[::2], parts[1::2], strict=True):
        if (key := name if name in known else spellings.get(values.word(name))) is None:
            raise values.refuse("baseline", plan.baseline, f"there is no key {name}.{values.suggestion(name, known)}")
        if key in pairs:
            raise values.refuse("baseline", plan.baseline, f"it sets {key} twice. Give each key one value.")
        pairs[key] = value.strip("'\" ")
    return pairs


def _matches(plan: Plan, cell: str, wanted: dict[str, str]) -> bool:
    for key, typed in wanted.items():
        if key in plan.groups.get(cell, {}):  # A config group may have a key's name.
            same = values.word(typed) == values.word(plan.groups[cell][key])
        elif key in KEYS:
            try:
                same = KEYS[key].read(key, typed) == plan.entries[cell].settings.value(key)
            except BadInput as error:
                raise BadInput(f"In baseline={plan.baseline}, {error}") from None
        else:
            same = key.startswith(ARGUMENTS) and _reads_as(typed, plan.entries[cell].settings.value(key))
        if not same:
            return False
    return True


def _reads_as(typed: str, value: Any) -> bool:
    if isinstance(value, str):
        return typed == value
    if isinstance(value, bool) or value is None:
        return values.word(typed) in (values.ON if value else values.OFF)
    if isinstance(value, int | float):
        try:
            return float(typed) == value
        except ValueError:
            return False
    return re.sub(r"[\s'\"]", "", typed) == re.sub(r"[\s'\"]", "", values.show(value))
