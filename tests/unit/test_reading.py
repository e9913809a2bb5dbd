"""How a pasted command's layout is read. A function stands in for the script's short runs."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from sweepgrad.command import read
from sweepgrad.command.settings import Option
from sweepgrad.spec import rewrites
from sweepgrad.spec.cell import Cell
from sweepgrad.spec.launchers import LocalKeys
from sweepgrad.spec.request import Options, Request


@dataclass
class Look:
    sizes: list
    window: int
    examples: int
    precision: str | None
    files: list
    updates: bool = True
    options: list = field(default_factory=list)
    trouble: None = None
    peers: int = 1

    def holds_as_many_as(self, other):
        return self.examples == other.examples


class Looks(list):
    """`layout` takes the ranks and the numbers in the arguments and the script, and gives micro-batch and backwards."""

    def __init__(self, layout, precision, options):
        self.layout, self.precision, self.options = layout, precision, options
        self.main_runs = []

    def stands_for(self, look, cell):
        self.main_runs.append(cell)

    def at(self, cell, whole):
        self.append(cell)
        path = Path("t.py").resolve()
        text = rewrites.edited(cell.rewrites()).get(path, path.read_bytes()).decode()
        numbers = re.findall(r"(?<![\w.])\d+\b(?!\.)", f"{' '.join(cell.command())} {text}")
        size, window = self.layout(cell.world_size, *map(int, numbers))
        return Look([size], window, size * window * cell.world_size, self.precision, [path], options=self.options)


@pytest.fixture
def reading(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path))

    def reading(arguments, layout, code="", precision=None, launcher="torchrun --nproc_per_node 2", options=(), **keys):
        (tmp_path / "t.py").write_text(code)
        cells, said = [Cell.read({"script": f"{launcher} t.py {arguments}", **keys})], []
        request = Request(cells, Options(), LocalKeys(), tmp_path, "")
        reading.looks = Looks(layout, precision, options)
        (cell,) = read(request, reading.looks, lambda: 0, said.append).cells
        return cell, said[-1]

    return reading


def arguments(cell):
    return " ".join(cell.command()[1:])


@pytest.mark.parametrize(
    ("typed", "layout", "accum_steps", "batch", "twin"),
    [
        ("--batch_size 8 --accum 4", lambda ranks, b, a: (b, a), 4, 64, "--batch_size 64 --accum 1"),
        ("--bs=8 --grad_accum=4", lambda ranks, b, a: (b, a // ranks), 2, 32, "--bs=32 --grad_accum=1"),
        ("--bs=8 --grad_accum=2", lambda ranks, b, a: (b, a // ranks), 1, 16, "--bs=16 --grad_accum=1"),
        ("-b 32 --update-freq 2", lambda ranks, b, a: (b // ranks, a), 2, 64, "-b 64 --update-freq 1"),
        ("a.batch=32 +t.accum=4", lambda ranks, b, a: (b // a // ranks, a), 4, 32, "a.batch=32 +t.accum=1"),
        ("--gbs 64 --mbs 8", lambda ranks, g, m: (m, g // m // ranks), 4, 64, "--gbs 64 --mbs 64"),
        ("--gbs 64 --mbs 32", lambda ranks, g, m: (m, g // m // ranks), 1, 64, "--gbs 64 --mbs 64"),
        ("--eval_batch 8 --batch 8 --gpus 2", lambda r, e, b, g: (b, 1), 1, 16, "--eval_batch 8 --batch 16 --gpus 1"),
        ("4 4 4", lambda ranks, epochs, b, a: (b, a), 4, 32, "4 32 1"),
        ("--batch 8 --acc 4", lambda ranks, b, a: (b, a), 4, 64, "--batch 64 --acc 1"),
        ("--depth 4 --n_sub 4 --rows 8", lambda r, d, a, b: (b, a), 4, 64, "--depth 4 --n_sub 1 --rows 64"),
        ("width=8 rows=8 k=4", lambda ranks, w, b, a: (b, a), 4, 64, "width=8 rows=64 k=1"),
        ("--total 64 --rows 8", lambda ranks, g, m: (m, g // m // ranks), 4, 64, "--total 64 --rows 64"),
        # The first number is not what makes it accumulate, though the twin would hold the same examples.
        ("2 --batch 32 2", lambda ranks, epochs, b, a: (b // a // ranks, a), 2, 32, "2 --batch 32 1"),
        # It is not what its name suggests.
        ("--batch 8 --ema_accum 4", lambda ranks, b, other: (b, 1), 1, 16, "--batch 16 --ema_accum 4"),
        # It steps after every micro-batch. The twin does what was asked for, so that the audit shows the gap.
        ("--batch 8 --accum_steps 4", lambda ranks, b, a: (b, 1), 4, 64, "--batch 64 --accum_steps 1"),
    ],
)
def test_the_cell_runs_the_command_as_typed_and_its_twin_the_whole_batch(
    reading, typed, layout, accum_steps, batch, twin
):
    cell, _ = reading(typed, layout)
    assert (cell.world_size, cell.accum_steps, cell.effective_batch) == (2, accum_steps, batch)
    assert (arguments(cell), arguments(cell.reference())) == (typed, twin)


def test_a_default_is_found_by_what_it_does(reading):
    options = [Option("depth", ["--depth"], 3, False), Option("pieces", ["--pieces"], 4, False)]

    def layout(ranks, *numbers):
        return numbers[-1], numbers[0] if len(numbers) > 1 else 4

    cell, said = reading("--batch 8", layout, options=options)
    assert arguments(cell.reference()) == "--pieces=1 --batch 64" and "the script's default, --pieces 4" in said


def test_a_flag_that_is_at_1_is_found_when_accumulation_is_asked_for(reading):
    cell, _ = reading("--seed 1 --batch 8 --n_sub 1", lambda ranks, seed, b, a: (b, a), accum_steps=4)
    assert arguments(cell) == "--seed 1 --batch 2 --n_sub 4"


def test_the_reading_is_printed(reading):
    _, said = reading("--batch=8 --accum=4 --fp16", lambda ranks, b, a: (b, a // ranks), precision="fp16")
    assert said.splitlines() == [
        "The command was read as follows, and a short run bore it out:",
        "  world_size   2     --nproc_per_node 2",
        "  micro_batch  8     --batch=8",
        "  accum_steps  2     --accum=4, which counts all ranks",
        "  amp          fp16  --fp16",
        "  Its twin is one process with --batch=32, --accum=1, no --fp16.",
    ]


@pytest.mark.parametrize(
    ("typed", "used", "twin"),
    [
        ("--amp --amp-dtype bfloat16", "bf16", "--amp-dtype float32"),
        ("--mixed_precision fp16", "fp16", "--mixed_precision no"),
        ("trainer.precision=bf16-mixed", "bf16", "trainer.precision=32-true"),
        ("--bf16 True --fp16 False", "bf16", "--bf16 False --fp16 False"),
        ("--dtype bfloat16 --mixed_precision fp16", "fp16", "--dtype float32 --mixed_precision no"),
        ("--dtype float32 --fp32", "bf16", "--dtype float32 --fp32"),
    ],
)
def test_the_twin_is_asked_for_fp32_and_the_cell_for_what_was_typed(reading, typed, used, twin):
    launcher = "accelerate launch --num_processes 2"
    cell, _ = reading(typed, lambda ranks, *numbers: (numbers[-1], 1), "BATCH = 8", used, launcher)
    assert (cell.amp, arguments(cell), arguments(cell.reference())) == (used, typed, twin)
    assert cell.variables() == {"ACCELERATE_MIXED_PRECISION": "no"}


def test_beside_placeholders_only_the_launcher_is_read(reading):
    cell, _ = reading("{micro_batch}", None, launcher="accelerate launch --num_processes 4 --mixed_precision bf16")
    assert (cell.world_size, cell.amp, arguments(cell)) == (4, "bf16", "16")
    assert cell.reference().variables() == {"ACCELERATE_MIXED_PRECISION": "no"}


def test_a_layout_of_ones_own_keeps_the_commands_batch(reading):
    cell, said = reading("--batch 8 --accum 1", lambda ranks, b, a: (b, a), accum_steps=4)
    assert arguments(cell) == "--batch 2 --accum 4" and "your own accum_steps" in said


def test_a_constant_is_found_beside_a_placeholder_for_the_accumulation(reading):
    cell, _ = reading("-k {accum_steps}", lambda ranks, a, b: (b, a), "BATCH = 8", accum_steps=4)
    assert (arguments(cell), [str(edit) for edit in cell.reference().rewrites()]) == ("-k 4", ["t.py:1:9=64"])


def test_a_batch_that_nothing_sets_gives_no_twin(reading):
    cell, said = reading("--batch 8", lambda ranks, unused: (8, 1))
    assert cell.reference() is None and arguments(cell) == "--batch 8" and "No setting was found" in said


@pytest.mark.parametrize("copy", ["loss = loss / 4", "loss *= 0.25", "steps = len(loader) // 4"])
def test_a_constant_that_may_have_a_copy_is_left_alone(reading, copy):
    cell, said = reading("--batch 8", lambda ranks, b, a, *_: (b, a), f"ACCUM = 4\n{copy}")
    assert cell.rewrite is None and "t.py:2 may hold a copy of t.py:1: ACCUM = 4" in said


def test_a_sequences_length_is_not_taken_for_the_batch(reading):
    cell, said = reading("--bptt 8", lambda ranks, length: (length, 1))
    assert cell.reference() is None and "No setting was found" in said


@pytest.mark.parametrize(
    "keys", [{}, {"accum_steps": 4}, {"micro_batch": 2}, {"effective_batch": 128}, {"amp": "bf16"}]
)
def test_a_look_stands_for_the_cell_only_in_the_commands_own_layout(reading, keys):
    cell, _ = reading("--batch 8 --accum 2", lambda ranks, b, a: (b, a), **keys)
    assert reading.looks.main_runs == ([] if keys else [cell])
