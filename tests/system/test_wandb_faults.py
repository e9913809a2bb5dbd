"""Outages, interrupts and late references. One sweep is trained; each test plays a copy of its files again."""

import subprocess
import sys
import time

import pytest
from driving import first_and_thorough, marked_processes, wait_for
from wandb_files import offline_runs
from wandb_server import KEY, Server, closed_port
from wandb_sweeps import STEPS, Replay, copy_of, holding, small_sweep

from sweepgrad import tracking
from sweepgrad.tracking import state
from sweepgrad.tracking.process import destination_of


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return small_sweep(tmp_path_factory.mktemp("trained"))


@pytest.fixture
def server(monkeypatch):
    with Server() as server:
        # WANDB__ sets the SDK's private settings; it would otherwise send rows every 15 s.
        for name, value in (server.env | {"WANDB__FILE_STREAM_TRANSMIT_INTERVAL": "1"}).items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def store(trained, tmp_path, server):
    return copy_of(trained.folder, tmp_path / "sweep", "online")


@pytest.fixture
def cell(trained):
    return trained.cell(accum_steps=2, loss_norm="undivided")["id"]


@pytest.fixture
def mark(monkeypatch, tmp_path):
    monkeypatch.setenv("SWEEPGRAD_TEST_MARK", str(tmp_path))
    return str(tmp_path)


def steps_on(server, cell):
    with server.lock:
        return next((run.steps for run in server.stored.values() if run.id.endswith(cell)), None)


def sync(store):
    said = []
    return tracking.sync(store, None, None, said.append), "\n".join(said)


@pytest.mark.parametrize("fault", first_and_thorough(500, "down", "slow", 401, 429))
def test_an_outage_is_waited_for_once_and_the_sweep_goes_on_offline(store, server, monkeypatch, mark, fault):
    monkeypatch.setenv("SWEEPGRAD_WANDB_WAIT_S", "1")
    server.fault = lambda operation: fault
    plan = store.plan()
    with closed_port() as held:
        if fault == "down":
            monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{held.getsockname()[1]}")
        started = time.monotonic()
        lines = tracking.start(store, plan)
        assert time.monotonic() - started < 20  # The SDK alone waits for 100 s.
        asked = len(server.operations)
        with tracking.publishing(store, plan.runnable):
            pass
        lines += tracking.conclude(store, plan)
    assert len(server.operations) == asked
    assert sum("W&B is unavailable" in line for line in lines) == 1
    assert lines[-1].endswith(f"sweepgrad sync {store.path}")
    assert [run.steps for run in offline_runs(store.path).values()].count(STEPS) == 3
    assert KEY not in "".join(lines)
    assert holding(store.path, KEY) == []
    assert marked_processes(mark) == []


def test_a_job_that_meets_the_outage_itself_goes_on_offline_in_mid_cell(store, server, cell, monkeypatch):
    monkeypatch.setenv("SWEEPGRAD_WANDB_WAIT_S", "1")
    server.fault = lambda operation: "slow" if operation == "UpsertBucket" else None
    replay = Replay(store, cell)
    replay.reach(2)
    with tracking.publishing(store, [cell]):
        wait_for(lambda: list(store.wandb.glob(f"offline-run-*{cell}")))
        replay.end()
    assert offline_runs(store.path)[cell].steps == STEPS


@pytest.mark.parametrize(("operation", "words"), [("file_stream", "5 runs did"), ("UpsertView2", "The view did")])
def test_sync_fails_when_something_is_refused_and_can_be_run_again(store, server, cell, operation, words):
    server.fault = lambda asked: 400 if asked == operation else None
    status, said = sync(store)
    assert status == 1
    assert f"{words} not arrive" in said
    assert KEY not in said
    assert holding(store.path, KEY) == []
    server.fault = lambda asked: None
    assert sync(store)[0] == 0
    assert (len(server.runs), len(server.views), server.runs[cell].steps) == (5, 1, STEPS)


def test_sync_makes_no_duplicates_even_after_losing_its_notes(store, server, cell):
    assert sync(store)[0] == 0
    views = list(server.views)
    for path in (store.tracking_file, *store.path.glob("cells/*/published.json")):
        path.unlink()
    assert sync(store)[0] == 0
    assert (len(server.runs), list(server.views), server.runs[cell].steps) == (5, views, STEPS)


def test_a_deleted_view_is_saved_anew(store, server):
    assert tracking.start(store, store.plan())[0].startswith(f"W&B view: {server.url}")
    server.views.clear()
    assert sync(store)[0] == 0
    assert len(server.views) == 1


def test_rows_arrive_live_and_a_preempted_cell_goes_on_in_the_same_run(store, server, cell, mark):
    replay = Replay(store, cell)
    replay.reach(3)
    with pytest.raises(InterruptedError), tracking.publishing(store, [cell]):
        wait_for(lambda: steps_on(server, cell) == [0, 1, 2, 3])
        interrupted = time.monotonic()
        raise InterruptedError
    assert time.monotonic() - interrupted < 4
    wait_for(lambda: not marked_processes(mark), 3)
    replay.reach(1)  # the checkpoint
    with tracking.publishing(store, [cell]):
        replay.end()
    run = server.runs[cell]
    assert (run.steps, run.exit_code, run.summary["verdict"]) == (STEPS, 0, "differs")


def test_a_killed_supervisor_leaves_no_process_and_one_offline_run_in_the_end(trained, tmp_path, cell, mark):
    store = copy_of(trained.folder, tmp_path / "sweep", "offline")
    replay = Replay(store, cell)
    replay.reach(3)
    code = (
        "import sys; from sweepgrad import tracking; from sweepgrad.folder import store\n"
        "with tracking.publishing(store.Store(sys.argv[1]), sys.argv[2:]): sys.stdin.read()"
    )
    with subprocess.Popen([sys.executable, "-c", code, store.path, cell], stdin=subprocess.PIPE) as supervisor:
        wait_for(lambda: list(store.wandb.glob("offline-run-*/*.wandb")))
        assert "wandb-core" in [process.name() for process in marked_processes(mark)]
        supervisor.kill()
    wait_for(lambda: not marked_processes(mark), 5)
    replay.end()
    tracking.conclude(store, store.plan())
    run = offline_runs(store.path)[cell]
    assert (run.steps, run.exit_code) == (STEPS, 0)


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_the_job_that_ends_a_reference_publishes_the_verdicts_that_waited(trained, tmp_path, server, cell, mode):
    def run():
        return (server.runs if mode == "online" else offline_runs(store.path))[cell]

    store = copy_of(trained.folder, tmp_path / "sweep", mode)
    (reference,) = store.plan().references
    replay = Replay(store, reference)
    with tracking.publishing(store, [cell]):
        pass
    assert (run().steps, run().summary.get("verdict")) == (STEPS, None)
    with tracking.publishing(store, [reference]), tracking.publishing(store, []):  # Two jobs end at once.
        replay.end()
    assert (run().steps, run().summary["verdict"], run().summary["cause"]) == (STEPS, "differs", "gradient_scale")


def test_an_offline_run_keeps_no_row_of_an_attempt_that_was_repeated(trained, tmp_path, cell):
    store = copy_of(trained.folder, tmp_path / "sweep", "offline")
    losses = [row.get("loss") for row in store.cell(cell).history()]
    replay = Replay(store, cell)
    # Long enough to fill a block of the offline file, which shows that the rows were read.
    replay.folder.history_file.write_text("".join(f'{{"step": {step}, "loss": -1}}\n' for step in range(2000)))
    with tracking.publishing(store, [cell]):
        wait_for(lambda: any(path.stat().st_size > 30_000 for path in store.wandb.glob("offline-run-*/*.wandb")))
        replay.end()
    assert [row.get("loss") for row in offline_runs(store.path)[cell].history] == losses


def test_a_worker_that_cannot_write_costs_the_sweep_nothing(trained, tmp_path):
    store = copy_of(trained.folder, tmp_path / "sweep", "offline")
    store.wandb.write_text("a file in the way")
    with tracking.publishing(store, store.plan().runnable):
        pass
    assert tracking.conclude(store, store.plan())[-1].startswith("W&B lacks 5 runs")


@pytest.mark.parametrize("fault", first_and_thorough(400, 429, 7.0))
def test_one_bad_answer_from_a_healthy_server_is_no_outage(store, server, cell, monkeypatch, fault):
    monkeypatch.setenv("SWEEPGRAD_WANDB_WAIT_S", "6")
    left = [fault] * (3 if fault == 429 else 1)
    server.fault = lambda operation: left.pop() if operation == "UpsertBucket" and left else None
    replay = Replay(store, cell)
    for other in set(store.plan().all_cells) - {cell}:  # Only this one is due, so it gets every bad answer.
        state.mark(store, other, destination_of(store), state.run_version(store, store.plan(), other))
    replay.reach(2)
    with tracking.publishing(store, [cell]):
        wait_for(lambda: steps_on(server, cell) or state.notes(store).get("outage"))
        replay.end()
    assert not left and not state.notes(store).get("outage") and server.runs[cell].steps == STEPS


def test_runs_that_were_deleted_in_wandb_get_new_ids(store, server, cell):
    plan = store.plan()
    (reference,) = plan.references
    server.deleted = {f"{plan.nonce}-{cell}": 409, f"{plan.nonce}-{reference}": 410}
    started = time.monotonic()
    assert sync(store)[0] == 0 and time.monotonic() - started < 60
    assert (len(server.runs), server.runs[cell].steps) == (5, STEPS)
    assert server.runs[reference].id in str(server.views) and server.runs[reference].id not in server.deleted
    assert "Sending 0 runs" in sync(store)[1]
