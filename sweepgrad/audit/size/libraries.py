"""The models of transformers, diffusers and timm: weigh one by its config before it is loaded, or load a small one.

A small model is saved to a temporary folder and loaded from there by the library's own code. So the script's dtype,
quantisation and other options apply to it as they would to the real one.
"""

import contextlib
import copy
import functools
import importlib.util
import itertools
import tempfile
import zlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn

from sweepgrad.audit.size import configs
from sweepgrad.audit.size.guard import in_words
from sweepgrad.measure.importing import when_imported
from sweepgrad.measure.patching import wrap

Call = Callable[..., Any]
WHERE_IT_LIES = ("cache_dir", "revision", "token", "subfolder", "local_files_only", "force_download", "proxies")
OF_ITS_FILES = (*WHERE_IT_LIES, "variant", "use_safetensors", "gguf_file", "from_tf", "from_flax", "state_dict")
REPEATS = 2  # of a block


def _wrap_a_class_method(owner: Any, name: str, around: Call) -> None:
    original = vars(owner)[name].__func__
    setattr(
        owner, name, classmethod(functools.wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs)))
    )


def _parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _weigh(build: Callable[[], nn.Module]) -> int:
    """0 for a model that cannot be built without memory."""
    with contextlib.suppress(Exception), torch.random.fork_rng([]), torch.device("meta"):
        return _parameters(build())
    return 0


def _only(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in names}


class Weighing:
    def __init__(self, expect: Callable[[int], None]) -> None:
        """`expect` is told the parameters of each model, before any of its weights is read or downloaded."""
        self.expect = expect
        when_imported("transformers.modeling_utils", self._in_transformers)
        when_imported("diffusers.models.modeling_utils", self._in_diffusers)

    def _in_transformers(self, module: ModuleType) -> None:
        def load(original: Call, kind: Any, path: Any = None, /, *args: Any, **options: Any) -> Any:
            self.expect(_weigh(lambda: kind(_config_of(kind, path, options)[0])))
            return original(kind, *([path] if path else []), *args, **options)

        _wrap_a_class_method(module.PreTrainedModel, "from_pretrained", load)

    def _in_diffusers(self, module: ModuleType) -> None:
        def load(original: Call, kind: Any, path: Any, /, **options: Any) -> Any:
            self.expect(_weigh(lambda: kind.from_config(kind.load_config(path, **_only(options, WHERE_IT_LIES)))))
            return original(kind, path, **options)

        _wrap_a_class_method(module.ModelMixin, "from_pretrained", load)


def _config_of(kind: Any, path: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A config of its own, and the options that were no part of it."""
    options = dict(options)
    path = options.pop("pretrained_model_name_or_path", path)
    given = options.pop("config", None)
    if hasattr(given, "to_dict"):
        return copy.deepcopy(given), options
    for_the_model = _only(options, ("quantization_config", "dtype", "torch_dtype", "attn_implementation"))
    for_the_config = {name: value for name, value in options.items() if name not in for_the_model}
    config, unused = kind.config_class.from_pretrained(given or path, return_unused_kwargs=True, **for_the_config)
    return config, _only(unused, tuple(options)) | for_the_model


class SmallModels:
    def __init__(self, tell: Callable[[str], None]) -> None:
        """`tell` gets the words for each model that was made smaller."""
        self.tell = tell
        self._is_weighing = False
        when_imported("transformers.configuration_utils", self._in_configs)
        when_imported("transformers.modeling_utils", self._in_transformers)
        when_imported("diffusers.models.modeling_utils", self._in_diffusers)
        when_imported("timm.models._builder", self._in_timm)

    def _in_configs(self, module: ModuleType) -> None:
        """A script may size a head of its own by the config."""

        def read(original: Call, *args: Any, **options: Any) -> Any:
            found = original(*args, **options)
            self._shrink(found[0] if isinstance(found, tuple) else found)
            return found

        _wrap_a_class_method(module.PretrainedConfig, "from_dict", read)

    def _shrink(self, config: Any) -> None:
        if not self._is_weighing:
            real = copy.deepcopy(config)
            configs.shrink(config)
            if vars(real) != vars(config):
                _REAL.setdefault(type(config), real)

    def _in_transformers(self, module: ModuleType) -> None:
        wrap(module.PreTrainedModel, "__init__", self._build)
        _wrap_a_class_method(module.PreTrainedModel, "from_pretrained", self._load)

    def _build(self, original: Call, model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        """Each model's own __init__ comes here before it makes any layer."""
        self._shrink(config)
        if not self._is_weighing and (real := _REAL.pop(type(config), None)):
            self._is_weighing = True
            counts = [_weigh(functools.partial(model.__class__, copy.deepcopy(one))) for one in (config, real)]
            self._is_weighing = False
            self._tell_of(type(model), *counts)
        original(model, config, *args, **kwargs)

    def _tell_of(self, kind: type, small: int, real: int) -> None:
        counts = f" of {in_words(small)} parameters for {in_words(real)}" if small and real else ""
        self.tell(f"a smaller {kind.__name__}{counts}, with random weights")

    def _load(self, original: Call, kind: Any, path: Any = None, /, *args: Any, **options: Any) -> Any:
        config, rest = _config_of(kind, path, options)
        vars(config).pop("quantization_config", None)  # It tells how the real weights were packed.
        name = config.name_or_path or str(path)
        plain = copy.deepcopy(config)
        plain._attn_implementation = None
        rest = {key: value for key, value in rest.items() if key not in OF_ITS_FILES}
        if "flash" in str(rest.get("attn_implementation")) and not importlib.util.find_spec("flash_attn"):
            rest["attn_implementation"] = "sdpa"
        has_a_new_head = bool(config.architectures) and kind.__name__ not in config.architectures
        with _saved(lambda: kind(plain, *args), name, only_the_base=has_a_new_head) as folder:
            self._shrink(config)
            _REAL.pop(type(config), None)
            loaded = original(kind, folder, *args, config=config, **rest)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.name_or_path = model.config.name_or_path = name
        return loaded

    def _in_diffusers(self, module: ModuleType) -> None:
        def load(original: Call, kind: Any, path: Any, /, **options: Any) -> Any:
            real = kind.load_config(path, **_only(options, WHERE_IT_LIES))
            small = real | configs.of_a_diffusion_model(real)
            self._tell_of(kind, *(_weigh(functools.partial(kind.from_config, one)) for one in (small, real)))
            with _saved(lambda: kind.from_config(small), str(path)) as folder:
                return original(kind, folder, **{k: v for k, v in options.items() if k not in OF_ITS_FILES})

        _wrap_a_class_method(module.ModelMixin, "from_pretrained", load)

    def _in_timm(self, module: ModuleType) -> None:
        """Each of its architectures imports this function once the module has run."""

        def build(original: Call, kind: Call, variant: str, pretrained: bool, *args: Any, **options: Any) -> Any:
            model = original(kind, variant, False, *args, **options)
            real = _parameters(model)
            if not options.get("features_only"):  # That picks its blocks by their names.
                _cut_repeated_blocks(model)
            self._tell_of(type(model), _parameters(model), real)
            return model

        wrap(module, "build_model_with_cfg", build)


_REAL: dict[type, Any] = {}  # the latest config of each class as it was read, until its model has been told of


@contextlib.contextmanager
def _saved(build: Callable[[], Any], name: str, only_the_base: bool = False) -> Iterator[str]:
    """Like real weights, these are the same in every rank and run, differ from another model's, and use up none of
    the script's random numbers. A head that the real checkpoint lacks is left for the script to draw.
    """
    with tempfile.TemporaryDirectory() as folder:
        with torch.random.fork_rng([]), torch.device("cpu"):
            torch.default_generator.manual_seed(zlib.crc32(name.encode()))
            model = build().base_model if only_the_base else build()
        with _as_the_only_process():
            model.save_pretrained(folder)
        del model
        yield folder


@contextlib.contextmanager
def _as_the_only_process() -> Iterator[None]:
    """A library saves only on rank 0."""
    usual, torch.distributed.is_initialized = torch.distributed.is_initialized, lambda: False
    try:
        yield
    finally:
        torch.distributed.is_initialized = usual


def _cut_repeated_blocks(model: nn.Module) -> None:
    def kind(block: nn.Module) -> object:
        return type(block), [(name, parameter.shape) for name, parameter in block.named_parameters()]

    for stack in [module for module in model.modules() if isinstance(module, nn.Sequential | nn.ModuleList)]:
        runs = [list(run) for _, run in itertools.groupby(stack._modules.items(), lambda item: kind(item[1]))]
        kept = [block for run in runs for _, block in run[: REPEATS if _parameters(run[0][1]) else None]]
        if len(kept) < len(stack):
            stack._modules = {str(place): block for place, block in enumerate(kept)}
