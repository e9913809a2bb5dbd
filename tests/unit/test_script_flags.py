"""Writing a value into a command or a config file, and a layout into the user's own command."""

import json
import shlex
import tomllib
from dataclasses import replace

import pytest
import yaml

from sweepgrad.cli.audit import holds_a_command
from sweepgrad.command import flags, places, retyping
from sweepgrad.command.looks import Look
from sweepgrad.ledger.flags import Flag
from sweepgrad.spec import rewrites
from sweepgrad.spec.cell import Cell

PARSER = [
    Flag("lr", ["-l", "--lr"], "float"),
    Flag("sizes", ["--sizes"], "list"),
    Flag("fast", ["--fast"], "on"),
    Flag("shuffle", ["--no-shuffle"], "off"),
    Flag("optim.fused", ["--optim.fused"], "on or off"),
    Flag("log_dir", ["--log_dir"], comes_last=False),
    Flag("model.width", [], "override"),
    Flag("norm", ["--norm"], "bool"),
]


@pytest.mark.parametrize(
    ("typed", "name", "value", "meant"),
    [
        ("-l 0.1 data --lr=0.2", "lr", 0.3, "data --lr=0.3"),
        ("--sizes 1 2 --fast", "sizes", [3], "--sizes 3 --fast"),
        ("--fast data", "fast", False, "data"),
        ("data", "shuffle", False, "data --no-shuffle"),
        ("data", "no_shuffle", True, "data --no-shuffle"),
        ("--no-shuffle data", "no_shuffle", False, "data"),
        ("data", "norm", False, "data --norm="),
        ("--optim.fused", "optim.fused", False, "--optim.no-fused"),
        ("fit", "log_dir", "a b/{epoch}", "'--log_dir=a b/{epoch}' fit"),
        ("model.width=3 x=1", "model.width", [1, 2], "model.width=[1,2] x=1"),
        ("model.width=3", "model.width", "a,b", """'model.width="a,b"'"""),
        ("+extra=1", "extra", True, "+extra=True"),
        ("--depth 4 data", "depth", -2, "--depth -2 data"),
    ],
)
def test_a_value_takes_the_place_of_what_was_typed(typed, name, value, meant):
    cell = Cell(script=f"torchrun --log_dir logs t.py {typed}")
    every = places.in_the_command(cell.words(), 4, Look("", flags=PARSER))
    (place,) = places.named(every, name.__eq__)
    assert place.called(name).put(cell, value).command() == shlex.split(f"torchrun --log_dir logs t.py {meant}")


@pytest.mark.parametrize("value", [1e-5, 7, "it's {a} #b", True, [1, 2]])
@pytest.mark.parametrize(
    ("name", "text", "read"),
    [
        ("c.yaml", "\ufeffé: 1\r\noptim: {é: x, lr: 0.5}  # lr: 2\r\n", yaml.safe_load),
        ("c.json", '{\n\t"é": 1,\n\t"optim": {"lr": "a,b"}\n}', json.loads),
        ("c.toml", '"é" = 1\n[optim]\nlr = [0.5]  # a comment\n', tomllib.loads),
    ],
)
def test_a_config_file_is_read_with_the_value(tmp_path, monkeypatch, name, text, read, value):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(text.encode())
    (place,) = places.named(places.in_files(Look("", files=[tmp_path / name])), "optim.lr".__eq__)
    (edited,) = rewrites.edited(place.put(Cell(script="t.py"), value).rewrites()).values()
    assert read(edited.decode("utf-8-sig"))["optim"]["lr"] == value and read(edited.decode("utf-8-sig"))["é"] == 1


@pytest.mark.parametrize("typed", ["--name {name}", "'--name' '{script_args.name}'", '--name "{name}"'])
def test_a_placeholders_value_stays_one_word(typed):
    cell, used = flags.with_its_placeholders_filled(Cell(script=f"t.py {typed}", script_args={"name": "it's; $(a) b"}))
    assert cell.command() == ["t.py", "--name", "it's; $(a) b"] and used == {"name"}


@pytest.mark.parametrize(
    ("typed", "read", "meant"),
    [
        (
            "A=1 torchrun --nnodes 2 --nproc-per-node=8 -m t -b 2",
            "A=1 -m t",
            "A=1 torchrun --nproc-per-node=4 -m t -b 8",
        ),
        (
            "python -m torch.distributed.run t.py -b 2",
            "t.py",
            "python -m torch.distributed.run --nproc_per_node=4 t.py -b 8",
        ),
        ("deepspeed --include localhost:0,1 t.py -b 2", "t.py", "deepspeed --num_gpus=4 t.py -b 8"),
        (
            "accelerate launch --num_processes 2 t.py -b 2",
            "ACCELERATE_MIXED_PRECISION={amp} t.py",
            "accelerate launch --num_processes 4 --mixed_precision=bf16 t.py -b 8",
        ),
        ("python t.py -b 2", "t.py", "CUDA_VISIBLE_DEVICES=0,1,2,3 python t.py -b 8"),
    ],
)
def test_the_users_command_gets_another_layout(typed, read, meant):
    cell = Cell(script=f"{read} -b {{micro_batch}}", world_size=4, effective_batch=32, amp="bf16")
    assert retyping.in_the_layout_of(cell, Cell(script=typed), 2) == meant
    assert retyping.in_the_layout_of(replace(cell, workdir="a b"), Cell(script=typed), 2) == f"cd 'a b' && {meant}"


def test_tune_tells_a_command_from_overrides():
    assert all(holds_a_command(shlex.split(line)) for line in ("A=1 python t.py", "-m train", "'python t.py --a=1'"))
    assert not any(holds_a_command(shlex.split(line)) for line in ("", "-cd conf 'script=python t.py' ~lr --dry-run"))
