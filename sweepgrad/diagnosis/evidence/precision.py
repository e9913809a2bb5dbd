"""Low precision against fp32, measured by how sensitive the model is to rounding its weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from sweepgrad.diagnosis.evidence.chain import fed_updates, tensors_of
from sweepgrad.diagnosis.evidence.sketches import length
from sweepgrad.diagnosis.tolerances import LEAST_FLOOR, LOST_PARAMETER, PRECISION, ROUNDING_OF_THE_WHOLE, VANISHED
from sweepgrad.ledger import Gap, Ledger, Precision, Role, Trace

EPSILONS = {"bf16": 2.0**-7, "fp16": 2.0**-10}
BATCHES = DRAWS = 3  # One flipped ReLU can spoil a batch's ratio, but not that of three.
ABOVE_THE_NOISE = 100  # times: a parameter's gradient that is smaller may vanish by right


@dataclass(frozen=True)
class PrecisionBatch:
    measured: Precision

    @cached_property
    def gap(self) -> Gap:
        own = self.measured
        norm = math.hypot(*own.norms)
        floor = max(math.hypot(*own.floors or ()) / norm, LEAST_FLOOR * own.epsilon)
        error = math.hypot(*own.errors) / norm
        limit = min(PRECISION * floor, LOST_PARAMETER if math.hypot(*own.kept) < VANISHED * norm else math.inf)
        return Gap(math.inf if math.isnan(error) else error, limit)

    @cached_property
    def lost_parameters(self) -> dict[str, Gap]:
        own = self.measured
        measured = zip(own.floors or [0.0] * len(own.names), own.kept, own.norms, strict=True)
        floors = [0.0 if kept < VANISHED * norm else floor for floor, kept, norm in measured]
        found = {
            name: Gap(error / norm, max(LOST_PARAMETER, PRECISION * floor / norm), name)
            for name, norm, noise, error, floor in zip(own.names, own.norms, own.noise, own.errors, floors, strict=True)
            if norm > ABOVE_THE_NOISE * noise
        }
        return {name: gap for name, gap in found.items() if gap.score > 1}


@dataclass(frozen=True)
class LowPrecision:
    used: str | None = None  # the coarsest type that the cell computed in; None if that was not seen
    batches: list[PrecisionBatch] = field(default_factory=list)

    @cached_property
    def lost_parameters(self) -> list[str]:
        """In every batch."""
        each = [batch.lost_parameters for batch in self.batches]
        return [name for name in each[0] if all(name in own for own in each)] if each else []

    @cached_property
    def gap(self) -> Gap | None:
        """That of the batch which did best."""
        best = min((batch.gap for batch in self.batches), key=lambda gap: gap.score, default=None)
        if best and best.score <= 1 and self.lost_parameters:
            return min((b.lost_parameters[self.lost_parameters[0]] for b in self.batches), key=lambda gap: gap.score)
        return best

    @property
    def suspect(self) -> bool:
        """No batch has cleared it so far. A floor can only grow with further draws."""
        return self.gap is not None and self.gap.score > 1

    @property
    def vanished(self) -> list[str]:
        """The parameters whose gradient became zero."""
        own = self.batches[0].measured
        return [name for name, kept, norm in zip(own.names, own.kept, own.norms, strict=True) if kept == 0 < norm]

    @property
    def lost(self) -> bool:
        return self.suspect and len(self.batches) > 1 and all(b.measured.floors is not None for b in self.batches)

    @cached_property
    def place(self) -> tuple[str, str | None] | None:
        """The first input or output of a module that is further from fp32 than rounding explains, with its site."""
        own = next((batch.measured for batch in self.batches if len(batch.measured.traces) > 2), None)
        if own is None:
            return None
        exact, low, *nudged = own.traces
        for number, (place, sketch) in enumerate(zip(exact.places, exact.sketches, strict=True)):
            if any(trace.places[number : number + 1] != [place] for trace in (low, *nudged)):
                break
            floor = max(length(trace.sketches[number] - sketch) for trace in nudged)
            limit = PRECISION * max(floor, LEAST_FLOOR * own.epsilon * length(sketch))
            if math.isfinite(limit) and not length(low.sketches[number] - sketch) <= limit:
                return place, exact.sites[number]
        return None


def of_replays(used: str | None, replays: Mapping[str, Ledger]) -> LowPrecision:
    exact, low = replays.get(Role.EXACT), replays.get(Role.LOW)
    tensors = tensors_of(exact)
    if exact is None or low is None or tensors is None or used not in EPSILONS:
        return LowPrecision(used)
    nudged = [ledger for name, ledger in replays.items() if name.startswith(Role.NUDGED)]
    own, moved, batches = fed_updates(exact), [fed_updates(ledger) for ledger in nudged], []
    for step, update in fed_updates(low, overflowed=True).items():
        if step not in own or not (meant := own[step].fit.unclipped).any():
            continue
        got = update.fit.unclipped if update.finite else meant * math.inf
        if got.shape != meant.shape:
            continue
        parts = tensors.places(meant)
        changes = [run[step].fit.unclipped - meant for run in moved if step in run]
        measured = Precision(
            used,
            EPSILONS[used],
            list(tensors.names[: len(parts)]),
            norms=[length(meant[part]) for part in parts],
            noise=[ROUNDING_OF_THE_WHOLE * length(meant)] * len(parts),
            errors=[length(got[part] - meant[part]) for part in parts],
            kept=[length(got[part]) for part in parts],
            floors=[max(length(change[part]) for change in changes) for part in parts] if changes else None,
            loss_scale=update.loss_scale,
        )
        traces = [ledger.first(Trace) for ledger in (exact, low, *nudged)]
        measured.traces = [trace for trace in traces if trace] if all(traces) else []
        batches.append(PrecisionBatch(measured))
    return LowPrecision(used, batches)
