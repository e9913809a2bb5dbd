"""Watches torch from outside a training loop and writes a ledger row for each update.

It only reads: it changes no number and starts no collective. `wiring.install` connects it to torch.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from sweepgrad.ledger import Backward, Clip, Row, Sketch, Term
from sweepgrad.measure.patching import user_site
from sweepgrad.measure.settings import settings_of
from sweepgrad.measure.sketch import WIDTH
from sweepgrad.measure.track import Track
from sweepgrad.runtime.shards import local

Call = Callable[..., Any]
NOTHING = np.zeros(WIDTH)


class Recorder:
    """Active inside `with`. `on_backward` may add tracks, and `on_gradient` may add to the event.

    An optimizer may sync or clip, and then call another optimizer's step. `on_row` then gets the same update again,
    and the later row replaces the earlier.
    """

    active: ClassVar[Recorder | None] = None

    def __init__(
        self,
        on_row: Callable[[Row, torch.optim.Optimizer], None],
        on_backward: Callable[[Any], None] = lambda roots: None,
        on_gradient: Callable[[Backward], None] = lambda event: None,
        on_stepped: Callable[[Row], None] = lambda row: None,
        site: Callable[[], str | None] = user_site,
    ) -> None:
        self.on_stepped = on_stepped
        self.on_row, self.on_backward, self.on_gradient, self.site = on_row, on_backward, on_gradient, site
        self.is_a_chunk: Callable[[], bool] = lambda: False  # asked after a backward, which then counts with the next
        self._chunks: tuple[list[Sketch], list[Sketch]] | None = None  # for each track, `before` and `own` so far
        self.tracks: list[Track] = []  # one for each optimizer
        self.focus: int | None = None  # the track whose steps count, if not the one with the most
        self.in_backward = self.in_step = self._had_a_backward = False
        self._terms: list[tuple[int, Term]] = []
        self._losses = 0
        self._scale = 1.0  # that the next backward will carry
        self._ddp: DistributedDataParallel | None = None
        self._will_sync = False
        self._bucket: tuple[int, float] | None = None  # size and norm, while a communication hook runs
        self._bucket_clips: list[Clip] = []
        self._latest: tuple[int, Row, Any] | None = None  # the outermost step's number, its row and its optimizer
        self._outer_steps = 0

    def __enter__(self) -> Recorder:
        Recorder.active = self
        return self

    def __exit__(self, *_: object) -> None:
        Recorder.active = None
        for track in self.tracks:
            track.unhook()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Its caller tells it what happens meanwhile."""
        Recorder.active = None
        try:
            yield
        finally:
            Recorder.active = self

    @property
    def followed(self) -> list[Track]:
        return [track for track in self.tracks if self.focus in (None, track.number)]

    @property
    def step(self) -> int:
        """Updates so far."""
        return max((track.step for track in self.followed), default=0)

    def _holding(self, parameters: Iterable[Tensor]) -> list[Track]:
        """The tracks that hold any of these, the closest match first."""
        if len(self.tracks) < 2:
            return self.tracks
        wanted = set(map(id, parameters))
        held = [{id(weight.parameter) for weight in track.weights} for track in self.tracks]
        leaves = [{id(weight.leaf()) for weight in track.weights} for track in self.tracks]
        found = [track for track in self.tracks if wanted & (held[track.number] | leaves[track.number])]
        return sorted(found, key=lambda track: len(wanted ^ held[track.number]))

    def track_of(self, optimizer: Any) -> Track | None:
        return next(iter(self._holding(p for group in optimizer.param_groups for p in group["params"])), None)

    def watch_loss(self, loss: Tensor, describe: Callable[[Tensor], Term]) -> None:
        """`describe` gets the gradient that reaches this loss, which is its weight, without the loss scale."""
        self._losses += 1
        order = self._losses

        def note(gradient: Tensor | None) -> None:
            if self.in_backward and gradient is not None:
                term = describe(gradient.detach().double() / self._scale)
                term.epsilon = torch.finfo(gradient.dtype).eps
                self._terms.append((order, term))

        loss.register_hook(note)

    def _own_gradient(self, track: Track, index: int, gradient: Tensor | None) -> None:
        if self.in_backward and track.sketcher and gradient is not None:
            track.reached = True
            track.ever_reached.add(track.weights[index])
            track.sketcher.add(index, track.weights[index].own(gradient))

    def backward(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        if self.in_backward:  # reentrant checkpointing
            return original(*args, **kwargs)
        self.on_backward(args[0] if args else kwargs["tensors"])
        for track in self.tracks:
            track.reached &= self._chunks is not None
            track.hook(self._own_gradient)
        before = [track.sketch("accumulated", unreduced=True) for track in self.tracks]
        self.in_backward = self._had_a_backward = True
        try:
            result = original(*args, **kwargs)
        finally:
            self.in_backward = False
            own = [track.sketcher.take() if track.sketcher else NOTHING for track in self.tracks]
        if self._chunks:
            before, own = self._chunks[0], [a + b for a, b in zip(self._chunks[1], own, strict=True)]
        self._chunks = (before, own)
        if not self.is_a_chunk():
            self.end_the_backward()
        return result

    def end_the_backward(self) -> None:
        """Whatever else happens to the gradient comes after the chunks so far."""
        if self._chunks is None:
            return
        (before, own), self._chunks = self._chunks, None
        event = Backward(
            before=NOTHING,
            own=NOTHING,
            after=NOTHING,
            scale=self._scale,
            synced=self._will_sync,
            inside_no_sync=self._ddp is not None and not self._ddp.require_backward_grad_sync,
            terms=[term for _, term in sorted(self._terms, key=lambda pair: pair[0])],
            site=self.site(),
            reaches=[track.number for track in self.tracks if track.reached] if len(self.tracks) > 1 else None,
        )
        self.on_gradient(event)
        for track, held, added in zip(self.tracks, before, own, strict=True):
            track.events.append(
                replace(event, before=held, own=added, after=track.sketch("accumulated", unreduced=True))
            )
            if track.reached or len(self.tracks) == 1:
                track.events += self._bucket_clips
                track.scale = self._scale
        self._terms, self._bucket_clips, self._will_sync = [], [], False

    def ddp_forward(self, original: Call, ddp: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():  # DDP decides here, not in the backward, whether to sync.
            self._ddp, self._will_sync = ddp, ddp.require_backward_grad_sync
        return original(ddp, *args, **kwargs)

    @contextlib.contextmanager
    def clipping(self, parameters: list[Tensor], threshold: float, how: str) -> Iterator[Clip]:
        """Yields the event, for its norm to be filled in."""
        self.end_the_backward()
        tracks = self._holding(parameters)
        before = [(len(track.events), track.sketch("gradient", unreduced=True)) for track in tracks]
        clip = Clip(NOTHING, NOTHING, 1.0, float(threshold), 0.0, how, self.site())
        yield clip
        for track, (place, held) in zip(tracks, before, strict=True):
            # In place of what happened inside it: one clip may call another.
            track.events[place:] = [
                replace(clip, before=held, after=track.sketch("gradient", unreduced=True), scale=track.scale)
            ]

    def clip_norm(self, original: Call, parameters: Any, max_norm: float, total_norm: Tensor, *a: Any, **k: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        with self.clipping(parameters, max_norm, "norm") as clip:
            clip.norm = float(local(total_norm))
            clip.summed_later = any(place.is_partial() for place in getattr(total_norm, "placements", ()))
            return original(parameters, max_norm, total_norm, *a, **k)

    def clip_norm_of_shards(self, original: Call, model: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        with self.clipping(list(model.parameters()), max_norm, "norm") as clip:
            norm = original(model, max_norm, *args, **kwargs)
            clip.norm = float(norm)
            return norm

    def clip_value(self, original: Call, parameters: Any, clip_value: float, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        with self.clipping(parameters, clip_value, "value") as clip:
            held = [own for p in parameters if p.grad is not None and (own := local(p.grad)).numel()]
            clip.norm = float(torch.nn.utils.get_total_norm(held, math.inf))
            return original(parameters, clip_value, *args, **kwargs)

    def communication_hook(self, hook: Call, state: Any, bucket: Any) -> Any:
        self._bucket = (bucket.buffer().numel(), _norm(bucket.buffer()))
        try:
            return hook(state, bucket)
        finally:
            self._bucket = None

    def all_reduce(self, original: Call, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._bucket is not None:
            self._check_bucket(tensor, *self._bucket)
            return original(tensor, *args, **kwargs)
        for track in self.tracks:
            if _is_gradient(tensor, track):
                self.end_the_backward()
                track.epsilon = max(track.epsilon, torch.finfo(tensor.dtype).eps)
                track.mark("all_reduce", self.site)
        return original(tensor, *args, **kwargs)

    def _check_bucket(self, sent: Tensor, size: int, norm: float) -> None:
        """A hook may average a bucket or compress it. Any other change of its norm is a clip."""
        if sent.numel() != size or not sent.is_floating_point() or not 0 < norm < math.inf:
            return
        epsilon, ranks = torch.finfo(sent.dtype).eps, dist.get_world_size()
        for track in self.tracks:
            track.epsilon = max(track.epsilon, epsilon)
        kept = _norm(sent) / norm
        if all(abs(kept * share - 1) > max(1e-3, 2 * epsilon) for share in (1, ranks)):
            threshold = norm * kept * (ranks if kept * ranks < 1 else 1)
            self._bucket_clips.append(Clip(NOTHING, NOTHING, self._scale, threshold, norm, "bucket", self.site()))

    def clear(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        self.end_the_backward()
        had = [track for track in self.tracks if any(weight.gradient() is not None for weight in track.weights)]
        result = original(*args, **kwargs)
        for track in had:
            if not track.sketch("gradient").any():
                track.mark("clear", self.site)
        return result

    def scale(self, original: Call, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(scaler, *args, **kwargs)
        self.expect_a_scale(scaler.get_scale())
        return result

    def expect_a_scale(self, scale: float) -> None:
        self._scale = scale

    def unscale(self, original: Call, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self.end_the_backward()
        result = original(scaler, optimizer, *args, **kwargs)
        if scaler.is_enabled():
            self.unscaled(optimizer)
        return result

    def unscaled(self, optimizer: Any) -> None:
        if track := self.track_of(optimizer):
            self._scale = track.scale = 1.0
            track.mark("unscale", self.site)

    def scaler_step(self, original: Call, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A step that the scaler skips never reaches the optimizer."""
        steps = self._outer_steps
        result = original(scaler, optimizer, *args, **kwargs)
        if self._outer_steps == steps and scaler.is_enabled():
            self.step_skipped(optimizer)
        return result

    def step_skipped(self, optimizer: Any) -> None:
        self._outer_steps += 1
        self._close(optimizer, skipped=True)
        self.optimizer_stepped()

    def optimizer_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], handed_on: bool) -> Any:
        self._outer_steps += not handed_on
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            # torch.distributed.checkpoint steps once with zeros, only to make the optimizer build its state.
            is_an_update = self._had_a_backward or _has_a_gradient(optimizer)
            return self._close(optimizer, skipped=False) if is_an_update else None

        def closure_then_close() -> Any:  # The gradient exists only once the closure has run.
            loss = closure()
            self._close(optimizer, skipped=False)
            return loss

        return args[:1], kwargs | {"closure": closure_then_close}

    def optimizer_stepped(self) -> None:
        """After the outermost step. A number that it changed in its own groups is its state, and no setting."""
        if not (self.in_step and self._latest):
            return
        _, row, optimizer = self._latest
        pairs = zip(row.settings or (), settings_of(optimizer), strict=False)
        row.settings = [{key: value for key, value in old.items() if new.get(key) == value} for old, new in pairs]
        self.on_stepped(row)
        self.in_step = False

    def stepped_by_hand(self, optimizer: Any, weights: Sketch) -> None:
        """The script has changed the weights that `optimizer` stands for. `weights` are those from before."""
        self._outer_steps += 1
        self._close(optimizer, skipped=False, weights_before=weights)
        self.optimizer_stepped()

    def _close(self, optimizer: Any, skipped: bool, weights_before: Sketch | None = None) -> None:
        self.end_the_backward()
        outer = self._latest if self._latest and self._latest[0] == self._outer_steps else None
        if (track := self.tracks[outer[1].optimizer] if outer else self.track_of(optimizer)) is None:
            self.tracks.append(track := Track(len(self.tracks)))  # It stepped before any backward.
        # A fused optimizer gets the gradient still scaled, and skips the step itself.
        scale, overflow = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        scale = 1.0 if scale is None else float(scale)
        now = time.perf_counter()
        row = Row(
            step=track.step + 1,
            events=track.events,
            gradient=track.sketch("gradient") / scale,
            weights=track.sketch("used"),
            skipped=skipped or (overflow is not None and bool(overflow)),
            lr=[float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None],
            epsilon=track.epsilon,
            seconds=None if track.last_update is None else now - track.last_update,
            site=self.site(),
            optimizer=track.number,
            shards=list(track.shared_with) or None,
            on_every_peer=track.sketch("on_every_peer") if track.peers else None,
            peers=list(track.peers) or None,
            settings=settings_of(optimizer),
        )
        if weights_before is not None:  # By now, the gradient may have been cleared.
            last = [event for event in row.events if isinstance(event, Backward | Clip)][-1]
            site = row.backwards[-1].site if row.backwards else None
            row = replace(row, gradient=last.after / last.scale, weights=weights_before, by_hand=True, site=site)
        if outer:
            _, first, optimizer = outer
            events, lr = first.events + row.events, first.lr or row.lr  # A container of optimizers has no rate.
            row = replace(first, events=events, gradient=row.gradient, epsilon=row.epsilon, lr=lr)
        else:
            track.last_update = now
        track.step, track.events, track.scale, self._scale = row.step, [], 1.0, 1.0
        self._latest, self.in_step = (self._outer_steps, row, optimizer), True
        self.on_row(row, optimizer)


def _has_a_gradient(optimizer: Any) -> bool:
    gradients = (p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
    return any(bool(local(gradient).to_dense().any()) for gradient in gradients)


def _is_gradient(tensor: Tensor, track: Track) -> bool:
    if not tensor.is_floating_point() or tensor.is_sparse or track.shared_with or not (held := track.gradients()):
        return False
    return tensor.numel() >= max(g.numel() for g in held) or any(g.data_ptr() == tensor.data_ptr() for g in held)


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.float() if tensor.element_size() < 4 else tensor))
