"""Do both commands make the same of their data? It is read from what reaches each one's model and loss."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from sweepgrad.diagnosis import tolerances, wording
from sweepgrad.diagnosis.against.aspect import OtherExamples, both
from sweepgrad.diagnosis.against.gather import draws_of, fields_of
from sweepgrad.diagnosis.answers import Aspect, Remark, Side
from sweepgrad.diagnosis.evidence import Evidence, chain
from sweepgrad.ledger import Replay, Role, Seen, Sketch
from sweepgrad.ledger.against import Draw

NAME = "examples"
RELATED, BEYOND_CHANCE = 0.5, 5  # a correlation, and how many standard errors it must be from none
# Inputs that turn up in both: enough to show that they share their data, and to show that their targets are others.
LEAST_IN_COMMON, MANY_IN_COMMON, NEARLY_ALL = 3, 16, 0.9
DIGITS = 5  # of an example's sums, by which it is known again


@dataclass
class Column:
    """One field of all the examples that were compared."""

    name: str
    equal: list[bool] = field(default_factory=list)
    own: list[list[float]] = field(default_factory=list)  # each one's moments
    other: list[list[float]] = field(default_factory=list)

    def figures(self, side: int) -> Sketch:
        """A row for each example: its mean, and its root mean square."""
        count, total, squares = np.array((self.own, self.other)[side]).T[:3]
        return np.nan_to_num(np.stack([total / count, np.sqrt(squares / count)], axis=1))

    def described(self, side: int) -> str:
        count, total, squares = np.sum((self.own, self.other)[side], axis=0)[:3]
        mean, length = total / count, count / len(self.own)
        text = f"{self.name} with a mean of {mean:.3g} and a spread of {math.sqrt(abs(squares / count - mean**2)):.3g}"
        return text if self.are_as_long else f"{text}, in {length:.4g} numbers"

    @property
    def are_as_long(self) -> bool:
        own, other = (sum(row[0] for row in rows) for rows in (self.own, self.other))
        return math.isclose(own, other, rel_tol=tolerances.FIRST_WEIGHTS)

    @property
    def is_related(self) -> bool:
        """What one command makes of an index says something about what the other does."""
        if all(self.equal):
            return len({tuple(row) for row in self.own}) > 1
        with np.errstate(all="ignore"):
            correlations = [np.corrcoef(*pair)[0, 1] for pair in zip(self.figures(0).T, self.figures(1).T, strict=True)]
        return any(abs(found) > max(RELATED, BEYOND_CHANCE / math.sqrt(len(self.own))) for found in correlations)

    @property
    def is_distributed_otherwise(self) -> bool:
        own, other = self.figures(0), self.figures(1)
        by_chance = tolerances.STANDARD_ERRORS * np.sqrt((own.var(0) + other.var(0)) / len(own))
        limit = by_chance + tolerances.FIRST_WEIGHTS * max(own[:, 1].mean(), other[:, 1].mean())
        enough = self.are_as_long and len(own) >= tolerances.LEAST_SAMPLE  # Padding would shift the figures.
        return enough and bool((abs(own.mean(0) - other.mean(0)) > limit).any())


def columns(evidence: Evidence) -> list[Column]:
    """The model's first input comes first."""
    found: dict[str, Column] = {}
    by_chance = evidence.against.by_chance if evidence.against else []
    for one in fields_of(evidence.replays.get(Role.TWIN)):
        if one.step in by_chance:
            continue
        column = found.setdefault(one.name, Column(one.name))
        column.equal += one.equal
        column.own += one.own
        column.other += one.other
    return list(found.values())


def _by_index(evidence: Evidence) -> bool:
    order = evidence.replays[Role.TWIN].first(Replay) if Role.TWIN in evidence.replays else None
    return bool(order and order.by_index)


def mean_the_same_by_an_index(evidence: Evidence) -> bool:
    return _by_index(evidence) and (_made_no_difference(evidence) or any(one.is_related for one in columns(evidence)))


def _made_no_difference(evidence: Evidence) -> bool:
    """On its own examples of the cell's indices, the other command got the gradient that it gets on the cell's."""
    if Role.OWN_INPUTS not in evidence.replays:
        return _by_index(evidence) and {found.outcome for found in evidence.comparisons} == {"agrees"}
    gradients = chain.between(evidence.replays[Role.OWN_INPUTS], evidence.replays.get(Role.TWIN)).gradients
    return {found.outcome for found in gradients} == {"agrees"}


def aspect(evidence: Evidence, sites: tuple[str | None, str | None]) -> Aspect:
    every = columns(evidence)
    unequal = [column for column in every if not all(column.equal)]
    if _made_no_difference(evidence) or (every and not unequal):
        return Aspect(NAME, *both("the same", sites), "agrees")
    if Role.TWIN not in evidence.replays:  # The gradient check says why.
        return Aspect(NAME, *both("not compared"), "unknown")
    if not every:
        text = "What the two commands make of their data could not be compared: their models' inputs did not line up."
        return Aspect(NAME, *both("not compared", sites), "unknown", doubt=Remark("examples_not_compared", text))
    related = _by_index(evidence) and any(column.is_related for column in every)
    in_common, other_targets = _in_common(every) if not (related and any(every[0].equal)) else (0, 0)
    if in_common >= MANY_IN_COMMON and other_targets >= NEARLY_ALL * in_common:
        names = wording.listed([column.name for column in unequal if column is not every[0]])
        sides = (
            Side(f"other {names} for {other_targets} of the {in_common} inputs that both had", sites[0]),
            Side("its own", sites[1]),
        )
        return Aspect(NAME, *sides, "differs", OtherExamples, sentence="this command makes {own}")
    if in_common >= LEAST_IN_COMMON and other_targets <= (1 - NEARLY_ALL) * in_common:
        text = "Whether both commands hold all the same examples: they have them in another order, and share some."
        return Aspect(NAME, *both("in another order", sites), "agrees", doubt=Remark("examples_in_another_order", text))
    runs = [evidence.replays[role] for role in (Role.EXACT, Role.TWIN)]
    draws = [any(fact.value in ("for each example", "not held") for fact in run.facts(Seen.DRAWS)) for run in runs]
    in_the_loop = [next((draw for draw in draws_of(run) if draw.before_the_model), None) for run in runs]
    if related and any(in_the_loop) and not all(draws):
        return _differs_with_held_draws(unequal[0], sites, in_the_loop)
    if related and not all(draws):
        return _differs(unequal[0], sites, draws)
    if column := next((column for column in unequal if column.is_distributed_otherwise), None):
        return _differs(column, sites, draws)
    why = "They may be other data, or the same under another seed. Give both the same data, split and seed."
    if related:
        why = "Both draw random numbers for each example, and not alike. Turn augmentation off in both for the audit."
    text = f"The two commands' examples have the same mean and spread, but other values in {unequal[0].name}. {why}"
    return Aspect(NAME, *both("other values", sites), "unknown", doubt=Remark("examples_do_not_repeat", text))


def _differs_with_held_draws(column: Column, sites: tuple[str | None, str | None], draws: list[Draw | None]) -> Aspect:
    """Their mean and spread are not those of real training."""
    own, other = (
        Side(f"with {draw.distribution} random numbers", draw.site or site) if draw else Side("with none", site)
        for draw, site in zip(draws, sites, strict=True)
    )
    sentence = (
        f"given the same random numbers, the two make other {column.name}: this command {{own}}, the other {{other}}"
    )
    return Aspect(NAME, own, other, "differs", OtherExamples, sentence=sentence)


def _differs(column: Column, sites: tuple[str | None, str | None], draws: list[bool]) -> Aspect:
    words = [column.described(side) for side in (0, 1)]
    if words[0] == words[1] or any(column.equal):
        words[0] += f", with other values in {column.equal.count(False)} of {len(column.equal)} examples"
    if draws[0] != draws[1]:
        words = [
            f"{text}, {'with' if drew else 'without'} random draws" for text, drew in zip(words, draws, strict=True)
        ]
    sentence = "this command makes {own}, and the other {other}"
    return Aspect(NAME, Side(words[0], sites[0]), Side(words[1], sites[1]), "differs", OtherExamples, sentence=sentence)


def _in_common(every: list[Column]) -> tuple[int, int]:
    """The inputs that turn up in both commands, and those among them whose other fields are not the same in both.

    None count unless an input settles its other fields, and most inputs are unlike each other.
    """
    whole = [column for column in every if len(column.own) == len(every[0].own)]
    known: list[dict[object, set[object]]] = [defaultdict(set), defaultdict(set)]  # the other fields, by the first
    for side, examples in enumerate(known):
        for first, *rest in zip(*((column.own, column.other)[side] for column in whole), strict=True):
            examples[_rounded(first)].add(tuple(map(_rounded, rest)))
    if any(not all(column.equal) and len(column.own) != len(every[0].own) for column in every):
        return 0, 0
    if len(known[0]) < min(len(every[0].own) / 2, tolerances.LEAST_SAMPLE):
        return 0, 0
    common = [key for key in known[0].keys() & known[1].keys() if len(known[0][key]) == len(known[1][key]) == 1]
    return len(common), sum(known[0][key] != known[1][key] for key in common)


def _rounded(moments: list[float]) -> tuple[str, ...]:
    return tuple(f"{number:.{DIGITS}g}" for number in moments[1:])
