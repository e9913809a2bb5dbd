"""Libraries that open files from native code, past Python's functions: give them the path on disk."""

import functools
import os
import urllib.parse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sweepgrad.audit.files import changes
from sweepgrad.audit.files.calls import about, folder_on_disk
from sweepgrad.audit.files.imports import AfterImport
from sweepgrad.audit.files.view import View

Call = Callable[..., Any]
READ, WRITE, UPDATE = "r", "w", "r+"


@dataclass(frozen=True)
class Opens:
    """A function that is given a path, at `position` or as `keyword`."""

    name: str
    position: int
    keyword: str
    mode: str  # as for open()
    mode_keyword: str = ""  # the argument after the path, if that can choose another mode


FUNCTIONS = {
    "torch": [
        Opens("_C.PyTorchFileWriter.__init__", 1, "", WRITE),  # torch.save, torch.export and torch.package
        Opens("_C.PyTorchFileReader.__init__", 1, "", READ),
        Opens("_C.ScriptModule.save", 1, "filename", WRITE),
        Opens("_C.ScriptFunction.save", 1, "filename", WRITE),
        Opens("_C.import_ir_module", 1, "", READ),
        Opens("_C._autograd._ProfilerResult.save", 1, "", WRITE),
        Opens("_C._distributed_c10d.FileStore.__init__", 1, "file_name", UPDATE),
        Opens("UntypedStorage.from_file", 0, "filename", READ, "shared"),
        Opens("from_file", 0, "filename", READ, "shared"),
    ],
    "safetensors": [Opens("serialize_file", 1, "filename", WRITE), Opens("safe_open", 0, "filename", READ)],
    "tokenizers": [
        Opens("Tokenizer.save", 1, "path", WRITE),
        Opens("Tokenizer.from_file", 0, "path", READ),
        Opens("models.Model.save", 1, "folder", WRITE),
    ],
    "sentencepiece": [Opens("SentencePieceProcessor.LoadFromFile", 1, "arg", READ)],
    "pyarrow": [
        Opens("memory_map", 0, "path", READ, "mode"),
        Opens("OSFile", 0, "path", READ, "mode"),
        Opens("input_stream", 0, "source", READ),
        Opens("output_stream", 0, "source", WRITE),
        *(Opens(f"ipc.RecordBatch{kind}Writer.__init__", 1, "sink", WRITE) for kind in ("File", "Stream")),
        *(Opens(f"ipc.RecordBatch{kind}Reader.__init__", 1, "source", READ) for kind in ("File", "Stream")),
    ],
    "pyarrow.parquet.core": [
        Opens("ParquetWriter.__init__", 1, "where", WRITE),
        Opens("ParquetFile.__init__", 1, "source", READ),
        Opens("read_table", 0, "source", READ),
        Opens("write_to_dataset", 1, "root_path", WRITE),
    ],
    "pyarrow.feather": [Opens("write_feather", 1, "dest", WRITE), Opens("read_table", 0, "source", READ)],
    "pyarrow.csv": [Opens("write_csv", 1, "output_file", WRITE), Opens("read_csv", 0, "input_file", READ)],
    "torchvision.io.image": [Opens("write_file", 0, "filename", WRITE), Opens("read_file", 0, "path", READ)],
    "h5py": [Opens("File.__init__", 1, "name", READ, "mode")],
    "cv2": [Opens("imwrite", 0, "filename", WRITE), Opens("imread", 0, "filename", READ)],
}


def install(view: View, imports: AfterImport) -> None:
    for module, functions in FUNCTIONS.items():
        for function in functions:
            imports.replace(module, function.name, functools.partial(_call, view, function))
    for module in ("sqlite3", "sqlite3.dbapi2"):
        imports.replace(module, "connect", functools.partial(_connect, view))


def on_disk(view: View, given: Any, mode: str) -> Any:
    """What is not a local path is left for the library to deal with."""
    if not isinstance(given, str | os.PathLike) or "://" in os.fsdecode(given):
        return given
    try:
        place = view.find(given)
    except OSError as error:  # Not left to the library: it would find a folder that this run has deleted.
        raise about(error, given) from None
    if set(mode) & set("wax+"):
        return changes.to_write(view, place, keep="w" not in mode)
    return folder_on_disk(place)


def _call(view: View, function: Opens, original: Call, /, *args: Any, **kwargs: Any) -> Any:
    at, mode = function.position, function.mode
    if function.mode_keyword:
        chosen = args[at + 1] if len(args) > at + 1 else kwargs.get(function.mode_keyword)
        mode = chosen if isinstance(chosen, str) else UPDATE if chosen else mode
    if len(args) > at:
        args = (*args[:at], on_disk(view, args[at], mode), *args[at + 1 :])
    elif function.keyword in kwargs:
        kwargs[function.keyword] = on_disk(view, kwargs[function.keyword], mode)
    return original(*args, **kwargs)


def _connect(view: View, original: Call, /, database: Any, *args: Any, **kwargs: Any) -> Any:
    name = os.fsdecode(database)
    address = urllib.parse.urlsplit(name) if name.startswith("file:") else None
    path, query = (urllib.parse.unquote(address.path), address.query) if address else (name, "")
    if path in ("", ":memory:") or "mode=memory" in query:
        return original(database, *args, **kwargs)
    mode = READ if "mode=ro" in query or "immutable=1" in query else UPDATE
    on_disk(view, path + "-wal", mode)  # It may hold the latest rows.
    found = on_disk(view, path, mode)
    return original(f"file:{urllib.parse.quote(found)}?{query}" if address else found, *args, **kwargs)
