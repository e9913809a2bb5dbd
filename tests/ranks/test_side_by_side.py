"""Cells that run at the same time get what they would alone. tests/unit/test_schedule.py has the choice of cells."""

import re
import socket
import uuid

import pytest
from driving import SUPPORT, marked_processes, sweep
from service import Service, serving

from sweepgrad.spec import machine

pytestmark = pytest.mark.skipif(machine.cores() < 2, reason="two cells need two cores")
TWO = "hydra.launcher.cells_at_once=2"


def had_a_neighbour(cell):
    return "side by side" in (cell["timing_caveat"] or "")


def test_a_cell_neither_suffers_from_its_neighbours_nor_harms_them(tmp_path):
    parts = ["a_host", "is_killed", "loses_its_lane", "raises", "takes_all_memory", "whole_batch_lacks_memory"]
    env = {"PYTHONPATH": f"{SUPPORT}/little_memory", "HOG": f"{tmp_path}/hog", "SWEEPGRAD_TEST_MARK": uuid.uuid4().hex}
    grid = [f"task={SUPPORT}/tasks/neighbours.py", f"+task_args.part={','.join(parts)}", "accum_steps=1,2"]
    done = sweep(tmp_path / "sweep", *grid, "effective_batch=12", "steps=4", TWO, env=env, status=1)
    assert not marked_processes(env["SWEEPGRAD_TEST_MARK"])
    failed = done.cell(part="raises", accum_steps=2)
    assert 2**27 < int(re.findall(r"its own mistake, beside (\d+) bytes", failed["error"]["exception"])[0]) < 2**29
    cells = [cell for cell in done.cells if cell != failed]
    assert {cell["verdict"] for cell in cells} == {"equivalent"}
    assert not list(done.folder.glob("cells/*/fit.json")) and not list(done.folder.glob("jobs/*/round-*"))

    again = [done.cell(part=part, accum_steps=2) for part in ("is_killed", "loses_its_lane", "takes_all_memory")]
    again.append(done.cell(part="whole_batch_lacks_memory", accum_steps=1))
    assert not any(map(had_a_neighbour, again))
    assert all(had_a_neighbour(cell) for part in parts[:-1] for cell in done.where(part=part, accum_steps=1))
    for accum_steps in (1, 2):
        histories = [done.history(cell) for cell in cells if cell["config"]["accum_steps"] == accum_steps]
        assert len({repr([(row["loss"], row["grad_norm"]) for row in history]) for history in histories}) == 1

    starts = [line.split() for line in (tmp_path / "starts").read_text().splitlines()]
    assert [sum(name == part for name, _ in starts) for part in parts] == [2, 3, 3, 2, 3, 3]
    assert starts[1][1] == starts[2][1] == starts[3][1] != starts[0][1]  # The second rank stayed for three cells.


def test_a_script_that_finds_its_port_taken_runs_again_alone(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = f'script="{SUPPORT}/scripts/fixed_port.py {port} {{micro_batch}} {{accum_steps}}"'
    grid = [script, "accum_steps=1,2,3", "effective_batch=12", "steps=3", TWO]
    with serving(Service()) as bell:
        bell.verify_request = lambda *_: (tmp_path / "wanted").write_text("yes")
        done = sweep(tmp_path / "sweep", *grid, env={"BELL": f"{bell.url}/data"})
    assert [cell["verdict"] for cell in done.cells] == ["equivalent"] * 3
    twin, *others = map(had_a_neighbour, done.cells)
    assert not twin and sorted(others) == [False, True]


def test_tasks_that_write_one_file_do_not_run_side_by_side(tmp_path):
    grid = [f"task={SUPPORT}/tasks/fixed_path.py", "+task_args.scale=1,2,3", "effective_batch=8", "steps=40", TWO]
    done = sweep(tmp_path / "sweep", *grid, "probe=false")
    firsts = [done.history(cell)[0]["loss"] for cell in done.cells]
    assert firsts == pytest.approx([firsts[0] * scale for scale in (1, 2, 3)])
    assert sum(map(had_a_neighbour, done.cells)) <= 1
