"""What a search of layouts does otherwise for a script than for a task."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

from sweepgrad.command import retyping
from sweepgrad.driver import sweep
from sweepgrad.errors import BadInput
from sweepgrad.spec import launch, rewrites
from sweepgrad.spec.cell import INFERRED, KEYS, Cell
from sweepgrad.spec.request import Request
from sweepgrad.spec.values import show

READ = ("world_size", "accum_steps", "amp", "micro_batch")  # from the command, whatever values are to be tried


@dataclass(frozen=True)
class Script:
    pasted: Cell  # with its launcher
    cell: Cell  # with placeholders, in the command's own layout
    request: Request  # as it was read

    @classmethod
    def read(cls, request: Request, listener: sweep.Listener) -> "Script":
        """Raises BadInput if its layout cannot be changed."""
        first = request.cells[0]
        if first.size == "small":
            raise BadInput("size=small: a small copy's speed says nothing of the real job's. Remove it.")
        unset: dict[str, Any] = {key: KEYS[key].default for key in READ}
        infer = "+".join(key for key in INFERRED if key in READ or key not in request.given)
        own = replace(
            first, **unset, size="full", infer=infer if first.is_pasted or not first.placeholders else first.infer
        )
        read = sweep.read(replace(request, cells=[own], will_vary=True, groups=()), listener)
        script = cls((read.pasted or [own])[0], read.cells[0], read)
        if not request.options.dry_run:
            script._check(request)
        return script

    def _check(self, request: Request) -> None:
        if any(cell.shrunk for cell in self.request.audited):
            raise BadInput(
                "One process cannot take this command's whole batch, so no layout can be verified at its real size. "
                "Tune it at a smaller effective_batch, and then raise its accumulation."
            )
        if not self.takes("micro_batch") or self.cell.reference() is None:
            raise BadInput(
                "tune must change the script's batch, and found no flag for it. Put {micro_batch} and {accum_steps} "
                "into the command, and give effective_batch."
            )
        for key in ("accum_steps", "amp"):
            asked = {getattr(cell, key) for cell in request.cells} - {getattr(self.cell, key)}
            if key in request.given and asked and not self.takes(key):
                raise BadInput(f"{key}={show(min(asked))} cannot reach the script. Put {{{key}}} into the command.")

    def takes(self, key: str) -> bool:
        return bool({key, "effective_batch" if key == "micro_batch" else key} & self.cell.placeholders)

    @property
    def has_one_process(self) -> bool:
        """Plain python starts it, and it starts no ranks."""
        is_launched = launch.program(self.pasted.words())[0] or not self.pasted.is_pasted
        return not is_launched and self.cell.world_size == 1

    def command(self, cell: Cell) -> str:
        edits = self.edits(cell)
        text = retyping.in_the_layout_of(cell, self.pasted, self.cell.world_size) + (f"  # {edits}" if edits else "")
        return self.request.secrets.message(text)

    def edits(self, cell: Cell) -> str | None:
        """For the numbers that no flag sets."""
        flag_sets_the_ranks = "{world_size}" in (cell.script or "")  # A file then only has its default.
        own = [not (flag_sets_the_ranks and one.text == "{world_size}") for one in rewrites.parse(cell.rewrite or "")]
        changed = [one for one in compress(cell.rewrites(), own) if rewrites.changes_something(one)]
        return f"First set {', '.join(map(_in_words, changed))}." if changed else None


def _in_words(rewrite: rewrites.Rewrite) -> str:
    return f"the value in {rewrite.file}:{rewrite.line} to {rewrite.text}"
