"""Put an optimizer's parameters into their model's order, which no layout, grouping or set changes."""

import gc
from collections.abc import Sequence

from torch import nn

from sweepgrad.measure.weights import Weight


def outermost_modules() -> list[nn.Module]:
    modules = [thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module) and "_modules" in vars(thing)]
    inner = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in inner]


def in_the_models_order(weights: Sequence[Weight]) -> list[Weight]:
    """Several models keep the order in which they first come up. What is in no module comes last."""
    if len(weights) < 2:
        return list(weights)
    given = {weight: place for place, weight in enumerate(weights)}
    models = [own for model in outermost_modules() if (own := _within(model, weights))]
    models.sort(key=lambda own: (min(map(given.__getitem__, own)), -len(own)))
    return list(dict.fromkeys([*(weight for own in models for weight in own), *weights]))


def _within(model: nn.Module, weights: Sequence[Weight]) -> list[Weight]:
    modules: dict[int, int] = {}
    holders: dict[int, tuple[nn.Module, str]] = {}  # by each parameter's id
    for place, module in enumerate(model.modules()):
        modules[id(module)] = place
        for name, parameter in module._parameters.items():
            holders.setdefault(id(parameter), (module, name))
    found = []
    for weight in weights:
        holder = weight.holder() or holders.get(id(weight.parameter))
        if holder and id(holder[0]) in modules:
            module, name = holder
            found.append(((modules[id(module)], name != "weight", name), weight))
    return [weight for _, weight in sorted(found, key=lambda pair: pair[0])]
