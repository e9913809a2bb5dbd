"""The private parts of torch, Hydra, submitit and wandb that sweepgrad leans on. After an upgrade, these fail first."""

import ast
import importlib
import inspect
import warnings

import pytest
import torch
import torch.distributed as dist
from driving import ROOT

LIBRARIES = ("torch", "hydra", "submitit", "wandb", "wandb_workspaces")
PATCHERS = ("wrap", "wrap_operator")  # They take an owner and a name, which must exist.


def dotted(node, imports):
    if isinstance(node, ast.Attribute) and (owner := dotted(node.value, imports)):
        return f"{owner}.{node.attr}"
    return imports.get(node.id) if isinstance(node, ast.Name) else None


def names_in(path):
    """Each name of a library that this file imports, spells out or patches."""
    nodes, imports = list(ast.walk(ast.parse(path.read_text()))), {}
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            full = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            plain = isinstance(node, ast.Import) and not alias.asname
            imports[alias.asname or alias.name.partition(".")[0]] = full.partition(".")[0] if plain else full
            yield full
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            yield dotted(node, imports)
        patches = isinstance(node, ast.Call) and getattr(node.func, "id", None) in PATCHERS
        if patches and isinstance(node.args[1], ast.Constant) and (owner := dotted(node.args[0], imports)):
            yield f"{owner}.{node.args[1].value}"


def private_names():
    files = [*ROOT.glob("sweepgrad/**/*.py"), *ROOT.glob("launchers/*.py")]
    names = {name for path in files for name in names_in(path) if name and name.partition(".")[0] in LIBRARIES}
    return sorted(name for name in names if any(p.startswith("_") and not p.endswith("__") for p in name.split(".")))


def look_up(name):
    found, parts = None, name.split(".")
    for count, part in enumerate(parts, 1):
        found = getattr(found, part) if hasattr(found, part) else importlib.import_module(".".join(parts[:count]))
    return found


@pytest.mark.parametrize("name", private_names())
def test_a_private_name_exists(name):
    if name.startswith("torch._C._cuda_") and not torch.backends.cuda.is_built():
        # This build lacks it, but has the code that calls it.
        callers = inspect.getsource(torch.cuda) + inspect.getsource(look_up("torch._dynamo.device_interface"))
        assert f"{name}(" in callers or f"import {name.rpartition('.')[2]} " in callers
    else:
        look_up(name)


def test_the_search_finds_imported_spelled_and_patched_names():
    assert {
        "submitit.slurm.slurm._make_sbatch_string",
        "torch.autograd._profiler_enabled",
        "torch.distributed.distributed_c10d._new_process_group_helper",
    } <= set(private_names())


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_torch_makes_groups_in_one_place_and_notes_their_backends(group):
    c10d = dist.distributed_c10d
    assert {"backend", "backend_options", "device_id"} <= set(
        inspect.signature(c10d._new_process_group_helper).parameters
    )
    assert "gloo" in c10d._world.pg_backend_config[group]


def test_ddp_leaves_out_what_it_is_told_to_ignore(group):
    ddp, model = torch.nn.parallel.DistributedDataParallel, torch.nn.BatchNorm1d(2)
    ddp._set_params_and_buffers_to_ignore_for_model(model, ["running_mean"])
    assert "running_mean" not in ddp(model).named_module_buffers


def test_fully_shard_keeps_the_state_that_the_step_wraps(group):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(torch.nn.Linear(2, 2), mesh=DeviceMesh.from_group(group, "cpu"))
    state = model._get_fsdp_state()
    state._lazy_init()
    weights = state._fsdp_param_group
    assert callable(state._root_post_backward_final_callback)
    assert state._pre_forward_hook_handle.id in model._forward_pre_hooks
    assert state._post_forward_hook_handle.id in model._forward_hooks
    assert {"unshard", "reshard", "post_backward", "wait_for_unshard", "finalize_backward", "_init_mp_dtypes"} <= set(
        dir(weights)
    )
    assert weights.fsdp_params[0].sharded_param is model.weight
    model.set_requires_gradient_sync(False)
    model(torch.ones(1, 2)).sum().backward()
    assert weights.fsdp_params[0]._unsharded_param.grad.tolist() == [[1, 1], [1, 1]]


def test_a_dispatch_mode_sees_each_draw_with_its_tag_schema_and_generator():
    seen, generator = [], torch.Generator()

    class Mode(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names = [argument.name for argument in func._schema.arguments]
            seen.append(
                (torch.Tag.nondeterministic_seeded in func.tags, "generator" in names, kwargs["generator"]._cdata)
            )
            return func(*args, **kwargs)

    with Mode():
        torch.rand(1, generator=generator)
    assert seen == [(True, True, generator._cdata)]


def test_autocast_reads_its_switch_when_it_is_entered():
    context = torch.autocast("cpu")
    context._enabled = False
    with context:
        assert not torch.is_autocast_enabled("cpu")


def test_the_profiler_gives_a_peak_that_older_tensors_do_not_lower_when_they_are_freed():
    from sweepgrad.runtime.memory import Peak

    with Peak(torch.device("cpu")):
        older = torch.empty(5000)
    with Peak(torch.device("cpu")) as peak:
        del older
        first = torch.empty(1000)
        peak.add_up()
        second = torch.empty(2000)
        del first, second
        torch.empty(2500)
    assert peak.bytes == 4 * 3000


def test_torchs_build_can_be_read_without_importing_it():
    from sweepgrad.driver import gpus

    assert gpus.count() == (torch.cuda.device_count() if torch.cuda.is_available() else 0)


def test_a_dry_run_shows_the_script_that_submitit_submits(tmp_path, monkeypatch):
    import submitit

    from sweepgrad.driver.sbatch import Shape
    from sweepgrad.spec.launchers import SlurmKeys

    monkeypatch.setattr(submitit.SlurmExecutor, "affinity", classmethod(lambda _: 2))
    shape = Shape.choices(SlurmKeys(), 2, wants_gpus=True)[0]
    executor = submitit.SlurmExecutor(tmp_path, python=shape.python())
    executor.update_parameters(**shape.parameters("name"))
    with warnings.catch_warnings(action="error"):
        assert executor._make_submission_file_text(executor._submitit_command_str, "") == shape.script("name", tmp_path)


def test_hydras_file_source_names_files_and_reads_headers():
    from sweepgrad.config.source import TypedFiles

    assert TypedFiles._normalize_file_name("a/b") == "a/b.yaml"
    assert TypedFiles._get_header_dict("# @package _global_\n") == {"package": "_global_"}


def test_wandb_has_each_setting_and_its_loss_costs_nothing(monkeypatch):
    import wandb

    from sweepgrad.tracking import runs
    from sweepgrad.tracking.state import Destination

    assert set(runs.QUIET) <= set(wandb.Settings.model_fields)
    given = []
    monkeypatch.setitem(runs.QUIET, "x_dropped_by_a_later_sdk", True)
    monkeypatch.setattr(wandb, "setup", given.append)
    runs.set_up(Destination("project", None, None))
    assert (given[0].mode, given[0].x_disable_stats) == ("offline", True)


def test_a_workspace_keeps_the_name_and_id_that_it_is_saved_under():
    from wandb_workspaces.workspaces import Workspace

    workspace = Workspace(entity="lab", project="project")
    workspace._internal_name, workspace._internal_id = "nw-own-v", "own"
    model = workspace._to_model()
    assert (model.name, model.id) == ("nw-own-v", "own")


def test_every_collective_is_an_operator_that_is_noted():
    from sweepgrad.measure.collectives import OPERATORS

    every = {name.removeprefix("c10d::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")}
    assert every - {"check_for_nan"} <= set(OPERATORS) <= every | {"gather_into_tensor_"}
    for name in every & set(OPERATORS):
        sized = OPERATORS[name][1]
        arguments = [argument.name for argument in getattr(torch.ops.c10d, name).default._schema.arguments]
        assert "process_group" in arguments and (sized is None or sized in arguments)


def test_a_waiting_rank_is_known_by_these_frames(group):
    c10d = dist.distributed_c10d
    assert "global_ranks_in_group" in inspect.signature(c10d._new_process_group_helper).parameters
    assert torch.autograd.graph._engine_run_backward.__code__.co_filename.endswith("/torch/autograd/graph.py")
    assert dist.ProcessGroup.unbox(group.boxed()) in c10d._world.pg_group_ranks
