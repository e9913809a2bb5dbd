"""The user's W&B mode, server and key, found where the SDK looks for them but without its second of imports."""

import configparser
import contextlib
import netrc
import os
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from sweepgrad.errors import BadInput
from sweepgrad.folder.files import Json
from sweepgrad.spec import values
from sweepgrad.spec.tracking import WandbKeys, read_group, read_tags, read_text

HOSTED = "https://api.forge.coreweave.com"
HOSTED_NAMES = ("api.forge.coreweave.com", "api.wandb.ai")  # `wandb login` has stored keys under both.
MODES = {
    "online": "online",
    "run": "online",
    "shared": "online",
    "offline": "offline",
    "dryrun": "offline",
    "disabled": "disabled",
}
LABELS: dict[str, tuple[str, values.Reader]] = {  # for each key, the SDK's variable and its reader
    "group": ("WANDB_RUN_GROUP", read_group),
    "tags": ("WANDB_TAGS", read_tags),
    "notes": ("WANDB_NOTES", read_text),
}
NO_KEY = "no W&B key was found (run `wandb login`, or set WANDB_API_KEY)"
LONGEST_NAME = 128  # of a project or an entity: W&B's limit


def resolve(keys: WandbKeys, warn: Callable[[str], None]) -> Json:
    """The same settings, with a project, and a mode of online, offline or disabled. Others only if set."""
    wandb: Json = {"project": keys.project or _setting("project") or "sweepgrad", "entity": entity(keys.entity)}
    mode = _mode_of_the_sdk() if keys.mode == "auto" else keys.mode
    if mode != "disabled":
        check_names(wandb["project"], wandb["entity"])
    if mode == "online" and not has_key():
        warn(f"W&B is offline for this sweep, because {NO_KEY}.")
        mode = "offline"
    if mode == "auto":
        mode = "online" if has_key() else "offline"
    own = {"group": keys.group, "tags": keys.tags, "notes": keys.notes, "system_metrics": keys.system_metrics}
    for name, (variable, read) in LABELS.items():
        if not own[name] and mode != "disabled" and (value := os.environ.get(variable, "").strip()):
            own[name] = read(variable, value)
    return wandb | {"mode": mode} | {name: value for name, value in own.items() if value}


def _mode_of_the_sdk() -> str:
    """`auto` unless the user's variables or settings name one."""
    if values.word(_setting("disabled")) in values.ON:
        return "disabled"
    if not (asked := _setting("mode")):
        return "auto"
    if asked.lower() not in MODES:
        raise BadInput(f"WANDB_MODE={asked} is not a mode. Use online, offline or disabled, or set wandb.mode.")
    return MODES[asked.lower()]


def entity(given: str | None) -> str | None:
    return given or _setting("entity")


def check_names(project: str, entity: str | None) -> None:
    for key, name in (("project", project), ("entity", entity)):
        if name is not None and (not 0 < len(name.strip()) <= len(name) <= LONGEST_NAME or set(name) & set("/\\#?%:")):
            fix = f"W&B takes 1 to {LONGEST_NAME} characters, and none of / \\ # ? % or a colon."
            raise BadInput(f"wandb.{key}={name}: {fix}")


def server() -> str:
    return (_setting("base_url") or HOSTED).rstrip("/")


def has_key() -> bool:
    return bool(_key() or _setting("identity_token_file"))


def without_key(text: str) -> str:
    """An error may quote the request that caused it."""
    return text.replace(key, "<key>") if (key := _key()) else text


def _key() -> str | None:
    if key := _setting("api_key"):
        return key
    host = urlsplit(server()).netloc
    with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
        machines = netrc.netrc(os.path.expanduser(os.environ.get("NETRC") or "~/.netrc")).hosts
        # A `default` entry is left out: it is a password for something else.
        names = HOSTED_NAMES if host in HOSTED_NAMES else (host,)
        return next((machines[name][2] for name in names if name in machines), None)
    return None


def _setting(name: str) -> str | None:
    """From the environment, or from the files that `wandb login --host` and `wandb offline` write."""
    if value := os.environ.get(f"WANDB_{name.upper()}", "").strip():
        return value
    own = Path(os.path.expanduser(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb"))
    files = configparser.ConfigParser(interpolation=None)
    with contextlib.suppress(configparser.Error, ValueError):
        files.read([own / "settings", Path("wandb", "settings")])
    return files.get("default", name, fallback=None)
