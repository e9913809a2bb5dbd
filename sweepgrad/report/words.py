"""What the headings and terms mean, for a reader who is new to sweepgrad."""

from sweepgrad.results import CellResult, SweepResult

KINDS = {"bug": "bug", "recipe": "changes the training, maybe on purpose"}  # a cause's `kind`
ERROR_AND_LIMIT = "error: how far off the gradient is (0.5 is 50%). limit: a larger error counts as a difference."
OTHER_ERROR = "error: how far off the gradient is, or what the cause names. limit: a larger error is a difference."
LEGEND = {  # by result field
    "grad_error": ERROR_AND_LIMIT,
    "tolerance": ERROR_AND_LIMIT,
    "precision_error": "vs fp32: how far bf16 or fp16 alone moves the gradient. It is not held to the limit.",
    "syncs_per_step": "syncs: all-reduces of the gradient in one update.",
}
NO_REFERENCE = "no fault found"  # in place of `inconclusive`, for a cell that lacks only a reference
CHANGE = "Δ: this run minus the baseline."


def legend(field: str, cells: list[CellResult]) -> str | None:
    """What a column of these cells means, if its heading does not say."""
    text = LEGEND.get(field)
    return OTHER_ERROR if text == ERROR_AND_LIMIT and any(map(_has_another_error, cells)) else text


def _has_another_error(cell: CellResult) -> bool:
    """What decided its verdict was not the gradient."""
    of_the_gradient = [check.error for check in cell.checks if check.name == "gradient"]
    return bool(cell.causes) and cell.grad_error is not None and cell.grad_error not in of_the_gradient


def lacks_only_a_reference(cell: CellResult) -> bool:
    """It is inconclusive only because `reference=none` asked for no single-process run."""
    doubts = {remark.id for remark in cell.remarks if remark.kind == "doubt"}
    declined = cell.reference is None and "reference=none" in cell.command.split()
    return cell.verdict == "inconclusive" and declined and doubts in ({"no_reference"}, {"no_twin"})


def is_a_loss(metric: str) -> bool:
    """The held-out loss or one of its terms, which every task has."""
    return metric == "loss" or metric.startswith("loss/")


def _of_scripts(results: SweepResult) -> bool:
    return any(cell.config["script"] for cell in results.cells)


def metric_kind(results: SweepResult) -> str:
    """A script's number is whatever it logs or prints, and may well be from training."""
    if any(cell.logged for cell in results.cells):
        return "logged"
    return "printed" if _of_scripts(results) else "held-out"


def metric_title(results: SweepResult, metric: str) -> str:
    """A loss must not be taken for the training loss. What a script logs keeps its name."""
    if any(metric in cell.logged for cell in results.cells):
        return metric
    return f"{metric_kind(results)} {metric}" if is_a_loss(metric) else metric


def short_title(results: SweepResult, metric: str) -> str:
    return metric_title(results, metric).replace("held-out", "eval", 1) if is_a_loss(metric) else metric


def about_metrics(results: SweepResult) -> str | None:
    return f"Each metric is the last that the script {metric_kind(results)}." if _of_scripts(results) else None
