"""What a run says of its cell beside the others: its setting, the mean over seeds, the baseline, and the best.

That takes the whole sweep's results, so it is worked out when a job starts and ends, and kept in standing.json.
"""

from collections import defaultdict
from dataclasses import replace

from sweepgrad.analysis import seeds
from sweepgrad.analysis.reader import Reader
from sweepgrad.folder.files import Json, finite, read_json, write_json
from sweepgrad.folder.store import Store
from sweepgrad.results import Best, SweepResult
from sweepgrad.tracking import state


def refresh(store: Store, even_if_it_grows: bool = False) -> None:
    with store.lock("wandb-standings"):
        if (plan := store.plan()).grows and not even_if_it_grows:  # They would change with every batch of trials.
            return
        results = Reader(store, plan).results() if plan.is_a_search else None
        standings = _of(results) if results else {}
        for cell in plan.all_cells:
            file, standing = store.cell(cell).standing_file, finite(standings.get(cell, {}))
            if standing != (read_json(file) or {}):
                write_json(file, standing, durable=False)
        if (search := results and _for_the_view(results)) != state.notes(store).get("search"):
            with state.editing_notes(store) as notes:
                notes["search"] = search


def _of(results: SweepResult) -> dict[str, Json]:
    found: dict[str, Json] = defaultdict(lambda: {"summary": {}})
    _add_seed_groups(found, results)
    for result in results.cells + results.references:
        if result.baseline:
            found[result.id]["baseline"] = result.baseline
    if results.best and _has_ended(results):
        _add_best(found, results, results.best)
    return found


def _add_seed_groups(found: dict[str, Json], results: SweepResult) -> None:
    if not results.seed_groups:
        return
    asked = {cell.id: cell for cell in results.cells}
    for group in results.seed_groups:
        spread: Json = {"seeds/count": len(group.seeds)}
        spread |= {f"seeds/mean/{name}": value for name, value in group.mean.items()}
        spread |= {f"seeds/std/{name}": value for name, value in group.std.items()}
        ended = all(asked[cell].verdict for cell in group.cells)
        for cell in group.cells:
            found[cell] = {"setting": group.label, "summary": dict(spread) if ended else {}}
    added = [cell for cell in results.references if cell.id not in asked]
    for setting in seeds.settings(replace(results, cells=added)):
        for reference in setting.cells:
            found[reference.id]["setting"] = f"reference {setting.label}"


def _add_best(found: dict[str, Json], results: SweepResult, best: Best) -> None:
    for setting in seeds.settings(results):
        for result in setting.cells:
            if result.id in best.cells:
                found[result.id]["summary"] |= {"best": True, "best_by": f"{best.direction}:{best.metric}"}
            elif setting.label in best.tied_with:
                found[result.id]["summary"]["tied_with_best"] = True


def _for_the_view(results: SweepResult) -> Json:
    best = results.best if _has_ended(results) else None
    is_logged = best and any(best.metric in cell.logged for cell in results.cells)
    return ({"is_logged": True} if is_logged else {}) | {
        "baselines": list(dict.fromkeys(cell.baseline for cell in results.cells if cell.baseline)),
        "best": best.cells if best else [],
        "metric": best and best.metric,
        "direction": best and best.direction,
    }


def _has_ended(results: SweepResult) -> bool:
    return all(cell.verdict for cell in results.cells)
