"""Whether a run has diverged, from the training loss in its history. No verdict depends on this."""

import contextlib
import statistics

from sweepgrad.folder import history
from sweepgrad.folder.files import Json, read_json, write_json
from sweepgrad.folder.store import CellFolder

BLOWN_UP = 20  # times the first loss. Noise between batches, and the overshoot of a high rate, stay well below it.
SMALLEST_SCALE = 1.0  # A first loss near 0 says nothing of how large later ones may be.
RECOVERED = 0.5  # A run that ends this share below its first loss has trained, whatever spikes it had.
LAST_SHARE = 0.1  # of the updates, whose median loss is where the run ended
WORTH_KEEPING = 2**15  # bytes. For a longer history the answer is kept in a file.

Losses = list[tuple[int, float | None]]  # by update. None was not finite.


def of(folder: CellFolder) -> Json:
    """The fields `diverged_at` and `divergence` of a result. Empty if the run has not diverged."""
    try:
        status = folder.history_file.stat()
        if status.st_size < WORTH_KEEPING:
            return _read(folder)
        basis, kept = [status.st_size, status.st_mtime_ns], read_json(folder.divergence_file) or {}
        if kept.pop("basis", None) == basis:
            return kept
        found = _read(folder)
    except OSError:
        return {}
    with contextlib.suppress(OSError):  # A folder that is full or someone else's can still be read.
        write_json(folder.divergence_file, found | {"basis": basis}, durable=False)
    return found


def _read(folder: CellFolder) -> Json:
    if _is_tame(history.column(folder.history_file, "loss")):
        return {}
    losses = [(row["step"], row["loss"]) for row in folder.history() if _has_a_loss(row)]
    return _not_finite(losses) or _blown_up([(step, loss) for step, loss in losses if loss is not None])


def _is_tame(losses: list[float | None]) -> bool:
    """Most runs are, and their rows then need not be parsed."""
    finite = [loss for loss in losses if loss is not None]
    return not losses or (losses[-1] is not None and max(finite) <= _ceiling(finite[0]))


def _ceiling(first: float) -> float:
    return BLOWN_UP * max(abs(first), SMALLEST_SCALE)


def _has_a_loss(row: Json) -> bool:
    """The mean of an empty selection is NaN too, but it has nothing to count or leaves the gradient finite."""
    if row.get("loss") is not None:
        return isinstance(row["loss"], int | float)
    return "loss" in row and row.get("tokens") != 0 and not row.get("grad_norm")


def _not_finite(losses: Losses) -> Json:
    finite = [place for place, (_, loss) in enumerate(losses) if loss is not None]
    since = finite[-1] + 1 if finite else 0
    is_logged_now_and_then = len(finite) <= since / 2 and since > 0
    if since == len(losses) or is_logged_now_and_then:
        return {}
    step = losses[since][0]
    return {"diverged_at": step, "divergence": f"The training loss has been NaN or infinite since update {step}."}


def _blown_up(losses: list[tuple[int, float]]) -> Json:
    if not losses:
        return {}
    values = [loss for _, loss in losses]
    first, last = values[0], statistics.median(values[-max(1, int(LAST_SHARE * len(values))) :])
    step = next((step for step, loss in losses if loss > _ceiling(first)), None)
    if step is None or last < first - RECOVERED * abs(first):
        return {}
    text = f"The training loss blew up in update {step}: it began at {first:.3g}, reached {max(values):.4g}"
    return {"diverged_at": step, "divergence": f"{text} and ended at {last:.3g}."}
