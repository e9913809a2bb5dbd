"""Slurm's keys and a site's own launcher, as far as a dry run shows them."""

import shlex

import pytest

import sweepgrad

STOCK = """
_target_: hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher
submitit_folder: ${hydra.sweep.dir}/.submitit/%j
timeout_min: 60
cpus_per_task: null
gpus_per_node: 4
tasks_per_node: 1
mem_gb: null
nodes: 1
name: ${hydra.job.name}
stderr_to_stdout: false
partition: gpu
qos: null
comment: null
constraint: null
exclude: null
gres: null
cpus_per_gpu: null
gpus_per_task: null
mem_per_gpu: null
mem_per_cpu: null
account: null
signal_delay_s: 120
max_num_timeout: 0
additional_parameters: {}
array_parallelism: 256
setup: null
"""
SITES = {
    "on ours": "defaults:\n  - slurm\n  - _self_\npartition: gpu\nranks_per_node: 4\n",
    "on the stock one": "defaults: [submitit_slurm]\npartition: gpu\ngpus_per_node: 4\n",
    "the stock one in full": STOCK,
    "keys alone, from Windows": "\ufeffPartition: gpu\r\nranks-per-node: 4\r\n",
    "global": "# @package _global_\nhydra:\n  launcher:\n    partition: gpu\n    ranks_per_node: 4\n",
    "on another of the site's": "defaults: [base]\npartition: gpu\n",
}


def write(folder, name, text):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)


def options(out):
    """Of the last job."""
    return {line[8:] for line in out.rpartition("World size")[2].splitlines() if line.startswith("#SBATCH ")}


@pytest.fixture
def script(run, monkeypatch):
    monkeypatch.setenv("PATH", "")

    def script(*keys, world_size=2, device="auto"):
        keys = [f"hydra.launcher.{key}" for key in keys]
        status, out, error = run("--dry-run", "hydra/launcher=slurm", *keys, f"{world_size=}", f"{device=}")
        assert status == 0, error
        return options(out), out, error

    return script


def test_a_dry_run_needs_no_slurm_and_a_real_one_says_that_it_does(script, run, tmp_path):
    asked, out, _ = script("ranks_per_node=4", "partition=gpu,big", "mem_gb=1.5", world_size=6)
    assert {"--nodes=2", "--ntasks-per-node=3", "--gpus-per-node=3", "--partition=gpu,big", "--mem=1536M"} <= asked
    assert "# srun --kill-on-bad-exit=1 " in out and "--cpus-per-task=4 --ntasks=6 " in out
    assert "needs sbatch on the PATH" in run("hydra/launcher=slurm")[2] and not list(tmp_path.iterdir())


def test_values_stay_as_typed_and_only_a_gpu_option_replaces_the_request(script):
    more = "additional_parameters."
    asked, _, _ = script("account=2024_001", "gpu_type=a100", "gres=lscratch:10", more + "mail-type=END,FAIL")
    assert {"--account=2024_001", "--gpus-per-node=a100:2", "--gres=lscratch:10", "--mail-type=END,FAIL"} <= asked
    for key in ("gres=gpu:2", more + "gres=gpu:2"):
        asked, out, error = script(key)
        assert "--gres=gpu:2" in asked and "--gpus-per-node" not in out and "hydra.launcher.gpu_type instead" in error
        assert "every job asks for gres=gpu:2, in place of a GPU for each rank" in error


@pytest.mark.parametrize(
    ("keys", "device", "asked"),
    [
        ([], "auto", "--cpus-per-task=4 --gpus-per-node=2 --mem=65536M"),
        ([], "cpu", "--cpus-per-task=1 --mem=8192M"),
        (["mem_per_gpu=40G", "cpus_per_gpu=6"], "auto", "--cpus-per-gpu=6 --gpus-per-node=2 --mem-per-gpu=40G"),
        (["mem_per_gpu=40G", "cpus_per_gpu=6"], "cpu", "--cpus-per-task=1 --mem=8192M"),
        (["mem_gb=0", "gpus_per_node=0", "cpus_per_task=9"], "auto", "--cpus-per-task=9 --mem=0M"),
        (["additional_parameters.mem-per-cpu=2G"], "cpu", "--cpus-per-task=1 --mem-per-cpu=2G"),
    ],
)
def test_what_a_rank_asks_for(script, keys, device, asked):
    found = script(*keys, device=device)[0]
    assert sorted(option for option in found if option.startswith(("--cpus", "--gpus", "--mem"))) == asked.split()


@pytest.mark.parametrize("arguments", ["--cpu-bind=none --mpi=none", '["--cpu-bind=none","--mpi=none"]'])
def test_the_srun_line_holds_the_users_arguments_and_python(script, arguments):
    out = script(f"srun_args={arguments}", "python=apptainer exec --nv $IMAGE python")[1]
    assert """--cpu-bind=none --mpi=none --ntasks=2 bash -c 'exec apptainer exec --nv $IMAGE python "$@"'""" in out


@pytest.mark.parametrize("text", SITES.values(), ids=SITES)
def test_a_sites_launcher_on_the_command_line_and_from_python(run, tmp_path, text):
    write(tmp_path, "site/hydra/launcher/MySite.yaml", text)
    write(tmp_path, "site/hydra/launcher/base.yaml", "defaults: [slurm]\nranks_per_node: 4\npartition: other\n")
    typed = ["--config-dir=site", "hydra/launcher=mysite", "world_size=8", "hydra.launcher.qos=high"]
    keys = {"config_dir": "site", "launcher": "mysite", "world_size": 8, "launcher_args": {"qos": "high"}}
    first = run("--dry-run", *typed)
    results = sweepgrad.run(dry_run=True, **keys)
    again = [run("--dry-run", *shlex.split(command)[3:]) for command in (results.command, results.cells[0].command)]
    for status, out, error in (first, *again):
        assert status == 0 and {"--partition=gpu", "--nodes=2", "--qos=high"} <= options(out), error
        assert ("tasks_per_node=1 has no effect" in error) == (text is STOCK)


@pytest.mark.parametrize("launcher", ["slurm", "submitit_slurm", "mysite"])
def test_an_experiment_chooses_its_launcher_unless_the_user_does(run, tmp_path, launcher):
    write(tmp_path, "hydra/launcher/mysite.yaml", "qos: high")
    write(tmp_path, "experiment/big.yaml", f"defaults:\n  - override /hydra/launcher: {launcher}\nworld_size: 2\n")
    chosen = ["--dry-run", "--config-dir=.", "experiment=big"]
    assert "--ntasks=2" in options(run(*chosen)[1])
    assert "on this machine" in run(*chosen, "hydra/launcher=local")[1]
    keys = {"experiment": "big", "config_dir": ".", "dry_run": True}
    assert "hydra/launcher=slurm" in sweepgrad.run(**keys).cells[0].command
    assert "on this machine" in run(*shlex.split(sweepgrad.run(**keys, launcher="local").command)[3:])[1]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("_target_: hydra_plugins.hydra_ray_launcher.RayLauncher", "is another launcher"),
        ("defaults: [slrum]", "Did you mean slurm?"),
        ("partiton: gpu", "Did you mean partition?"),
        ("- slurm", "holds a list"),
        ("timeout_min: 2:00:00", "timeout_min=2:00:00 is not valid"),
        ("gpu_type: a100:4", "Leave out the count"),
        ("setup:\n  - cd ${SLURM_TMPDIR}", "or in hydra.launcher.setup $SLURM_TMPDIR,"),
    ],
)
def test_a_wrong_site_file_is_refused(run, tmp_path, text, words):
    write(tmp_path, "hydra/launcher/mysite.yaml", text)
    status, _, error = run("--dry-run", "--config-dir=.", "hydra/launcher=mysite")
    assert status == 2 and words in error, error


def test_a_time_or_a_leading_zero_in_a_file_stays_as_typed(run, tmp_path):
    text = "account: 0123 # ours\r\ntimeout_min: 090\r\nadditional_parameters: {time-min: 12:00:00, begin: 16:30}\r\n"
    write(tmp_path, "hydra/launcher/mysite.yaml", "\ufeffcomment: 研究\r\n" + text)
    _, out, error = run("--dry-run", "--config-dir=.", "hydra/launcher=mysite")
    assert {"--account=0123", "--time=90", "--time-min=12:00:00", "--begin=16:30"} <= options(out), error


def test_doctor_shows_its_jobs_in_a_dry_run(run, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    for flag in ("--dry-run", "dry_run=true"):
        status, out, error = run("doctor", "hydra/launcher=slurm", flag)
        assert status == 0 and {"--ntasks=2", "--time=10"} <= options(out), error
    assert not list(tmp_path.iterdir())


def test_hydras_keys_for_a_job_are_carried_out_or_said_to_do_nothing(run, tmp_path):
    write(tmp_path, "experiment/mine.yaml", "hydra:\n  job:\n    env_set:\n      NCCL_DEBUG: INFO\n")
    assert "hydra.job.chdir has no effect" in run("--dry-run", "hydra.job.chdir=true")[2]
    results = sweepgrad.run(experiment="mine", config_dir=".", dry_run=True, **{"hydra.job.env_set.Threads": 2})
    assert "env_set.NCCL_DEBUG=INFO" in results.cells[0].command and "env_set.Threads=" in results.cells[0].command
