"""What `accelerate launch` would do: its options and its config file become a number of ranks, and variables."""

import os
from pathlib import Path
from typing import Any

import yaml

from sweepgrad.errors import BadInput
from sweepgrad.spec import values
from sweepgrad.spec.launch import Launch, options

SWITCHES = (
    "q quiet cpu multi_gpu tpu enable_cpu_affinity dynamo_use_fullgraph dynamo_use_dynamic "
    "dynamo_use_regional_compilation use_deepspeed use_fsdp use_parallelism_config use_megatron_lm same_network m "
    "module no_python downcast_bf16 debug"
)
OPTIONS = (
    "config_file mixed_precision num_processes num_machines num_cpu_threads_per_process gpu_ids machine_rank "
    "main_process_ip main_process_port t tee log_dir role rdzv_backend rdzv_conf max_restarts monitor_interval "
    "main_training_function gradient_accumulation_steps gradient_clipping"
)
PREFIXES = ("fsdp_", "dynamo_", "deepspeed_", "zero", "offload_", "megatron_lm_", "parallelism_config_", "fp8_")
BEYOND = {"use_deepspeed": "DeepSpeed", "use_megatron_lm": "Megatron-LM", "tpu": "a TPU"}
BEYOND["use_parallelism_config"] = "tensor or context parallelism"
TYPES = {"deepspeed": "use_deepspeed", "megatron_lm": "use_megatron_lm", "xla": "tpu", "tpu": "tpu", "fsdp": "use_fsdp"}
FSDP_DEFAULTS = {
    "fsdp_version": "1",
    "fsdp_sharding_strategy": "FULL_SHARD",
    "fsdp_reshard_after_forward": "true",
    "fsdp_min_num_params": "100000000",
    "fsdp_use_orig_params": "true",
    "fsdp_cpu_ram_efficient_loading": "true",
    "fsdp_sync_module_states": "true",
}


def accelerate(launcher: str, launch: Launch) -> None:
    """Takes the launcher's options out of `launch.words`, and fills in what they say."""
    words, variables = launch.words, launch.variables
    if launcher == "accelerate":
        if words[:1] != ["launch"]:
            raise BadInput("Of accelerate's commands, only `accelerate launch train.py` can be audited.")
        words = words[1:]
    typed, launch.words = options("accelerate launch", words, SWITCHES, OPTIONS, PREFIXES)
    file = _config_file(typed, variables)
    given = (_config(file, chosen=bool(typed.keys() & {"cpu", "multi_gpu", *TYPES.values()})) if file else {}) | typed
    for name in (name for name in BEYOND if name in given):
        where = f"--{name}" if name in typed else file
        raise BadInput(f"{where} asks for {BEYOND[name]}, which cannot be audited. Launch with --multi_gpu or FSDP.")

    if "num_processes" in given:
        launch.ranks = values.integer(1)("--num_processes", given["num_processes"])
        launch.ranks_from = (
            f"--num_processes {launch.ranks}" if "num_processes" in typed else f"num_processes in {file}"
        )
    elif "cpu" in given:
        launch.ranks, launch.ranks_from = 1, "--cpu"
    elif given.get("gpu_ids", "all") != "all":
        launch.ranks, launch.ranks_from = len(given["gpu_ids"].split(",")), "--gpu_ids"
    else:
        launch.ranks, launch.ranks_from = launch.one_for_each_gpu()
    launch.nodes = values.integer(1)("--num_machines", given.get("num_machines", 1))

    precision = values.choice("no", "fp16", "bf16", off="no")("--mixed_precision", given.get("mixed_precision", "no"))
    variables["ACCELERATE_MIXED_PRECISION"] = precision
    if "cpu" in given:
        variables["ACCELERATE_USE_CPU"] = "true"
    if given.get("gpu_ids", "all") != "all":
        variables["CUDA_VISIBLE_DEVICES"] = given["gpu_ids"]
    variables |= {f"ACCELERATE_{name.upper()}": given[name] for name in given if name.startswith("dynamo_")}
    if "use_fsdp" in given:
        variables["ACCELERATE_USE_FSDP"] = "true"
        for name, value in (FSDP_DEFAULTS | given).items():
            if name.startswith("fsdp_"):
                variables[name.upper().replace("LAYER_CLS", "CLS")] = value
    for name in ("gradient_accumulation_steps", "gradient_clipping"):
        if name in typed:
            launch.notes.append(f"accelerate launch hands its own --{name} only to DeepSpeed, so it has no effect.")


def _config_file(typed: dict[str, str], variables: dict[str, str]) -> Path | None:
    if "config_file" in typed:
        return values.path("--config_file", typed["config_file"])
    environment = os.environ | variables
    home = environment.get("HF_HOME") or f"{environment.get('XDG_CACHE_HOME', '~/.cache')}/huggingface"
    default = Path(os.path.expanduser(home), "accelerate", "default_config.yaml")
    return default if os.path.isfile(default) and "cpu" not in typed else None


def _config(file: Path, chosen: bool) -> dict[str, str]:
    """Its settings under the names of the options. `chosen`: an option has already said what kind of launch it is."""
    try:
        config = yaml.safe_load(file.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not valid YAML or JSON"
        raise values.refuse("--config_file", file, f"{why}. Name a file that `accelerate config` wrote.") from None
    if not (isinstance(config, dict) and "distributed_type" in config):
        raise values.refuse("--config_file", file, "it has no distributed_type. Write it with `accelerate config`.")
    found: dict[str, Any] = {}
    for group in ("fsdp", "dynamo"):
        inner = values.mapping(f"{group}_config", config.get(f"{group}_config"))
        found |= {f"{group}_{name.removeprefix(group + '_')}": value for name, value in inner.items()}
    found |= {name: config.get(name) for name in ("num_processes", "num_machines", "mixed_precision", "gpu_ids")}
    found |= {"cpu": config.get("use_cpu") or None, "use_parallelism_config": config.get("parallelism_config") or None}
    if not chosen and (kind := TYPES.get(values.word(config["distributed_type"]))):
        found[kind] = True
    return {name: values.show(value) for name, value in found.items() if value is not None}
