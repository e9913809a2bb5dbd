"""Watch a script's optimizers, and give the recorder a track for each with the parameters that it steps."""

import traceback
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sweepgrad.audit.observers import limits, masters, ordering, shards
from sweepgrad.audit.observers.engines import Engines
from sweepgrad.measure import wiring
from sweepgrad.measure.patching import user_site, wrap
from sweepgrad.measure.recorder import Recorder
from sweepgrad.measure.sketch import Sketcher
from sweepgrad.measure.track import Track
from sweepgrad.measure.weights import Weight

MOST_OPTIMIZERS = 8


def _held_by(optimizer: Any) -> list[Tensor]:
    return list({id(p): p for group in optimizer.param_groups for p in group["params"]}.values())


class ByHand(Optimizer):
    """Stands for the optimizer of a script that has none. It holds the parameters, and never steps."""

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__(parameters, {})


class Optimizers:
    """Optimizers that hold the same parameters count as one: a wrapper and what it wraps, or one made anew."""

    def __init__(self, recorder: Recorder, give_up: Callable[[str], NoReturn]) -> None:
        self.recorder, self.give_up = recorder, give_up
        self.on_new: Callable[[list[Tensor]], None] = lambda parameters: None
        self.built_at: dict[int, str | None] = {}  # by each optimizer's id
        self._known: list[tuple[weakref.ref[Optimizer], Track | None]] = []
        self._weights: dict[int, tuple[Tensor, list[Weight]]] = {}  # by the id of what an optimizer holds
        self._places: dict[Weight, int] = {}
        self._mastered: dict[int, list[masters.Mastered]] = {}  # likewise
        self._of_engines: dict[int, Weight] = {}  # likewise
        self._in_models: dict[int, Tensor] = {}  # the parameters of the modules that were called
        self.by_hand: ByHand | None = None
        wrap(Optimizer, "__init__", self._new)
        self.engines = Engines(recorder, give_up, self._wrapped)
        shards.watch()

    def _new(self, original: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if self.by_hand:  # The script has an optimizer after all, and its backwards so far were trials.
            self._known, self.by_hand = [], None
            for track in self.recorder.tracks:
                track.events.clear()
        wiring.watch_inherited_step(type(optimizer))
        self.built_at[id(optimizer)] = user_site()
        builders = {id(frame.f_locals.get("self")) for frame, _ in traceback.walk_stack(None) if _builds(frame)}
        outer = {id(p) for other, _ in self._alive() if id(other) in builders for p in _held_by(other)}
        if not outer.issuperset(map(id, _held_by(optimizer))):
            self._known.append((weakref.ref(optimizer), None))
        self.on_new(_held_by(optimizer))

    def _wrapped(self, inner: Optimizer, optimizer: Any, weights: list[Weight]) -> None:
        """By an engine. `optimizer` now stands for `inner`, and for any that the engine built for its masters."""
        masters = {weight.values().untyped_storage().data_ptr() for weight in weights}
        self._known = [
            (weakref.ref(optimizer if other is inner else other), track)
            for other, track in self._alive()
            if other is inner or not any(p.untyped_storage().data_ptr() in masters for p in _held_by(other))
        ]
        self.built_at[id(optimizer)] = self.built_at.get(id(inner))
        self._of_engines |= {id(weight.parameter): weight for weight in weights}
        self._weights, self._mastered = {}, {}

    def _alive(self) -> list[tuple[Optimizer, Track | None]]:
        return [(optimizer, track) for ref, track in self._known if (optimizer := ref()) is not None]

    def parameters(self) -> list[Tensor]:
        return list({id(p): p for optimizer, _ in self._alive() for p in _held_by(optimizer)}.values())

    def stand_in_if_none(self, leaves: Callable[[], list[Tensor]] = list) -> None:
        """`leaves` are trained if the script has called no module."""
        in_models = [p for p in self._in_models.values() if p.requires_grad]
        if self.by_hand:
            held = set(map(id, _held_by(self.by_hand)))
            self.by_hand.param_groups[0]["params"] += [p for p in in_models if id(p) not in held]
        elif not self._alive() and (trained := in_models or leaves()):
            self.by_hand = ByHand(trained)

    def held(self, parameters: Iterable[Tensor] | None = None) -> list[Weight]:
        """What all optimizers hold, or these parameters, in the model's order. Those added later come last."""
        parameters = self.parameters() if parameters is None else list(parameters)
        new = [p for p in parameters if id(p) not in self._weights]
        try:
            found = list(shards.weights_of(new, self._of_engines))
        except shards.OtherSharding as kind:
            self.give_up(limits.OTHER_SHARDING.format(kind))
        self._weights |= {id(p): (p, []) for p in new}
        for weight in ordering.in_the_models_order(found):
            self._weights[id(weight.parameter)][1].append(weight)
            self._places[weight] = len(self._places)
        return sorted((w for p in parameters for w in self._weights[id(p)][1]), key=self._places.__getitem__)

    def groups(self) -> dict[Weight, list[int]]:
        """For each weight, the number of its optimizer and that of its parameter group there."""
        found: dict[Weight, list[int]] = {}
        for optimizer, track in self._alive():
            for number, group in enumerate(optimizer.param_groups):
                for weight in self.weights(group["params"]):
                    found.setdefault(weight, [track.number if track else 0, number])
        return found

    def weights(self, parameters: Iterable[Tensor] | None = None) -> list[Weight]:
        """The same, with the model's parameters in place of their master copies."""
        found: list[Weight] = []
        for weight in self.held(parameters):
            found.extend(self._mastered.get(id(weight.parameter)) or (weight,))
        return found

    def meet_module(self, module: nn.Module) -> None:
        """Before each of the first update's forwards. What none of them holds may be a master copy."""
        self._in_models |= {id(p): p for p in module.parameters()}
        held = {id(p): p for p in self.parameters()}
        if self.by_hand or any(
            shards.is_sharded(p) or nn.parameter.is_lazy(p) for p in (*held.values(), *self._in_models.values())
        ):
            return
        self._mastered = {key: own for key, own in self._mastered.items() if own and key not in self._in_models}
        known = held.keys() | {id(weight.model) for own in self._mastered.values() for weight in own}
        unheld = [p for key, p in self._in_models.items() if p.requires_grad and key not in known]
        if not unheld:
            return
        for key, parameter in held.items():
            if not (key in self._in_models or key in self._mastered) and parameter.layout == torch.strided:
                self._mastered[key] = masters.pair(parameter, unheld)

    def copy_masters_to_the_model(self) -> None:
        for weight in (weight for own in self._mastered.values() for weight in own):
            weight.model.data.copy_(weight.values())

    def assign_tracks(self, kind: type[Sketcher]) -> list[Track]:
        """Before a backward, as a script may add parameters or optimizers. Returns the tracks that have changed."""
        changed: list[Track] = []
        known: list[tuple[Optimizer, Track | None]] = []
        for optimizer, track in self._alive():
            if track is None or not track.backwards:
                weights = self.weights(_held_by(optimizer))
                track = track or self._track_for(weights, taken=[other for _, other in known + self._alive()])
                if weights and weights != track.weights:
                    if len({weight.shared_with for weight in weights} - {()}) > 1:
                        self.give_up(limits.OTHER_SHARDING.format("parameters that are sharded over different ranks"))
                    track.watch(weights, kind([weight.size for weight in weights], weights[0].values().device))
                    changed.append(track)
            known.append((optimizer, track))
        self._known = [(weakref.ref(optimizer), track) for optimizer, track in known]
        return changed

    def _track_for(self, weights: list[Weight], taken: list[Track | None]) -> Track:
        """A new optimizer carries on the track of one that held some of its parameters and is gone."""
        for track in self.recorder.tracks:
            if track.weights == weights or (track not in taken and set(track.weights) & set(weights)):
                return track
        if len(self.recorder.tracks) == MOST_OPTIMIZERS:
            self.give_up(limits.MANY_OPTIMIZERS.format(MOST_OPTIMIZERS))
        self.recorder.tracks.append(Track(len(self.recorder.tracks)))
        return self.recorder.tracks[-1]


def _builds(frame: Any) -> bool:
    return frame.f_code.co_name != "_new" and "self" in frame.f_code.co_varnames[:1]
