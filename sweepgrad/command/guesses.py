"""What a script's settings may mean, likeliest first, given what a look at it showed."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sweepgrad.command.settings import Setting, plainly_accumulates
from sweepgrad.spec import placeholders

# Guesses are tried in the order of their doubt. Any setting with a telling name comes before one without, and any
# that fits what the look showed comes before one that does not.
DOUBT_BY_ORIGIN = {"command": 0, "default": 1, "file": 2}
DOUBT_IF_UNNAMED = 3
DOUBT_IF_NOT_SEEN = 6
DOUBT_WITHOUT_A_SETTING = 8
DOUBT_IF_NONE_IS_NEEDED = 1.5  # after an accumulation flag or default, and before a constant in a file
BATCH = "micro_batch*accum_steps*world_size"
MEANINGS = {
    "micro_batch": "",
    "micro_batch*world_size": "which counts all ranks",
    "micro_batch*accum_steps": "which counts a rank's whole update",
    BATCH: "which counts the whole update",
    "accum_steps": "",
    "accum_steps*world_size": "which counts all ranks",
}


@dataclass(frozen=True)
class Guess:
    """These settings, which hold one number, stand for `formula`. That makes `micro_batch` or `accum_steps` `value`."""

    settings: tuple[Setting, ...]
    formula: str
    value: int
    seen: bool  # `value` is what the look showed
    placed: bool = False  # by the user, as a placeholder
    is_indirect: bool = False  # The setting counts something else, and the batch follows from it.

    @property
    def is_plain(self) -> bool:
        """The command says so in words that have no other meaning."""
        typed = any(s.origin == "command" and plainly_accumulates(s.name) for s in self.settings)
        return self.placed or (typed and self.formula == "accum_steps")

    @property
    def is_likely(self) -> bool:
        """It fits what the look showed, and so do its names."""
        return self.seen and not self.is_indirect and all(setting.kind != "unnamed" for setting in self.settings)

    @property
    def changes(self) -> dict[Setting, str]:
        return dict.fromkeys(self.settings, f"{{{self.formula}}}")

    @property
    def doubt(self) -> int:
        if not self.settings:
            return DOUBT_WITHOUT_A_SETTING
        doubt = DOUBT_BY_ORIGIN[self.settings[0].origin]
        if self.settings[0].kind == "unnamed":
            doubt += DOUBT_IF_UNNAMED
        if not self.seen or self.is_indirect:
            doubt += DOUBT_IF_NOT_SEEN
        return doubt

    def __str__(self) -> str:
        if not self.settings:
            return "{accum_steps}" if self.placed else ""
        first, more = self.settings[0], len(self.settings) - 1
        text = f"{first.source}, {first.shown()}" if first.origin == "default" else first.shown()
        other = "which the batch grows with" if self.is_indirect else "which counts the whole update's tokens"
        meaning = MEANINGS.get(self.formula, other)
        return ", ".join(filter(None, [text + (f" (and {more} more)" if more else ""), meaning]))


Pair = tuple[Guess, Guess]


def pairs(
    settings: Sequence[Setting], ranks: int, sizes: Sequence[int], window: int, will_accumulate: bool, given: int | None
) -> list[Pair]:
    """Guesses at the batch and at the accumulation. The look showed `sizes` in a forward, and `window` backwards.

    `given` is the value of an {accum_steps} that the user has put in. Settings of one kind, origin and number change
    together: each may be a copy of the other.
    """
    groups: dict[object, tuple[Setting, ...]] = {}
    for setting in (setting for setting in settings if setting.number > 0):
        key = (setting.kind, setting.origin, setting.value, setting.kind == "unnamed" and setting)
        groups[key] = (*groups.get(key, ()), setting)
    accums = [guess for group in groups.values() for guess in _accumulations(group, ranks, sizes, window)]
    accums = [guess for guess in accums if will_accumulate or guess.settings[0].number > 1]
    accums.append(Guess((), "accum_steps", 1, window == 1))
    if given:
        accums = [Guess((), "accum_steps", given, window == given, placed=True)]
    found = [
        (batch, accum)
        for accum, group in itertools.product(accums, groups.values())
        for batch in _batches(group, ranks, sizes, accum.value)
        if batch.settings != accum.settings and _gives_the_same_numbers(batch, accum, ranks)
    ]
    # With one backward in an update, nothing needs to set the accumulation, unless the command says otherwise.
    idle = window == 1 and not will_accumulate

    def doubt(batch: Guess, accum: Guess) -> float:
        typed = accum.settings and accum.settings[0].kind == "accum" and accum.settings[0].origin == "command"
        if idle and not accum.settings:
            return batch.doubt + DOUBT_IF_NONE_IS_NEEDED
        return batch.doubt + (min(accum.doubt, DOUBT_BY_ORIGIN["default"]) if typed else accum.doubt)

    return sorted(found, key=lambda pair: doubt(*pair))


def _gives_the_same_numbers(batch: Guess, accum: Guess, ranks: int) -> bool:
    keys = {"micro_batch": batch.value, "accum_steps": accum.value, "world_size": ranks}
    return all(placeholders.fill(text, keys) == s.value for s, text in (batch.changes | accum.changes).items())


def _batches(group: tuple[Setting, ...], ranks: int, sizes: Sequence[int], accum: int) -> Iterator[Guess]:
    first = group[0]
    if first.kind not in ("batch", "unnamed"):
        return
    factors = {
        "micro_batch": 1,
        "micro_batch*world_size": ranks,
        "micro_batch*accum_steps": accum,
        BATCH: ranks * accum,
    }
    if first.kind == "unnamed" and len(first.name) > 1:  # The second axis is more often a width.
        sizes = sizes[:1]
    each, left = divmod(sizes[0], first.number)
    if first.name.endswith("envs") and each > 1 and not left:  # Each environment gives many steps.
        yield Guess(group, f"micro_batch/{each}", sizes[0], seen=True, is_indirect=True)
    for formula, factor in factors.items():
        size, left = divmod(first.number, factor)
        # What a forward holds may not be the batch: two views of each example, or all of a small data set.
        if not left and (size in sizes or (first.kind == "batch" and first.origin != "file")):
            yield Guess(group, formula, size, size in sizes)


def _accumulations(group: tuple[Setting, ...], ranks: int, sizes: Sequence[int], window: int) -> Iterator[Guess]:
    first, number, size = group[0], group[0].number, sizes[0]
    if first.kind == "accum" or (first.kind == "unnamed" and (window > 1 or number == 1)):
        if number == window * ranks != window:
            yield Guess(group, "accum_steps*world_size", window, True)
        # An epoch may be shorter than an update, and a micro-batch may have several backwards.
        if number == window or (first.kind == "accum" and (first.origin == "command" or window % number == 0)):
            yield Guess(group, "accum_steps", number, number == window)
    if first.kind in ("batch", "accum", "unnamed") and window > 1:  # The script works it out from a larger batch.
        tokens, left = divmod(number, size * window * ranks)
        if not left and (tokens == 1 or first.kind != "unnamed"):
            yield Guess(group, BATCH if tokens == 1 else f"{BATCH}*{tokens}", window, tokens in (1, *sizes[1:]))
        elif number == size * window:
            yield Guess(group, "micro_batch*accum_steps", window, True)
