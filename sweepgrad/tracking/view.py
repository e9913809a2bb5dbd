"""The saved workspace: one link that shows a sweep's cells side by side."""

import contextlib
from typing import Any

import wandb
import wandb_workspaces.reports.v2 as wr
import wandb_workspaces.workspaces as ws

from sweepgrad.folder.files import Json
from sweepgrad.folder.plan import Plan
from sweepgrad.folder.store import Store
from sweepgrad.tracking import content, state
from sweepgrad.tracking.state import Destination

CURVES = {
    "loss": "Training loss",
    "grad_norm": "Gradient norm before clipping",
    "grad_norm_clipped": "Gradient norm after clipping",
    "effective_batch": "Effective batch",
    "loss_scale": "Loss scale",
    "grad_error": "Gradient error at the probed updates",
    "rank_grad_norm/max": "Largest rank's norm before the sync",
    "lr": "Learning rate",
    "samples_per_second": "Throughput (samples/s)",
}
MACHINE = {
    "machine/cpu_percent/mean": "CPU (% of one core)",
    "machine/resident_bytes/mean": "Resident memory (bytes)",
    "machine/gpu_percent/mean": "GPU utilization (%)",
    "machine/gpu_memory_bytes/mean": "GPU memory in use (bytes)",
    "machine/gpu_watts/mean": "GPU power (W)",
    "machine/gpu_celsius/mean": "GPU temperature (C)",
}
EXPECTED = ["loss", "grad_norm", "grad_norm_clipped", "effective_batch", "loss_scale"]  # until a cell has ended
LOGARITHMIC = ("grad_error", "loss_scale")
TABLE = ("verdict", "cause", "grad_error", "tolerance", "samples_per_second", "peak_memory_bytes")
REFERENCE_COLOUR, BEST_COLOUR = "#000000", "#e6a700"
MOST_PINS = 20  # W&B's limit


def save(store: Store, plan: Plan, destination: Destination, entity: str) -> None:
    basis = state.view_basis(store, plan, destination)
    workspace = build(plan, entity, destination.project, basis)
    place = f"{destination.server}/{entity}/{destination.project}"
    # wandb-workspaces has no public way to save a rebuilt workspace over an earlier one.
    workspace._internal_name = f"nw-sweepgrad{plan.nonce}-v"
    workspace._internal_id = state.notes(store).get("view_ids", {}).get(place, "")
    try:
        workspace.save()
    except Exception:  # No run has made the project yet, or the view was deleted, or its id was lost.
        workspace._internal_id = _id_on_the_server(workspace.url)
        if not workspace._internal_id:
            with contextlib.suppress(Exception):  # If it matters, the save will say so.
                wandb.Api().create_project(destination.project, entity)
        workspace.save()
    url = workspace.url
    with state.editing_notes(store) as notes:
        notes["view"] = {"url": url, "basis": basis}
        notes["view_ids"] = notes.get("view_ids", {}) | {place: workspace._internal_id}


def _id_on_the_server(url: str) -> str:
    try:
        return ws.Workspace.from_url(url)._internal_id
    except ValueError as error:
        if "not found" not in str(error):
            raise
        return ""


def build(plan: Plan, entity: str, project: str, basis: Json) -> ws.Workspace:
    # The names in the histories: W&B would draw an empty panel for any other, and say nothing.
    logged, references, runs = basis["logged"], basis["references"], basis["runs"]
    search, name = basis.get("search", {}), state.sweep_name(plan)
    best, baselines = search.get("best", []), search.get("baselines", [])
    curves, metric = _curves(logged, basis.get("of_the_script", [])), search.get("metric")
    column = metric and (metric if search.get("is_logged") else f"eval/{metric}")

    def lines(x: str, curves: dict[str, str] = curves, **options: Any) -> list[Any]:
        return [
            wr.LinePlot(title=title, x=x, y=[name], log_y=name in LOGARITHMIC, max_runs_to_show=runs, **options)
            for name, title in curves.items()
        ]

    def grouped(key: str) -> ws.Section:
        panels = lines("step", groupby=_key(plan, key), groupby_aggfunc="mean", groupby_rangefunc="minmax")
        return ws.Section(name=f"By {key} (mean and range)", panels=panels)

    sections = [ws.Section(name="Verdicts and cost", panels=_overview(plan, runs, column), is_open=True)]
    if "seed" in plan.varying:
        by_setting: Json = {"groupby": wr.Config("setting"), "groupby_aggfunc": "mean", "groupby_rangefunc": "stddev"}
        finals = _held_out(logged, basis.get("of_the_script", []))
        bars = [_bars(f"{title}, at the end", [name], runs, **by_setting) for name, title in finals.items()]
        panels = bars + lines("step", **by_setting)
        sections.append(ws.Section(name="Over seeds (mean and standard deviation)", panels=panels, is_open=True))
    legend = ", ".join(text for text, some in (("references in black", references), ("the best in gold", best)) if some)
    sections += [
        ws.Section(name=f"Against steps ({legend})" if legend else "Against steps", panels=lines("step"), is_open=True),
        ws.Section(name="Against examples seen", panels=lines("examples_seen"), is_open=True),
        *map(grouped, plan.varying),
    ]
    if machine := {name: title for name, title in MACHINE.items() if name in logged}:
        sections.append(ws.Section(name="System (mean over ranks)", panels=lines("step", machine)))

    order, columns = ws.Ordering(ws.Summary("grad_error"), ascending=False), list(TABLE)
    if metric:
        figure = f"seeds/mean/{metric}" if "seed" in plan.varying else column
        order = ws.Ordering(ws.Summary(figure), ascending=search["direction"] == "min")
        columns[:0] = ["best", figure, *([f"seeds/std/{metric}"] if "seed" in plan.varying else [])]
    colours = dict.fromkeys(references, REFERENCE_COLOUR) | dict.fromkeys(best, BEST_COLOUR)
    compared_with = baselines if plan.baseline else references
    return ws.Workspace(
        entity=entity,
        project=project,
        name=f"sweepgrad {name}",
        sections=sections,
        settings=ws.WorkspaceSettings(x_axis="step", max_runs=runs),
        runset_settings=ws.RunsetSettings(
            # Other sweeps may share a group that the user has named.
            filters=[(ws.Config("sweep") if plan.wandb.get("group") else ws.Metric("Group")) == name],
            order=[order],
            pinned_columns=[f"summary:{column}" for column in columns],
            run_settings={run: ws.RunSettings(color=colour) for run, colour in colours.items()},
            baseline_run=compared_with[0] if len(compared_with) == 1 else None,
            pinned_runs=[*dict.fromkeys(baselines + best + references)][:MOST_PINS],
        ),
    )


def _curves(logged: list[str], of_the_script: list[str]) -> dict[str, str]:
    """The title for each name, the losses and metrics first."""
    known = {name: title for name, title in CURVES.items() if name in (logged or EXPECTED)}
    terms = {name: f"Training {name}" for name in logged if name.startswith("loss/")}
    return ({"loss": known["loss"]} if "loss" in known else {}) | terms | _held_out(logged, of_the_script) | known


def _held_out(logged: list[str], of_the_script: list[str]) -> dict[str, str]:
    """With what a script logs, by its own names."""
    held_out = {name: f"Held-out {name.removeprefix('eval/')}" for name in logged if name.startswith("eval/")}
    return held_out | {name: name for name in logged if name in of_the_script}


def _key(plan: Plan, key: str) -> wr.Config:
    return wr.Config(content.config_name(plan, key))


def _bars(title: str, names: list[Any], runs: int, **options: Any) -> wr.BarPlot:
    return wr.BarPlot(title=title, metrics=names, max_runs_to_show=runs, max_bars_to_show=runs, **options)


def _overview(plan: Plan, runs: int, column: str | None) -> list[Any]:
    metric = column and column.removeprefix("eval/")
    error, speed = wr.SummaryMetric("grad_error"), wr.SummaryMetric("samples_per_second")
    axes: list[Any] = [
        *(_key(plan, key) for key in plan.varying),
        *([wr.SummaryMetric(column)] if column else []),
        error,
        speed,
    ]
    return [
        wr.ParallelCoordinatesPlot(
            title=f"From the keys to {f'{metric}, ' if metric else ''}gradient error and throughput",
            columns=[wr.ParallelCoordinatesPlotColumn(metric=axis) for axis in axes],
        ),
        wr.ScatterPlot(
            title="Gradient error against tolerance", x=wr.SummaryMetric("tolerance"), y=error, log_x=True, log_y=True
        ),
        wr.ScatterPlot(title="Throughput against memory", x=wr.SummaryMetric("peak_memory_bytes"), y=speed),
        _bars("Gradient error", ["grad_error"], runs),
    ]
