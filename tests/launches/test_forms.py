"""Shell scripts, Slurm jobs and other launchers are audited as they are typed."""

import os
import subprocess
import sys

import pytest

DRY = "--set=dry_run=true"
RUN = "torchrun --nproc_per_node 2 train.py --batch 4 --accum 2"
SLURM = "--ranks-from SLURM_PROCID,SLURM_NTASKS"
thorough = pytest.mark.thorough


def layout(sweep):
    (cell,) = sweep.cells
    return cell["verdict"], *(cell["config"][key] for key in ("world_size", "accum_steps", "effective_batch"))


def said(sweep):
    return sweep.done.stdout + sweep.done.stderr


@pytest.mark.thorough
def test_a_launch_finds_what_the_script_made_before_it_and_deleted_afterwards(job):
    script = """set -euo pipefail
source settings.sh
rm -rf out && mkdir out
python make.py out/rows.pt
echo '{"batch": 4, "accum": 2}' > out/config.json
cd out
torchrun --nproc_per_node $GPUS ../train.py --config config.json --data rows.pt 2>&1 | tee log
rm config.json rows.pt
"""
    files = {"run.sh": script, "settings.sh": "GPUS=2", "out/log": "the last run"}
    files["make.py"] = "import sys, torch; torch.manual_seed(0); torch.save(torch.randn(128, 6), sys.argv[1])"
    sweep = job(files, "bash", "run.sh")
    assert layout(sweep) == ("equivalent", 2, 2, 16)
    assert "config.json:1, --batch 4" in said(sweep)
    assert "0 to run" in said(job({}, "bash", "run.sh"))


FORMS = {
    "srun": ({}, f"srun -n2 python train.py --batch 4 --accum 2 {SLURM}"),
    "mpirun": (
        {},
        "mpirun --allow-run-as-root --mca btl self -np 2 python train.py --batch 4 --accum 2 "
        "--ranks-from OMPI_COMM_WORLD_RANK,OMPI_COMM_WORLD_SIZE",
    ),
    "deepspeed": ({}, "deepspeed --include localhost:0,1 train.py --batch 4 --accum 2"),
    "uv": ({}, f"uv run --with deepspeed --frozen {RUN}"),
    "in the background": ({"run.sh": f"(sleep 1; nohup {RUN} > log 2>&1) &"}, "run.sh"),
    "in a new folder": ({"run.sh": f"mkdir new; cd new; {RUN.replace('train', '../train')}"}, "sh run.sh"),
    "a loop over ranks": (
        {"run.sh": "for r in 0 1; do RANK=$r WORLD_SIZE=2 python train.py --batch 4 --accum 2 & done; wait"},
        "bash run.sh",
    ),
    "a job that a script submits": (
        {
            "submit.sh": "sbatch -N 2 job.sbatch 4",
            "job.sbatch": "#!/bin/bash\n#SBATCH --ntasks-per-node 1  # one GPU\nset -e; module load cuda\n"
            f"source activate x; srun bash -c 'python train.py --batch $0 --accum 2 {SLURM}' $1",
        },
        "./submit.sh",
    ),
    "a program that starts torchrun": (
        {
            "start.py": "import subprocess, torch\nsubprocess.run(['torchrun', '--nproc_per_node', "
            "str(torch.cuda.device_count()), 'train.py', '--batch=4', '--accum=2'], check=True)"
        },
        "python start.py",
    ),
    "a program that calls torchrun's main": (
        {"start.py": f"from torch.distributed.run import main\nmain({RUN.split()[1:]})"},
        "python start.py",
    ),
    "a console script": ({"bin/trainer": f"#!{sys.executable}\nimport os\nos.system({RUN!r})"}, "trainer fit"),
    "pasted": ({}, "$ torchrun\xa0--nproc_per_node 2 \\ -m train -- --batch 4 --accum 2\r"),
}


@pytest.mark.parametrize("name", [name if name == "srun" else pytest.param(name, marks=thorough) for name in FORMS])
def test_a_form_is_audited_as_typed(name, job, tmp_path):
    files, command = FORMS[name]
    sweep = job(files, *command.split(" "), env={"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"})
    assert layout(sweep) == ("equivalent", 2, 2, 16), said(sweep)


@pytest.mark.parametrize(
    ("script", "ranks"),
    [
        ("torchrun --nproc_per_node $(nvidia-smi -L | wc -l) train.py", 2),
        (
            "#SBATCH -N2 --gres=gpu:a100:4\nsrun torchrun --nnodes $SLURM_NNODES --nproc_per_node gpu train.py",
            8,
        ),
        ("#SBATCH --gpus-per-node=3\naccelerate launch --num_processes $SLURM_GPUS_ON_NODE train.py", 3),
        ("for n in 0 1; do torchrun --nnodes 2 --node_rank $n --nproc_per_node 2 train.py; done", 4),
        ("export PYTHONPATH=.; PATH=/usr/bin:/bin; $PYTHON -u -m torch.distributed.run --nproc_per_node 5 train.py", 5),
        ("pip install -r missing.txt && uv sync && torchrun --nproc_per_node $(python -c 'print(6)') train.py", 6),
    ],
)
def test_the_ranks_are_read_from_a_job(script, ranks, job):
    sweep = job({"job.sh": f"#!/bin/bash\n{script}"}, DRY, "sbatch", "job.sh", env={"PYTHON": sys.executable})
    assert f"world_size   {ranks} " in said(sweep)


def test_several_launches_are_listed_and_one_is_picked(job):
    files = {"run.sh": "for n in 2 3; do torchrun --nproc_per_node $n train.py --token hf_abcdefgh12345678; done"}
    listed = said(job(files, "bash", "run.sh", status=2))
    assert "--launch 1" in listed and "2  torchrun --nproc_per_node 3 train.py" in listed
    assert "hf_abcdefgh" not in listed
    assert "world_size   3 " in said(job({}, DRY, "--launch", "2", "bash", "run.sh"))
    assert "Pick one" in said(job({}, "--launch", "3", "bash", "run.sh", status=2))


def test_a_script_that_fails_before_its_launch_is_quoted_without_its_secret(job):
    files = {"run.sh": f"set -ex\nexport HF_TOKEN=hf_abcdefgh12345678\ncd nowhere\n{RUN}"}
    error = said(job(files, "bash", "run.sh", status=2))
    assert "ended with status 1 before it started any training" in error and "nowhere: No such file" in error
    assert "hf_abcdefgh" not in error


def test_a_script_ends_none_of_the_users_other_jobs(job):
    with subprocess.Popen(["sleep", "100"]) as other:
        job({"run.sh": f"kill -9 {other.pid}; pkill -P {os.getpid()} sleep; {RUN}"}, DRY, "bash", "run.sh")
        survived = other.poll() is None
        other.kill()
    assert survived


def test_a_pipe_in_quotes_is_followed(job, tmp_path):
    assert "world_size   2 " in said(job({}, DRY, "N=2; torchrun --nproc_per_node $N train.py | tee log"))


def test_a_variable_that_the_script_removes_stays_removed(job):
    script = f"unset ACCUM\n{RUN.replace('train.py', 'checked.py')}"
    checked = "import os, runpy; assert 'ACCUM' not in os.environ; runpy.run_path('train.py', run_name='__main__')"
    sweep = job({"run.sh": script, "checked.py": checked}, "bash", "run.sh", env={"ACCUM": "8"})
    assert layout(sweep) == ("equivalent", 2, 2, 16)
