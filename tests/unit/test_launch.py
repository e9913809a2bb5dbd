"""A launch command's own part, and placeholders. Nothing is run."""

import json
import shlex
import sys

import pytest

from sweepgrad.command import literals
from sweepgrad.command.command import Command
from sweepgrad.spec import rewrites, source
from sweepgrad.spec.cell import Cell


@pytest.fixture(autouse=True)
def an_empty_machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "t.py").touch()


def taken_apart(script, gpus=0):
    """The ranks, and the cell without its launcher."""
    command = Command(cell := Cell(script=script), lambda: gpus)
    return command.launch.ranks, command.put_into(cell, {})


@pytest.mark.parametrize(
    ("script", "ranks", "rest"),
    [
        ("torchrun --nproc_per_node 8 t.py --standalone", 8, "t.py --standalone"),
        ("torchrun --standalone --nproc-per-node=4 --nnodes=1:2 -m t a", 8, "-m t a"),
        ("/opt/bin/torchrun --nproc 3 --rdzv-endpoint host:1 \\\n t.py", 3, "t.py"),
        ("torchrun t.py", 1, "t.py"),
        ("torchrun --nproc_per_node gpu t.py", 2, "t.py"),
        ("CUDA_VISIBLE_DEVICES=0,1,2 torchrun --nproc_per_node auto t.py", 3, "t.py"),
        ("env A=1 nohup python3 -u -m torch.distributed.run --nproc_per_node 2 t.py", 2, "t.py"),
        ("python -m torch.distributed.launch --nproc_per_node 2 t.py a", 2, "t.py --local-rank=0 a"),
        ("python -m torch.distributed.launch --use_env --nproc_per_node 2 t.py", 2, "t.py"),
        ("torchrun --nnodes {nodes} --nproc_per_node {world_size} t.py", None, "t.py"),
        ("accelerate launch --multi_gpu --num-processes=4 t.py --cpu", 4, "t.py --cpu"),
        ("accelerate launch --gpu_ids 1,2,3 -m t", 3, "-m t"),
        ("accelerate launch --cpu t.py", 1, "t.py"),
        ("python3.11 -um t --sep ';'", None, "-m t --sep ';'"),
        ("torchrun t.py ckpt-{epoch}.pt a=${seed} '{\"b\": 1}'", 1, "t.py ckpt-{epoch}.pt a=${seed} '{\"b\": 1}'"),
    ],
)
def test_a_launcher_gives_the_ranks_and_leaves_the_scripts_own_words(script, ranks, rest):
    found, cell = taken_apart(script)
    assert (found, cell.command()) == (ranks, shlex.split(rest))


def test_one_rank_for_each_gpu_counts_the_real_ones():
    assert taken_apart("accelerate launch t.py", gpus=4)[0] == 4


@pytest.mark.parametrize(
    ("text", "encoding", "ranks", "precision"),
    [
        ("distributed_type: MULTI_GPU\r\nnum_processes: 4\r\nmixed_precision: bf16\r\n", "utf-8-sig", 4, "bf16"),
        ("distributed_type: multi_gpu\nnum_processes: '4'\nmixed_precision: no\nuse_cpu: 'false'", "utf-16", 4, "no"),
        ("distributed_type: NO\nmixed_precision: FP16\ngpu_ids: ALL", "utf-8", 1, "fp16"),
        (json.dumps({"distributed_type": "MULTI_GPU", "num_processes": 3, "fp16": True}), "utf-8", 3, "fp16"),
    ],
)
def test_accelerates_default_config_is_read_and_its_options_come_first(tmp_path, text, encoding, ranks, precision):
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate" / "default_config.yaml").write_bytes(text.encode(encoding))
    found, cell = taken_apart("accelerate launch t.py")
    assert (found, cell.variables()) == (ranks, {"ACCELERATE_MIXED_PRECISION": precision})
    found, cell = taken_apart("accelerate launch --num_processes 8 --mixed_precision {amp} t.py")
    assert (found, cell.variables()) == (8, {"ACCELERATE_MIXED_PRECISION": "no"})


def test_fsdp_gets_the_variables_that_accelerate_itself_would_set(tmp_path, monkeypatch):
    launcher = pytest.importorskip("accelerate.commands.launch")
    config = "distributed_type: FSDP\nnum_processes: 2\nmixed_precision: bf16\nfsdp_config:\n  fsdp_version: 2\n"
    (tmp_path / "c.yaml").write_text(config + "  fsdp_transformer_layer_cls_to_wrap: Block\n")
    monkeypatch.setattr("accelerate.utils.launch.is_port_in_use", lambda port: False)
    parsed = launcher.launch_command_parser().parse_args(["--config_file", "c.yaml", "t.py"])
    theirs = launcher.prepare_multi_gpu_env(launcher._validate_launch_command(parsed)[0])
    ours = taken_apart("accelerate launch --config_file c.yaml t.py")[1].variables()
    assert ours.items() <= theirs.items()
    assert {name for name, value in theirs.items() if "FSDP" in name and value != "false"} <= set(ours)


@pytest.mark.parametrize(
    ("command", "config", "words"),
    [
        ("./c.yaml 8", "#!/usr/bin/env bash\n", "ended before it started any training"),
        ("'cd src && python t.py'", "", "There is no folder"),
        ("horovodrun -np 2 python t.py", "", "cannot follow horovodrun"),
        ("deepspeed --num_gpus 0 t.py", "", "--num_gpus=0 is not valid"),
        ("deepspeed --exclude localhost:0 t.py", "", "Name the GPUs to use"),
        ("--launch 2 torchrun t.py", "", "the command is one launch"),
        ("torchrun t.py \u2013lr 3", "", "en dash"),
        ("torchrun --nproc_per_nod3 2 t.py", "", "Did you mean nproc_per_node?"),
        ("torchrun --nproc_per_node 0 t.py", "", "--nproc_per_node=0 is not valid"),
        ("torchrun --nproc_per_node 2", "", "was given no script"),
        ("torchrun --no-python t", "", "Name the Python script"),
        ("python -c pass", "", "python -c cannot be passed on"),
        ("accelerate config", "", "only `accelerate launch"),
        ("accelerate launch --config_file none.yaml t.py", "", "No such file"),
        ("accelerate launch --config_file c.yaml t.py", "a: [", "not valid YAML or JSON at line 1"),
        ("accelerate launch --gpu_ids al t.py", "", "use all, or numbers"),
        ("accelerate launch --config_file c.yaml t.py", "distributed_type: MEGATRON_LM", "asks for Megatron"),
        ("accelerate launch --config_file c.yaml t.py", "distributed_type: FDSP", "Did you mean fsdp?"),
        ("accelerate launch --config_file c.yaml t.py", "distributed_type: NO\nnum_processes: x", "c.yaml: num_proc"),
        ("t.py {micro_batch**2}", "", "cannot be worked out"),
        ("t.py {amp*2}", "", "not a number"),
        ("t.py --name {model}", "", "write {{model}}"),
        ("--set rewrite=t.py:1:1=4 t.py {micro_batch}", "", "no value begins there"),
    ],
)
def test_what_cannot_be_followed_is_refused_with_advice(run, tmp_path, command, config, words):
    (tmp_path / "c.yaml").write_text(config)
    status, _, error = run("audit", *shlex.split(command))
    assert status == 2 and words in error and error.count("\n") == 1, error


@pytest.mark.parametrize(
    ("typed", "in_the_cell", "in_its_twin"),
    [
        ("{accum_steps*world_size} '{(micro_batch + 1) * 2}'", "8 10", "1 66"),
        ("--lr={lr/world_size}", "--lr=0.15", "--lr=0.3"),
        ("{amp:fp32=no}", "fp16", "no"),
        ("{amp:fp32=32:*=16-mixed}", "16-mixed", "32"),
        ("{amp:fp16?--fp16:bf16?--bf16} ''", "--fp16 ''", "''"),
        ("{world_size/nodes} {nodes}", "2 1", "1 1"),
        ("ckpt-{{epoch}}-{{seed}}-{seed}.pt", "ckpt-{epoch}-{seed}-0.pt", "ckpt-{epoch}-{seed}-0.pt"),
    ],
)
def test_placeholders(typed, in_the_cell, in_its_twin):
    cell = Cell(
        script=f"t.py {typed} {{accum_steps}}", world_size=2, accum_steps=4, effective_batch=32, amp="fp16", lr=0.3
    )
    assert cell.command()[1:-1] == shlex.split(in_the_cell)
    assert cell.reference().command()[1:-1] == shlex.split(in_its_twin)


def test_a_division_that_leaves_a_remainder_skips_the_cell():
    assert (
        "{100/world_size} is not a whole number" in Cell(script="t.py {100/world_size}", world_size=3).impossible().text
    )


@pytest.mark.parametrize(
    ("name", "text", "rewritten"),
    [
        (
            "c.yaml",
            "\ufeffbatch_size: 8 # batch: 8\r\neval_batch: 8",
            "\ufeffbatch_size: 99 # batch: 8\r\neval_batch: 8",
        ),
        ("c.json", '{"é": 8, "batchSize": 8, "batch_lr": 8.5}', '{"é": 8, "batchSize": 99, "batch_lr": 8.5}'),
        ("c.py", "\ufeffB, T = 8, 8\naccum = 5 * 8", "\ufeffB, T = 99, 8\naccum = 99"),
        ("c.py", "N = M = 8\nL = 8\nDataLoader(d, N)", "N = M = 99\nL = 8\nDataLoader(d, N)"),
        ("c.py", "DataLoader(d, max(1, 64 // ranks))", "DataLoader(d, max(1, 99 // ranks))"),
        ("c.py", "add('--k', default=2)\nloss = loss / args.k", "add('--k', default=99)\nloss = loss / args.k"),
    ],
)
def test_a_number_in_a_file_is_found_and_replaced_in_memory(tmp_path, name, text, rewritten):
    (path := tmp_path.resolve() / name).write_bytes(text.encode())
    found = literals.in_file(path, literals.roles([path]))
    edits = rewrites.parse(" ".join(f"{setting.before}99" for setting in found))
    assert rewrites.edited(edits) == {path: rewritten.encode()}


def test_a_module_is_found_beside_a_plain_folder_of_its_name(tmp_path, monkeypatch):
    for folder in ("my_trainer", "src/my_trainer"):
        (tmp_path / folder).mkdir(parents=True)
    for name in ("__init__.py", "__main__.py"):
        (tmp_path / "src" / "my_trainer" / name).touch()
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "src")])
    assert source.locate(Cell.read({"script": "-m my_trainer"})).path == tmp_path / "src" / "my_trainer" / "__main__.py"
