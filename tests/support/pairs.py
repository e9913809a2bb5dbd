"""The pairs of commands in tests/against/pairs.toml, which gives their form."""

import tomllib

from driving import ROOT

HOME = ROOT / "tests" / "against"
PAIRS = tomllib.loads((HOME / "pairs.toml").read_text())
BASES = PAIRS.pop("bases")


def write(name, folder):
    """Writes old.py and new.py there, and returns their commands."""
    pair, base = PAIRS[name], BASES[PAIRS[name]["of"]]
    for side, script in zip(("old", "new"), pair.get("scripts", base["scripts"]), strict=True):
        source = (HOME / "scripts" / script).read_text()
        for text, replacement in (pair.get("both", {}) | pair.get(side, {})).items():
            line = next(line for line in source.splitlines() if text in line)
            source = source.replace(text, replacement.replace("\n", "\n" + line.removesuffix(line.lstrip())))
        (folder / f"{side}.py").write_text(source)
    return pair.get("commands", base["commands"])
