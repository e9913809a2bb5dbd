"""Changes to a script's settings that make its update or model smaller. Names choose them, and a look tries them."""

import re
from collections.abc import Sequence

from sweepgrad.command.settings import A_LENGTH, Option, Setting, last_words

Changes = dict[Setting, str]
WINDOW = 2  # With fewer micro-batches or ranks, their faults would not show.
OF_A_WHOLE_UPDATE = re.compile(r"global|total|effective|target|per_train_step")
MODEL = {"depth": 2, "heads": 2, "width": 64, "length": 256}
EVALUATED = 2  # batches


def updates(found: Sequence[Setting], ranks: int, micro_batch: int, length: int | None) -> list[Changes]:
    """Likeliest first: a number may count one rank or all, and a whole update's may count examples or tokens.

    `length` is that of an example, if a setting tells it.
    """
    accums, batches, evaluations = (_nearest(found, kind) for kind in ("accum", "batch", "evaluation"))
    names = {last_words(one.name) for one in batches}
    in_a_json_of_deepspeed = any("micro_batch_size_per_gpu" in name for name in names)
    wholes = [
        one
        for one in batches
        if OF_A_WHOLE_UPDATE.search(last_words(one.name)) or (in_a_json_of_deepspeed and one.name == "train_batch_size")
    ]
    parts = [one for one in batches if one not in wholes and one.number > 0]
    whole, tokens = ranks * micro_batch * (WINDOW if parts or accums else 1), length or MODEL["length"]

    def way(accum: int, part: int, total: int) -> Changes:
        targets = dict.fromkeys(accums, accum) | dict.fromkeys(parts, part) | dict.fromkeys(wholes, total)
        targets |= {one: whole if "token" in one.name.lower() else EVALUATED for one in evaluations}
        targets = {one: target * tokens if "token" in one.name.lower() else target for one, target in targets.items()}
        return {one: str(target) for one, target in targets.items() if target < one.number or one.number < 0}

    ways = [
        way(WINDOW, micro_batch, whole),
        way(WINDOW, micro_batch, whole * (length or 1)),  # The whole update counts tokens.
        way(WINDOW * ranks, micro_batch, whole),  # The accumulation counts all ranks.
        way(WINDOW, micro_batch * ranks * WINDOW, whole),  # The batch counts the whole update.
    ]
    return [way for place, way in enumerate(ways) if way not in ways[:place]]


def length(found: Sequence[Setting], options: Sequence[Option], changes: Changes) -> int | None:
    """Of an example, after these changes."""
    named = [int(changes.get(one, one.value)) for one in _nearest(found, "length")]
    others = [option.value for option in options if A_LENGTH.search(last_words(option.name))]
    return next((value for value in (*named, *others) if value > 0), None)


def described(changes: Changes) -> list[str]:
    """A constant that stands in many places is named once."""
    alike: dict[tuple[str, str], list[Setting]] = {}
    for one, text in changes.items():
        alike.setdefault((one.name, text), []).append(one)
    return [_described(some, text) for (_, text), some in alike.items()]


def _described(alike: list[Setting], text: str) -> str:
    first = alike[0]
    if len(alike) > 1:
        return f"{first.name} = {text} in {len(alike)} places"
    return f"{f'{first.name} = {text}' if first.origin == 'file' else first.shown(text)} for {first.value}"


def accumulates(changes: Changes) -> bool:
    """The real job did, so a look at these changes must show several micro-batches."""
    return any(one.kind == "accum" for one in changes)


def models(found: Sequence[Setting]) -> list[Changes]:
    """Fewer and narrower layers, the same by constants alone, only fewer layers, and no change: a library's model is
    made small from its config.
    """
    nearest = [one for kind in MODEL for one in _nearest(found, kind)]
    lengths = _nearest(found, "length")
    in_files = [one for one in found if one.origin == "file" and one.kind in MODEL and one.kind != "length"]
    choices = (nearest, in_files and in_files + lengths, [one for one in nearest if one.kind == "depth"] + lengths)
    ways = [{one: str(MODEL[one.kind]) for one in some if MODEL[one.kind] < one.number} for some in choices if some]
    ways.append({})
    return [way for place, way in enumerate(ways) if way not in ways[:place]]


def _nearest(found: Sequence[Setting], kind: str) -> list[Setting]:
    """Constants in code count only where no flag or config file has a setting of the kind."""
    found = [one for one in found if one.kind == kind]
    return [one for one in found if one.origin != "file" or ".py:" not in one.before] or found
