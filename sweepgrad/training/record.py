"""What a task's cell leaves when it has trained: each rank's ledger, and then the record that marks it as ended."""

import math
from collections.abc import Iterator

import torch
import torch.distributed as dist

from sweepgrad import ledger
from sweepgrad.folder import hiding
from sweepgrad.folder.files import replacing, write_text
from sweepgrad.ledger import Fact, Seen
from sweepgrad.probes import budget
from sweepgrad.training import checkpoint, compiling
from sweepgrad.training.fsdp import Sharded
from sweepgrad.training.optimizer_check import check_optimizer
from sweepgrad.training.optimizing import ignores_lr
from sweepgrad.training.run import Run

FEWEST_TIMED = 5  # updates, for a speed that means something


def finish(run: Run) -> None:
    """Every rank must call it."""
    totals, cell = run.totals, run.cell
    reference = min(cell.effective_batch, run.feed.source.length or cell.effective_batch)
    batches = ledger.Batches(
        totals.largest,
        reference,
        totals.examples_seen,
        totals.step,
        totals.clipped,
        totals.skipped,
        totals.lr,
        totals.diverged_at,
        evaluated=run.feed.task.eval is not None,
        stream=totals.stream,
    )
    movement = run.mover.result({id(p): name for name, p in run.model.named_parameters()})
    if cell.save_weights:
        _save_weights(run)
    last = [ledger.encode(entry) for entry in (*_facts(run), *_last_checks(run), movement, batches)]
    secrets = hiding.in_a_rank(run.heartbeat.round).now()
    lines = [hiding.in_a_ledgers_line(line, secrets) for line in totals.ledger + last]
    write_text(run.folder.ledger(run.rank), "".join(line + "\n" for line in lines))
    peaks = run.group.sum([run.meter.peak if rank == run.rank else 0 for rank in range(cell.world_size)])
    if run.rank == 0:  # The sum above was also the barrier: every rank's ledger is written.
        resolved = {"steps": run.steps, "device": run.group.device.type} | run.resolved
        if run.fit:
            resolved |= {"accum_steps": cell.accum_steps, "micro_batch": cell.largest_piece}
        run.folder.finish(
            {
                "resolved": resolved,
                **run.group.ran_on,
                "effective_batch": totals.largest,
                "examples_seen": totals.examples_seen,
                "loss": totals.loss,
                "metrics": totals.metrics,
                **totals.speed(),
                "compile_seconds": run.compile_seconds() or None,
                "timing_caveat": _timing_caveat(run),
                "ranks_shared": run.group.ranks_share,
                "peak_memory_bytes": int(max(peaks)),
                "syncs_per_step": totals.syncs / max(1, totals.stepped),
                "clipped_steps": totals.clipped,
                "skipped_steps": totals.skipped,
            }
        )
    dist.barrier()  # No rank may fail in the next cell before this one is on disk.


def _save_weights(run: Run) -> None:
    with run.replica.whole():
        if run.rank == 0:
            with replacing(run.folder.weights_file) as file:
                torch.save(checkpoint.on_the_host(run.model.state_dict()), file)


def _last_checks(run: Run) -> Iterator[Fact | ledger.Steps]:
    if not run.cell.probe:
        return
    if run.cell.world_size > 1 and not isinstance(run.replica, Sharded):
        yield Fact(Seen.LAST_WEIGHTS, run.prober.sketcher(run.prober.parameters))
    yield Fact(Seen.NO_GRADIENT, list(run.prober.without_gradient))
    run.heartbeat.announce(phase="probe")
    run.optimizer.state.clear()  # The check's own optimizer takes its memory.
    lacks = budget.lacking(run.model, run.group.rank_info.local_size)
    if not run.group.sum([float(bool(lacks))])[0]:
        yield check_optimizer(run.prober.trials, run.steps)
    elif lacks:
        yield Fact(Seen.NO_ROOM_TO_PROBE, lacks | {"step": run.steps})


def _facts(run: Run) -> Iterator[Fact]:
    cell = run.cell
    if isinstance(run.replica, Sharded):
        yield Fact(Seen.BLOCKS, run.replica.blocks if not run.folder.one_block_file.exists() else None)
    if run.replica.compiled:
        yield Fact(Seen.GRAPHS, compiling.graphs() - run.compiled_before[1])
    if run.fit:
        yield Fact(Seen.ACCUMULATED, {"pieces": cell.accum_steps, "size": cell.largest_piece, "killed": run.fit.killed})
    if run.rank == 0 and ignores_lr(run.feed.task, run.model, cell, run.steps):
        yield Fact(Seen.LR_IGNORED, run.totals.highest_lr)
    yield from (Fact(Seen.TERM_FOR_THE_LOG, term) for term in sorted(run.preflight.for_the_log.items()))


def _timing_caveat(run: Run) -> str | None:
    speed, caveats = run.totals.speed(), []
    if (loading := speed["loading_samples_per_second"] or math.inf) < speed["samples_per_second"]:
        rate = f"{float(f'{loading:.2g}'):,.10g} samples/s with num_workers={run.cell.num_workers}"
        caveats.append(f"loading the data would be the limit, at about {rate}")
    if run.fit:
        caveats.append(f"its batch did not fit, and ran as {run.cell.accum_steps} micro-batches")
    if shared := run.group.timing_caveat:
        caveats.append(shared)
    elif run.totals.timed < FEWEST_TIMED:
        caveats.append("too few updates were timed")
    return "; ".join(caveats) or None
