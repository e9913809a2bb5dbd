"""A task's compiled gradient against its uncompiled one, parameter by parameter."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from sweepgrad.diagnosis import tolerances
from sweepgrad.diagnosis.evidence.compare import Outcome
from sweepgrad.ledger import Compiled, Gap


def gaps(batch: Compiled) -> list[Gap]:
    """Fused kernels round otherwise, so the limit is what rounding the weights does, as for low precision."""
    whole, found = math.hypot(*batch.norms), []
    for place, (name, norm, error) in enumerate(zip(batch.names, batch.norms, batch.errors, strict=True)):
        floor = max(batch.floors[place] if batch.floors else 0.0, tolerances.LEAST_FLOOR * batch.epsilon * norm)
        size = max(norm, tolerances.ROUNDING_OF_THE_WHOLE / tolerances.ROUNDING * whole)
        found.append(Gap(error / size, max(tolerances.PRECISION * floor / size, tolerances.ROUNDING), name))
    return found


def out(batch: Compiled) -> dict[str | None, Gap]:
    return {gap.tensor: gap for gap in gaps(batch) if gap.score > 1}


def always_out(batches: Sequence[Compiled]) -> list[Gap]:
    """The parameters that no batch has cleared, each in the batch that did best; the furthest out first."""
    each = [out(batch) for batch in batches]
    names = [name for name in each[0] if all(name in own for own in each)]
    least = (min((own[name] for own in each), key=lambda gap: gap.score) for name in names)
    return sorted(least, key=lambda gap: -gap.error)


@dataclass(frozen=True)
class CompiledStep:
    """At the weights of one update."""

    batches: list[Compiled]

    @property
    def step(self) -> int:
        return self.batches[0].step

    @property
    def out(self) -> list[Gap]:
        return always_out(self.batches)

    @property
    def by_chance(self) -> bool:
        """The compiled code may simply have drawn other random numbers."""
        return any(batch.chance is not None and not _beyond_chance(batch, batch.chance) for batch in self.batches)

    @property
    def worst(self) -> Gap:
        return max((gap for batch in self.batches for gap in gaps(batch)), key=lambda gap: gap.score)

    @property
    def outcome(self) -> Outcome:
        if self.out:
            return "differs" if len(self.batches) > 1 and not self.by_chance else "open"
        # Another batch may have run another graph, so it does not clear a gap that is too large for a flipped ReLU.
        large = any(gap.error > tolerances.FLIP for batch in self.batches for gap in out(batch).values())
        return "open" if large else "agrees"


def _beyond_chance(batch: Compiled, chance: list[float]) -> bool:
    eager, compiled, other_seed = batch.losses
    same_draws = abs(compiled - eager) < tolerances.EXACT * abs(other_seed - eager)
    return same_draws or math.hypot(*batch.errors) > tolerances.PRECISION * math.hypot(*chance)


def by_update(entries: Sequence[Compiled]) -> list[CompiledStep]:
    return [CompiledStep(list(own)) for _, own in itertools.groupby(entries, lambda entry: entry.step)]
