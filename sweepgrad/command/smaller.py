"""Changes to a script's settings that make its update or model smaller. Names choose them, and a look tries them."""

import re
from collections.abc import Sequence

from sweepgrad.command.settings import A_LENGTH, Option, Setting, last_words

Changes = dict[Setting, str]
WINDOW = 2  # With fewer micro-batches or ranks, their faults would not show.
OF_A_WHOLE_UPDATE = re.compile(r"global|total|effective|target")
MODEL = {"depth": 2, "heads": 2, "width": 64}
MOST_PLACES = 12  # in files. More are a table of many models.


def updates(found: Sequence[Setting], options: Sequence[Option], ranks: int, micro_batch: int) -> list[Changes]:
    """Likeliest first: a number may count one rank or all, and a whole update's may count examples or tokens."""
    accums, batches = (_nearest([one for one in found if one.kind == kind]) for kind in ("accum", "batch"))
    names = {last_words(one.name) for one in batches}
    in_a_json_of_deepspeed = any("micro_batch_size_per_gpu" in name for name in names)
    wholes = [
        one
        for one in batches
        if OF_A_WHOLE_UPDATE.search(last_words(one.name)) or (in_a_json_of_deepspeed and one.name == "train_batch_size")
    ]
    parts = [one for one in batches if one not in wholes]
    whole = ranks * micro_batch * (WINDOW if parts or accums else 1)
    lengths = [option.value for option in options if A_LENGTH.search(last_words(option.name))]

    def way(accum: int, part: int, total: int) -> Changes:
        targets = dict.fromkeys(accums, accum) | dict.fromkeys(parts, part) | dict.fromkeys(wholes, total)
        return {one: str(target) for one, target in targets.items() if target < one.number}

    ways = [way(WINDOW, micro_batch, whole), *(way(WINDOW, micro_batch, whole * length) for length in lengths[:1])]
    ways += [way(WINDOW * ranks, micro_batch, whole), way(WINDOW, micro_batch * ranks * WINDOW, whole)]
    return [way for place, way in enumerate(ways) if way not in ways[:place]]


def accumulates(changes: Changes) -> bool:
    """The real job did, so a look at these changes must show several micro-batches."""
    return any(one.kind == "accum" for one in changes)


def models(found: Sequence[Setting]) -> list[Changes]:
    """Fewer and narrower layers, only fewer, and no change: a library's model is made small from its config."""
    chosen = [one for kind in MODEL for one in _nearest([one for one in found if one.kind == kind])]
    every = {one: str(MODEL[one.kind]) for one in chosen if MODEL[one.kind] < one.number}
    ways = [every, {one: text for one, text in every.items() if one.kind == "depth"}, {}]
    return [way for place, way in enumerate(ways) if way not in ways[:place]]


def _nearest(found: list[Setting]) -> list[Setting]:
    """Constants in code count only where no flag or config file has a setting of the kind."""
    in_code = [one for one in found if one.origin == "file" and ".py:" in one.before]
    others = [one for one in found if one not in in_code]
    return others if others or len(in_code) > MOST_PLACES else in_code
