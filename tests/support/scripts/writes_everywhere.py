"""Writes, reads back and deletes in the ways that scripts do. It fails if it sees a trace of another run."""

import glob
import logging.handlers
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path


def in_a_spawned_worker():
    Path("new/spawned").write_text(Path("log.txt").read_text())


def mark_worker(number):
    Path(f"new/worker{os.environ['RANK']}").write_text(Path("log.txt").read_text())


def save_and_load(state):
    torch.save(state, "best.pt")
    assert torch.equal(torch.load("best.pt", mmap=True)["weight"], state["weight"])
    save_file(state, "model.safetensors")
    assert torch.equal(load_file("model.safetensors")["weight"], state["weight"])
    if hasattr(torch.jit, "script"):  # Newer releases have dropped TorchScript.
        torch.jit.script(torch.nn.Linear(2, 2)).save("new/traced.pt")
        torch.jit.load("new/traced.pt")
    else:
        torch.save(state, "new/traced.pt")
    np.save("array.npy", np.zeros(3))
    np.load("array.npy", mmap_mode="r+")[0] = 7
    np.load("array.npy").tofile("new/raw")
    np.savetxt("new/table.gz", np.fromfile("new/raw"))
    assert np.loadtxt("new/table.gz").tolist() == [7, 0, 0]
    dist.FileStore("new/store", 2).set("key", "value")
    logging.getLogger("mine").addHandler(logging.handlers.RotatingFileHandler("train.log", maxBytes=1, backupCount=1))
    logging.getLogger("mine").error("a line")
    assert Path("train.log.1").read_text() == "mine"
    with sqlite3.connect("new/runs.db") as database:
        database.execute("create table runs (loss)")


def rotate_checkpoints():
    os.link("best.pt", "new/linked.pt")
    os.symlink("older", "latest")
    os.rename("older", "oldest")
    shutil.copytree("oldest", "older")
    assert Path("latest/best.pt").read_text() == "mine"
    shutil.rmtree("older")
    with contextlib.suppress(RuntimeError):
        torch.save(0, "older/best.pt")
    with tempfile.NamedTemporaryFile(delete=False) as draft:
        torch.save(5, draft.name)
    shutil.move(draft.name, "../beside.pt")
    assert torch.load("../beside.pt") == 5
    assert sorted(glob.glob("*/*.pt")) == ["new/linked.pt", "new/traced.pt", "oldest/best.pt"]


def start_programs():
    subprocess.run(["cp", "./log.txt", "new/copied"], check=True)
    subprocess.run(["touch", "touched"], cwd="new", check=True)
    assert Path("new/copied").read_text() == "mine, and more" and Path("new/touched").exists()
    subprocess.run("cp best.pt train.log && tar czf backup.tgz new/*.pt && rm -r wandb", shell=True, check=True)
    print("before the shell", flush=True)
    subprocess.run("echo from the shell > /dev/stderr", shell=True, check=True)
    subprocess.Popen(["sh", "-c", "sleep 600 & sleep 600"], start_new_session=True)


if __name__ == "__main__":
    import contextlib

    import numpy as np
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import load_file, save_file
    from torch.utils.data import DataLoader, DistributedSampler

    dist.init_process_group("gloo")
    assert Path("best.pt").read_text() == "mine" and not os.path.exists("new")
    assert sorted(glob.glob("**/*.pt", recursive=True)) == ["best.pt", "older/best.pt"]
    dist.barrier()
    torch.manual_seed(0)
    rows, model = torch.randn(32, 4), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    if dist.get_rank() == 0:
        os.mkdir("new")
        with open("log.txt", "a") as log:
            log.write(", and more")
        save_and_load(model.module.state_dict())
        rotate_checkpoints()
        start_programs()
        Path(tempfile.mkdtemp(), "left behind").touch()
        for cache in (Path(torch.hub.get_dir()), Path.home() / ".cache" / "project"):
            cache.mkdir(parents=True, exist_ok=True)
            with open(cache / "runs", "a") as runs:  # Only the first run's file reaches torch's cache.
                runs.write("x")
    dist.barrier()
    assert torch.equal(torch.load("new/linked.pt")["weight"], model.module.weight)
    dcp.save({"rows": rows}, checkpoint_id="sharded")
    dcp.load(loaded := {"rows": torch.zeros(32, 4)}, checkpoint_id="sharded")
    assert torch.equal(loaded["rows"], rows)
    if dist.get_rank() == 1:
        worker = multiprocessing.get_context("spawn").Process(target=in_a_spawned_worker, daemon=True)
        worker.start()
        worker.join()

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    sampler = DistributedSampler(rows)
    for x in DataLoader(rows, int(sys.argv[1]), sampler=sampler, num_workers=1, worker_init_fn=mark_worker):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
