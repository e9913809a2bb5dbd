"""Whatever program a run starts, it sees its own changes and makes none to the user's files."""

import os
import shutil
import subprocess
import sys
import tempfile

import pytest
import sandboxed
from driving import SUPPORT
from file_operations import contents

from sweepgrad.sandbox.kernel import landlock
from sweepgrad.spec import inputs

MINE = ("work/out/best.pt", "work/out/old/a/b/c/d/e/f/model.pt", "work/notes.txt", "scratch/run/last.pt")
NO_LANDLOCK = "from sweepgrad.sandbox.kernel import landlock; landlock.version = lambda: 0"
PYTHON = f"{sys.executable} -c"
# Each runs in a real folder and in a view of an equal one, and must print the same.
COMMANDS = {
    "rotate": "echo new > out/last; rm -rf out/old; cp out/last out/best.pt; tar czf b.tgz out; tar tzf b.tgz | sort",
    "replace a folder": "rm -rf out; mkdir out; cd out; pwd -P; echo x > log; ls -A . ..; cat ../out/log",
    "absolute": 'mv "$PWD/out" "$PWD/../scratch/kept"; rm ../scratch/run/last.pt; cp -a ../scratch/kept ./back',
    "in place": "sed -i s/work/play/ notes.txt; truncate -s 2 out/best.pt; echo more >> ../scratch/run/last.pt",
    "metadata": "chmod -R go-rx out; touch -d 2001-01-01 notes.txt; stat -c '%a' out out/best.pt; date -r notes.txt",
    "links": "ln -s ../scratch/run latest; echo x > latest/last.pt; ln notes.txt hard; echo y >> hard; readlink latest",
    "find": "find . -name '*.pt' -delete; find out -type d -empty -delete",
    "a program of its own": 'printf \'#!/bin/sh\\necho ran > "$(dirname "$0")/x"\' > out/go; chmod +x out/go; out/go',
    "an interpreter of its own": "ln -s /bin/sh sh; printf '#!%s/sh -e\\necho $0 $*' $PWD > go; chmod +x go; ./go a b",
    "newest": "mv out/old out/moved; chmod 600 out/best.pt; find out -mindepth 1 -newer notes.txt",
    "through proc": "echo x > /proc/self/cwd/notes.txt; exec 5< out/best.pt; echo y > /dev/fd/5; cat <(echo z)",
    "temporary": 'cd "$(mktemp -d)"; mkfifo p; (echo a > p &); cat p; mv p q; rm -r "$PWD"; cd "$OLDPWD"',
    "many": "for n in $(seq 2000); do : > out/file-$n; done; ls out | wc -l; rm out/file-1*; ls out|wc -l",
    "descriptor": f"""{PYTHON} 'import os; f = os.open("notes.txt", 0); os.fchmod(f, 0o600); os.utime(f, (5, 5))'""",
    "sqlite": f"""{PYTHON} 'import os, sqlite3; os.remove("notes.txt"); c = sqlite3.connect(":memory:")
c.executescript("attach \\"notes.txt\\" as n; create table n.t (a); insert into n.t values (7)")
print(sqlite3.connect("notes.txt").execute("select a from t").fetchall()); os.remove("notes.txt")'""",
    "mmap": f"""{PYTHON} 'import mmap; f = open("out/best.pt", "r+b"); mmap.mmap(f.fileno(), 0)[0] = 33'""",
    "socket": f"""{PYTHON} 'import os, socket as s; a, b = s.socket(s.AF_UNIX), s.socket(s.AF_UNIX); a.bind("out/s")
a.listen(); b.connect("out/s"); b.send(b"x"); print(a.accept()[0].recv(1)); os.remove("out/s")'""",
}
SHOW = "; cd ..; find work scratch -printf '%p %y %m\\n' | sort"
SHOW += "; find work scratch -type f ! -name '*gz' | sort | xargs -r cat"


def furnish(top):
    for name in MINE:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(name)
    for path in top.rglob("*"):
        os.utime(path, (10**9, 10**9))
    return top / "work"


@pytest.fixture
def work(tmp_path):
    return furnish(tmp_path / "user")


def test_random_operations_act_in_a_view_as_in_a_real_folder_and_change_nothing(tmp_path):
    subprocess.run([sys.executable, SUPPORT / "file_operations.py", tmp_path, "50"], check=True)


@pytest.mark.parametrize("first", ["", NO_LANDLOCK], ids=["landlock", "no landlock"])
@pytest.mark.parametrize("name", COMMANDS)
def test_a_program_acts_as_in_a_real_folder_and_changes_nothing(tmp_path, work, name, first):
    command, before = f"({COMMANDS[name]}){SHOW}", contents(work.parent, stamps=True)
    real = subprocess.check_output(["bash", "-ec", command], cwd=furnish(tmp_path / "real"), text=True)
    ran = sandboxed.run(command, work, tmp_path / "sweep", first=first)
    assert ran.output == real.replace(str(tmp_path / "real"), str(work.parent)) and not ran.held_back
    assert contents(work.parent, stamps=True) == before


@pytest.mark.skipif(not landlock.version(), reason="This kernel has no Landlock.")
def test_landlock_refuses_what_a_faulty_tracer_would_let_past(tmp_path, work):
    faulty = "from sweepgrad.sandbox.files import calls; calls.FileCalls.handlers = lambda self: {}"
    before, command = contents(work.parent, stamps=True), "! rm notes.txt && ! (: > out/best.pt) && ! mv out other"
    assert sandboxed.run(command, work, tmp_path / "sweep", first=faulty).output.count("Permission denied") == 3
    assert contents(work.parent, stamps=True) == before


@pytest.mark.skipif(landlock.version() < landlock.SCOPES_SINCE, reason="This kernel cannot confine signals.")
def test_a_run_cannot_end_a_process_of_the_users(tmp_path, work):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as training:
        sandboxed.run(f"sleep 60 & kill $!; ! kill {training.pid}", work, tmp_path / "sweep")
        assert training.poll() is None


def test_a_write_that_cannot_be_redirected_is_refused_and_named(tmp_path, work):
    os.mkfifo(work / "pipe")
    ran = sandboxed.run("echo x > /dev/null; ! echo stop > pipe", work, tmp_path / "sweep")
    assert ran.held_back.startswith(f"A write was refused: {work}/pipe (a pipe,") and "files=in_place" in ran.held_back


def test_only_a_main_run_writes_in_place(tmp_path, work):
    sandboxed.run("echo replay > notes.txt", work, tmp_path / "sweep", files="in_place", is_replay=True)
    assert (work / "notes.txt").read_text() == "work/notes.txt"
    sandboxed.run("echo main > notes.txt", work, tmp_path / "sweep", files="in_place")
    assert (work / "notes.txt").read_text() == "main\n"


def test_temporary_files_go_and_named_ones_are_kept_in_the_cell(tmp_path, work):
    (temporary := tmp_path / "tmp").mkdir()
    command = "mktemp; mkdir $TMPDIR/out; echo x > $TMPDIR/out/log; echo y > /dev/shm/sweepgrad-test; ls -A $TMPDIR"
    ran = sandboxed.run(command, work, tmp_path / "sweep", env={"TMPDIR": str(temporary)})
    assert (
        ".sweepgrad" not in ran.output and not os.listdir(temporary) and not os.path.exists("/dev/shm/sweepgrad-test")
    )
    kept = ran.cell / "files-elsewhere" / temporary.relative_to("/")
    assert os.listdir(kept) == ["out"] and (kept / "out/log").read_text() == "x\n"


@pytest.mark.parametrize("disk", [None, "/dev/shm"])
def test_a_large_file_that_is_only_read_is_copied_once_and_a_write_to_it_stays_in_its_run(work, disk):
    (work / "tokens.bin").write_bytes(b"a" * 2**21)
    opened = (
        'import mmap, os; f = open("tokens.bin", "r+b"); m = mmap.mmap(f.fileno(), 0); print(m[0], os.fstat(3).st_ino)'
    )
    with tempfile.TemporaryDirectory(dir=disk) as folder:
        first, second, writing, after = (
            sandboxed.run(f"{PYTHON} '{opened}; {more}'", work, folder) for more in ("", "", "m[0] = 98", "")
        )
        assert first.output == second.output == writing.output and after.output.startswith("97 ")
        assert not (after.cell / "files").exists() and (work / "tokens.bin").read_bytes() == b"a" * 2**21


def test_a_copy_never_fills_the_disk(tmp_path, work):
    with open(work / "tokens.bin", "wb") as file:
        file.truncate(shutil.disk_usage(tmp_path).free)  # It is sparse, and takes no room.
    no_clones = "from sweepgrad.sandbox.files import copies; copies._clone = lambda *_: False"  # XFS needs no room.
    ran = sandboxed.run("! echo x >> tokens.bin", work, tmp_path / "sweep", first=no_clones)
    assert "tokens.bin (the disk has no room" in ran.held_back and not list(ran.cell.rglob("*.*"))


@pytest.mark.parametrize("variable", ["HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "XDG_CACHE_HOME"])
def test_downloads_reach_a_cache_that_also_holds_the_users_runs_and_nothing_else_does(tmp_path, work, variable):
    scratch = work.parent / "scratch"
    (scratch / "hub/models--old/blobs").mkdir(parents=True)
    (scratch / "hub/models--old/blobs/1").write_text("kept")
    command = """cd ../scratch; echo x | tee run/last.pt run/new.pt hub/models--old/blobs/1 hub/models--old/blobs/2
        rm -r run; cd hub; mkdir -p models--new/{blobs,snapshots/0}; cd models--new
        echo weights | tee blobs/3 blobs/4.incomplete snapshots/0/tuned.pt; ln -s ../../blobs/3 snapshots/0/model"""
    before, env = contents(scratch), {variable: str(scratch)}
    sandboxed.run(command, work, tmp_path / "sweep", env=env, is_replay=True)
    assert contents(scratch) == before
    sandboxed.run(command, work, tmp_path / "sweep", env=env)
    after = contents(scratch)
    new = sorted(
        os.path.relpath(path, scratch / "hub") for path in after.keys() - before.keys() if os.path.isfile(path)
    )
    assert new == ["models--new/blobs/3", "models--new/snapshots/0/model", "models--old/blobs/2"]
    assert after.items() >= before.items()


@pytest.mark.parametrize(
    ("change", "is_stale"),
    [
        ("echo bug > conf/base.yaml", True),
        ("echo other > ../scratch/run/last.pt", True),
        ("rm notes.txt", True),
        ("echo lr: 1 > override.yaml", True),
        ("touch data/2.jpg", True),
        ("rm USE_SUM", True),
        ("echo longer > out/old/a/b/c/d/e/f/model.pt", True),
        ("touch ../scratch/resume.pt", True),
        ("ln -sfn b.yaml conf/chosen", True),
        ("touch conf/base.yaml notes.txt; echo x | tee unrelated.py out/best.pt data/.swap", False),
        ("mv ../work ../moved", False),
        ("mv ../work ../moved; echo bug > conf/base.yaml", True),
    ],
)
def test_a_result_is_stale_once_anything_that_the_run_looked_at_has_changed(
    tmp_path, work, monkeypatch, change, is_stale
):
    setup = (
        "mkdir conf data; echo a | tee conf/{base,a}.yaml data/1.jpg; echo b > conf/b.yaml; ln -s a.yaml conf/chosen"
    )
    subprocess.run(["bash", "-c", setup], cwd=work, check=True)
    reads = (
        f"cat conf/base.yaml conf/chosen notes.txt {work.parent}/scratch/run/last.pt data/*; ! test -e override.yaml"
    )
    (work / "USE_SUM").touch()
    reads += "; test -e USE_SUM; stat out/old/a/b/c/d/e/f/model.pt; ! test -e ../scratch/resume.pt"
    stamps = sandboxed.run(f"echo x > out/best.pt; cat out/best.pt; {reads}", work, tmp_path / "sweep").inputs
    monkeypatch.chdir(work)
    assert not inputs.changed(stamps, {})
    subprocess.run(["bash", "-ec", change], check=True)
    assert inputs.changed(stamps, {}) == is_stale
    if work.exists():  # as when the sweep is run again from another folder
        monkeypatch.chdir(tmp_path)
        assert inputs.changed(stamps, {}) == is_stale


def test_a_librarys_own_settings_count_and_so_do_variables_that_a_shell_script_names(tmp_path, work, monkeypatch):
    (settings := tmp_path / "site-packages" / "mine" / "default.yaml").parent.mkdir(parents=True)
    settings.write_text("bug: false")
    (work / "prepare.sh").write_text(f"cat {settings}; echo ${{SWEEPGRAD_TEST_SPLIT}}")
    stamps = sandboxed.run(
        "sh prepare.sh", work, tmp_path / "sweep", env={"PYTHONPATH": str(settings.parents[1])}
    ).inputs
    assert not inputs.changed(stamps, {})
    with monkeypatch.context() as patch:
        patch.setenv("SWEEPGRAD_TEST_SPLIT", "test")
        assert inputs.changed(stamps, {})
    settings.write_text("bug: true")
    assert inputs.changed(stamps, {})


def test_only_whole_downloads_reach_a_cache_and_a_checkpoint_under_a_caches_name_is_none(tmp_path, work):
    (home := tmp_path / "home").mkdir()
    command = """mkdir -p ~/.cache/{whisper,torch_extensions/op} out/models--resnet runs/1.0.0/0123456789abcdef0123
        touch ~/.cache/{whisper/base.pt,torch_extensions/op/lock} out/models--resnet/last.pt runs/1.0.0/*/ ./runs/x
        for run in runs/1.0.0/*; do touch $run/last.pt; done"""
    before, env = contents(work), {"HOME": str(home), "XDG_CACHE_HOME": ""}
    sandboxed.run(f"{command}; exit 1", work, tmp_path / "sweep", env=env, status=1)
    assert not os.listdir(home)
    sandboxed.run(command, work, tmp_path / "sweep", env=env)
    assert [path.name for path in home.rglob("*") if path.is_file()] == ["base.pt"] and contents(work) == before


@pytest.mark.parametrize("files", [50, 2000], ids=["small", "huge"])
def test_a_write_to_a_folder_leaves_the_order_of_its_entries(tmp_path, work, files):
    for number in range(files):
        (work / f"out/{number:0200}").touch()
    command = "ls -U out; echo; echo x | tee out/cache > out/best.pt; ls -U out; echo; rm out/best.pt; ls -U out"
    before, added, removed = map(str.split, sandboxed.run(command, work, tmp_path / "sweep").output.split("\n\n"))
    assert added in (["cache", *before], [*before, "cache"])
    assert removed == [*(name for name in before if name != "best.pt"), "cache"]
