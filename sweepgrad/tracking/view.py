"""The saved workspace: one link that shows a sweep's cells side by side."""

import contextlib
from typing import Any

import wandb
import wandb_workspaces.reports.v2 as wr
import wandb_workspaces.workspaces as ws

from sweepgrad.folder.files import Json
from sweepgrad.folder.plan import Plan
from sweepgrad.folder.store import Store
from sweepgrad.tracking import state
from sweepgrad.tracking.state import Destination

CURVES = {
    "loss": "Loss",
    "grad_norm": "Gradient norm before clipping",
    "grad_norm_clipped": "Gradient norm after clipping",
    "effective_batch": "Effective batch",
    "loss_scale": "Loss scale",
    "grad_error": "Gradient error at the probed updates",
    "rank_grad_norm/max": "Largest rank's norm before the sync",
    "lr": "Learning rate",
}
EXPECTED = ["loss", "grad_norm", "grad_norm_clipped", "effective_batch", "loss_scale"]  # until a cell has ended
LOGARITHMIC = ("grad_error", "loss_scale")
TABLE = ("verdict", "cause", "grad_error", "tolerance", "samples_per_second", "peak_memory_bytes")
REFERENCE_COLOUR = "#000000"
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
    curves = {name: title for name, title in CURVES.items() if name in (logged or EXPECTED)}
    held_out = {name: f"Held-out {name.removeprefix('eval/')}" for name in logged if name.startswith("eval/")}
    curves = ({"loss": curves["loss"]} if "loss" in curves else {}) | held_out | curves

    def lines(x: str, **options: Any) -> list[Any]:
        return [
            wr.LinePlot(title=title, x=x, y=[name], log_y=name in LOGARITHMIC, max_runs_to_show=runs, **options)
            for name, title in curves.items()
        ]

    def grouped(key: str) -> ws.Section:
        panels = lines("step", groupby=wr.Config(key), groupby_aggfunc="mean", groupby_rangefunc="minmax")
        return ws.Section(name=f"By {key} (mean and range)", panels=panels)

    return ws.Workspace(
        entity=entity,
        project=project,
        name=f"sweepgrad {state.group(plan)}",
        sections=[
            ws.Section(name="Verdicts and cost", panels=_overview(plan, runs), is_open=True),
            ws.Section(name="Against steps (references in black)", panels=lines("step"), is_open=True),
            ws.Section(name="Against examples seen", panels=lines("examples_seen"), is_open=True),
            *map(grouped, plan.varying),
        ],
        settings=ws.WorkspaceSettings(x_axis="step", max_runs=runs),
        runset_settings=ws.RunsetSettings(
            filters=[ws.Metric("Group") == state.group(plan)],
            order=[ws.Ordering(ws.Summary("grad_error"), ascending=False)],
            pinned_columns=[f"summary:{name}" for name in TABLE],
            run_settings={run: ws.RunSettings(color=REFERENCE_COLOUR) for run in references},
            baseline_run=references[0] if len(references) == 1 else None,
            pinned_runs=[*references[:MOST_PINS]],
        ),
    )


def _overview(plan: Plan, runs: int) -> list[Any]:
    error, speed = wr.SummaryMetric("grad_error"), wr.SummaryMetric("samples_per_second")
    axes = [wr.Config(key) for key in plan.varying] + [error, speed]
    return [
        wr.ParallelCoordinatesPlot(
            title="From the keys to gradient error and throughput",
            columns=[wr.ParallelCoordinatesPlotColumn(metric=axis) for axis in axes],
        ),
        wr.ScatterPlot(
            title="Gradient error against tolerance", x=wr.SummaryMetric("tolerance"), y=error, log_x=True, log_y=True
        ),
        wr.ScatterPlot(title="Throughput against memory", x=wr.SummaryMetric("peak_memory_bytes"), y=speed),
        wr.BarPlot(title="Gradient error", metrics=["grad_error"], max_runs_to_show=runs, max_bars_to_show=runs),
    ]
