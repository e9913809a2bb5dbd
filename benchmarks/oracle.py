"""Holds sweepgrad's verdicts on generated training loops against what training them to the end shows.

Each seed gives one loop: a correct script with random edits. Its truth is whether, in float64 and without sweepgrad,
its ranks end with the weights of one process. The exit status is 1 on any false verdict, or if more than 5% of the
loops are inconclusive or fail. The parts are in tests/oracle.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "oracle"))

from generated_loops import LAYOUTS
from loop_audits import audit
from loop_truth import loop_and_truth
from oracle_report import Outcome, passes, report

STARTED = time.monotonic()


def progress(text: str) -> None:
    print(f"{time.monotonic() - STARTED:5.0f} s  {text}", file=sys.stderr, flush=True)


def judge(seeds: list[int], folder: Path) -> list[Outcome]:
    progress(f"finding the truth about {len(seeds)} loops, in {folder}")
    (folder / "scripts").mkdir(parents=True, exist_ok=True)
    loops, truths = {}, {}
    for seed in seeds:
        script = folder / "scripts" / f"loop_{seed}.py"
        loops[script], truths[script] = loop_and_truth(seed, folder / "truths")
        script.write_text(loops[script].source)

    cells = {}
    for layout in LAYOUTS:
        scripts = [script for script, loop in loops.items() if loop.layout == layout]
        if scripts:
            progress(f"auditing {len(scripts)} in the layout {layout} (ranks x micro-batches)")
            cells |= audit(scripts, layout, folder / "audits" / str(layout))
    progress("done")
    return [Outcome(loop, truths[script], script, cells[script]) for script, loop in loops.items()]


def seed_list(text: str) -> list[int]:
    return [int(seed) for seed in text.split(",")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300, help="the number of loops (300)")
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="the first seed (0)")
    parser.add_argument("--only", type=seed_list, metavar="SEED,...", help="these seeds, and no others")
    parser.add_argument("--dir", type=Path, metavar="FOLDER", help="keeps scripts and truths for the next run")
    arguments = parser.parse_args()
    if arguments.count < 1:
        parser.error("--count must be at least 1")

    seeds = arguments.only or list(range(arguments.first, arguments.first + arguments.count))
    folder = (arguments.dir or Path(tempfile.mkdtemp(prefix="oracle-"))).resolve()
    outcomes = judge(seeds, folder)
    (folder / "outcomes.json").write_text(json.dumps([outcome.to_json() for outcome in outcomes], indent=1))
    print(report(outcomes))
    return 0 if passes(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
