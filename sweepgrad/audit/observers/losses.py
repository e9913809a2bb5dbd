"""Watch torch's loss functions in a script: what each result was a mean or sum over, and what weight it then got."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sweepgrad.ledger import Backward, Term
from sweepgrad.measure.patching import user_site, wrap
from sweepgrad.measure.recorder import Recorder

BY_CLASS = ("cross_entropy", "nll_loss")
BY_ELEMENT = (
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "kl_div",
    "poisson_nll_loss",
    "gaussian_nll_loss",
    "soft_margin_loss",
    "hinge_embedding_loss",
    "margin_ranking_loss",
)
BY_ROW = ("cosine_embedding_loss", "triplet_margin_loss", "multi_margin_loss", "multilabel_soft_margin_loss")


class Losses:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._inside = threading.local()
        for name in (*BY_CLASS, *BY_ELEMENT, *BY_ROW):
            wrap(F, name, functools.partial(self._call, name, inspect.signature(getattr(F, name))))

    def _call(
        self, name: str, signature: inspect.Signature, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        # Some call themselves again through __torch_function__.
        if getattr(self._inside, "active", False) or torch.jit.is_tracing():
            return original(*args, **kwargs)
        self._inside.active = True
        try:
            loss = original(*args, **kwargs)
        finally:
            self._inside.active = False
        if type(loss) is Tensor and loss.requires_grad and not torch._C._functorch.is_functorch_wrapped_tensor(loss):
            given = signature.bind(*args, **kwargs)
            given.apply_defaults()
            caller = sys._getframe(2)
            site = user_site()
            place = f"{name} {site} {caller.f_lasti}"
            self.recorder.watch_loss(loss, _describer(name, given.arguments, loss, place, site))
        return loss

    def name_terms(self, event: Backward) -> None:
        """Key each term by its function and its place in the backward.

        Not by its line: loops often hold the same loss twice, once inside no_sync() and once outside.
        """
        places: dict[str, list[str]] = {}
        for term in event.terms:
            name = term.key.partition(" ")[0]
            if term.key not in places.setdefault(name, []):
                places[name].append(term.key)
            number = places[name].index(term.key)
            term.key = f"{name} #{number + 1}" if number else name


def _describer(name: str, given: dict[str, Any], loss: Tensor, key: str, site: str | None) -> Callable[[Tensor], Term]:
    reduction = given["reduction"]
    if given.get("size_average") is not None or given.get("reduce") is not None:
        reduction = "none" if given["reduce"] is False else "sum" if given["size_average"] is False else "mean"
    counted = _counted(name, given)
    count = _count(name, given, counted, reduction)
    values = loss.detach().clone()  # The script may divide its loss in place.

    def reduced(weight: Tensor) -> Term:
        total = count if reduction == "sum" else 1.0
        mean = float(values) / total if total else None
        return Term(key, count, float(weight) * total, value=mean, reduction=reduction, site=site)

    def unreduced(weights: Tensor) -> Term:
        used = weights != 0 if counted is None else (weights != 0) & counted.view_as(weights)
        if not used.any():
            return Term(key, 0.0, 0.0, reduction=reduction, site=site)
        kept = weights[used]
        even = float(kept.max() - kept.min()) <= 1e-5 * float(kept.abs().max())
        return Term(
            key, len(kept), float(kept.sum()), even, value=float(values[used].mean()), reduction=reduction, site=site
        )

    return unreduced if reduction == "none" else reduced


def _counted(name: str, given: dict[str, Any]) -> Tensor | None:
    """A mask of the class targets that are not `ignore_index`."""
    by_index = name in BY_CLASS and not given["target"].is_floating_point()
    return given["target"] != given["ignore_index"] if by_index else None


def _count(name: str, given: dict[str, Any], counted: Tensor | None, reduction: str) -> float:
    first, second = [value for value in given.values() if isinstance(value, Tensor)][:2]
    if counted is not None:
        weight = given["weight"]
        return float(
            counted.sum() if weight is None else weight.detach()[given["target"][counted].long()].double().sum()
        )
    if name in BY_CLASS:
        return first.numel() / max(1, first.shape[min(1, first.dim() - 1)])
    if name in BY_ROW or reduction == "batchmean":
        return float(first.shape[0] if first.dim() > 1 else 1)
    return float(torch.broadcast_shapes(first.shape, second.shape).numel())
