"""Ranks that wait for each other for ever, and ranks that only seem to."""

import json
import re
import time

import mock_gpus
import pytest
from driving import SUPPORT, Sweep, causes, first_and_thorough, sweep, sweepgrad

HOME = SUPPORT / "scripts"
# What the evidence must say of each fault in parting.py
FAULTS = {
    "barrier": r"rank 0 is in barrier at .* after 3 updates; rank 1 is in DDP's all_reduce .* after 3 updates",
    "sizes": r"rank 0 is in all_reduce of 1000 float32 .* rank 1 is in all_reduce of 2000 float32",
    "exits": r"rank 0 is in DDP's all_reduce .* rank 1 has called destroy_process_group.* after 3 updates",
    "groups": r"in group 0 \(ranks 0 and 1\) .* in group 1 .* Each waits for another",
    "types": r"2 float32 .* 2 int32",
    "gathered_sizes": r"all_gather into 6 float32 .* all_gather into 8 float32",
    "roots": r"from rank 0 .* from rank 1",
    "objects": r"rank 0 is in all_gather_object",
    "functional": r"rank 1 is in all_reduce of 7 float32",
    "new_group": r"rank 0 is setting up a process group",
    "both_receive": r"rank 0 is in recv .* from rank 1 .* rank 1 is in recv .* from rank 0",
    "fsdp": r"rank 1 is in FSDP's all_gather",
    "evaluates_through_ddp": r"rank 0 is in DDP's broadcast .* rank 1 is in barrier .* under `if rank == 0:`",
    "swallows": r'while handling "IndexError',
    "leaves_early": r"rank 1 has called destroy_process_group",
}


def marked(file, way):
    lines = enumerate(file.read_text().splitlines(), 1)
    (number,) = (number for number, line in lines if way in line.partition("# <- ")[2].split(", "))
    return f"{file.name}:{number}"


def run(tmp_path, script, ways, *keys, status=0, env=None):
    scripts = "script=" + ",".join(f'"{script.replace("WAY", way)}"' for way in ways)
    done = sweep(tmp_path / "sweep", scripts, "hang_timeout_s=120", *keys, cwd=HOME, status=status, env=env)
    return done, dict(zip(ways, done.cells, strict=True))


def parting(tmp_path, ways, *keys, **options):
    layout = dict(key.split("=") for key in ("world_size=2", "effective_batch=16", *keys))
    return run(tmp_path, "parting.py WAY {micro_batch}", ways, *map("=".join, layout.items()), **options)


def check_faults(cells):
    for way, cell in cells.items():
        assert causes(cell)[:1] == ["collective_mismatch"], (way, cell["error"])
        cause = cell["causes"][0]
        assert re.search(FAULTS[way], cause["evidence"]), cause
        assert cause["site"] == cause["lines"][0]["site"] == marked(HOME / "parting.py", way)
        assert (cell["verdict"], cell["first_step"]) == ("differs" if way == "types" else "failed", 4)


@pytest.mark.parametrize("ways", first_and_thorough(list(FAULTS)[:5], list(FAULTS)[5:]), ids=["usual", "others"])
def test_a_mismatch_is_named_with_each_ranks_call(tmp_path, ways):
    done, cells = parting(tmp_path, ways, "reference=none", status=1)
    check_faults(cells)
    texts = [done.done.stdout, *((done.folder / name).read_text() for name in ("summary.md", "report.html"))]
    assert all(cells[ways[0]]["causes"][0]["site"] in text and "collective_mismatch" in text for text in texts)
    assert "SIGABRT" not in done.done.stdout and "by peer" not in done.done.stdout


@pytest.mark.thorough
def test_a_mismatch_is_named_on_gpus(tmp_path, tmp_path_factory):
    env = mock_gpus.environment(tmp_path_factory)
    ways = ["barrier", "sizes", "exits", "groups", "fsdp", "types"]
    _, cells = parting(tmp_path, ways, "reference=none", "device=auto", status=1, env=env)
    check_faults(cells)
    assert cells["types"]["backend"] == "nccl"


@pytest.mark.thorough
def test_ranks_in_one_place_are_named_together(tmp_path):
    _, cells = parting(tmp_path, ["barrier"], "world_size=4", "reference=none", status=1)
    assert "ranks 1 to 3 are in DDP's all_reduce" in cells["barrier"]["causes"][0]["evidence"]


@pytest.mark.thorough
def test_a_mismatch_just_after_the_last_update_is_found(tmp_path):
    _, cells = parting(tmp_path, ["barrier"], "steps=3", "reference=none", status=1)
    check_faults(cells)


HARMLESS = ["slow_beside_an_open_call", "branches", "cleans_up"], ["slow_thread", "messages", "in_a_pool", "swapped"]


@pytest.mark.parametrize("ways", first_and_thorough(*HARMLESS), ids=["usual", "others"])
def test_ranks_that_only_seem_to_part_are_left_alone(tmp_path, ways):
    _, cells = parting(tmp_path, ways, "steps=5", "reference=none")
    for way, cell in cells.items():
        assert (cell["error"], cell["causes"]) == (None, [])
        assert ("collectives_crossed" in [remark["id"] for remark in cell["remarks"]]) == (way == "swapped")


@pytest.mark.thorough
def test_a_checkpoint_that_is_still_being_saved_at_the_end_is_waited_for(tmp_path):
    _, cells = parting(tmp_path, ["saves_in_a_thread"], "reference=none")
    assert (cells["saves_in_a_thread"]["error"], cells["saves_in_a_thread"]["causes"]) == (None, [])


def test_a_pasted_command_that_hangs_is_waited_for_once_and_shows_every_stack(tmp_path):
    options = ["--dir", tmp_path / "sweep", "--set", "wandb.mode=off", "--set", "hang_timeout_s=5", "--strict"]
    done = sweepgrad("audit", *options, "torchrun", "--nproc_per_node", 2, "parting.py", "sleeps", 8, cwd=HOME)
    (cell,) = Sweep(tmp_path / "sweep").cells
    assert done.returncode and (cell["verdict"], cell["causes"], cell["error"]["rank"]) == ("failed", [], 1)
    assert re.search(
        r"rank 0 is in DDP's all_reduce .*rank 1 is in no collective .* in harmless", done.stdout, re.DOTALL
    )
    (look,) = (tmp_path / "sweep").glob("*/**/cells/*/record.json")
    pids = [
        re.findall(r"process \d+", (folder / "rank1.log").read_text())
        for folder in (look.parent, Sweep(tmp_path / "sweep").path(cell))
    ]
    assert json.loads(look.read_text())["stuck"] and pids[0] and pids[0] == pids[1]


@pytest.mark.thorough
def test_an_error_of_the_scripts_own_is_no_mismatch(tmp_path):
    _, cells = parting(tmp_path, ["raises"], "reference=none", status=1)
    assert cells["raises"]["causes"] == [] and "KeyError" in cells["raises"]["error"]["exception"]


@pytest.mark.thorough
def test_a_task_gets_the_cause_too(tmp_path):
    file = SUPPORT / "tasks" / "talks_alone.py"
    started = time.monotonic()
    done = sweep(tmp_path / "sweep", f"task={file}", "world_size=2", "effective_batch=16", cwd=file.parent, status=1)
    assert done.cells[0]["causes"][0]["site"] == marked(file, "talks_alone")
    assert time.monotonic() - started < 120


def unequal(tmp_path, ways, rows):
    script = f"unequal_shares.py WAY {{micro_batch}} {rows}"
    return run(tmp_path, script, ways, "world_size=2", "effective_batch=8", "steps=6")[1]


@pytest.mark.thorough
def test_a_hang_far_beyond_the_last_update_is_found(tmp_path):
    cells = unequal(tmp_path, ["nothing", "barrier", "skips", "breaks_too_late"], 400_000)
    assert [causes(cell) for cell in cells.values()] == [["collective_mismatch"]] * 4
    assert "rank 1 is at batch 50001 of 50003" in cells["nothing"]["causes"][0]["evidence"]
    assert "rank 0 is at batch 3 of 50000; rank 1 is at batch 4" in cells["skips"]["causes"][0]["evidence"]


@pytest.mark.thorough
@pytest.mark.parametrize("rows", [800, 400_000])
def test_unequal_batches_that_the_script_allows_for_are_no_mismatch(tmp_path, rows):
    counting = ["counts_for_itself", "idles_at_the_end"]
    cells = unequal(tmp_path, [*counting, "agrees_on_the_least", "cycles", "joins", "stops_in_time"], rows)
    assert not any(cell["error"] or "collective_mismatch" in causes(cell) for cell in cells.values()), cells
    undecided = [way for way, cell in cells.items() if cell["verdict"] != "equivalent"]
    assert undecided == (counting if rows > 800 else [])
