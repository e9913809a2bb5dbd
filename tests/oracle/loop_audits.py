"""Audits generated scripts from sweepgrad's command line, in one sweep for each layout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from correct_loops import UPDATE_SIZE
from generated_loops import Layout

HANG_TIMEOUT_S = 60  # Each script is known to end, in about a second.


def audit(scripts: list[Path], layout: Layout, folder: Path) -> dict[Path, dict]:
    """Each script's cell of results.json. The scripts lie side by side, and the sweep's folder is made anew."""
    if folder.exists():
        shutil.rmtree(folder)  # sweepgrad would resume it, with its old verdicts.
    commands = {f"{script.name} {{micro_batch}} {{accum_steps}}": script for script in scripts}
    keys = {
        "script": ",".join(f'"{command}"' for command in commands),
        "world_size": layout.world_size,
        "accum_steps": layout.accum_steps,
        "effective_batch": UPDATE_SIZE,
        "device": "cpu",
        "hang_timeout_s": HANG_TIMEOUT_S,
        "wandb.mode": "disabled",
        "hydra.sweep.dir": f'"{folder}"',
    }
    sweep = [sys.executable, "-m", "sweepgrad", "-m", *(f"{key}={value}" for key, value in keys.items())]
    done = subprocess.run(sweep, cwd=scripts[0].parent, capture_output=True, text=True, check=False)
    results = folder / "results.json"
    if not results.exists():
        raise RuntimeError(f"The sweep of {layout} gave no results:\n{done.stdout}{done.stderr}")
    return {commands[cell["config"]["script"]]: cell for cell in json.loads(results.read_text())["cells"]}
