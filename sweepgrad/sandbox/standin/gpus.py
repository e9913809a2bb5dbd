"""The GPUs that a script is shown, and the real device behind each."""

from collections.abc import Callable
from typing import Any

import torch

from sweepgrad.ledger import Seen
from sweepgrad.spec.values import counted

CPU = torch.device("cpu")


class Gpus:
    def __init__(self, claimed: int, real: int, fact: Callable[..., None]) -> None:
        self.claimed, self.real, self.fact = claimed, real, fact
        self.current = 0  # as torch.cuda.set_device left it
        self.latest = 0  # where a tensor was last put
        self.used = False  # the script has asked for something of a GPU
        self.on_first_use: list[Callable[[], object]] = []

    def use(self) -> None:
        if self.used:
            return
        self.used = True
        for action in self.on_first_use:
            action()
        if self.real:
            shared = f"{self.claimed} ranks shared {counted(self.real, 'GPU')}"
            self.fact(Seen.STAND_IN, f"{shared} in place of one each, and gloo stood in for NCCL.")
        else:
            self.fact(Seen.STAND_IN, "CPUs stood in for the script's GPUs, and gloo for NCCL.")

    def index(self, device: Any) -> int | None:
        """Of the GPU that this names, in any spelling. None if it names none."""
        if type(device) is int:
            return device
        if isinstance(device, str) and device.startswith("cuda"):
            device = torch.device(device)
        if isinstance(device, torch.device) and device.type == "cuda":
            return self.current if device.index is None else device.index
        return None

    def place(self, device: Any) -> Any:
        """The real device for a GPU. Anything else is returned as it is."""
        if (index := self.index(device)) is None:
            return device
        self.use()
        if not self.real or index != self.latest % self.real:  # torch itself names a shared GPU by its real index.
            self.latest = index
        return torch.device("cuda", index % self.real) if self.real else CPU

    def place_type(self, kind: Any) -> Any:
        """The same for a type of device, as autocast and a device mesh take it."""
        return "cpu" if not self.real and isinstance(kind, str) and kind.startswith("cuda") else kind
