"""Import what an order names, and note all that the import asks of its surroundings.

An import that does what a fork cannot inherit, or what only a run in its sandbox may do, is refused.
"""

import atexit
import contextlib
import gc
import importlib
import operator
import os
import random
import ssl
import sys
import tempfile
import threading
import types
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from sweepgrad.measure.patching import wrap
from sweepgrad.sandbox.files import libraries
from sweepgrad.sandbox.preload import bindings, loaded
from sweepgrad.sandbox.preload.checking import generators
from sweepgrad.sandbox.preload.loaded import Conditions, Loaded
from sweepgrad.sandbox.preload.order import Import, Order
from sweepgrad.sandbox.standin.cuda import CUDA_VERSION
from sweepgrad.sandbox.standin.views import is_outside
from sweepgrad.spec import environment, inputs

Call = Callable[..., Any]
OF_ONE_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT")
# Python's audit events for what changes a file, starts a process or reaches an address.
CHANGES_A_FILE = ("os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.link", "os.symlink", "os.truncate", "os.chmod")
REFUSED_EVENTS = {
    *("os.chown", "os.utime", "os.setxattr", "os.removexattr", "os.chdir", "sqlite3.connect"),
    *("subprocess.Popen", "os.system", "os.fork", "os.forkpty", "os.exec", "os.posix_spawn", "os.kill", "os.killpg"),
    *("socket.connect", "socket.sendto", "socket.sendmsg", "socket.getaddrinfo", "socket.gethostbyname"),
    *("socket.gethostbyaddr", "socket.getnameinfo"),
}
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
SURVIVES_A_FORK = "jemalloc_bg_thd\n"  # pyarrow's allocator does without this thread in a child.
WITH_A_GPU = {"is_available": True, "current_accelerator": torch.device("cuda")}
# A rank's patches change what these answer or make. The same holds for all else in torch.cuda and torch.accelerator.
PATCHED_IN_A_RANK = (
    (torch, ("compile", "get_device_module", "get_default_device")),
    (torch.amp, ("custom_fwd", "custom_bwd")),
    (torch.autocast, ("__init__",)),
    (torch.backends.cuda, ("is_built",)),
    (torch.distributed, ("is_nccl_available", "is_backend_available", "is_initialized")),
)


class Refused(BaseException):
    """It gets past a library's `except Exception`. This process is of no more use."""

    def __init__(self, library: str, why: str) -> None:
        super().__init__(library, why)
        self.library, self.why = library, why


def load(order: Order) -> None:
    """Raises Refused."""
    gc.disable()
    earlier, before = set(sys.modules), environment.current()
    # NVML says whether there is a GPU without starting CUDA.
    environment.set_variables({"PYTORCH_NVML_BASED_CUDA_CHECK": "1", **order.variables})
    recording = Recording(order)
    with recording.watching():
        gc.freeze()  # gc then lists only what is new.
        for wanted in order.imports:
            recording.take(wanted)
        recording.stop_listening()
        objects = gc.get_objects()
        recording.loaded.bindings = bindings.find(earlier, objects)  # while the recording's own wrappers stand
    recording.loaded.tensors = [one for one in objects if type(one) is torch.Tensor]
    environment.set_variables(dict.fromkeys(environment.current().keys() - before.keys()) | before)
    stamps = ((path, inputs.stamp(path, hashed=False)) for path in recording.files)
    recording.loaded.stamps = {path: stamp for path, stamp in stamps if stamp}
    loaded.current = recording.loaded
    gc.freeze()
    gc.enable()


class Recording:
    def __init__(self, order: Order) -> None:
        self.loaded = Loaded(order, list(sys.path))
        self.files: set[str] = set()  # the libraries' own that were read
        self._wanted: Import | None = None  # None between imports, and while this class itself is at work
        self._refused: Refused | None = None
        self._walker: tuple[types.CodeType, int] | None = None  # the instruction that goes through all variables
        self._written: set[str] = set()  # variables
        self._undo = contextlib.ExitStack()
        self._hook = partial(self._on_event)

    def take(self, wanted: Import) -> None:
        threads, states = _threads(), generators()
        self._wanted = wanted
        try:
            for folder in libraries.FOLDERS:  # A script may install another release before it imports one.
                self._ask(f"what is installed in {folder}", partial(_names_in, folder))
            module = importlib.import_module(wanted.module)
            if wanted.on_use:
                for name in wanted.names:
                    hasattr(module, name)
            else:
                __import__(wanted.module, fromlist=wanted.names)
        except Exception as error:  # Each run will meet it too, and show it.
            raise self._refused or Refused(wanted.library, f"raised {type(error).__name__}") from None
        finally:
            self._wanted = None
        if self._refused:
            raise self._refused
        if _threads() - threads:
            raise Refused(wanted.library, "started a thread")
        if generators() != states:
            self.loaded.packages[wanted.library].drew = True

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        sys.addaudithook(self._hook)
        sys.meta_path.insert(0, self)
        with self._undo:
            self._undo.callback(sys.meta_path.remove, self)
            self._watch_the_system()
            self._watch_torch()
            yield

    def stop_listening(self) -> None:
        """An audit hook cannot be removed, and Python calls it even for each id(). So it becomes a built-in no-op."""
        self._hook.__setstate__((operator.is_, (), {}, None))  # type: ignore[attr-defined]

    def _watch_the_system(self) -> None:
        self._wrap(type(os.environ), "__getitem__", self._read_variable)
        self._wrap(type(os.environ), "__iter__", self._read_all_variables)
        self._wrap(type(os.environ), "__setitem__", self._set_variable)
        self._wrap(type(os.environ), "__delitem__", self._set_variable)
        self._wrap(os, "getcwd", lambda _: self._ask("the working directory", lambda: os.getcwd()))
        self._wrap(os, "stat", self._stat)
        for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            abilities.add(os.stat)
        for owner, name in ((random, "seed"), (np.random, "seed"), (torch, "manual_seed")):
            self._wrap(owner, name, lambda *_, **__: self._refuse("set a seed"))
        self._wrap(tempfile, "mkdtemp", partial(self._name_a_temporary_folder, tempfile.gettempdir()))
        self._wrap(atexit, "register", self._register_exit_handler)
        for name in ("load_verify_locations", "set_default_verify_paths"):
            self._wrap(ssl.SSLContext, name, self._trust_certificates)

    def _watch_torch(self) -> None:
        for module in (torch.cuda, torch.accelerator):
            for name, value in list(vars(module).items()):
                if name in WITH_A_GPU:
                    self._wrap(module, name, partial(self._ask_for_a_gpu, module, name))
                elif type(value) is types.FunctionType and not name.startswith("_"):
                    self._wrap(module, name, partial(self._refuse_a_library, name))
        for owner, names in PATCHED_IN_A_RANK:
            for name in names:
                self._wrap(owner, name, partial(self._refuse_a_library, name))
        self._wrap(torch.cuda, "_lazy_init", lambda _: self._refuse("started CUDA"))

        def cuda_version(module: types.ModuleType) -> Any:
            true = vars(module)["cuda"]
            if not (self._wanted and is_outside(sys._getframe(1).f_code.co_filename)):
                return true
            expected = (true or CUDA_VERSION) if self.loaded.order.stand_in else None
            return self._ask("torch.version.cuda", partial(bindings.as_a_library, getattr, module, "cuda"), expected)

        self._undo.callback(setattr, torch.version, "__class__", type(torch.version))
        torch.version.__class__ = type("module", (type(torch.version),), {"cuda": property(cuda_version)})

    def _wrap(self, owner: Any, name: str, around: Call) -> None:
        def while_importing(original: Call, *args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if self._wanted else original(*args, **kwargs)

        def undo(original: Call, wrapper: Call) -> None:
            if getattr(owner, name) is wrapper:  # Or else a library has put its own around it.
                setattr(owner, name, original)

        original = getattr(owner, name)
        wrap(owner, name, while_importing)
        self._undo.callback(undo, original, getattr(owner, name))

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        wanted, self._wanted = self._wanted, None
        try:
            yield
        finally:
            self._wanted = wanted

    def _conditions(self, *more: str) -> list[Conditions]:
        """Those of the library, and of the package whose code is running, which a script may also import by itself."""
        assert self._wanted is not None
        frame: types.FrameType | None = sys._getframe()
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        running = str(frame.f_globals.get("__name__")) if frame else ""
        names = {self._wanted.library, running.partition(".")[0], *more} - sys.stdlib_module_names
        found = [self.loaded.packages[name] for name in names - {"torch", "numpy", "__main__"}]
        found += [self.loaded.on_use] if self._wanted.on_use else []
        for conditions in found:
            conditions.library = conditions.library or self._wanted.library
        return found

    def _refuse(self, why: str) -> NoReturn:
        assert self._wanted is not None
        self._refused = self._refused or Refused(self._wanted.library, why)
        raise self._refused

    def _ask(self, about: str, question: Callable[[], object], answer: object = None) -> Any:
        """Without an `answer`, the true one is taken."""
        with self._unwatched():
            answer = question() if answer is None else answer
        for conditions in self._conditions():
            conditions.questions.setdefault(about, (question, answer))
        return answer

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """As the first finder of modules, which finds none."""
        if self._wanted and "." not in name:
            for conditions in self._conditions(name):
                conditions.modules.add(name)

    def _read_variable(self, original: Call, variables: Any, name: str) -> Any:
        caller = _caller()
        if name not in self._written and (caller.f_code, caller.f_lasti) != self._walker:
            if name in OF_ONE_RANK:
                self._refuse(f"read {name}")
            with self._unwatched():
                value = os.environ.get(name)
            for conditions in self._conditions():
                conditions.variables[name] = value
        return original(variables, name)

    def _read_all_variables(self, original: Call, variables: Any) -> Any:
        caller = _caller()
        self._walker = caller.f_code, caller.f_lasti
        with self._unwatched():
            now = dict(os.environ)
        for conditions in self._conditions():
            conditions.walks.setdefault(caller.f_code.co_filename, now)
        return original(variables)

    def _set_variable(self, original: Call, variables: Any, name: str, *value: str) -> None:
        original(variables, name, *value)
        self._written.add(name)
        for conditions in self._conditions():
            conditions.sets[name] = value[0] if value else None

    def _stat(self, original: Call, path: Any, **options: Any) -> Any:
        if isinstance(path, str | os.PathLike) and not os.fsdecode(path).startswith(libraries.FOLDERS):
            self._ask_after(path, "whether there is", os.path.exists)
        return original(path, **options)

    def _ask_after(self, path: Any, what: str, question: Callable[[str], object]) -> None:
        """A rank asks again under its tracer, which so learns that the result rests on this file."""
        with self._unwatched():
            path = os.path.abspath(os.fsdecode(path))
            counts = inputs.is_the_users(path) and path not in map(os.path.abspath, sys.path)
        if counts:
            self._ask(f"{what} {path}", partial(question, path))

    def _register_exit_handler(self, _: Call, handler: Call, *args: Any, **kwargs: Any) -> Call:
        self.loaded.repeated.append(lambda: atexit.register(handler, *args, **kwargs))
        return handler

    def _name_a_temporary_folder(
        self, usual: str, _: Call, suffix: str | None = None, *others: Any, **named: Any
    ) -> str:
        """Each rank then makes it, in its sandbox."""
        if any([*others, *named.values()]):
            self._refuse("made a folder")
        path = os.path.join(usual, f"tmp{uuid.uuid4().hex[:8]}{suffix or ''}")
        self.loaded.repeated.append(partial(os.makedirs, path, 0o700, exist_ok=True))
        return path

    def _trust_certificates(self, original: Call, *args: Any, **kwargs: Any) -> None:
        """A rank that reads the same file finds its proxy's authority in it too."""
        original(*args, **kwargs)
        self.loaded.repeated.append(partial(original, *args, **kwargs))

    def _ask_for_a_gpu(self, module: types.ModuleType, name: str, original: Call, *args: Any, **kwargs: Any) -> Any:
        if not is_outside(_caller().f_code.co_filename):
            return original(*args, **kwargs)

        def question() -> object:
            return bindings.as_a_library(getattr, module, name)(*args, **kwargs)

        expected = WITH_A_GPU[name] if self.loaded.order.stand_in else None
        return self._ask(f"{module.__name__}.{name}()", question, expected)

    def _refuse_a_library(self, name: str, original: Call, *args: Any, **kwargs: Any) -> Any:
        if is_outside(_caller().f_code.co_filename):
            self._refuse(f"called torch's {name}")
        return original(*args, **kwargs)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._wanted is None:
            return
        if event == "open" and not isinstance(arguments[0], int):
            self._on_open(os.fsdecode(arguments[0]), arguments[2])
        elif event == "exec":
            self._on_code(arguments[0].co_filename)
        elif event == "import" and arguments[1]:  # a native module
            self._on_code(arguments[1])
        elif event in ("os.listdir", "os.scandir") and isinstance(arguments[0], str | os.PathLike):
            if not f"{os.fsdecode(arguments[0])}/".startswith(libraries.FOLDERS):
                self._ask_after(arguments[0], "what is in", _names_in)
        elif event in REFUSED_EVENTS or (event in CHANGES_A_FILE and not _is_bytecode(str(arguments[0]))):
            self._refuse(f"called {event}")

    def _on_open(self, path: str, flags: int) -> None:
        if flags & WRITING:
            if not (_is_bytecode(path) or path == os.devnull):
                self._refuse("wrote a file")
        elif path.startswith(libraries.FOLDERS):
            self.files.add(libraries.source_of(path))
        else:
            self._ask_after(path, "the contents of", inputs.stamp)

    def _on_code(self, file: str) -> None:
        if file.startswith("/") and not file.startswith(libraries.FOLDERS):
            self._refuse(f"imported {file}")


def _caller() -> types.FrameType:
    """Past the wrappers, and past os.environ's own methods."""
    on_the_way = (__file__, wrap.__code__.co_filename, os.__file__, "<frozen os>", "<frozen _collections_abc>")
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename in on_the_way:
        frame = frame.f_back
    return frame


def _is_bytecode(path: str) -> bool:
    """Of an installed library, which a run in its sandbox may write too."""
    return path.startswith(libraries.FOLDERS) and "/__pycache__/" in f"{path}/"


def _names_in(folder: str) -> set[str]:
    return set(os.listdir(folder)) - {"__pycache__"} if os.path.isdir(folder) else set()


def _threads() -> set[str]:
    native = {task.name for task in Path("/proc/self/task").iterdir() if (task / "comm").read_text() != SURVIVES_A_FORK}
    return native | {str(thread.native_id) for thread in threading.enumerate()}
