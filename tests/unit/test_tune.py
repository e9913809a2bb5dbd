"""The decisions of `sweepgrad tune`, on made-up timings."""

import random

import pytest

import sweepgrad
from sweepgrad import Cause, CellResult, Failure
from sweepgrad.cli import completion
from sweepgrad.cli.dispatch import COMMANDS
from sweepgrad.config import keywords
from sweepgrad.report.tuning import plain
from sweepgrad.results import Config
from sweepgrad.spec import values
from sweepgrad.tuning import noise, obstacles
from sweepgrad.tuning.answer import conclude
from sweepgrad.tuning.search import LayoutSearch
from sweepgrad.tuning.space import Layout, Space

GIB = 2**30
PRECISION = {"fp32": 1.0, "bf16": 2.0, "fp16": 1.5}


def space(**keys):
    return Space.of(keywords.read({"task": "digits", "device": "cpu"} | keys)[0])


def speed(layout):
    """Ranks scale at 90% a doubling, and accumulating, syncing each time and sharding each cost some."""
    rate = 1000 * 1.8 ** (layout.world_size.bit_length() - 1) * PRECISION[layout.amp] / layout.accum_steps**0.2
    return rate * (0.7 if layout.parallel == "fsdp" else 1) * (0.9 if layout.sync == "every" else 1)


def micro_batch(layout):
    return 64 // (layout.world_size * layout.accum_steps)


def failed(exception):
    return {"verdict": "failed", "error": Failure(0, exception, "", "/x/rank0.log"), "samples_per_second": None}


def differs(cause):
    return {"verdict": "differs", "causes": [Cause(cause, "bug", "It is off.", "Mend it.")]}


@pytest.fixture
def tune(tmp_path):
    """`measured(layout)` gives the fields that are not the usual ones, and `judged(layout)` those of a full run.

    `again(layout)` gives those of a repeated timing. The stages that are returned leave the repeats out.
    `contention(layout)` says who else wanted its cores.
    """

    def tune(measured=lambda layout: {}, judged=lambda layout: {}, again=lambda layout: {}, contention=None, **keys):
        def cell(layout, **more):
            if contention:
                search.contention[repr(layout)] = contention(layout)
            usual = {"id": repr(layout), "config": Config(layout._asdict(), num_workers=0), "effective_batch": 64}
            usual |= {"samples_per_second": speed(layout), "speed_error": 0.01, "peak_memory_bytes": GIB}
            return CellResult(**usual | more | measured(layout))

        search, stages = LayoutSearch(space(**{"world_size": [1, 2, 4], "compile": False} | keys)), []
        while (layouts := search.to_time() or search.to_verify()) or search.to_repeat():
            if not layouts:
                for layout, _ in search.to_repeat():
                    search.repeats.setdefault(layout, []).append(cell(layout, **again(layout)))
                continue
            if search.to_time():
                search.timed |= {layout: cell(layout, verdict="inconclusive") for layout in layouts}
            else:
                for layout in [Layout(), *layouts]:
                    search.verified[layout] = cell(layout, **{"verdict": "equivalent"} | judged(layout))
            stages.append(layouts)
        return conclude(search, tmp_path), search, stages

    return tune


def best(found):
    return Layout(**found.best.settings)


def said(found):
    return " ".join(plain(found).split())


def test_the_fastest_is_found_in_three_stages_and_only_leaders_are_verified(tune):
    found, search, stages = tune()
    assert best(found) == Layout(4, 1, "bf16") and len(stages) == 3
    assert {own.kind for own in stages[-1]} == {
        (4, "bf16", "ddp"),
        (4, "fp16", "ddp"),
        (4, "bf16", "fsdp"),
        (1, "bf16", "ddp"),
    }
    assert len(search.verified) == 5 and len(search.timed) < 25
    assert found.gain == pytest.approx(2 * 1.8**2) and found.scaling_efficiency == pytest.approx(0.81)
    assert "world_size=4 accum_steps=1 amp=bf16 sync=last parallel=ddp compile=false" in said(found)
    assert not found.caveats and not found.tied_with


def test_smaller_micro_batches_are_tried_while_they_are_faster(tune):
    found, search, _ = tune(
        lambda own: {"samples_per_second": 100 - abs(micro_batch(own) - 16)}, world_size=1, amp="fp32"
    )
    assert best(found).accum_steps == 4 and max(own.accum_steps for own in search.timed) == 8


@pytest.mark.parametrize("fits", [1, 2, 4, 8, 16])
@pytest.mark.parametrize(
    "exception",
    [
        "OutOfMemoryError: CUDA out of memory.",
        "The process was killed by SIGKILL, as the kernel does when memory runs out.",
    ],
)
def test_the_largest_micro_batch_that_fits_is_found(tune, fits, exception):
    found, _, stages = tune(
        lambda own: failed(exception) if micro_batch(own) > fits and own != Layout() else {}, world_size=2
    )
    assert found.best.micro_batch == fits and len(stages) <= 6
    assert "too_large" in {one.outcome for one in found.candidates} and "Failed" not in said(found)


def test_a_memory_limit_can_leave_only_sharded_layouts(tune):
    def memory(own):
        return {
            "peak_memory_bytes": (16 // own.world_size if own.parallel == "fsdp" else 16) * GIB + micro_batch(own) * GIB
        }

    found, *_ = tune(memory, memory_limit="12GiB")
    assert best(found) == Layout(4, 2, "bf16", parallel="fsdp") and found.best.peak_memory_bytes == 12 * GIB
    found, search, _ = tune(memory, memory_limit="4GiB")
    assert found.best is None and not search.verified
    assert "Raise memory_limit" in found.why_no_best and "It took 5.0 GiB, and memory_limit is 4.0 GiB" in said(found)


def test_a_leader_that_outgrows_the_limit_in_its_full_run_gives_way(tune):
    found, *_ = tune(judged=lambda own: {"peak_memory_bytes": micro_batch(own) * GIB}, memory_limit="4G", amp="bf16")
    assert best(found) == Layout(4, 4, "bf16")


def test_a_precision_that_loses_too_much_is_rejected_though_faster(tune):
    found, search, _ = tune(judged=lambda own: differs("precision_loss") if own.amp == "bf16" else {})
    assert best(found) == Layout(4, 1, "fp16") and Layout(2, 1, "bf16") not in search.verified
    assert "Rejected, though faster: world_size=4 amp=bf16." in said(found) and "precision_loss: It is off." in said(
        found
    )


@pytest.mark.parametrize("cause", ["batch_dependent", "unexplained"])
def test_a_model_that_cannot_be_split_ends_on_one_rank(tune, cause):
    found, *_ = tune(judged=lambda own: differs(cause) if micro_batch(own) < 64 else {})
    assert best(found) == Layout(amp="bf16") and cause in said(found)
    assert ("Passed over, though faster" in said(found)) == (cause == "batch_dependent")


def test_nothing_is_named_unless_it_is_equivalent(tune):
    found, *_ = tune(
        judged=lambda own: {} if own == Layout() else {"verdict": "inconclusive", "reason": "Why."}, world_size=2
    )
    assert found.best is None and found.command is None and "inconclusive: Why." in said(found)
    found, _, stages = tune(judged=lambda own: {"verdict": "inconclusive", "reason": "Why."})
    assert found.best is None and "reference has the verdict inconclusive" in found.why_no_best and len(stages) == 3


def test_other_failures_are_shown_as_text(tune):
    found, search, _ = tune(lambda own: failed("TypeError: [red]no\x1b[2J bf16") if own.amp == "bf16" else {})
    assert best(found).amp == "fp16" and "TypeError: [red]no?[2J bf16 log: /x/rank0.log" in said(found)
    assert {own.accum_steps for own in search.timed if own.amp == "bf16"} == {1}


def test_of_tied_layouts_the_simplest_wins_and_noise_and_shared_cores_are_named(tune):
    def noisy(own):
        return {"samples_per_second": 1000 + 10 * own.world_size, "speed_error": 0.08}

    def contention(own):
        return noise.Contention(own_ranks="4 ranks shared 2 cores" if own.world_size == 4 else None)

    found, *_ = tune(noisy, contention=contention)
    assert best(found) == Layout() and any(one.settings.world_size == 4 for one in found.tied_with)
    assert "the simplest was taken" in said(found) and "Gain: none" in said(found)
    assert "4 ranks shared 2 cores. These timings cannot tell" in said(found) and "uncertain by up to 8%" in said(found)

    found, *_ = tune(lambda own: noisy(own) | {"samples_per_second": 1000 + 30 * own.world_size})
    assert best(found) == Layout(4) and Layout() in [Layout(**one.settings) for one in found.tied_with]


def test_one_unlucky_run_does_not_decide_between_close_layouts(tune):
    unlucky = Layout(4, 1, "bf16")
    found, search, _ = tune(judged=lambda own: {"samples_per_second": 0.6 * speed(own)} if own == unlucky else {})
    assert best(found) == unlucky and found.best.samples_per_second == speed(unlucky)
    assert Layout() not in search.repeats


def test_a_leader_that_accumulates_by_luck_does_not_hide_the_one_that_does_not(tune):
    true = {Layout(): 1000, Layout(1, 2): 930, Layout(2): 1200, Layout(2, 2): 900, Layout(2, 2, sync="every"): 880}
    runs = []

    def measured(own):
        runs.append(own)
        luck = 0.72 if own == Layout(2) and runs.count(own) == 1 else 1
        return {"samples_per_second": luck * true.get(own, 500)}

    assert best(tune(measured, world_size=[1, 2], accum_steps=[1, 2], amp="fp32", parallel="ddp")[0]) == Layout(2)


def test_timings_are_repeated_only_while_the_order_is_in_doubt(tune):
    def repeats(gap, error):
        def measured(own):
            return {"samples_per_second": 1000 * (1 - gap * own.compile), "speed_error": error}

        search = tune(measured, world_size=1, accum_steps=1, amp="fp32", compile=[False, True])[1]
        return [len(runs) for runs in search.repeats.values()]

    assert repeats(0.5, 0.01) == [] and repeats(0.1, 0.2) == [6, 6]
    assert repeats(0.2, 0.01) == repeats(0.02, 0.01) == [2, 2]


def test_a_repeat_that_fails_is_left_out(tune):
    found, search, _ = tune(again=lambda own: failed("RuntimeError: no"))
    assert search.repeats and best(found) == Layout(4, 1, "bf16") and found.gain == pytest.approx(2 * 1.8**2)


def test_a_layout_a_sixth_faster_is_found_though_runs_differ_by_a_tenth(tune):
    draw = random.Random(0)

    def measured(own):
        return {"samples_per_second": draw.gauss(1, 0.1) * (1167 if own.compile else 1000), "speed_error": 0.07}

    keys = {"world_size": 1, "accum_steps": 1, "amp": "fp32", "compile": [False, True]}
    assert sum(best(tune(measured, **keys)[0]).compile for _ in range(40)) >= 35


def test_a_stall_in_a_brief_timing_does_not_drop_the_fastest(tmp_path):
    search = LayoutSearch(space(world_size=[1, 2], accum_steps=1, amp="fp32", parallel="ddp"))
    config = Config(accum_steps=1, num_workers=0)
    search.timed[Layout()] = CellResult(config=config, samples_per_second=1000, speed_error=0.01)
    for error, kept in ((0.5, True), (0.01, False)):
        search.timed[Layout(2)] = CellResult(config=config, samples_per_second=600, speed_error=error)
        assert (Layout(2) in search.contenders()) == kept
    assert Layout(2) in search.to_verify()  # The most ranks get a full timing in any case.


def test_a_busy_or_wandering_machine_is_noticed(tune, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)))
    assert [bool(noise.crowding(busy, threads)) for busy, threads in [(0.2, 8), (3, 4), (3, 8)]] == [False, False, True]
    found, *_ = tune(contention=lambda own: noise.Contention(other_programs=noise.crowding(3, 8)))
    assert len(found.caveats) == 1 and "other programs used about 3.0 of 8 cores" in found.caveats[0]

    rows = [{"step_seconds": seconds, "samples_per_second": 1} for seconds in [1, 2] * 50]
    assert noise.drift(rows) == 0 and noise.drift(sorted(rows, key=lambda row: row["step_seconds"])) > 0.1


def test_a_record_says_whether_ranks_shared_and_an_older_one_does_so_in_its_caveat():
    shared, caveat = "4 ranks shared 2 cores", "its batch did not fit, and ran as 2 micro-batches"
    assert noise.ranks_shared({"ranks_shared": "any words", "timing_caveat": caveat}) == "any words"
    assert noise.ranks_shared({"timing_caveat": f"{caveat}; {shared}"}) == shared
    assert noise.ranks_shared({"timing_caveat": caveat}) is None


@pytest.mark.parametrize(("rank", "outcome"), [(None, "too_large"), (0, "failed")])
def test_a_jobs_log_can_show_that_memory_ran_out_and_a_ranks_traceback_cannot(rank, outcome):
    cell = CellResult(error=Failure(rank, "It ended.", "Detected 1 oom_kill event", "job.log"))
    assert obstacles.in_its_run(Layout(), cell, None) == (outcome, "It ended.")


def test_loading_the_data_counts(tune):
    def measured(own):
        return {
            "samples_per_second": 1200 if own.world_size == 1 else 1000,
            "loading_samples_per_second": 500 * own.world_size,
        }

    assert best(tune(measured)[0]).world_size == 4


@pytest.mark.parametrize(("factor", "pays_off_after"), [(2, 4050), (1.02, None), (0.5, None)])
def test_the_winner_is_compiled_and_if_that_pays_the_runner_up(tune, factor, pays_off_after):
    def measured(own):
        return {"samples_per_second": factor * speed(own), "compile_seconds": 19.999} if own.compile else {}

    found, search, _ = tune(measured, compile=[False, True])
    compiled = [own.kind for own in search.timed | search.verified if own.compile]
    assert compiled == [(4, "bf16", "ddp"), (4, "fp16", "ddp")][: 2 if pays_off_after else 1]
    assert best(found).compile == bool(pays_off_after) and found.compiling.pays_off_after == pays_off_after
    assert found.scaling_efficiency == pytest.approx(0.81) and "Compiling took 20 s" in said(found)


def test_what_is_set_is_pinned_or_listed_and_the_batch_stays(tmp_path):
    (tmp_path / "config.yaml").write_text("amp: fp32\nworld_size: [2, 3]\nmicro_batch: 8\n")
    found = space(config_dir=tmp_path, effective_batch=96, parallel="ddp", sync="last")
    assert found.ladders == [[Layout(2, 6)], [Layout(3, 4)]] and found.cell(Layout(2, 6)).batch == 96
    assert not found.holds(Layout()) and found.holds(Layout(2, 6, compile=True))


def test_the_default_candidates_follow_the_machine_and_the_batch(monkeypatch):
    monkeypatch.setattr("sweepgrad.driver.gpus.count", lambda: 6)
    assert space(device="auto").choices["world_size"] == [1, 2, 4, 6]
    assert space(launcher="slurm", launcher_args={"ranks_per_node": 4}).choices["world_size"] == [1, 2, 4]
    for batch, steps in ((24, [1, 2, 3, 4, 6, 12]), (26, [1, 2, 4, 8, 13])):
        assert [own.accum_steps for own in space(world_size=2, effective_batch=batch).ladders[0]] == steps


@pytest.mark.parametrize(
    ("typed", "size"),
    [("12GiB", 12 * GIB), ("12 gb", 12 * 10**9), ("1.5G", 1.5 * GIB), ("800Mi", 800 * 2**20), (8e9, 8e9)],
)
def test_sizes_are_read_as_people_type_them(typed, size):
    assert values.memory("memory_limit", typed) == size


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"memory_limit": 12}, "memory_limit=12 is not valid: give a size above 0 with its unit"),
        ({"memory_limit": "-1GB"}, "memory_limit=-1GB is not valid"),
        ({"script": "train.py", "parallel": "fsdp"}, "parallel=fsdp does not go with tuning a script"),
        ({"lr": [0.1, 0.2]}, "lr=0.1,0.2: tune compares ways to run one training"),
        ({"sync": ["last", "never"]}, "sync=never is wrong on purpose"),
        ({"micro_batch": 8, "accum_steps": 2}, "micro_batch=8 and accum_steps are both set"),
        ({"world_size": 128}, "world_size=128 cannot split effective_batch=64"),
        ({"reference": "none"}, "reference=none gives no verdict"),
        ({"probe": False}, "probe=false gives no verdict"),
        ({"detach": True}, "detach=true does not go with tune"),
        ({"task": "missing.py"}, "missing.py"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, keys, message):
    with pytest.raises(ValueError, match=message):
        sweepgrad.tune(dir=tmp_path / "out", **keys)
    assert not (tmp_path / "out").exists()


def test_the_command_has_help_completion_a_dry_run_and_refusals(run, tmp_path):
    assert "sweepgrad tune" in run("--help")[1] and "memory_limit" in run("tune", "--help")[1]
    assert completion.words("sweepgrad tune mem", COMMANDS, {}) == ["memory_limit="]
    status, out, _ = run("tune", "world_size=2,4", "amp=bf16", "accum_steps=auto", "memory_limit=1.5 GiB", "--dry-run")
    assert status == 0 and "1.5 GiB for each rank" in out and "4 of 4 cells would run" in out
    status, _, error = run("tune", "seed=${world_size}")
    assert status == 2 and "reads ${world_size}" in error and not list(tmp_path.iterdir())
