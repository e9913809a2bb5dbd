"""Real DeepSpeed engines on two ranks: their own loop, the Trainer's and Accelerate's."""

import json

import pytest
from driving import ROOT, causes

APART = ROOT / ".venv/apart/site-packages"
pytestmark = pytest.mark.skipif(not (APART / "deepspeed").exists(), reason="./run test installs DeepSpeed")
thorough = pytest.mark.thorough
ENV = {"PYTHONPATH": str(APART)}
LOOP = (ROOT / "tests/launches/with_deepspeed.py").read_text()
CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 3,
    "gradient_clipping": 0.9,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.02, "weight_decay": 0.1}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 4, "warmup_max_lr": 0.02}},
}
BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 18, "hysteresis": 1}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def zero(stage, **more):
    return {"zero_optimization": {"stage": stage, **more}}


@pytest.fixture
def audit(job):
    def run(config, *edits, options=(), files=None):
        script = LOOP
        for old, new in edits:
            assert old in script
            script = script.replace(old, new)
        files = {"fit.py": script, "ds.json": json.dumps(CONFIG | config, indent=1)} | (files or {})
        command = ["deepspeed", "--num_gpus=2", "fit.py", "--deepspeed_config", "ds.json"]
        (cell,) = job(files, "--steps=10", *options, *command, env=ENV).cells
        return cell

    return run


@pytest.mark.parametrize(
    "config",
    [
        zero(2) | FP16,
        zero(3, **OFFLOAD) | BF16,
        *(
            pytest.param(config, marks=thorough)
            for config in (
                *(zero(stage) for stage in range(4)),
                zero(0) | BF16,
                zero(1) | BF16 | {"data_types": {"grad_accum_dtype": "fp32"}},
                zero(2, overlap_comm=True, reduce_bucket_size=50, round_robin_gradients=True, **OFFLOAD),
                zero(3, stage3_param_persistence_threshold=20, sub_group_size=30) | FP16,
                zero(2) | {"train_batch_size": 24, "gradient_clipping": 0},
            )
        ),
    ],
    ids=json.dumps,
)
def test_a_correct_loop_is_equivalent(config, audit):
    cell = audit(config)
    assert (cell["verdict"], cell["effective_batch"]) == ("equivalent", 24), cell["reason"] or cell["causes"]
    answers = {check["name"]: check["answer"] for check in cell["checks"]}
    assert answers["gradient"] == answers["update"] == answers["step"] == "agrees"


@pytest.mark.parametrize(
    ("stage", "edit", "named", "line"),
    [
        (3, ("backward(loss)", "backward(loss / engine.gradient_accumulation_steps())"), ["gradient_scale"], "backw"),
        *(
            pytest.param(*case, marks=thorough)
            for case in (
                (1, ("engine.step()", "model.zero_grad()\n        engine.step()"), None, None),
                (2, ("Sampler(data)", "Sampler(data, 2, 0)"), ["duplicated_samples"], None),
                (2, ("mse_loss(", "mse_loss(torch.distributed.get_world_size() * "), None, None),
                (0, ("engine.step()", "nn.utils.clip_grad_norm_(trained, 0.1)\n        engine.step()"), None, None),
                (2, ('"weight_decay": 0.0', '"weight_decay": 0.2 * torch.distributed.get_world_size()'), None, None),
            )
        ),
    ],
)
def test_a_fault_is_found(stage, edit, named, line, audit):
    cell = audit(zero(stage), edit)
    assert cell["verdict"] == "differs", cell["reason"]
    assert named in (None, causes(cell))
    assert line is None or line in cell["causes"][0]["lines"][0]["text"]


@thorough
@pytest.mark.parametrize(
    "edit",
    [
        ("engine.backward(loss)", "loss.backward()"),
        ("engine.step()", "nn.utils.clip_grad_norm_(trained, 0.1)\n        engine.step()"),  # ZeRO has taken them.
        ("model = nn.Seq", "with deepspeed.zero.Init(config_dict_or_path='ds.json'):\n    model = nn.Seq"),
    ],
)
def test_other_right_ways_raise_no_alarm(edit, audit):
    cell = audit(zero(3), edit)
    assert ("clip_grad" in edit[1]) == any("The clip was given no gradient" in note for note in cell["notes"])
    assert cell["verdict"] == "equivalent", cell["reason"] or cell["causes"]


@thorough
def test_a_step_that_is_not_as_told_gets_no_verdict(audit):
    other_clip = "optimizer.unscale_and_clip_grads = lambda parts, norm: parts[0].clamp_(-1e-3, 1e-3)\nsampler ="
    cell = audit(zero(2), ("sampler =", other_clip))
    assert cell["verdict"] == "inconclusive" and "could not be followed" in cell["reason"]


@thorough
def test_a_pipeline_is_named(audit):
    cell = audit(zero(0), ("settings, model,", "settings, deepspeed.PipelineModule(list(model), 2),"))
    assert cell["verdict"] == "inconclusive" and "pipeline parallelism" in cell["reason"]


TRAINER = """
import torch, transformers
(settings,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
transformers.set_seed(0)
model = transformers.AutoModelForCausalLM.from_config(
    transformers.LlamaConfig(vocab_size=50, hidden_size=16, intermediate_size=24, num_hidden_layers=1,
                             num_attention_heads=2, tie_word_embeddings=True)
)
tokens = torch.randint(50, (96, 9), generator=torch.Generator().manual_seed(0))
rows = [{"input_ids": x, "labels": x.masked_fill(torch.arange(9) < n % 7, -100)} for n, x in enumerate(tokens)]
transformers.Trainer(model, settings, train_dataset=rows).train()
"""
AUTO = dict.fromkeys(
    ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
)


@pytest.mark.parametrize("stage", [pytest.param(stage, marks=thorough) for stage in range(4)])
def test_under_the_trainer(stage, job):
    files = {"fit.py": TRAINER, "ds.json": json.dumps(AUTO | zero(stage) | {"bf16": {"enabled": "auto"}})}
    flags = "--per_device_train_batch_size 4 --gradient_accumulation_steps 2 --report_to none --learning_rate 1e-2"
    command = f"deepspeed --num_gpus 2 fit.py --deepspeed ds.json {flags}{' --bf16' * (stage == 2)}"
    (cell,) = job(files, "--steps=8", *command.split(), env=ENV).cells
    assert (cell["verdict"], cell["effective_batch"]) == ("equivalent", 16), cell["reason"] or cell["causes"]


ACCELERATE = """
import accelerate, torch
from torch import nn
BATCH_SIZE = 4
accelerator = accelerate.Accelerator()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(5, 11), nn.Tanh(), nn.Linear(11, 5))
loader = torch.utils.data.DataLoader(torch.randn(128, 5), BATCH_SIZE, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01), loader)
for x in loader:
    with accelerator.accumulate(model):
        accelerator.backward((model(x) - x).square().mean())
        optimizer.step()
        optimizer.zero_grad()
"""
IN_THE_YAML = "{zero_stage: 2, gradient_accumulation_steps: 2, gradient_clipping: 0.3, zero3_init_flag: false}"


@thorough
@pytest.mark.parametrize("entries", [IN_THE_YAML, "{deepspeed_config_file: ds.json}"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_under_accelerate(entries, reduction, job):
    files = {
        "fit.py": ACCELERATE.replace("mean", reduction),
        "ds.json": json.dumps(AUTO | zero(3) | {"gradient_accumulation_steps": 2, "gradient_clipping": 0.3}),
        "launch.yaml": f"distributed_type: DEEPSPEED\nnum_processes: 2\ndeepspeed_config: {entries}\n",
    }
    (cell,) = job(files, "--steps=9", "accelerate", "launch", "--config_file", "launch.yaml", "fit.py", env=ENV).cells
    assert cell["effective_batch"] == 16
    assert (cell["verdict"], causes(cell)) == (
        ("equivalent", []) if reduction == "mean" else ("differs", ["gradient_scale"])
    )


@thorough
def test_deepspeeds_own_fault_in_fp16_without_zero(audit):
    """0.20.4 does not scale the loss there, and still divides the gradient by the scale."""
    cell = audit(zero(0) | FP16)
    assert causes(cell) == ["precision_loss"] and "the loss was never multiplied" in cell["causes"][0]["evidence"]


SAVING = """
        if engine.is_gradient_accumulation_boundary() and engine.global_steps == 2:
            engine.step()
            engine.save_checkpoint("saved")
            continue
        engine.step()
"""
LOADING = """
if settings.resume:
    engine.load_checkpoint("saved", load_optimizer_states=True)
done = engine.global_steps * engine.gradient_accumulation_steps()
"""


@thorough
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("loads_the_state", [True, False])
def test_a_resume(stage, loads_the_state, audit):
    cell = audit(
        zero(stage),
        ("settings = ", 'parser.add_argument("--resume", action="store_true")\nsettings = '),
        ("kind =", LOADING.replace("True", str(loads_the_state)) + "kind ="),
        ("for x, y in loader:", "for x, y in list(loader)[0 if epoch else done :]:"),
        ("\n        engine.step()\n", SAVING),
        options=["--resume-with=--resume"],
    )
    assert loads_the_state or "the optimizer's state" in cell["causes"][0]["evidence"]
    assert causes(cell) == ([] if loads_the_state else ["resume_differs"]), cell["causes"]
    assert cell["verdict"] != "inconclusive", cell["reason"]


PLAIN = """
import torch
from torch import nn
torch.manual_seed(3)
inputs = torch.randn(192, 7)
data = torch.utils.data.TensorDataset(inputs, inputs[:, :3].sin())
model = nn.Sequential(nn.Linear(7, 9), nn.Linear(9, 13), nn.LayerNorm(13), nn.GELU(), nn.Linear(13, 3))
trained = list(model[1:].parameters())
model[0].requires_grad_(False)
groups = [{"params": [p for p in trained if p.dim() == n], "weight_decay": 0.1 * (n - 1)} for n in (2, 1)]
optimizer = torch.optim.AdamW(groups, 0.02)
for epoch in range(2):
    for x, y in torch.utils.data.DataLoader(data, 24, shuffle=True):
        nn.functional.mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(trained, 0.9)
        optimizer.step()
        optimizer.zero_grad()
"""


@thorough
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(("clip", "named"), [(0.9, []), (0.3, ["update_differs"])])
def test_a_port_to_deepspeed_against_the_plain_loop(stage, clip, named, audit):
    config = zero(stage) | {"gradient_clipping": clip, "scheduler": {}}
    cell = audit(config, options=["--against=python old.py"], files={"old.py": PLAIN})
    assert causes(cell) == named and cell["verdict"] != "inconclusive", cell["reason"] or cell["causes"]
