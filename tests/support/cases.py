"""Scripts and tasks with a known answer.

A case is one file under tests/causes/scripts or tests/causes/tasks. Comments at its top hold the answer:

    # keys: amp=fp16                     overrides of the usual layout, below
    # expect: differs gradient_scale     the verdict, and every cause in order
    # expect: differs ... if amp=fp16    only for those cells; the first line that fits a cell counts
    # says: some words                   must stand in the evidence, a fix, the reason or a note
    # has: effective_batch=16            fields of the result, as JSON

A line of code that ends in `# <- the fault` must be the site of the first cause.
"""

import ast
import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from driving import ROOT, Sweep, causes, sweep_arguments, sweepgrad

from sweepgrad.analysis.verdicts import Verdicts
from sweepgrad.folder.store import Store

HOME = ROOT / "tests" / "causes"
LAYOUTS = {
    "scripts": "world_size=2 accum_steps=2 effective_batch=16",
    "tasks": "world_size=2 accum_steps=2 effective_batch=24 steps=3 amp=fp32,fp16",
}
RECIPES = ("effective_batch", "clip_before_sync", "batch_dependent")


def _pairs(text):
    return dict(word.split("=", 1) for word in text.split())


@dataclass(frozen=True)
class Case:
    path: Path

    def __str__(self):
        return f"{self.kind}/{self.path.stem}"

    @property
    def kind(self):
        return self.path.parent.name

    def header(self, name):
        return re.findall(rf"^# {name}: (.*)$", self.path.read_text(), re.MULTILINE)

    @property
    def keys(self):
        return _pairs(" ".join([LAYOUTS[self.kind], *self.header("keys")]))

    @property
    def subject(self):
        """The value of script= or task=, from the case's own folder."""
        if self.kind == "tasks":
            return self.path.name
        return f"{self.path.name} {{micro_batch}} {{accum_steps}}" + (" {amp}" if "amp" in self.keys else "")

    @property
    def traits(self):
        """What it imports, its attributes and keyword arguments, its keys and its answers."""
        fields = {ast.alias: "name", ast.Attribute: "attr", ast.keyword: "arg"}
        nodes = (node for node in ast.walk(ast.parse(self.path.read_text())) if type(node) in fields)
        names = {(type(node), getattr(node, fields[type(node)])) for node in nodes}
        return names | set(self.keys.items()) | {("expect", line) for line in self.header("expect")}

    def expected(self, config):
        for line in self.header("expect"):
            answer, _, condition = line.partition(" if ")
            if all(str(config[key]) in values.split(",") for key, values in _pairs(condition).items()):
                verdict, *named = answer.split()
                return verdict, named
        raise AssertionError(f"{self} expects nothing of {config}")

    def check(self, cells):
        assert cells
        for cell in cells:
            assert (cell["verdict"], causes(cell)) == self.expected(cell["config"]), cell
            texts = [f"{cause['evidence']} {cause['fix']}" for cause in cell["causes"]]
            text = " ".join([*texts, cell["reason"] or "", *cell["unjudged"], *cell["notes"]])
            assert [words for words in self.header("says") if words not in text] == [], text
            if cell["verdict"] == self.expected(cells[-1]["config"])[0]:
                for name, value in _pairs(" ".join(self.header("has"))).items():
                    assert cell[name] == json.loads(value), name
            for number, line in enumerate(self.path.read_text().splitlines(), 1):
                if line.endswith("# <- the fault"):
                    assert cell["causes"][0]["site"] == f"{self.path.name}:{number}"
                    assert cell["causes"][0]["lines"][0]["text"] == line.strip()
                    assert f"({self.path.name}:{number})" in cell["causes"][0]["evidence"]
            self._check_figures(cell)

    def _check_figures(self, cell):
        assert (cell["first_step"] is None) == (not cell["causes"])
        assert all(cause["kind"] == ("recipe" if cause["id"] in RECIPES else "bug") for cause in cell["causes"])
        if cell["verdict"] == "equivalent" and cell["reference"] != cell["id"]:
            assert cell["grad_error"] <= cell["tolerance"]
            assert self.kind == "scripts" or cell["tolerance"] < (1e-4 if cell["config"]["amp"] == "fp32" else 0.05)
            assert {check["answer"] for check in cell["checks"]} <= {"agrees", "does not apply"} or cell["unjudged"]
        elif cell["verdict"] == "differs":  # It never shows the figures of a comparison that it passed.
            assert cell["grad_error"] is None or cell["grad_error"] > cell["tolerance"]
            assert "differs" in [check["answer"] for check in cell["checks"]]

    def cells_in(self, done):
        return [cell for cell in done.cells if self.subject in (cell["config"]["script"], cell["config"]["task"])]


def every(kind):
    found = (Case(path) for path in sorted((HOME / kind).glob("*.py")))
    return [case for case in found if case.header("expect")]


def named(name):
    return Case(HOME / f"{name}.py")


def covering(cases):
    """A few that together have every import and answer that any has, and every other trait that three share.

    None of them compiles, which takes a minute; test_fsdp_and_compile.py does.
    """
    left = {case: case.traits for case in cases if "compile" not in case.keys}
    cases = list(left)
    uses = Counter(trait for traits in left.values() for trait in traits)
    rare = {trait for trait, count in uses.items() if count < 3 and trait[0] not in (ast.alias, "expect")}
    left = {case: traits - rare for case, traits in left.items()}
    while any(left.values()):
        covered = left.pop(max(left, key=lambda case: len(left[case])))
        left = {case: traits - covered for case, traits in left.items()}
    return [case for case in cases if case not in left]


def run(cases, folder):
    """One sweep of cases that are of one kind and have the same keys."""
    first = cases[0]
    subjects = first.kind.removesuffix("s") + "=" + ",".join(f'"{case.subject}"' for case in cases)
    keys = (f"{key}={value}" for key, value in first.keys.items())
    done = sweepgrad(*sweep_arguments(folder, subjects, *keys), cwd=first.path.parent, timeout=1200)
    assert (folder / "results.json").exists(), done.stdout + done.stderr


@dataclass(frozen=True)
class Ran:
    """A case, and the sweep that it was a part of."""

    case: Case
    folder: Path

    @property
    def cells(self):
        return self.case.cells_in(Sweep(self.folder))

    def judged_again(self):
        """In this process, from the ledgers. Nothing is written."""
        store = Store(self.folder)
        verdicts, found = Verdicts(store, store.plan()), []
        for cell in self.cells:
            reference = store.cell(cell["reference"]).record() if cell["reference"] else None
            found.append(cell | (verdicts.anew(cell["id"], reference) if cell["checks"] else {}))
        return found
