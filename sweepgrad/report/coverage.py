"""Some of a sweep's cells, described by their keys so that the words fit those cells and no others."""

from collections import defaultdict
from functools import reduce
from operator import and_, or_

from sweepgrad.results import CellResult, SweepResult, unique
from sweepgrad.spec.values import counted, quoted, show

MOST_PARTS = 8
Box = dict[str, set[str]]  # For some keys, the values that they may take. A cell is in it if all of them fit.


def where(cells: list[CellResult], results: SweepResult) -> str:
    """As in `world_size=2,4 amp=fp16 or clip=none`. A reference that the sweep added is given by its label."""
    grid, own = _CellSets(results), {cell.id: cell for cell in cells}
    wanted = sum(1 << place for place, cell in enumerate(grid.cells) if cell.id in own)
    asked = {cell.id for cell in grid.cells}
    added = [cell.label for cell in own.values() if cell.id not in asked]
    parts: list[str] = []
    left = wanted
    while left and len(parts) < MOST_PARTS:
        box = grid.around(left)
        if grid.inside(box) & ~wanted:
            box = grid.around(left & -left)
        box = grid.widened(box, wanted, left)
        if grid.inside(box) & ~wanted:  # It differs from another cell only in a secret, which is hidden.
            parts.append(f"cell {grid.cells[(left & -left).bit_length() - 1].id}")
            left &= left - 1
        else:
            parts.append(grid.describe(box))
            left &= ~grid.inside(box)
    rest = left.bit_count() + len(added[MOST_PARTS:])
    text = " or ".join(parts + added[:MOST_PARTS])
    return f"{text}, and {counted(rest, 'more cell')} that the report lists" if rest else text


class _CellSets:
    """A set of cells is a number here, with a bit for each cell, so that thousands of them cost little."""

    def __init__(self, results: SweepResult) -> None:
        self.cells = unique(results.cells)
        self.every = (1 << len(self.cells)) - 1
        self.having: dict[str, dict[str, int]] = {key: defaultdict(int) for key in results.varying}
        for place, cell in enumerate(self.cells):
            for key, by_value in self.having.items():
                by_value[_written(cell.keys[key])] |= 1 << place

    def inside(self, box: Box) -> int:
        fitting = (reduce(or_, (self.having[key][value] for value in values)) for key, values in box.items())
        return reduce(and_, fitting, self.every)

    def around(self, cells: int) -> Box:
        return {key: {value for value, own in by_value.items() if own & cells} for key, by_value in self.having.items()}

    def widened(self, box: Box, allowed: int, left: int) -> Box:
        """Without each key that it can spare, and with each value that brings in cells that are `left`."""
        for key in reversed(self.having):
            without = {name: values for name, values in box.items() if name != key}
            box = box if self.inside(without) & ~allowed else without
        for key in list(box):
            others = self.inside({name: values for name, values in box.items() if name != key})
            gained = {value: own & others for value, own in self.having[key].items()}
            box[key] |= {value for value, own in gained.items() if own & left and not own & ~allowed}
        return box

    def describe(self, box: Box) -> str:
        narrowed = {key: values for key, values in box.items() if len(values) < len(self.having[key])}
        pairs = (f"{key}={','.join(v for v in self.having[key] if v in values)}" for key, values in narrowed.items())
        return " ".join(pairs) or "every cell"


def _written(value: object) -> str:
    """Text is quoted if it holds what parts one value or key from the next."""
    return quoted(value) if isinstance(value, str) and {" ", ","} & set(value) else show(value)
