"""Start Hydra for the command line: compose its own config, call its sweeper, and turn its errors into ours."""

import contextlib
import io
import logging
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from sweepgrad.config import axes, grid, names, tree
from sweepgrad.config.configs import at_hand
from sweepgrad.config.files import CONF, Where, read_global
from sweepgrad.config.overrides import parse
from sweepgrad.config.source import ROOT
from sweepgrad.errors import BadInput
from sweepgrad.secrets import hidden as secrets
from sweepgrad.spec import values
from sweepgrad.spec.request import Request

GRID = "hydra_plugins.sweepgrad_launcher.sweeper.GridSweeper"
BASIC = "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"
OPTUNA = "hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper"


class Composer:
    """It takes over Hydra's global state, so it is for the command line only."""

    def __init__(self, arguments: Sequence[str], multirun: bool, where: Where) -> None:
        version.setbase("1.3")
        _register_plugins()
        self.multirun = multirun
        self.secrets = secrets.of_input(arguments, [line.replace('"', "") for line in arguments])
        with self.refusing():
            overrides = parse(arguments)
            searchpath = next((o.value() for o in overrides if o.key_or_group == "hydra.searchpath"), None)
            self.configs = at_hand(where.folders, where.name, searchpath)
            overrides = [override for override in overrides if override.key_or_group != "hydra.searchpath"]
            self.lines = [re.sub(r"^hydra\.run\.dir=", f"{names.FOLDER}=", str(o.input_line)) for o in overrides]
            self.swept = [str(override.input_line) for override in overrides if override.is_sweep_override()]
            self.typed = axes.read(self.lines, self.configs)
            self.composed = self.configs.compose(grid.first_options(self.typed))
            self.config = self._config()
            may_sweep = multirun or self.config.hydra.mode == RunMode.MULTIRUN or self.is_optuna
            if self.swept and not may_sweep:
                fix = "Add -m to sweep over them, or quote it if it is one text."
                raise BadInput(f"{self.swept[0]} is a list of values. {fix}")

    @property
    def is_optuna(self) -> bool:
        return bool(self.config.hydra.sweeper.get("_target_") == OPTUNA)

    def _config(self) -> DictConfig:
        """Hydra's own keys, beside the values that are not swept, which its ${...} may read."""
        own = [line for line in self.lines if line.lstrip("+~").startswith("hydra.")]
        config = self.configs.load_configuration(ROOT, self.composed.lines + own, RunMode.MULTIRUN)
        fixed = {
            key: axis.values[0]
            for key, axis in self.typed.items()
            if not (axis.is_group or axis.is_swept or key.startswith("hydra."))
        }
        settings = tree.lay_over(self.composed.settings, fixed)
        with open_dict(config):
            for key in [key for key in config if key != "hydra"]:
                del config[key]
            config.update(settings)
        is_single = (
            not self.multirun and config.hydra.mode != RunMode.MULTIRUN and "dir" in self.composed.hydra.get("run", {})
        )
        if (
            is_single
            and tree.plain(config.hydra.sweep)["dir"] == read_global(CONF / "config.yaml")["hydra"]["sweep"]["dir"]
        ):
            config.hydra.sweep.dir = self.composed.hydra["run"]["dir"]
        HydraConfig.instance().set_config(config)  # for ${hydra:...}
        OmegaConf.set_readonly(config.hydra, False)
        return config

    def run(self, carry_out: Callable[[Request], Any]) -> int:
        """Hydra hands `carry_out` to the launcher as its task. The launcher calls it once, for the whole grid."""
        with self.refusing():
            keys = tree.plain(self.config.hydra.sweeper)
            if (target := keys.pop("_target_", None)) not in (GRID, BASIC):
                raise BadInput(f"The sweeper {target} cannot be used here. Set {names.SWEEPER} to basic or optuna.")
            if unknown := [key for key in keys if key not in ("params", "max_batch_size")]:
                fix = f"Add {names.SWEEPER}=optuna, or remove it."
                raise BadInput(f"hydra.sweeper.{unknown[0]} is no key of a grid. {fix}")
            with open_dict(self.config.hydra):
                del self.config.hydra["sweeper"]
                self.config.hydra.sweeper = {"_target_": GRID, "max_batch_size": keys.get("max_batch_size")}
            return int(self.sweep(self.lines, carry_out))

    def sweep(self, lines: list[str], task: Callable[..., Any]) -> Any:
        """As Hydra's own multirun, with the config that is composed already."""
        with self.refusing():
            callbacks = Callbacks(self.config)
            callbacks.on_multirun_start(config=self.config, config_name=self.configs.name)
            context = HydraContext(config_loader=self.configs, callbacks=callbacks)
            sweeper = Plugins.instance().instantiate_sweeper(
                config=self.config, hydra_context=context, task_function=task
            )
            outcome = sweeper.sweep(lines)
            callbacks.on_multirun_end(config=self.config, config_name=self.configs.name)
            return outcome

    def show(self, part: str, package: str | None, resolve: bool) -> str:
        """Like Hydra's --cfg, but it takes a grid too. A swept group is shown with its first option."""
        with self.refusing():
            every = grid.with_those_of_files(self.typed, self.configs)[1]
            swept = [f"{key}={axis.shown}" for key, axis in every.items() if axis.is_swept]
            typed = tree.plain(self.config)
            shown: Any = tree.plain(Hydra("sweepgrad", self.configs).get_sanitized_cfg(self.config, part), resolve)
        hidden = secrets.of_input(typed, [shown, swept])
        head, shown = "".join(f"# swept: {line}\n" for line in hidden.hide(swept)), hidden.hide(shown)
        if package not in (None, "_global_"):
            if (shown := tree.find(shown, str(package))) is tree.ABSENT:
                raise values.refuse("--package", package, "the config has no such key.")
            if not isinstance(shown, dict | list):
                return f"{values.show(shown)}\n"
            head += f"# @package {package}\n"
        return head + OmegaConf.to_yaml(shown)

    def info(self, topic: str) -> str:
        """Hydra's --info, without secrets."""
        hydra = Hydra("sweepgrad", self.configs)
        hydra.compose_config = lambda *_, **__: self.config.copy()  # type: ignore[method-assign]
        root = logging.getLogger()  # Hydra prints through it.
        before = list(root.handlers), root.level
        with self.refusing(), contextlib.redirect_stdout(io.StringIO()) as out:
            hydra.show_info(topic, ROOT, self.composed.lines, RunMode.MULTIRUN)
        root.handlers = before[0]
        root.setLevel(before[1])
        config = tree.plain(self.config)
        return str(secrets.of_input(config, config).hide(out.getvalue()))

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        with self.secrets.kept_out_of_refusals(), _plain_errors():
            yield


def _register_plugins() -> None:
    """Hydra's own scan does not find the plugins of an editable install."""
    from hydra_plugins.sweepgrad_launcher.local import LocalLauncher
    from hydra_plugins.sweepgrad_launcher.slurm import SlurmLauncher
    from hydra_plugins.sweepgrad_launcher.sweeper import GridSweeper

    for plugin in (GridSweeper, LocalLauncher, SlurmLauncher):
        Plugins.instance().register(plugin)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        cause: BaseException | None = error
        while cause is not None:  # Hydra wraps what a plugin raises.
            if isinstance(cause, BadInput):
                raise cause from None
            cause = cause.__cause__ or cause.__context__
        raise BadInput(" ".join(_in_plain_words(error).split())) from None
    except KeyError as error:
        if traceback.extract_tb(error.__traceback__)[-2].name != "_load_configuration_impl":  # Hydra reads them there.
            raise
        fix = "that variable is not set. Set it, or remove it: jobs inherit the environment anyway."
        raise values.refuse("hydra.job.env_copy", error.args[0], fix) from None


def _in_plain_words(error: Exception) -> str:
    """Hydra's and OmegaConf's errors say what went wrong only in their text."""
    message = str(error).split("Config search path")[0]
    if missing := re.match(r"Could not override '(hydra\.[^']*)'", message):
        return _no_such_key(missing[1])
    unset = re.match(r"Error merging override (.*)", message)
    if unset and "${" not in unset[1]:
        return f"{unset[1]} is not valid: {str(error.__cause__).splitlines()[0]}."
    if not unset and isinstance(error, GrammarParseError):
        unset = re.search(r"full_key: (.*)", message)
    if unset:
        return f"{unset[1]} cannot be set. If it holds a ${{, close it with }}, or write \\${{ for the text itself."
    if unknown := re.search(r"Interpolation key '(\w+)' not found", message):
        return (
            f"${{{unknown[1]}}} names no key. For a variable, write ${{oc.env:{unknown[1]}}}, or in "
            f"hydra.launcher.setup ${unknown[1]}, which is left to the job's shell."
        )
    return message


def _no_such_key(key: str) -> str:
    if key.startswith("hydra.sweeper."):
        return f"There is no key {key} in this sweeper. Optuna's keys need hydra/sweeper=optuna."
    if key.startswith("hydra.launcher."):
        return (
            f"There is no key {key} in this launcher. Slurm's keys need hydra/launcher=slurm, and "
            "`--cfg hydra` lists them. Other sbatch options go under hydra.launcher.additional_parameters."
        )
    hint = values.suggestion(key, ["hydra.sweep.dir"]) or " `--cfg hydra` lists Hydra's keys."
    return f"There is no key {key}.{hint}"
