"""What keeping a script from the user's files costs an audit: python benchmarks/sandbox.py [CASE...]"""

import contextlib
import os
import statistics
import sys
import tempfile
import threading
from pathlib import Path

from timing import SWEEPGRAD, cells, python

REPEATS, FILES, MEBIBYTES = 3, 10**6, 200
SCRIPT = """
import sys, numpy as np, torch
{data}
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 1e-6)

class Rows(torch.utils.data.Dataset):
    def __len__(self): return 6400
    def __getitem__(self, index): return torch.tensor(list(row(index)), dtype=torch.float32) + index / 100

sampler = torch.utils.data.DistributedSampler(Rows())
for rows in torch.utils.data.DataLoader(Rows(), int(sys.argv[1]), sampler=sampler):
    model(rows).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    open("log.txt", "a").write("a step")
"""
DATA = {
    "empty": "row = lambda index: range(8)",
    "million": "row = lambda index: range(8)",
    "opening": "row = lambda index: open(f'data/{index // 1000}/{index}', 'rb').read()",
    "memmap": "tokens = np.memmap('tokens.bin'); row = lambda index: tokens[index : index + 8]",
}


def furnish(folder: Path, case: str) -> None:
    (folder / "train.py").write_text(SCRIPT.format(data=DATA[case]))
    for index in range({"million": FILES, "opening": 6400}.get(case, 0)):
        if index % 1000 == 0:
            (folder / "data" / str(index // 1000)).mkdir(parents=True)
        (folder / "data" / str(index // 1000) / str(index)).write_bytes(b"" if case == "million" else bytes(8))
    if case == "memmap":
        (folder / "tokens.bin").write_bytes(os.urandom(MEBIBYTES * 2**20))


def audit(folder: Path, name: str) -> tuple[float, float]:
    """Its seconds, and the most MiB that the sweep's folder held."""
    done, sizes = threading.Event(), [0]

    def measure() -> None:
        while not done.wait(0.2):
            with contextlib.suppress(OSError):  # A file has just gone.
                sizes.append(sum(path.stat().st_size for path in (folder / name).rglob("*")))

    threading.Thread(target=measure, daemon=True).start()
    options = ["--world-size=2", "--set=effective_batch=64", "--set=wandb.mode=disabled", "--dir", name]
    timed = python(*SWEEPGRAD, "audit", *options, "train.py", "{micro_batch}", cwd=folder)
    done.set()
    assert cells(folder / name)[0]["verdict"] == "equivalent", timed.output
    return timed.seconds, max(sizes) / 2**20


if __name__ == "__main__":
    for case in sys.argv[1:] or DATA:
        with tempfile.TemporaryDirectory() as name:
            furnish(Path(name), case)
            seconds, sizes = zip(*(audit(Path(name), f"sweep{number}") for number in range(REPEATS)), strict=True)
        print(f"{case}: {statistics.median(seconds):.1f} s, at most {max(sizes):.0f} MiB", flush=True)
