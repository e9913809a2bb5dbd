"""Where an update's time goes. On a GPU the marks are events in its stream, so the host never waits for them."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._on_a_gpu = device.type == "cuda"
        self._spans: list[tuple[str, Any, Any]] = []
        self._running: tuple[str, Any] | None = None

    def _now(self) -> Any:
        if not self._on_a_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def start(self, part: str) -> None:
        self._running = (part, self._now())

    def stop(self) -> None:
        if self._running:
            self._spans.append((*self._running, self._now()))
        self._running = None

    @contextlib.contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        self.start(part)
        yield
        self.stop()

    def reset(self) -> None:
        self._spans, self._running = [], None

    def seconds(self) -> dict[str, float]:
        """Of each part, since the last reset."""
        parts: dict[str, float] = defaultdict(float)
        for part, start, end in self._spans:
            if self._on_a_gpu:
                end.synchronize()
            parts[part] += start.elapsed_time(end) / 1000 if self._on_a_gpu else end - start
        return parts
