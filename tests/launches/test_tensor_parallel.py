"""Layers that are split by DTensor, alone and under FSDP, and the kinds of parallelism that get no verdict."""

import pytest
from driving import ROOT, causes

thorough = pytest.mark.thorough
LOOP = (ROOT / "tests/launches/with_split_layers.py").read_text()
NO_FSDP = ('fully_shard(model, mesh=mesh["dp"])\n', "")
BY_POSITION = ('mesh["tp"], plain)', 'mesh["tp"], by_position)')
CLIP = (
    "        optimizer.step()",
    "        nn.utils.clip_grad_norm_(model.parameters(), 0.3)\n        optimizer.step()",
)
BF16 = ('mesh["dp"])\n', 'mesh["dp"], mp_policy=dist.fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32))\n')
DROPOUT = ("F.gelu(", "F.dropout(")
SPLIT_LOSS = [
    ("Shard(1), output_layouts=Replicate())", "Shard(1), use_local_output=False)"),
    ("for done, batch", "held = dist.tensor.parallel.loss_parallel()\nheld.__enter__()\nfor done, batch"),
]


@pytest.fixture
def audit(job):
    def run(ranks, *edits, flags=()):
        script = LOOP
        for old, new in edits:
            assert old in script
            script = script.replace(old, new)
        (cell,) = job({"fit.py": script}, "--steps=6", "torchrun", f"--nproc_per_node={ranks}", "fit.py", *flags).cells
        return cell

    return run


@pytest.mark.parametrize(
    ("ranks", "edits"),
    [
        (4, [BY_POSITION, CLIP]),
        *(
            pytest.param(*case, marks=thorough)
            for case in (
                (2, [NO_FSDP]),
                (2, [NO_FSDP, BY_POSITION, CLIP]),
                (2, [NO_FSDP, DROPOUT]),
                (2, [BY_POSITION, *SPLIT_LOSS]),
                (4, []),
                (4, [BF16]),
            )
        ),
    ],
)
def test_a_correct_split_is_equivalent(ranks, edits, audit):
    cell = audit(ranks, *edits)
    assert (cell["verdict"], cell["effective_batch"]) == ("equivalent", 8), cell["reason"] or cell["causes"]
    assert (cell["config"]["tensor_parallel"], cell["config"]["effective_batch"]) == (2, 8)
    answers = {check["name"]: check["answer"] for check in cell["checks"]}
    assert answers["gradient"] == answers["update"] == answers["ranks"] == "agrees"


BY_GLOBAL_RANK = ('shape[0], mesh["dp"].get_local_rank())', "dist.get_world_size(), dist.get_rank())")
NORM_LEFT_WHOLE = ('    "norm": SequenceParallel(),\n', "")


@pytest.mark.parametrize(
    ("ranks", "edits", "cause"),
    [
        (2, [NO_FSDP, BY_GLOBAL_RANK], "batch_not_shared"),
        *(
            pytest.param(*case, marks=thorough)
            for case in (
                (4, [BY_GLOBAL_RANK], "batch_not_shared"),
                (4, [("(loss / flags.accum_steps)", "(loss / flags.accum_steps / flags.tp)")], "gradient_scale"),
                (4, [('mesh["dp"].get_local_rank()', "0")], "duplicated_samples"),
                (
                    2,
                    [NO_FSDP, ("model = Model()", "torch.manual_seed(dist.get_rank())\nmodel = Model()")],
                    "ranks_not_synced",
                ),
                (2, [NO_FSDP, BY_POSITION, NORM_LEFT_WHOLE], "ranks_not_synced"),
                (4, [BY_POSITION, NORM_LEFT_WHOLE], "ranks_not_synced"),
            )
        ),
    ],
)
def test_a_fault_is_found(ranks, edits, cause, audit):
    cell = audit(ranks, *edits)
    assert cell["verdict"] == "differs", cell["reason"]
    assert [name for name in causes(cell) if name != "samples_dropped"] == [cause]


BY_EXAMPLE = """
by_example = {"up": ColwiseParallel(input_layouts=Shard(0)), "down": RowwiseParallel(output_layouts=Shard(0))}
parallelize_module(model, mesh["tp"], by_example)
"""
PIPELINE = """
from torch.distributed.pipelining import PipelineStage
PipelineStage(model, dist.get_rank(), 2, "cpu")
"""
CONTEXT = """
from torch.distributed.tensor.experimental import context_parallel
context_parallel(mesh["tp"], buffers=[torch.ones(2, 8)], buffer_seq_dims=[1]).__enter__()
"""
SPLIT = 'parallelize_module(model, mesh["tp"], plain)'


@thorough
@pytest.mark.parametrize(
    ("edits", "reason"),
    [
        ([NO_FSDP, BY_GLOBAL_RANK, (SPLIT, BY_EXAMPLE)], "take other examples"),
        ([(SPLIT, PIPELINE)], "pipeline parallelism"),
        ([(SPLIT, CONTEXT)], "context parallelism"),
    ],
)
def test_other_parallelism_gets_its_true_reason(edits, reason, audit):
    cell = audit(2, *edits)
    assert cell["verdict"] == "inconclusive" and reason in cell["reason"], cell["causes"]


@thorough
def test_a_small_copy_keeps_both_dimensions_of_the_mesh(audit):
    cell = audit(32, flags=["--tp", "8", "--global_batch_size", "16"])
    assert cell["verdict"] == "equivalent", cell["reason"] or cell["causes"]
    assert (cell["config"]["world_size"], cell["config"]["tensor_parallel"]) == (4, 2)


@thorough
@pytest.mark.parametrize(("decay", "named"), [("0.01", []), ("0.1", ["update_differs"])])
def test_against_the_loop_with_whole_layers(decay, named, job):
    old = LOOP.replace(SPLIT, "").replace(NO_FSDP[0], "").replace("foreach=False", f"weight_decay={decay}")
    command = ["--steps=6", "--against=torchrun old.py --tp 1", "torchrun", "--nproc_per_node=4", "fit.py"]
    (cell,) = job({"fit.py": LOOP, "old.py": old}, *command).cells
    assert causes(cell) == named and cell["verdict"] != "inconclusive", cell["reason"] or cell["causes"]


SAVING = """
        if done == 4:
            dcp.save(dict(zip("ab", get_state_dict(model, optimizer))), checkpoint_id="saved")
"""
LOADING = """
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
if flags.resume:
    state = dict(zip("ab", get_state_dict(model, optimizer)))
    dcp.load(KEPT, checkpoint_id="saved")
    set_state_dict(model, optimizer, model_state_dict=state["a"], optim_state_dict=state["b"])
"""


@thorough
@pytest.mark.parametrize(("kept", "named"), [("state", []), ('{"a": state["a"]}', ["resume_differs"])])
def test_a_resume(kept, named, job):
    script = LOOP.replace("flags = ", 'parser.add_argument("--resume", action="store_true")\nflags = ')
    script = script.replace("sampler = ", LOADING.replace("KEPT", kept) + "sampler = ", 1) + SAVING
    script = script.replace(
        "    batch = batch", "    if flags.resume and done <= 4:\n        continue\n    batch = batch"
    )
    (cell,) = job(
        {"fit.py": script}, "--steps=8", "--resume-with=--resume", "torchrun", "--nproc-per-node=4", "fit.py"
    ).cells
    assert causes(cell) == named and cell["verdict"] != "inconclusive", cell["reason"] or cell["causes"]


ATTENTION = """
class Attention(nn.Module):
    def forward(self, x):
        heads = x.unflatten(-1, (2, 7)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)


class Model("""


@thorough
@pytest.mark.parametrize(("factor", "named"), [("1", []), ("dist.get_world_size()", ["gradient_scale"])])
def test_attention_over_split_heads_and_a_batch_that_no_setting_holds(factor, named, audit):
    cell = audit(
        2,
        NO_FSDP,
        ("\nclass Model(", ATTENTION),
        ("F.gelu(", "Attention()("),
        ('{"up": ColwiseParallel()', '{"up": ColwiseParallel(use_local_output=False)'),
        ("flags.global_batch_size // shape[0] // flags.accum_steps", "len('one batch')"),
        ("(loss / flags.accum_steps)", f"(loss / {factor})"),
        flags=["--accum_steps=1"],
    )
    assert causes(cell) == named and cell["verdict"] != "inconclusive", cell["reason"]
    assert cell["reference"] not in (None, cell["id"])
