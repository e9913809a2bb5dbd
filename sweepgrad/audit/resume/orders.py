"""What the supervisor tells the ranks of a resume's runs, and how paths are matched."""

import re
from dataclasses import asdict, dataclass, field

from sweepgrad.folder.files import read_json, write_json
from sweepgrad.folder.store import ResumeFolder

DIGITS = re.compile(r"\d+")


@dataclass(frozen=True)
class ResumeOrders:
    updates: int | None = None  # that the script makes in all, if it came to its end in the main run
    missed: list[str] = field(default_factory=list)  # An earlier resumed run looked for these in vain,
    passed_over: list[str] = field(default_factory=list)  # and did not get its weights from files of these kinds.
    checkpoint: list[str] = field(default_factory=list)  # the files that a resumed run may open
    hidden: list[str] = field(default_factory=list)  # older checkpoints of the user's

    def write(self, folder: ResumeFolder) -> None:
        write_json(folder.orders_file, asdict(self))

    @classmethod
    def read(cls, folder: ResumeFolder) -> "ResumeOrders":
        return cls(**read_json(folder.orders_file) or {})


def kind_of(path: str) -> str:
    """The same for step-5/model.pt and step-10/model.pt."""
    return DIGITS.sub("0", path)
