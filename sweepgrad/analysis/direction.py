"""Whether a metric is better when it is lower or higher: from its name, or from what training did to it."""

import re
from collections.abc import Iterable

from sweepgrad.folder.history import History
from sweepgrad.folder.store import Store
from sweepgrad.results import CellResult, Direction

LOWER = "loss error err perplexity ppl nll ce xent mse rmse mae mape wer cer eer bpb bpc ece brier fid"
HIGHER = (
    "accuracy acc f1 fscore auroc auc rocauc auprc aupr ap map precision recall sensitivity specificity iou miou dice "
    "r2 mcc kappa pearson spearman bleu rouge rougel ndcg mrr psnr ssim reward"
)
KNOWN: dict[str, Direction] = dict.fromkeys(LOWER.split(), "min")
KNOWN |= dict.fromkeys(HIGHER.split(), "max")
# Words that may follow the one that says what is measured, as in f1_macro, error_rate or recall_at_5.
QUALIFIER = re.compile(
    r"\d+|top\d*|at|macro|micro|weighted|mean|avg|score|rate|val|valid|validation|eval|test|percent|pct|epoch"
)
# Words that turn it round, as in neg_mse or one_minus_accuracy.
NEGATION = re.compile(r"neg|negative|negated|minus|inv|inverse|not|non|lost|drop|delta|diff|change|gap|std|var")


def by_name(metric: str) -> Direction | None:
    """The last word decides, as in English: dice_loss is a loss, and accuracy_drop is no accuracy."""
    if metric.lower().startswith("loss/"):
        return "min"
    words = re.findall(r"[a-z]+\d*|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", metric).lower())
    if any(map(NEGATION.fullmatch, words)) or re.match(r"-|1[-/_ ]", metric):
        return None
    last = next((word for word in reversed(words) if not QUALIFIER.fullmatch(word)), "")
    return KNOWN.get(last) or KNOWN.get(last.rstrip("0123456789"))


def by_training(metric: str, cells: Iterable[CellResult], store: Store) -> Direction | None:
    """The way that it moved in the cells whose loss fell, if all of them agree."""
    ways: set[Direction] = set()
    for cell in cells:
        first = _first_values(History(store.cell(cell.id).history_file), cell.column_of(metric))
        if metric != "loss" and "eval/loss" in first:
            before, after = first["eval/loss"], cell.metrics.get("loss")
        else:
            before, after = first.get("loss"), cell.loss
        start, end = first.get(cell.column_of(metric)), cell.metrics.get(metric)
        if before is None or after is None or start is None or end is None:
            continue
        if after < before and end != start:
            ways.add("max" if end > start else "min")
    return ways.pop() if len(ways) == 1 else None


def _first_values(history: History, column: str) -> dict[str, float | None]:
    """The earliest of each column, read until the training loss and this one have one."""
    first: dict[str, float | None] = {}
    for row in history.rows():
        first = row | first
        if "loss" in first and column in first:
            break
    return first
