"""A job that does not fit is audited as a small copy, which says so, or is refused with its estimate."""

import json

import pytest
from driving import causes

RUN = ["torchrun", "--nproc_per_node", "8"]
OWN_MODEL = """
import argparse, torch, torch.distributed as dist
from torch import nn
parser = argparse.ArgumentParser()
for name, default in {"batch_size": 16, "accum_steps": 8, "n_layer": 400, "n_embd": 16384}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
a = parser.parse_args()
dist.init_process_group("gloo")
torch.manual_seed(0)
rows = torch.randn(512, 4)
layers = [nn.Linear(a.n_embd, a.n_embd) for _ in range(a.n_layer)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, a.n_embd), nn.Tanh(), *layers))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
sampler = torch.utils.data.DistributedSampler(rows)
for done, x in enumerate(torch.utils.data.DataLoader(rows, a.batch_size, sampler=sampler), 1):
    (model(x).square().mean() / a.accum_steps).backward()
    if done % a.accum_steps == 0:
        optimizer.step()
        optimizer.zero_grad()
"""
TUNING = """
import torch, transformers
(settings,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
model = transformers.AutoModelForCausalLM.from_pretrained("model")
tokens = torch.randint(500, (64, 8), generator=torch.Generator().manual_seed(0))
transformers.Trainer(model, settings, train_dataset=[{"input_ids": x, "labels": x} for x in tokens]).train()
"""
CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 500, "num_hidden_layers": 3200}
thorough = pytest.mark.thorough


def test_a_model_of_a_library_needs_only_its_config(job):
    flags = ["--per_device_train_batch_size", "4", "--gradient_accumulation_steps", "16", "--report_to", "none"]
    sweep = job({"tune.py": TUNING, "model/config.json": json.dumps(CONFIG)}, "--steps=4", *RUN, "tune.py", *flags)
    (cell,) = sweep.cells
    assert (cell["verdict"], cell["effective_batch"]) == ("equivalent", 8)
    for text in (cell["unjudged"][0], " ".join(sweep.done.stdout.split()), (sweep.folder / "report.html").read_text()):
        assert "small copy, with 2 ranks for 8" in text and "for 647.6B, with random weights" in text


def test_a_model_of_the_users_own_is_shrunk_by_its_flags_and_keeps_its_fault(job):
    sweep = job({"own.py": OWN_MODEL.replace(" / a.accum_steps)", ")")}, "--steps=6", *RUN, "own.py")
    (cell,) = sweep.cells
    assert causes(cell) == ["gradient_scale"]
    assert "--n_layer 2 for 400" in cell["unjudged"][0]


@thorough
def test_a_model_that_nothing_shrinks_is_refused_with_its_estimate(job):
    fixed = OWN_MODEL.replace("a.n_embd", "16384").replace("a.n_layer", "400")
    error = job({"own.py": fixed}, *RUN, "own.py", status=2).done.stderr
    assert "Training 107.4B parameters takes about" in error and "Traceback" not in error


@thorough
@pytest.mark.parametrize("size", ["auto", "full"])
def test_a_twin_that_does_not_fit_judges_a_smaller_update(job, size):
    tight = OWN_MODEL.replace("    (model(x)", "    assert len(x) <= 16, 'CUDA out of memory'\n    (model(x)")
    flags = ["--nproc_per_node", "2", "own.py", "--n_layer=1", "--n_embd=8", "--accum_steps=4"]
    (cell,) = job({"own.py": tight}, "--size", size, "torchrun", *flags).cells
    assert (cell["verdict"], cell["effective_batch"]) == ("equivalent", 8)


@thorough
def test_many_ranks_of_a_small_model_become_two(job):
    (cell,) = job({}, "torchrun", "--nnodes=8", "--nproc_per_node=8", "train.py", "--batch=4", "--accum=2").cells
    assert (cell["verdict"], cell["config"]["shrunk"]) == ("equivalent", "2 ranks for 64")


@thorough
def test_numbers_in_a_config_file_are_shrunk_in_memory(job):
    script = OWN_MODEL.replace(
        "a = parser.parse_args()", "import json; a = argparse.Namespace(**json.load(open('c.json')))"
    )
    config = json.dumps({"batch_size": 16, "accum_steps": 8, "n_layer": 400, "n_embd": 16384}, indent=1)
    (cell,) = job({"own.py": script, "c.json": config}, "--steps=6", *RUN, "own.py").cells
    assert (cell["verdict"], cell["effective_batch"]) == ("equivalent", 8)


WITH_A_CHECKPOINT = """
real = nn.Sequential(nn.Linear(4, 128), nn.Tanh(), *(nn.Linear(128, 128) for _ in range(5))).state_dict()
model.module.load_state_dict(real)
with torch.no_grad():
    for _ in range(a.eval_iters):
        model.module(rows[:1])
optimizer ="""


def test_a_small_copy_loads_the_real_checkpoint_and_evaluates_briefly(job):
    script = OWN_MODEL.replace("optimizer =", WITH_A_CHECKPOINT).replace('{"batch', '{"eval_iters": 10**8, "batch')
    (cell,) = job({"own.py": script}, "--steps=4", *RUN, "own.py").cells
    assert cell["verdict"] == "equivalent", cell["reason"]
    assert "--eval_iters 2 for" in cell["unjudged"][0] and "a corner of each tensor" in cell["unjudged"][0]


@thorough
def test_a_small_copy_gives_the_reason_that_the_real_job_would(job):
    script = OWN_MODEL.replace("optimizer =", "torch.cuda.CUDAGraph()\noptimizer =")
    (cell,) = job({"own.py": script}, *RUN, "own.py").cells
    assert cell["verdict"] == "inconclusive" and "CUDA graph" in cell["reason"]


TWO_MODELS = """
import torch, transformers as t
torch.distributed.init_process_group("gloo")
torch.manual_seed(torch.distributed.get_rank())
model, teacher = (t.AutoModelForSequenceClassification.from_pretrained(name) for name in ("model", "teacher"))
assert not torch.equal(model.model.embed_tokens.weight, teacher.model.embed_tokens.weight)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(4):
    model(torch.randint(500, (1, 8))).logits.square().mean().backward()
    for weight in model.parameters():
        torch.distributed.all_reduce(weight.grad)
    optimizer.step()
    optimizer.zero_grad()
"""


@thorough
def test_a_small_copy_leaves_a_new_head_to_the_script_and_keeps_two_models_apart(job):
    files = {"two.py": TWO_MODELS} | dict.fromkeys(("model/config.json", "teacher/config.json"), json.dumps(CONFIG))
    (cell,) = job(files, *RUN, "two.py").cells
    assert causes(cell) == ["ranks_not_synced"] and "started from different weights" in cell["causes"][0]["evidence"]
