"""Which local cells run side by side, and when. No process starts here."""

import heapq
import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sweepgrad.driver.local import Local
from sweepgrad.errors import BadInput
from sweepgrad.folder.files import write_json
from sweepgrad.folder.plan import Entry, Plan
from sweepgrad.folder.round import AGAIN_PHASE, Heartbeat
from sweepgrad.jobs import failures, schedule, watch
from sweepgrad.jobs.blame import Blame
from sweepgrad.jobs.job import Job
from sweepgrad.jobs.needs import Needs
from sweepgrad.jobs.schedule import Need, Placed, Room, Ticket
from sweepgrad.runtime import hardware
from sweepgrad.spec import machine
from sweepgrad.spec.cell import Cell
from sweepgrad.spec.launchers import LocalKeys, read_launcher

EIGHT = Room(cells=8, ranks=8, cores=8, gpus=tuple("abcdefgh"))


def play(cells, room):
    """`cells`: (ranks, or None to run alone; layout; seconds). Returns for each its start, end, GPUs and processes."""
    queue = schedule.in_order(
        Ticket(str(place), place, ranks, layout, ranks and Need(ranks, ranks, ranks))
        for place, (ranks, layout, _) in enumerate(cells)
    )
    running, ends, runs, launches, now = {}, [], {}, itertools.count(), 0

    def begin(launch, placed):
        queue.remove(placed.ticket)
        running[launch], end = placed, now + cells[placed.ticket.place][2]
        runs[placed.ticket.place] = SimpleNamespace(start=now, end=end, gpus=set(placed.gpus), launch=launch)
        heapq.heappush(ends, (end, launch))

    while queue or running:
        while placed := schedule.for_new_ranks(queue, list(running.values()), room):
            begin(next(launches), placed)
        now, launch = heapq.heappop(ends)
        done = running.pop(launch)
        if ticket := schedule.for_warm_ranks(done.ticket, queue, list(running.values()), room):
            begin(launch, Placed(ticket, done.gpus))
    return [runs[place] for place in range(len(cells))]


@given(
    st.lists(st.tuples(st.sampled_from([None, 1, 2, 4]), st.integers(0, 3), st.integers(1, 9)), max_size=20),
    st.builds(Room, st.integers(1, 8), st.integers(0, 8), st.integers(4, 8), st.just(tuple("abcde"))),
)
def test_cells_that_overlap_fit_together_and_have_gpus_of_their_own(cells, room):
    runs = play(cells, room)
    for run in runs:
        beside = [(ranks, o) for (ranks, *_), o in zip(cells, runs, strict=True) if o.start <= run.start < o.end]
        if len(beside) > 1:
            assert all(ranks == len(other.gpus) for ranks, other in beside) and len(beside) <= room.cells
            gpus = [gpu for _, other in beside for gpu in other.gpus]
            assert len(set(gpus)) == len(gpus) <= min(room.ranks, room.cores)


def test_eight_gpus_are_kept_busy_by_ranks_that_each_keep_to_a_layout():
    runs = play([(1, layout, 1) for layout in range(16) for _ in range(3)], EIGHT)
    assert max(run.end for run in runs) == 6 and len({run.launch for run in runs}) == 8
    assert all(len({run.launch for run in runs[first : first + 3]}) == 1 for first in range(0, 48, 3))


def test_ranks_with_nothing_left_take_cells_from_the_end_of_anothers_layout():
    runs = play([(1, 0, 6), *[(1, 0, 1)] * 5, (1, 1, 1)], Room(2, 2, 2, ("a", "b")))
    assert [run.start for run in runs] == [0, 5, 4, 3, 2, 1, 0]


def test_a_large_cell_is_not_passed_by_the_small_ones_behind_it():
    runs = play([(1, 0, 5), (8, 0, 1), *[(2, layout, 1) for layout in range(40)]], EIGHT)
    assert runs[1].start == 5 and min(run.start for run in runs[2:]) == 6


def test_cells_that_run_alone_keep_their_order_and_their_ranks():
    runs = play([(None, place // 2, 1) for place in range(6)], EIGHT)
    assert [(run.start, run.launch, run.gpus) for run in runs] == [(place, 0, set()) for place in range(6)]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "PROC", tmp_path / "proc")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)))

    def write(texts):
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def test_a_cgroup_v2_limits_cores_and_memory_from_any_level(files):
    files({"proc/self/cgroup": "0::/pod/own", "pod/own/cpu.max": "max 100000", "pod/own/memory.max": "max"})
    assert machine.cores() == 8 and machine.free_memory() > 10**6
    files({"pod/cpu.max": "250000 100000", "pod/memory.max": 1000, "pod/memory.current": 900})
    files({"pod/memory.stat": "anon 700\nactive_file 50\ninactive_file 150"})
    assert (machine.cores(), machine.free_memory()) == (2, 300)


def test_a_cgroup_v1_does_too_in_a_container_that_sees_only_its_own(files):
    files({"proc/self/cgroup": "4:memory:/docker/x\n1:cpu,cpuacct:/docker/x", "cpu/cpu.cfs_period_us": 100000})
    files({"cpu/cpu.cfs_quota_us": -1})
    assert machine.cores() == 8
    files({"cpu/cpu.cfs_quota_us": 50000, "memory/memory.limit_in_bytes": 1000, "memory/memory.usage_in_bytes": 900})
    files({"memory/memory.stat": "inactive_file 1\ntotal_inactive_file 20"})
    assert (machine.cores(), machine.free_memory()) == (1, 120)


def job_of(folder, *cells, at_once="auto"):
    entries = {str(n): Entry(Cell.restore(keys), "source", None, None, "") for n, keys in enumerate(cells)}
    job = Job(str(folder), ".", list(entries), 1, 1, 1, local={"cells_at_once": at_once})
    return job, Plan("name", "nonce", "", list(entries), [], entries, {})


def test_what_cells_need_and_which_run_alone(files, tmp_path, monkeypatch):
    def needs(*cells, gpus=None, has_run=True, **terms):
        monkeypatch.setattr(Needs, "_survey", lambda *_: gpus)
        job, plan = job_of(tmp_path, *cells, **terms)
        found = Needs(job, plan, None, job.cells)
        found.has_run = {"source"} if has_run else set()
        return [found.ticket(cell).need for cell in job.cells], found.room.gpus

    task, script, one = {"task": "digits"}, {"script": ["train.py"]}, Need(1, 1, 0)
    sizes = [task | {"world_size": size} for size in (1, 2, 8)]
    assert needs(*sizes, task | {"num_workers": 2})[0] == [one, Need(2, 2, 0), None, Need(1, 3, 0)]
    assert needs(task, task, at_once=1)[0] == needs(script, script, has_run=False)[0] == [None, None]
    assert needs(script, script, script | {"files": "in_place"})[0] == [one, one, None]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,GPU-busy,2,3")
    assert needs(task, *sizes, script, gpus=[0, 2, 3]) == ([Need(1, 1, 1)] * 2 + [None] * 3, ("7", "2", "3"))
    assert needs(task, task, gpus=[0])[0] == [None, None]
    files({"cells/0/fit.json": "{}", "cells/1/split-check-was-killed": ""})
    assert needs(task, task, task)[0] == [None, None, one]
    files({"proc/sys/vm/overcommit_memory": 2})
    assert needs(task, task, task)[0] == [None] * 3


def test_a_gpu_that_is_busy_broken_or_another_model_gets_no_neighbour(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 5)
    monkeypatch.setattr(hardware, "_run_a_kernel", lambda index: 1 / (index - 1))
    monkeypatch.setattr(torch.cuda, "get_device_name", ["A100", "A100", "T4", "A100", "A100"].__getitem__)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (40 if index == 3 else 80, 80))
    assert hardware.interchangeable() == [0, 4]


def test_each_running_cell_is_shown_and_none_is_blamed_when_their_job_dies(tmp_path, monkeypatch):
    job, _ = job_of(tmp_path, *[{"task": "digits"}] * 3)
    job.set_state(state="running")
    for cell in "01":
        Heartbeat(job.new_round(), 0).announce(cell=cell, phase="train", step=3, steps=9)
    shown = watch.activity([job], {job.name: "running"})
    assert [shown[cell].text for cell in job.cells] == ["running 3/9", "running 3/9", "queued"]

    local, started = Local(LocalKeys()), []
    local.submitted[job.name] = SimpleNamespace(done=lambda: True)
    monkeypatch.setattr(local, "_start", started.append)
    assert local.active([job]) == {job.name: "running"} and job.state() == {"alone": ["0", "1"]}
    job.set_state(state="running")
    assert not local.active([job]) and started == [job]


def test_a_rank_gets_two_more_tries_for_the_asking_whichever_error_is_seen_first(tmp_path):
    job, plan = job_of(tmp_path, {"task": "digits", "world_size": 2})
    round, blame = job.new_round(), Blame(job, plan)
    for rank, phase in enumerate(["probe", AGAIN_PHASE]):
        Heartbeat(round, rank).announce(cell="0", phase=phase)
        write_json(round.file("death", rank), {"time": rank, "code": 1})
    failure = failures.first_failure(round, job.log)
    assert [blame.record(failure, job.cells, {}) for _ in range(3)] == [[], [], ["0"]]


@pytest.mark.parametrize("value", [0, -1, 1.5, "all", True])
def test_cells_at_once_is_auto_or_a_number(value):
    assert [read_launcher("local", {"cells_at_once": good}).cells_at_once for good in ("auto", "3")] == ["auto", 3]
    with pytest.raises(BadInput, match=r"hydra\.launcher\.cells_at_once=.* use auto, or a whole number"):
        read_launcher("local", {"cells_at_once": value})
