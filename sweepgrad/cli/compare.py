"""`sweepgrad compare A B`: what changed between two sweeps."""

from sweepgrad.cli.parser import Parser
from sweepgrad.folder.reader import Reader
from sweepgrad.folder.store import Store
from sweepgrad.report import terminal


def main(arguments: list[str]) -> int:
    parser = Parser(prog="sweepgrad compare", description="Show what changed between two sweeps.")
    parser.add_argument("folders", nargs=2, metavar="DIR")
    sweeps = [Reader(Store(folder)).results() for folder in parser.parse_args(arguments).folders]
    old, new = ({cell.label: cell.verdict for cell in results.cells} for results in sweeps)
    changed = [label for label in old | new if old.get(label) != new.get(label)]
    for label in changed:
        terminal.say(f"{label}: {old.get(label)} -> {new.get(label)}")
    return int(bool(changed))
