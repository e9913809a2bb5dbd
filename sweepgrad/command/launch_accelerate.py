"""What `accelerate launch` would do: its options and its config file become a number of ranks, and variables."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from sweepgrad.command.launcher import Launch, options
from sweepgrad.errors import BadInput
from sweepgrad.spec import values
from sweepgrad.spec.environment import current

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
FROM_THE_FILE = ("num_processes", "num_machines", "mixed_precision", "gpu_ids")
PREFIXES = ("fsdp_", "dynamo_", "deepspeed_", "zero", "offload_", "megatron_lm_", "parallelism_config_", "fp8_")
BEYOND = {"use_megatron_lm": "Megatron-LM", "tpu": "a TPU"}
BEYOND["use_parallelism_config"] = "tensor or context parallelism"
TYPES = {"deepspeed": "use_deepspeed", "megatron_lm": "use_megatron_lm", "xla": "tpu", "tpu": "tpu", "fsdp": "use_fsdp"}
DEVICES = ("gpu", "cpu", "npu", "mlu", "sdaa", "musa", "xpu", "hpu", "neuron")
DISTRIBUTED_TYPE = values.choice("no", *(f"multi_{device}" for device in DEVICES), *TYPES, off="no")
FSDP_DEFAULTS = {
    "fsdp_version": "1",
    "fsdp_sharding_strategy": "FULL_SHARD",
    "fsdp_reshard_after_forward": "true",
    "fsdp_min_num_params": "100000000",
    "fsdp_use_orig_params": "true",
    "fsdp_cpu_ram_efficient_loading": "true",
    "fsdp_sync_module_states": "true",
}
DEEPSPEED = {  # its options, and their variables after ACCELERATE_
    "gradient_accumulation_steps": "GRADIENT_ACCUMULATION_STEPS",
    "gradient_clipping": "GRADIENT_CLIPPING",
    "zero_stage": "DEEPSPEED_ZERO_STAGE",
    "zero3_init_flag": "DEEPSPEED_ZERO3_INIT",
    "zero3_save_16bit_model": "DEEPSPEED_ZERO3_SAVE_16BIT_MODEL",
    "offload_optimizer_device": "DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "offload_param_device": "DEEPSPEED_OFFLOAD_PARAM_DEVICE",
    "deepspeed_config_file": "DEEPSPEED_CONFIG_FILE",
    "deepspeed_moe_layer_cls_names": "DEEPSPEED_MOE_LAYER_CLS_NAMES",
}


def accelerate(launcher: str, launch: Launch) -> None:
    """Takes the launcher's options out of `launch.words`, and fills in what they say."""
    words, variables = launch.words, launch.variables
    if launcher == "accelerate":
        if words[:1] != ["launch"]:
            raise BadInput("Of accelerate's commands, only `accelerate launch train.py` can be audited.")
        words = words[1:]
    typed, launch.words = options("accelerate launch", words, SWITCHES, OPTIONS, PREFIXES)
    file = _config_file(typed, variables, launch.workdir)
    given = (_config(file, chosen=bool(typed.keys() & {"cpu", "multi_gpu", *TYPES.values()})) if file else {}) | typed
    if name := next((name for name in BEYOND if name in given), None):
        where = f"--{name}" if name in typed else file
        raise BadInput(f"{where} asks for {BEYOND[name]}, which cannot be audited. Use DDP, FSDP or DeepSpeed.")

    def key(name: str) -> str:
        return f"--{name}" if name in typed else f"{file}: {name}"

    if (gpu_ids := given.get("gpu_ids", "all").strip("[]").replace(" ", "")).lower() not in ("all", ""):
        if not re.fullmatch(r"((\d+|(GPU|MIG)-[\w/-]+)(,|$))+", gpu_ids):
            raise values.refuse(key("gpu_ids"), gpu_ids, "use all, or numbers such as 0,1.")
        variables["CUDA_VISIBLE_DEVICES"] = gpu_ids
    if "num_processes" not in given:
        launch.ranks, launch.ranks_from = (1, "--cpu") if "cpu" in given else launch.one_for_each_gpu()
    elif "{" not in given["num_processes"]:  # With a placeholder, the key world_size decides.
        launch.ranks = values.integer(1)(key("num_processes"), given["num_processes"])
        launch.ranks_from = f"{key('num_processes')} {launch.ranks}"
    if "{" not in (nodes := given.get("num_machines", "1")):
        launch.nodes = values.integer(1)(key("num_machines"), nodes)

    if "{" in (precision := given.get("mixed_precision", "no")):
        precision = precision.replace("{amp}", "{amp:fp32=no}")
    else:
        precision = values.choice("no", "fp16", "bf16", off="no")(key("mixed_precision"), precision)
    variables["ACCELERATE_MIXED_PRECISION"] = precision
    if "cpu" in given:
        variables["ACCELERATE_USE_CPU"] = "true"
    variables |= {f"ACCELERATE_{name.upper()}": given[name] for name in given if name.startswith("dynamo_")}
    if "use_fsdp" in given:
        variables["ACCELERATE_USE_FSDP"] = "true"
        for name, value in (FSDP_DEFAULTS | given).items():
            if name.startswith("fsdp_"):
                variables[name.upper().replace("LAYER_CLS", "CLS")] = value
    if "use_deepspeed" in given:
        variables["ACCELERATE_USE_DEEPSPEED"] = "true"
        for name in sorted(DEEPSPEED.keys() & given.keys()):
            is_a_switch = name.startswith(("zero3", "offload"))
            variables[f"ACCELERATE_{DEEPSPEED[name]}"] = given[name].lower() if is_a_switch else given[name]
        return
    for name in ("gradient_accumulation_steps", "gradient_clipping"):
        if name in typed:
            launch.notes.append(f"accelerate launch hands its own --{name} only to DeepSpeed, so it has no effect.")


def _config_file(typed: dict[str, str], variables: dict[str, str], workdir: str) -> Path | None:
    if "config_file" in typed:
        return values.path("--config_file", Path(workdir, os.path.expanduser(typed["config_file"])))
    environment = current() | variables
    home = environment.get("HF_HOME") or f"{environment.get('XDG_CACHE_HOME', '~/.cache')}/huggingface"
    default = Path(os.path.expanduser(home), "accelerate", "default_config.yaml")
    return default if os.path.isfile(default) and "cpu" not in typed else None


def _config(file: Path, chosen: bool) -> dict[str, str]:
    """Its settings under the names of the options. `chosen`: an option has already said what kind of launch it is."""
    try:
        config = yaml.safe_load(file.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        line = f" at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        why = error.strerror if isinstance(error, OSError) else f"it is not valid YAML or JSON{line}"
        raise values.refuse("--config_file", file, f"{why}. Name a file that `accelerate config` wrote.") from None
    if not (isinstance(config, dict) and "distributed_type" in config):
        raise values.refuse("--config_file", file, "it has no distributed_type. Write it with `accelerate config`.")
    kind = DISTRIBUTED_TYPE(f"{file}: distributed_type", config["distributed_type"])
    found: dict[str, Any] = {"num_processes": 1} if kind == "no" and not chosen else {}
    if values.flag(f"{file}: fp16", config.get("fp16")):  # as early releases wrote it
        found["mixed_precision"] = "fp16"
    for group in ("fsdp", "dynamo", "deepspeed"):
        if not isinstance(inner := config.get(f"{group}_config") or {}, dict):
            raise values.refuse(f"{file}: {group}_config", inner, "put its entries below it, indented.")
        prefix = "" if group == "deepspeed" else f"{group}_"
        found |= {prefix + str(name).removeprefix(prefix): value for name, value in inner.items()}
    found |= {name: config[name] for name in FROM_THE_FILE if config.get(name) is not None}
    found["cpu"] = values.flag(f"{file}: use_cpu", config.get("use_cpu")) or None
    if not chosen:
        found["use_parallelism_config"] = config.get("parallelism_config") or None
        found |= {TYPES[kind]: True} if kind in TYPES else {}
    return {name: values.show(value) for name, value in found.items() if value is not None}
