"""The checks behind a verdict, under names that need no manual."""

from sweepgrad.results import CellResult

# By a check's name in results.json: its title, and the question that it answers.
CHECKS = {
    "parameters": ("trained parameters", "Are the same ones trained, with the same shapes and tying?"),
    "examples": ("examples", "Does an update hold as many examples, and an epoch the same ones?"),
    "gradient": ("gradient", "Do the same weights and examples give the same gradient?"),
    "splitting": ("sum of the micro-batches", "Do the micro-batches add up to the whole batch?"),
    "precision": ("low precision", "Is the gradient in bf16 or fp16 as close to fp32's as rounding allows?"),
    "step": ("order of zeroing and clipping", "Is the gradient zeroed once, unscaled, and then clipped once?"),
    "update": ("optimizer step", "Does the same gradient move the weights alike?"),
    "ranks": ("ranks in sync", "Do all ranks make the same collectives, and hold the same weights?"),
    "state": ("buffers", "Do buffers and copies of the model change alike?"),
    "schedule": ("learning rate", "Is the learning rate the same in each update?"),
    "metrics": ("metrics", "Do the same weights give the same metrics?"),
    "resume": ("resuming", "Does a run that starts from a checkpoint go on as the unbroken one?"),
}
ANSWERS = {"differs": "failed", "unknown": "unclear", "agrees": "passed"}


def title(name: str) -> str:
    return CHECKS[name][0] if name in CHECKS else name


def by_answer(cell: CellResult) -> dict[str, list[str]]:
    """The titles of the checks that apply to it, those that failed first."""
    found = {
        label: [title(check.name) for check in cell.checks if check.answer == answer]
        for answer, label in ANSWERS.items()
    }
    return {label: titles for label, titles in found.items() if titles}
