"""--resume-with, on real ranks."""

import importlib.util
import shutil

import pytest
import resume_cases
from driving import SUPPORT, Sweep, causes, check, sweep, sweepgrad
from resume_cases import CASES, LAYOUT, NUMBERED, agrees, without

import sweepgrad as api

FEW = [
    "correct",
    "weights_unseeded",
    "three_faults",
    "scheduler_with_a_late_step",
    "average_in_a_dict_lost",
    "counter_and_dropout",
    "random_order_starts_again",
    "random_order_unseeded",
    "one_order_augmented_alike_again",
    "window_half_lost",
    "epoch_is_not_restored",
    "rank_0s_generator",
    "chance_that_is_not_seen",
    "best_beside_last",
    "in_a_thread",
    "fsdp",
    "ignored",
    "cannot_be_loaded",
    "none_in_time",
]
TORCHRUN = ["torchrun", "--nproc_per_node", "2"]
SCRIPT = "train.py {micro_batch} {accum_steps}"


def files_in(folder):
    own = (path for path in folder.rglob("*") if path.is_file() and "sweep" not in path.relative_to(folder).parts)
    return {path: path.read_bytes() for path in own}


def audit(folder, *arguments, status=0):
    done = sweepgrad("audit", "--dir", "sweep", "--set", "wandb.mode=disabled", *arguments, cwd=folder)
    assert done.returncode == status, done.stdout + done.stderr
    return Sweep(folder / "sweep", done)


def wrong_answers(folder, names):
    """Without twins, since only the resume is asked about."""
    wrong = {}
    for name, cell in resume_cases.run(
        folder, {name: CASES[name] for name in names}, "reference=none", "device=auto"
    ).items():
        try:
            CASES[name].check(cell)
        except AssertionError as error:
            wrong[name] = str(error)
    assert {path.suffix for path in files_in(folder)} == {".py"}
    return wrong


def test_some_cases_get_their_known_answers(tmp_path):
    assert wrong_answers(tmp_path, FEW) == {}


@pytest.mark.thorough
def test_the_other_cases_get_theirs(tmp_path):
    assert wrong_answers(tmp_path, [name for name in CASES if name not in FEW]) == {}


def test_strict_fails_on_a_resume_alone_and_every_report_says_why(tmp_path):
    (tmp_path / "train.py").write_text(agrees(without("schedule")).source())
    layout = ["--world-size", "2", "--accum-steps", "2", "--effective-batch", "16"]
    done = audit(tmp_path, "--strict", "--resume-with", "--resume out/last.pt", *layout, SCRIPT, status=3)
    (cell,) = done.cells
    assert causes(cell) == ["resume_differs"] and cell["first_step"] == 6
    assert [found["name"] for found in cell["checks"] if found["answer"] in ("differs", "unknown")] == ["resume"]
    texts = [done.done.stdout, *((done.folder / name).read_text() for name in ("summary.md", "report.html"))]
    assert all("is 0.019 and not 0.014" in " ".join(text.split()) for text in texts)
    assert {path.suffix for path in (done.path(cell) / "resume").iterdir()} == {".jsonl"}
    assert sweepgrad("report", "--rejudge", done.folder).returncode == 0 and done.cells == [cell]


def test_one_process_is_resumed_from_python_by_a_variable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(agrees({resume_cases.FIND: 'if os.environ.get("RESUME"):'}).source())
    keys = {"script": SCRIPT, "effective_batch": 16, "device": "cpu", "wandb": "off", "dir": "sweep"}
    right, ignored = api.run(resume_with=["RESUME=1", ""], **keys).cells
    assert (right.verdict, ignored.verdict) == ("equivalent", "differs")


def test_older_checkpoints_are_neither_resumed_from_nor_changed(tmp_path):
    by_a_flag = {"os.path.exists(args.resume)": 'os.environ.get("RESUME")'}
    (tmp_path / "train.py").write_text(agrees(NUMBERED | by_a_flag).source())
    (tmp_path / "out").mkdir()
    for name in ("step-5.pt", "step-800.pt", "step-900.pt"):
        (tmp_path / "out" / name).write_text("mine")
    before = files_in(tmp_path)
    (cell,) = sweep(tmp_path / "sweep", f'script="{SCRIPT}"', 'resume_with="RESUME=1"', *LAYOUT).cells
    assert cell["verdict"] == "equivalent" and any("not shown your out/step-800.pt" in note for note in cell["notes"])
    assert files_in(tmp_path) == before


def test_a_checkpoint_that_the_words_name_is_waited_for(tmp_path):
    (tmp_path / "train.py").write_text(agrees({resume_cases.SAVE: 'save(f"out/step-{done}.pt")'}).source())
    words = 'resume_with="--resume out/step-10.pt","--resume out/step-15.pt"'
    later, never = sweep(tmp_path / "sweep", f'script="{SCRIPT}"', words, *LAYOUT).cells
    assert later["verdict"] == "equivalent" and "written after update 10" in check(later, "resume")["detail"]
    assert never["verdict"] == "inconclusive" and "out/step-15.pt, which it did not write" in never["reason"]


@pytest.mark.thorough
def test_in_place_only_the_main_run_writes(tmp_path):
    counting = {
        resume_cases.FIND: 'if os.environ.get("RESUME"):',
        "done = 0": 'done = 0\nrank or print(ranks, file=open("starts.txt", "a"), flush=True)',
    }
    (tmp_path / "train.py").write_text(agrees(counting).source())
    keys = [f'script="{SCRIPT}"', 'resume_with="RESUME=1"', "files=in_place", *LAYOUT]
    (cell,) = sweep(tmp_path / "sweep", *keys).cells
    assert cell["verdict"] == "equivalent" and check(cell, "resume")["answer"] == "agrees"
    assert sorted((tmp_path / "starts.txt").read_text().split()) == ["1", "2"]


@pytest.mark.thorough
def test_wandb_gets_the_verdict_and_the_words(tmp_path):
    from wandb_files import offline_runs

    (tmp_path / "train.py").write_text(agrees(without("optimizer")).source())
    done = sweep(tmp_path / "sweep", f'script="{SCRIPT}"', "resume_with=''", *LAYOUT, "wandb.mode=offline")
    (run,) = (run for run in offline_runs(done.folder).values() if run.config.get("resume_with") == "")
    assert run.summary["verdict"] == "differs" and "resume_differs" in str(run.summary)


FRAMEWORKS = [
    ("trainer", "--resume_from_checkpoint out/checkpoint-10", [], None),
    ("trainer", "--resume_from_checkpoint", ["--only-model"], "the optimizer's state is empty"),
    ("trainer", "--resume_from_checkpoint", ["--ignore_data_skip"], "the examples of update 6 are those of update 5"),
    ("accelerate", "--resume out/step_5", [], None),
    ("accelerate", "--resume out/step_5", ["--own-schedule"], "the learning rate in update 7"),
    ("lightning", "--ckpt_path out/last.ckpt", [], None),
    ("lightning", "--ckpt_path out/last.ckpt", ["--every", "6"], "the examples of update 7 are those of update 5"),
]


@pytest.mark.parametrize(
    ("name", "words", "flags", "fault"),
    [FRAMEWORKS[0], *(pytest.param(*case, marks=pytest.mark.thorough) for case in FRAMEWORKS[1:])],
)
def test_a_frameworks_own_checkpoints(tmp_path, name, words, flags, fault):
    if name == "lightning" and not importlib.util.find_spec("pytorch_lightning"):
        pytest.skip("pytorch-lightning is not installed")
    shutil.copy(SUPPORT / "scripts" / f"resumes_{name}.py", tmp_path / "train.py")
    (cell,) = audit(tmp_path, f"--resume-with={words}", *TORCHRUN, "train.py", *flags).cells
    assert (cell["verdict"], causes(cell)) == (("differs", ["resume_differs"]) if fault else ("equivalent", []))
    assert not fault or fault in cell["causes"][0]["evidence"]
    assert list(files_in(tmp_path)) == [tmp_path / "train.py"]


@pytest.mark.thorough
def test_a_resume_is_checked_beside_another_command(tmp_path):
    (tmp_path / "old.py").write_text(CASES["correct"].source())
    (tmp_path / "train.py").write_text(agrees(without("schedule")).source())
    options = ["--resume-with", "--resume out/last.pt", "--against", "torchrun --nproc_per_node 1 old.py 16 1"]
    (cell,) = audit(tmp_path, *options, *TORCHRUN, "train.py", "4", "2").cells
    assert causes(cell) == ["resume_differs"] and cell["side_by_side"]


def test_a_resume_on_another_python_is_refused(tmp_path):
    (tmp_path / "train.py").write_text(CASES["correct"].source())
    done = sweepgrad("audit", "--resume-with=", "--set=python=env/bin/python", "python", "train.py", cwd=tmp_path)
    assert done.returncode == 2 and "cannot be checked on another Python" in done.stderr
