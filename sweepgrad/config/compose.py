"""Start Hydra on the packaged configs, and turn its errors into ours."""

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict

from hydra import version
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.hydra import Hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sweepgrad.config import axes, grid, names, sites
from sweepgrad.config.files import CONF, choose_experiment, config_folder
from sweepgrad.config.overrides import parse
from sweepgrad.config.source import TypedFiles
from sweepgrad.errors import BadInput
from sweepgrad.spec import secrets, values
from sweepgrad.spec.cell import Cell
from sweepgrad.spec.launchers import LAUNCHERS
from sweepgrad.spec.request import Options, Request


class Composer:
    """It takes over Hydra's global state, so it is for the command line only."""

    def __init__(self, arguments: Sequence[str], multirun: bool, config_dir: str | None) -> None:
        version.setbase("1.3")
        _register_plugins()
        _register_defaults()
        search_path = ConfigSearchPathImpl()
        search_path.append("main", f"typed://{CONF}")
        folders = [config_folder("--config-dir", config_dir)] if config_dir else []
        for folder in folders:
            search_path.prepend("command-line", f"typed://{folder}")
        TypedFiles.sites = sites.site_files(folders)
        search_path.append("hydra", "pkg://hydra.conf")
        search_path.append("schema", "structured://")
        GlobalHydra.instance().clear()
        self.hydra = Hydra.create_main_hydra2("sweepgrad", search_path)
        self.lines: list[str] = []
        self.swept: list[str] = []
        self.secrets = secrets.of_input(arguments, [line.replace('"', "") for line in arguments])
        with self.secrets.kept_out_of_refusals():
            self._read(arguments, multirun)

    def _read(self, arguments: Sequence[str], multirun: bool) -> None:
        for override in parse(arguments):
            key, line = override.key_or_group, str(override.input_line)
            if override.is_sweep_override():
                if key == "experiment" or override.is_hydra_override():
                    raise BadInput(
                        f"{line}: {key} holds for the whole sweep, so it cannot be swept. Give it one value."
                    )
                if not multirun:
                    raise BadInput(
                        f"{line} is a list of values. Add -m to sweep over them, or quote it if it is one text."
                    )
                self.swept.append(line)
            if key == "experiment":
                known = self.hydra.config_loader.get_group_options(key)
                line = f"{key}={choose_experiment(override.value(), known) or 'null'}"
            elif key == names.LAUNCHER:
                line = f"{key}={sites.choose(key, override.value(), TypedFiles.sites)}"
            self.lines.append(re.sub(r"^hydra\.run\.dir=", f"{names.FOLDER}=", line))

    def run(self, carry_out: Callable[[Request], int]) -> int:
        """Hydra hands `carry_out` to the launcher as its task, and the launcher calls it once, for the whole grid."""
        with self.secrets.kept_out_of_refusals(), _plain_errors():
            return self.hydra.multirun("config", carry_out, self.lines, with_log_configuration=False)

    def show(self, part: str, resolve: bool) -> str:
        """Like Hydra's --cfg, but it takes a grid too."""
        with self.secrets.kept_out_of_refusals(), _plain_errors():
            config = self.hydra.compose_config("config", self.lines, RunMode.MULTIRUN)
            swept = axes.of_params(config.hydra.sweeper.params)
            typed = {line.lstrip("+").partition("=")[0] for line in self.lines}
            swept = [line for line in swept if line.partition("=")[0] not in typed] + self.swept
            typed_config = grid.plain(config)
            shown = grid.plain(self.hydra.get_sanitized_cfg(config, part), resolve=resolve)
        hidden = secrets.of_input(typed_config, [shown, swept])
        return "".join(f"# swept: {line}\n" for line in hidden.hide(swept)) + OmegaConf.to_yaml(hidden.hide(shown))


def _register_plugins() -> None:
    """Hydra's own scan does not find the plugins of an editable install."""
    from hydra_plugins.sweepgrad_launcher.local import LocalLauncher
    from hydra_plugins.sweepgrad_launcher.slurm import SlurmLauncher
    from hydra_plugins.sweepgrad_launcher.sweeper import GridSweeper

    for plugin in (TypedFiles, GridSweeper, LocalLauncher, SlurmLauncher):
        Plugins.instance().register(plugin)


def _register_defaults() -> None:
    """The files in conf/ name these nodes, and so hold no default of their own."""
    store = ConfigStore.instance()
    store.store("keys", asdict(Cell()) | asdict(Options()))
    for name, keys in LAUNCHERS.items():
        store.store(f"{name}_keys", asdict(keys()), group=names.LAUNCHER)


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
        message = str(error).split("Config search path")[0] if isinstance(error, MissingConfigException) else str(error)
        found = re.match(r"Could not override '(hydra\.[^']*)'", message)
        if found and not found[1].startswith("hydra.launcher."):
            hint = values.suggestion(found[1], ["hydra.sweep.dir"]) or " `--cfg hydra` lists Hydra's keys."
            message = f"There is no key {found[1]}.{hint}"
        elif found:
            message = (
                f"There is no key {found[1]} in this launcher. Slurm's keys need hydra/launcher=slurm, and "
                "`--cfg hydra` lists them. Other sbatch options go under hydra.launcher.additional_parameters."
            )
        elif found := re.match(r"Error merging override (.*)", message):
            message = (
                f"{found[1]} cannot be set. If it holds a ${{, close it with }}, or write \\${{ for the text itself."
            )
        elif found := re.search(r"Interpolation key '(\w+)' not found", message):
            message = (
                f"${{{found[1]}}} names no key. For a variable, write ${{oc.env:{found[1]}}}, or in "
                f"hydra.launcher.setup ${found[1]}, which is left to the job's shell."
            )
        raise BadInput(" ".join(message.split())) from None
    except KeyError as error:
        if traceback.extract_tb(error.__traceback__)[-2].name != "_load_configuration_impl":  # Hydra reads them there.
            raise
        fix = "that variable is not set. Set it, or remove it: jobs inherit the environment anyway."
        raise values.refuse("hydra.job.env_copy", error.args[0], fix) from None
