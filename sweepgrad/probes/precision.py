"""A task's low-precision gradient against fp32's at the same weights, and how sensitive the model is to rounding."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sweepgrad.diagnosis.evidence.precision import DRAWS, EPSILONS, LowPrecision, PrecisionBatch
from sweepgrad.ledger import Precision, Trace
from sweepgrad.measure.trace import ForwardTracer, names_of
from sweepgrad.probes.replay import Expected, Replay, Total, norms
from sweepgrad.runtime.numerics import nudge
from sweepgrad.runtime.randomness import FrozenRandomness, Tape
from sweepgrad.runtime.terms import Counts, Terms

Pieces = Sequence[tuple[Any, Counts]]  # this rank's batches of one update, each with its shares


def _entry(precision: str, names: list[str], exact: Total, low: Total, noise: Tensor, scale: float) -> Precision:
    figures = (norms(exact.tensors), noise, exact.distances(low.tensors), norms(low.tensors))
    sizes, noises, errors, kept = (figure.tolist() for figure in figures)
    return Precision(precision, EPSILONS[precision], names, sizes, noises, errors, kept, loss_scale=scale)


def _suspect(entries: list[Precision]) -> bool:
    return LowPrecision(entries[0].precision, [PrecisionBatch(entry) for entry in entries]).suspect


def first_look(precision: str, names: list[str], exact: Expected, low: Expected) -> Precision:
    return _entry(precision, names, exact.total, low.total, exact.noise, low.scale)


def measure(
    replay: Replay, model: nn.Module, quick: Precision, updates: Iterator[Pieces], draws: bool
) -> list[Precision]:
    """If the first look found the two gradients close, nothing more is run.

    Otherwise each of `updates` is measured until one clears the model. Every rank must make the same call.
    """
    if not _suspect([quick]):
        return [quick]
    found: list[Precision] = []
    for pieces in updates:
        # Holding draws and tracing modules take most of the time. A loss that `draws` none can be cleared without.
        for closely in (True,) if draws else (False, True):
            entry = _Trials(replay, model, pieces, closely).measure(quick, found)
            if entry and not _suspect([*found, entry]):
                return [*found, entry]
        found += [entry] if entry else []
    return found or [quick]


class _Trials:
    """One update, again and again with the same random numbers. A draw in another type may give other values."""

    def __init__(self, replay: Replay, model: nn.Module, pieces: Pieces, closely: bool) -> None:
        self.replay, self.model, self.pieces, self.closely = replay, model, pieces, closely
        self.tape = Tape(1)
        self.traces: list[Trace] = []

    def measure(self, first: Precision, earlier: list[Precision]) -> Precision | None:
        exact, scale = self._gradient("fp32", 1.0), first.loss_scale
        if exact is None or not (exact.flat.any() and exact.finite):
            return None
        while (low := self._gradient(first.precision, scale)) and scale > 1 and not low.finite:
            scale, low = scale / 4, None
            self.traces.pop()
        if low is None:
            return None
        entry = _entry(first.precision, first.names, exact, low, torch.tensor(first.noise), scale)
        del low
        for draw in range(DRAWS):
            if not _suspect([*earlier, entry]) or (moved := self._gradient("fp32", 1.0, first.epsilon, draw)) is None:
                break
            floors = exact.distances(moved.tensors).tolist()
            del moved
            entry.floors = list(map(max, floors, entry.floors or floors))
        return replace(entry, traces=self.traces if not earlier and _suspect([entry]) else [])

    def _gradient(self, precision: str, scale: float, epsilon: float = 0.0, draw: int = 0) -> Total | None:
        tracer, parameters = ForwardTracer(1, names_of(self.model)), list(self.replay.parameters)

        def reset() -> None:
            self.replay.reset()
            if epsilon:
                nudge(parameters, epsilon, draw)

        def loss(batch: Any) -> Terms:
            with _traced(self.model, tracer) if self.closely and not tracer.trace.places else contextlib.nullcontext():
                return self.replay.loss(batch)

        with FrozenRandomness(self.tape) if self.closely else contextlib.nullcontext():
            total = Replay(loss, parameters, self.pieces, reset).total(precision, scale, optional=True)
        self.replay.reset()
        self.tape.rewind(range(1))
        self.traces.append(tracer.trace)
        return total


@contextlib.contextmanager
def _traced(model: nn.Module, tracer: ForwardTracer) -> Iterator[None]:
    def enter(module: nn.Module, *arguments: Any) -> None:
        tracer.enter(module, arguments)

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(lambda module, _, out: tracer.leave(module, out)))
        yield
