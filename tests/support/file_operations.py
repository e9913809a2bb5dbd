"""Random file operations, run on real folders and in a view of equal ones. `python file_operations.py ROOT SEEDS`."""

import errno
import glob
import json
import os
import random
import shutil
import stat
import sys
from pathlib import Path

import sandboxed

from sweepgrad.sandbox import aftermath

STEPS = 60
NAMES = ("a", "b", "c")


def furnish(top):
    """The user's files: some in the working directory, some beside it, with links in both directions."""
    for folder in ("work/a/a", "work/a/b", "work/b", "data/a"):
        (top / folder).mkdir(parents=True)
    for name in ("work/c", "work/a/c", "work/a/a/a", "work/b/b", "data/b", "data/a/a"):
        (top / name).write_text(f"mine {name}")
    for name, target in (("work/b/a", "../../data"), ("work/b/c", top / "data/b"), ("data/c", "../work/a")):
        (top / name).symlink_to(target)


def contents(top, stamps=False):
    found = {}
    for parent, folders, names in os.walk(top):
        for path in (Path(parent, name) for name in folders + names):
            status = path.lstat()
            held = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_text("latin-1")
            found[str(path)] = [status.st_mode, held, *([status.st_mtime_ns, status.st_ctime_ns] if stamps else [])]
    return found


def write(path, mode):
    with open(path, mode) as file:
        file.write(mode)


def describe(status):
    return [status.st_mode, stat.S_ISREG(status.st_mode) and [status.st_size, status.st_mtime == 5]]


def by_descriptor(folder, act):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        return act(descriptor)
    finally:
        os.close(descriptor)


def visit(folder, name):
    before = os.getcwd()
    os.chdir(folder)
    try:
        write(name, "a")
        return [os.getcwd(), sorted(os.listdir())]
    finally:
        os.chdir(before)


OPERATIONS = {
    **{f"open {mode}": lambda p, q, n, mode=mode: write(p, mode) for mode in ("w", "a", "x", "r+")},
    "read": lambda p, q, n: Path(p).read_text(),
    "truncate": lambda p, q, n: os.truncate(p, 2),
    "touch": lambda p, q, n: Path(p).touch(),
    "utime": lambda p, q, n: os.utime(p, (5, 5)),
    "chmod": lambda p, q, n: os.chmod(p, 0o750),
    "fchmod": lambda p, q, n: by_descriptor(p, lambda fd: os.fchmod(fd, 0o710)),
    "mkdir": lambda p, q, n: os.mkdir(p),
    "makedirs": lambda p, q, n: os.makedirs(p, exist_ok=True),
    "remove": lambda p, q, n: os.remove(p),
    "rmdir": lambda p, q, n: os.rmdir(p),
    "rmtree": lambda p, q, n: shutil.rmtree(p),
    "rename": lambda p, q, n: os.rename(p, q),
    "replace": lambda p, q, n: os.replace(os.fsencode(p), os.fsencode(q)),
    "link": lambda p, q, n: os.link(p, q),
    "symlink": lambda p, q, n: os.symlink(os.path.abspath(p), q),
    "symlink nearby": lambda p, q, n: os.symlink(n, q),
    "copy": lambda p, q, n: shutil.copy2(p, q),
    "stat": lambda p, q, n: describe(os.stat(p)),
    "lstat": lambda p, q, n: describe(os.lstat(p)),
    "access": lambda p, q, n: [os.access(p, os.W_OK), os.path.lexists(p), os.path.isdir(p + "/")],
    "realpath": lambda p, q, n: os.path.realpath(p),
    "listdir": lambda p, q, n: sorted(os.listdir(p)),
    "scandir": lambda p, q, n: sorted([e.path, e.is_dir(), e.is_file(), e.is_symlink()] for e in os.scandir(p)),
    "glob": lambda p, q, n: sorted(glob.glob(f"*/*/{n}")),
    "chdir": lambda p, q, n: visit(p, n),
    "mkdir at": lambda p, q, n: by_descriptor(p, lambda fd: os.mkdir(n, dir_fd=fd)),
    "unlink at": lambda p, q, n: by_descriptor(p, lambda fd: os.unlink(n, dir_fd=fd)),
    "rename at": lambda p, q, n: by_descriptor(p, lambda fd: os.rename(n, q, src_dir_fd=fd)),
}


def play(top, seed):
    """What each operation returned or raised, and the files at the end."""
    draw, log = random.Random(seed), []

    def path():
        start = draw.choice(["", "", "./", f"{top}/work/", "../data/", f"{top}/data/"])
        return start + "/".join(draw.choices(NAMES, k=draw.choice([1, 1, 2, 2, 3])))

    for _ in range(STEPS):
        name, arguments = draw.choice(list(OPERATIONS)), (path(), path(), draw.choice(NAMES))
        try:
            result = OPERATIONS[name](*arguments)
        except OSError as error:
            result = [errno.errorcode.get(error.errno), name != "utime" and str(error.filename)]  # utime names none
        log.append([name, *arguments, result])
    return json.loads(json.dumps([*log, contents(top)]).replace(str(top.parents[3]), "TOP"))


def in_a_child(top, seed, view):
    reading, writing = os.pipe()
    os.chdir(top / "work")
    sandbox = view and sandboxed.sandbox(view, is_replay=True)
    if (pid := os.fork()) == 0:
        if sandbox:
            sandbox.enter(0)
        with open(writing, "w") as file:
            json.dump(play(top, seed), file)
        os._exit(0)
    os.close(writing)
    with open(reading) as file:
        log = json.load(file)
    os.waitpid(pid, 0)
    if sandbox:
        aftermath.clear(sandbox)
    return log


if __name__ == "__main__":
    for seed in range(int(sys.argv[2])):
        # Deep down, because a relative link that is moved may lead upwards.
        plain, viewed, cell = (Path(sys.argv[1], str(seed), name, *"abcd") for name in ("real", "view", "cell"))
        furnish(plain)
        furnish(viewed)
        before = contents(viewed, stamps=True)
        for expected, found in zip(in_a_child(plain, seed, None), in_a_child(viewed, seed, cell), strict=True):
            assert expected == found, f"seed {seed}:\n{expected}\n{found}"
        assert contents(viewed, stamps=True) == before, f"seed {seed} changed the user's files"
