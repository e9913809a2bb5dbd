"""`sweepgrad tune` on the text task, against a sweep over the whole space that it searches.

The aim: a layout within 10% of the grid's best, in at most a third of its time. The winner and the grid's leaders are
then timed again alone and in turn, since the fastest of many timings is flattered by its luck.

    python benchmarks/search.py                   with torch.compile, which makes the grid take 20 minutes
    python benchmarks/search.py compile=false     KEY=VALUE goes to both, and replaces that axis
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from timing import SWEEPGRAD, python

import sweepgrad
from sweepgrad.report.speed import with_loading

AXES = {
    "world_size": "1,2",
    "accum_steps": "1,2,4",
    "amp": "fp32,bf16,fp16",
    "sync": "last,every",
    "parallel": "ddp,fsdp",
    "compile": "false,true",
}
WITHIN, SHARE_OF_THE_TIME = 0.1, 1 / 3


def typed(settings: dict) -> list[str]:
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()]


def layout_of(settings: dict) -> str:
    """A single micro-batch is also the last, so `sync` then makes no other layout, and only the noise would differ."""
    own = {key: settings[key] for key in AXES}
    return " ".join(typed(own | {"sync": "last"} if own["accum_steps"] == 1 else own))


def run(folder: Path, command: str, *overrides: str) -> float:
    """Each gets an empty cache of compiled code, or the later one would start ahead."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder.with_name(f"inductor-{folder.name.partition('-')[0]}"))
    return python(*SWEEPGRAD, command, *overrides, f"hydra.sweep.dir={folder}", cwd=folder.parent).seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--leaders", type=int, default=3, help="of the grid, to time again")
    parser.add_argument("--rounds", type=int, default=9, help="of timing them again")
    given = parser.parse_intermixed_args()
    keys = {"task": "text"} | AXES | dict(line.split("=", 1) for line in given.overrides)

    with tempfile.TemporaryDirectory() as scratch:
        search_s = run(Path(scratch, "search"), "tune", *typed(keys))
        found = sweepgrad.Tuning.load(Path(scratch, "search"))
        print(found, flush=True)
        grid_s = run(Path(scratch, "grid"), "-m", *typed(keys))
        cells = sweepgrad.load(Path(scratch, "grid")).cells
        leaders = sorted((cell for cell in cells if cell.verdict == "equivalent"), key=with_loading, reverse=True)

        layouts = list(dict.fromkeys(layout_of(cell.config) for cell in leaders))[: given.leaders]
        speeds = {layout: [] for layout in [layout_of(found.best.settings), *layouts]}
        for turn in range(given.rounds):
            for place, (layout, own) in enumerate(speeds.items()):
                folder = Path(scratch, f"grid-again-{turn}-{place}")
                run(folder, "-m", *typed(keys), *layout.split(), "reference=none", "probe=false", "wandb=disabled")
                own.append(with_loading(sweepgrad.load(folder).cells[0]))

    medians = [statistics.median(own) for own in speeds.values()]
    print(f"\nSamples/s with loading, as the median and range of {given.rounds}. The search's winner is first.")
    for (layout, own), median in zip(speeds.items(), medians, strict=True):
        print(f"  {median:8,.0f} ({min(own):,.0f} to {max(own):,.0f})  {layout}")
    behind, share = 1 - medians[0] / max(medians), search_s / grid_s
    print(f"The winner is {behind:.1%} behind the best; the aim is at most {WITHIN:.0%}.")
    print(
        f"The search took {search_s:.0f} s, and the grid of {len(cells)} cells {grid_s:.0f} s: {share:.2f} of its time."
    )
    return int(behind > WITHIN or share > SHARE_OF_THE_TIME)


if __name__ == "__main__":
    sys.exit(main())
