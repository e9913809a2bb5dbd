"""What a config holds besides sweepgrad's keys, such as a group with no package: the task's arguments, or variables."""

from collections.abc import Callable, Sequence
from typing import Any

from sweepgrad.config import names, tree
from sweepgrad.errors import BadInput
from sweepgrad.spec import values
from sweepgrad.spec.cell import ARGUMENTS, KEYS

# From `task` to the names that its function takes, and whether it may take others.
Parameters = Callable[[str], tuple[Sequence[str], bool]]
FOR_INSTANTIATE = ("_target_", "_partial_", "_convert_", "_recursive_")


def settled(settings: dict[str, Any], is_read: Callable[[str], bool], parameters: Parameters) -> dict[str, Any]:
    """A cell's keys. Any other name must be a parameter of the task's function, or be read by some ${...}."""
    own = {
        name: value
        for name, value in settings.items()
        if name not in KEYS or (isinstance(value, dict) and name not in ARGUMENTS)  # as from a group named `optimizer`
    }
    if not own:
        return settings
    keys = {name: value for name, value in settings.items() if name not in own}
    arguments: dict[str, Any] = {}
    if "_target_" in own.get("task", {}):
        keys["task"], arguments = _as_a_call(own.pop("task"))
    task = KEYS["task"].read("task", keys.get("task", KEYS["task"].default))
    is_task = task and not KEYS["script"].read("script", keys.get("script"))
    taken, takes_others = parameters(task) if own and is_task else ((), False)
    for name, value in own.items():
        if name in taken or (takes_others and isinstance(value, dict | list) and not is_read(name)):
            arguments[name] = value
        elif is_read(name):
            continue
        elif isinstance(value, dict):
            fix = (
                f"Give the task's function a parameter {name}"
                if is_task
                else "Put what the script takes under script_args"
            )
            raise BadInput(f"The config has {name}, which nothing uses. {fix}, or read it with ${{{name}.KEY}}.")
        else:
            raise names.no_such_key(name, [value], taken)
    return keys | {"task_args": tree.merged(arguments, values.mapping("task_args", keys.get("task_args")))}


def _as_a_call(node: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A `task` that is written for hydra.utils.instantiate, as `module:function` and its arguments."""
    module, _, function = str(node["_target_"]).rpartition(".")
    return f"{module}:{function}", {name: value for name, value in node.items() if name not in FOR_INSTANTIATE}


def name_in_a_cell(key: str) -> str:
    """Where a swept key's values end up."""
    if key in KEYS or key.startswith(names.ARGUMENTS):
        return key
    return names.TASK_ARGUMENT + key.removeprefix("task.")
