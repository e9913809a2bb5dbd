"""List a script's parameters and buffers with their first values, and tell those that were drawn from the rest."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from sweepgrad.audit.observers import parameters
from sweepgrad.audit.observers.optimizers import Optimizers
from sweepgrad.audit.observers.ordering import outermost_modules
from sweepgrad.ledger import Sketch
from sweepgrad.ledger.against import Listed
from sweepgrad.measure.patching import user_site, wrap
from sweepgrad.measure.sketch import sketch_of
from sweepgrad.measure.trace import plain_name
from sweepgrad.measure.weights import Weight
from sweepgrad.runtime.modes import without_our_modes

Call = Callable[..., Any]
DRAWING = ("rand", "normal", "uniform", "bernoulli")  # how the names of such operations begin


class Holdings:
    """It grows during the first update, as the script calls further models. Lists go by each tensor's place."""

    def __init__(self, optimizers: Optimizers, under_other_draws: list[Sketch] | None) -> None:
        """`under_other_draws`: `sketches` of a run in which all random numbers were others."""
        self.optimizers, self.under_other_draws = optimizers, under_other_draws or []
        self.weights: list[Weight] = []
        self.listed: list[Listed] = []
        self.sketches: list[Sketch] = []
        self._known: set[int] = set()  # the ids of tensors
        self._sites: dict[int, str | None] = {}  # by a module's id
        wrap(nn.Module, "__init__", self._new_module)

    def _new_module(self, original: Call, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        self._sites[id(module)] = user_site()

    @without_our_modes()
    def meet(self, module: nn.Module | None) -> range:
        """Lists what the optimizers and this module hold, and returns the places of what is new."""
        first, stepped = len(self.weights), self.optimizers.weights()
        unseen = any(id(weight.parameter) not in self._known for weight in stepped if weight.built)
        models = [model for model in outermost_modules() if _holds_any(model, stepped)] if unseen else []
        models = sorted(models, key=lambda model: _first_place(model, stepped)) + ([module] if module else [])
        names, sites = self._names_and_sites(models)
        held = self.optimizers.held()
        for place, weight in enumerate(stepped):
            if weight.built and weight not in self.weights[:first]:
                listed = self._add(weight, parameters.name_of(weight, place, names), sites)
                listed.kind = "trained" if weight.parameter.requires_grad else "frozen"
                listed.held = next((n for n, one in enumerate(held) if _is_the_same(one, weight)), None)
        for model in models:
            for weight in self.optimizers.held(self._unseen(model.parameters())):
                self._add(weight, weight.name(names) or "", sites)
            for buffer in self._unseen(model.buffers()):
                self._add(Weight(buffer), names[id(buffer)], sites).kind = "buffer"
        return range(first, len(self.weights))

    def _unseen(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        usable = (t for t in tensors if not (nn.parameter.is_lazy(t) or t.is_meta) and t.layout == torch.strided)
        return [tensor for tensor in usable if id(tensor) not in self._known]

    def _names_and_sites(self, models: list[nn.Module]) -> tuple[dict[int, str], dict[int, str | None]]:
        """By each tensor's id."""
        names: dict[int, str] = {}
        sites: dict[int, str | None] = {}
        for prefix, module in (pair for model in models for pair in model.named_modules()):
            for name, tensor in (*module.named_parameters(prefix, False), *module.named_buffers(prefix, False)):
                names.setdefault(id(tensor), plain_name(name))
                sites.setdefault(id(tensor), self._sites.get(id(module)))
        return names, sites

    def _add(self, weight: Weight, name: str, sites: dict[int, str | None]) -> Listed:
        place, values = len(self.weights), weight.values()
        sketch, others = sketch_of(values), self.under_other_draws
        drawn = place < len(others) and not np.array_equal(sketch, others[place], equal_nan=True)
        site = sites.get(id(weight.parameter))
        self._known |= {id(weight.parameter), id(weight.leaf())}
        self.weights.append(weight)
        self.sketches.append(sketch)
        self.listed.append(Listed(name, list(weight.shape), "frozen", parameters.moments(values), drawn, site))
        return self.listed[-1]

    def note_their_use(self, roots: list[Tensor]) -> None:
        order = {id(leaf): when for when, leaf in enumerate(_leaves_in_order_of_use(roots))}
        for weight, listed in zip(self.weights, self.listed, strict=True):
            listed.used = order.get(id(weight.leaf()))

    def conclude(self, followed: list[Weight], names: dict[int, str]) -> None:
        """After the first update, when the ledger's own names are known."""
        places = {weight: place for place, weight in enumerate(followed)}
        for weight, listed in zip(self.weights, self.listed, strict=True):
            listed.name, listed.followed = weight.name(names) or listed.name, places.get(weight)


def _holders(weights: list[Weight]) -> list[int]:
    """For each, the id of its module where that is known, and otherwise its own."""
    return [id(holder[0]) if (holder := weight.holder()) else id(weight.leaf()) for weight in weights]


def _first_place(model: nn.Module, weights: list[Weight]) -> int:
    """Of the first of these that the model holds; their number if it holds none."""
    inside = {*map(id, model.parameters()), *map(id, model.modules())}
    return next((place for place, key in enumerate(_holders(weights)) if key in inside), len(weights))


def _holds_any(model: nn.Module, weights: list[Weight]) -> bool:
    return _first_place(model, weights) < len(weights)


def _is_the_same(held: Weight, weight: Weight) -> bool:
    """Or it is the master copy of that one alone."""
    is_its_master = held.parameter is weight.parameter and held.shape == weight.shape and type(held) is Weight
    return held is weight or is_its_master


def _leaves_in_order_of_use(roots: list[Tensor]) -> Iterator[Tensor]:
    """Each comes when the operation that takes it has all its inputs. That follows from what is computed, and not from
    the order of the lines: in attention, the query's weights come before the key's.
    """
    seen: set[Any] = set()
    todo = [(root.grad_fn, False) for root in roots if root.grad_fn]
    while todo:
        node, has_its_inputs = todo.pop()
        inputs = [parent for parent, _ in node.next_functions if parent is not None]
        if has_its_inputs:
            leaves = [parent for parent in inputs if hasattr(parent, "variable") and parent not in seen]
            seen.update(leaves)
            yield from (leaf.variable for leaf in leaves)
        elif node not in seen:
            seen.add(node)
            todo += [(node, True), *((parent, False) for parent in inputs[::-1] if not hasattr(parent, "variable"))]


class OtherDraws(TorchDispatchMode):
    """Each draw is made twice, and the second counts. So it is another, whatever the generator and its seed."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        if is_random and func.overloadpacket.__name__.startswith(DRAWING):
            func(*args, **kwargs or {})
        return func(*args, **kwargs or {})


def draw_otherwise() -> OtherDraws:
    """Keep what it returns: torch 2.6 frees a mode that only its own stack holds."""
    for name in ("seed", "default_rng"):
        wrap(np.random, name, _with_the_next_seed)
    (mode := OtherDraws()).__enter__()
    return mode


def _with_the_next_seed(original: Call, seed: Any = None) -> Any:
    return original(seed ^ 1 if isinstance(seed, int) else seed)
