"""A quick part of benchmarks/oracle.py: no verdict may contradict what training a loop to its end shows."""

import itertools
import json
import subprocess
import sys

from driving import ROOT
from generated_loops import Layout, candidates
from oracle_report import FALSE_VERDICTS

LOOPS = 12
LAYOUT = Layout(2, 2)  # One alone, since each further layout costs a sweep's start.


def test_no_verdict_is_false(tmp_path):
    in_layout = (seed for seed in itertools.count() if next(candidates(seed)).layout == LAYOUT)
    seeds = ",".join(map(str, itertools.islice(in_layout, LOOPS)))
    command = [sys.executable, ROOT / "benchmarks" / "oracle.py", "--only", seeds, "--dir", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)
    assert (tmp_path / "outcomes.json").exists(), done.stderr

    outcomes = json.loads((tmp_path / "outcomes.json").read_text())
    assert [outcome["seed"] for outcome in outcomes if outcome["kind"] in FALSE_VERDICTS] == [], done.stdout
    # Both truths occur and are recognised, so a judge that never answers does not pass.
    assert {outcome["truth"] for outcome in outcomes if outcome["kind"] == "right"} == {"same", "differs"}, done.stdout
