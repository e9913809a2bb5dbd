"""The lines at which a resumed run opens its checkpoint, and hands each part of it on."""

import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from sweepgrad.ledger.resumes import Lines, Subject
from sweepgrad.measure.patching import is_the_users, site_of, user_site, wrap

LOADERS = {
    torch.nn.Module: Subject.WEIGHTS,
    torch.optim.Optimizer: Subject.OPTIMIZER,
    LRScheduler: Subject.RATE,
    LambdaLR: Subject.RATE,
    torch.amp.GradScaler: Subject.SCALE,
}


class LoadingLines:
    def __init__(self, checkpoint: list[str], on_loading: Callable[[Subject], None]) -> None:
        self.on_loading = on_loading
        self.lines = Lines({})
        self._names = {os.path.basename(path) for path in checkpoint}
        for owner, subject in LOADERS.items():
            wrap(owner, "load_state_dict", partial(self._load, subject))
        sys.addaudithook(self._on_event)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not self._names or not isinstance(arguments[0], str | os.PathLike):
            return
        if os.path.basename(arguments[0]) in self._names and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self._names = set()  # Looking up the line opens files too.
            self._note(Subject.LOADING)

    def _load(self, subject: Subject, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._note(subject)
        return original(*args, **kwargs)

    def _note(self, subject: Subject) -> None:
        if subject not in self.lines.sites and (site := user_site()):
            self.lines.sites[subject] = site
            self.on_loading(subject)

    def raised(self, error: BaseException) -> None:
        places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        if own := [place for place in places if is_the_users(place[0])]:
            self.lines.raised_at = site_of(*own[-1])
